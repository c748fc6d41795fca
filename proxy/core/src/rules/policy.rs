//! Policies, as the rules configure them.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::Serialize;

use super::read::{self, RulesContext};
use super::set::as_map;
use super::{ConfigName, Labels, Line, ListSource, SettingsLines, Tenant, is_default};
use crate::digest::Digest;
use crate::document::required;
use crate::net::{Prefix, aggregate_contains};

crate::table! {
    #[derive(Clone, Debug, JsonSchema, PartialEq, Serialize)]
    #[serde(deny_unknown_fields)]
    pub struct Policy as "a policy" in RulesContext<'_> {
        pub name: ConfigName => required("\"my-policy\""),
        /// `builtin:NAME`, the path of a `.wasm` component, or `sha256:HEX`.
        #[schemars(with = "String")]
        pub module: Module => read::module,
        /// Platform policies only: the labels that a tenant must have. Empty selects every tenant.
        #[serde(default, skip_serializing_if = "Vec::is_empty", serialize_with = "as_map")]
        #[schemars(with = "BTreeMap<String, String>")]
        pub select: Labels => read::labels,
        /// Given to the policy as JSON. The policy checks them when the rules are applied.
        #[serde(default, skip_serializing_if = "is_default")]
        #[schemars(with = "serde_json::Map<String, serde_json::Value>")]
        pub settings: Settings => read::settings,
        /// Name and address lists that the policy may look in, each by path or digest.
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        pub lists: BTreeMap<ConfigName, ListSource> => read::lists,
        #[serde(default, skip_serializing_if = "is_default")]
        pub on_failure: OnFailure,
        #[serde(default, skip_serializing_if = "is_default")]
        pub mode: Mode,
        /// Only these clients' queries pass through the policy. Default: every client's.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub clients: Option<Vec<Prefix>> => read::policy_clients,
    }
    derived {
        /// Covers module, settings and lists: all that an instance is made from.
        #[serde(skip)]
        pub fingerprint: Digest,
        #[serde(skip)]
        pub line: Line,
        #[serde(skip)]
        pub settings_lines: SettingsLines,
    }
}

impl Policy {
    #[inline]
    pub fn applies_to(&self, client: IpAddr) -> bool {
        let clients = self.clients.as_ref();
        clients.is_none_or(|clients| aggregate_contains(clients, client))
    }

    pub fn selects(&self, tenant: &Tenant) -> bool {
        self.select
            .iter()
            .all(|label| tenant.labels.contains(label))
    }
}

/// A policy's settings, as compact JSON with sorted keys.
#[derive(Clone, Debug)]
pub struct Settings(pub Box<serde_json::value::RawValue>);

impl Settings {
    pub fn new(json: &serde_json::Value) -> Self {
        Self(serde_json::value::to_raw_value(json).expect("a JSON value can be written"))
    }

    pub fn json(&self) -> &str {
        self.0.get()
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self::new(&serde_json::json!({}))
    }
}

impl PartialEq for Settings {
    fn eq(&self, other: &Self) -> bool {
        self.json() == other.json()
    }
}

impl Serialize for Settings {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Module {
    Builtin(Builtin),
    Stored(Digest),
}

impl fmt::Display for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Builtin(name) => write!(f, "builtin:{name}"),
            Self::Stored(digest) => digest.fmt(f),
        }
    }
}

impl Serialize for Module {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

crate::keywords! {
    pub enum Builtin {
        Router = "router",
        Blocklist = "blocklist",
        Records = "records",
        RateLimit = "rate-limit",
        Split = "split",
        RebindGuard = "rebind-guard",
        Rewrite = "rewrite",
        Dns64 = "dns64",
        ReplyFilter = "reply-filter",
    }
}

crate::keywords! {
    /// What a query gets when the policy fails on it.
    #[derive(Default)]
    pub enum OnFailure { #[default] Servfail = "servfail", Refuse = "refuse", Pass = "pass" }
}

crate::keywords! {
    /// In shadow mode a policy's verdicts are counted and sampled, but not obeyed.
    #[derive(Default)]
    pub enum Mode { #[default] Enforce = "enforce", Shadow = "shadow" }
}
