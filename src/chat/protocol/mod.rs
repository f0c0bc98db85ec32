//! What is particular to each chat protocol. Each gives [`Reply`](super::Reply) a constructor.

pub(super) mod chat_completions;
mod messages;
mod responses;

use serde_json::{Map, Value};

pub use messages::count_tokens;

/// OpenAI's protocols have an earlier call's arguments as a string of JSON. Clients also send the
/// object itself, or nothing at all when it is empty.
fn spell_arguments(call: &mut Map<String, Value>) {
    let arguments = call.entry("arguments").or_insert(Value::Null);
    if arguments.is_object() {
        *arguments = arguments.to_string().into();
    } else if arguments.is_null() || *arguments == "" {
        *arguments = "{}".into();
    }
}
