//! One choice on `/v1/completions`, in OpenAI's shape.

use std::ops::AddAssign;
use std::pin::pin;
use std::sync::Arc;

use futures::{Stream, TryStreamExt, stream};
use serde::{Serialize, Serializer};
use tokio::task::block_in_place;

use super::continuation::{Continuation, End};
use crate::chat::{Tokenizer, Transcript};
use crate::engine::Token;
use crate::error::Result;

/// A choice in progress. Dropping it cancels its sequence.
pub struct Choosing {
    pub continuation: Continuation,
    pub tokenizer: Arc<Tokenizer>,
    pub index: usize,
    /// Until they are counted, and only for a prompt's first choice, since they count once.
    pub prompt_tokens: Option<usize>,
    /// The prompt, until it has been echoed.
    pub echo: Option<Arc<[u32]>>,
    pub logprobs: bool,
    pub echoed_characters: usize,
}

/// A whole choice, or the next part of one.
#[derive(Default, Serialize)]
pub struct Choice {
    index: usize,
    text: String,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'static str>,
    #[serde(skip)]
    pub usage: Usage,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub completion: usize,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.prompt += other.prompt;
        self.cached += other.cached;
        self.completion += other.completion;
    }
}

/// An entry in each list for every token, a final end-of-sentence included: lm-eval counts on it.
#[derive(Default, Serialize)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Top>>,
    text_offset: Vec<usize>,
}

/// Texts with their log probabilities, likeliest first.
struct Top(Vec<(String, f32)>);

impl Serialize for Top {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(text, logprob)| (text, logprob)))
    }
}

impl Choosing {
    /// The sum of the deltas, so that a choice is the same whether it is streamed or not.
    pub async fn whole(self) -> Result<Choice> {
        let mut deltas = pin!(self.deltas());
        let mut whole = deltas.try_next().await?.expect("a choice has at least its end");
        while let Some(delta) = deltas.try_next().await? {
            whole.text.push_str(&delta.text);
            whole.finish_reason = delta.finish_reason;
            whole.usage += delta.usage;
            if let Some((all, more)) = whole.logprobs.as_mut().zip(delta.logprobs) {
                all.tokens.extend(more.tokens);
                all.token_logprobs.extend(more.token_logprobs);
                all.top_logprobs.extend(more.top_logprobs);
                all.text_offset.extend(more.text_offset);
            }
        }
        Ok(whole)
    }

    pub fn deltas(self) -> impl Stream<Item = Result<Choice>> {
        stream::try_unfold(Some(self), |state| async move {
            let Some(mut this) = state else { return Ok(None) };
            let delta = this.advance().await?;
            let rest = delta.finish_reason.is_none().then_some(this);
            Ok(Some((delta, rest)))
        })
    }

    async fn advance(&mut self) -> Result<Choice> {
        let progress = self.continuation.advance().await?;
        let finish_reason = match progress.end {
            None => None,
            Some(End::StopId | End::StopString(_)) => Some("stop"),
            Some(End::Length) => Some("length"),
            Some(End::Failed(error)) => return Err(error),
        };
        let logprobs = self.logprobs.then(Logprobs::default);
        let mut delta = Choice { index: self.index, logprobs, finish_reason, ..Choice::default() };
        let prefilled = progress.prefilled.unwrap_or_default();
        if let Some(prompt) = self.prompt_tokens.take() {
            (delta.usage.prompt, delta.usage.cached) = (prompt, prefilled.cached_tokens);
        }
        if let Some(prompt) = self.echo.take() {
            self.echoed_characters =
                block_in_place(|| self.add_prompt(&mut delta, &prompt, &prefilled.scores))?;
        }
        delta.text.push_str(&progress.text);
        delta.usage.completion = progress.tokens.len();
        for (token, offset) in &progress.tokens {
            self.add_token(&mut delta, token.id, Some(token), self.echoed_characters + offset)?;
        }
        Ok(delta)
    }

    /// Gives the length of the prompt's text. The first token has no score, and on a prefill
    /// worker none has.
    fn add_prompt(&self, delta: &mut Choice, prompt: &[u32], scores: &[Token]) -> Result<usize> {
        let mut transcript = Transcript::new(Arc::clone(&self.tokenizer), false, Arc::default());
        for (position, &id) in prompt.iter().enumerate() {
            let score = position.checked_sub(1).and_then(|at| scores.get(at));
            self.add_token(delta, id, score, transcript.characters())?;
            transcript.push(id)?;
        }
        transcript.finish();
        delta.text = transcript.take();
        Ok(transcript.characters())
    }

    fn add_token(&self, to: &mut Choice, id: u32, score: Option<&Token>, at: usize) -> Result<()> {
        let Some(lists) = &mut to.logprobs else { return Ok(()) };
        lists.tokens.push(self.tokenizer.decode(&[id], false)?);
        lists.token_logprobs.push(score.map(|token| token.logprob));
        lists.top_logprobs.push(score.map(|token| self.top(token)).transpose()?);
        lists.text_offset.push(at);
        Ok(())
    }

    /// The likeliest tokens and the one that came. Parts of characters all read as U+FFFD, and of
    /// those the likeliest must stay, or the token that came could pass for the greedy one.
    fn top(&self, token: &Token) -> Result<Top> {
        let mut entries: Vec<(String, f32)> = Vec::new();
        for &(id, logprob) in token.top.iter().chain(&[(token.id, token.logprob)]) {
            let text = self.tokenizer.decode(&[id], false)?;
            if entries.iter().all(|(known, _)| *known != text) {
                entries.push((text, logprob));
            }
        }
        Ok(Top(entries))
    }
}
