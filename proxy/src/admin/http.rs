//! Requests, replies and errors, as the handlers see them.

use std::convert::Infallible;
use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Body, Incoming};
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use hyper::http::request::Parts;
use hyper::{Request, Response, StatusCode};
use namegate_core::diagnostic::{printable, suggest};
use namegate_core::document;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::AdminState;

const BODY_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) type Reply = Response<BoxBody<Bytes, Infallible>>;

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct ErrorBody {
    pub error: String,
    pub fix: String,
}

pub(super) struct ApiError {
    status: StatusCode,
    body: ErrorBody,
    allow: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, error: impl AsRef<str>, fix: impl AsRef<str>) -> Self {
        Self {
            status,
            body: ErrorBody {
                error: printable(error.as_ref()),
                fix: printable(fix.as_ref()),
            },
            allow: None,
        }
    }

    pub fn bad_request(error: impl AsRef<str>, fix: impl AsRef<str>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, error, fix)
    }

    pub fn no_tenant(state: &AdminState, name: &str) -> Self {
        let fix = match state
            .rules
            .load()
            .rules
            .tenants
            .keys()
            .map(|name| &**name)
            .take(1000)
            .collect::<Vec<_>>()
        {
            known if known.is_empty() => "apply a rule set that has it".into(),
            known => suggest(name, known),
        };
        Self::new(
            StatusCode::NOT_FOUND,
            format!("there is no tenant {name:?}"),
            fix,
        )
    }

    pub fn taken_over() -> Self {
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "a takeover or shutdown is under way, and nothing was changed",
            "send it again on a new connection",
        )
    }

    pub fn method_not_allowed(allowed: String) -> Self {
        Self {
            allow: Some(allowed.clone()),
            ..Self::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "this path does not take that method",
                format!("use {allowed}"),
            )
        }
    }

    pub fn into_reply(self) -> Reply {
        let mut reply = json(self.status, &self.body);
        reply.headers_mut().extend(
            self.allow
                .and_then(|allowed| Some((ALLOW, allowed.try_into().ok()?))),
        );
        if self.status == StatusCode::SERVICE_UNAVAILABLE {
            reply
                .headers_mut()
                .insert(RETRY_AFTER, HeaderValue::from(1));
            reply
                .headers_mut()
                .insert(hyper::header::CONNECTION, HeaderValue::from_static("close"));
        }
        reply
    }
}

pub(super) fn reply(
    status: StatusCode,
    media_type: &'static str,
    body: BoxBody<Bytes, Infallible>,
) -> Reply {
    let mut reply = Response::new(body);
    *reply.status_mut() = status;
    reply
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
    reply
}

pub(super) fn json_line(value: &impl Serialize) -> Bytes {
    let mut line = serde_json::to_vec(value).expect("replies are plain JSON");
    line.push(b'\n');
    line.into()
}

pub(super) fn json(status: StatusCode, value: &impl Serialize) -> Reply {
    reply(
        status,
        "application/json",
        Full::new(json_line(value)).boxed(),
    )
}

pub(super) struct Call {
    pub state: Arc<AdminState>,
    pub head: Parts,
    body: Option<Incoming>,
}

impl Call {
    pub fn new(state: Arc<AdminState>, request: Request<Incoming>) -> Self {
        let (head, body) = request.into_parts();
        Self {
            state,
            head,
            body: Some(body),
        }
    }

    fn parameters(&self) -> form_urlencoded::Parse<'_> {
        form_urlencoded::parse(self.head.uri.query().unwrap_or_default().as_bytes())
    }

    /// A misspelt `dry_run` must not become a real apply, so every unknown parameter is refused.
    pub fn allow_only(&self, known: &[&str]) -> Result<(), ApiError> {
        match self.parameters().find(|(key, _)| !known.contains(&&**key)) {
            Some((key, _)) => Err(ApiError::bad_request(
                format!("unknown parameter {key:?}"),
                suggest(&key, known.iter().copied()),
            )),
            None => Ok(()),
        }
    }

    pub fn parameter<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>, ApiError> {
        let Some((_, text)) = self.parameters().find(|(key, _)| key == name) else {
            return Ok(None);
        };
        text.parse().map(Some).map_err(|why| {
            ApiError::bad_request(format!("{name}={text:?}: {why}"), "correct that parameter")
        })
    }

    pub fn required<T: FromStr<Err: Display>>(&self, name: &str) -> Result<T, ApiError> {
        self.parameter(name)?.ok_or_else(|| {
            ApiError::bad_request(format!("{name} is missing"), format!("add ?{name}=..."))
        })
    }

    pub fn flag(&self, name: &str) -> Result<bool, ApiError> {
        match self.parameter::<String>(name)?.as_deref() {
            None | Some("false" | "0") => Ok(false),
            Some("" | "true" | "1") => Ok(true),
            Some(other) => Err(ApiError::bad_request(
                format!("{name} cannot be {other:?}"),
                "use true or false",
            )),
        }
    }

    pub async fn bytes(&mut self, limit: usize) -> Result<Bytes, ApiError> {
        let too_large = || {
            ApiError::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the body is over {} MiB", limit >> 20),
                "send less",
            )
        };
        let body = self
            .body
            .take()
            .filter(|body| body.size_hint().lower() <= limit as u64)
            .ok_or_else(too_large)?;
        match tokio::time::timeout(BODY_TIMEOUT, Limited::new(body, limit).collect()).await {
            Ok(Ok(body)) => Ok(body.to_bytes()),
            Ok(Err(error)) if error.is::<http_body_util::LengthLimitError>() => Err(too_large()),
            _ => Err(ApiError::bad_request(
                "the body was cut short",
                "send it again, whole, within a minute",
            )),
        }
    }

    pub async fn text(&mut self, limit: usize) -> Result<String, ApiError> {
        let bytes = self.bytes(limit).await?;
        document::decode("", &bytes)
            .map(String::from)
            .map_err(|problem| ApiError::bad_request(problem.cause, "send UTF-8"))
    }
}

/// Runs work that takes long enough to hold up health checks.
pub(super) async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work)
        .await
        .expect("a panic ends the process")
}
