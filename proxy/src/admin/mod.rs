//! HTTP: the admin API on its owner-only socket, and the read-only metrics and health paths.
//!
//! To add a route, write its handler under `#[utoipa::path]`, and name the handler in `router`.
//! Routing, the `Allow` header and the OpenAPI document all follow from that.

mod blocks;
pub mod client;
mod connections;
mod error;
mod headers;
mod history;
mod metrics;
mod observe;
pub mod openapi;
mod parameters;
mod probes;
mod request;
mod response;
mod router;
mod rules;
pub mod schemas;
mod status;

use std::sync::Arc;

pub(crate) use self::connections::{serve_admin, serve_metrics};
use crate::active_rules::ActiveRules;
use crate::budget::Budget;
use crate::control::{ControlHandle, Uploads};
use crate::fleet::NodeHandle;
use crate::health::Health;
use crate::sockets::Sockets;
use crate::telemetry::{QueryLogs, Tap, Traffic};
use crate::tls::Certificates;
use crate::worker::{Permits, Workers};

/// What the handlers are given.
pub(crate) struct AdminState {
    pub rules: ActiveRules,
    pub workers: Workers,
    pub health: Arc<Health>,
    pub control: ControlHandle,
    pub fleet: Option<NodeHandle>,
    pub uploads: Arc<Uploads>,
    pub permits: Arc<Permits>,
    pub tap: Arc<Tap>,
    pub traffic: Arc<Traffic>,
    pub query_logs: Arc<QueryLogs>,
    pub certificates: Option<Arc<Certificates>>,
    pub sockets: Arc<Sockets>,
    pub started_at: String,
    pub budget: Budget,
}

type Admin = axum::extract::State<Arc<AdminState>>;

/// Runs work that takes long enough to hold up health checks.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work)
        .await
        .expect("a panic ends the process")
}
