//! `builtin:rate-limit`: limits by zone, type or client prefix, and by how many names turn out not
//! to exist. The excess is stopped or sent to another pool, and its client may be blocked.
//!
//! Its counters and blocks live in the host, so they hold across workers and each tenant has its
//! own.

mod rule;

use namegate_policy::{
    Interests, Policy, Query, Response, ResponsePolicy, ResponseVerdict, Verdict, export_policy,
    host, rcode,
};
use serde::Deserialize;

use self::rule::{Checked, Rule};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    rules: Vec<Checked>,
}

struct RateLimit {
    /// Every rule that matches a query counts it.
    rules: Vec<Rule>,
}

impl RateLimit {
    /// The verdict of the first block on this client that stops this query.
    fn stop_if_blocked(&self, query: &Query) -> Option<Verdict> {
        let blocking = || self.rules.iter().filter(|rule| rule.block_ms.is_some());
        blocking().find_map(|rule| {
            let reason = host::block_reason(&rule.client())?;
            // Rules that count by the same prefix share a key, and the one that set it may be gone.
            let setter = blocking().find(|other| other.reason == reason);
            let verdict = setter.unwrap_or(rule).stop(query, "blocked for a while")?;
            host::note_reason(&["the client is blocked: ", &reason].concat());
            Some(verdict)
        })
    }
}

impl Policy for RateLimit {
    type Settings = Settings;

    fn new(settings: Settings) -> Result<Self, String> {
        let rules = settings.rules.into_iter().enumerate();
        Ok(Self {
            rules: rules.map(|(index, rule)| rule.numbered(index)).collect(),
        })
    }

    fn pools(&self) -> Vec<String> {
        let named = (self.rules.iter()).flat_map(|rule| rule.pool.iter().chain(&rule.bound_for.0));
        named.cloned().collect()
    }

    fn on_query(&mut self, query: &Query) -> Verdict {
        if let Some(verdict) = self.stop_if_blocked(query) {
            host::metric_add("blocked", 1);
            return verdict;
        }
        let mut verdict = Verdict::Pass;
        for rule in &self.rules {
            if !rule.matches(query) || !rule.is_exceeded() {
                continue;
            }
            host::metric_add("limited", 1);
            host::note_reason(&rule.reason);
            rule.block_client();
            match &rule.pool {
                // A later rule may set a higher limit, which stops the query.
                Some(pool) => verdict = Verdict::Pool(pool.clone()),
                None => {
                    if let Some(verdict) = rule.stop(query, "over a rate limit") {
                        return verdict;
                    }
                }
            }
        }
        verdict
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
        for rule in &self.rules {
            if rule.nxdomains.is_some() && rule.matches(query) {
                rule.count_nxdomain();
            }
        }
        ResponseVerdict::Keep
    }
}

export_policy!(RateLimit, responses);
