//! The model: its configuration, its checkpoint and its forward pass.

mod checkpoint;
mod config;
mod forward;
mod loader;
mod weights;

pub use checkpoint::Checkpoint;
pub use config::{Config, Yarn};
pub use weights::Model;
