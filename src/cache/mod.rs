//! Cache memory, and who holds which part of it.

mod areas;
mod layout;
mod pool;
mod prefix;
mod shelf;
mod summer;
mod tree;

pub use areas::{Area, Areas, Copies, Point, Probe, Tiers};
pub use layout::{Cache, CacheLayout, Component, Compressed, LayerParts};
pub use pool::{
    HostPage, HostSnapshot, Lease, Page, Pool, Slot, Snapshot, SwapPage, Unit, Usage, numbers,
};
pub use prefix::{Held, Hit, Load, PrefixCache, WriteBack};
pub use summer::{Summer, on_rank};
pub use tree::Prefix;
