//! OpenAI's Responses, without stored state.

use std::collections::{HashMap, HashSet};

use deepseek_recipe::openai::responses::request::{
    ResponsesFunctionTool as Function, ResponsesNamedToolChoice as Named,
    ResponsesNamespaceTool as Member, ResponsesReasoningConfig, ResponsesRequest as Request,
    ResponsesTextFormat as TextFormat, ResponsesTool as Tool, ResponsesToolChoice as ToolChoice,
};
use deepseek_recipe::openai::responses::response::{
    ResponsesResponse as Response, ResponsesStreamEvent as Event,
};
use deepseek_recipe::request::ProtocolRequest;
use deepseek_recipe::response::ProtocolResponse;
use deepseek_recipe_core::conversation::ResponseFormat;
use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};

use super::spell_arguments;
use crate::chat::conversation::{self, Calls, Chat, NOT_RUN, Wishes};
use crate::chat::reply::Drawing;
use crate::chat::thinking::Thinking;
use crate::chat::tools::{self, Declaration, Declarations};
use crate::chat::{Fields, Model, Reply};
use crate::error::{Error, Result};

const UNSUPPORTED: &[(&str, &str)] = &[("background", "false"), ("truncation", r#""disabled""#)];
const CALLS: [&str; 2] = ["function_call", "custom_tool_call"];

impl Reply<Event> {
    /// Checks a body, encodes its prompt and hands it to the engine. Not for an async thread.
    pub fn start_response(model: &Model, mut fields: Fields) -> Result<Self> {
        fields.refuse(UNSUPPORTED)?;
        refuse_stored(&mut fields)?;
        let max_tokens: Option<u32> = fields.take("max_output_tokens")?;
        let mut drawing = Drawing::take(&mut fields, model, max_tokens.map(|most| most as usize))?;
        let top_logprobs: u8 = fields.take("top_logprobs")?.unwrap_or(0);
        let included: Vec<String> = fields.take_list("include")?;
        drawing.logprobs =
            top_logprobs > 0 || included.iter().any(|what| what == "message.output_text.logprobs");
        drawing.decoding.sampling.top_logprobs = top_logprobs.into();

        let mut chat = convert(model, fields)?;
        if let Some(echo) = &mut chat.request.response_options.responses_echo {
            let sampling = drawing.decoding.sampling;
            (echo.temperature, echo.top_p) = (sampling.temperature, sampling.top_p);
            (echo.max_output_tokens, echo.top_logprobs) = (max_tokens, top_logprobs);
        }
        let generator =
            Request::chunk_generator(&chat.request, model.call.id(), model.name.clone());
        let parallel = !chat.wishes.one_call;
        let events =
            drawing.start_one(model, &mut chat)?.chunks(generator).map_ok(move |(mut event, _)| {
                if let Event::Created { response, .. }
                | Event::InProgress { response, .. }
                | Event::Completed { response, .. }
                | Event::Incomplete { response, .. } = &mut event
                {
                    response.parallel_tool_calls = parallel;
                }
                event
            });
        Ok(Self { stream: chat.request.stream, chunks: events.boxed() })
    }

    pub async fn whole(self) -> Result<Response> {
        // The first event replaces all of it.
        self.sum(|_| Response::new(String::new(), String::new(), 0, 0, 0)).await
    }
}

/// The library would pass over these, and the model would answer without the history.
fn refuse_stored(fields: &mut Fields) -> Result<()> {
    let mut stored = fields
        .items("input")
        .any(|item| item.get("type").is_some_and(|kind| kind == "item_reference"))
        .then_some("item_reference");
    for name in ["previous_response_id", "conversation", "prompt"] {
        stored = fields.take::<Value>(name)?.map(|_| name).or(stored);
    }
    stored.map_or(Ok(()), |name| {
        Err(Error::Request(format!(
            "`{name}` is not supported: this server stores nothing, so send the whole conversation as `input`"
        )))
    })
}

fn convert(model: &Model, mut fields: Fields) -> Result<Chat> {
    let reasoning: ResponsesReasoningConfig = fields.take("reasoning")?.unwrap_or_default();
    let mut wishes = Wishes {
        thinking: Thinking::take(&mut fields, reasoning.effort, model)?,
        one_call: fields.take("parallel_tool_calls")? == Some(false),
        ..Wishes::default()
    };
    if let Some(Value::Object(text)) = fields.get_mut("text") {
        text.retain(|_, value| !value.is_null());
    }
    if let Some(Value::Array(items)) = fields.get_mut("input") {
        normalise(items)?;
        answer_all_calls(items);
    }

    let mut request: Request = conversation::read(fields)?;
    request.reasoning = Some(reasoning);
    let echo = request.echo();
    request.reasoning = None;
    let mut declarations = Declarations::default();
    let mut keep = |namespace: Option<&str>, function: &mut Function| {
        let declaration = Declaration {
            description: function.description.take(),
            parameters: function.parameters.take(),
            strict: function.strict.take(),
        };
        declarations.keep(namespace, &function.name, declaration)
    };
    for tool in request.tools.iter_mut().flatten() {
        match tool {
            Tool::Function(function) => keep(None, function)?,
            Tool::Namespace { name, tools, .. } => {
                for member in tools {
                    if let Member::Function(function) = member {
                        keep(Some(name), function)?;
                    }
                }
            }
            _ => {}
        }
    }
    wishes.calls = match request.tool_choice.take_if(|choice| !matches!(choice, ToolChoice::None)) {
        Some(ToolChoice::Required) => Calls::Required,
        Some(ToolChoice::Named(Named::Function { name } | Named::Custom { name })) => {
            Calls::Named(name)
        }
        Some(ToolChoice::Named(_)) => Calls::Named("web_search".into()),
        _ => Calls::Optional,
    };
    match request.text.take().unwrap_or_default().format {
        TextFormat::Text => {}
        TextFormat::JsonObject => wishes.set_format(ResponseFormat::JsonObject, true),
        TextFormat::JsonSchema { schema, strict, .. } => {
            wishes.set_format(ResponseFormat::JsonSchema(schema), strict == Some(true));
        }
    }
    let mut chat = Chat::new(request, declarations, wishes)?;
    chat.request.response_options.responses_echo = Some(echo);
    Ok(chat)
}

/// Rewrites what the library would refuse, or render unlike the other protocols.
fn normalise(items: &mut [Value]) -> Result<()> {
    let (mut places, mut namespaced) = (HashMap::new(), HashSet::new());
    for (place, item) in items.iter_mut().filter_map(Value::as_object_mut).enumerate() {
        item.retain(|_, value| !value.is_null());
        if let Some(role) = item.get_mut("role").filter(|role| *role == "developer") {
            *role = "system".into();
        }
        let kind = item.get("type").and_then(Value::as_str).unwrap_or_default();
        let is_call = CALLS.contains(&kind);
        if kind == "function_call" {
            spell_arguments(item);
        }
        if let Some((namespace, name)) = item.get("namespace").zip(item.get("name")) {
            namespaced.insert((namespace.to_string(), name.to_string()));
        }
        // It sorts calls by their ids, and refuses an id that an earlier turn has used.
        if let Some(Value::String(id)) = item.get_mut("call_id") {
            if is_call {
                let place = format!("{place:08}");
                places.insert(std::mem::replace(id, place.clone()), place);
            } else if let Some(place) = places.remove(id) {
                *id = place;
            }
        }
    }
    // It compares each of these names with all the others.
    tools::check_count("input", namespaced.len())
}

fn answer_all_calls(items: &mut Vec<Value>) {
    let id = |item: &Value, kinds: [&str; 2]| {
        kinds
            .contains(&item["type"].as_str()?)
            .then(|| item["call_id"].as_str().map(String::from))?
    };
    let outputs = items
        .iter()
        .filter_map(|item| id(item, ["function_call_output", "custom_tool_call_output"]));
    let answered: HashSet<_> = outputs.collect();
    let mut unanswered = Vec::new();
    let answer = |id| json!({"type": "function_call_output", "call_id": id, "output": NOT_RUN});
    for item in std::mem::take(items) {
        match id(&item, CALLS) {
            Some(id) => unanswered.extend((!answered.contains(&id)).then_some(id)),
            None => items.extend(unanswered.drain(..).map(answer)),
        }
        items.push(item);
    }
    items.extend(unanswered.into_iter().map(answer));
}
