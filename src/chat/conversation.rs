//! From a Chat Completions body to deepseek-recipe's conversation.
//!
//! The library follows the policy of DeepSeek's hosted API. This file bridges to what the users
//! of a self-hosted server expect.

use deepseek_recipe::openai::chat_completion::request::{
    ChatCompletionRequest, ChatCompletionThinking, ChatCompletionToolChoiceOption as ToolChoice,
};
use deepseek_recipe::request::{
    ConversationRequest, ConversionOptions, ModelVersion, ProtocolRequest, RequestReasoningEffort,
    ThinkingType,
};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Fields, unsupported};
use crate::error::{Error, Result};

const UNSUPPORTED: &[(&str, &str)] = &[
    ("response_format", r#"{"type": "text"}"#),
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

/// The keys of `chat_template_kwargs` that mean something to DeepSeek-V4.
#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(expecting = "an object")]
pub struct TemplateKwargs {
    thinking: Option<bool>,
    /// Other models' name for `thinking`. Clients send both, so it cannot be an alias.
    enable_thinking: Option<bool>,
    reasoning_effort: Option<RequestReasoningEffort>,
}

impl TemplateKwargs {
    pub fn thinks(&self) -> Option<bool> {
        let by_effort = |effort| !matches!(effort, RequestReasoningEffort::None);
        self.thinking.or(self.enable_thinking).or(self.reasoning_effort.map(by_effort))
    }
}

/// Converts what is left of a body once its sampling values are taken out. The library would
/// replace those with its own.
pub fn convert(mut fields: Fields, defaults: TemplateKwargs) -> Result<ConversationRequest> {
    fields.refuse(UNSUPPORTED)?;
    let mut kwargs: TemplateKwargs = fields.take("chat_template_kwargs")?.unwrap_or_default();
    kwargs.reasoning_effort = fields.take("reasoning_effort")?.or(kwargs.reasoning_effort);

    let continues = fields.take("continue_final_message")? == Some(true);
    if !continues {
        fields.refuse(&[("add_generation_prompt", "true")])?;
    }
    if let Some(Value::Array(messages)) = fields.get_mut("messages") {
        messages.iter_mut().filter_map(Value::as_object_mut).for_each(normalise);
        if continues && let Some(Value::Object(last)) = messages.last_mut() {
            last.insert("prefix".into(), true.into());
        }
    }

    // Flash and Pro share one encoding, which the library knows by the name of Pro.
    fields.set("model", "served");
    let options = ConversionOptions::new().with_model_alias("served", ModelVersion::DeepseekV4Pro);
    let mut request: ChatCompletionRequest = fields.rest()?;
    refuse_constraints(&request)?;

    let thinks = kwargs.thinks().or(defaults.thinks()).unwrap_or(false);
    let r#type = if thinks { ThinkingType::Enabled } else { ThinkingType::Disabled };
    request.thinking.get_or_insert(ChatCompletionThinking { r#type, budget_tokens: None });
    request.reasoning_effort = kwargs.reasoning_effort.or(defaults.reasoning_effort);
    request.convert(options).map_err(|error| Error::Request(error.to_string()))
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
    if let Some(reasoning) = message.remove("reasoning") {
        message.entry("reasoning_content").or_insert(reasoning);
    }
    for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(arguments @ Value::Object(_)) = call.pointer_mut("/function/arguments") {
            *arguments = arguments.to_string().into();
        }
    }
}

/// The library accepts these promises about the output, and leaves it to us to keep them.
fn refuse_constraints(request: &ChatCompletionRequest) -> Result<()> {
    let tools = match request.tool_choice {
        Some(ToolChoice::None) => &[],
        Some(ToolChoice::Auto) | None => request.tools.as_deref().unwrap_or_default(),
        Some(_) => return Err(unsupported(r#"`tool_choice` other than "auto" or "none""#)),
    };
    if tools.iter().any(|tool| tool.function.strict == Some(true)) {
        Err(unsupported("a tool with `strict: true`"))
    } else if !tools.is_empty() && request.parallel_tool_calls == Some(false) {
        Err(unsupported("`parallel_tool_calls: false`"))
    } else if request.thinking.as_ref().is_some_and(|thinking| thinking.budget_tokens.is_some()) {
        Err(unsupported("`thinking.budget_tokens`"))
    } else {
        Ok(())
    }
}
