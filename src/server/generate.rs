//! `POST /generate`, SGLang's route for raw prompts.

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, future, stream};
use serde::de::DeserializeOwned;

use super::error::ApiError;
use super::generation::Generation;
use super::{Body, Server, sse};
use crate::chat::{Fields, Model, unsupported};
use crate::error::{Error, Result};

const MAX_PROMPTS: usize = 4096;

const UNSUPPORTED: &[(&str, &str)] = &[
    ("input_embeds", "null"),
    ("image_data", "[]"),
    ("video_data", "[]"),
    ("audio_data", "[]"),
    ("token_ids_logprob", "[]"),
    ("return_hidden_states", "false"),
    ("custom_logit_processor", "null"),
    ("lora_path", "null"),
    ("session_params", "null"),
];

struct Started {
    generations: Vec<Generation>,
    /// A list of prompts gets a list of replies, even if it has one entry.
    batch: bool,
    stream: bool,
}

pub async fn route(State(server): State<Server>, body: Body) -> Result<Response, ApiError> {
    let Started { generations, batch, stream } =
        server.start(body, |model, fields| Ok(start(model, fields)?)).await?;
    if stream {
        let each = generations.into_iter().enumerate();
        let each = each.map(|(index, one)| one.events(batch.then_some(index)).boxed());
        return Ok(sse::respond(stream::select_all(each)));
    }
    let replies = future::try_join_all(generations.into_iter().map(Generation::whole)).await?;
    Ok(if batch { Json(&replies).into_response() } else { Json(&replies[0]).into_response() })
}

fn start(model: &Model, mut fields: Fields) -> Result<Started> {
    fields.refuse(UNSUPPORTED)?;
    let stream = fields.take("stream")? == Some(true);
    let (prompts, batch) = prompts(model, &mut fields)?;
    let count = prompts.len();
    let params = per_prompt::<Fields>(&mut fields, "sampling_params", count)?;
    let logprobs = per_prompt::<bool>(&mut fields, "return_logprob", count)?;
    let tops = per_prompt::<u32>(&mut fields, "top_logprobs_num", count)?;
    let starts = per_prompt::<Option<i64>>(&mut fields, "logprob_start_len", count)?;

    // If one prompt is refused, dropping the earlier ones cancels them.
    let generations = prompts.into_iter().enumerate().map(|(i, prompt)| {
        let in_prompt = starts(i).is_some_and(|start| (0..prompt.len() as i64).contains(&start));
        if logprobs(i) && in_prompt {
            return Err(unsupported("`logprob_start_len` inside the prompt"));
        }
        Generation::start(model, prompt, params(i), logprobs(i).then(|| tops(i)))
    });
    Ok(Started { generations: generations.collect::<Result<_>>()?, batch, stream })
}

/// The prompts as ids, and whether they came as a list.
fn prompts(model: &Model, fields: &mut Fields) -> Result<(Vec<Vec<u32>>, bool)> {
    let text_list = fields.get_mut("text").is_some_and(|text| text.is_array());
    let ids_list = fields.get_mut("input_ids").is_some_and(|ids| ids[0].is_array());
    let texts: Vec<String> = fields.take_list("text")?;
    let mut prompts: Vec<Vec<u32>> = match ids_list {
        true => fields.take_list("input_ids")?,
        false => fields.take("input_ids")?.into_iter().collect(),
    };
    if texts.is_empty() == prompts.is_empty() {
        return Err(Error::Request("give a prompt in either `text` or `input_ids`".into()));
    }
    let count = texts.len() + prompts.len();
    if count > MAX_PROMPTS {
        return Err(Error::Request(format!(
            "there are {count} prompts; the most is {MAX_PROMPTS}"
        )));
    }
    for text in &texts {
        prompts.push(model.tokenizer_for("`text`")?.encode(text, model.engine.limits().context)?);
    }
    Ok((prompts, text_list || ids_list))
}

/// Takes an option that is given once for all prompts, or as a list with an entry for each.
fn per_prompt<T>(
    fields: &mut Fields,
    name: &str,
    count: usize,
) -> Result<impl Fn(usize) -> T + use<T>>
where
    T: DeserializeOwned + Default + Clone,
{
    let values: Vec<T> = fields.take_list(name)?;
    match values.len() {
        len if len <= 1 || len == count => {
            Ok(move |i| values.get(i).or(values.first()).cloned().unwrap_or_default())
        }
        len => Err(Error::Request(format!("`{name}` has {len} entries for {count} prompts"))),
    }
}
