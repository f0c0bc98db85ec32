//! The whole model on the CPU.

#[path = "../common/mod.rs"]
mod common;
mod oracle;
mod promise;
mod start;
