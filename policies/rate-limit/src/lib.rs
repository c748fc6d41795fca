//! `builtin:rate-limit`: limits by zone, type or client prefix, and by how many names turn out not
//! to exist.
//!
//! Its counters live in the host, so a limit holds across workers and each tenant has its own.

use namegate_policy::{
    Action, Interests, Policy, Prefix, Query, RecordType, Response, ResponsePolicy,
    ResponseVerdict, Verdict, Zones, export_policy, host, rcode,
};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RateLimit {
    /// Every rule that matches a query counts it.
    rules: Vec<Rule>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Rule {
    suffix: Zones,
    qtypes: Vec<RecordType>,
    /// Count each client prefix apart, not the whole tenant together.
    per_client: bool,
    ipv4_prefix: u8,
    ipv6_prefix: u8,
    /// How many queries a window allows.
    queries: Option<u64>,
    /// After this many NXDOMAIN replies, the rest of the window's queries are stopped.
    nxdomains: Option<u64>,
    window_ms: u32,
    action: Action,
}

impl Default for Rule {
    fn default() -> Self {
        Self {
            suffix: Zones::default(),
            qtypes: Vec::new(),
            per_client: false,
            ipv4_prefix: 32,
            ipv6_prefix: 64,
            queries: None,
            nxdomains: None,
            window_ms: 1000,
            action: Action::Refuse,
        }
    }
}

impl Rule {
    fn matches(&self, query: &Query) -> bool {
        (self.qtypes.is_empty() || self.qtypes.contains(&RecordType(query.qtype)))
            && (self.suffix.is_empty() || self.suffix.cover(&query.name))
    }

    fn add(&self, index: usize, amount: u64) -> u64 {
        let key = if self.per_client {
            let client = host::client();
            let length = if client.is_ipv4() {
                self.ipv4_prefix
            } else {
                self.ipv6_prefix
            };
            format!("{index} {}", Prefix::around(client, length).first())
        } else {
            index.to_string()
        };
        host::counter_add(&key, amount, self.window_ms)
    }
}

impl RateLimit {
    fn matching(&self, query: &Query) -> impl Iterator<Item = (usize, &Rule)> {
        self.rules
            .iter()
            .enumerate()
            .filter(|(_, rule)| rule.matches(query))
    }
}

impl Policy for RateLimit {
    type Settings = Self;

    fn new(limit: Self) -> Result<Self, String> {
        for (rule, number) in limit.rules.iter().zip(1..) {
            if rule.queries.is_some() == rule.nxdomains.is_some() {
                return Err(format!(
                    "rule {number} needs either `queries` or `nxdomains`, and not both"
                ));
            } else if rule.window_ms == 0 || rule.ipv4_prefix > 32 || rule.ipv6_prefix > 128 {
                return Err(format!(
                    "rule {number} needs `window_ms` above 0, and prefixes of at most 32 and 128"
                ));
            }
        }
        Ok(limit)
    }

    fn on_query(&mut self, query: &Query) -> Verdict {
        for (index, rule) in self.matching(query) {
            let is_over = match (rule.queries, rule.nxdomains) {
                (Some(most), _) => rule.add(index, 1) > most,
                (_, Some(most)) => rule.add(index, 0) >= most,
                (None, None) => false,
            };
            if is_over {
                host::metric_add("limited", 1);
                return rule.action.verdict("over a rate limit");
            }
        }
        Verdict::Pass
    }
}

impl ResponsePolicy for RateLimit {
    fn interests(&self) -> Interests {
        let mut rcodes = Vec::new();
        if self.rules.iter().any(|rule| rule.nxdomains.is_some()) {
            rcodes.push(rcode::NXDOMAIN);
        }
        Interests {
            always: false,
            rtypes: Vec::new(),
            rcodes,
        }
    }

    fn on_response(&mut self, query: &Query, _: Response) -> ResponseVerdict {
        for (index, rule) in self.matching(query) {
            if rule.nxdomains.is_some() {
                rule.add(index, 1);
            }
        }
        ResponseVerdict::Keep
    }
}

export_policy!(RateLimit, responses);
