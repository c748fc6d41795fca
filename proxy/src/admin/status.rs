//! What is served now, never what was merely asked for.

use axum::extract::State;
use namegate_core::readiness::{PoolHealth, Readiness, Verification};
use namegate_core::snapshot::CompiledPool;

use super::Admin;
use super::response::Json;
use crate::api::{BackendStatus, ListenerStatus, PoolStatus, SetAside, Status};
use crate::clock;
use crate::fleet::NodeHandle;
use crate::telemetry::Traffic;

/// What is served now
#[utoipa::path(get, path = "/v1/status", responses(Json<Status>))]
pub(super) async fn get_status(State(state): Admin) -> Json<Status> {
    let snapshot = state.rules.load();
    let summary = state.control.summary();
    let ready = state.health.ready();
    let pools = state.health.read(|readiness| {
        let names = snapshot.rules.pools.keys();
        let pools = names.filter_map(|name| snapshot.pools.named(name));
        pools
            .map(|pool| pool_status(pool, readiness, &state.traffic))
            .collect()
    });
    let listeners = state.sockets.configured().iter().map(|it| ListenerStatus {
        protocol: it.transport,
        address: it.address,
    });
    Json(Status {
        ready: ready.ok,
        since: ready.since,
        reasons: ready.reasons,
        serving: state.health.serving().ok,
        version: snapshot.version,
        digest: snapshot.digest,
        tenants: snapshot.rules.tenants.len(),
        gated: snapshot.gated_names(),
        gates: summary.gates,
        durable: summary.is_saved,
        last_apply: summary.last_apply.map(Into::into),
        failed_rule_set: summary.failed_rule_set.map(Into::into),
        retrying: summary.is_retrying,
        pools,
        listeners: listeners.collect(),
        metrics: state.sockets.metrics_address(),
        workers: state.workers.handles().len(),
        pid: std::process::id(),
        release: env!("CARGO_PKG_VERSION").into(),
        fleet: state.fleet.as_ref().map(NodeHandle::status),
    })
}

pub(super) fn pool_status(
    pool: &CompiledPool,
    readiness: &Readiness,
    traffic: &Traffic,
) -> PoolStatus {
    // For a moment after a swap, readiness has yet to hear of a new pool.
    let health = readiness.pool(&pool.name);
    let state = health.map_or(Verification::Pending, PoolHealth::verification);
    let failing = health.filter(|_| state == Verification::Failing);
    let backends = backend_statuses(pool, health, traffic);
    let is_degraded = |it: &BackendStatus| it.set_aside.is_some() || !it.loops.is_empty();
    PoolStatus {
        name: pool.name.clone(),
        required: pool.config.required,
        state,
        reason: failing.map(PoolHealth::why),
        degraded: backends.iter().any(is_degraded),
        backends,
    }
}

fn backend_statuses(
    pool: &CompiledPool,
    health: Option<&PoolHealth>,
    traffic: &Traffic,
) -> Vec<BackendStatus> {
    let mut statuses = Vec::new();
    for backend in pool.backends.iter().map(|it| &it.backend) {
        let loops = health.into_iter().flat_map(PoolHealth::loops);
        let loops = loops.filter(|it| it.backend().serial == backend.serial);
        statuses.push(BackendStatus {
            address: backend.key.address,
            egress: backend.key.egress.clone(),
            state: backend.liveness(),
            connections: backend.open_connections(),
            traffic: traffic.recent(backend, clock::now()),
            set_aside: None,
            loops: loops.map(ToString::to_string).collect(),
        });
    }
    for ejection in pool.outliers.ejections(clock::now()) {
        statuses[ejection.position].set_aside = Some(SetAside {
            reason: ejection.fault,
            all_tenants: ejection.is_for_all_tenants,
            tenants: ejection.tenants,
        });
    }
    statuses
}
