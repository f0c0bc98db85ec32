//! `POST /v1/chat/completions`.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures::TryStreamExt;

use super::error::ApiError;
use super::{Body, Server, sse};
use crate::chat::{Fields, Model, Reply};

pub async fn route(State(server): State<Server>, body: Body) -> Result<Response, ApiError> {
    let reply = server.start(body, start).await?;
    Ok(if reply.stream {
        sse::respond(reply.chunks.map_ok(|chunk| sse::event(&chunk)))
    } else {
        Json(reply.whole().await?).into_response()
    })
}

fn start(model: &Model, mut fields: Fields) -> Result<Reply, ApiError> {
    // OpenAI's clients insist on a name, and SGLang's users give them "default".
    if let Some(name) = fields.take::<String>("model")?
        && ![model.name.as_str(), "default", ""].contains(&name.as_str())
    {
        let message = format!("there is no model `{name}`; ask for `{}` or `default`", model.name);
        return Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message));
    }
    Ok(Reply::start(model, fields)?)
}
