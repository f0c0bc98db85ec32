//! Streamed replies, as server-sent events.

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures::{Stream, StreamExt, stream};
use serde::Serialize;

use super::error::ApiError;
use crate::error::Result;

pub fn event(data: &impl Serialize) -> Event {
    Event::default().json_data(data).expect("replies have only strings as keys")
}

/// Sends `events` and then `[DONE]`. An error is the last event, so it cannot pass for an ending.
///
/// While a request waits or prefills, comments keep proxies from closing the connection.
pub fn respond(events: impl Stream<Item = Result<Event>> + Send + 'static) -> Response {
    let events = stream::unfold(Some(events.boxed()), |rest| async move {
        let mut rest = rest?;
        Some(match rest.next().await {
            Some(Ok(event)) => (event, Some(rest)),
            Some(Err(error)) => (event(&ApiError::from(error).body()), None),
            None => (Event::default().data("[DONE]"), None),
        })
    });
    let events = events.map(Ok::<_, std::convert::Infallible>);
    Sse::new(events).keep_alive(KeepAlive::default()).into_response()
}
