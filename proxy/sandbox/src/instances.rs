//! One thread's policy instances. Each is started on first use, and dropped after a failure.

use std::rc::Rc;
use std::sync::Arc;

use lru::LruCache;
use namegate_core::ids::{PolicySerial, PoolSlot, TenantSerial, TenantSlot};
use namegate_core::name;
use namegate_core::policy::PolicyCall;
use namegate_core::rules::Module;
use namegate_core::snapshot::Snapshot;
use namegate_core::verdict::{FailureKind, PolicyFailure, Verdict};

use crate::ConfiguredPolicy;
use crate::bindings::namegate::policy::types::Query;
use crate::host::{Effects, LocalSnapshot};
use crate::instance::{Hook, Instance, StartError};

/// Linux allows 65,530 memory mappings by default.
const MAPPINGS: usize = 60_000;
const MAPPINGS_PER_MODULE: usize = 3;
const MAPPINGS_PER_INSTANCE: usize = 4;
const MIN_CAPACITY: usize = 64;

pub(crate) struct Instances {
    workers: usize,
    effects: Effects,
    capacity: usize,
    snapshot: LocalSnapshot,
    running: LruCache<InstanceKey, Running>,
    /// Kept between calls, so that its name is allocated once.
    query: Query,
}

/// What one call gave and cost.
pub(crate) struct Run {
    pub result: Result<Verdict, PolicyFailure>,
    pub fuel: u64,
    /// The fuel of starting an instance for this call, if the tenant must pay for it.
    pub start_fuel: u64,
    pub logs: Vec<String>,
}

#[derive(Clone, Copy, Eq, Hash, PartialEq)]
struct InstanceKey {
    policy: PolicySerial,
    scope: Scope,
}

#[derive(Clone, Copy, Eq, Hash, PartialEq)]
enum Scope {
    /// Platform and bundled policies: one instance serves all tenants.
    Shared,
    /// A tenant's own module shares memory with no other tenant.
    Tenant(TenantSerial),
}

struct Running {
    instance: Instance,
    /// Where the next snapshot is searched for the policy.
    last_user: TenantSlot,
}

impl Instances {
    pub fn new(workers: usize, effects: Effects) -> Self {
        Self {
            workers,
            effects,
            capacity: 1,
            snapshot: Rc::default(),
            running: LruCache::unbounded(),
            query: Query {
                name: String::new(),
                qtype: 0,
                qclass: 0,
                header_flags: 0,
                transport: 0,
            },
        }
    }

    pub fn len(&self) -> usize {
        self.running.len()
    }

    /// `call` must be under the snapshot that was last installed.
    pub fn call(
        &mut self,
        policy: &ConfiguredPolicy,
        call: &PolicyCall<'_>,
        hook: Hook<'_>,
    ) -> Run {
        while self.running.len() > self.capacity {
            self.running.pop_lru();
        }
        let key = InstanceKey {
            policy: policy.serial,
            scope: Scope::of(call),
        };
        let mut start_fuel = 0;
        let mut fuel = 0;
        let mut logs = Vec::new();
        let running = self.running.try_get_or_insert_mut(key, || {
            let (instance, _) = Instance::start(policy, &mut start_fuel).map_err(start_failure)?;
            Ok(Running {
                instance,
                last_user: call.tenant.slot,
            })
        });
        let result = running.and_then(|running| {
            running.last_user = call.tenant.slot;
            describe_query(call, &mut self.query);
            let instance = &mut running.instance;
            instance
                .host()
                .begin_call(&self.snapshot, call, self.effects);
            let result = instance.call(&self.query, hook, &mut fuel);
            logs = instance.host().end_call();
            result
        });
        if result.is_err() {
            self.running.pop(&key);
        } else if key.scope == Scope::Shared {
            // It is chance which tenant is the first to need a shared instance.
            start_fuel = 0;
        }
        Run {
            result,
            fuel,
            start_fuel,
            logs,
        }
    }

    /// Drops the instances that `snapshot` has no use for.
    pub fn install(&mut self, snapshot: &Arc<Snapshot>) {
        self.snapshot = Rc::new(snapshot.clone());
        let mappings = MAPPINGS.saturating_sub(MAPPINGS_PER_MODULE * snapshot.modules);
        self.capacity = (mappings / MAPPINGS_PER_INSTANCE / self.workers).max(MIN_CAPACITY);
        let unused: Vec<InstanceKey> = self
            .running
            .iter()
            .filter(|(key, running)| !key.is_used(snapshot, running.last_user))
            .map(|(key, _)| *key)
            .collect();
        for key in unused {
            self.running.pop(&key);
        }
    }
}

impl InstanceKey {
    fn is_used(self, snapshot: &Snapshot, last_user: TenantSlot) -> bool {
        let is_in = |chain| ConfiguredPolicy::is_in(chain, self.policy);
        let user = snapshot.tenants.get(last_user);
        match self.scope {
            Scope::Shared => {
                user.is_some_and(|user| is_in(&user.chain)) || is_in(&snapshot.platform)
            }
            Scope::Tenant(owner) => {
                user.is_some_and(|user| user.serial == owner && is_in(&user.chain))
            }
        }
    }
}

impl Scope {
    fn of(call: &PolicyCall<'_>) -> Self {
        let policy = call.policy();
        match (policy.config.module, &policy.owner) {
            (Module::Stored(_), Some(_)) => Self::Tenant(call.tenant.serial),
            (Module::Builtin(_), _) | (_, None) => Self::Shared,
        }
    }
}

pub(crate) fn pool_names(call: &PolicyCall<'_>, pools: &[PoolSlot]) -> Vec<String> {
    pools
        .iter()
        .map(|slot| call.snapshot.pools[*slot].name.to_string())
        .collect()
}

fn describe_query(call: &PolicyCall<'_>, query: &mut Query) {
    query.name.clear();
    name::write_text(call.query.name(), &mut query.name);
    query.qtype = call.query.qtype();
    query.qclass = call.query.qclass();
    query.header_flags = call.query.flags();
    query.transport = call.client.transport as u8;
}

fn start_failure(error: StartError) -> PolicyFailure {
    let why = match error {
        StartError::Settings(why) => why,
        StartError::Failed(failure) => failure.to_string(),
    };
    PolicyFailure::new(FailureKind::Start, format!("it failed to start: {why}"))
}
