//! Builds the next snapshot from the last one, keeping all that did not change.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hashbrown::HashMap;

use super::{
    Member, PolicyPlan, PoolPlan, Resources, RoutePlan, Server, ServerKey, ServerPlan, Slots,
    Snapshot, TenantPlan,
};
use crate::digest::Digest;
use crate::rules::{
    BackendTransport, Endpoint, Label, MAX_BACKENDS, Policy, Pool, Route, RuleSet, Tenant,
};

fn next_serial() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Relaxed) + 1
}

impl Snapshot {
    /// The snapshot that serves `rules`, without gates. Building it changes nothing that serves now.
    pub fn next(
        &self,
        version: u64,
        digest: Digest,
        rules: Arc<RuleSet>,
        resources: &Resources,
        cache_bytes: usize,
    ) -> Self {
        let known_servers = self
            .servers
            .iter()
            .map(|plan| (plan.server.key.clone(), plan.server.clone()))
            .collect();
        let mut builder = Builder {
            resources,
            known_servers,
        };
        let pools = self.pools.next(&rules.pools, |name, slot, spec, old| {
            builder.pool(name, slot, spec, old)
        });
        let platform: Vec<_> = rules
            .policies
            .iter()
            .map(|spec| builder.policy(spec, None, &self.platform))
            .collect();
        let tenants = self.tenants.next(&rules.tenants, |name, slot, spec, old| {
            builder.tenant(
                name,
                slot,
                spec,
                old.filter(|old| old.spec.id == spec.id),
                &platform,
                &pools,
            )
        });

        let addresses = tenants.iter().flat_map(|plan| {
            plan.spec
                .addresses
                .iter()
                .map(|prefix| (*prefix, plan.slot))
        });
        let caching = tenants
            .iter()
            .filter(|tenant| tenant.grants.iter().any(|slot| pools[*slot].spec.cache))
            .count();
        let mut keyed_codes: Vec<u16> = pools
            .iter()
            .filter_map(|pool| Some(pool.spec.edns.as_ref()?.code))
            .collect();
        keyed_codes.sort_unstable();
        keyed_codes.dedup();
        Self {
            version,
            digest: Some(digest),
            modules: rules
                .all_policies()
                .map(|policy| policy.module)
                .collect::<hashbrown::HashSet<_>>()
                .len(),
            rules,
            addresses: Arc::new(addresses.collect()),
            servers: server_plans(&pools),
            cache_quota: cache_bytes / caching.max(1),
            gates: HashMap::new(),
            is_provisional: false,
            tenants,
            pools,
            platform,
            keyed_codes,
        }
    }
}

impl<T> Slots<T> {
    /// A name that is still there keeps its slot. New names take the lowest free ones.
    fn next<S>(
        &self,
        specs: &BTreeMap<Label, S>,
        mut plan: impl FnMut(&Label, u32, &S, Option<&Arc<T>>) -> Arc<T>,
    ) -> Self {
        let mut values = vec![None; self.values.len().max(specs.len())];
        let mut added = Vec::new();
        for (name, spec) in specs {
            match self.by_name.get(name) {
                Some(&slot) => values[slot as usize] = Some(plan(name, slot, spec, self.get(slot))),
                None => added.push((name, spec)),
            }
        }
        if added.is_empty() && specs.len() == self.by_name.len() {
            return Self {
                values,
                by_name: self.by_name.clone(),
            };
        }
        let mut by_name = HashMap::with_capacity(specs.len());
        let kept = self
            .by_name
            .iter()
            .filter(|(_, slot)| values[**slot as usize].is_some());
        by_name.extend(kept.map(|(name, slot)| (name.clone(), *slot)));
        let free = (0..).zip(&mut values).filter(|(_, value)| value.is_none());
        for ((slot, value), (name, spec)) in free.zip(added) {
            *value = Some(plan(name, slot, spec, None));
            by_name.insert(name.clone(), slot);
        }
        values.truncate(
            values
                .iter()
                .rposition(Option::is_some)
                .map_or(0, |last| last + 1),
        );
        Self {
            values,
            by_name: Arc::new(by_name),
        }
    }
}

struct Builder<'a> {
    resources: &'a Resources,
    known_servers: HashMap<ServerKey, Arc<Server>>,
}

impl Builder<'_> {
    fn pool(
        &mut self,
        name: &Label,
        slot: u32,
        spec: &Arc<Pool>,
        old: Option<&Arc<PoolPlan>>,
    ) -> Arc<PoolPlan> {
        let key = spec
            .edns
            .as_ref()
            .and_then(|option| self.resources.keys.get(&option.key).cloned());
        let lacks_trust = spec.transport == BackendTransport::Tls
            && !self.resources.trust.contains_key(&spec.tls.ca);
        let members = if lacks_trust {
            Vec::new()
        } else {
            self.members(spec)
        };
        let waiting_for = match &spec.edns {
            Some(option) if key.is_none() => Some(format!("the key {:?}", option.key)),
            _ if lacks_trust => Some("the certificates that it trusts".into()),
            _ => members
                .is_empty()
                .then(|| format!("the address of {}", spec.backends[0].endpoint())),
        };
        let serials = |members: &[Member]| {
            members
                .iter()
                .map(|member| member.server.serial)
                .collect::<Vec<_>>()
        };
        if let Some(old) = old.filter(|old| {
            old.spec == *spec && old.key == key && serials(&old.members) == serials(&members)
        }) {
            return old.clone();
        }
        // Backends come and go without emptying the cache, but a pool that points somewhere new starts afresh.
        let gives_same_answers = |old: &Pool| {
            (old.cache, old.identity, old.ecs, &old.edns)
                == (spec.cache, spec.identity, spec.ecs, &spec.edns)
                && old.backends.iter().any(|kept| {
                    spec.backends
                        .iter()
                        .any(|new| new.endpoint() == kept.endpoint())
                })
        };
        let epoch = old
            .filter(|old| gives_same_answers(&old.spec))
            .map_or_else(next_serial, |old| old.epoch);
        Arc::new(PoolPlan {
            name: name.clone(),
            slot,
            epoch,
            spec: spec.clone(),
            members,
            key,
            waiting_for,
        })
    }

    fn members(&mut self, spec: &Pool) -> Vec<Member> {
        let mut members = Vec::new();
        for backend in &spec.backends {
            let (host, addresses) = match backend.endpoint() {
                Endpoint::Address(address) => (address.ip().to_string(), vec![*address]),
                Endpoint::Host(host, port) => {
                    let found = self.resources.hosts.get(host).into_iter().flatten();
                    (
                        host.clone(),
                        found.map(|ip| SocketAddr::new(*ip, *port)).collect(),
                    )
                }
            };
            let tls = (spec.transport == BackendTransport::Tls).then(|| {
                (
                    spec.tls.name.as_ref().map_or(host, ToString::to_string),
                    spec.tls.ca,
                )
            });
            for address in addresses {
                let trust = tls
                    .as_ref()
                    .and_then(|(_, ca)| self.resources.trust.get(ca).cloned());
                let expects_header = spec.identity.uses_header();
                let key = ServerKey {
                    address,
                    transport: spec.transport,
                    expects_header,
                    tls: tls.clone(),
                };
                let server = self.known_servers.entry(key.clone());
                let server =
                    server.or_insert_with(|| Arc::new(Server::new(key, next_serial(), trust)));
                members.push(Member {
                    server: server.clone(),
                    weight: backend.weight(),
                });
            }
        }
        members.truncate(MAX_BACKENDS);
        members
    }

    fn policy(
        &self,
        spec: &Arc<Policy>,
        owner: Option<&Label>,
        old_chain: &[Arc<PolicyPlan>],
    ) -> Arc<PolicyPlan> {
        let is_same = |old: &&Arc<PolicyPlan>| {
            old.owner.as_ref() == owner && old.spec == *spec && old.program.is_some()
        };
        old_chain.iter().find(is_same).cloned().unwrap_or_else(|| {
            let program = self.resources.programs.get(&spec.fingerprint).cloned();
            Arc::new(PolicyPlan {
                spec: spec.clone(),
                owner: owner.cloned(),
                program,
                tallies: Default::default(),
            })
        })
    }

    fn tenant(
        &self,
        name: &Label,
        slot: u32,
        spec: &Arc<Tenant>,
        old: Option<&Arc<TenantPlan>>,
        platform: &[Arc<PolicyPlan>],
        pools: &Slots<PoolPlan>,
    ) -> Arc<TenantPlan> {
        let selected = platform
            .iter()
            .filter(|policy| policy.spec.selects(spec))
            .cloned();
        let own = spec
            .policies
            .iter()
            .map(|policy| self.policy(policy, Some(name), old.map_or(&[], |old| &old.chain)));
        let chain: Box<[_]> = selected.chain(own).collect();
        let has_same_chain = |old: &TenantPlan| {
            old.chain
                .iter()
                .map(Arc::as_ptr)
                .eq(chain.iter().map(Arc::as_ptr))
        };
        if let Some(old) = old.filter(|old| {
            (Arc::ptr_eq(&old.spec, spec) || old.spec == *spec) && has_same_chain(old)
        }) {
            return old.clone();
        }
        let slot_of = |pool: &Label| pools.by_name[pool];
        let mut grants: Vec<u32> = spec.granted_pools().map(slot_of).collect();
        grants.sort_unstable();
        grants.dedup();
        let routes = spec
            .routes
            .iter()
            .enumerate()
            .map(|(index, (zone, route))| {
                let target = match route {
                    Route::Pool(pool) => Ok(slot_of(pool)),
                    Route::Action { action } => Err(*action),
                };
                (
                    zone.clone(),
                    RoutePlan {
                        index: index as u32,
                        target,
                    },
                )
            });
        Arc::new(TenantPlan {
            name: name.clone(),
            slot,
            serial: old.map_or_else(next_serial, |old| old.serial),
            state: old.map(|old| old.state.clone()).unwrap_or_default(),
            has_response_hook: chain.iter().any(|policy| policy.interests().is_some()),
            chain,
            grants: grants.into(),
            routes: routes.collect(),
            zone_lengths: spec
                .routes
                .iter()
                .fold(0, |bits, (zone, _)| bits | 1 << (zone.wire().len() % 64)),
            spec: spec.clone(),
        })
    }
}

fn server_plans(pools: &Slots<PoolPlan>) -> Vec<ServerPlan> {
    let mut plans: BTreeMap<u64, ServerPlan> = BTreeMap::new();
    for pool in pools.iter() {
        for Member { server, .. } in &pool.members {
            let unset = ServerPlan {
                server: server.clone(),
                max_connections: u32::MAX,
                rise: u32::MAX,
                fall: u32::MAX,
            };
            let plan = plans.entry(server.serial).or_insert(unset);
            plan.max_connections = plan.max_connections.min(pool.spec.max_connections.0);
            plan.rise = plan.rise.min(pool.spec.health.rise.0);
            plan.fall = plan.fall.min(pool.spec.health.fall.0);
        }
    }
    plans.into_values().collect()
}
