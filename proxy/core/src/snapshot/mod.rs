//! A rule set, compiled for look-ups whose cost does not grow with it.
//!
//! A [`Snapshot`]'s rules never change. It also leads to state that all workers share and write:
//! each tenant's [`TenantState`], each policy's counters, and each [`Backend`]'s liveness and
//! connections.
//!
//! Tenants and pools sit in numbered slots that last across applies. What an apply does not change
//! keeps its `Arc`, so a worker sees what changed by comparing pointers, and holds no reference
//! count for each query.

mod backend;
mod build;
mod loop_watch;
mod routes;
mod slots;
#[cfg(test)]
mod tests;

use std::any::Any;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use backend::{Backend, BackendKey, CompiledBackend, Liveness};
use hashbrown::HashMap;
pub use loop_watch::LoopWatch;
use routes::RouteTable;
pub use routes::{CompiledRoute, RouteTarget};
pub use slots::Slots;
use smallvec::SmallVec;

use crate::blocks::{Blocks, TenantBlocks};
use crate::cache::{Cache, CacheMemory};
use crate::client::Client;
use crate::digest::Digest;
use crate::ids::{BackendSerial, CacheEpoch, PoolSlot, Slot, TenantSerial, TenantSlot};
use crate::keyword::Keyword;
use crate::limits::{Counters, RateLimiter};
use crate::name::Name;
use crate::net::{AddressMap, Prefix, aggregate_contains};
use crate::outcome::Outcome;
use crate::outliers::Outliers;
use crate::rules::reverse::Scope;
use crate::rules::{Access, ConfigName, Limits, Policy, Pool, RuleSet, Tenant, ZoneOperation};
use crate::stats::PolicyStats;
use crate::verdict::Interests;

/// Something that the world outside the core made and will need again, such as compiled code.
pub type Opaque = Arc<dyn Any + Send + Sync>;

/// All that a rule set needs from outside itself. What is absent makes its users fail closed.
#[derive(Clone, Default)]
pub struct Resources {
    /// By [`Policy::fingerprint`].
    pub programs: HashMap<Digest, Program>,
    pub keys: HashMap<ConfigName, Arc<[u8]>>,
    pub hosts: HashMap<String, Vec<IpAddr>>,
    /// The index of each network interface that a backend names.
    pub interfaces: HashMap<String, u32>,
    /// TLS client settings, by the roots that they trust; `None` is the system's.
    pub trust: HashMap<Option<Digest>, Opaque>,
}

/// A policy that compiled and accepted its settings.
#[derive(Clone)]
pub struct Program {
    pub handle: Opaque,
    /// The responses that its hook wants to see; `None` if it has no hook or wants none.
    pub interests: Option<Arc<Interests>>,
    /// Whether it wants to see a reply that was joined along a chain of aliases.
    pub has_joined_hook: bool,
}

#[derive(Clone, Default)]
pub struct Snapshot {
    pub version: u64,
    /// `None` until a rule set is installed.
    pub digest: Option<Digest>,
    pub rules: Arc<RuleSet>,
    pub tenants: Slots<TenantSlot, CompiledTenant>,
    pub pools: Slots<PoolSlot, CompiledPool>,
    pub platform: Vec<Arc<CompiledPolicy>>,
    /// Sorted by serial.
    pub backends: Vec<CompiledBackend>,
    pub gates: HashMap<TenantSlot, Gated>,
    /// Its newest gates are for an apply that is still compiling, and has not failed.
    pub is_provisional: bool,
    /// Some policy did not load.
    pub lacks_programs: bool,
    /// The option codes of all `edns` pools.
    pub tenant_option_codes: Vec<u16>,
    /// What all tenants' caches draw on. It passes from one snapshot to the next.
    cache_memory: Option<Arc<CacheMemory>>,
    /// How many distinct modules its policies use.
    pub modules: usize,
    addresses: Arc<AddressMap<TenantSlot>>,
    /// How many tenants were granted each pool, by slot. It is counted when first needed, so a
    /// snapshot with other tenants must not inherit it.
    tenants_by_pool: OnceLock<Box<[u32]>>,
}

impl Snapshot {
    pub fn tenant_at(&self, destination: IpAddr) -> Option<&CompiledTenant> {
        self.tenants
            .get(self.addresses.get(destination)?)
            .map(|tenant| &**tenant)
    }

    pub fn backend(&self, serial: BackendSerial) -> Option<&Backend> {
        let found = (self.backends).binary_search_by_key(&serial, |it| it.backend.serial);
        Some(&self.backends[found.ok()?].backend)
    }

    /// Whether more than one tenant was granted `pool`.
    pub fn is_shared(&self, pool: PoolSlot) -> bool {
        let counts = self.tenants_by_pool.get_or_init(|| {
            let mut counts = vec![0; self.pools.span()];
            for granted in self.tenants.iter().flat_map(|tenant| &tenant.grants) {
                counts[granted.index()] += 1;
            }
            counts.into()
        });
        counts[pool.index()] > 1
    }

    /// Each once.
    pub fn unloaded_policies(&self) -> impl Iterator<Item = &CompiledPolicy> {
        let chains = self.tenants.iter().flat_map(|tenant| &tenant.chain);
        let own = chains.filter(|policy| policy.owner.is_some());
        let all = self.platform.iter().chain(own).map(|policy| &**policy);
        all.filter(|policy| policy.program.is_none())
    }

    pub fn gated_names(&self) -> Vec<ConfigName> {
        let mut names: Vec<ConfigName> = self
            .gates
            .keys()
            .map(|slot| self.tenants[*slot].name.clone())
            .collect();
        names.sort_unstable();
        names
    }
}

/// What one tenant may not use for now.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gated {
    pub by_hand: bool,
    /// What failed applies withdrew. Sorted.
    pub withdrawn: Vec<Access>,
}

impl Gated {
    /// Whether the gates stop this client, whatever it asks.
    pub fn stops_client(&self, client: &Client) -> bool {
        // Narrowing a list of clients can leave very many gates, so they are not gone through.
        let holds = |access: fn(Prefix) -> Access, address| {
            let mut prefixes = Prefix::all_containing(address);
            prefixes.any(|it| self.withdrawn.binary_search(&access(it)).is_ok())
        };
        let is_stopped = match self.withdrawn.first() {
            Some(Access::Tenant) => true,
            Some(Access::Address(_) | Access::Clients(_)) => {
                holds(Access::Address, client.destination.ip())
                    || holds(Access::Clients, client.source.ip())
            }
            // All else sorts after those.
            _ => false,
        };
        is_stopped || self.by_hand
    }

    /// Whether the gates take `source` out of one of the lists in `allow`.
    pub fn stops_operation(&self, operation: ZoneOperation, source: IpAddr) -> bool {
        let mut accesses = Prefix::all_containing(source).map(|it| Access::allowed(operation, it));
        accesses.any(|access| self.withdrawn.binary_search(&access).is_ok())
    }

    /// Whether the gates stop the route that has this key, in whatever spelling they hold it.
    pub fn stops_zone(&self, key: &Name) -> bool {
        match Scope::of(key) {
            Scope::Zone(_) => self
                .withdrawn
                .binary_search(&Access::Zone(key.clone()))
                .is_ok(),
            scope => self
                .withdrawn
                .iter()
                .any(|access| matches!(access, Access::Zone(gated) if Scope::of(gated) == scope)),
        }
    }

    pub fn stops_pool(&self, pool: &ConfigName) -> bool {
        self.withdrawn
            .binary_search(&Access::Pool(pool.clone()))
            .is_ok()
    }
}

pub struct CompiledTenant {
    pub name: ConfigName,
    pub slot: TenantSlot,
    pub serial: TenantSerial,
    pub config: Arc<Tenant>,
    /// Copies of what every query needs from `config`, which saves it three cache misses.
    pub limits: Limits,
    pub has_metrics_or_log: bool,
    clients: Arc<[Prefix]>,
    /// The platform policies that select it, then its own.
    pub chain: SmallVec<[Arc<CompiledPolicy>; 2]>,
    pub has_response_hook: bool,
    /// The pools that it was granted. Sorted.
    pub grants: SmallVec<[PoolSlot; 4]>,
    pub state: Arc<TenantState>,
    routes: RouteTable,
}

impl CompiledTenant {
    /// Whether `source` is among its clients.
    pub fn admits(&self, source: IpAddr) -> bool {
        aggregate_contains(&self.clients, source)
    }

    /// The table that holds this policy's blocks.
    pub fn blocks(&self, policy: &CompiledPolicy) -> &Blocks {
        let is_own = policy.owner.is_some();
        self.state.blocks.of(is_own, policy.config.mode)
    }

    /// Nobody can list or lift the blocks of a policy that has left the chain. They would fill the
    /// table, and hold again if a policy of that name came back.
    pub fn lift_blocks_of_removed_policies(&self) {
        for table in self.state.blocks.tables() {
            table.retain_policies(|name| {
                let mut policies = self.chain.iter();
                policies.any(|it| it.config.name == *name && std::ptr::eq(self.blocks(it), table))
            });
        }
    }

    pub fn has_hook_for_pool_failures(&self) -> bool {
        let mut interests = self.chain.iter().filter_map(|policy| policy.interests());
        self.has_response_hook && interests.any(Interests::wants_pool_failures)
    }

    /// The route of the longest zone that holds `name`, which is in lower-cased wire form.
    pub fn route(&self, name: &[u8]) -> Option<CompiledRoute> {
        self.routes.find(name)
    }
}

/// What a tenant gathers while it serves. It goes when the tenant does.
pub struct TenantState {
    pub limiter: RateLimiter,
    /// The platform policies', then its own: its own cannot crowd the others out.
    pub counters: [Counters; 2],
    blocks: TenantBlocks,
    pub cache: Cache,
    /// Counted only for tenants that ask for metrics, since all workers write here.
    pub queries: [AtomicU64; Outcome::ALL.len()],
    /// How many are under way, as `limits.transfers` and `limits.updates` count them.
    pub transfers: AtomicU32,
    pub updates: AtomicU32,
}

impl TenantState {
    fn new(cache_memory: Arc<CacheMemory>) -> Self {
        Self {
            limiter: RateLimiter::default(),
            counters: Default::default(),
            blocks: Default::default(),
            cache: Cache::new(cache_memory),
            queries: Default::default(),
            transfers: AtomicU32::new(0),
            updates: AtomicU32::new(0),
        }
    }
}

pub struct CompiledPolicy {
    pub config: Arc<Policy>,
    /// `None` for a platform policy.
    pub owner: Option<ConfigName>,
    /// `None` if a retained module no longer loads; the policy then fails on every query.
    pub program: Option<Program>,
    /// They outlast every change to the policy but one of its name or its module.
    pub stats: Arc<PolicyStats>,
}

impl CompiledPolicy {
    pub fn describe(&self) -> String {
        match &self.owner {
            Some(tenant) => format!("policy {} of tenant {tenant}", self.config.name),
            None => format!("policy {}", self.config.name),
        }
    }

    pub fn has_joined_hook(&self) -> bool {
        self.program.as_ref().is_some_and(|it| it.has_joined_hook)
    }

    pub fn interests(&self) -> Option<&Interests> {
        self.program.as_ref()?.interests.as_deref()
    }
}

pub struct CompiledPool {
    pub name: ConfigName,
    pub slot: PoolSlot,
    pub epoch: CacheEpoch,
    pub config: Arc<Pool>,
    pub backends: Vec<WeightedBackend>,
    pub key: Option<Arc<[u8]>>,
    /// What it still lacks, such as a key or a backend's address. Its queries get SERVFAIL
    /// meanwhile.
    pub waiting_for: Option<String>,
    pub loops: LoopWatch,
    pub outliers: Outliers,
}

#[derive(Clone)]
pub struct WeightedBackend {
    pub backend: Arc<Backend>,
    pub weight: u32,
}

impl CompiledPool {
    pub fn timeout(&self) -> Duration {
        Duration::from_millis(self.config.timeout_ms.0.into())
    }

    pub fn is_down(&self) -> bool {
        self.backends
            .iter()
            .all(|weighted| weighted.backend.liveness().is_down())
    }
}
