//! Tenants: who they are, and what they are granted.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use schemars::JsonSchema;
use serde::Serialize;

use super::read::{self, RulesContext};
use super::reverse::Scope;
use super::set::as_map;
use super::{Allow, ConfigName, Labels, Line, Policy, Route, is_default};
use crate::digest::Digest;
use crate::document::{Bounded, Number};
use crate::name::Name;
use crate::net::Prefix;

crate::table! {
    #[derive(Clone, Debug, JsonSchema, PartialEq, Serialize)]
    #[serde(deny_unknown_fields)]
    pub struct Tenant as "a tenant" in RulesContext<'_> {
        /// The same name with another id is another tenant.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub id: Option<ConfigName> => read::id,
        /// Whoever asks one of these, and is in `clients`, is this tenant.
        pub addresses: Vec<Prefix> => read::addresses,
        /// Default: loopback, link-local and private ranges.
        #[serde(default = "default_clients", skip_serializing_if = "is_default_clients")]
        pub clients: Arc<[Prefix]> => read::clients,
        #[serde(default, skip_serializing_if = "is_default")]
        pub allow: Allow => read::allow,
        #[serde(default, skip_serializing_if = "Vec::is_empty", serialize_with = "as_map")]
        #[schemars(with = "BTreeMap<String, String>")]
        pub labels: Labels => read::labels,
        /// Pools granted to its policies, beside those in its routes.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub pools: Vec<ConfigName> => read::granted_pools,
        #[serde(default, skip_serializing_if = "is_default")]
        pub limits: Limits,
        /// Whether it gets series of its own in `/metrics`.
        #[serde(default, skip_serializing_if = "is_default")]
        pub metrics: bool,
        /// Whether its queries are written to the node's query log, and to dnstap.
        #[serde(default, skip_serializing_if = "is_default")]
        pub log: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        pub follow_cnames: FollowCnames,
        /// The longest zone that holds a name decides. A prefix stands for its reverse zones.
        #[serde(default, skip_serializing_if = "Vec::is_empty", serialize_with = "as_map")]
        #[schemars(with = "BTreeMap<String, Route>")]
        pub routes: Vec<(Name, Route)> => read::routes,
        /// The tenant's own policies. They run after the platform's, in this order.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub policies: Vec<Arc<Policy>> => read::tenant_policies,
    }
    derived {
        #[serde(skip)]
        pub line: Line,
        /// For each range of reverse names that has a route, the place in `routes` of the one that
        /// decides. Sorted.
        #[serde(skip)]
        pub reverse_routes: Box<[(Prefix, u32)]>,
    }
}

crate::keywords! {
    /// When the proxy itself asks for a CNAME's target: if the reply lacks it (`dangling`), also if
    /// the tenant's routes send it elsewhere (`always`), or not at all (`never`).
    #[derive(Default)]
    pub enum FollowCnames { #[default] Dangling = "dangling", Always = "always", Never = "never" }
}

impl Tenant {
    /// Of its canonical JSON. It changes only when this tenant does.
    pub fn digest(&self) -> Digest {
        Digest::of(&serde_json::to_vec(self).expect("a tenant has only string keys"))
    }

    /// The route that decides the names that `key` stands for, however its own key is spelt.
    pub fn route(&self, key: &Name) -> Option<&Route> {
        Some(&self.routes[self.route_index(key)?].1)
    }

    /// The place in `routes` of [`Tenant::route`].
    pub(super) fn route_index(&self, key: &Name) -> Option<usize> {
        match Scope::of(key) {
            Scope::Zone(zone) => self.index_of_key(zone),
            Scope::Reverse(prefix) => {
                let found = self.reverse_routes.binary_search_by_key(&prefix, |it| it.0);
                Some(self.reverse_routes[found.ok()?].1 as usize)
            }
        }
    }

    /// The place in `routes` of exactly this key.
    pub(super) fn index_of_key(&self, key: &Name) -> Option<usize> {
        self.routes
            .binary_search_by(|(known, _)| known.cmp(key))
            .ok()
    }

    /// Every pool that its queries may reach; some may repeat.
    pub fn granted_pools(&self) -> impl Iterator<Item = &ConfigName> {
        self.pools
            .iter()
            .chain(self.routes.iter().flat_map(|(_, route)| route.pools()))
    }

    pub fn is_granted(&self, pool: &str) -> bool {
        let mut routed = self.routes.iter().flat_map(|(_, route)| route.pools());
        self.pools.binary_search_by(|it| (**it).cmp(pool)).is_ok() || routed.any(|it| &**it == pool)
    }
}

crate::table! {
    #[derive(Clone, Debug, Default, JsonSchema, PartialEq, Serialize)]
    #[serde(deny_unknown_fields)]
    pub struct Limits as "limits" in RulesContext<'_> {
        /// Queries a second, all workers together.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub qps: Option<Bounded<u32, 1, 100_000_000>>,
        /// Queries a second from one client address.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub client_qps: Option<Bounded<u32, 1, 100_000_000>>,
        /// Queries waiting for a backend, counted per worker.
        #[serde(default, skip_serializing_if = "is_default")]
        pub in_flight: Number<1, 32_768, 1024>,
        /// Zone transfers under way, all workers together.
        #[serde(default, skip_serializing_if = "is_default")]
        pub transfers: Number<1, 1000, 10>,
        /// UPDATE and NOTIFY messages that wait for a backend, all workers together.
        #[serde(default, skip_serializing_if = "is_default")]
        pub updates: Number<1, 1000, 32>,
    }
}

pub fn default_clients() -> Arc<[Prefix]> {
    // Sorted, as every set of prefixes is.
    const RANGES: [&str; 8] = [
        "10.0.0.0/8",
        "127.0.0.0/8",
        "169.254.0.0/16",
        "172.16.0.0/12",
        "192.168.0.0/16",
        "::1",
        "fc00::/7",
        "fe80::/10",
    ];
    static CLIENTS: LazyLock<Arc<[Prefix]>> = LazyLock::new(|| {
        RANGES
            .iter()
            .map(|range| range.parse().expect("a valid prefix"))
            .collect()
    });
    CLIENTS.clone()
}

fn is_default_clients(clients: &Arc<[Prefix]>) -> bool {
    *clients == default_clients()
}
