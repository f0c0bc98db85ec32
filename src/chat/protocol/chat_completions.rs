//! OpenAI's Chat Completions.

use std::collections::HashSet;

use deepseek_recipe::openai::chat_completion::request::{
    ChatCompletionRequest as Request, ChatCompletionResponseFormat as FormatField,
    ChatCompletionToolChoiceOption as ToolChoice,
};
use deepseek_recipe::openai::chat_completion::response::{
    ChatCompletionChunk as Chunk, ChatCompletionResponse as Response,
};
use deepseek_recipe::request::{ProtocolRequest, RequestReasoningEffort};
use deepseek_recipe::response::ProtocolResponse;
use deepseek_recipe_core::conversation::ResponseFormat;
use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::spell_arguments;
use crate::chat::conversation::{self, Calls, Chat, NOT_RUN, Wishes};
use crate::chat::reply::Drawing;
use crate::chat::thinking::Thinking;
use crate::chat::tools::{Declaration, Declarations};
use crate::chat::turn::Usage;
use crate::chat::{Fields, Model, Reply};
use crate::error::{Error, Result};

const UNSUPPORTED: &[(&str, &str)] = &[
    ("guided_json", "null"),
    ("guided_regex", "null"),
    ("guided_choice", "null"),
    ("guided_grammar", "null"),
    ("structured_outputs", "null"),
    ("functions", "[]"),
    ("modalities", r#"["text"]"#),
    ("echo", "false"),
    ("prompt_logprobs", "null"),
    ("include_stop_str_in_output", "false"),
    ("separate_reasoning", "true"),
    ("chat_template", "null"),
    ("custom_logit_processor", "null"),
    ("lora_path", "null"),
];

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct Reasoning {
    effort: Option<RequestReasoningEffort>,
}

impl Reply {
    /// Checks a body, encodes its prompt and hands it to the engine. Not for an async thread.
    pub fn start(model: &Model, mut fields: Fields) -> Result<Self> {
        let max_tokens = fields.take("max_completion_tokens")?.or(fields.take("max_tokens")?);
        let mut drawing = Drawing::take(&mut fields, model, max_tokens)?;
        drawing.logprobs = fields.take("logprobs")? == Some(true);
        drawing.decoding.sampling.top_logprobs = fields.take("top_logprobs")?.unwrap_or(0);
        if drawing.decoding.sampling.top_logprobs > 0 && !drawing.logprobs {
            return Err(Error::Request("`top_logprobs` needs `logprobs: true`".into()));
        }
        let options: StreamOptions = fields.take("stream_options")?.unwrap_or_default();
        let mut chat = convert(model, fields)?;
        let turns = drawing.start(model, &mut chat)?;

        let stream = chat.request.stream;
        let continuous = options.continuous_usage_stats == Some(true);
        let with_usage = !stream || continuous || options.include_usage == Some(true);
        let mut totals = Totals { open: turns.len(), with_usage, continuous, ..Totals::default() };
        let id = model.call.id();
        let choices = turns.into_iter().zip(0..).map(|(turn, index)| {
            let generator = Request::chunk_generator(&chat.request, id.clone(), model.name.clone())
                .with_starts_in_reasoning(chat.starts_in_reasoning());
            turn.chunks(generator).map_ok(move |(chunk, usage)| (index, chunk, usage)).boxed()
        });
        let chunks = stream::select_all(choices)
            .map_ok(move |(index, chunk, usage)| {
                stream::iter(totals.pass(index, chunk, usage)).map(Ok)
            })
            .try_flatten();
        Ok(Self { stream, chunks: chunks.boxed() })
    }

    pub async fn whole(self) -> Result<Response> {
        let empty = |first: &Chunk| {
            Response::new(first.id.clone(), first.model.clone(), first.created, 0, 0)
        };
        let mut whole = self.sum(empty).await?;
        whole.choices.sort_by_key(|choice| choice.index);
        Ok(whole)
    }
}

/// Makes one reply of the choices' chunks.
#[derive(Default)]
struct Totals {
    open: usize,
    with_usage: bool,
    continuous: bool,
    created: Option<u64>,
    usage: Usage,
}

impl Totals {
    fn pass(&mut self, index: u32, mut chunk: Chunk, usage: Usage) -> Vec<Chunk> {
        chunk.choices[0].index = index;
        chunk.created = *self.created.get_or_insert(chunk.created);
        // The library puts the usage beside the finish reason; OpenAI gives it a chunk of its own.
        chunk.usage = self.with_usage.then(|| self.continuous.then(|| usage.into()));
        if chunk.choices[0].finish_reason.is_some() {
            self.open -= 1;
            let (prompt, completion) = &mut self.usage;
            // The prompt counts once, and later choices may have found it in the cache.
            if index == 0 {
                *prompt = usage.0;
            }
            completion.completion_tokens += usage.1.completion_tokens;
            *completion.reasoning_tokens.get_or_insert(0) += usage.1.reasoning_tokens.unwrap_or(0);
        }
        let last = (self.open == 0 && self.with_usage).then(|| Chunk {
            id: chunk.id.clone(),
            object: chunk.object,
            created: chunk.created,
            model: chunk.model.clone(),
            system_fingerprint: None,
            choices: Vec::new(),
            usage: Some(Some(self.usage.into())),
        });
        [chunk].into_iter().chain(last).collect()
    }
}

pub fn convert(model: &Model, mut fields: Fields) -> Result<Chat> {
    fields.refuse(UNSUPPORTED)?;
    let nested = fields.take::<Reasoning>("reasoning")?.and_then(|reasoning| reasoning.effort);
    let effort = fields.take("reasoning_effort")?.or(nested);
    let mut wishes = Wishes {
        thinking: Thinking::take(&mut fields, effort, model)?,
        one_call: fields.take("parallel_tool_calls")? == Some(false),
        continues: fields.take("continue_final_message")? == Some(true),
        ..Wishes::default()
    };
    if let Some(Value::Array(messages)) = fields.get_mut("messages") {
        // DeepSeek's own spelling of `continue_final_message`.
        let prefix = messages.last_mut().and_then(|last| last.as_object_mut()?.remove("prefix"));
        wishes.continues |= prefix == Some(true.into());
        messages.iter_mut().filter_map(Value::as_object_mut).for_each(normalise);
        answer_all_calls(messages);
    }
    fields.items("tools").filter_map(Value::as_object_mut).for_each(name_type);
    if !wishes.continues {
        fields.refuse(&[("add_generation_prompt", "true")])?;
    }

    let mut request: Request = conversation::read(fields)?;
    let mut tools = Declarations::default();
    for function in request.tools.iter_mut().flatten().map(|tool| &mut tool.function) {
        let declaration = Declaration {
            description: function.description.take(),
            parameters: function.parameters.take(),
            strict: function.strict.take(),
        };
        tools.keep(None, &function.name, declaration)?;
        tools.hide(&mut function.name)?;
    }
    wishes.calls = match request.tool_choice.take_if(|choice| !matches!(choice, ToolChoice::None)) {
        Some(ToolChoice::Required) => Calls::Required,
        Some(ToolChoice::Named { function, .. }) => Calls::Named(function.name),
        _ => Calls::Optional,
    };
    match request.response_format.take() {
        None | Some(FormatField::Text) => {}
        Some(FormatField::JsonObject) => wishes.set_format(ResponseFormat::JsonObject, true),
        Some(FormatField::Regex { regex }) => wishes.set_format(ResponseFormat::Regex(regex), true),
        Some(FormatField::JsonSchema { json_schema: json }) => {
            wishes.set_format(ResponseFormat::JsonSchema(json.schema), json.strict == Some(true));
        }
    }
    Chat::new(request, tools, wishes)
}

/// Rewrites forms of a message that clients send and the library refuses or ignores.
fn normalise(message: &mut Map<String, Value>) {
    message.retain(|name, value| match value {
        Value::Array(calls) if name == "tool_calls" => !calls.is_empty(),
        value => !value.is_null(),
    });
    if let Some(role) = message.get_mut("role").filter(|role| *role == "developer") {
        *role = "system".into();
    }
    // A reply that was cut off while it reasoned has no content, nor has a tool that printed nothing.
    if message.get("role").is_some_and(|role| role != "user") {
        message.entry("content").or_insert("".into());
    }
    if let Some(reasoning) = message.remove("reasoning") {
        message.entry("reasoning_content").or_insert(reasoning);
    }
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    for call in calls.filter_map(Value::as_object_mut) {
        name_type(call);
        call.get_mut("function").and_then(Value::as_object_mut).map(spell_arguments);
    }
}

/// A tool or a call may leave out its `type`, which has only one value.
fn name_type(item: &mut Map<String, Value>) {
    item.retain(|_, value| !value.is_null());
    item.entry("type").or_insert("function".into());
}

fn answer_all_calls(messages: &mut Vec<Value>) {
    let mut unanswered = HashSet::new();
    let answer = |id| json!({"role": "tool", "tool_call_id": id, "content": NOT_RUN});
    for message in std::mem::take(messages) {
        match message["tool_call_id"].as_str().filter(|_| message["role"] == "tool") {
            Some(id) => drop(unanswered.remove(id)),
            None => {
                messages.extend(std::mem::take(&mut unanswered).into_iter().map(answer));
                let calls = message["tool_calls"].as_array().into_iter().flatten();
                unanswered.extend(calls.filter_map(|call| call["id"].as_str().map(String::from)));
            }
        }
        messages.push(message);
    }
    messages.extend(unanswered.into_iter().map(answer));
}
