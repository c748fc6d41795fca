//! A rule set, arranged for look-ups whose cost does not grow with it. Workers read a [`Snapshot`] and never write it.
//!
//! Tenants and pools sit in numbered slots that last across applies. What an apply does not change keeps its `Arc`,
//! so a worker sees what changed by comparing pointers, and holds no reference count for each query.

mod build;
mod server;

use std::any::Any;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use hashbrown::HashMap;
pub use server::{Liveness, Server, ServerKey, ServerPlan};

use crate::cache::Cache;
use crate::config::Keyword;
use crate::digest::Digest;
use crate::limits::{Counters, RateLimiter};
use crate::name::{self, Name};
use crate::net::AddressMap;
use crate::outcome::Outcome;
use crate::policy::{Interests, Tallies};
use crate::rules::{Access, Action, Label, Policy, Pool, RuleSet, Tenant};

/// Something that the world outside the core made and will need again, such as compiled code.
pub type Handle = Arc<dyn Any + Send + Sync>;

/// All that a rule set needs from outside itself. What is absent makes its users fail closed.
#[derive(Clone, Default)]
pub struct Resources {
    /// By [`Policy::fingerprint`].
    pub programs: HashMap<Digest, Program>,
    pub keys: HashMap<Label, Arc<[u8]>>,
    pub hosts: HashMap<String, Vec<IpAddr>>,
    /// TLS client settings, by the roots that they trust; `None` is the system's.
    pub trust: HashMap<Option<Digest>, Handle>,
}

/// A policy that compiled and accepted its settings.
#[derive(Clone)]
pub struct Program {
    pub handle: Handle,
    /// The responses that its hook wants to see; `None` if it has no hook or wants none.
    pub interests: Option<Arc<Interests>>,
}

#[derive(Clone, Default)]
pub struct Snapshot {
    pub version: u64,
    /// `None` until a rule set is installed.
    pub digest: Option<Digest>,
    pub rules: Arc<RuleSet>,
    pub tenants: Slots<TenantPlan>,
    pub pools: Slots<PoolPlan>,
    pub platform: Vec<Arc<PolicyPlan>>,
    pub servers: Vec<ServerPlan>,
    /// By tenant slot.
    pub gates: HashMap<u32, Gated>,
    /// Its newest gates are for an apply that is still compiling, and has not failed.
    pub is_provisional: bool,
    /// The option codes of all `edns` pools.
    pub keyed_codes: Vec<u16>,
    /// Each caching tenant's equal share of the cache, in bytes.
    pub cache_quota: usize,
    /// How many distinct modules its policies use.
    pub modules: usize,
    addresses: Arc<AddressMap>,
}

impl Snapshot {
    pub fn tenant_at(&self, asked: IpAddr) -> Option<&TenantPlan> {
        self.tenants
            .get(self.addresses.get(asked)?)
            .map(|tenant| &**tenant)
    }

    pub fn gated_names(&self) -> Vec<Label> {
        let mut names: Vec<Label> = self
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

/// Named values in numbered places.
pub struct Slots<T> {
    values: Vec<Option<Arc<T>>>,
    by_name: Arc<HashMap<Label, u32>>,
}

impl<T> Slots<T> {
    pub fn get(&self, slot: u32) -> Option<&Arc<T>> {
        self.values.get(slot as usize)?.as_ref()
    }

    pub fn named(&self, name: &str) -> Option<&Arc<T>> {
        self.get(*self.by_name.get(name)?)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<T>> {
        self.values.iter().flatten()
    }

    /// One more than the highest slot.
    pub fn span(&self) -> usize {
        self.values.len()
    }

    /// Whether `slot` holds the very same value in both.
    pub fn agrees(&self, other: &Self, slot: u32) -> bool {
        self.get(slot)
            .zip(other.get(slot))
            .is_some_and(|(ours, theirs)| Arc::ptr_eq(ours, theirs))
    }
}

impl<T> std::ops::Index<u32> for Slots<T> {
    type Output = T;

    fn index(&self, slot: u32) -> &T {
        self.get(slot).expect("slots come from this snapshot")
    }
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self {
            values: Vec::new(),
            by_name: Arc::default(),
        }
    }
}

impl<T> Clone for Slots<T> {
    fn clone(&self) -> Self {
        Self {
            values: self.values.clone(),
            by_name: self.by_name.clone(),
        }
    }
}

pub struct TenantPlan {
    pub name: Label,
    pub slot: u32,
    /// Never reused: a successor of the same name or address has another.
    pub serial: u64,
    pub spec: Arc<Tenant>,
    /// The platform policies that select it, then its own.
    pub chain: Box<[Arc<PolicyPlan>]>,
    pub has_response_hook: bool,
    /// The slots of the pools that it was granted.
    pub grants: Box<[u32]>,
    pub state: Arc<TenantState>,
    routes: HashMap<Name, RoutePlan>,
    /// Bit `n % 64` is set if some zone is `n` bytes long, which spares most look-ups.
    zone_lengths: u64,
}

#[derive(Clone, Copy)]
pub struct RoutePlan {
    /// Its place in the tenant's `routes`.
    pub index: u32,
    /// A pool's slot, or an action.
    pub target: Result<u32, Action>,
}

impl TenantPlan {
    /// The route of the longest zone that holds `name`, which is in lower-cased wire form.
    pub fn route(&self, name: &[u8]) -> Option<RoutePlan> {
        let mut candidates =
            name::suffixes(name).filter(|suffix| self.zone_lengths >> (suffix.len() % 64) & 1 != 0);
        candidates.find_map(|suffix| self.routes.get(suffix).copied())
    }
}

/// What a tenant gathers while it serves. It goes when the tenant does.
#[derive(Default)]
pub struct TenantState {
    pub limiter: RateLimiter,
    /// The platform policies', then its own: its own cannot crowd the others out.
    pub counters: [Counters; 2],
    pub cache: Cache,
    /// Counted only for tenants that ask for metrics, since all workers write here.
    pub queries: [AtomicU64; Outcome::ALL.len()],
}

pub struct PolicyPlan {
    pub spec: Arc<Policy>,
    /// `None` for a platform policy.
    pub owner: Option<Label>,
    /// `None` if a retained module no longer loads; the policy then fails on every query.
    pub program: Option<Program>,
    pub tallies: Tallies,
}

impl PolicyPlan {
    pub fn interests(&self) -> Option<&Interests> {
        self.program.as_ref()?.interests.as_deref()
    }
}

pub struct PoolPlan {
    pub name: Label,
    pub slot: u32,
    /// Part of every cache key. It lasts while the pool would give the same answers.
    pub epoch: u64,
    pub spec: Arc<Pool>,
    pub members: Vec<Member>,
    pub key: Option<Arc<[u8]>>,
    /// What it still lacks, such as a key or a backend's address. Its queries get SERVFAIL meanwhile.
    pub waiting_for: Option<String>,
}

#[derive(Clone)]
pub struct Member {
    pub server: Arc<Server>,
    pub weight: u32,
}

impl PoolPlan {
    pub fn timeout(&self) -> Duration {
        Duration::from_millis(self.spec.timeout_ms.0.into())
    }

    pub fn is_down(&self) -> bool {
        self.members
            .iter()
            .all(|member| member.server.liveness().is_down())
    }
}
