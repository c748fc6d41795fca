//! A request's path and body.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequestParts, Path};
use axum::http::request::Parts;
use axum::http::{Request, StatusCode};
use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use namegate_core::document;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::error::ApiError;

const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// All but the unreserved characters of RFC 3986.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');
/// Stands for an empty segment, which the router would not match. It is not UTF-8, so no other
/// segment of a normalized path is like it.
const EMPTY_SEGMENT: &str = "%FF";

/// The router compares paths byte for byte, so each segment is first given its one spelling.
pub(super) fn normalize_path<B>(mut request: Request<B>) -> Request<B> {
    let mut normal = String::new();
    for segment in request.uri().path().split('/').skip(1) {
        normal.push('/');
        if segment.is_empty() {
            normal.push_str(EMPTY_SEGMENT);
        }
        let text = percent_decode_str(segment).decode_utf8_lossy();
        normal.extend(utf8_percent_encode(&text, ESCAPED));
    }
    if let Some(query) = request.uri().query() {
        normal.push('?');
        normal.push_str(query);
    }
    if let Ok(uri) = normal.parse() {
        *request.uri_mut() = uri;
    }
    request
}

/// The one variable segment of a path, decoded.
pub(super) struct Segment(pub String);

impl<S: Send + Sync> FromRequestParts<S> for Segment {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Infallible> {
        match Path::from_request_parts(parts, state).await {
            Ok(Path(text)) => Ok(Self(text)),
            // It was `EMPTY_SEGMENT`.
            Err(_) => Ok(Self(String::new())),
        }
    }
}

pub(super) async fn read_bytes(body: Body, limit: usize) -> Result<Bytes, ApiError> {
    let too_large = || {
        let error = format!("the body is over {} MiB", limit >> 20);
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, error, "send less")
    };
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(BODY_TIMEOUT, Limited::new(body, limit).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        _ => Err(ApiError::bad_request(
            "the body was cut short",
            "send it again, whole, within a minute",
        )),
    }
}

pub(super) async fn read_text(body: Body, limit: usize) -> Result<String, ApiError> {
    let bytes = read_bytes(body, limit).await?;
    match document::decode("", &bytes) {
        Ok(text) => Ok(text.into()),
        Err(diagnostic) => Err(ApiError::bad_request(diagnostic.cause, "send UTF-8")),
    }
}
