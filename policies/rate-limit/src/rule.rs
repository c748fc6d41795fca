//! One limit.

use std::num::{NonZeroU32, NonZeroU64};

use namegate_policy::{
    Action, OneOrMany, Prefix, Query, RecordType, Tags, Transport, Verdict, Zones, host,
};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    suffix: Zones,
    qtypes: Vec<RecordType>,
    tags: Tags,
    /// Only queries that are on their way to one of these pools.
    pub bound_for: OneOrMany<String>,
    /// Count each client prefix apart, not the whole tenant together.
    per_client: bool,
    ipv4_prefix: Length<32>,
    ipv6_prefix: Length<128>,
    /// How many queries a window allows.
    queries: Option<u64>,
    /// How many may come at once. With it, `queries` is a steady rate, and windows have no edges.
    burst: Option<NonZeroU64>,
    /// After this many NXDOMAIN replies, the rest of the window's queries are stopped.
    pub nxdomains: Option<u64>,
    window_ms: NonZeroU32,
    action: Option<Action>,
    /// Where the excess goes, in place of an `action`.
    pub pool: Option<String>,
    /// How long all queries of a client that went over get the `action`.
    pub block_ms: Option<NonZeroU32>,
    /// Starts the keys of its counters.
    #[serde(skip)]
    id: String,
    /// Says to the operator what it limits.
    #[serde(skip)]
    pub reason: String,
}

impl Default for Rule {
    fn default() -> Self {
        Self {
            suffix: Zones::default(),
            qtypes: Vec::new(),
            tags: Tags::default(),
            bound_for: OneOrMany::default(),
            per_client: false,
            ipv4_prefix: Length(32),
            ipv6_prefix: Length(64),
            queries: None,
            burst: None,
            nxdomains: None,
            window_ms: const { NonZeroU32::new(1000).unwrap() },
            action: None,
            pool: None,
            block_ms: None,
            id: String::new(),
            reason: String::new(),
        }
    }
}

impl Rule {
    pub fn matches(&self, query: &Query) -> bool {
        let OneOrMany(pools) = &self.bound_for;
        (self.qtypes.is_empty() || self.qtypes.contains(&RecordType(query.qtype)))
            && (self.suffix.is_empty() || self.suffix.cover(&query.name))
            && self.tags.are_set()
            && (pools.is_empty() || host::default_pool().is_some_and(|it| pools.contains(&it)))
    }

    /// Counts the query.
    pub fn is_exceeded(&self) -> bool {
        let key = self.key();
        let window = self.window_ms.get();
        match (self.queries, self.burst, self.nxdomains) {
            (Some(rate), Some(burst), _) => !host::take_token(&key, rate, window, burst.get()),
            (Some(most), None, _) => host::counter_add(&key, 1, window) > most,
            (None, _, most) => most.is_some_and(|most| host::counter_add(&key, 0, window) >= most),
        }
    }

    pub fn count_nxdomain(&self) {
        host::counter_add(&self.key(), 1, self.window_ms.get());
    }

    pub fn block_client(&self) {
        let Some(duration) = self.block_ms else {
            return;
        };
        let client = self.client();
        if !host::block(&client, duration.get(), &self.reason) {
            host::metric_add("no_room_to_block", 1);
        } else if host::block_reason(&client).as_ref() == Some(&self.reason) {
            // Or it would be blocked again as soon as the block ends, or is lifted. If another
            // rule's longer block stands instead, which may let TCP through, this one counts on.
            host::counter_clear(&self.key());
        }
    }

    /// Gives nothing if its action lets this query through.
    pub fn stop(&self, query: &Query, reason: &str) -> Option<Verdict> {
        let action = self.action.unwrap_or(Action::Refuse);
        let stops = action != Action::Truncate || query.came_over(Transport::Udp);
        stops.then(|| action.verdict(reason))
    }

    /// The client's prefix, or its address if that is all of it.
    pub fn client(&self) -> String {
        let client = host::client();
        let (length, longest) = match client.is_ipv4() {
            true => (self.ipv4_prefix.0, 32),
            false => (self.ipv6_prefix.0, 128),
        };
        if length == longest {
            client.to_string()
        } else {
            format!("{}/{length}", Prefix::around(client, length).first())
        }
    }

    fn key(&self) -> String {
        if self.per_client {
            [&*self.id, " ", &self.client()].concat()
        } else {
            self.id.clone()
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "u8")]
struct Length<const MOST: u8>(u8);

impl<const MOST: u8> TryFrom<u8> for Length<MOST> {
    type Error = String;

    fn try_from(bits: u8) -> Result<Self, String> {
        if bits > MOST {
            return Err(format!("an address has no {bits} bits; write 0 to {MOST}"));
        }
        Ok(Self(bits))
    }
}

/// A rule whose keys fit together.
#[derive(Deserialize)]
#[serde(try_from = "Rule")]
pub struct Checked(Rule);

impl Checked {
    pub fn numbered(self, index: usize) -> Rule {
        let rule = self.0;
        let limit = match (rule.queries, rule.nxdomains) {
            (Some(most), _) => format!("over {most} queries"),
            (None, most) => format!("{} NXDOMAINs", most.unwrap_or_default()),
        };
        // A bucket and a counter keep different things under their key.
        let kind = if rule.burst.is_some() { "bucket " } else { "" };
        Rule {
            id: format!("{kind}{index}"),
            reason: format!("rules[{index}]: {limit} in {} ms", rule.window_ms),
            ..rule
        }
    }
}

impl TryFrom<Rule> for Checked {
    type Error = &'static str;

    fn try_from(rule: Rule) -> Result<Self, Self::Error> {
        if rule.queries.is_some() == rule.nxdomains.is_some() {
            Err("it needs either `queries` or `nxdomains`; give it one of them")
        } else if rule.burst.is_some() && rule.queries.unwrap_or(0) == 0 {
            Err("`burst` goes with a rate; give it `queries` above 0")
        } else if rule.pool.is_some() && (rule.action.is_some() || rule.block_ms.is_some()) {
            Err("`pool` takes the place of `action` and `block_ms`; use a rule for each")
        } else if rule.block_ms.is_some() && !rule.per_client {
            Err("`block_ms` blocks one client; add per_client = true")
        } else {
            Ok(Self(rule))
        }
    }
}
