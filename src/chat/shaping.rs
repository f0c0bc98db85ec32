//! The shape of each of a reply's draws: penalties, biases, the minimum length and the grammar.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::Fields;
use super::guide::{Guide, everything, without};
use crate::engine::{Edit, Shape, Shaper};
use crate::error::{Error, Result};

/// Penalties count the reply's own tokens and not the prompt's, as in SGLang.
#[derive(Debug, Clone)]
pub struct Penalties {
    frequency: f32,
    presence: f32,
    repetition: f32,
    /// For each token with a bias or a penalty: the bias, and how often it has been drawn.
    tokens: BTreeMap<u32, (f32, u32)>,
}

impl Penalties {
    pub fn take(fields: &mut Fields, vocab: usize) -> Result<Self> {
        let mut number =
            |name, neutral, range| within(name, fields.take(name)?.unwrap_or(neutral), range);
        let frequency = number("frequency_penalty", 0.0, -2.0..=2.0)?;
        let presence = number("presence_penalty", 0.0, -2.0..=2.0)?;
        let repetition = number("repetition_penalty", 1.0, 0.01..=100.0)?;
        let biases: BTreeMap<String, f32> = fields.take("logit_bias")?.unwrap_or_default();
        let entry = |(key, bias): (String, f32)| match key.parse::<u32>() {
            Ok(id) if (id as usize) < vocab => {
                Ok((id, (within(&format!("logit_bias.{id}"), bias, -100.0..=100.0)?, 0)))
            }
            _ => Err(Error::Request(format!(
                "`logit_bias` has the key {key:.32?}, but keys must be token ids below {vocab}"
            ))),
        };
        let tokens = biases.into_iter().map(entry).collect::<Result<_>>()?;
        Ok(Self { frequency, presence, repetition, tokens })
    }

    pub fn are_neutral(&self) -> bool {
        self.tokens.is_empty() && !self.count_draws()
    }

    fn count_draws(&self) -> bool {
        (self.frequency, self.presence, self.repetition) != (0.0, 0.0, 1.0)
    }

    fn edits(&self) -> Vec<Edit> {
        let edit = |(&token, &(bias, count))| match count {
            0 => Edit { token, penalty: 1.0, bias },
            _ => {
                let bias = bias - self.presence - self.frequency * count as f32;
                Edit { token, penalty: self.repetition, bias }
            }
        };
        self.tokens.iter().map(edit).collect()
    }
}

fn within(name: &str, value: f32, range: RangeInclusive<f32>) -> Result<f32> {
    if range.contains(&value) {
        return Ok(value);
    }
    let (least, most) = range.into_inner();
    Err(Error::Request(format!("`{name}` is {value}, but must be from {least} to {most}")))
}

pub struct Shaping {
    pub penalties: Penalties,
    pub guide: Guide,
    /// How many more tokens must come before any of `stop_ids`.
    pub min_tokens: usize,
    pub stop_ids: Vec<u32>,
    pub vocab: usize,
}

impl Shaper for Shaping {
    fn accept(&mut self, token: u32) -> Result<()> {
        if self.penalties.count_draws() {
            self.penalties.tokens.entry(token).or_default().1 += 1;
        }
        self.min_tokens = self.min_tokens.saturating_sub(1);
        self.guide.accept(token)
    }

    fn shape(&mut self) -> Result<Shape> {
        let mut allowed = self.guide.mask(self.vocab)?;
        if self.min_tokens > 0 {
            let mask = allowed.clone().unwrap_or_else(|| everything(self.vocab));
            // A grammar that has ended overrules the minimum.
            let going_on = Some(without(mask, &self.stop_ids));
            allowed = going_on.filter(|mask| mask.iter().any(|&word| word != 0)).or(allowed);
        }
        Ok(Shape { allowed, edits: self.penalties.edits() })
    }
}
