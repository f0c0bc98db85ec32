//! One reply on `/generate`, in SGLang's shape.

use axum::response::sse::Event as SseEvent;
use futures::{Stream, stream};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::continuation::{Continuation, End};
use super::sse;
use crate::engine::Token;
use crate::error::{Error, Result};

/// A reply in progress. Dropping it cancels its sequence.
pub struct Generation {
    continuation: Continuation,
    logprobs: Option<Logprobs>,
    /// Kept for the last event, since each event repeats all that it has.
    scores: Vec<Token>,
    output: Output,
}

/// Which log probabilities to give.
#[derive(Clone, Copy)]
pub struct Logprobs {
    pub top: u32,
    /// The prompt's token at `logprob_start_len`, if the prompt is to be scored.
    pub first_id: Option<u32>,
}

#[derive(Default, Serialize)]
pub struct Output {
    text: String,
    output_ids: Vec<u32>,
    meta_info: MetaInfo,
    /// Which reply of a streamed batch this is.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
}

#[derive(Default, Serialize)]
struct MetaInfo {
    id: String,
    finish_reason: Option<Value>,
    prompt_tokens: usize,
    completion_tokens: usize,
    cached_tokens: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    input_token_logprobs: Option<Vec<Logprob>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    input_top_logprobs: Option<Vec<Option<Vec<Logprob>>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_token_logprobs: Option<Vec<Logprob>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_top_logprobs: Option<Vec<Vec<Logprob>>>,
}

/// `[logprob, id, text]`.
type Logprob = (Option<f32>, u32, Option<String>);

impl Generation {
    pub fn new(
        continuation: Continuation,
        id: String,
        prompt_tokens: usize,
        logprobs: Option<Logprobs>,
    ) -> Self {
        continuation.set_name(id.clone());
        let tops = logprobs.filter(|logprobs| logprobs.top > 0);
        let meta_info = MetaInfo {
            id,
            prompt_tokens,
            input_token_logprobs: logprobs.map(|_| Vec::new()),
            input_top_logprobs: tops.map(|_| Vec::new()),
            output_token_logprobs: logprobs.map(|_| Vec::new()),
            output_top_logprobs: tops.map(|_| Vec::new()),
            ..MetaInfo::default()
        };
        let output = Output { meta_info, ..Output::default() };
        Self { continuation, logprobs, scores: Vec::new(), output }
    }

    pub async fn whole(mut self) -> Result<Output> {
        while self.advance().await? {}
        Ok(self.output)
    }

    /// The reply so far, each time that it grows.
    pub fn events(mut self, index: Option<usize>) -> impl Stream<Item = Result<SseEvent>> {
        self.output.index = index;
        stream::try_unfold(Some(self), |state| async move {
            let Some(mut this) = state else { return Ok(None) };
            let more = this.advance().await?;
            Ok(Some((sse::event(&this.output), more.then_some(this))))
        })
    }

    /// Takes in what the engine has sent, and says whether more will come.
    async fn advance(&mut self) -> Result<bool> {
        let progress = self.continuation.advance().await?;
        let (Output { text, output_ids, meta_info, .. }, spelling) =
            (&mut self.output, Spelling(&self.continuation));
        if let Some(prefilled) = progress.prefilled {
            (meta_info.cached_tokens, self.scores) = (prefilled.cached_tokens, prefilled.scores);
        }
        text.push_str(&progress.text);
        for (token, _) in &progress.tokens {
            output_ids.push(token.id);
            if let Some(entries) = &mut meta_info.output_token_logprobs {
                entries.push(spelling.entry(token.id, Some(token.logprob))?);
            }
            if let Some(lists) = &mut meta_info.output_top_logprobs {
                lists.push(spelling.top(token)?);
            }
        }
        meta_info.completion_tokens = output_ids.len();
        meta_info.finish_reason = Some(match progress.end {
            None => return Ok(true),
            Some(End::StopId) => json!({"type": "stop", "matched": output_ids.last()}),
            Some(End::StopString(string)) => json!({"type": "stop", "matched": string}),
            Some(End::Length) => json!({"type": "length", "length": output_ids.len()}),
            Some(End::Failed(error @ Error::Aborted)) => {
                json!({"type": "abort", "message": error.to_string()})
            }
            Some(End::Failed(error)) => return Err(error),
        });
        // A prefill worker has no scores, and gives no entry: a router joins both workers' lists.
        let first_id = self.logprobs.and_then(|logprobs| logprobs.first_id);
        if let Some(id) = first_id.filter(|_| !self.scores.is_empty() || !output_ids.is_empty()) {
            block_in_place(|| spelling.add_scores(meta_info, id, &self.scores))?;
        }
        Ok(false)
    }
}

struct Spelling<'a>(&'a Continuation);

impl Spelling<'_> {
    fn entry(&self, id: u32, logprob: Option<f32>) -> Result<Logprob> {
        let text = self.0.tokenizer.as_ref().map(|tokenizer| tokenizer.decode(&[id], false));
        Ok((logprob, id, text.transpose()?))
    }

    fn top(&self, token: &Token) -> Result<Vec<Logprob>> {
        token.top.iter().map(|&(id, logprob)| self.entry(id, Some(logprob))).collect()
    }

    /// As in SGLang, the first token has no figure, wherever it is in the prompt.
    fn add_scores(&self, meta_info: &mut MetaInfo, first_id: u32, scores: &[Token]) -> Result<()> {
        let rest = scores.iter().map(|token| self.entry(token.id, Some(token.logprob)));
        let entries = [self.entry(first_id, None)].into_iter().chain(rest);
        meta_info.input_token_logprobs = Some(entries.collect::<Result<_>>()?);
        if let Some(lists) = &mut meta_info.input_top_logprobs {
            let rest = scores.iter().map(|token| self.top(token).map(Some));
            *lists = [Ok(None)].into_iter().chain(rest).collect::<Result<_>>()?;
        }
        Ok(())
    }
}
