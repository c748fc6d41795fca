//! The addresses of backends that are given by name.
//!
//! They are looked up directly, not through the C library, because /etc/resolv.conf may point at
//! this very proxy.

pub mod interfaces;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use hickory_resolver::TokioResolver;
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use namegate_core::reconcile::{FileStamp, FileSystem};
use namegate_core::rules::{Endpoint, RuleSet};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use crate::fs::LocalFiles;
use crate::settings::Settings;

pub const REFRESH_INTERVAL: Duration = Duration::from_secs(2);
const LOOKUP_LIMIT: Duration = Duration::from_secs(2);
/// A long TTL must not pin a backend that has moved.
const LONGEST_TTL: Duration = Duration::from_secs(30);
const SYSTEM_FILES: [&str; 2] = ["/etc/hosts", "/etc/resolv.conf"];

type Stamps = [Option<FileStamp>; SYSTEM_FILES.len()];

pub struct Resolver {
    settings: Arc<Settings>,
    /// With the stamps that [`SYSTEM_FILES`] had when it read them.
    resolver: Mutex<Option<(TokioResolver, Stamps)>>,
    known: Mutex<HashMap<String, Vec<IpAddr>>>,
}

pub fn names_in(rules: &RuleSet) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for backend in rules.pools.values().flat_map(|pool| &pool.backends) {
        if let Endpoint::Host(name, _) = backend.endpoint() {
            names.insert(name.clone());
        }
    }
    names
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
        let stamps = SYSTEM_FILES.map(|path| LocalFiles.stamp(Path::new(path)));
        let kept = self.resolver.lock().clone().filter(|it| it.1 == stamps);
        let resolver = match kept.map_or_else(|| self.new_resolver(), |it| Ok(it.0)) {
            Ok(resolver) => resolver,
            Err(error) => {
                tracing::warn!(%error, "backends' names cannot be looked up");
                return false;
            }
        };
        let mut lookups = JoinSet::new();
        for name in names {
            lookups.spawn(look_up_one(resolver.clone(), name));
        }
        let results = lookups.join_all().await;
        // After a failure it starts afresh, since this host's addresses may have changed.
        let has_failed = results.iter().any(Option::is_none);
        *self.resolver.lock() = (!has_failed).then_some((resolver, stamps));

        let mut known = self.known.lock();
        let mut has_changed = false;
        for (name, addresses) in results.into_iter().flatten() {
            if known.get(&name) != Some(&addresses) {
                known.insert(name, addresses);
                has_changed = true;
            }
        }
        has_changed
    }

    fn new_resolver(&self) -> anyhow::Result<TokioResolver> {
        let (system, mut options) =
            hickory_resolver::system_conf::read_system_conf().unwrap_or_default();
        let (domain, search, system_servers) = system.into_parts();
        let mut addresses = self.settings.resolver.servers.clone();
        if addresses.is_empty() {
            for server in system_servers {
                addresses.push(SocketAddr::new(server.ip, 53));
            }
        }
        addresses.retain(|address| !self.settings.listens_on(*address));
        let servers = addresses.into_iter().map(name_server).collect();

        options.ip_strategy = LookupIpStrategy::Ipv4thenIpv6;
        options.timeout = LOOKUP_LIMIT / 2;
        options.positive_max_ttl = Some(LONGEST_TTL);
        options.negative_max_ttl = Some(Duration::ZERO);
        let config = ResolverConfig::from_parts(domain, search, servers);
        let builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
        Ok(builder.with_options(options).build()?)
    }
}

/// The addresses are sorted, so that a server which rotates them changes nothing.
async fn look_up_one(resolver: TokioResolver, name: String) -> Option<(String, Vec<IpAddr>)> {
    let lookup = tokio::time::timeout(LOOKUP_LIMIT, resolver.lookup_ip(name.as_str()));
    let found = lookup.await.ok()?.ok()?;
    let addresses: BTreeSet<IpAddr> = found.iter().map(|ip| ip.to_canonical()).collect();
    if addresses.is_empty() {
        return None;
    }
    Some((name, addresses.into_iter().collect()))
}

fn name_server(address: SocketAddr) -> NameServerConfig {
    let mut server = NameServerConfig::udp_and_tcp(address.ip());
    for connection in &mut server.connections {
        connection.port = address.port();
    }
    server
}
