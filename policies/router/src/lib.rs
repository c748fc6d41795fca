//! `builtin:router`: the first rule that matches a query picks its pool, or stops it.

use namegate_policy::{
    Action, Policy, Prefix, Query, RecordType, Transport, Verdict, Zones, export_policy, host,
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
}

impl Rule {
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

    fn matches_client(&self) -> bool {
        let client = host::client();
        self.clients.iter().any(|prefix| prefix.contains(client))
    }
}

impl Policy for Router {
    type Settings = Self;

    fn new(router: Self) -> Result<Self, String> {
        for (rule, number) in router.rules.iter().zip(1..) {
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
        match self.rules.iter().find(|rule| rule.matches(query)) {
            Some(Rule {
                pool: Some(pool), ..
            }) => Verdict::Pool(pool.clone()),
            Some(Rule {
                action: Some(action),
                ..
            }) => action.verdict(""),
            _ => Verdict::Pass,
        }
    }
}

export_policy!(Router);
