//! The kernels, on a card. These tests show as ignored, and fail if asked for without a GPU:
//!
//! ```sh
//! cargo test --release --no-default-features --test gpu -- --ignored
//! ```

#[path = "../common/mod.rs"]
mod common;
mod kernels;
mod oracle;
mod promise;

use lockstream::internals::Device;

/// The card, with streams of the caller's own, so that tests can run side by side.
fn gpu() -> Device {
    Device::cuda().unwrap_or_else(|reason| panic!("these tests need a GPU: {reason}"))
}
