//! The read-only paths.

use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::StatusCode;
use tokio::sync::oneshot;

use super::http::{self, ApiError, Call, Reply};
use crate::health::Verdict;
use crate::node::Shared;
use crate::telemetry::metrics;
use crate::worker::Command;

const PING_LIMIT: Duration = Duration::from_secs(2);

async fn workers_answer(shared: &Shared) -> bool {
    let pings = shared.workers.iter().map(|worker| {
        let (done, answered) = oneshot::channel();
        let _ = worker.commands.send(Command::Ping(done));
        answered
    });
    let pings: Vec<_> = pings.collect();
    let all = async {
        for ping in pings {
            ping.await?;
        }
        Ok::<_, oneshot::error::RecvError>(())
    };
    matches!(tokio::time::timeout(PING_LIMIT, all).await, Ok(Ok(())))
}

pub(super) async fn metrics(call: Call) -> Result<Reply, ApiError> {
    // A ping also makes each worker write down the gauges that it does not keep up to date.
    workers_answer(&call.shared).await;
    let text = http::off_thread(move || metrics::render(&call.shared)).await;
    Ok(http::reply(
        StatusCode::OK,
        "text/plain; version=0.0.4; charset=utf-8",
        Full::from(text).boxed(),
    ))
}

pub(super) async fn healthz(call: Call) -> Result<Reply, ApiError> {
    let ok = workers_answer(&call.shared).await;
    let reasons = Vec::from_iter((!ok).then(|| "a worker does not answer".into()));
    Ok(verdict(&Verdict {
        ok,
        since: call.shared.started_at.clone(),
        reasons,
    }))
}

pub(super) fn servingz(call: &Call) -> Result<Reply, ApiError> {
    Ok(verdict(&call.shared.health.serving()))
}

pub(super) fn readyz(call: &Call) -> Result<Reply, ApiError> {
    call.allow_only(&["tenant"])?;
    let (health, tenant) = (&call.shared.health, call.parameter::<String>("tenant")?);
    let Some(tenant) = tenant else {
        return Ok(verdict(&health.ready()));
    };
    // It is not ready, and may soon be: the sidecar asks this about a tenant that it has just pushed.
    let reasons = health
        .tenant_reasons(&tenant)
        .unwrap_or_else(|| vec!["there is no such tenant".into()]);
    Ok(verdict(&Verdict {
        ok: reasons.is_empty(),
        reasons,
        ..health.ready()
    }))
}

fn verdict(verdict: &Verdict) -> Reply {
    http::json(
        if verdict.ok {
            StatusCode::OK
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        },
        verdict,
    )
}
