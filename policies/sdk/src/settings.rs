//! Types for a policy's settings. Each accepts every usual spelling, and refuses a typo when the
//! rules are applied.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer, StrDeserializer};
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use crate::name::is_within;
use crate::{Verdict, host, rcode};

/// Up to this many zones are quicker to compare than to look up.
const MAX_COMPARED_ZONES: usize = 8;

/// One string or table, or an array of them.
#[derive(Clone, Debug)]
pub struct OneOrMany<T>(pub Vec<T>);

impl<T> Default for OneOrMany<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for OneOrMany<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(ItemsVisitor(PhantomData)).map(Self)
    }
}

struct ItemsVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for ItemsVisitor<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string, or an array")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
        Ok(vec![T::deserialize(StrDeserializer::new(text))?])
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Vec<T>, A::Error> {
        Ok(vec![T::deserialize(MapAccessDeserializer::new(table))?])
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(items))
    }
}

/// A name and all the names below it.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Zone(String);

impl Zone {
    #[inline(always)]
    pub fn covers(&self, name: &str) -> bool {
        is_within(name, &self.0)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Zone {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if let Some(zone) = text.strip_prefix("*.") {
            return Err(format!(
                "\"{text}\" is a wildcard; write \"{zone}\", which covers every name below it"
            ));
        }
        host::parse_name(&text).map(Self)
    }
}

/// One zone, or an array of them. A look-up costs the same for thousands as for a dozen.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "OneOrMany<Zone>")]
pub struct Zones {
    /// The first few, and the root.
    compared: Vec<Zone>,
    /// The rest, by [`hash`]. Empty, or a power of two long.
    buckets: Vec<Vec<Zone>>,
}

impl Zones {
    /// Whether `name` is one of them, or lies below one.
    #[inline(always)]
    pub fn cover(&self, name: &str) -> bool {
        // A build for size would make a call of `any`.
        for zone in &self.compared {
            if zone.covers(name) {
                return true;
            }
        }
        !self.buckets.is_empty() && self.cover_by_hash(name)
    }

    /// Whether `name` itself is one of them.
    pub fn contains(&self, name: &str) -> bool {
        let has = |zones: &[Zone]| zones.iter().any(|zone| zone.0 == name);
        has(&self.compared)
            || (!self.buckets.is_empty() && has(&self.buckets[self.bucket(hash(name))]))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.compared.is_empty()
    }

    #[inline(never)]
    fn cover_by_hash(&self, name: &str) -> bool {
        let is_covered = |hash| {
            let zones = &self.buckets[self.bucket(hash)];
            zones.iter().any(|zone| zone.covers(name))
        };
        let mut hash = 0;
        for byte in name.bytes().rev() {
            if byte == b'.' && is_covered(hash) {
                return true;
            }
            hash = mix(hash, byte);
        }
        is_covered(hash)
    }

    fn bucket(&self, hash: u32) -> usize {
        (hash ^ hash >> 16) as usize & (self.buckets.len() - 1)
    }
}

/// It runs from the end, so one pass over a name gives that of each parent.
fn hash(name: &str) -> u32 {
    name.bytes().rev().fold(0, mix)
}

#[inline(always)]
fn mix(hash: u32, byte: u8) -> u32 {
    (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)
}

impl From<OneOrMany<Zone>> for Zones {
    fn from(OneOrMany(mut compared): OneOrMany<Zone>) -> Self {
        let rest = compared.split_off(compared.len().min(MAX_COMPARED_ZONES));
        let mut zones = Self {
            compared,
            buckets: Vec::new(),
        };
        if !rest.is_empty() {
            let count = (rest.len() / 2).next_power_of_two();
            zones.buckets.resize_with(count, Vec::new);
        }
        for zone in rest {
            let bucket = zones.bucket(hash(&zone.0));
            match zone.as_str() {
                "." => zones.compared.push(zone),
                _ => zones.buckets[bucket].push(zone),
            }
        }
        zones
    }
}

impl TryFrom<Value> for Zones {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        Self::deserialize(value).map_err(|error| error.to_string())
    }
}

/// A regular expression, which matches anywhere in a name unless it has `^` or `$`. The proxy runs
/// it, so it adds nothing to the module, and a match costs little fuel.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern(u32);

impl Pattern {
    /// Only for [`Policy::new`](crate::Policy::new).
    pub fn new(text: &str) -> Result<Self, String> {
        host::raw::compile_pattern(text).map(Self)
    }

    pub fn is_match(self, text: &str) -> bool {
        host::raw::matches_pattern(self.0, text)
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::new(&text)
    }
}

/// A table of tags and their values.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Tags(BTreeMap<String, String>);

impl Tags {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the query has all of them.
    pub fn are_set(&self) -> bool {
        self.0.is_empty()
            || (self.0.iter()).all(|(key, value)| host::tag(key).as_ref() == Some(value))
    }

    /// Gives false if there was no room for one.
    pub fn set(&self) -> bool {
        self.0.iter().all(|(key, value)| host::set_tag(key, value))
    }
}

/// A type, written as "AAAA", "TYPE65" or 65.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq)]
#[serde(try_from = "Value")]
pub struct RecordType(pub u16);

impl TryFrom<Value> for RecordType {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let text = value
            .as_str()
            .map(str::to_owned)
            .or(value.as_u64().map(|code| code.to_string()))
            .ok_or("it is not a record type; write it like \"AAAA\"")?;
        host::parse_type(&text)
            .map(Self)
            .ok_or_else(|| format!("\"{text}\" is not a record type; write it like \"AAAA\""))
    }
}

/// An address, or a prefix such as "10.0.0.0/8".
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Prefix(IpNet);

impl Prefix {
    /// The prefix of this length that holds `address`.
    pub fn around(address: IpAddr, length: u8) -> Self {
        Self(
            IpNet::new(address, length)
                .unwrap_or(address.into())
                .trunc(),
        )
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.contains(&address)
    }

    pub fn length(&self) -> u8 {
        self.0.prefix_len()
    }

    pub fn first(&self) -> IpAddr {
        self.0.network()
    }
}

impl TryFrom<String> for Prefix {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parsed = text
            .parse()
            .ok()
            .or(text.parse::<IpAddr>().ok().map(IpNet::from));
        parsed.map(Self).ok_or_else(|| {
            format!("\"{text}\" is not an address or a prefix; write it like \"10.0.0.0/8\"")
        })
    }
}

/// The usual ways to stop a query.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq)]
#[serde(try_from = "String")]
pub enum Action {
    Refuse,
    Nxdomain,
    /// The name exists, but has no records of this type.
    Nodata,
    Servfail,
    Drop,
    Truncate,
}

impl Action {
    pub fn verdict(self, reason: &str) -> Verdict {
        match self {
            Self::Refuse => Verdict::refuse(rcode::REFUSED, reason),
            Self::Nxdomain => Verdict::refuse(rcode::NXDOMAIN, reason),
            Self::Nodata => Verdict::refuse(rcode::NOERROR, reason),
            Self::Servfail => Verdict::refuse(rcode::SERVFAIL, reason),
            Self::Drop => Verdict::Drop,
            Self::Truncate => Verdict::Truncate,
        }
    }
}

impl TryFrom<String> for Action {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Ok(match text.to_ascii_lowercase().as_str() {
            "refuse" => Self::Refuse,
            "nxdomain" => Self::Nxdomain,
            "nodata" => Self::Nodata,
            "servfail" => Self::Servfail,
            "drop" => Self::Drop,
            "truncate" => Self::Truncate,
            _ => {
                return Err(format!(
                    "\"{text}\" is not an action; use refuse, nxdomain, nodata, servfail, drop or truncate"
                ));
            }
        })
    }
}
