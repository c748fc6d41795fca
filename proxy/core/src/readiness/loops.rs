//! Finds forwarding loops: a backend sends a query back, and this proxy would send it there again.
//!
//! A probe with a random name goes straight to a backend that seems unwell. It shows a loop only
//! if it comes back, passes the rules, and is bound for the same pool, where the backend could not
//! tell it from the first. A backend that hands names on to another pool or tenant is no loop.

use std::fmt;
use std::sync::Arc;

use super::{DirectQuery, ProbeQuestion, ProbeReply};
use crate::name::Name;
use crate::rules::{ConfigName, Identity};
use crate::snapshot::{Backend, CompiledPool, Snapshot};
use crate::wire::{rcode, rtype};

/// How many tenants a probe is followed through.
const MAX_HOPS: usize = 4;
/// A forwarder that is failing may hold a probe back, so one that stays away proves little.
const MISSES_TO_CLEAR: u32 = 5;

/// Where a loop may be.
#[derive(Clone)]
pub struct LoopSuspect {
    pub backend: Arc<Backend>,
    zone: Name,
    tenant: ConfigName,
}

impl PartialEq for LoopSuspect {
    fn eq(&self, other: &Self) -> bool {
        self.backend.serial == other.backend.serial
            && self.zone == other.zone
            && self.tenant == other.tenant
    }
}

#[derive(Clone)]
pub struct ForwardingLoop {
    suspect: LoopSuspect,
    /// The tenants as which its queries come back. Sorted, and never empty.
    returns_as: Vec<ConfigName>,
    misses: u32,
}

impl ForwardingLoop {
    pub fn backend(&self) -> &Backend {
        &self.suspect.backend
    }
}

impl fmt::Display for ForwardingLoop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "forwarding loop: {} sends names in \"{}\" back to this proxy, as tenant {}",
            self.backend().key.name(),
            self.suspect.zone,
            self.returns_as.join(" and "),
        )
    }
}

pub enum LoopChange {
    Found(ForwardingLoop),
    Gone(ForwardingLoop),
}

/// One search, which follows a probe from tenant to tenant. A pool has only one at a time.
pub struct LoopSearch {
    snapshot: Arc<Snapshot>,
    pool: Arc<CompiledPool>,
    suspect: LoopSuspect,
    /// The tenants that it has asked as, and last the one that asks next.
    path: Vec<ConfigName>,
    result: Option<SearchResult>,
}

enum SearchResult {
    Loop {
        returns_as: Vec<ConfigName>,
    },
    /// The backend found an answer without this pool.
    Answered,
    NotSeen,
}

impl LoopSearch {
    pub(super) fn new(
        snapshot: Arc<Snapshot>,
        pool: Arc<CompiledPool>,
        suspect: LoopSuspect,
    ) -> Self {
        Self {
            path: vec![suspect.tenant.clone()],
            snapshot,
            pool,
            suspect,
            result: None,
        }
    }

    pub fn backend(&self) -> &Backend {
        &self.suspect.backend
    }

    /// What to send the backend next, unless the search is over. No client may be able to guess
    /// `nonce`.
    pub fn next_query(&mut self, nonce: u64) -> Option<DirectQuery> {
        if self.result.is_some() || self.path.len() > MAX_HOPS {
            return None;
        }
        let tenant = self.snapshot.tenants.named(self.path.last()?)?;
        let name = self.pool.loops.expect(&self.suspect.zone, nonce);
        let query = DirectQuery::new(&self.snapshot, &self.pool, Some(tenant), &name, rtype::A);
        Some(query)
    }

    pub fn on_reply(&mut self, reply: ProbeReply) {
        let Some(tenant) = self.pool.loops.take_return() else {
            self.result = Some(match reply {
                Ok(code) if rcode::is_answer(code) => SearchResult::Answered,
                _ => SearchResult::NotSeen,
            });
            return;
        };
        if self.pool.config.identity == Identity::None {
            let returns_as = vec![tenant];
            self.result = Some(SearchResult::Loop { returns_as });
        } else if let Some(start) = self.path.iter().position(|it| *it == tenant) {
            let mut returns_as = self.path[start..].to_vec();
            returns_as.sort_unstable();
            self.result = Some(SearchResult::Loop { returns_as });
        } else {
            self.path.push(tenant);
        }
    }
}

/// The loops that are known in one pool.
#[derive(Default)]
pub(super) struct Loops(Vec<ForwardingLoop>);

impl Loops {
    pub fn all(&self) -> &[ForwardingLoop] {
        &self.0
    }

    /// The known loops, and then each of `questions` at each of `backends`.
    pub fn suspects(
        &self,
        pool: &CompiledPool,
        backends: &[Arc<Backend>],
        questions: &[ProbeQuestion],
    ) -> Vec<LoopSuspect> {
        // Without an identity, the backend cannot tell who asks.
        let is_anonymous = pool.config.identity == Identity::None;
        let mut suspects: Vec<LoopSuspect> = self.0.iter().map(|it| it.suspect.clone()).collect();
        for backend in backends {
            for question in questions {
                let is_same = |it: &LoopSuspect| {
                    it.backend.serial == backend.serial
                        && it.zone == question.name
                        && (is_anonymous || it.tenant == question.tenant)
                };
                if !suspects.iter().any(is_same) {
                    suspects.push(LoopSuspect {
                        backend: backend.clone(),
                        zone: question.name.clone(),
                        tenant: question.tenant.clone(),
                    });
                }
            }
        }
        suspects
    }

    pub fn record(&mut self, search: LoopSearch) -> Option<LoopChange> {
        let known = self.0.iter().position(|it| it.suspect == search.suspect);
        let mut change = None;
        match (search.result.unwrap_or(SearchResult::NotSeen), known) {
            (SearchResult::Loop { returns_as }, Some(index)) => {
                self.0[index].returns_as = returns_as;
                self.0[index].misses = 0;
            }
            (SearchResult::Loop { returns_as }, None) => {
                let found = ForwardingLoop {
                    suspect: search.suspect,
                    returns_as,
                    misses: 0,
                };
                self.0.push(found.clone());
                change = Some(LoopChange::Found(found));
            }
            (SearchResult::NotSeen, Some(index)) if self.0[index].misses + 1 < MISSES_TO_CLEAR => {
                self.0[index].misses += 1;
            }
            (_, Some(index)) => change = Some(LoopChange::Gone(self.0.remove(index))),
            (_, None) => return None,
        }
        let names = self.0.iter().flat_map(|it| &it.returns_as);
        let tenants = names.filter_map(|name| search.snapshot.tenants.named(name));
        let serials = tenants.map(|tenant| tenant.serial).collect();
        search.pool.loops.set_looping(serials);
        change
    }
}
