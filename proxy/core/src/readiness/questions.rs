//! Which questions verify a pool.

use std::fmt;

use crate::ids::{PoolSlot, Slot};
use crate::name::Name;
use crate::rules::{ConfigName, probe_zone};
use crate::snapshot::{CompiledPool, CompiledTenant, Snapshot};
use crate::wire::{build_query, class, flag, rtype, type_text};

/// One tenant's broken zone must not fail a pool, so several questions are tried.
pub(super) const MAX_QUESTIONS: usize = 8;

/// A real query, and the tenant that asks it.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct ProbeQuestion {
    pub tenant: ConfigName,
    pub name: Name,
    pub qtype: u16,
}

impl ProbeQuestion {
    pub fn to_wire(&self, id: u16) -> Vec<u8> {
        build_query(id, flag::RD, self.name.wire(), self.qtype, class::IN)
    }
}

impl fmt::Display for ProbeQuestion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let qtype = type_text(self.qtype);
        write!(f, "{} {qtype}, asked as {}", self.name, self.tenant)
    }
}

/// What may be asked of each pool of one snapshot. Finding that may visit every tenant, so it is
/// a step of its own, which needs no lock.
pub struct Questions(Vec<Vec<ProbeQuestion>>);

impl Questions {
    pub fn new(snapshot: &Snapshot) -> Self {
        let mut all = vec![Vec::new(); snapshot.pools.span()];
        let mut pools_with_room = 0;
        for pool in snapshot.pools.iter() {
            match &pool.config.health.tenant {
                Some(name) => {
                    if let Some(tenant) = snapshot.tenants.named(name) {
                        add_questions(&mut all[pool.slot.index()], pool, tenant);
                    }
                }
                None => pools_with_room += 1,
            }
        }

        // Gated tenants come last: the backend may have forgotten them already.
        let is_gated = |tenant: &CompiledTenant| snapshot.gates.contains_key(&tenant.slot);
        let ungated = snapshot.tenants.iter().filter(|it| !is_gated(it));
        let gated = snapshot.tenants.iter().filter(|it| is_gated(it));
        for tenant in ungated.chain(gated) {
            if pools_with_room == 0 {
                break;
            }
            if tenant.config.addresses.is_empty() {
                continue;
            }
            for &slot in &tenant.grants {
                let pool = &snapshot.pools[slot];
                let questions = &mut all[slot.index()];
                if pool.config.health.tenant.is_none() && questions.len() < MAX_QUESTIONS {
                    add_questions(questions, pool, tenant);
                    if questions.len() == MAX_QUESTIONS {
                        pools_with_room -= 1;
                    }
                }
            }
        }
        Self(all)
    }

    pub fn of(&self, pool: PoolSlot) -> &[ProbeQuestion] {
        &self.0[pool.index()]
    }
}

/// The pool's `health.name`, or else the SOA of each zone that `tenant` routes to it.
fn add_questions(questions: &mut Vec<ProbeQuestion>, pool: &CompiledPool, tenant: &CompiledTenant) {
    let question = |name: &Name, qtype| ProbeQuestion {
        tenant: tenant.name.clone(),
        name: name.clone(),
        qtype,
    };
    if let Some(name) = &pool.config.health.name {
        questions.push(question(name, rtype::A));
        return;
    }
    for (zone, route) in tenant.config.routes.iter().rev() {
        if questions.len() == MAX_QUESTIONS {
            break;
        }
        if route.pool() == Some(&pool.name) {
            questions.push(question(&probe_zone(zone), rtype::SOA));
        }
    }
}
