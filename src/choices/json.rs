//! Damage to a JSON value that leaves it JSON, and so gets past the parser.

use serde_json::{Value, json};

use super::Choices;

impl Choices<'_> {
    /// Replaces, removes, repeats or adds one thing inside `value`. New parts may be copied from
    /// anywhere in `donor`.
    pub fn damage_json(&mut self, value: &mut Value, donor: &Value) {
        let parent = self.container(value);
        let count = children(parent).len();
        let (kind, at) = (self.below(8), self.below(count.max(1)));
        match (kind, parent) {
            (0, Value::Array(items)) if count > 0 => _ = items.remove(at),
            (0, Value::Object(fields)) if count > 0 => {
                let key = fields.keys().nth(at).cloned().unwrap();
                fields.shift_remove(&key);
            }
            (1 | 2, Value::Array(items)) if count > 0 => {
                items.insert(self.within(0..=count), items[at].clone());
            }
            (1..=3, Value::Array(items)) => items.insert(at, self.part(donor).1.clone()),
            (1..=3, Value::Object(fields)) => {
                let (key, part) = self.part(donor);
                let key = key.filter(|_| !self.one_in(8)).map_or_else(|| self.text(), String::from);
                fields.insert(key, part.clone());
            }
            (_, parent) => {
                let old = if count > 0 { child(parent, at) } else { parent };
                *old = self.replacement(old, donor);
            }
        }
    }

    fn replacement(&mut self, old: &Value, donor: &Value) -> Value {
        match (self.below(8), old) {
            (0..=3, Value::Number(old)) => {
                let old = old.as_u64().unwrap_or(1);
                match self.below(5) {
                    0 => old.wrapping_add(self.below(5) as u64).wrapping_sub(2).into(),
                    1 => (old << self.below(64)).into(),
                    2 => self.number(1).into(),
                    3 => self.number(8).into(),
                    _ => f64::from_bits(self.number(8)).into(),
                }
            }
            (0..=2, Value::String(old)) => {
                let (head, tail) = old.split_at(old.floor_char_boundary(self.below(old.len() + 1)));
                let middle = self.part(donor).1.as_str().map_or_else(|| self.text(), String::from);
                [head, &middle, tail].concat().into()
            }
            (0..=3, Value::Bool(old)) => (!old).into(),
            (0..=4, _) => self.part(donor).1.clone(),
            (5, _) => self.text().into(),
            _ => {
                let edges =
                    json!([null, true, 0, -1, u64::MAX, 0.5, 1e300, "", "é\"\n#", [], [[]], {}]);
                self.pick(&children(&edges)).1.clone()
            }
        }
    }

    fn text(&mut self) -> String {
        String::from_utf8_lossy(self.bytes(16)).into()
    }

    /// `value` itself, or a list or an object inside it.
    fn container<'v>(&mut self, value: &'v mut Value) -> &'v mut Value {
        let inner = children(value).into_iter().enumerate();
        let inner: Vec<_> = inner
            .filter(|(_, (_, own))| own.is_array() || own.is_object())
            .map(|(at, _)| at)
            .collect();
        if inner.is_empty() || self.below(4) == 0 {
            return value;
        }
        let at = *self.pick(&inner);
        self.container(child(value, at))
    }

    /// Something inside `value`, with its key if it has one.
    fn part<'v>(&mut self, value: &'v Value) -> (Option<&'v str>, &'v Value) {
        let mut part = (None, value);
        while let all @ [_, ..] = &children(part.1)[..] {
            part = *self.pick(all);
            if self.below(3) == 0 {
                break;
            }
        }
        part
    }
}

fn children(value: &Value) -> Vec<(Option<&str>, &Value)> {
    match value {
        Value::Object(fields) => fields.iter().map(|(key, own)| (Some(&**key), own)).collect(),
        Value::Array(items) => items.iter().map(|own| (None, own)).collect(),
        _ => Vec::new(),
    }
}

fn child(value: &mut Value, at: usize) -> &mut Value {
    match value {
        Value::Object(fields) => fields.values_mut().nth(at).unwrap(),
        list => &mut list[at],
    }
}
