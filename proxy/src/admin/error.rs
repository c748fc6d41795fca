//! Errors, as a status and a body that says what is wrong and how to fix it.

use axum::http::header::{ALLOW, CONNECTION, RETRY_AFTER};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use namegate_core::diagnostic::{printable, suggest};
use namegate_core::snapshot::Snapshot;

use super::response::Json;
use crate::api::ErrorBody;

/// How many names a misspelt one is compared with.
pub(super) const MAX_COMPARED: usize = 1000;

pub(super) struct ApiError {
    status: StatusCode,
    body: ErrorBody,
    allow: Option<HeaderValue>,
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

    pub fn no_such_path() -> Self {
        Self::new(
            StatusCode::NOT_FOUND,
            "there is no such path",
            "GET /v1/openapi.json on the admin socket lists them",
        )
    }

    pub fn no_such_tenant(snapshot: &Snapshot, name: &str) -> Self {
        let tenants = &snapshot.rules.tenants;
        let fix = if tenants.is_empty() {
            "apply a rule set that has it".into()
        } else {
            suggest(name, tenants.keys().map(|it| &**it).take(MAX_COMPARED))
        };
        let error = format!("there is no tenant {name:?}");
        Self::new(StatusCode::NOT_FOUND, error, fix)
    }

    pub fn changes_paused() -> Self {
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "a takeover or shutdown is under way, and nothing was changed",
            "send it again on a new connection",
        )
    }

    pub fn method_not_allowed(allowed: &str) -> Self {
        Self {
            allow: allowed.try_into().ok(),
            ..Self::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "this path does not take that method",
                format!("use {allowed}"),
            )
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body)).into_response();
        let headers = response.headers_mut();
        if let Some(allowed) = self.allow {
            headers.insert(ALLOW, allowed);
        }
        // Only a new connection can reach the process that takes over.
        if self.status == StatusCode::SERVICE_UNAVAILABLE {
            headers.insert(RETRY_AFTER, HeaderValue::from(1));
            headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }
}
