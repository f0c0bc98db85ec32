//! What the test binaries and the benchmarks share. Each of them uses a part.
#![allow(dead_code, unused_imports, unused_macros)]

pub mod operands;
pub mod oracle;
pub mod promise;
pub mod session;
