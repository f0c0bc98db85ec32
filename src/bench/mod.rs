//! Times whole steps on a card, for `lockstream bench` and the criterion benchmarks.

mod rig;
mod stopwatch;

pub use rig::{Operation, Rig, Timed};
pub use stopwatch::{Stopwatch, median};
