//! What is served now, never what was merely asked for.

use std::net::SocketAddr;

use namegate_core::client::Transport;
use namegate_core::digest::Digest;
use namegate_core::rules::ConfigName;
use namegate_core::snapshot::Liveness;
use namegate_core::state::Gate;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::AdminState;
use crate::control::LastApply;
use crate::health::PoolState;

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct Status {
    pub ready: bool,
    /// When `ready` last changed.
    pub since: String,
    /// Why it is not ready.
    pub reasons: Vec<String>,
    pub serving: bool,
    pub version: u64,
    /// Absent until a rule set is installed.
    pub digest: Option<Digest>,
    pub tenants: usize,
    pub gated: Vec<ConfigName>,
    /// The first 1,000.
    pub gates: Vec<Gate>,
    /// False while the disk refuses a gate.
    pub durable: bool,
    /// The last apply that this process judged.
    pub last_apply: Option<LastApply>,
    /// A failed apply is being tried again.
    pub retrying: bool,
    pub pools: Vec<PoolStatus>,
    pub listeners: Vec<ListenerStatus>,
    pub metrics: Option<SocketAddr>,
    pub workers: usize,
    pub pid: u32,
    /// The version of namegate.
    pub release: String,
}

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct PoolStatus {
    pub name: ConfigName,
    pub required: bool,
    pub state: PoolState,
    /// Why it is failing.
    pub reason: Option<String>,
    pub backends: Vec<BackendStatus>,
}

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct BackendStatus {
    pub address: SocketAddr,
    pub state: Liveness,
    pub connections: u32,
}

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct ListenerStatus {
    pub protocol: Transport,
    pub address: SocketAddr,
}

impl Status {
    pub(crate) fn of(state: &AdminState) -> Self {
        let (snapshot, summary, ready) = (
            state.rules.load(),
            state.control.summary(),
            state.health.ready(),
        );
        let pools = snapshot
            .rules
            .pools
            .keys()
            .filter_map(|name| snapshot.pools.named(name))
            .map(|pool| {
                let (state, why) = state.health.pool(&pool.name);
                let backends = pool.backends.iter().map(|member| &member.backend);
                let backends = backends.map(|it| BackendStatus {
                    address: it.key.address,
                    state: it.liveness(),
                    connections: it.open_connections(),
                });
                let reason = (state == PoolState::Failing).then_some(why);
                PoolStatus {
                    name: pool.name.clone(),
                    required: pool.config.required,
                    state,
                    reason,
                    backends: backends.collect(),
                }
            });

        let listeners = state.sockets.listeners.iter();
        Self {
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
            last_apply: summary.last_apply.map(LastApply::from),
            retrying: summary.is_retrying,
            pools: pools.collect(),
            listeners: listeners
                .map(|it| ListenerStatus {
                    protocol: it.transport,
                    address: it.address,
                })
                .collect(),
            metrics: state
                .sockets
                .metrics
                .as_ref()
                .and_then(|it| crate::sockets::local_address(it).ok()),
            workers: state.workers.handles().len(),
            pid: std::process::id(),
            release: env!("CARGO_PKG_VERSION").into(),
        }
    }
}
