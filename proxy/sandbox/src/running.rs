//! Keeps one worker's instances within its part of the process's memory, address space and
//! mappings. An instance that is dropped for room is started again when it is next needed.

use std::collections::VecDeque;

use namegate_core::ids::TenantSerial;
use namegate_core::shares::{Claim, Shares};
use slotmap::{SecondaryMap, SlotMap};

use crate::{GUARD_BYTES, ModuleLimits};

/// Linux allows 65,530 memory mappings by default.
const MAPPINGS: usize = 60_000;
const MAPPINGS_PER_MODULE: usize = 3;
const MAPPINGS_PER_MEMORY: usize = 4;
/// Toolchains start a memory with a stack of this size, of which a policy touches a few pages.
const UNCOUNTED_BYTES: usize = 1 << 20;
/// What an instance takes beside each of its memories.
const OVERHEAD_BYTES: usize = 32 << 10;

slotmap::new_key_type! {
    pub(crate) struct InstanceId;
}

/// What the policies of all workers may take together.
#[derive(Clone, Copy)]
pub struct InstanceLimits {
    pub workers: usize,
    pub memory_bytes: usize,
    pub address_space_bytes: usize,
    pub each: ModuleLimits,
}

impl Default for InstanceLimits {
    fn default() -> Self {
        Self {
            workers: 1,
            memory_bytes: usize::MAX,
            address_space_bytes: usize::MAX,
            each: ModuleLimits::default(),
        }
    }
}

/// Whom an instance serves.
#[derive(Clone, Copy)]
pub(crate) enum Owner {
    /// It is never dropped for room, since every tenant would wait for its restart.
    Platform,
    /// It holds the settings of many tenants.
    Many,
    Tenant(TenantSerial),
}

pub(crate) struct RunningSet<T> {
    limits: InstanceLimits,
    /// Linear memories. An instance has one, unless its language needs more.
    memories: usize,
    max_memories: usize,
    instances: SlotMap<InstanceId, Entry<T>>,
    /// Those that may be dropped for room, in the order in which they are considered. Some have
    /// gone already.
    candidates: VecDeque<InstanceId>,
    bytes: usize,
    /// The part of `bytes` that is never dropped.
    platform_bytes: usize,
    /// The part of `bytes` that is some one tenant's.
    of_tenants: Shares<TenantSerial, InstanceId>,
    claims: SecondaryMap<InstanceId, Claim<TenantSerial>>,
}

struct Entry<T> {
    value: T,
    memories: usize,
    bytes: usize,
    is_platform: bool,
    /// Since it was last considered.
    was_used: bool,
}

impl<T> RunningSet<T> {
    pub fn new(limits: InstanceLimits) -> Self {
        let mut set = Self {
            limits,
            memories: 0,
            max_memories: 0,
            instances: SlotMap::default(),
            candidates: VecDeque::new(),
            bytes: 0,
            platform_bytes: 0,
            of_tenants: Shares::new(usize::MAX),
            claims: SecondaryMap::new(),
        };
        set.leave_room_for_modules(0);
        set
    }

    pub fn len(&self) -> usize {
        self.instances.len()
    }

    pub fn leave_room_for_modules(&mut self, modules: usize) {
        let by_mappings =
            MAPPINGS.saturating_sub(MAPPINGS_PER_MODULE * modules) / MAPPINGS_PER_MEMORY;
        let by_addresses =
            self.limits.address_space_bytes / (self.limits.each.memory_bytes + GUARD_BYTES);
        self.max_memories = (by_mappings.min(by_addresses) / self.limits.workers).max(1);
    }

    #[inline]
    pub fn get(&mut self, id: InstanceId) -> Option<&mut T> {
        let entry = self.instances.get_mut(id)?;
        entry.was_used = true;
        Some(&mut entry.value)
    }

    pub fn insert(&mut self, value: T, memories: usize, owner: Owner) -> InstanceId {
        self.memories += memories;
        let is_platform = matches!(owner, Owner::Platform);
        let id = self.instances.insert(Entry {
            value,
            memories,
            is_platform,
            bytes: 0,
            was_used: true,
        });
        if self.candidates.len() > 2 * self.instances.len() {
            self.candidates
                .retain(|id| self.instances.contains_key(*id));
        }
        if !is_platform {
            self.candidates.push_back(id);
        }
        if let Owner::Tenant(tenant) = owner {
            self.claims.insert(id, self.of_tenants.claim(tenant, 0, id));
        }
        id
    }

    pub fn set_memory(&mut self, id: InstanceId, memory_bytes: usize) {
        let overhead = OVERHEAD_BYTES * self.instances[id].memories;
        let bytes = overhead + memory_bytes.saturating_sub(UNCOUNTED_BYTES);
        let before = std::mem::replace(&mut self.instances[id].bytes, bytes);
        self.bytes = self.bytes - before + bytes;
        if self.instances[id].is_platform {
            self.platform_bytes = self.platform_bytes - before + bytes;
        }
        if let Some(claim) = self.claims.get(id) {
            self.of_tenants.resize(*claim, bytes);
        }
    }

    pub fn remove(&mut self, id: InstanceId) -> Option<T> {
        let entry = self.instances.remove(id)?;
        self.memories -= entry.memories;
        self.bytes -= entry.bytes;
        if entry.is_platform {
            self.platform_bytes -= entry.bytes;
        }
        if let Some(claim) = self.claims.remove(id) {
            self.of_tenants.release(claim);
        }
        Some(entry.value)
    }

    /// An instance that must go, if there is not room for `more` memories beside those in use. One
    /// that is not in use goes first, unless some tenant holds over twice as much as that one's.
    pub fn next_to_go(&mut self, more: usize) -> Option<InstanceId> {
        let limit = self.limits.memory_bytes / self.limits.workers;
        // The others keep half, however large the platform's policies are.
        let counted = self.bytes - self.platform_bytes.saturating_sub(limit / 2);
        let has_room = self.memories + more <= self.max_memories && counted <= limit;
        if has_room {
            return None;
        }
        let unused = self.least_used()?;
        let holdings = self.of_tenants.holdings();
        let held = match self.claims.get(unused) {
            Some(claim) => holdings.of(claim.holder),
            None => self.instances[unused].bytes,
        };
        match self.of_tenants.first_to_give_way() {
            Some((claim, id)) if holdings.of(claim.holder) > 2 * held => Some(*id),
            _ => Some(unused),
        }
    }

    fn least_used(&mut self) -> Option<InstanceId> {
        loop {
            let id = *self.candidates.front()?;
            match self.instances.get_mut(id) {
                Some(entry) if !entry.was_used => return Some(id),
                Some(entry) => {
                    entry.was_used = false;
                    self.candidates.rotate_left(1);
                }
                None => {
                    self.candidates.pop_front();
                }
            }
        }
    }
}
