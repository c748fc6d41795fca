//! Builds the next snapshot from the last one, keeping all that did not change.

use std::collections::BTreeMap;
use std::net::{SocketAddr, SocketAddrV6};
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use smallvec::SmallVec;

use super::{
    Backend, BackendKey, CompiledBackend, CompiledPolicy, CompiledPool, CompiledTenant, Resources,
    RouteTable, Slots, Snapshot, TenantState, WeightedBackend,
};
use crate::cache::CacheMemory;
use crate::digest::Digest;
use crate::ids::{BackendSerial, CacheEpoch, PoolSlot, Slot, TenantSerial, TenantSlot};
use crate::rules::{
    BackendTransport, ConfigName, Endpoint, MAX_BACKENDS, Policy, Pool, RuleSet, Tenant,
};

type Pools = Slots<PoolSlot, CompiledPool>;
type Tenants = Slots<TenantSlot, CompiledTenant>;

impl Snapshot {
    /// The snapshot that serves `rules`, without gates. Building it changes nothing that serves
    /// now.
    pub fn next(
        &self,
        version: u64,
        digest: Digest,
        rules: Arc<RuleSet>,
        resources: &Resources,
        cache_bytes: usize,
    ) -> Self {
        let cache_memory = self
            .cache_memory
            .clone()
            .unwrap_or_else(|| Arc::new(CacheMemory::new(cache_bytes)));
        let mut builder = Builder {
            resources,
            cache_memory: cache_memory.clone(),
            known_backends: HashMap::new(),
        };
        for CompiledBackend { backend, .. } in &self.backends {
            builder
                .known_backends
                .insert(backend.key.clone(), backend.clone());
        }
        let pools = self.pools.next(&rules.pools, |name, slot, config, old| {
            builder.pool(name, slot, config, old)
        });
        let platform: Vec<_> = rules
            .policies
            .iter()
            .map(|config| builder.policy(config, None, &self.platform))
            .collect();
        let tenants = self
            .tenants
            .next(&rules.tenants, |name, slot, config, old| {
                // The same name with another id is another tenant, and inherits nothing.
                let old = old.filter(|old| old.config.id == config.id);
                builder.tenant(name, slot, config, old, &platform, &pools)
            });

        let addresses = if have_same_addresses(&self.tenants, &tenants) {
            self.addresses.clone()
        } else {
            let owned = tenants.iter().flat_map(|tenant| {
                let prefixes = tenant.config.addresses.iter();
                prefixes.map(|prefix| (*prefix, tenant.slot))
            });
            Arc::new(owned.collect())
        };
        let chains = tenants.iter().flat_map(|tenant| &tenant.chain);
        let lacks_programs = platform.iter().chain(chains).any(|it| it.program.is_none());
        let modules: HashSet<_> = rules.all_policies().map(|policy| policy.module).collect();
        Self {
            version,
            digest: Some(digest),
            modules: modules.len(),
            rules,
            addresses,
            backends: distinct_backends(&pools),
            tenant_option_codes: tenant_option_codes(&pools),
            cache_memory: Some(cache_memory),
            gates: HashMap::new(),
            tenants_by_pool: Default::default(),
            is_provisional: false,
            lacks_programs,
            tenants,
            pools,
            platform,
        }
    }
}

struct Builder<'a> {
    resources: &'a Resources,
    cache_memory: Arc<CacheMemory>,
    known_backends: HashMap<BackendKey, Arc<Backend>>,
}

impl Builder<'_> {
    fn pool(
        &mut self,
        name: &ConfigName,
        slot: PoolSlot,
        config: &Arc<Pool>,
        old: Option<&Arc<CompiledPool>>,
    ) -> Arc<CompiledPool> {
        let key = config
            .edns
            .as_ref()
            .and_then(|option| self.resources.keys.get(&option.key).cloned());
        let lacks_trust =
            config.transport.is_encrypted() && !self.resources.trust.contains_key(&config.tls.ca);
        let backends = if lacks_trust {
            Vec::new()
        } else {
            self.backends(config)
        };
        if let Some(old) = old
            && old.config == *config
            && old.key == key
            && serials(&old.backends).eq(serials(&backends))
        {
            return old.clone();
        }
        let waiting_for = match &config.edns {
            Some(option) if key.is_none() => Some(format!("the key {:?}", option.key)),
            _ if lacks_trust => Some("the certificates that it trusts".into()),
            _ if backends.is_empty() => {
                Some(format!("the address of {}", config.backends[0].endpoint()))
            }
            _ => None,
        };
        let epoch = match old {
            Some(old) if gives_same_answers(&old.config, config) => old.epoch,
            _ => CacheEpoch::fresh(),
        };
        Arc::new(CompiledPool {
            name: name.clone(),
            slot,
            epoch,
            config: config.clone(),
            backends,
            key,
            waiting_for,
            loops: Default::default(),
            outliers: Default::default(),
        })
    }

    /// One for each address of each backend in `pool`.
    fn backends(&mut self, pool: &Pool) -> Vec<WeightedBackend> {
        let egress = pool.egress();
        let mut backends = Vec::new();
        for config in &pool.backends {
            let (host, addresses) = match config.endpoint() {
                Endpoint::Address(address) => (address.ip().to_string(), vec![*address]),
                Endpoint::LinkLocal {
                    ip,
                    interface,
                    port,
                } => {
                    let index = self.resources.interfaces.get(interface);
                    let address =
                        index.map(|index| SocketAddrV6::new(*ip, *port, 0, *index).into());
                    (ip.to_string(), Vec::from_iter(address))
                }
                Endpoint::Host(host, port) => {
                    let found = self.resources.hosts.get(host).into_iter().flatten();
                    (
                        host.clone(),
                        found.map(|ip| SocketAddr::new(*ip, *port)).collect(),
                    )
                }
            };
            let name = pool.tls.name.as_ref().map_or(host, ToString::to_string);
            let tls = pool.transport.is_encrypted().then_some((name, pool.tls.ca));
            let path = (pool.transport == BackendTransport::Https).then_some(&pool.path);
            for address in addresses {
                if !egress.can_reach(address.ip()) {
                    continue;
                }
                let backend = self.backend(BackendKey {
                    address,
                    transport: pool.transport,
                    expects_header: pool.identity.uses_header(),
                    tls: tls.clone(),
                    path: path.cloned(),
                    egress: egress.clone(),
                });
                let weight = config.weight();
                backends.push(WeightedBackend { backend, weight });
            }
        }
        backends.truncate(MAX_BACKENDS);
        backends
    }

    /// Pools with equal keys share one backend, and so does the last snapshot.
    fn backend(&mut self, key: BackendKey) -> Arc<Backend> {
        let roots = &self.resources.trust;
        let backend = self.known_backends.entry(key).or_insert_with_key(|key| {
            let trust = key.tls.as_ref().and_then(|(_, ca)| roots.get(ca).cloned());
            Arc::new(Backend::new(key.clone(), BackendSerial::fresh(), trust))
        });
        backend.clone()
    }

    fn policy(
        &self,
        config: &Arc<Policy>,
        owner: Option<&ConfigName>,
        old_chain: &[Arc<CompiledPolicy>],
    ) -> Arc<CompiledPolicy> {
        let old = old_chain.iter().find(|old| {
            old.owner.as_ref() == owner
                && old.config.name == config.name
                && old.config.module == config.module
        });
        if let Some(old) = old
            && old.config == *config
            && old.program.is_some()
        {
            return old.clone();
        }
        Arc::new(CompiledPolicy {
            config: config.clone(),
            owner: owner.cloned(),
            program: self.resources.programs.get(&config.fingerprint).cloned(),
            stats: old.map(|old| old.stats.clone()).unwrap_or_default(),
        })
    }

    fn tenant(
        &self,
        name: &ConfigName,
        slot: TenantSlot,
        config: &Arc<Tenant>,
        old: Option<&Arc<CompiledTenant>>,
        platform: &[Arc<CompiledPolicy>],
        pools: &Pools,
    ) -> Arc<CompiledTenant> {
        let old_chain = old.map_or(&[][..], |old| &old.chain);
        let selected = platform
            .iter()
            .filter(|policy| policy.config.selects(config));
        let own = config
            .policies
            .iter()
            .map(|policy| self.policy(policy, Some(name), old_chain));
        let chain: SmallVec<_> = selected.cloned().chain(own).collect();
        if let Some(old) = old
            && (Arc::ptr_eq(&old.config, config) || old.config == *config)
            && old_chain
                .iter()
                .map(Arc::as_ptr)
                .eq(chain.iter().map(Arc::as_ptr))
        {
            return old.clone();
        }

        let slot_of = |pool: &ConfigName| {
            pools
                .slot_of(pool)
                .expect("the reader checked that it is defined")
        };
        let mut grants: Vec<PoolSlot> = config.granted_pools().map(slot_of).collect();
        grants.sort_unstable();
        grants.dedup();
        Arc::new(CompiledTenant {
            name: name.clone(),
            slot,
            serial: old.map_or_else(TenantSerial::fresh, |old| old.serial),
            state: match old {
                Some(old) => old.state.clone(),
                None => Arc::new(TenantState::new(self.cache_memory.clone())),
            },
            has_response_hook: chain.iter().any(|policy| policy.interests().is_some()),
            chain,
            grants: grants.into(),
            routes: RouteTable::new(config, slot_of),
            limits: config.limits.clone(),
            has_metrics_or_log: config.metrics || config.log,
            clients: config.clients.clone(),
            config: config.clone(),
        })
    }
}

/// Whether every address leads to the same slot in both.
fn have_same_addresses(old: &Tenants, new: &Tenants) -> bool {
    let mut slots = (0..old.span().max(new.span())).map(TenantSlot::from_index);
    slots.all(|slot| {
        old.agrees(new, slot)
            || old.get(slot).map(|it| &it.config.addresses)
                == new.get(slot).map(|it| &it.config.addresses)
    })
}

fn serials(backends: &[WeightedBackend]) -> impl Iterator<Item = BackendSerial> {
    backends.iter().map(|weighted| weighted.backend.serial)
}

/// Backends come and go without emptying the cache, but a pool that points somewhere new starts
/// afresh.
fn gives_same_answers(old: &Pool, new: &Pool) -> bool {
    let is_kept = |endpoint| new.backends.iter().any(|it| it.endpoint() == endpoint);
    old.cache == new.cache
        && old.identity == new.identity
        && old.ecs == new.ecs
        && old.edns == new.edns
        && old.egress() == new.egress()
        // Together they are the URL, and one address may serve many.
        && old.path == new.path
        && (old.tls.name == new.tls.name || new.transport != BackendTransport::Https)
        && old.backends.iter().any(|it| is_kept(it.endpoint()))
}

fn tenant_option_codes(pools: &Pools) -> Vec<u16> {
    let options = pools.iter().filter_map(|pool| pool.config.edns.as_ref());
    let mut codes: Vec<u16> = options.map(|option| option.code.0).collect();
    codes.sort_unstable();
    codes.dedup();
    codes
}

fn distinct_backends(pools: &Pools) -> Vec<CompiledBackend> {
    let mut all = BTreeMap::new();
    for pool in pools.iter() {
        let Pool {
            max_connections,
            health,
            ..
        } = &*pool.config;
        for WeightedBackend { backend, .. } in &pool.backends {
            let compiled = all.entry(backend.serial).or_insert(CompiledBackend {
                backend: backend.clone(),
                max_connections: u32::MAX,
                rise: u32::MAX,
                fall: u32::MAX,
            });
            compiled.max_connections = compiled.max_connections.min(max_connections.0);
            compiled.rise = compiled.rise.min(health.rise.0);
            compiled.fall = compiled.fall.min(health.fall.0);
        }
    }
    all.into_values().collect()
}
