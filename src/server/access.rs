//! The check of `--api-key`.

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::Server;
use super::error::ApiError;

pub async fn check(State(server): State<Server>, request: Request, next: Next) -> Response {
    if server.settings.api_key.as_ref().is_none_or(|key| has_key(request.headers(), key)) {
        return next.run(request).await;
    }
    let message = "the API key is missing or wrong; \
                   send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
    let error = ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message);
    ([(WWW_AUTHENTICATE, "Bearer")], error).into_response()
}

/// Either header will do: Claude Code may send both, with a stale key in one.
fn has_key(headers: &HeaderMap, key: &str) -> bool {
    let bearer = headers.get(AUTHORIZATION).and_then(|value| {
        let (scheme, token) = value.as_bytes().split_at_checked("Bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"Bearer ").then_some(token.trim_ascii())
    });
    let plain = headers.get("x-api-key").map(|value| value.as_bytes());
    // Digests are compared, so that the time does not tell the key's length either.
    let matches = |given| Sha256::digest(given).ct_eq(&Sha256::digest(key)).into();
    bearer.into_iter().chain(plain).any(matches)
}
