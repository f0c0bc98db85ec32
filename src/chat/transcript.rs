//! The text of a raw reply, token by token, up to the first stop string.

use std::sync::Arc;

use super::Tokenizer;
use crate::error::Result;

pub struct Transcript {
    tokenizer: Arc<Tokenizer>,
    skip_special_tokens: bool,
    stop_strings: Vec<String>,
    /// Tokens that end in the middle of a character.
    pending: Vec<u32>,
    text: String,
    /// The text from this offset on may yet turn out to be a stop string.
    settled: usize,
}

impl Transcript {
    pub fn new(tokenizer: Arc<Tokenizer>, skip_special_tokens: bool, stops: Vec<String>) -> Self {
        Self {
            tokenizer,
            skip_special_tokens,
            stop_strings: stops,
            pending: Vec::new(),
            text: String::new(),
            settled: 0,
        }
    }

    /// The text so far. It only ever grows, and holds no part of a stop string that matched.
    pub fn text(&self) -> &str {
        &self.text[..self.settled]
    }

    /// Adds a token. If that completes a stop string, gives the string, and the reply is over.
    pub fn push(&mut self, id: u32) -> Result<Option<String>> {
        self.pending.push(id);
        let piece = self.tokenizer.decode(&self.pending, self.skip_special_tokens)?;
        if piece.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(None);
        }
        self.pending.clear();
        self.text.push_str(&piece);

        let tail = &self.text[self.settled..];
        let found = self.stop_strings.iter().filter_map(|stop| Some((tail.find(stop)?, stop)));
        if let Some((at, stop)) = found.min() {
            self.settled += at;
            return Ok(Some(stop.clone()));
        }
        let may_stop = |&at: &usize| self.stop_strings.iter().any(|s| s.starts_with(&tail[at..]));
        self.settled += tail.char_indices().map(|(at, _)| at).find(may_stop).unwrap_or(tail.len());
        Ok(None)
    }

    /// Releases what was held back, when the reply ends without a stop string.
    pub fn finish(&mut self) -> Result<()> {
        self.text.push_str(&self.tokenizer.decode(&self.pending, self.skip_special_tokens)?);
        self.settled = self.text.len();
        Ok(())
    }
}
