//! What a client says of its tools, kept from deepseek-recipe while that converts a request.
//!
//! The library would compile every schema on every request, rewrite the strict ones, refuse many
//! that work as a prompt, and copy a definition for each mention of it. So it gets names alone.

use std::collections::HashMap;

use deepseek_recipe::request::ConversationRequest;
use serde_json::{Value, json};

use crate::error::{Error, Result};

pub const MAX_TOOLS: usize = 2048;
const MAX_NAME_BYTES: usize = 128;

pub struct Declaration {
    pub description: Option<String>,
    pub parameters: Option<Value>,
    pub strict: Option<bool>,
}

#[derive(Default)]
pub struct Declarations {
    /// By their namespace, if any, and their name.
    tools: HashMap<(Option<String>, String), Declaration>,
    /// By the aliases that the library was given.
    names: HashMap<String, String>,
}

impl Declarations {
    /// Swaps a kept name for an alias. The library refuses names such as `math.sqrt`, which SGLang
    /// serves.
    pub fn hide(&mut self, name: &mut String) -> Result<()> {
        let breaks_tag = |letter: char| letter == '"' || letter.is_control();
        let problem = if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            format!("must have 1 to {MAX_NAME_BYTES} bytes")
        } else if name.contains(breaks_tag) {
            "has a quotation mark or a control character".into()
        } else if self.names.len() == self.tools.len() {
            "is given twice".into()
        } else {
            let alias = self.names.len().to_string();
            self.names.insert(alias.clone(), std::mem::replace(name, alias));
            return Ok(());
        };
        Err(Error::Request(format!("the tool name `{name:.128}` {problem}")))
    }

    pub fn keep(&mut self, namespace: Option<&str>, name: &str, tool: Declaration) -> Result<()> {
        let is_object = |schema: &Value| {
            schema.is_object() && (schema["type"].is_null() || schema["type"] == "object")
        };
        if !tool.parameters.as_ref().is_none_or(|schema| schema.is_null() || is_object(schema)) {
            return Err(Error::Request(format!(
                "the parameters of the tool `{name:.128}` must be a JSON Schema of type `object`"
            )));
        }
        self.tools.insert((namespace.map(String::from), name.into()), tool);
        Ok(())
    }

    pub fn put_back(mut self, request: &mut ConversationRequest) {
        let namespaced = request.response_options.namespace_tool_map.as_ref();
        for tool in &mut request.conversation.tools {
            if let Some(name) = self.names.remove(&tool.name) {
                tool.name = name;
            }
            let key = match namespaced.and_then(|names| names.get(&tool.name)) {
                Some((namespace, name)) => (Some(namespace.clone()), name.clone()),
                None => (None, tool.name.clone()),
            };
            // The library defines `apply_patch` itself.
            if let Some(Declaration { description, parameters, strict }) = self.tools.remove(&key) {
                (tool.description, tool.strict) = (description, strict);
                tool.parameters = parameters.filter(Value::is_object).unwrap_or_else(|| json!({}));
            }
        }
    }
}

/// `field` is where the request names `count` tools.
pub fn check_count(field: &str, count: usize) -> Result<()> {
    match count {
        ..=MAX_TOOLS => Ok(()),
        _ => Err(Error::Request(format!("`{field}` has {count} tools; the most is {MAX_TOOLS}"))),
    }
}
