//! The addresses of backends that are given by name.
//!
//! They are looked up directly, not through the C library, because /etc/resolv.conf may point at this very proxy.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use namegate_core::rules::{Endpoint, RuleSet};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use crate::settings::Settings;

pub const REFRESH_INTERVAL: Duration = Duration::from_secs(2);
const LOOKUP_LIMIT: Duration = Duration::from_secs(2);
/// A long TTL must not pin a backend that has moved.
const LONGEST_TTL: Duration = Duration::from_secs(30);

pub struct Resolver {
    settings: Arc<Settings>,
    resolver: Mutex<Option<TokioResolver>>,
    known: Mutex<HashMap<String, Vec<IpAddr>>>,
}

pub fn names_in(rules: &RuleSet) -> BTreeSet<String> {
    let endpoints = rules
        .pools
        .values()
        .flat_map(|pool| &pool.backends)
        .map(|backend| backend.endpoint());
    endpoints
        .filter_map(|endpoint| {
            if let Endpoint::Host(name, _) = endpoint {
                Some(name.clone())
            } else {
                None
            }
        })
        .collect()
}

impl Resolver {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self {
            settings,
            resolver: Mutex::default(),
            known: Mutex::default(),
        }
    }

    pub fn addresses(&self, name: &str) -> Option<Vec<IpAddr>> {
        self.known.lock().get(name).cloned()
    }

    pub fn keep_only(&self, names: &BTreeSet<String>) {
        self.known.lock().retain(|name, _| names.contains(name));
    }

    /// Gives whether any address changed. A name that fails keeps its last addresses.
    pub async fn look_up(&self, names: BTreeSet<String>) -> bool {
        if names.is_empty() {
            return false;
        }
        let resolver = self
            .resolver
            .lock()
            .clone()
            .map_or_else(|| self.new_resolver(), Ok);
        let Ok(resolver) = resolver
            .inspect_err(|error| tracing::warn!(%error, "backends' names cannot be looked up"))
        else {
            return false;
        };
        let mut lookups = JoinSet::new();
        for name in names {
            let resolver = resolver.clone();
            lookups.spawn(async move {
                let found = tokio::time::timeout(LOOKUP_LIMIT, resolver.lookup_ip(name.as_str()))
                    .await
                    .ok()?
                    .ok()?;
                Some((
                    name,
                    found
                        .iter()
                        .map(|ip| ip.to_canonical())
                        .collect::<BTreeSet<_>>(),
                ))
                .filter(|(_, found)| !found.is_empty())
            });
        }
        let results = lookups.join_all().await;
        // After a failure, /etc/resolv.conf and /etc/hosts are read again.
        *self.resolver.lock() = results.iter().all(Option::is_some).then_some(resolver);
        let mut has_changed = false;
        for (name, addresses) in results.into_iter().flatten() {
            let addresses = Vec::from_iter(addresses);
            has_changed |= self.known.lock().insert(name, addresses.clone()) != Some(addresses);
        }
        has_changed
    }

    fn new_resolver(&self) -> anyhow::Result<TokioResolver> {
        let (system, mut options) =
            hickory_resolver::system_conf::read_system_conf().unwrap_or_default();
        let (domain, search, system_servers) = system.into_parts();
        let mut addresses = self.settings.resolver.servers.clone();
        if addresses.is_empty() {
            addresses.extend(
                system_servers
                    .iter()
                    .map(|server| SocketAddr::new(server.ip, 53)),
            );
        }
        let servers = addresses
            .into_iter()
            .filter(|address| !self.settings.listens_on(*address))
            .map(|address| {
                let mut server = NameServerConfig::udp_and_tcp(address.ip());
                server
                    .connections
                    .iter_mut()
                    .for_each(|connection| connection.port = address.port());
                server
            });
        options.ip_strategy = LookupIpStrategy::Ipv4thenIpv6;
        (
            options.timeout,
            options.positive_max_ttl,
            options.negative_max_ttl,
        ) = (LOOKUP_LIMIT / 2, Some(LONGEST_TTL), Some(Duration::ZERO));
        let config = ResolverConfig::from_parts(domain, search, servers.collect());
        Ok(
            TokioResolver::builder_with_config(config, TokioRuntimeProvider::default())
                .with_options(options)
                .build()?,
        )
    }
}
