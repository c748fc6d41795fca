//! Loads what pools need: keys, TLS roots and backends' addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use namegate_core::digest::Digest;
use namegate_core::document;
use namegate_core::rules::{BackendTransport, ConfigName, Egress, Endpoint, Pool, RuleSet};
use namegate_core::snapshot::{Opaque, Resources};
use namegate_core::state::FileSource;

use super::{Load, ResourceError};
use crate::fs::read_limited;
use crate::resolver::{self, Resolver};
use crate::settings::{self, Settings};
use crate::{egress, tls};

const MAX_KEY_BYTES: usize = 1024;
/// Offline, every host has this documentation address, so that its pool counts as ready. Nothing is
/// sent to it.
const OFFLINE_IPV4: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 0));
/// The same, for a pool whose `source` is IPv6.
const OFFLINE_IPV6: IpAddr = IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 0));

pub(super) struct PoolLoader {
    settings: Option<Arc<Settings>>,
    resolver: Option<(Arc<Resolver>, tokio::runtime::Handle)>,
    /// The last good value of each key, for rules that are already serving.
    keys: HashMap<ConfigName, Arc<[u8]>>,
    /// TLS client settings, by the roots that they trust; `None` is the system's.
    trust: HashMap<Option<Digest>, Opaque>,
}

impl PoolLoader {
    pub fn new(settings: Option<Arc<Settings>>) -> Self {
        Self {
            settings,
            resolver: None,
            keys: HashMap::new(),
            trust: HashMap::new(),
        }
    }

    pub fn set_resolver(&mut self, resolver: Arc<Resolver>, runtime: tokio::runtime::Handle) {
        self.resolver = Some((resolver, runtime));
    }

    pub fn load_all(&mut self, load: &mut Load<'_>) {
        self.look_up_new_hosts(load);
        let mut keys = HashMap::new();
        for (name, pool) in &load.rules.pools {
            let resources = &mut load.prepared.resources;
            let key_error = pool.edns.as_ref().and_then(|option| {
                let error = keys.entry(&option.key);
                error
                    .or_insert_with(|| self.load_key(&option.key, resources).err())
                    .clone()
            });
            for error in key_error
                .into_iter()
                .chain(self.load_one(pool, load.files, resources))
            {
                let subject = format!("pool {name:?}");
                if load.excused.pool(name) {
                    load.excuse(&subject, error);
                } else {
                    load.report(pool.line.0, &subject, error);
                }
            }
            // Only a warning: one tenant's missing interface must not hold up changes to others.
            // Offline, this may not be the host that will serve.
            if self.resolver.is_some()
                && let Err(error) = egress::check(&pool.egress())
            {
                load.warn(&format!(
                    "pool {name:?} cannot send, so its queries fail: {error}"
                ));
            }
        }
        self.warn_of_too_few_connections(load);
    }

    pub fn keep_only(&mut self, rule_sets: &[&RuleSet]) {
        let pools = rule_sets.iter().flat_map(|rules| rules.pools.values());
        let trusted: HashSet<_> = pools.map(|pool| pool.tls.ca).collect();
        self.trust.retain(|ca, _| trusted.contains(ca));
        if let Some((resolver, _)) = &self.resolver {
            let names = rule_sets.iter().flat_map(|rules| resolver::names_in(rules));
            resolver.keep_only(&names.collect());
        }
    }

    /// The names of excused pools are looked up in the background, so no change waits for them.
    fn look_up_new_hosts(&self, load: &Load<'_>) {
        let Some((resolver, runtime)) = &self.resolver else {
            return;
        };
        let mut pools = load.rules.pools.clone();
        pools.retain(|name, _| !load.excused.pool(name));
        let mut names = resolver::names_in(&RuleSet {
            pools,
            ..RuleSet::default()
        });
        names.retain(|name| resolver.addresses(name).is_none());
        if !names.is_empty() {
            runtime.block_on(resolver.look_up(names));
        }
    }

    /// After an error, the key's last good value serves on.
    fn load_key(
        &mut self,
        name: &ConfigName,
        resources: &mut Resources,
    ) -> Result<(), ResourceError> {
        let read = self
            .read_key(name)
            .map(|key| self.keys.insert(name.clone(), key));
        if let Some(key) = self.keys.get(name) {
            resources.keys.insert(name.clone(), key.clone());
        }
        read.map(drop)
    }

    fn load_one(
        &mut self,
        pool: &Pool,
        files: FileSource<'_>,
        resources: &mut Resources,
    ) -> Vec<ResourceError> {
        let mut errors = Vec::new();
        if pool.transport.is_encrypted() {
            match self.load_trust(pool.tls.ca, files) {
                Ok(trust) => {
                    resources.trust.insert(pool.tls.ca, trust);
                }
                Err(error) => errors.push(error),
            }
        }
        let egress = pool.egress();
        for backend in &pool.backends {
            if let Err(error) = self.load_backend(backend.endpoint(), &egress, resources) {
                errors.push(error);
            }
        }
        errors
    }

    fn load_backend(
        &self,
        endpoint: &Endpoint,
        egress: &Egress,
        resources: &mut Resources,
    ) -> Result<(), ResourceError> {
        let addresses = match (endpoint, &self.resolver) {
            (Endpoint::Address(address), _) => vec![*address],
            (Endpoint::LinkLocal { interface, .. }, None) => {
                // Offline, the interface may be on another host.
                resources.interfaces.insert(interface.clone(), 0);
                return Ok(());
            }
            (
                Endpoint::LinkLocal {
                    ip,
                    interface,
                    port,
                },
                Some(_),
            ) => {
                let Some(index) = crate::resolver::interfaces::index_of(interface) else {
                    return Err(ResourceError::transient(
                        format!("there is no interface {interface:?}"),
                        "create it, or use a name that `ip link` shows",
                    ));
                };
                resources.interfaces.insert(interface.clone(), index);
                vec![SocketAddrV6::new(*ip, *port, 0, index).into()]
            }
            (Endpoint::Host(name, _), None) => {
                let addresses = resources.hosts.entry(name.clone()).or_default();
                let address = match egress.source {
                    Some(IpAddr::V6(_)) => OFFLINE_IPV6,
                    _ => OFFLINE_IPV4,
                };
                if !addresses.contains(&address) {
                    addresses.push(address);
                }
                return Ok(());
            }
            (Endpoint::Host(name, port), Some((resolver, _))) => {
                let Some(mut found) = resolver.addresses(name) else {
                    return Err(ResourceError::transient(
                        format!("the name {name} does not resolve"),
                        "check the name, and `[resolver] servers` in the settings",
                    ));
                };
                resources.hosts.insert(name.clone(), found.clone());
                found.retain(|ip| egress.can_reach(*ip));
                if found.is_empty() {
                    return Err(ResourceError::transient(
                        format!("the name {name} gives no address of the family of `source`"),
                        "write the backend's address, or change `source`",
                    ));
                }
                found.iter().map(|ip| SocketAddr::new(*ip, *port)).collect()
            }
        };
        if let Some(settings) = &self.settings
            && addresses.iter().any(|address| {
                settings.listens_on(*address) && egress::stays_on_host(egress, *address)
            })
        {
            return Err(ResourceError::lasting(
                format!("backend {endpoint} is this proxy itself"),
                "name the server behind it",
            ));
        }
        Ok(())
    }

    /// The key itself is never part of a message.
    fn read_key(&self, name: &ConfigName) -> Result<Arc<[u8]>, ResourceError> {
        let Some(settings) = &self.settings else {
            return Ok(Arc::default());
        };
        let Some(path) = settings.keys.get(&**name) else {
            return Err(ResourceError::lasting(
                format!("the settings have no key {name:?}"),
                format!("add {name} = \"FILE\" under [keys] in the settings, and restart"),
            ));
        };
        let unusable = |why: &str| {
            let cause = format!("key {name:?} in {} is unusable: {why}", path.display());
            ResourceError::transient(cause, "put the key in that file")
        };
        let bytes =
            read_limited(path, MAX_KEY_BYTES).map_err(|error| unusable(&error.to_string()))?;
        let text = document::decode("", &bytes).map_err(|error| unusable(&error.cause))?;
        match text.trim() {
            "" => Err(unusable("it is empty")),
            key => Ok(key.as_bytes().into()),
        }
    }

    fn load_trust(
        &mut self,
        ca: Option<Digest>,
        files: FileSource<'_>,
    ) -> Result<Opaque, ResourceError> {
        if let Some(known) = self.trust.get(&ca) {
            return Ok(known.clone());
        }
        let pem = ca.as_ref().and_then(files);
        if let Some(digest) = ca
            && pem.is_none()
        {
            return Err(ResourceError::transient(
                format!("its `ca` {digest} is not here"),
                "upload it, or name it by its path",
            ));
        }
        let config = tls::trusting(pem.as_deref()).map_err(|error| {
            let cause = format!("it has no roots to trust: {error}");
            let fix = "set tls = { ca = \"FILE\" } to a PEM file of root certificates";
            match ca {
                Some(_) => ResourceError::lasting(cause, fix),
                // The system's roots may yet be installed.
                None => ResourceError::transient(cause, fix),
            }
        })?;
        let trust: Opaque = Arc::new(config);
        self.trust.insert(ca, trust.clone());
        Ok(trust)
    }

    /// A PROXY header names one address, so each address needs a connection on each worker.
    fn warn_of_too_few_connections(&self, load: &mut Load<'_>) {
        let workers = match &self.settings {
            Some(settings) => settings.workers,
            None => settings::default_workers(),
        };
        let rules = load.rules;
        let connects_by_tenant =
            |pool: &Pool| pool.identity.uses_header() && pool.transport != BackendTransport::Udp;
        if !rules.pools.values().any(|pool| connects_by_tenant(pool)) {
            return;
        }
        let mut addresses: HashMap<&str, usize> = HashMap::new();
        let mut granted: Vec<&str> = Vec::new();
        for tenant in rules.tenants.values() {
            granted.extend(tenant.granted_pools().map(|pool| &**pool));
            granted.sort_unstable();
            granted.dedup();
            for pool in granted.drain(..) {
                *addresses.entry(pool).or_default() += tenant.addresses.len();
            }
        }
        for (name, pool) in &rules.pools {
            let count = addresses.get(&**name).copied().unwrap_or(0);
            let limit = pool.max_connections.0;
            if connects_by_tenant(pool) && count * workers > limit as usize {
                let ways_to_share = if pool.transport.is_encrypted() {
                    "identity \"edns\""
                } else {
                    "transport \"udp\" or identity \"edns\""
                };
                load.warn(&format!(
                    "pool {name:?}: {count} addresses times {workers} workers exceed \
                     max_connections ({limit}), so tenants will take turns. Let them share sockets \
                     with {ways_to_share}, or raise it if the backend accepts that many."
                ));
            }
        }
    }
}
