//! Retained policies that no longer load. Each fails on every query.

use super::MAX_REASONS;
use crate::rules::{Mode, OnFailure};
use crate::snapshot::{CompiledPolicy, CompiledTenant, Snapshot};

#[derive(Default)]
pub(super) struct UnloadedPolicies {
    /// For the first few.
    reasons: Vec<String>,
    stop_every_tenant: bool,
}

impl UnloadedPolicies {
    pub fn new(snapshot: &Snapshot) -> Self {
        let reasons: Vec<String> = snapshot
            .unloaded_policies()
            .take(MAX_REASONS)
            .map(reason)
            .collect();
        let mut tenants = snapshot.tenants.iter().peekable();
        let stop_every_tenant = tenants.peek().is_some()
            && tenants.all(|tenant| tenant.chain.iter().any(|it| stops_queries(it)));
        Self {
            reasons,
            stop_every_tenant,
        }
    }

    pub fn stop_every_tenant(&self) -> bool {
        self.stop_every_tenant
    }

    /// Why one tenant is not ready or, without one, the node. A policy whose failures pass counts
    /// too, since what it should block is served.
    pub fn reasons(&self, tenant: Option<&CompiledTenant>) -> Vec<String> {
        let Some(tenant) = tenant else {
            return self.reasons.clone();
        };
        let unloaded = tenant.chain.iter().filter(|it| it.program.is_none());
        unloaded.map(|it| reason(it)).collect()
    }
}

fn stops_queries(policy: &CompiledPolicy) -> bool {
    policy.program.is_none()
        && policy.config.mode == Mode::Enforce
        && policy.config.on_failure != OnFailure::Pass
}

fn reason(policy: &CompiledPolicy) -> String {
    format!("{} did not load, and the log says why", policy.describe())
}
