//! HTTP: the admin API on its owner-only socket, and the read-only metrics and health paths.

pub mod client;
mod http;
mod metrics;
mod observe;
pub mod openapi;
mod probes;
mod rules;
pub mod status;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::{Semaphore, watch};

pub use self::http::ErrorBody;
use self::http::{ApiError, Call, Reply};
pub use self::observe::Flushed;
pub use self::rules::Uploaded;
use crate::active_rules::ActiveRules;
pub use crate::control::GateReport;
use crate::control::{ControlHandle, Uploads};
use crate::health::Health;
use crate::sockets::Sockets;
use crate::telemetry::Tap;
use crate::telemetry::dnstap::Dnstap;
use crate::worker::{Permits, Workers};

/// What the handlers are given.
pub(crate) struct AdminState {
    pub rules: ActiveRules,
    pub workers: Workers,
    pub health: Arc<Health>,
    pub control: ControlHandle,
    pub uploads: Arc<Uploads>,
    pub permits: Arc<Permits>,
    pub tap: Arc<Tap>,
    pub dnstap: Option<Arc<Dnstap>>,
    pub sockets: Arc<Sockets>,
    pub started_at: String,
}

const MAX_CONNECTIONS: usize = 256;
/// For the head of a request, which is also how long an idle connection lasts.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Takes no connection during a takeover: they wait in the socket's queue, and whichever process goes on serves them.
pub(crate) async fn serve_admin(
    state: Arc<AdminState>,
    listener: UnixListener,
    mut is_open: watch::Receiver<bool>,
) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while is_open.wait_for(|is_open| *is_open).await.is_ok() {
        let accepted = tokio::select! {
            biased;
            _ = is_open.changed() => continue,
            accepted = listener.accept() => accepted,
        };
        match accepted {
            Ok((stream, _)) => serve_connection(&state, &places, stream, true),
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

pub(crate) async fn serve_metrics(state: Arc<AdminState>, listener: TcpListener) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        match listener.accept().await {
            Ok((stream, _)) => serve_connection(&state, &places, stream, false),
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

fn serve_connection(
    state: &Arc<AdminState>,
    places: &Arc<Semaphore>,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    is_admin: bool,
) {
    let (Ok(place), state) = (places.clone().try_acquire_owned(), state.clone()) else {
        return;
    };
    tokio::spawn(async move {
        let service = service_fn(|request| async {
            let call = Call::new(state.clone(), request);
            Ok::<_, Infallible>(
                route(call, is_admin)
                    .await
                    .unwrap_or_else(ApiError::into_reply),
            )
        });
        let mut builder = http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(256 << 10)
            .half_close(true);
        let _ = builder
            .serve_connection(TokioIo::new(stream), service)
            .await;
        drop(place);
    });
}

async fn route(call: Call, is_admin: bool) -> Result<Reply, ApiError> {
    let path = call.head.uri.path().to_owned();
    let decode = |segment: &str| {
        percent_encoding::percent_decode_str(segment)
            .decode_utf8_lossy()
            .into_owned()
    };
    let segments: Vec<String> = path.split('/').skip(1).map(decode).collect();
    let segments: Vec<&str> = segments.iter().map(String::as_str).collect();
    let not_found = || {
        ApiError::new(
            StatusCode::NOT_FOUND,
            "there is no such path",
            "GET /v1/openapi.json on the admin socket lists them",
        )
    };
    let method = if call.head.method == Method::HEAD {
        Method::GET
    } else {
        call.head.method.clone()
    };
    match (method, &segments[..]) {
        (Method::GET, ["metrics"]) => probes::metrics(call).await,
        (Method::GET, ["healthz"]) => probes::healthz(call).await,
        (Method::GET, ["servingz"]) => probes::servingz(&call),
        (Method::GET, ["readyz"]) => probes::readyz(&call),
        (_, ["v1", ..]) if !is_admin => Err(not_found()),
        (Method::GET, ["v1", "openapi.json"]) => {
            Ok(http::json(StatusCode::OK, &openapi::document()))
        }
        (Method::GET, ["v1", "status"]) => {
            Ok(http::json(StatusCode::OK, &status::Status::of(&call.state)))
        }
        (Method::GET, ["v1", "rules"]) => rules::get(call).await,
        (Method::PUT, ["v1", "rules"]) => rules::put(call).await,
        (Method::POST, ["v1", "apply"]) => rules::apply_bundle(call).await,
        (Method::GET, ["v1", "tenants", name]) => rules::get_tenant(&call, name),
        (Method::PUT, ["v1", "tenants", name]) => rules::put_tenant(call, name).await,
        (Method::DELETE, ["v1", "tenants", name]) => rules::delete_tenant(call, name).await,
        (method @ (Method::PUT | Method::DELETE), ["v1", "tenants", name, "gate"]) => {
            rules::set_gate(call, name, method == Method::PUT).await
        }
        (Method::PUT, ["v1", "modules", digest]) => rules::upload(call, digest).await,
        (Method::GET, ["v1", "explain"]) => observe::explain(call).await,
        (Method::DELETE, ["v1", "cache"]) => observe::flush_cache(call).await,
        (Method::GET, ["v1", "tail"]) => observe::tail(&call),
        (Method::GET, ["v1", "top"]) => observe::top(call).await,
        _ => {
            Err(openapi::methods_of(&segments).map_or_else(not_found, ApiError::method_not_allowed))
        }
    }
}
