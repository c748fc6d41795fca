//! The memory that all tenants' caches share. Only a miss comes here.
//!
//! A cache's lock may be taken while this one is held, and never the other way round.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Entries;
use crate::shares::{Claim, Shares};

/// Each cache is a holder with one claim, and is known by its address.
type CacheId = usize;

pub struct CacheMemory {
    capacity: usize,
    shares: Mutex<Shares<CacheId, Arc<Mutex<Entries>>>>,
}

impl CacheMemory {
    pub fn new(bytes: usize) -> Self {
        Self {
            capacity: bytes,
            shares: Mutex::new(Shares::new(bytes)),
        }
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }
}

/// One cache's entries, and its claim on the memory.
pub(super) struct Charged {
    pub entries: Arc<Mutex<Entries>>,
    memory: Arc<CacheMemory>,
    claim: Claim<CacheId>,
}

impl Charged {
    pub fn new(memory: Arc<CacheMemory>) -> Self {
        let entries = Arc::<Mutex<Entries>>::default();
        let id = Arc::as_ptr(&entries).addr();
        let claim = memory.shares.lock().claim(id, 0, entries.clone());
        Self {
            entries,
            memory,
            claim,
        }
    }

    /// Charges the cache for what it holds now. While all hold too much, the largest loses its
    /// least recently used entry.
    pub fn settle(&self) {
        let mut shares = self.memory.shares.lock();
        shares.resize(self.claim, self.entries.lock().bytes);
        while shares.is_over()
            && let Some((claim, largest)) = shares.first_to_give_way()
        {
            let mut entries = largest.lock();
            entries.evict_one();
            let bytes = entries.bytes;
            drop(entries);
            shares.resize(claim, bytes);
        }
    }
}

impl Drop for Charged {
    fn drop(&mut self) {
        self.memory.shares.lock().release(self.claim);
    }
}
