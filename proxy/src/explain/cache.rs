//! What the running proxy's cache holds for a query that is being explained.

use namegate_core::cache::Held;
use namegate_core::client::Client;
use namegate_core::engine::peek_cache;
use namegate_core::name::Name;
use namegate_core::snapshot::{CompiledPool, Snapshot};
use namegate_core::wire::{self, MessageRef, build_query, class, edns, flag, rcode_text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Explanation;
use crate::clock;

const DNSSEC_OK: u16 = 0x8000;

namegate_core::keywords! {
    /// `off`: the pool does not cache. `stale`: an expired answer, which serves if the pool fails.
    /// `failure`: the last try failed, and the pool is not asked again for a moment.
    pub enum CacheState {
        Fresh = "fresh",
        Stale = "stale",
        Failure = "failure",
        Empty = "empty",
        Off = "off",
    }
}

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct CacheView {
    pub state: CacheState,
    /// Of the answer that is held.
    pub rcode: Option<String>,
    /// How much longer it stays in this state.
    pub seconds: Option<u64>,
}

impl CacheView {
    /// For the step of `explanation` that goes to `pool`, which is its last.
    pub fn of(
        snapshot: &Snapshot,
        explanation: &Explanation,
        client: &Client,
        pool: &CompiledPool,
    ) -> Option<Self> {
        if !pool.config.cache {
            return Some(Self::without_entry(CacheState::Off));
        }
        let tenant = snapshot.tenants.slot_of(explanation.tenant.as_ref()?)?;
        let (name, qtype) = match explanation.follow_ups.last() {
            Some(step) => (&step.name, &step.qtype),
            None => (&explanation.name, &explanation.qtype),
        };
        let queries = spellings(name, wire::parse_type(qtype)?);
        let held = queries.iter().filter_map(|bytes| {
            let query = MessageRef::parse(bytes).ok()?;
            peek_cache(snapshot, query, client, tenant, pool.slot, clock::now())
        });
        let best = held.map(Self::from).min_by_key(|view| view.state);
        Some(best.unwrap_or(Self::without_entry(CacheState::Empty)))
    }

    fn without_entry(state: CacheState) -> Self {
        Self {
            state,
            rcode: None,
            seconds: None,
        }
    }
}

impl From<Held> for CacheView {
    fn from(held: Held) -> Self {
        let (state, rcode, left) = match held {
            Held::Fresh { rcode, left } => (CacheState::Fresh, Some(rcode), left),
            Held::Stale { rcode, left } => (CacheState::Stale, Some(rcode), left),
            Held::Failure { left } => (CacheState::Failure, None, left),
        };
        Self {
            state,
            rcode: rcode.map(rcode_text),
            seconds: Some(left.as_secs_f64().ceil() as u64),
        }
    }
}

/// The question with each mix of the AD, CD and DO bits. Clients differ in these, and each mix has
/// an entry of its own.
fn spellings(name: &Name, qtype: u16) -> Vec<Vec<u8>> {
    let mut queries = Vec::new();
    for flags in [0, flag::AD, flag::CD, flag::AD | flag::CD] {
        for edns_flags in [0, DNSSEC_OK] {
            let mut query = build_query(0, flag::RD | flags, name.wire(), qtype, class::IN);
            query.truncate(query.len() - edns::OPT_SIZE);
            edns::write_opt(&mut query, wire::UDP_LIMIT, 0, edns_flags, |_| {});
            queries.push(query);
        }
    }
    queries
}
