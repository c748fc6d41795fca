//! A whole rule set, and what its parts have in common.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use super::{ListSource, Module, Policy, Pool, Tenant};
use crate::digest::Digest;

/// The name of a tenant, pool or policy.
pub type ConfigName = Arc<str>;

/// As `cmp`. A changed rule set shares most names with the last, and their text is then not read.
pub fn compare_names(a: &ConfigName, b: &ConfigName) -> Ordering {
    if Arc::ptr_eq(a, b) {
        Ordering::Equal
    } else {
        a.cmp(b)
    }
}

pub fn is_config_name(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:@".contains(&byte);
    (1..=128).contains(&text.len())
        && text.bytes().all(is_allowed)
        && text.bytes().any(|byte| byte != b'.')
}

/// Tenants, the pools that they are routed to, and the platform's policies.
#[derive(Clone, Debug, Default, JsonSchema, PartialEq, Serialize)]
pub struct RuleSet {
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub pools: BTreeMap<ConfigName, Arc<Pool>>,
    /// Platform policies. They run first, in this order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<Arc<Policy>>,
    pub tenants: BTreeMap<ConfigName, Arc<Tenant>>,
}

impl RuleSet {
    pub fn canonical_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a rule set has only string keys")
    }

    pub fn all_policies(&self) -> impl Iterator<Item = &Arc<Policy>> {
        self.policies
            .iter()
            .chain(self.tenants.values().flat_map(|tenant| &tenant.policies))
    }

    /// The modules, lists and certificates that it names by digest.
    pub fn files(&self) -> BTreeSet<Digest> {
        let mut files: BTreeSet<Digest> =
            self.pools.values().filter_map(|pool| pool.tls.ca).collect();
        for policy in self.all_policies() {
            files.extend(policy.lists.values().map(ListSource::file));
            if let Module::Stored(digest) = policy.module {
                files.insert(digest);
            }
        }
        files
    }
}

/// Sorted by key. Small maps are vectors here, because there is one for each of very many tenants.
pub type Labels = Vec<(Box<str>, Box<str>)>;

/// Where something was written, for errors. It is no part of what was written, so all lines are
/// equal.
#[derive(Clone, Copy, Debug, Default)]
pub struct Line(pub u32);

impl PartialEq for Line {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

pub(super) fn as_map<K: Serialize, V: Serialize, S: serde::Serializer>(
    pairs: &[(K, V)],
    out: S,
) -> Result<S::Ok, S::Error> {
    out.collect_map(pairs.iter().map(|(key, value)| (key, value)))
}
