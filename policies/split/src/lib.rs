//! `builtin:split`: shares queries among pools by weight, as for a canary.
//!
//! It moves only queries that were bound for one of its pools, so a private name never strays to a
//! public canary.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use namegate_policy::{Policy, Query, Verdict, Zones, export_policy, host};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Split {
    weights: BTreeMap<String, u16>,
    #[serde(default)]
    by: By,
    #[serde(default)]
    suffix: Zones,
}

/// What stays with one pool.
#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum By {
    #[default]
    Query,
    Client,
    Name,
}

impl Policy for Split {
    type Settings = Self;

    fn new(split: Self) -> Result<Self, String> {
        if split.weights.len() < 2 || split.weights.values().all(|weight| *weight == 0) {
            return Err("it needs two pools and a weight above 0, like \
                 weights = { stable = 95, canary = 5 }"
                .into());
        }
        Ok(split)
    }

    fn pools(&self) -> Vec<String> {
        self.weights.keys().cloned().collect()
    }

    fn on_query(&mut self, query: &Query) -> Verdict {
        let is_ours = (self.suffix.is_empty() || self.suffix.cover(&query.name))
            && host::default_pool().is_some_and(|pool| self.weights.contains_key(&pool));
        if !is_ours {
            return Verdict::Pass;
        }
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let draw = match self.by {
            By::Query => host::random(),
            By::Client => hasher.hash_one(host::client()),
            By::Name => hasher.hash_one(&query.name),
        };
        // Scaled, not taken modulo the total, so that a small change of weights moves few clients.
        let total: u64 = self.weights.values().map(|weight| u64::from(*weight)).sum();
        let mut place = ((draw >> 32) * total) >> 32;
        for (pool, weight) in &self.weights {
            match place.checked_sub(u64::from(*weight)) {
                Some(rest) => place = rest,
                None => return Verdict::Pool(pool.clone()),
            }
        }
        unreachable!("the place is below the total")
    }
}

export_policy!(Split);
