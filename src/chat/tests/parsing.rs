//! Properties of the reply parser, over every way to cut an output into tokens.

use std::collections::BTreeMap;
use std::sync::Arc;

use deepseek_recipe::stream::{FinishReason, OutputChunk};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::{block, invoke};
use crate::chat::markup::{DSML, END_OF_REASONING};
use crate::chat::parser::{Faults, Parser};
use crate::chat::vocabulary::Piece;

/// Text that ends like the start of a tag, needs escaping, or has characters of several bytes.
const AWKWARD: &[&str] = &[
    "a",
    "b ",
    "<",
    "</",
    ">",
    "/",
    "\n",
    "\n\n",
    "\"",
    "\\",
    "\t",
    "é",
    "✓",
    "🦀",
    "｜",
    "<｜",
    "</｜DSML",
    "</parameter>",
    "{",
    "}",
];
const MARKUP: &[&str] = &[
    DSML,
    END_OF_REASONING,
    "\n\n<｜DSML｜tool_calls>\n",
    "</｜DSML｜tool_calls>",
    "<｜DSML｜invoke name=\"f\">\n",
    "<｜DSML｜invoke name=\"nobody\">",
    "</｜DSML｜invoke>\n",
    "<｜DSML｜parameter name=\"k\" string=\"true\">",
    "<｜DSML｜parameter name=\"n\" string=\"false\">1",
    "</｜DSML｜parameter>\n",
    "<｜DSML｜invoke",
    "tool_calls>",
];

#[derive(Debug, Default, PartialEq)]
struct Parsed {
    reasoning: String,
    content: String,
    calls: Vec<(String, String)>,
    end: Option<Result<FinishReason, String>>,
    stopped_at: Option<String>,
    faults: Faults,
}

/// Markers are tokens of their own. Other text is cut into tokens of `sizes` bytes, round and round.
fn pieces(output: &str, sizes: &[usize]) -> Vec<Piece> {
    let (mut pieces, mut rest) = (Vec::new(), output.as_bytes());
    let marker = |bytes: &[u8]| {
        [DSML, END_OF_REASONING].into_iter().find(|m| bytes.starts_with(m.as_bytes()))
    };
    for &size in sizes.iter().cycle() {
        let text =
            (0..rest.len().min(size)).take_while(|&at| marker(&rest[at..]).is_none()).count();
        let piece = match marker(rest) {
            _ if rest.is_empty() => break,
            Some(marker) => Piece::Marker(marker.into()),
            None => Piece::Text(rest[..text].to_vec()),
        };
        rest = &rest[piece.clone().into_bytes().len()..];
        pieces.push(piece);
    }
    pieces
}

fn parse(
    pieces: Vec<Piece>,
    tools: &[&str],
    stops: &[String],
    thinks: bool,
    at_limit: bool,
) -> Parsed {
    let tools = Arc::new(tools.iter().map(|name| name.to_string()).collect());
    let mut parser = Parser::new(tools, stops.to_vec(), thinks);
    let pushed = pieces.into_iter().try_for_each(|piece| parser.push(piece, None));
    let end = Some(pushed.and_then(|()| parser.finish(at_limit)));
    let mut parsed =
        Parsed { end, stopped_at: parser.stopped_at, faults: parser.faults, ..Parsed::default() };
    for chunk in parser.chunks {
        match chunk {
            OutputChunk::Reasoning { content, .. } => {
                assert!(
                    parsed.content.is_empty() && parsed.calls.is_empty(),
                    "reasoning comes first"
                );
                parsed.reasoning += &content;
            }
            OutputChunk::Content { content, .. } => {
                assert!(parsed.calls.is_empty(), "calls come last");
                parsed.content += &content;
            }
            OutputChunk::ToolCallNamed { tool_name } => {
                parsed.calls.push((tool_name, String::new()))
            }
            OutputChunk::ToolCallArgumentsDelta { arguments } => {
                parsed.calls.last_mut().unwrap().1 += &arguments
            }
            _ => {}
        }
    }
    parsed
}

fn text() -> impl Strategy<Value = String> {
    let text = vec(select(AWKWARD), 0..6).prop_map(|parts| parts.concat());
    text.prop_filter("it spells the marker", |text| !text.contains(DSML))
}

fn arguments() -> impl Strategy<Value = BTreeMap<String, Value>> {
    let value = prop_oneof![
        text().prop_map(Value::from),
        any::<i32>().prop_map(Value::from),
        text().prop_map(|text| json!({"list": [text, null, 1.5]})),
    ];
    btree_map("[a-c<> é]{1,3}", value, 0..4)
}

fn sizes() -> impl Strategy<Value = Vec<usize>> {
    vec(1..9usize, 1..8)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4096, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_well_formed_output_parses_to_what_it_was_made_from(
        reasoning in proptest::option::of(text()),
        content in text(),
        calls in vec((select(&["f", "g"][..]), arguments()), 0..3),
        sizes in sizes(),
    ) {
        let render = |(name, arguments): &(&str, BTreeMap<String, Value>)| {
            let spelt = |value: &Value| value.as_str().map_or(format!("={value}"), String::from);
            let values: Vec<_> = arguments.values().map(spelt).collect();
            let keys = arguments.keys().map(String::as_str);
            invoke(name, &Vec::from_iter(keys.zip(values.iter().map(String::as_str))))
        };
        let mut output = reasoning.iter().map(|text| format!("{text}</think>")).collect::<String>() + &content;
        if !calls.is_empty() {
            output += &block(&calls.iter().map(render).collect::<String>());
        }
        prop_assume!(!output.contains("｜DSML｜DSML｜"));
        let parsed = parse(pieces(&output, &sizes), &["f", "g"], &[], reasoning.is_some(), false);
        let reason = if calls.is_empty() { FinishReason::Stop } else { FinishReason::ToolCalls };
        prop_assert_eq!((parsed.end, parsed.faults), (Some(Ok(reason)), Faults::default()));
        prop_assert_eq!((parsed.reasoning, parsed.content), (reasoning.unwrap_or_default(), content));
        let read = parsed.calls.iter().map(|(name, json)| (name.as_str(), serde_json::from_str(json).unwrap()));
        prop_assert_eq!(Vec::from_iter(read), calls);
    }

    #[test]
    fn any_split_of_any_output_gives_the_same_reply_and_no_markup(
        parts in vec(prop_oneof![2 => select(AWKWARD), 3 => select(MARKUP)], 0..16),
        opening in 0..3usize,
        stops in vec(text().prop_filter("it is empty", |stop| !stop.is_empty()), 0..3),
        (has_tools, thinks, at_limit) in any::<(bool, bool, bool)>(),
        sizes in sizes(),
    ) {
        let output = [MARKUP[2], MARKUP[4]][..opening].concat() + &parts.concat();
        let tools = &["f"][..has_tools.into()];
        let whole = parse(pieces(&output, &[usize::MAX]), tools, &stops, thinks, at_limit);
        for sizes in [&sizes[..], &[1]] {
            prop_assert_eq!(&parse(pieces(&output, sizes), tools, &stops, thinks, at_limit), &whole);
        }
        for text in [&whole.reasoning, &whole.content] {
            prop_assert!(!text.contains("name=") && !text.contains(END_OF_REASONING), "{text}");
        }
        if whole.end == Some(Ok(FinishReason::ToolCalls)) {
            for (name, json) in &whole.calls {
                prop_assert!(name == "f" && json.parse::<Value>().unwrap().is_object());
            }
        }
    }

    #[test]
    fn bytes_that_are_not_text_read_the_same_in_any_split(
        bytes in vec(select(&[b'a', b'<', 0x80, 0x9f, 0xa6, 0xc3, 0xe2, 0xed, 0xf0, 0xff][..]), 0..12),
        size in 1..5usize,
    ) {
        let pieces = bytes.chunks(size).map(|bytes| Piece::Text(bytes.to_vec())).collect();
        prop_assert_eq!(parse(pieces, &[], &[], false, false).content, String::from_utf8_lossy(&bytes));
    }
}
