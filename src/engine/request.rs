//! What a caller asks of the engine, and what comes back.

use crate::error::Error;

/// How a token is chosen from the logits.
///
/// The filters apply in the order temperature, top-k, top-p, min-p.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sampling {
    /// Zero takes the highest logit, and the lower id on a tie.
    pub temperature: f32,
    /// Zero keeps every token.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    /// With the choice index and the position, the key of the random draw.
    pub seed: u64,
    pub choice: u32,
    /// How many of the likeliest tokens to report with each draw.
    pub top_logprobs: u32,
}

impl Sampling {
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        seed: 0,
        choice: 0,
        top_logprobs: 0,
    };
}

/// One sequence to continue.
#[derive(Debug, Clone)]
pub struct Request {
    pub prompt: Vec<u32>,
    pub sampling: Sampling,
    /// `None` allows whatever the context has left.
    pub max_new_tokens: Option<usize>,
    /// Ids that end the reply. The engine adds none, not even end-of-sentence.
    pub stop_ids: Vec<u32>,
}

/// A generated token. Log probabilities are the model's own, before temperature and filters.
#[derive(Debug, Clone, PartialEq)]
pub struct Token {
    pub id: u32,
    pub logprob: f32,
    /// Ids with their log probabilities, likeliest first.
    pub top: Vec<(u32, f32)>,
}

/// Why a reply ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finish {
    /// The last token was one of the request's stop ids.
    Stop,
    Length,
}

/// A request yields its tokens, a stop id included, and then exactly one of the other two.
#[derive(Debug, Clone)]
pub enum Event {
    Token(Token),
    Finished(Finish),
    Failed(Error),
}
