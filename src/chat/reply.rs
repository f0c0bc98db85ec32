//! The assistant's turn: the engine's tokens, parsed into Chat Completions chunks.

use std::future::ready;
use std::sync::{Arc, Mutex, MutexGuard};

use deepseek_recipe::openai::chat_completion::request::{
    ChatCompletionRequest, ChatCompletionStreamOptions,
};
use deepseek_recipe::openai::chat_completion::response::{
    ChatCompletionChunk as Chunk, ChatCompletionFinishReason as FinishReason,
    ChatCompletionResponse as Response, ChatCompletionToolCallDelta as CallDelta,
};
use deepseek_recipe::request::ProtocolRequest;
use deepseek_recipe::response::{Accumulate, ProtocolResponse};
use deepseek_recipe::stream::{
    CompletionUsage, InferenceChunk, InferenceFinishReason, InferenceTokenLogprob, PromptUsage,
    StreamProcessor,
};
use deepseek_recipe_encoding::PromptEncoding;
use deepseek_recipe_encoding::dsv4::DeepseekV4Encoding;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use serde::de::IgnoredAny;

use super::tokenizer::BOS;
use super::{Decoding, Fields, Model, Routing, conversation};
use crate::engine::{Event, Finish, Request};
use crate::error::{Error, Result};

/// A reply in progress. Dropping it cancels the request.
pub struct Reply {
    /// Whether the client asked for chunks.
    pub stream: bool,
    /// The role first. Last come either a finish reason and then the usage, or one error.
    pub chunks: BoxStream<'static, Result<Chunk>>,
}

impl Reply {
    /// Checks a Chat Completions body, encodes its prompt and hands it to the engine.
    ///
    /// Encoding a long prompt takes seconds, so this is not for an async thread.
    pub fn start(model: &Model, mut fields: Fields) -> Result<Self> {
        let tokenizer = model.tokenizer_for("chat")?;
        let mut decoding = Decoding::take(&mut fields, model)?;
        let mut routing = Routing::take(&mut fields, 1)?;
        if decoding.n > 1 {
            return Err(super::unsupported("`n` other than 1"));
        }
        let max_tokens = fields.take("max_completion_tokens")?.or(fields.take("max_tokens")?);
        let logprobs = fields.take("logprobs")? == Some(true);
        decoding.sampling.top_logprobs = fields.take("top_logprobs")?.unwrap_or(0);
        if decoding.sampling.top_logprobs > 0 && !logprobs {
            return Err(Error::Request("`top_logprobs` needs `logprobs: true`".into()));
        }
        let options: Option<ChatCompletionStreamOptions> = fields.take("stream_options")?;
        let mut chat = conversation::convert(fields, model.defaults)?;
        let with_usage = !chat.stream || options.and_then(|o| o.include_usage) == Some(true);
        chat.response_options.include_usage = with_usage;

        let rendered = DeepseekV4Encoding::new().render_conversation(&chat.conversation);
        let prompt = tokenizer.encode_chat(&rendered, model.engine.limits().context)?;
        let prompt_usage = PromptUsage { prompt_tokens: prompt.len(), prompt_cache_hit_tokens: 0 };
        let request = Request { prompt, max_new_tokens: max_tokens, ..Request::default() };
        let events = decoding.submit(model, &mut routing, 0, request)?.remove(0);

        let mut silent_ids = decoding.stop_ids;
        silent_ids.extend(model.eos_ids.iter().copied().chain(tokenizer.id(BOS)));
        let ledger = Ledger { silent_ids, logprobs, with_usage, prompt_usage, ..Ledger::default() };
        let before = Arc::new(Mutex::new(ledger));
        let after = Arc::clone(&before);

        let id = model.call.id();
        let generator = ChatCompletionRequest::chunk_generator(&chat, id, model.name.clone());
        chat.parsing_options.stop_sequences = decoding.stop_strings;
        let input =
            stream::iter([InferenceChunk::Ready { system_fingerprint: None, prompt_usage }])
                .chain(events.filter_map(move |event| ready(lock(&before).for_parser(event))));
        let chunks = StreamProcessor::new(generator, chat.parsing_options)
            .with_tokenizer(Arc::clone(tokenizer))
            .into_protocol_stream(input)
            .map_err(|error| Error::Engine(error.to_string()))
            .and_then(move |chunk| ready(lock(&after).for_client(chunk)))
            .map_ok(|chunks| stream::iter(chunks).map(Ok))
            .try_flatten();
        Ok(Self { stream: chat.stream, chunks: chunks.boxed() })
    }

    /// The sum of the chunks, so that a reply is the same whether it is streamed or not.
    pub async fn whole(mut self) -> Result<Response> {
        let mut whole = None;
        while let Some(chunk) = self.chunks.try_next().await? {
            let empty =
                || Response::new(chunk.id.clone(), chunk.model.clone(), chunk.created, 0, 0);
            whole.get_or_insert_with(empty).accumulate(chunk);
        }
        Ok(whole.expect("a reply opens with a chunk for the role"))
    }
}

/// Watches both sides of the parser, which knows nothing of failures and does not count the
/// tokens that have no text. The parser reads one token at a time, so the counts are exact.
#[derive(Default)]
struct Ledger {
    /// Ids that the parser would spell out in the content.
    silent_ids: Vec<u32>,
    logprobs: bool,
    with_usage: bool,
    prompt_usage: PromptUsage,
    tokens: usize,
    reasoning_tokens: usize,
    /// The name and the arguments of each call.
    calls: Vec<(String, String)>,
    failure: Option<Error>,
}

impl Ledger {
    fn for_parser(&mut self, event: Event) -> Option<InferenceChunk> {
        let finish_reason = match event {
            Event::Prefilled(_) => return None,
            Event::Token(token) => {
                self.tokens += 1;
                let logprob =
                    InferenceTokenLogprob { logprob: token.logprob, top_logprobs: token.top };
                let logprobs = self.logprobs.then(|| vec![logprob]);
                let chunk = InferenceChunk::Tokens { token_ids: vec![token.id], logprobs };
                return (!self.silent_ids.contains(&token.id)).then_some(chunk);
            }
            Event::Finished(Finish::Stop) => InferenceFinishReason::Stop,
            Event::Finished(Finish::Length) => InferenceFinishReason::Length,
            Event::Failed(error) => {
                self.failure = Some(error);
                return None;
            }
        };
        Some(InferenceChunk::Finish { finish_reason })
    }

    fn for_client(&mut self, mut chunk: Chunk) -> Result<Vec<Chunk>> {
        let choice = &mut chunk.choices[0];
        if matches!(choice.delta.reasoning_content, Some(Some(_))) {
            self.reasoning_tokens = self.tokens;
        }
        for delta in choice.delta.tool_calls.iter().flatten() {
            match delta {
                CallDelta::Start { call, .. } => {
                    self.calls.push((call.function.name.clone(), String::new()));
                }
                CallDelta::Arguments { index, function } => {
                    self.calls[*index as usize].1.push_str(&function.arguments);
                }
            }
        }
        let Some(reason) = &mut choice.finish_reason else { return Ok(vec![chunk]) };
        if let Some(error) = self.failure.take() {
            return Err(error);
        }
        if *reason == FinishReason::ToolCalls {
            *reason = self.judge_calls()?;
        }
        // The library puts the usage beside the finish reason; OpenAI gives it a chunk of its own.
        chunk.usage = self.with_usage.then_some(None);
        let usage = self.with_usage.then(|| self.usage_after(&chunk));
        Ok([chunk].into_iter().chain(usage).collect())
    }

    /// The parser copies arguments without reading them, so a broken call would pass as good.
    fn judge_calls(&self) -> Result<FinishReason> {
        for (name, arguments) in &self.calls {
            match serde_json::from_str::<IgnoredAny>(arguments) {
                Ok(_) => {}
                Err(error) if error.is_eof() => return Ok(FinishReason::Length),
                Err(error) => {
                    return Err(Error::Engine(format!(
                        "the model called `{name}` with arguments that are not JSON: {error}"
                    )));
                }
            }
        }
        Ok(FinishReason::ToolCalls)
    }

    fn usage_after(&self, last: &Chunk) -> Chunk {
        let completion = CompletionUsage {
            completion_tokens: self.tokens,
            reasoning_tokens: Some(self.reasoning_tokens),
        };
        Chunk {
            id: last.id.clone(),
            object: last.object,
            created: last.created,
            model: last.model.clone(),
            system_fingerprint: None,
            choices: Vec::new(),
            usage: Some(Some((self.prompt_usage, completion).into())),
        }
    }
}

fn lock(ledger: &Mutex<Ledger>) -> MutexGuard<'_, Ledger> {
    ledger.lock().expect("only one task uses a ledger, and a panic ends that task")
}
