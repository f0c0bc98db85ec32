//! The `lockstream` program.

/// How many hardware queues the driver deals a card's streams to. With its default of 8, a launch
/// can stand behind a copy of the cache, or behind a rank that is waiting for that launch.
const QUEUES: &str = "CUDA_DEVICE_MAX_CONNECTIONS";

#[allow(unsafe_code, reason = "the driver takes this setting from the environment alone")]
fn main() -> std::process::ExitCode {
    if std::env::var_os(QUEUES).is_none() {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var(QUEUES, "32") };
    }
    lockstream::cli::main()
}
