//! The paths that look at queries and the cache.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use axum::body::{Body, HttpBody};
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use hyper::body::Frame;
use namegate_core::client::Transport;
use namegate_core::diagnostic::suggest;
use namegate_core::name::Name;
use namegate_core::net::Prefix;
use namegate_core::outcome::{Outcome, Reason};
use namegate_core::wire::rtype;
use namegate_sandbox::Effects;
use tokio::sync::mpsc;
use tokio::time::Interval;
use utoipa::IntoResponses;

use super::error::ApiError;
use super::openapi::{self, Responses};
use super::parameters::query_parameters;
use super::response::{Json, json_line};
use super::status::pool_status;
use super::{Admin, AdminState, off_thread};
use crate::api::{Flushed, Rcode, Span, TailLine, TopReport};
use crate::explain::{
    CacheView, Explainer, Explanation, Question, address_asked, parse_reply, parse_type,
};
use crate::telemetry::{Observer, Subscription, Tail, TailFilter, Top};

const JSON_LINES: &str = "application/x-ndjson";

query_parameters! {
    struct ExplainParameters {
        /// The name to ask for.
        name: Name,
        /// Default: A.
        r#type: Option<String>,
        /// The address asked. Default: the first of `tenant`.
        to: Option<IpAddr>,
        /// The tenant that asks.
        tenant: Option<String>,
        /// The client's address. Default: one that the tenant admits.
        from: Option<IpAddr>,
        /// udp (the default), tcp, doq, dot or doh.
        transport: Option<Transport>,
        /// The records of a reply to show to the response hooks, one on each line.
        reply: Option<String>,
        /// That reply's code, or `timeout`. Default: NOERROR.
        reply_rcode: Option<String>,
    }
}

/// What would happen to a query
#[utoipa::path(get, path = "/v1/explain", params(ExplainParameters), responses(Json<Explanation>))]
pub(super) async fn explain(
    State(state): Admin,
    parameters: ExplainParameters,
) -> Result<Json<Explanation>, ApiError> {
    let qtype = parameters.r#type.as_deref().unwrap_or("A");
    let qtype = parse_type(qtype)
        .map_err(|error| ApiError::bad_request(format!("{qtype:?} {}", error.cause), error.fix))?;
    let reply = parse_reply(
        parameters.reply.as_deref(),
        parameters.reply_rcode.as_deref(),
    )
    .map_err(|error| ApiError::bad_request(error.cause, error.fix))?;
    let snapshot = state.rules.load_full();
    let to = address_asked(&snapshot, parameters.to, parameters.tenant.as_deref())
        .map_err(|error| ApiError::bad_request(error.cause, error.fix))?;
    let question = Question::new(
        &snapshot,
        parameters.name,
        qtype,
        to,
        parameters.from,
        parameters.transport.unwrap_or(Transport::Udp),
    );
    let client = question.client;
    let explained = snapshot.clone();
    let explain =
        move || Explainer::new(explained, Effects::DryRun).explain(&question, reply.as_ref());
    let mut explanation = off_thread(explain)
        .await
        .map_err(|why| ApiError::bad_request(why, "ask something else"))?;
    let name = (explanation.pool.as_ref()).or(explanation.unready_pool.as_ref());
    if let Some(pool) = name.and_then(|name| snapshot.pools.named(name)) {
        let status = |readiness: &_| pool_status(pool, readiness, &state.traffic);
        explanation.health = Some(state.health.read(status));
        if explanation.pool.is_some() && !matches!(qtype, rtype::AXFR | rtype::IXFR) {
            explanation.cache = CacheView::of(&snapshot, &explanation, &client, pool);
        }
    }
    Ok(Json(explanation))
}

query_parameters! {
    struct FlushParameters {
        /// Only this tenant.
        tenant: Option<String>,
        /// Only names in this zone.
        suffix: Option<Name>,
    }
}

/// Forget cached and stale answers
#[utoipa::path(delete, path = "/v1/cache", params(FlushParameters), responses(Json<Flushed>))]
pub(super) async fn flush_cache(
    State(state): Admin,
    FlushParameters { tenant, suffix }: FlushParameters,
) -> Result<Json<Flushed>, ApiError> {
    let snapshot = state.rules.load_full();
    let tenants = match tenant {
        Some(name) => match snapshot.tenants.named(&name) {
            Some(tenant) => vec![tenant.clone()],
            None => return Err(ApiError::no_such_tenant(&snapshot, &name)),
        },
        None => snapshot.tenants.iter().cloned().collect(),
    };
    let flush = move || {
        let mut flushed = 0;
        for tenant in tenants {
            flushed += tenant.state.cache.flush(suffix.as_ref());
        }
        Flushed { flushed }
    };
    Ok(Json(off_thread(flush).await))
}

query_parameters! {
    struct TopParameters {
        /// How long to watch: 0.1 to 60. Default: 1.
        seconds: Option<f64>,
    }
}

/// The busiest tenants, names, clients and failures of the next seconds
#[utoipa::path(get, path = "/v1/top", params(TopParameters), responses(Json<TopReport>))]
pub(super) async fn top(
    State(state): Admin,
    parameters: TopParameters,
) -> Result<Json<TopReport>, ApiError> {
    let seconds = parameters.seconds.unwrap_or(1.0);
    if !(0.1..=60.0).contains(&seconds) {
        let error = "seconds is out of range";
        return Err(ApiError::bad_request(error, "use 0.1 to 60"));
    }
    let counts = Arc::new(Top::default());
    let started = Instant::now();
    let subscription = subscribe(&state, counts.clone())?;
    tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
    drop(subscription);
    Ok(Json(counts.report(started.elapsed().as_secs_f64())))
}

query_parameters! {
    struct TailParameters {
        /// Only this tenant.
        tenant: Option<String>,
        /// Only names in this zone.
        suffix: Option<Name>,
        /// As in namegate_queries_total.
        outcome: Option<Outcome>,
        /// As in namegate_queries_total.
        reason: Option<Reason>,
        /// Only replies with this code, as a name or a number.
        rcode: Option<Rcode>,
        /// Only clients at this address, or in this prefix.
        client: Option<Prefix>,
        /// Only queries that went to this pool, in any step.
        pool: Option<String>,
        /// Only queries that the backend at this address and port answered or was last waited for.
        backend: Option<SocketAddr>,
        /// Only queries that took longer, such as 100ms.
        slower_than: Option<Span>,
    }
}

/// Queries as they end, one on each line; empty lines are heartbeats
#[utoipa::path(get, path = "/v1/tail", params(TailParameters), responses(TailBody))]
pub(super) async fn tail(
    State(state): Admin,
    parameters: TailParameters,
) -> Result<TailBody, ApiError> {
    let snapshot = state.rules.load();
    if let Some(name) = &parameters.tenant
        && snapshot.tenants.named(name).is_none()
    {
        return Err(ApiError::no_such_tenant(&snapshot, name));
    }
    if let Some(name) = &parameters.pool
        && snapshot.pools.named(name).is_none()
    {
        let error = format!("there is no pool {name:?}");
        let fix = suggest(name, snapshot.rules.pools.keys().map(|it| &**it).take(1000));
        return Err(ApiError::new(StatusCode::NOT_FOUND, error, fix));
    }
    if let Some(address) = parameters.backend
        && !(snapshot.backends.iter()).any(|it| it.backend.key.address == address)
    {
        let error = format!("no pool has the backend {address}");
        let fix = "give the address and port of a backend, or filter by pool";
        return Err(ApiError::new(StatusCode::NOT_FOUND, error, fix));
    }
    let (observer, lines) = Tail::new(TailFilter {
        tenant: parameters.tenant,
        suffix: parameters.suffix,
        outcome: parameters.outcome,
        reason: parameters.reason,
        rcode: parameters.rcode,
        client: parameters.client,
        pool: parameters.pool,
        backend: parameters.backend,
        slower_than: parameters.slower_than,
    });
    Ok(TailBody {
        lines,
        heartbeat: tokio::time::interval(Duration::from_secs(1)),
        _subscription: subscribe(&state, Arc::new(observer))?,
    })
}

fn subscribe(state: &AdminState, observer: Arc<dyn Observer>) -> Result<Subscription, ApiError> {
    state.tap.subscribe(observer).ok_or_else(|| {
        let error = "too many live views are open";
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, error, "close one")
    })
}

pub(super) struct TailBody {
    lines: mpsc::Receiver<TailLine>,
    /// An empty line each second finds out that a reader has gone, even when no query matches.
    heartbeat: Interval,
    _subscription: Subscription,
}

impl HttpBody for TailBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        if let Poll::Ready(line) = self.lines.poll_recv(context) {
            return Poll::Ready(line.map(|line| Ok(Frame::data(json_line(&line)))));
        }
        ready!(self.heartbeat.poll_tick(context));
        Poll::Ready(Some(Ok(Frame::data(Bytes::from_static(b"\n")))))
    }
}

impl IntoResponse for TailBody {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, JSON_LINES)], Body::new(self)).into_response()
    }
}

impl IntoResponses for TailBody {
    fn responses() -> Responses {
        openapi::responses::<TailLine>(JSON_LINES, &[StatusCode::OK])
    }
}
