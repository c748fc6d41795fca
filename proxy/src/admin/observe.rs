//! The paths that look at queries and the cache.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::{Body, Frame};
use namegate_core::client::Transport;
use namegate_core::name::Name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::time::Interval;

use super::http::{self, ApiError, Call, Reply};
use crate::explain::{self, Explainer, Question};
use crate::telemetry::live::{Tail, TailFilter, TailLine, Top};
use crate::telemetry::{Observer, Subscription};

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct Flushed {
    /// How many answers were forgotten.
    pub flushed: usize,
}

pub(super) async fn explain(call: Call) -> Result<Reply, ApiError> {
    call.allow_only(&["name", "type", "to", "from", "transport"])?;
    let qtype = call
        .parameter::<String>("type")?
        .unwrap_or_else(|| "A".into());
    let qtype = explain::parse_type(&qtype).map_err(|mistake| {
        ApiError::bad_request(format!("{qtype:?} {}", mistake.cause), mistake.fix)
    })?;
    let (snapshot, transport) = (
        call.state.rules.load_full(),
        call.parameter("transport")?.unwrap_or(Transport::Udp),
    );
    let question = Question::new(
        &snapshot,
        call.required("name")?,
        qtype,
        call.required("to")?,
        call.parameter("from")?,
        transport,
    );
    let explanation = http::off_thread(move || {
        Explainer::new(snapshot, namegate_sandbox::Effects::DryRun).explain(&question, None)
    })
    .await;
    Ok(http::json(
        StatusCode::OK,
        &explanation.map_err(|why| ApiError::bad_request(why, "ask something else"))?,
    ))
}

pub(super) async fn flush_cache(call: Call) -> Result<Reply, ApiError> {
    call.allow_only(&["tenant", "suffix"])?;
    let (snapshot, zone) = (
        call.state.rules.load_full(),
        call.parameter::<Name>("suffix")?,
    );
    let named = |name: String| {
        snapshot
            .tenants
            .named(&name)
            .cloned()
            .ok_or_else(|| ApiError::no_tenant(&call.state, &name))
    };
    let tenants = match call.parameter("tenant")?.map(named).transpose()? {
        Some(tenant) => vec![tenant],
        None => snapshot.tenants.iter().cloned().collect(),
    };
    let flushed = http::off_thread(move || {
        tenants
            .iter()
            .map(|tenant| tenant.state.cache.flush(zone.as_ref()))
            .sum()
    })
    .await;
    Ok(http::json(StatusCode::OK, &Flushed { flushed }))
}

fn subscribe(call: &Call, observer: Arc<dyn Observer>) -> Result<Subscription, ApiError> {
    call.state.tap.subscribe(observer).ok_or_else(|| {
        ApiError::new(
            StatusCode::TOO_MANY_REQUESTS,
            "too many live views are open",
            "close one",
        )
    })
}

pub(super) async fn top(call: Call) -> Result<Reply, ApiError> {
    call.allow_only(&["seconds"])?;
    let seconds = Some(call.parameter("seconds")?.unwrap_or(1.0))
        .filter(|seconds| (0.1..=60.0).contains(seconds));
    let seconds =
        seconds.ok_or_else(|| ApiError::bad_request("seconds is out of range", "use 0.1 to 60"))?;
    let (top, started) = (Arc::new(Top::default()), Instant::now());
    let subscription = subscribe(&call, top.clone())?;
    tokio::time::sleep(Duration::from_secs_f64(seconds)).await;
    drop(subscription);
    Ok(http::json(
        StatusCode::OK,
        &top.report(started.elapsed().as_secs_f64()),
    ))
}

pub(super) fn tail(call: &Call) -> Result<Reply, ApiError> {
    call.allow_only(&["tenant", "suffix", "outcome", "reason"])?;
    let (tenant, suffix) = (
        call.parameter::<String>("tenant")?,
        call.parameter("suffix")?,
    );
    if let Some(unknown) = tenant
        .as_ref()
        .filter(|name| call.state.rules.load().tenants.named(name).is_none())
    {
        return Err(ApiError::no_tenant(&call.state, unknown));
    }
    let (tail, lines) = Tail::new(TailFilter {
        tenant,
        suffix,
        outcome: call.parameter("outcome")?,
        reason: call.parameter("reason")?,
    });
    let body = Lines {
        lines,
        heartbeat: tokio::time::interval(Duration::from_secs(1)),
        _subscription: subscribe(call, Arc::new(tail))?,
    };
    Ok(http::reply(
        StatusCode::OK,
        "application/x-ndjson",
        body.boxed(),
    ))
}

struct Lines {
    lines: mpsc::Receiver<TailLine>,
    /// An empty line each second finds out that a reader has gone, even when no query matches.
    heartbeat: Interval,
    _subscription: Subscription,
}

impl Body for Lines {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        if let Poll::Ready(line) = self.lines.poll_recv(context) {
            return Poll::Ready(line.map(|line| Ok(Frame::data(http::json_line(&line)))));
        }
        ready!(self.heartbeat.poll_tick(context));
        Poll::Ready(Some(Ok(Frame::data(Bytes::from_static(b"\n")))))
    }
}
