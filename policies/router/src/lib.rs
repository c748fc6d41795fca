//! `builtin:router`: the first rule that matches a query picks its pool, or stops it.

use namegate_policy::{
    Action, IndexedVerdict, Policy, Prefix, Query, RecordType, Transport, Verdict, Zones,
    export_policy, host,
};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Router {
    #[serde(default)]
    rules: Vec<Rule>,
}

/// A condition that is absent or empty matches every query.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Rule {
    suffix: Zones,
    qtypes: Vec<RecordType>,
    clients: Vec<Prefix>,
    transports: Vec<Transport>,
    pool: Option<String>,
    action: Option<Action>,
    /// How many rules before it name a pool.
    #[serde(skip)]
    pool_index: usize,
}

impl Rule {
    #[inline(always)]
    fn matches(&self, query: &Query) -> bool {
        // The client comes last, since only it takes a call to the host.
        (self.qtypes.is_empty() || self.qtypes.contains(&RecordType(query.qtype)))
            && (self.transports.is_empty()
                || self
                    .transports
                    .iter()
                    .any(|transport| query.came_over(*transport)))
            && (self.suffix.is_empty() || self.suffix.cover(&query.name))
            && (self.clients.is_empty() || self.matches_client())
    }

    fn verdict(&self) -> Verdict {
        match (&self.pool, self.action) {
            (Some(pool), _) => Verdict::Pool(pool.clone()),
            (_, Some(action)) => action.verdict(""),
            _ => Verdict::Pass,
        }
    }

    fn matches_client(&self) -> bool {
        let client = host::client();
        self.clients.iter().any(|prefix| prefix.contains(client))
    }
}

impl Router {
    #[inline(always)]
    fn first_match(&self, query: &Query) -> Option<&Rule> {
        self.rules.iter().find(|rule| rule.matches(query))
    }
}

impl Policy for Router {
    type Settings = Self;

    fn new(mut router: Self) -> Result<Self, String> {
        let mut pools = 0;
        for (rule, number) in router.rules.iter_mut().zip(1..) {
            rule.pool_index = pools;
            pools += usize::from(rule.pool.is_some());
            if rule.pool.is_some() == rule.action.is_some() {
                return Err(format!(
                    "rule {number} needs either `pool` or `action`, and not both"
                ));
            }
        }
        Ok(router)
    }

    fn pools(&self) -> Vec<String> {
        self.rules
            .iter()
            .filter_map(|rule| rule.pool.clone())
            .collect()
    }

    fn on_query(&mut self, query: &Query) -> Verdict {
        self.first_match(query).map_or(Verdict::Pass, Rule::verdict)
    }

    fn on_query_by_index(&mut self, query: &Query) -> IndexedVerdict {
        match self.first_match(query) {
            Some(rule) if rule.pool.is_some() => IndexedVerdict::Pool(rule.pool_index),
            rule => IndexedVerdict::Other(rule.map_or(Verdict::Pass, Rule::verdict)),
        }
    }
}

export_policy!(Router);
