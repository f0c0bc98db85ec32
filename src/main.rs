//! The `lockstream` program.

fn main() -> std::process::ExitCode {
    lockstream::cli::main()
}
