//! A request of any chat protocol, as a conversation and the prompt that it makes.
//!
//! deepseek-recipe follows the policy of DeepSeek's hosted API. It is given only the messages and
//! the tools; whatever it would refuse, replace or ignore is read apart and put back here.

use std::collections::HashMap;

use deepseek_recipe::request::{ConversationRequest, ConversionOptions, ProtocolRequest};
use deepseek_recipe_core::conversation::ResponseFormat;
use deepseek_recipe_core::messages::InputMessage;
use deepseek_recipe_core::prompt::Prompt;
use deepseek_recipe_encoding::PromptEncoding;
use deepseek_recipe_encoding::dsv4::DeepseekV4Encoding;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::grammar::Format;
use super::thinking::Thinking;
use super::tools::{self, Declarations};
use super::{Fields, Model};
use crate::error::{Error, Result};

/// Flash and Pro share one encoding, which the library knows by the name of Pro.
const MODEL: &str = "DeepSeek-V4-Pro";
/// The result of a call that the history leaves unanswered, as clients do with one that was cut off.
pub const NOT_RUN: &str = "The call was not run.";

#[derive(Default, PartialEq)]
pub enum Calls {
    #[default]
    Optional,
    Required,
    Named(String),
}

/// What a request asks for besides its messages and tools.
#[derive(Default)]
pub struct Wishes {
    pub thinking: Option<Thinking>,
    pub calls: Calls,
    pub one_call: bool,
    pub format: Option<Format>,
    /// The format as the prompt describes it.
    pub described: ResponseFormat,
    /// Whether the reply goes on with the last message, which is the assistant's.
    pub continues: bool,
}

impl Wishes {
    pub fn set_format(&mut self, described: ResponseFormat, strict: bool) {
        self.format = match &described {
            ResponseFormat::Text => None,
            ResponseFormat::JsonObject => {
                Some(Format::Json { schema: json!({"type": "object"}), strict })
            }
            ResponseFormat::JsonSchema(schema) => {
                Some(Format::Json { schema: schema.clone(), strict })
            }
            ResponseFormat::Regex(regex) => Some(Format::Regex(regex.clone())),
        };
        self.described = described;
    }
}

/// Reads what is left of a body as the library's type for it.
pub fn read<R: DeserializeOwned>(mut fields: Fields) -> Result<R> {
    let inner = |tool: &mut Value| Value::as_array(&tool["tools"]).map_or(1, Vec::len);
    tools::check_count("tools", fields.items("tools").map(inner).sum())?;
    fields.set("model", MODEL);
    fields.rest()
}

pub struct Chat {
    pub request: ConversationRequest,
    pub wishes: Wishes,
}

impl Chat {
    pub fn new(request: impl ProtocolRequest, tools: Declarations, wishes: Wishes) -> Result<Self> {
        let options =
            ConversionOptions::new().with_default_thinking_mode(wishes.thinking.is_some());
        let mut request =
            request.convert(options).map_err(|error| Error::Request(error.to_string()))?;
        tools.put_back(&mut request);
        let conversation = &mut request.conversation;
        conversation.reasoning_effort = wishes.thinking.as_ref().map(|thinking| thinking.effort);
        conversation.response_format = wishes.described.clone();
        keep_order(&mut conversation.messages);

        match &wishes.calls {
            Calls::Required if conversation.tools.is_empty() => {
                return Err(Error::Request(
                    "`tool_choice` requires a call, but there are no tools".into(),
                ));
            }
            Calls::Named(name) if conversation.tools.iter().all(|tool| tool.name != *name) => {
                return Err(Error::Request(format!(
                    "`tool_choice` names `{name}`, which is not a tool"
                )));
            }
            _ => {}
        }
        match conversation.messages.last_mut() {
            _ if !wishes.continues => {}
            Some(InputMessage::Assistant { prefix, .. }) => *prefix = true,
            _ => {
                let message =
                    "`continue_final_message` needs the last message to be the assistant's";
                return Err(Error::Request(message.into()));
            }
        }
        Ok(Self { request, wishes })
    }

    /// Encoding a long prompt takes seconds, so this is not for an async thread.
    pub fn prompt(&self, model: &Model) -> Result<Vec<u32>> {
        let rendered = DeepseekV4Encoding::new().render_conversation(&self.request.conversation);
        model.tokenizer_for("chat")?.encode_chat(&rendered, model.engine.limits().context)
    }

    pub fn starts_in_reasoning(&self) -> bool {
        let answer_has_begun = matches!(
            self.request.conversation.messages.last(),
            Some(InputMessage::Assistant { prefix: true, content, .. }) if !content.is_empty()
        );
        self.wishes.thinking.is_some() && !answer_has_begun
    }
}

/// The library would move late system messages to the front, so that a conversation that grew had
/// a new beginning, and would sort calls by their ids, which clients may have made up.
fn keep_order(messages: &mut [InputMessage]) {
    let (mut has_begun, mut places) = (false, HashMap::new());
    for message in messages {
        match message {
            InputMessage::System { .. } if !has_begun => continue,
            InputMessage::System { content, .. } if !content.is_empty() => {
                // As the library's Messages path has it.
                let content =
                    Prompt::plain(format!("<system-reminder>\n{content}\n</system-reminder>"));
                *message = InputMessage::User { content, image_sources: Vec::new() };
            }
            InputMessage::Assistant { tool_calls: Some(calls), .. } => {
                for (place, call) in calls.iter_mut().enumerate() {
                    let place = format!("{place:08}");
                    places.insert(std::mem::replace(&mut call.id, place.clone()), place);
                }
            }
            InputMessage::Tool { tool_call_id, .. } => {
                *tool_call_id = tool_call_id.take().and_then(|id| places.remove(&id));
            }
            _ => {}
        }
        has_begun = true;
    }
}
