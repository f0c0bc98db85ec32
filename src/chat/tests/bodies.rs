//! Bodies as people save them, and damaged ones.

use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};

use super::ask;
use super::protocols::{message, response};
use crate::chat::script::{self, Then};
use crate::chat::{Fields, Model};
use crate::error::{Error, Result};

static MODEL: LazyLock<Model> = LazyLock::new(|| script::model(Vec::new(), Then::Eos).0);

type Route = fn(&Model, Value) -> Result<Value>;

/// A body for each protocol, with as many of its features as go together.
fn rich_bodies() -> [(Route, Value); 3] {
    let schema = json!({
        "type": "object", "required": ["n"], "additionalProperties": false,
        "properties": {"n": {"anyOf": [{"$ref": "#/$defs/n"}, {"enum": ["a"]}]}},
        "$defs": {"n": {"type": "integer"}},
    });
    let function = json!({"name": "f", "description": "F.", "parameters": schema, "strict": true});
    let text = json!([{"type": "text", "text": "Hi"}]);
    let chat = json!({
        "messages": [
            {"role": "developer", "content": text},
            {"role": "assistant", "reasoning": "Hm.", "tool_calls": [
                {"id": "a", "type": "function", "function": {"name": "f", "arguments": {"n": 1}}},
            ]},
            {"role": "tool", "tool_call_id": "a", "content": text},
        ],
        "tools": [{"type": "function", "function": function}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        "thinking": {"type": "enabled", "budget_tokens": 1}, "logit_bias": {"9": 1}, "stop": ["a"],
        "n": 2, "logprobs": true, "top_logprobs": 1, "stream_options": {"include_usage": true},
    });
    let messages = json!({
        "system": text,
        "messages": [
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "Hm."},
                {"type": "tool_use", "id": "a", "name": "f", "input": {"n": 1}},
            ]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": text}]},
        ],
        "tools": [{"type": "custom", "name": "f", "input_schema": schema, "strict": true}],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": true}, "stop_sequences": ["a"],
        "output_config": {"effort": "max", "format": {"type": "json_schema", "schema": schema}},
    });
    let member = super::merged(function, json!({"type": "function"}));
    let responses = json!({
        "input": [
            {"role": "developer", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "function_call", "call_id": "a", "namespace": "n", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "1"},
        ],
        "tools": [member, {"type": "namespace", "name": "n", "tools": [member]}],
        "text": {"format": {"type": "json_schema", "name": "s", "schema": schema}},
        "reasoning": {"effort": "low"}, "tool_choice": "required", "include": ["a"],
    });
    [(ask, chat), (message, messages), (response, responses)]
}

/// The JSON pointers of everything inside `value`.
fn pointers(value: &Value) -> Vec<String> {
    let children: Vec<_> = match value {
        Value::Object(fields) => fields.iter().map(|(key, child)| (key.clone(), child)).collect(),
        Value::Array(items) => (0..).map(|i: usize| i.to_string()).zip(items).collect(),
        _ => Vec::new(),
    };
    let within = |(key, child): (String, &Value)| {
        let inner = pointers(child).into_iter().chain([String::new()]);
        Vec::from_iter(inner.map(|pointer| format!("/{key}{pointer}")))
    };
    children.into_iter().flat_map(within).collect()
}

/// The same body with its keys reversed, and with unknown and null ones in every object. Schemas and
/// arguments stay as they are, since the prompt repeats them.
fn resaved(value: &Value) -> Value {
    const VERBATIM: [&str; 5] = ["parameters", "input_schema", "schema", "arguments", "logit_bias"];
    const OPTIONAL: [&str; 8] =
        ["name", "description", "strict", "stream", "effort", "tool_calls", "status", "summary"];
    match value {
        Value::Array(items) => items.iter().map(resaved).collect(),
        Value::Object(fields) => {
            let field = |(key, child): (&String, &Value)| {
                let stays =
                    VERBATIM.contains(&key.as_str()) || (key == "input" && child.is_object());
                (key.clone(), if stays { child.clone() } else { resaved(child) })
            };
            let nulls = OPTIONAL.map(|key| (key.into(), Value::Null));
            let unknown = [("x-note".into(), json!({"by": ["me"]}))];
            nulls.into_iter().chain(unknown).chain(fields.iter().rev().map(field)).collect()
        }
        _ => value.clone(),
    }
}

#[test]
fn key_order_nulls_unknown_keys_and_crlf_change_no_prompt() {
    let (model, seen) = script::model(Vec::new(), Then::Eos);
    for (route, body) in rich_bodies() {
        let prompt = |body| route(&model, body).map(|_| seen.lock().unwrap().prompt.clone());
        let text = format!("{:#}\n", resaved(&body)).replace('\n', "\r\n");
        let read = Fields::parse(text.as_bytes()).unwrap().rest().unwrap();
        assert_eq!(prompt(read).unwrap(), prompt(body).unwrap());
    }
}

#[test]
fn a_body_in_another_encoding_is_refused_as_such() {
    let utf16: Vec<_> = "\u{feff}{}".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for body in [&utf16[..], b"{\"stop\": \"caf\xe9\"}"] {
        assert!(Fields::parse(body).unwrap_err().to_string().contains("not UTF-8"));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_body_is_served_or_refused_and_nothing_panics(
        (route, mut body) in select(rich_bodies().to_vec()),
        damage in proptest::collection::vec(
            (any::<Index>(), select(vec![
                json!(null), json!(true), json!(0), json!(-1), json!(u64::MAX), json!(0.5),
                json!(""), json!("é\"\n#"), json!([]), json!([[]]), json!({}), json!({"type": 1}),
            ])),
            1..3,
        ),
    ) {
        for (place, value) in damage {
            let pointer = place.get(&pointers(&body)).clone();
            *body.pointer_mut(&pointer).unwrap() = value;
        }
        let outcome = route(&MODEL, body);
        prop_assert!(matches!(outcome, Ok(_) | Err(Error::Request(_))), "{outcome:?}");
    }
}
