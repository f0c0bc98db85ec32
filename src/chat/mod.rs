//! Text in and out of the engine: an adapter over deepseek-recipe and the tokenizer.

mod conversation;
mod decoding;
mod fields;
mod model;
mod reply;
#[cfg(test)]
pub mod script;
#[cfg(test)]
mod tests;
mod tokenizer;
mod transcript;

pub use conversation::TemplateKwargs;
pub use decoding::Decoding;
pub use fields::{Fields, unsupported};
pub use model::{Events, Model};
pub use reply::Reply;
pub use tokenizer::Tokenizer;
pub use transcript::Transcript;
