//! DeepSeek-V4 kernels, and a server that gives the same tokens under any load.
//!
//! The supported interfaces are the `lockstream` command, its HTTP routes, and the
//! `lockstream-graphs` crate.

// A module imports only from those above it.
mod error;

mod vitals;

#[cfg(any(test, fuzzing))]
mod choices;

mod format;

mod device;

mod reference;

mod ops;

mod cache;

mod model;

mod transfer;

mod engine;

mod bench;

mod verify;

#[cfg(feature = "server")]
mod chat;

#[cfg(feature = "server")]
mod server;

#[cfg(feature = "server")]
pub mod cli;

/// What this project's own tests and benchmarks reach for. It is not an interface: anything here
/// may change in any release.
#[doc(hidden)]
pub mod internals {
    pub use crate::bench::*;
    pub use crate::cache::*;
    #[cfg(feature = "server")]
    pub use crate::chat::{Model, Tokenizer};
    pub use crate::device::*;
    pub use crate::engine::*;
    pub use crate::error::*;
    pub use crate::format::*;
    pub use crate::model::*;
    pub use crate::reference::{RandomKind, random_bits};
    #[cfg(feature = "server")]
    pub use crate::server::Server;
    #[cfg(feature = "nixl")]
    pub use crate::transfer::{Nixl, Parcel, Transport};

    pub mod checks {
        pub use crate::verify::kernels::*;
    }

    pub mod verify {
        pub use crate::verify::{Feature, Line, Outcome, Settings, verify};
    }

    pub mod ops {
        pub use crate::ops::*;
    }
}

/// The harnesses of the targets in `fuzz/`. Each panics where a property fails.
#[cfg(fuzzing)]
pub mod harnesses {
    #[cfg(feature = "server")]
    pub use crate::chat::harness::check as check_chat;
    pub use crate::choices::Choices;
    pub use crate::engine::{check_config, check_history};
    pub use crate::model::{check_index, check_shard};
    pub use crate::transfer::harness::check as check_handover;
}
