//! Downloads from the Hugging Face hub, into the cache that its other clients use.

use std::fs;
use std::path::PathBuf;

use hf_hub::api::sync::{ApiBuilder, ApiError};

use crate::error::{Error, Result};
use crate::model::Checkpoint;

/// How often a broken download is resumed.
const RETRIES: usize = 3;

/// Fetches the files of the model `name` that are not in the cache, and gives their folder.
pub fn download(name: &str, dummy: bool) -> Result<PathBuf> {
    let failed = |file: &str, error: &dyn std::fmt::Display| {
        Error::Options(format!(
            "--model-path `{name}` is not a folder, and its {file} could not be fetched \
             from the hub: {error}"
        ))
    };
    let api = ApiBuilder::from_env().with_retries(RETRIES).build();
    let repo = api.map_err(|error| failed("files", &error))?.model(name.to_owned());
    let required = |file: &str| repo.get(file).map_err(|error| failed(file, &error));
    let optional = |file: &str| match repo.get(file) {
        Err(ApiError::RequestError(error)) if matches!(*error, ureq::Error::Status(404, _)) => {
            Ok(None)
        }
        fetched => fetched.map(Some).map_err(|error| failed(file, &error)),
    };
    let folder = || required("config.json").map(|config| config.with_file_name(""));

    tracing::info!("{name} is not a folder, so it is taken from the Hugging Face hub");
    // An unsupported model is refused before hundreds of gigabytes are fetched for it.
    Checkpoint::open_dummy(&folder()?)?;
    if !dummy {
        let index = "model.safetensors.index.json";
        let files = match optional(index)?.map(fs::read_to_string) {
            Some(json) => Checkpoint::weight_files(&json.map_err(|error| failed(index, &error))?)?,
            None => vec!["model.safetensors".to_owned()],
        };
        files.iter().try_for_each(|file| required(file).map(drop))?;
    }
    optional("tokenizer.json")?;
    // A download moves the cache on to the newest revision, which has a folder of its own.
    folder()
}
