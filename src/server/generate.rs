//! `POST /generate`, SGLang's route for raw prompts.

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, future, stream};
use serde::de::DeserializeOwned;

use super::error::ApiError;
use super::generation::Generation;
use super::{Body, Server, prompts, sse};
use crate::chat::{Fields, Model, unsupported};
use crate::error::{Error, Result};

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
    let ids = prompts::ids(&mut fields, "input_ids")?;
    let Some((prompts, batch)) = ids.xor(prompts::texts(model, &mut fields, "text")?) else {
        return Err(Error::Request("give a prompt in either `text` or `input_ids`".into()));
    };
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
