//! The read-only paths.

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use tokio::sync::Mutex;
use utoipa::IntoResponses;

use super::openapi::{self, Responses};
use super::parameters::query_parameters;
use super::response::{JSON, Json};
use super::{Admin, off_thread};
use crate::api::HealthReport;

/// Prometheus metrics
#[utoipa::path(
    get,
    path = "/metrics",
    responses((status = OK, description = "OK", content_type = "text/plain")),
)]
pub(super) async fn metrics(State(state): Admin) -> impl IntoResponse {
    // One at a time, so that many scrapers cannot take the CPU from the workers.
    static TURN: Mutex<()> = Mutex::const_new(());
    let _turn = TURN.lock().await;
    // A ping also makes each worker write down the gauges that it does not keep up to date.
    state.workers.ping().await;
    let text = off_thread(move || super::metrics::render(&state)).await;
    let media_type = "text/plain; version=0.0.4; charset=utf-8";
    ([(CONTENT_TYPE, media_type)], text)
}

/// Whether the workers are running
#[utoipa::path(get, path = "/healthz", responses(HealthReport))]
pub(super) async fn healthz(State(state): Admin) -> HealthReport {
    let mut reasons = Vec::new();
    if !state.workers.ping().await {
        reasons.push("a worker does not answer".into());
    }
    HealthReport::new(&state.started_at, reasons)
}

/// Whether rules are installed and every listener answers
#[utoipa::path(get, path = "/servingz", responses(HealthReport))]
pub(super) async fn servingz(State(state): Admin) -> HealthReport {
    state.health.serving()
}

query_parameters! {
    struct ReadyParameters {
        /// Only this tenant.
        tenant: Option<String>,
    }
}

/// Whether it serves, has no gate from a failed apply, and has its required pools verified
#[utoipa::path(
    get,
    path = "/readyz",
    params(ReadyParameters),
    responses(HealthReport)
)]
pub(super) async fn readyz(State(state): Admin, parameters: ReadyParameters) -> HealthReport {
    match parameters.tenant {
        Some(tenant) => state.health.tenant_ready(&tenant).await,
        None => state.health.ready(),
    }
}

impl IntoResponse for HealthReport {
    fn into_response(self) -> Response {
        let status = if self.ok {
            StatusCode::OK
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        };
        (status, Json(self)).into_response()
    }
}

impl IntoResponses for HealthReport {
    fn responses() -> Responses {
        openapi::responses::<Self>(JSON, &[StatusCode::OK, StatusCode::SERVICE_UNAVAILABLE])
    }
}
