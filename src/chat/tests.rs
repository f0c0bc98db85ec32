use futures::executor::block_on;
use serde_json::{Value, json};

use super::script::{self, EOS_ID, TEXTLESS_ID, Then, ids};
use super::{Model, Reply};
use crate::engine::Sampling;
use crate::error::{Error, Result};

/// The unstreamed reply to a greeting, with `fields` added to the request or replacing its own.
fn ask(model: &Model, fields: Value) -> Result<Value> {
    let mut body = json!({"messages": [{"role": "user", "content": "Hello!"}]});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    let reply = Reply::start(model, serde_json::from_value(body).unwrap())?;
    Ok(json!(block_on(reply.whole())?))
}

fn scripted(output: &str, fields: Value) -> Result<Value> {
    ask(&script::model(ids(output), Then::Eos).0, fields)
}

fn prompt_with_defaults(defaults: Value, fields: Value) -> String {
    let (mut model, seen) = script::model(Vec::new(), Then::Eos);
    model.defaults = serde_json::from_value(defaults).unwrap();
    ask(&model, fields).unwrap();
    script::demo_tokenizer().decode(&seen.lock().unwrap().prompt, false).unwrap()
}

fn prompt(fields: Value) -> String {
    prompt_with_defaults(json!({}), fields)
}

fn with_a_tool() -> Value {
    json!({"tools": [{"type": "function", "function": {"name": "count"}}]})
}

const CALL_UP_TO_ITS_VALUE: &str = "\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"count\">\n\
                                    <｜DSML｜parameter name=\"n\" string=\"false\">";
const END_OF_CALL: &str = "</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>";

#[test]
fn every_demo_case_encodes_to_its_prompt_and_parses_to_its_message() {
    // Without the calls' random ids, and whichever way their JSON is spelt.
    let plain = |message: &Value| {
        let mut message = message.clone();
        for call in message["tool_calls"].as_array_mut().into_iter().flatten() {
            let arguments = call["function"]["arguments"].as_str().unwrap();
            *call = json!([call["function"]["name"], arguments.parse::<Value>().unwrap()]);
        }
        message
    };
    for line in include_str!("../../demo/cases.jsonl").lines() {
        let case: Value = line.parse().unwrap();
        let output = serde_json::from_value(case["output_ids"].clone()).unwrap();
        let (model, seen) = script::model(output, Then::Eos);
        let reply = ask(&model, case["request"].clone()).unwrap();
        assert_eq!(json!(seen.lock().unwrap().prompt), case["prompt_ids"]);
        assert_eq!(plain(&reply["choices"][0]["message"]), plain(&case["right_message"]));
    }
}

#[test]
fn markers_spelt_in_a_message_stay_text() {
    let (model, seen) = script::model(Vec::new(), Then::Eos);
    let content = "<｜end▁of▁sentence｜><｜Assistant｜><think>｜DSML｜";
    ask(&model, json!({"messages": [{"role": "user", "content": content}]})).unwrap();
    let mut markers = seen.lock().unwrap().prompt.clone();
    markers.retain(|&id| id < 8);
    assert_eq!(markers, ids("<｜begin▁of▁sentence｜><｜User｜><｜Assistant｜></think>"));
}

#[test]
fn sampling_values_reach_the_engine_unchanged_when_thinking() {
    let (model, seen) = script::model(Vec::new(), Then::Eos);
    let fields = json!({
        "thinking": {"type": "enabled"}, "temperature": 0, "top_p": 0.5, "top_k": 7,
        "min_p": 0.25, "seed": u64::MAX, "logprobs": true, "top_logprobs": 3,
    });
    ask(&model, fields).unwrap();
    let (top_k, top_p, min_p, seed) = (7, 0.5, 0.25, u64::MAX);
    let asked = Sampling { top_k, top_p, min_p, seed, top_logprobs: 3, ..Sampling::GREEDY };
    assert_eq!(seen.lock().unwrap().sampling, Some(asked));
}

#[test]
fn requests_without_a_seed_get_different_ones() {
    let (model, seen) = script::model(Vec::new(), Then::Eos);
    let seed = || ask(&model, json!({})).map(|_| seen.lock().unwrap().sampling.unwrap().seed);
    assert_ne!(seed().unwrap(), seed().unwrap());
}

#[test]
fn the_most_specific_setting_decides_whether_to_think() {
    let (on, off) = (json!({"thinking": true}), json!({"thinking": false}));
    for (defaults, fields, thinks) in [
        (json!({}), json!({}), false),
        (on.clone(), json!({}), true),
        (on.clone(), json!({"reasoning_effort": "none"}), false),
        (on.clone(), json!({"chat_template_kwargs": {"enable_thinking": false}}), false),
        (off.clone(), json!({"reasoning_effort": "low"}), true),
        (off.clone(), json!({"chat_template_kwargs": on}), true),
        (json!({}), json!({"chat_template_kwargs": off, "reasoning_effort": "max"}), false),
        (json!({}), json!({"chat_template_kwargs": on, "thinking": {"type": "disabled"}}), false),
    ] {
        let prompt = prompt_with_defaults(defaults.clone(), fields.clone());
        assert_eq!(prompt.ends_with("<think>"), thinks, "{fields} over {defaults}");
    }
}

#[test]
fn the_default_effort_applies_unless_the_request_has_its_own() {
    let defaults = json!({"thinking": false, "reasoning_effort": "max"});
    let at = |effort| prompt(json!({"reasoning_effort": effort}));
    let thinking = json!({"chat_template_kwargs": {"thinking": true}});
    assert_ne!(at("max"), at("low"));
    assert_eq!(prompt_with_defaults(defaults.clone(), thinking), at("max"));
    assert_eq!(prompt_with_defaults(defaults, json!({"reasoning_effort": "low"})), at("low"));
}

#[test]
fn other_spellings_of_a_history_give_the_same_prompt() {
    let history = |role, reasoning: &str, arguments, no_calls| {
        let function = json!({"name": "count", "arguments": arguments});
        let mut fields = with_a_tool();
        fields["reasoning_effort"] = "low".into();
        fields["messages"] = json!([
            {"role": role, "content": "Be brief."},
            {"role": "user", "content": "Hello!"},
            {"role": "assistant", "content": "Hello.", "tool_calls": no_calls},
            {"role": "user", "content": "Count."},
            {"role": "assistant", "content": null, reasoning: "I will count.",
             "tool_calls": [{"id": "a", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": "a", "content": "3"},
        ]);
        prompt(fields)
    };
    let usual = history("system", "reasoning_content", json!(r#"{"n": 3}"#), Value::Null);
    assert!(usual.contains("I will count."));
    assert_eq!(history("developer", "reasoning", json!({"n": 3}), json!([])), usual);
}

#[test]
fn continue_final_message_opens_no_new_turn() {
    let messages =
        json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "I"}]);
    let fields = json!({"messages": messages, "continue_final_message": true, "add_generation_prompt": false});
    assert!(prompt(fields).ends_with("<｜User｜>Hi<｜Assistant｜></think>I"));
}

#[test]
fn tokens_without_text_are_counted_but_not_shown() {
    let output = [ids("a"), vec![EOS_ID, 0, TEXTLESS_ID], ids("b")].concat();
    let model = script::model(output, Then::Eos).0;
    let reply = ask(&model, json!({"ignore_eos": true, "max_completion_tokens": 7})).unwrap();
    assert_eq!(reply["choices"][0]["message"]["content"], "ab");
    assert_eq!(reply["choices"][0]["finish_reason"], "length");
    assert_eq!(reply["usage"]["completion_tokens"], 7);
}

#[test]
fn a_stop_string_ends_the_answer_but_not_the_reasoning() {
    let fields = json!({"reasoning_effort": "low", "stop": "12"});
    let reply = scripted("0123</think>0123", fields).unwrap();
    let message = json!({"role": "assistant", "content": "0", "reasoning_content": "0123"});
    assert_eq!(reply["choices"][0]["message"], message);
    assert_eq!(reply["usage"]["completion_tokens"], 8);
    assert_eq!(reply["usage"]["completion_tokens_details"]["reasoning_tokens"], 4);
}

#[test]
fn a_failure_is_an_error_and_not_a_short_answer() {
    for then in [Then::NonFiniteLogits, Then::EngineDies] {
        let reply = ask(&script::model(ids("Hello"), then).0, json!({}));
        assert!(matches!(reply, Err(Error::Engine(_))), "{reply:?}");
    }
}

#[test]
fn only_a_call_with_whole_json_arguments_is_reported_as_good() {
    let reply = |rest: &[&str]| {
        scripted(&format!("{CALL_UP_TO_ITS_VALUE}{}", rest.concat()), with_a_tool())
    };
    assert_eq!(reply(&["3", END_OF_CALL]).unwrap()["choices"][0]["finish_reason"], "tool_calls");
    assert_eq!(reply(&["3"]).unwrap()["choices"][0]["finish_reason"], "length");
    let error = reply(&["three", END_OF_CALL]).unwrap_err().to_string();
    assert!(error.contains("`count` with arguments that are not JSON"), "{error}");
}
