//! One tool call's parameters, turned into a JSON object as they come.
//!
//! Clients run a call as soon as its arguments parse, so the closing brace comes only once the
//! whole call has proved good.

use std::collections::HashSet;

use serde_json::Value;

use super::markup::{Item, Tag};

pub struct Arguments {
    pub tool: String,
    keys: HashSet<String>,
    open: Option<Parameter>,
    pub complete: bool,
}

enum Parameter {
    /// Passed on as it comes, since it may be a whole file.
    String,
    /// Held until it can be checked.
    Json { key: String, text: String },
}

impl Arguments {
    pub fn new(tool: &str) -> Self {
        Self { tool: tool.into(), keys: HashSet::new(), open: None, complete: false }
    }

    /// Gives the JSON that `item` adds, or what is wrong with the call.
    pub fn push(&mut self, item: Item) -> Result<String, String> {
        match (&mut self.open, item) {
            // A file may well hold `<think>`, and to leave it out would change the file.
            (Some(Parameter::String), Item::Text(text) | Item::Marker(text)) => Ok(escape(&text)),
            (Some(Parameter::Json { text, .. }), Item::Text(more) | Item::Marker(more)) => {
                text.push_str(&more);
                Ok(String::new())
            }
            (None, Item::Text(text)) if text.trim().is_empty() => Ok(String::new()),
            (None, Item::Text(_) | Item::Marker(_)) => Err("text outside its parameters".into()),
            (_, Item::Tag(tag)) => self.tag(tag),
        }
    }

    fn tag(&mut self, tag: Tag) -> Result<String, String> {
        let misplaced = || format!("a damaged or misplaced tag, `{}`", excerpt(&tag.body));
        match (self.open.take(), tag.closes, tag.body.as_str()) {
            _ if tag.damaged => Err(misplaced()),
            (Some(Parameter::String), true, "parameter") => Ok(escape(&tag.lead) + "\""),
            (Some(Parameter::Json { key, text }), true, "parameter") => {
                // In brackets, so that it is nested as deeply as it will be among the arguments.
                match serde_json::from_str::<[Value; 1]>(&format!("[{text}]")) {
                    Ok(_) => Ok(text),
                    Err(_) => Err(format!("a value for `{}` that is not JSON", excerpt(&key))),
                }
            }
            (None, true, "invoke") => {
                self.complete = true;
                Ok(if self.keys.is_empty() { "{}" } else { "}" }.into())
            }
            (None, false, body) => {
                let attributes = body.strip_prefix("parameter name=\"");
                match attributes.and_then(|text| text.split_once("\" string=")) {
                    Some((key, "\"true\"")) => Ok(self.begin(key, Parameter::String)? + "\""),
                    Some((key, "\"false\"")) => {
                        self.begin(key, Parameter::Json { key: key.into(), text: String::new() })
                    }
                    _ => Err(misplaced()),
                }
            }
            _ => Err(misplaced()),
        }
    }

    fn begin(&mut self, key: &str, parameter: Parameter) -> Result<String, String> {
        let separator = if self.keys.is_empty() { "{" } else { ", " };
        if !self.keys.insert(key.into()) {
            return Err(format!("the parameter `{}` twice", excerpt(key)));
        }
        self.open = Some(parameter);
        Ok(format!("{separator}\"{}\": ", escape(key)))
    }
}

fn escape(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

/// Enough of the model's text for an error message.
pub fn excerpt(text: &str) -> String {
    text.chars().take(80).collect()
}
