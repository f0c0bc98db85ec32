//! Cache memory, and who holds which part of it.

mod pool;

pub use pool::{Lease, Page, Pool, Slot, Unit};
