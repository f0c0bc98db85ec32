//! Cache memory, and who holds which part of it.

mod layout;
mod pool;

pub use layout::{Cache, CacheLayout, Compressed, LayerParts};
pub use pool::{Lease, Page, Pool, Slot, Unit};
