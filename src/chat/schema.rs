//! A JSON Schema as a part of a grammar, once its references are known to be affordable.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::grammar::refusal;
use crate::error::Result;

/// Keywords that rule out no value.
pub const ANNOTATIONS: &[&str] =
    &["title", "description", "default", "examples", "deprecated", "$comment"];
const DECLARATIONS: &[&str] = &["$defs", "definitions", "$schema", "$id"];
const COMBINATORS: &[&str] = &["$ref", "allOf", "anyOf", "oneOf"];
const MAX_DEPTH: usize = 1024;
const MAX_COPIED_VALUES: usize = 1_000_000;

/// As an expression of llguidance's Lark syntax.
pub fn lark(mut schema: Value, strict: bool) -> Result<String> {
    Survey { root: &schema, sizes: HashMap::new(), copied: 0 }.size(&schema, false, 0)?;
    if !schema.is_object() {
        schema = json!({"allOf": [schema]});
    }
    // Without a bound on white space, a model that dislikes the grammar pads for ever.
    schema["x-guidance"] = json!({
        "whitespace_pattern": r"[ \n\r\t]{1,40}", "lenient": !strict, "coerce_one_of": !strict,
    });
    Ok(format!("%json {schema}"))
}

/// What a reference into its own document points at.
pub fn resolve<'a>(root: &'a Value, reference: &str) -> Option<&'a Value> {
    root.pointer(reference.strip_prefix('#')?)
}

/// To merge a reference with other constraints, llguidance copies its target, and counts none of
/// that as work. Two such references in each of 40 definitions would ask for terabytes.
struct Survey<'a> {
    root: &'a Value,
    /// Of the targets met so far.
    sizes: HashMap<&'a str, usize>,
    copied: usize,
}

impl<'a> Survey<'a> {
    /// In JSON values, with the copies that it will hold.
    fn size(&mut self, value: &'a Value, mut merged: bool, depth: usize) -> Result<usize> {
        if depth > MAX_DEPTH {
            return Err(refusal(format!("its references nest over {MAX_DEPTH} levels deep")));
        }
        let mut size = 1 + value.as_str().map_or(0, |text| text.len() / 64);
        let fields = || {
            let fields = value.as_object().into_iter().flatten();
            fields.filter(|(key, _)| !DECLARATIONS.contains(&key.as_str()))
        };
        let constraints = fields().filter(|(key, _)| !ANNOTATIONS.contains(&key.as_str())).count();
        merged |= constraints > 1 && COMBINATORS.iter().any(|&key| value.get(key).is_some());
        merged |= value["allOf"].get(1).is_some();
        for child in fields().map(|(_, child)| child).chain(value.as_array().into_iter().flatten())
        {
            size += self.size(child, merged, depth + 1)?;
        }
        if let Some(reference) = value["$ref"].as_str()
            && let Some(target) = resolve(self.root, reference)
        {
            if !self.sizes.contains_key(reference) {
                // So that a cycle ends.
                self.sizes.insert(reference, 0);
                let size = self.size(target, false, depth + 1)?;
                self.sizes.insert(reference, size);
            }
            if merged {
                size += self.sizes[reference];
                self.copied += self.sizes[reference];
            }
        }
        match self.copied {
            ..=MAX_COPIED_VALUES => Ok(size),
            _ => Err(refusal(format!("its references expand to over {MAX_COPIED_VALUES} values"))),
        }
    }
}
