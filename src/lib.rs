//! DeepSeek-V4 kernels, and a server that gives the same tokens under any load.

pub mod cache;
pub mod engine;
pub mod error;
pub mod format;
pub mod model;
