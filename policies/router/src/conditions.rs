//! What a rule may ask of a query.

use namegate_policy::host::{self, List, ListEntry, Listing};
use namegate_policy::{OneOrMany, Pattern, Prefix, Query, RecordType, Tags, Transport, Zones};
use serde::Deserialize;
use serde_json::Value;

/// All of them must hold. The two that most rules have cost the least fuel.
pub struct Conditions {
    /// Empty stands for every type, and for every name.
    pub qtypes: Vec<RecordType>,
    pub suffix: Zones,
    pub others: Vec<Condition>,
}

/// Of several values, any one will do.
pub enum Condition {
    Transports(Vec<Transport>),
    Classes(Vec<Class>),
    Names(Zones),
    Clients(Vec<Prefix>),
    /// All of these must be set.
    Flags(Vec<Flag>),
    EdnsOptions(Vec<u16>),
    Tags(Tags),
    BoundFor(Vec<String>),
    PoolDown(String),
    Regex(Vec<Pattern>),
    NameIn(Lookup),
    ClientIn(Lookup),
    Not(Conditions),
}

impl Conditions {
    #[inline(always)]
    pub fn hold_for(&self, query: &Query) -> bool {
        (self.qtypes.is_empty() || self.qtypes.contains(&RecordType(query.qtype)))
            && (self.suffix.is_empty() || self.suffix.cover(&query.name))
            && (self.others.is_empty() || self.others_hold_for(query))
    }

    pub fn is_empty(&self) -> bool {
        self.qtypes.is_empty() && self.suffix.is_empty() && self.others.is_empty()
    }

    /// Adds those that it names, so that the proxy checks their spelling.
    pub fn add_pools(&self, pools: &mut Vec<String>) {
        for condition in &self.others {
            let named = match condition {
                Condition::BoundFor(named) => &named[..],
                Condition::PoolDown(pool) => std::slice::from_ref(pool),
                Condition::Not(inner) => {
                    inner.add_pools(pools);
                    continue;
                }
                _ => continue,
            };
            for pool in named {
                if !pools.contains(pool) {
                    pools.push(pool.clone());
                }
            }
        }
    }

    #[inline(never)]
    fn others_hold_for(&self, query: &Query) -> bool {
        self.others.iter().all(|it| it.holds_for(query))
    }
}

impl Condition {
    #[inline(always)]
    fn holds_for(&self, query: &Query) -> bool {
        match self {
            Self::Transports(transports) => transports.iter().any(|it| query.came_over(*it)),
            Self::Classes(classes) => classes.iter().any(|class| class.0 == query.qclass),
            Self::Names(names) => names.contains(&query.name),
            Self::Clients(prefixes) => {
                let client = host::client();
                prefixes.iter().any(|prefix| prefix.contains(client))
            }
            Self::Flags(flags) => flags.iter().all(|flag| flag.is_set(query)),
            Self::EdnsOptions(codes) => host::query_edns()
                .is_some_and(|edns| edns.options.iter().any(|it| codes.contains(&it.code))),
            Self::Tags(tags) => tags.are_set(),
            Self::BoundFor(pools) => host::default_pool().is_some_and(|it| pools.contains(&it)),
            Self::PoolDown(pool) => host::pool_is_down(pool),
            Self::Regex(patterns) => patterns.iter().any(|it| it.is_match(&query.name)),
            Self::NameIn(lookup) => lookup.takes(lookup.list.find(&query.name)),
            Self::ClientIn(lookup) => lookup.takes(lookup.list.find_address(host::client())),
            Self::Not(inner) => !inner.hold_for(query),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lookup {
    list: List,
    /// Empty stands for every entry.
    #[serde(default)]
    values: OneOrMany<String>,
}

impl Lookup {
    fn takes(&self, entry: Option<ListEntry>) -> bool {
        let OneOrMany(values) = &self.values;
        entry.is_some_and(|entry| {
            entry.listing == Listing::Listed
                && (values.is_empty() || entry.value.is_some_and(|it| values.contains(&it)))
        })
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Flag {
    #[serde(alias = "RD")]
    Rd,
    #[serde(alias = "AD")]
    Ad,
    #[serde(alias = "CD")]
    Cd,
    #[serde(alias = "DO")]
    Do,
}

impl Flag {
    fn is_set(self, query: &Query) -> bool {
        match self {
            Self::Rd => query.wants_recursion(),
            Self::Ad => query.header_flags & 0x0020 != 0,
            Self::Cd => query.disables_checking(),
            Self::Do => host::query_edns().is_some_and(|edns| edns.dnssec_ok),
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct Class(u16);

impl TryFrom<Value> for Class {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let code = match value.as_str().map(str::to_ascii_uppercase).as_deref() {
            Some("IN") => Some(1),
            Some("CH" | "CHAOS") => Some(3),
            Some("HS") => Some(4),
            Some("NONE") => Some(254),
            Some("ANY") => Some(255),
            _ => value.as_u64().and_then(|code| code.try_into().ok()),
        };
        code.map(Self)
            .ok_or("it is not a class; write \"IN\", \"CH\", \"HS\", \"ANY\" or a number")
    }
}
