//! The proxy's side of `namegate tail` and `namegate top`.

use std::hash::Hash;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hashbrown::HashMap;
use namegate_core::client::Transport;
use namegate_core::engine::Event;
use namegate_core::name::{self, Name};
use namegate_core::outcome::{Outcome, Reason};
use namegate_core::rules::ConfigName;
use namegate_core::wire::{rcode_text, type_text};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::Observer;
use crate::clock;

const TAIL_BACKLOG: usize = 1024;
const MAX_COUNTED: usize = 8192;
const TOP_ROWS: usize = 20;

/// One finished query.
#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct TailLine {
    pub at: String,
    pub tenant: Option<ConfigName>,
    pub client: String,
    pub asked: String,
    pub transport: Transport,
    pub name: String,
    pub qtype: String,
    pub outcome: Outcome,
    pub reason: Reason,
    /// Absent if no reply was sent.
    pub rcode: Option<String>,
    /// The policy or route that decided it.
    pub rule: Option<String>,
    pub pool: Option<ConfigName>,
    pub micros: u64,
    /// How many matching queries were left out just before this one, because the reader was too slow.
    pub missed: u64,
}

#[derive(Default)]
pub struct TailFilter {
    pub tenant: Option<String>,
    pub suffix: Option<Name>,
    pub outcome: Option<Outcome>,
    pub reason: Option<Reason>,
}

pub struct Tail {
    filter: TailFilter,
    lines: mpsc::Sender<TailLine>,
    missed: AtomicU64,
}

impl Tail {
    pub fn new(filter: TailFilter) -> (Self, mpsc::Receiver<TailLine>) {
        let (lines, receiver) = mpsc::channel(TAIL_BACKLOG);
        (
            Self {
                filter,
                lines,
                missed: AtomicU64::new(0),
            },
            receiver,
        )
    }
}

impl Observer for Tail {
    fn observe(&self, event: &Event<'_>) {
        let TailFilter {
            tenant,
            suffix,
            outcome,
            reason,
        } = &self.filter;
        let is_wanted = tenant.as_ref().is_none_or(|wanted| {
            event
                .tenant()
                .is_some_and(|tenant| *tenant.name == **wanted)
        }) && outcome.is_none_or(|wanted| wanted == event.reason.outcome())
            && reason.is_none_or(|wanted| wanted == event.reason)
            && suffix
                .as_ref()
                .is_none_or(|zone| zone.covers(&event.query.name().to_ascii_lowercase()));
        if !is_wanted {
            return;
        }
        let Ok(place) = self.lines.try_reserve() else {
            self.missed.fetch_add(1, Relaxed);
            return;
        };
        place.send(TailLine {
            at: clock::timestamp(),
            tenant: event.tenant().map(|tenant| tenant.name.clone()),
            client: event.client.source.to_string(),
            asked: event.client.destination.to_string(),
            transport: event.client.transport,
            name: name::to_text(event.query.name()),
            qtype: type_text(event.query.qtype()),
            outcome: event.reason.outcome(),
            reason: event.reason,
            rcode: event.reply.map(|_| rcode_text(event.rcode)),
            rule: event.rule(),
            pool: event
                .pool
                .map(|slot| event.snapshot.pools[slot].name.clone()),
            micros: event.took.as_micros() as u64,
            missed: self.missed.swap(0, Relaxed),
        });
    }
}

/// The busiest of each kind, over a span of time.
#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct TopReport {
    pub seconds: f64,
    pub queries: u64,
    pub tenants: Vec<TopRow>,
    pub names: Vec<TopRow>,
    pub clients: Vec<TopRow>,
    /// Reasons other than an answer.
    pub failures: Vec<TopRow>,
}

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct TopRow {
    pub key: String,
    pub queries: u64,
}

/// Counts in bounded memory. When it is full, the rarer half is forgotten, so the busiest keys stay.
struct Busiest<K>(HashMap<K, u64>);

impl<K: Eq + Hash> Busiest<K> {
    fn add(&mut self, key: K) {
        if self.0.len() >= MAX_COUNTED {
            let mut counts: Vec<u64> = self.0.values().copied().collect();
            let median = *counts.select_nth_unstable(MAX_COUNTED / 2).1;
            self.0.retain(|_, count| *count > median);
        }
        *self.0.entry(key).or_default() += 1;
    }

    fn rows(&self, show: impl Fn(&K) -> String) -> Vec<TopRow> {
        let mut all: Vec<(&K, &u64)> = self.0.iter().collect();
        all.sort_unstable_by_key(|(_, count)| std::cmp::Reverse(**count));
        all.into_iter()
            .take(TOP_ROWS)
            .map(|(key, count)| TopRow {
                key: show(key),
                queries: *count,
            })
            .collect()
    }
}

impl<K> Default for Busiest<K> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

#[derive(Default)]
struct Counts {
    queries: u64,
    tenants: Busiest<Option<ConfigName>>,
    names: Busiest<Vec<u8>>,
    clients: Busiest<(Option<ConfigName>, IpAddr)>,
    failures: Busiest<Reason>,
}

#[derive(Default)]
pub struct Top(Mutex<Counts>);

impl Top {
    pub fn report(&self, seconds: f64) -> TopReport {
        let counts = std::mem::take(&mut *self.0.lock());
        let tenant = |name: &Option<ConfigName>| name.as_deref().unwrap_or("(none)").to_owned();
        TopReport {
            seconds,
            queries: counts.queries,
            tenants: counts.tenants.rows(tenant),
            names: counts.names.rows(|wire| name::to_text(wire)),
            clients: counts
                .clients
                .rows(|(name, address)| format!("{address} in {}", tenant(name))),
            failures: counts.failures.rows(Reason::to_string),
        }
    }
}

impl Observer for Top {
    fn observe(&self, event: &Event<'_>) {
        let (tenant, name) = (
            event.tenant().map(|tenant| tenant.name.clone()),
            event.query.name().to_ascii_lowercase(),
        );
        let mut counts = self.0.lock();
        counts.queries += 1;
        counts.tenants.add(tenant.clone());
        counts.names.add(name);
        counts.clients.add((tenant, event.client.source.ip()));
        if event.reason.outcome() != Outcome::Answered {
            counts.failures.add(event.reason);
        }
    }
}
