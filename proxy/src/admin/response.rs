//! Replies in JSON.

use axum::http::header::{CONTENT_TYPE, ETAG};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use namegate_core::digest::Digest;
use schemars::JsonSchema;
use serde::Serialize;
use utoipa::IntoResponses;

use super::openapi::{self, Responses};

pub(super) const JSON: &str = "application/json";

/// Unlike axum's own, it ends in a newline, for the sake of terminals.
pub(super) struct Json<T>(pub T);

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, JSON)], json_line(&self.0)).into_response()
    }
}

impl<T: JsonSchema> IntoResponses for Json<T> {
    fn responses() -> Responses {
        openapi::responses::<T>(JSON, &[axum::http::StatusCode::OK])
    }
}

pub(super) fn json_line(value: &impl Serialize) -> Bytes {
    let mut line = serde_json::to_vec(value).expect("replies are plain JSON");
    line.push(b'\n');
    line.into()
}

pub(super) fn with_tenant_digest(digest: Option<Digest>, reply: impl IntoResponse) -> Response {
    let header = digest.map(|digest| [("tenant-digest", digest.to_string())]);
    (header, reply).into_response()
}

pub(super) fn with_etag(digest: Option<Digest>, reply: impl IntoResponse) -> Response {
    let header = digest.map(|digest| [(ETAG, format!("\"{digest}\""))]);
    (header, reply).into_response()
}
