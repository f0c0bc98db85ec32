//! Continuous batching: the scheduler decides, the runner acts, and one thread joins the two.

mod batch;
mod blueprint;
mod budget;
mod handle;
#[cfg(test)]
mod mock;
mod options;
mod request;
mod runner;
mod scheduler;
mod start;
mod step;

pub use blueprint::Blueprint;
pub use budget::Budget;
pub use handle::{Engine, Ticket};
pub use options::{DeviceChoice, Options};
pub use request::{Event, Finish, Request, Sampling, Token};
pub use runner::Runner;
pub use step::{Execute, Input, Limits, Run, STEPS_IN_FLIGHT, Step};
