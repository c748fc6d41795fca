//! The proxy's side of `namegate top`.

use std::hash::Hash;
use std::net::IpAddr;

use hashbrown::HashMap;
use namegate_core::engine::Event;
use namegate_core::name;
use namegate_core::outcome::{Outcome, Reason};
use namegate_core::rules::ConfigName;
use namegate_core::wire::rcode_text;
use parking_lot::Mutex;

use super::Observer;
use crate::api::{TopReport, TopRow};

const MAX_COUNTED: usize = 8192;
const TOP_ROWS: usize = 20;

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
            rcodes: counts.rcodes.rows(|code| rcode_text(*code)),
        }
    }
}

impl Observer for Top {
    fn observe(&self, event: &Event<'_>) {
        let tenant = event.tenant().map(|tenant| tenant.name.clone());
        let name = event.query.name().to_ascii_lowercase();
        let mut counts = self.0.lock();
        counts.queries += 1;
        counts.tenants.add(tenant.clone());
        counts.names.add(name);
        counts.clients.add((tenant, event.client.source.ip()));
        if event.reply.is_some() {
            counts.rcodes.add(event.rcode);
        }
        if event.reason.outcome() != Outcome::Answered {
            counts.failures.add(event.reason);
        }
    }
}

#[derive(Default)]
struct Counts {
    queries: u64,
    tenants: Busiest<Option<ConfigName>>,
    names: Busiest<Vec<u8>>,
    clients: Busiest<(Option<ConfigName>, IpAddr)>,
    failures: Busiest<Reason>,
    rcodes: Busiest<u16>,
}

/// Counts in bounded memory. When it is full, the rarer half is forgotten, so the busiest keys
/// stay.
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
