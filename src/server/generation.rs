//! One prompt's reply on `/generate`, in SGLang's shape.

use std::sync::Arc;

use axum::response::sse::Event as SseEvent;
use futures::stream::{self, ReadyChunks};
use futures::{Stream, StreamExt};
use serde::Serialize;
use serde_json::{Value, json};

use super::sse;
use crate::chat::{Decoding, Events, Fields, Model, Routing, Tokenizer, Transcript};
use crate::engine::{Event, Finish, Request, Token};
use crate::error::Result;

const DEFAULT_MAX_NEW_TOKENS: usize = 128;
/// Each event repeats the reply so far, so a reader that has fallen behind gets fewer of them.
const MAX_TOKENS_PER_EVENT: usize = 256;

/// A reply in progress. Dropping it cancels the request.
pub struct Generation {
    events: ReadyChunks<Events>,
    stop_ids: Vec<u32>,
    tokenizer: Option<Arc<Tokenizer>>,
    transcript: Option<Transcript>,
    output: Output,
}

#[derive(Default, Serialize)]
pub struct Output {
    text: String,
    output_ids: Vec<u32>,
    meta_info: MetaInfo,
    /// Which prompt of a streamed batch this answers.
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
    output_token_logprobs: Option<Vec<Logprob>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_top_logprobs: Option<Vec<Vec<Logprob>>>,
}

/// `[logprob, id, text]`.
type Logprob = (f32, u32, Option<String>);

impl Generation {
    /// `logprobs` asks for log probabilities, with that many alternatives for each token.
    pub fn start(
        model: &Model,
        prompt: Vec<u32>,
        mut params: Fields,
        logprobs: Option<u32>,
    ) -> Result<Self> {
        let mut decoding = Decoding::take(&mut params, model)?;
        if decoding.n > 1 {
            return Err(crate::chat::unsupported("`n` other than 1"));
        }
        decoding.sampling.top_logprobs = logprobs.unwrap_or(0);
        if !decoding.stop_strings.is_empty() {
            model.tokenizer_for("`stop`")?;
        }
        let max_new_tokens = params.take("max_new_tokens")?.unwrap_or(DEFAULT_MAX_NEW_TOKENS);
        let skip_special_tokens = params.take("skip_special_tokens")?.unwrap_or(true);
        let meta_info = MetaInfo {
            id: format!("{:032x}", rand::random::<u128>()),
            prompt_tokens: prompt.len(),
            output_token_logprobs: logprobs.map(|_| Vec::new()),
            output_top_logprobs: logprobs.filter(|&top| top > 0).map(|_| Vec::new()),
            ..MetaInfo::default()
        };
        let request =
            Request { prompt, max_new_tokens: Some(max_new_tokens), ..Request::default() };
        let events = decoding.submit(model, &mut Routing::default(), 0, request)?.remove(0);
        let transcript =
            |tokenizer| Transcript::new(tokenizer, skip_special_tokens, decoding.stop_strings);
        Ok(Self {
            events: events.ready_chunks(MAX_TOKENS_PER_EVENT),
            stop_ids: decoding.stop_ids,
            tokenizer: model.tokenizer.clone(),
            transcript: model.tokenizer.clone().map(transcript),
            output: Output { meta_info, ..Output::default() },
        })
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

    /// Waits for the engine, takes in all that it has sent, and says whether more will come.
    async fn advance(&mut self) -> Result<bool> {
        let mut reason = None;
        for event in self.events.next().await.expect("nobody reads past the last event") {
            reason = match event {
                Event::Prefilled(_) => None,
                Event::Token(token) => self.push(token)?,
                Event::Finished(finish) => Some(self.finish(finish)?),
                Event::Failed(error) => return Err(error),
            };
            if reason.is_some() {
                break;
            }
        }
        if let Some(transcript) = &self.transcript {
            self.output.text.push_str(&transcript.text()[self.output.text.len()..]);
        }
        self.output.meta_info.finish_reason = reason;
        Ok(self.output.meta_info.finish_reason.is_none())
    }

    /// Gives the finish reason if the token completes a stop string.
    fn push(&mut self, token: Token) -> Result<Option<Value>> {
        let entry = |(id, logprob): (u32, f32)| -> Result<Logprob> {
            let text = self.tokenizer.as_ref().map(|tokenizer| tokenizer.decode(&[id], false));
            Ok((logprob, id, text.transpose()?))
        };
        let meta_info = &mut self.output.meta_info;
        if let Some(entries) = &mut meta_info.output_token_logprobs {
            entries.push(entry((token.id, token.logprob))?);
        }
        if let Some(lists) = &mut meta_info.output_top_logprobs {
            lists.push(token.top.into_iter().map(entry).collect::<Result<_>>()?);
        }
        meta_info.completion_tokens += 1;
        self.output.output_ids.push(token.id);
        let matched = match &mut self.transcript {
            Some(transcript) if !self.stop_ids.contains(&token.id) => transcript.push(token.id)?,
            _ => None,
        };
        Ok(matched.map(|string| json!({"type": "stop", "matched": string})))
    }

    fn finish(&mut self, finish: Finish) -> Result<Value> {
        if let Some(transcript) = &mut self.transcript {
            transcript.finish()?;
        }
        let ids = &self.output.output_ids;
        Ok(match finish {
            Finish::Stop => json!({"type": "stop", "matched": ids.last()}),
            Finish::Length => json!({"type": "length", "length": ids.len()}),
        })
    }
}
