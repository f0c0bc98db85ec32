//! The model: its configuration, its checkpoint and its forward pass.

mod checkpoint;
mod config;

pub use checkpoint::Checkpoint;
pub use config::{Config, Yarn};
