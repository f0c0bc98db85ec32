//! The options that every route shares: how tokens are drawn, and what ends a reply.

use super::Fields;
use crate::engine::{Request, Sampling};
use crate::error::{Error, Result};

// Every token is matched against every stop, on threads that other replies share.
const MAX_STOP_IDS: usize = 1024;
const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

const UNSUPPORTED: &[(&str, &str)] = &[
    ("n", "1"),
    ("best_of", "1"),
    ("frequency_penalty", "0"),
    ("presence_penalty", "0"),
    ("repetition_penalty", "1"),
    ("logit_bias", "{}"),
    ("min_tokens", "0"),
    ("min_new_tokens", "0"),
    ("json_schema", "null"),
    ("regex", "null"),
    ("ebnf", "null"),
    ("structural_tag", "null"),
    ("stop_regex", "[]"),
    ("no_stop_trim", "false"),
];

#[derive(Debug, Clone)]
pub struct Decoding {
    pub sampling: Sampling,
    pub stop_ids: Vec<u32>,
    /// None of them is empty.
    pub stop_strings: Vec<String>,
}

impl Decoding {
    /// Takes the options out of `fields`. The engine checks the ranges of the sampling values.
    pub fn take(fields: &mut Fields, eos_ids: &[u32]) -> Result<Self> {
        fields.refuse(UNSUPPORTED)?;
        let top_k = match fields.take::<i64>("top_k")?.unwrap_or(0) {
            -1 => 0,
            k @ 0.. => u32::try_from(k).unwrap_or(u32::MAX),
            k => return Err(Error::Request(format!("`top_k` is {k}; use -1 or 0 for all tokens"))),
        };
        // Clients draw seeds from both the signed and the unsigned 64-bit range.
        let seed = fields.take::<i128>("seed")?.or(fields.take("sampling_seed")?);
        let sampling = Sampling {
            temperature: fields.take("temperature")?.unwrap_or(1.0),
            top_k,
            top_p: fields.take("top_p")?.unwrap_or(1.0),
            min_p: fields.take("min_p")?.unwrap_or(0.0),
            seed: seed.map_or_else(rand::random, |seed| seed as u64),
            ..Sampling::GREEDY
        };
        let mut stop_ids = fields.take_list("stop_token_ids")?;
        if stop_ids.len() > MAX_STOP_IDS {
            return Err(Error::Request(format!(
                "`stop_token_ids` has {} ids; the most is {MAX_STOP_IDS}",
                stop_ids.len()
            )));
        }
        if fields.take("ignore_eos")? != Some(true) {
            stop_ids.extend(eos_ids);
        }
        Ok(Self { sampling, stop_ids, stop_strings: stop_strings(fields)? })
    }

    pub fn request(&self, prompt: Vec<u32>, max_new_tokens: Option<usize>) -> Request {
        Request {
            prompt,
            sampling: self.sampling,
            max_new_tokens,
            stop_ids: self.stop_ids.clone(),
            ..Request::default()
        }
    }
}

fn stop_strings(fields: &mut Fields) -> Result<Vec<String>> {
    let mut strings: Vec<String> = fields.take_list("stop")?;
    strings.retain(|string| !string.is_empty());
    let (count, longest) = (strings.len(), strings.iter().map(String::len).max().unwrap_or(0));
    if count > MAX_STOP_STRINGS || longest > MAX_STOP_BYTES {
        return Err(Error::Request(format!(
            "`stop` has {count} strings of up to {longest} bytes; \
             the most is {MAX_STOP_STRINGS} strings of {MAX_STOP_BYTES} bytes"
        )));
    }
    Ok(strings)
}
