//! The HTTP routes.

mod chat;
mod error;
mod generate;
mod generation;
mod sse;
#[cfg(test)]
mod tests;

use std::sync::{Arc, OnceLock};
use std::time::{SystemTime, UNIX_EPOCH};

use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{Method, StatusCode, Uri};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::chat::{Fields, Model};
use error::ApiError;

/// A million tokens take about 4 MB as English, 8 MB as ids, and 10 MB as escaped Chinese.
const MAX_BODY_BYTES: usize = 32 << 20;

/// A server that answers from its first moment, with 503 until it is given its model.
#[derive(Clone, Default)]
pub struct Server {
    /// With the Unix time at which it became ready.
    model: Arc<OnceLock<(Model, u64)>>,
}

type Body = Result<Bytes, BytesRejection>;

impl Server {
    pub fn set_model(&self, model: Model) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        assert!(self.model.set((model, now.as_secs())).is_ok(), "a server has one model");
    }

    /// Serves until `stop` completes and the replies in progress have ended.
    pub async fn run(self, listener: TcpListener, stop: impl Future<Output = ()> + Send + 'static) {
        let router = Router::new()
            .route("/health", get(health))
            .route("/v1/models", get(models))
            .route("/v1/chat/completions", post(chat::route))
            .route("/generate", post(generate::route))
            .fallback(async |method, uri| no_route(StatusCode::NOT_FOUND, &method, &uri))
            .method_not_allowed_fallback(async |method, uri| {
                no_route(StatusCode::METHOD_NOT_ALLOWED, &method, &uri)
            })
            .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
            .with_state(self);
        // Nagle's algorithm would hold a token back until the one before it is acknowledged.
        let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
        let served = axum::serve(listener, router).with_graceful_shutdown(stop).await;
        served.expect("axum retries a failed accept, and never returns an error");
    }

    fn ready(&self) -> Result<&(Model, u64), ApiError> {
        let ready = self.model.get().ok_or(ApiError::unavailable("the model is still loading"))?;
        ready.0.engine.health().map_err(ApiError::unavailable)?;
        Ok(ready)
    }

    /// Parses a body and starts its work on a thread that may block, as tokenising does.
    async fn start<T: Send + 'static>(
        self,
        body: Body,
        start: fn(&Model, Fields) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        let body = body?;
        let work = move || start(&self.ready()?.0, Fields::parse(&body)?);
        tokio::task::spawn_blocking(work).await.map_err(ApiError::internal)?
    }
}

async fn health(State(server): State<Server>) -> Result<(), ApiError> {
    server.ready().map(|_| ())
}

async fn models(State(server): State<Server>) -> Result<Json<Value>, ApiError> {
    let (model, created) = server.ready()?;
    let entry = json!({
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "lockstream",
        "max_model_len": model.engine.limits().context,
    });
    Ok(Json(json!({"object": "list", "data": [entry]})))
}

fn no_route(status: StatusCode, method: &Method, uri: &Uri) -> ApiError {
    let routes = "GET /health, GET /v1/models, POST /v1/chat/completions and POST /generate";
    let message = format!("there is no route {method} {}; this server has {routes}", uri.path());
    ApiError::new(status, "route_not_found", message)
}
