//! The read-only paths.

use http_body_util::{BodyExt, Full};
use hyper::StatusCode;

use super::http::{self, ApiError, Call, Reply};
use super::metrics;
use crate::health::Verdict;

pub(super) async fn metrics(call: Call) -> Result<Reply, ApiError> {
    // A ping also makes each worker write down the gauges that it does not keep up to date.
    call.state.workers.ping().await;
    let text = http::off_thread(move || metrics::render(&call.state)).await;
    Ok(http::reply(
        StatusCode::OK,
        "text/plain; version=0.0.4; charset=utf-8",
        Full::from(text).boxed(),
    ))
}

pub(super) async fn healthz(call: Call) -> Result<Reply, ApiError> {
    let ok = call.state.workers.ping().await;
    let reasons = Vec::from_iter((!ok).then(|| "a worker does not answer".into()));
    Ok(verdict(&Verdict {
        ok,
        since: call.state.started_at.clone(),
        reasons,
    }))
}

pub(super) fn servingz(call: &Call) -> Result<Reply, ApiError> {
    Ok(verdict(&call.state.health.serving()))
}

pub(super) fn readyz(call: &Call) -> Result<Reply, ApiError> {
    call.allow_only(&["tenant"])?;
    let (health, tenant) = (&call.state.health, call.parameter::<String>("tenant")?);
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
