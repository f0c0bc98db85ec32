//! `POST /v1/responses`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures::TryStreamExt;
use serde_json::json;

use super::body::check_model;
use super::error::ApiError;
use super::{Body, Server, sse};
use crate::chat::{Model, Reply};

pub async fn route(State(server): State<Server>, body: Body) -> Result<Response, ApiError> {
    let start = |model: &Model, mut fields| {
        check_model(model, &mut fields)?;
        Ok(Reply::start_response(model, fields)?)
    };
    let reply = server.start(body, start).await?;
    if !reply.stream {
        return Ok(Json(reply.whole().await?).into_response());
    }
    let sent = Arc::new(AtomicUsize::new(0));
    let count = Arc::clone(&sent);
    let events = reply.chunks.map_ok(move |event| {
        count.fetch_add(1, Relaxed);
        sse::named((&event).into(), &event)
    });
    // The protocol has the fields at the top level, but OpenAI's SDK raises only on `error`.
    let failure = move |error: ApiError| {
        let inner = error.body()["error"].take();
        let event = json!({
            "type": "error", "code": inner["code"], "message": inner["message"],
            "param": inner["param"], "sequence_number": sent.load(Relaxed), "error": inner,
        });
        sse::named("error", &event)
    };
    Ok(sse::respond_with(events, failure, None))
}
