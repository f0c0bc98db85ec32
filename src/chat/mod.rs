//! Text in and out of the engine: an adapter over deepseek-recipe and the tokenizer.

mod call;
mod conversation;
mod decoding;
mod fields;
mod grammar;
mod guide;
mod model;
mod reply;
mod routing;
#[cfg(test)]
pub mod script;
mod shaping;
#[cfg(test)]
mod tests;
mod tokenizer;
mod transcript;
mod vocabulary;

pub use call::{Call, Events, Latencies};
pub use conversation::TemplateKwargs;
pub use decoding::Decoding;
pub use fields::{Fields, unsupported};
pub use model::Model;
pub use reply::Reply;
pub use routing::Routing;
pub use tokenizer::Tokenizer;
pub use transcript::Transcript;
