//! Which instance runs which policy on one thread. Each is started on first use, and dropped after
//! a failure.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use namegate_core::diagnostic::printable;
use namegate_core::ids::{PolicySerial, PoolSlot, TenantSerial, TenantSlot};
use namegate_core::policy::{PolicyCall, Usage, fuel_for};
use namegate_core::rules::Module;
use namegate_core::snapshot::Snapshot;
use namegate_core::verdict::{FailureKind, PolicyFailure, Verdict};

use crate::host::{Effects, LocalSnapshot, Remarks};
use crate::instance::{Hook, Instance, StartError};
use crate::running::{InstanceId, Owner, RunningSet};
use crate::{ConfiguredPolicy, InstanceLimits};

/// Tenants' settings for a bundled module share an instance if they are no larger than this.
const MAX_SHARED_SETTINGS: usize = 4096;
/// An instance takes no more settings once it has this many, or this much memory.
const MAX_SLOTS: usize = 1024;
const MAX_SHARED_MEMORY: usize = 4 << 20;

pub(crate) struct Instances {
    /// The time since 1970 that a new instance is told, if a tool has set it.
    pub wall_clock: Option<Duration>,
    effects: Effects,
    thread_cpu: fn() -> Duration,
    snapshot: LocalSnapshot,
    running: RunningSet<Running>,
    placements: HashMap<PolicyKey, Placement>,
    /// For each bundled module, the instances that may have a slot to spare.
    with_room: HashMap<Module, Vec<InstanceId>>,
    /// Settings that made an instance fail, and so share none again.
    failed: HashMap<PolicyKey, TenantSlot>,
}

/// Where a policy runs.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    instance: InstanceId,
    slot: u32,
}

/// What one call gave and cost.
pub(crate) struct Run {
    pub result: Result<Verdict, PolicyFailure>,
    pub fuel: u64,
    /// If the call broke an instance that serves others too, what it takes to start that again.
    pub restart_fuel: u64,
    pub remarks: Option<Box<Remarks>>,
}

#[derive(Clone, Copy, Eq, Hash, PartialEq)]
struct PolicyKey {
    policy: PolicySerial,
    /// A tenant's own module shares memory with no other tenant. Platform and bundled policies
    /// have `None`.
    private_to: Option<TenantSerial>,
}

struct Placement {
    place: Place,
    /// Where the next snapshot is searched for the policy. `None` for a platform policy.
    user: Option<TenantSlot>,
}

struct Running {
    instance: Instance,
    /// Set if it may hold the settings of many tenants.
    shared_module: Option<Module>,
    slots: Vec<Option<PolicyKey>>,
    restart_fuel: u64,
}

impl Instances {
    pub fn new(limits: InstanceLimits, thread_cpu: fn() -> Duration, effects: Effects) -> Self {
        Self {
            wall_clock: None,
            effects,
            thread_cpu,
            snapshot: Rc::default(),
            running: RunningSet::new(limits),
            placements: HashMap::new(),
            with_room: HashMap::new(),
            failed: HashMap::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.running.len()
    }

    /// Finds or starts the policy, and sets `usage` to what this tenant must pay for that. `call`
    /// must be under the snapshot that was last installed.
    #[inline]
    pub fn place(
        &mut self,
        policy: &ConfiguredPolicy,
        call: &PolicyCall<'_>,
        usage: &mut Usage,
    ) -> Result<Place, PolicyFailure> {
        let config = call.policy();
        let is_private =
            config.owner.is_some() && matches!(config.config.module, Module::Stored(_));
        let key = PolicyKey {
            policy: policy.serial,
            private_to: is_private.then_some(call.tenant.serial),
        };
        match self.placements.get(&key) {
            Some(placement) => Ok(placement.place),
            None => self.place_new(key, policy, call, usage),
        }
    }

    /// `place` must be what [`Instances::place`] just gave.
    #[inline]
    pub fn call(&mut self, place: Place, call: &PolicyCall<'_>, hook: Hook<'_>) -> Run {
        let running = self
            .running
            .get(place.instance)
            .expect("it was just placed");
        let instance = &mut running.instance;
        let memory_before = instance.memory_bytes();
        let mut fuel = 0;
        instance
            .host()
            .begin_call(&self.snapshot, call, self.effects);
        let result = instance.call(place.slot as usize, call, hook, &mut fuel);
        let remarks = instance.host().end_call();
        let mut restart_fuel = 0;
        if result.is_err() {
            restart_fuel = running.restart_fuel;
            if running.shared_module.is_some()
                && let Some(key) = running.slots[place.slot as usize]
            {
                self.failed.insert(key, call.tenant.slot);
            }
            self.drop_instance(place.instance);
        } else if instance.memory_bytes() != memory_before {
            let memory = instance.memory_bytes();
            self.running.set_memory(place.instance, memory);
            self.make_room(0);
        }
        Run {
            result,
            fuel,
            restart_fuel,
            remarks,
        }
    }

    pub fn host(&mut self, place: Place) -> &mut crate::host::HostState {
        let running = self.running.get(place.instance);
        running.expect("it was just placed").instance.host()
    }

    /// Drops what `snapshot` has no use for.
    pub fn install(&mut self, snapshot: &Arc<Snapshot>) {
        let last = std::mem::replace(&mut self.snapshot, Rc::new(snapshot.clone()));
        self.running.leave_room_for_modules(snapshot.modules);
        self.failed
            .retain(|key, user| key.is_used(snapshot, Some(*user)));
        let mut unused = Vec::new();
        for (key, Placement { place, user }) in &self.placements {
            let is_as_before =
                user.is_some_and(|user| last.tenants.agrees(&snapshot.tenants, user));
            if !is_as_before && !key.is_used(snapshot, *user) {
                unused.push((*key, *place));
            }
        }
        for (key, place) in unused {
            self.placements.remove(&key);
            self.free_slot(place);
        }
    }

    #[cold]
    fn place_new(
        &mut self,
        key: PolicyKey,
        policy: &ConfiguredPolicy,
        call: &PolicyCall<'_>,
        usage: &mut Usage,
    ) -> Result<Place, PolicyFailure> {
        self.make_room(policy.module.memories);
        let cpu_before = (self.thread_cpu)();
        let mut fuel = 0;
        let started = self.start(key, policy, call, &mut fuel);
        let cpu = (self.thread_cpu)().saturating_sub(cpu_before);
        let place = started.map_err(|error| {
            usage.fuel = fuel.max(fuel_for(cpu));
            usage.has_failed = true;
            start_failure(error)
        })?;
        let running = self
            .running
            .get(place.instance)
            .expect("it was just started");
        running.slots[place.slot as usize] = Some(key);
        if key.private_to.is_some() {
            *usage = Usage {
                fuel,
                has_failed: false,
                elapsed: cpu,
                cpu,
            };
        } else {
            // It is chance which tenant is the first to need it. The one who breaks it pays.
            running.restart_fuel += fuel.max(fuel_for(cpu));
        }
        let memory = running.instance.memory_bytes();
        self.running.set_memory(place.instance, memory);
        let user = call.policy().owner.is_some().then_some(call.tenant.slot);
        self.placements.insert(key, Placement { place, user });
        Ok(place)
    }

    fn start(
        &mut self,
        key: PolicyKey,
        policy: &ConfiguredPolicy,
        call: &PolicyCall<'_>,
        fuel: &mut u64,
    ) -> Result<Place, StartError> {
        let module = call.policy().config.module;
        let may_share = matches!(module, Module::Builtin(_))
            && policy.module.compact.is_some()
            && policy.settings.json().len() <= MAX_SHARED_SETTINGS
            && !self.failed.contains_key(&key);
        let owner = match call.policy().owner {
            None => Owner::Platform,
            Some(_) if may_share => Owner::Many,
            Some(_) => Owner::Tenant(call.tenant.serial),
        };
        let shared_module = matches!(owner, Owner::Many).then_some(module);
        if let Some(place) = shared_module.and_then(|module| self.spare_slot(module)) {
            let running = self.running.get(place.instance).expect("it has a slot");
            if let Err(error) = running
                .instance
                .configure(place.slot as usize, policy, fuel)
            {
                self.failed.insert(key, call.tenant.slot);
                self.drop_instance(place.instance);
                return Err(error);
            }
            return Ok(place);
        }
        let (instance, _) = Instance::start(policy, self.wall_clock, fuel)?;
        let running = Running {
            instance,
            shared_module,
            slots: vec![None],
            restart_fuel: 0,
        };
        let id = self.running.insert(running, policy.module.memories, owner);
        if let Some(module) = shared_module {
            self.with_room.entry(module).or_default().push(id);
        }
        Ok(Place {
            instance: id,
            slot: 0,
        })
    }

    fn spare_slot(&mut self, module: Module) -> Option<Place> {
        let candidates = self.with_room.get_mut(&module)?;
        loop {
            let instance = *candidates.last()?;
            if let Some(running) = self.running.get(instance)
                && running.instance.memory_bytes() < MAX_SHARED_MEMORY
            {
                let slots = &mut running.slots;
                let slot = slots
                    .iter()
                    .position(Option::is_none)
                    .unwrap_or(slots.len());
                if slot < MAX_SLOTS {
                    slots.resize(slots.len().max(slot + 1), None);
                    return Some(Place {
                        instance,
                        slot: slot as u32,
                    });
                }
            }
            candidates.pop();
        }
    }

    fn free_slot(&mut self, place: Place) {
        let running = self
            .running
            .get(place.instance)
            .expect("a placed policy runs");
        let in_use = running.slots.iter().flatten().count() as u64;
        running.restart_fuel -= running.restart_fuel / in_use;
        running.slots[place.slot as usize] = None;
        running.instance.host().release(place.slot as usize);
        if in_use == 1 {
            self.running.remove(place.instance);
        } else if let Some(module) = running.shared_module {
            let candidates = self.with_room.entry(module).or_default();
            if !candidates.contains(&place.instance) {
                candidates.push(place.instance);
            }
        }
    }

    fn make_room(&mut self, for_more: usize) {
        while let Some(id) = self.running.next_to_go(for_more) {
            self.drop_instance(id);
        }
    }

    fn drop_instance(&mut self, id: InstanceId) {
        let running = self
            .running
            .remove(id)
            .expect("an instance is dropped once");
        for key in running.slots.iter().flatten() {
            self.placements.remove(key);
        }
    }
}

impl PolicyKey {
    fn is_used(self, snapshot: &Snapshot, user: Option<TenantSlot>) -> bool {
        let is_in = |chain| ConfiguredPolicy::is_in(chain, self.policy);
        let user = user.and_then(|user| snapshot.tenants.get(user));
        match self.private_to {
            None => user.is_some_and(|user| is_in(&user.chain)) || is_in(&snapshot.platform),
            Some(owner) => user.is_some_and(|user| user.serial == owner && is_in(&user.chain)),
        }
    }
}

pub(crate) fn pool_names(call: &PolicyCall<'_>, pools: &[PoolSlot]) -> Vec<String> {
    pools
        .iter()
        .map(|slot| call.snapshot.pools[*slot].name.to_string())
        .collect()
}

fn start_failure(error: StartError) -> PolicyFailure {
    let why = match error {
        StartError::Settings(why) => printable(&why),
        StartError::Failed(failure) => failure.to_string(),
    };
    PolicyFailure::new(FailureKind::Start, format!("it failed to start: {why}"))
}
