//! Raw prompts: text or token ids, one or a list.

use crate::chat::{Fields, Model};
use crate::error::{Error, Result};

/// The most prompts, and the most replies, of one request.
pub const MAX_SEQUENCES: usize = 4096;

/// Prompts as ids, and whether they came as a list. There is at least one.
pub type Prompts = (Vec<Vec<u32>>, bool);

pub fn texts(model: &Model, fields: &mut Fields, name: &str) -> Result<Option<Prompts>> {
    let batch = fields.get_mut(name).is_some_and(|value| value.is_array());
    let texts: Vec<String> = fields.take_list(name)?;
    check_count(texts.len(), 1)?;
    let encode = |text: &String| {
        model.tokenizer_for(&format!("`{name}`"))?.encode(text, model.engine.limits().context)
    };
    let prompts: Vec<_> = texts.iter().map(encode).collect::<Result<_>>()?;
    Ok((!prompts.is_empty()).then_some((prompts, batch)))
}

pub fn ids(fields: &mut Fields, name: &str) -> Result<Option<Prompts>> {
    if fields.get_mut(name).is_some_and(|ids| ids[0].is_array()) {
        let prompts = fields.take_list(name)?;
        check_count(prompts.len(), 1)?;
        return Ok(Some((prompts, true)));
    }
    Ok(fields.take(name)?.map(|prompt| (vec![prompt], false)))
}

pub fn check_count(prompts: usize, n: usize) -> Result<()> {
    if prompts.saturating_mul(n) <= MAX_SEQUENCES {
        return Ok(());
    }
    let each = if n > 1 { format!(" with {n} replies each") } else { String::new() };
    Err(Error::Request(format!(
        "there are {prompts} prompts{each}; the most is {MAX_SEQUENCES} replies to one request"
    )))
}
