//! Asks a tenant's pools as that tenant, when someone wants to know whether it is ready.
//!
//! Anyone who reaches the metrics port may ask, so a result is shared for a second, and the
//! queries of all tenants together are paced.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use hashbrown::{HashMap, HashSet};

use super::questions::MAX_QUESTIONS;
use super::{PROBE_INTERVAL, PoolCheck, PoolResult, ProbeQuestion};
use crate::ids::TenantSerial;
use crate::rules::probe_zone;
use crate::snapshot::{CompiledPool, CompiledTenant, Snapshot};
use crate::time::Time;
use crate::wire::rtype;

/// The least time between two queries.
const QUERY_SPACING: Duration = Duration::from_millis(5);
/// How many tenants are probed at once.
const MAX_RUNNING: usize = 256;
/// How many of one tenant's pools are asked.
const MAX_POOLS: usize = 16;

pub enum TenantStep {
    /// Why it is not ready. Empty if it is.
    Done(Vec<String>),
    /// Run these, and give their results to `Readiness::on_tenant_probe`. Then ask again.
    Probe(TenantCheck, Vec<PoolCheck>),
    /// Ask again after the next result.
    Wait,
}

/// What a probe speaks for. It keeps nothing of a withdrawn tenant alive.
pub struct TenantCheck {
    serial: TenantSerial,
    tenant: Weak<CompiledTenant>,
    pools: Vec<Weak<CompiledPool>>,
}

impl TenantCheck {
    fn is_same(&self, other: &Self) -> bool {
        let pools = self.pools.iter().map(Weak::as_ptr);
        self.tenant.ptr_eq(&other.tenant) && pools.eq(other.pools.iter().map(Weak::as_ptr))
    }
}

#[derive(Default)]
pub(super) struct TenantProbes {
    running: HashSet<TenantSerial>,
    results: HashMap<TenantSerial, TenantResult>,
    /// The keys of `results`, in the order that they expire.
    expiries: VecDeque<(Time, TenantSerial)>,
    next_query: Option<Time>,
}

struct TenantResult {
    check: TenantCheck,
    reasons: Vec<String>,
}

impl TenantProbes {
    pub fn step(
        &mut self,
        snapshot: &Snapshot,
        tenant: &Arc<CompiledTenant>,
        now: Time,
    ) -> TenantStep {
        while let Some((_, serial)) = self.expiries.pop_front_if(|it| it.0 <= now) {
            self.results.remove(&serial);
        }
        let questions = questions(snapshot, tenant);
        let check = TenantCheck {
            serial: tenant.serial,
            tenant: Arc::downgrade(tenant),
            pools: questions
                .iter()
                .map(|(pool, _)| Arc::downgrade(pool))
                .collect(),
        };
        match self.results.get(&tenant.serial) {
            Some(result) if result.check.is_same(&check) => {
                TenantStep::Done(result.reasons.clone())
            }
            _ if questions.is_empty() => TenantStep::Done(Vec::new()),
            _ if self.running.len() >= MAX_RUNNING || !self.running.insert(tenant.serial) => {
                TenantStep::Wait
            }
            _ => {
                let start = |(pool, questions): (&Arc<CompiledPool>, Vec<_>)| {
                    PoolCheck::new(pool.clone(), questions.into(), 0)
                };
                TenantStep::Probe(check, questions.into_iter().map(start).collect())
            }
        }
    }

    pub fn query_time(&mut self, now: Time) -> Time {
        let time = self.next_query.map_or(now, |next| next.max(now));
        self.next_query = Some(time + QUERY_SPACING);
        time
    }

    pub fn record(&mut self, check: TenantCheck, results: Vec<PoolResult>, now: Time) {
        let mut reasons = Vec::new();
        for (pool, result) in check.pools.iter().zip(results) {
            if let (Some(pool), Err(why)) = (pool.upgrade(), result) {
                reasons.push(format!("pool {} is not verified: {why}", pool.name));
            }
        }
        let serial = check.serial;
        self.running.remove(&serial);
        if self
            .results
            .insert(serial, TenantResult { check, reasons })
            .is_some()
        {
            self.expiries.retain(|(_, known)| *known != serial);
        }
        self.expiries.push_back((now + PROBE_INTERVAL, serial));
    }
}

/// For each required pool of `tenant` that has any: its `health.name`, and then the SOA of the
/// zones that the tenant routes to it. That name may be one that only `health.tenant` is given.
fn questions<'a>(
    snapshot: &'a Snapshot,
    tenant: &CompiledTenant,
) -> Vec<(&'a Arc<CompiledPool>, Vec<ProbeQuestion>)> {
    let mut all = Vec::new();
    if tenant.config.addresses.is_empty() {
        return all;
    }
    let question = |name, qtype| ProbeQuestion {
        tenant: tenant.name.clone(),
        name,
        qtype,
    };
    let granted = tenant
        .grants
        .iter()
        .filter_map(|slot| snapshot.pools.get(*slot));
    for pool in granted.filter(|pool| pool.config.required).take(MAX_POOLS) {
        let health_name = pool.config.health.name.iter();
        let routes = tenant.config.routes.iter().rev();
        let zones = routes.filter(|(_, route)| route.pools().any(|it| *it == pool.name));
        let questions: Vec<_> = health_name
            .map(|name| question(name.clone(), rtype::A))
            .chain(zones.map(|(zone, _)| question(probe_zone(zone), rtype::SOA)))
            .take(MAX_QUESTIONS)
            .collect();
        if !questions.is_empty() {
            all.push((pool, questions));
        }
    }
    all
}
