//! The clients, or other keys, that a tenant's policies have blocked for a while.
//!
//! Unlike a counter, a block is never forgotten to make room. A full table refuses new ones, so a
//! flood of other keys cannot free a client that is blocked.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::RwLock;

use crate::rules::{ConfigName, Mode};
use crate::time::Time;

const MAX_BLOCKS: usize = 16_384;
/// A table can always hold this many. It borrows the room for more from [`MAX_LENT`].
const OWN_BLOCKS: usize = 64;
const MAX_LENT: usize = 1 << 18;
const MAX_KEY_BYTES: usize = 128;
const MAX_REASON_BYTES: usize = 64;
/// The table is searched for blocks that have ended at most this often.
const SWEEP_EVERY: Duration = Duration::from_secs(1);

/// To all tables of the process.
static LENT: AtomicUsize = AtomicUsize::new(0);

/// The platform's and the tenant's own policies, enforced and shadow, each have a table. So none of
/// them can fill another's.
#[derive(Default)]
pub struct TenantBlocks([[Blocks; 2]; 2]);

impl TenantBlocks {
    pub fn of(&self, is_own: bool, mode: Mode) -> &Blocks {
        &self.0[usize::from(is_own)][mode as usize]
    }

    pub fn tables(&self) -> impl Iterator<Item = &Blocks> {
        self.0.iter().flatten()
    }
}

#[derive(Default)]
pub struct Blocks {
    /// When the last one ends. From then on a look-up takes no lock.
    last_end: AtomicU64,
    /// Most tenants never have one.
    table: RwLock<Option<Box<Table>>>,
}

#[derive(Default)]
struct Table {
    /// By policy, and then by key.
    blocks: HashMap<ConfigName, HashMap<Box<str>, Block>>,
    next_sweep: Time,
    /// Its part of [`LENT`].
    borrowed: usize,
}

#[derive(Clone)]
pub struct Block {
    pub ends: Time,
    pub reason: Box<str>,
}

impl Blocks {
    /// A key that is blocked already keeps the block that ends later. Gives false if the key is too
    /// long, or the table is full.
    pub fn add(&self, policy: &ConfigName, key: &str, reason: &str, ends: Time, now: Time) -> bool {
        if key.len() > MAX_KEY_BYTES {
            return false;
        }
        let mut table = self.table.write();
        let table = table.get_or_insert_default();
        table.sweep(now);
        let is_full = table.is_full();
        let blocks = table.blocks.entry(policy.clone()).or_default();
        match blocks.get(key) {
            Some(known) if known.ends >= ends => return true,
            None if is_full => return false,
            _ => {}
        }
        let reason = reason[..reason.floor_char_boundary(MAX_REASON_BYTES)].into();
        blocks.insert(key.into(), Block { ends, reason });
        table.update_borrowed();
        self.last_end.fetch_max(ends.0, Relaxed);
        true
    }

    /// Why the key is blocked, if it is.
    pub fn reason(&self, policy: &str, key: &str, now: Time) -> Option<String> {
        let last_end = self.last_end.load(Relaxed);
        if now.0 >= last_end {
            if last_end != 0 {
                self.free_if_all_ended(now);
            }
            return None;
        }
        let table = self.table.read();
        let block = table.as_ref()?.blocks.get(policy)?.get(key)?;
        (block.ends > now).then(|| block.reason.to_string())
    }

    /// Otherwise a flood's megabytes would stay until the next block.
    #[cold]
    fn free_if_all_ended(&self, now: Time) {
        let mut table = self.table.write();
        if now.0 >= self.last_end.load(Relaxed) {
            self.last_end.store(0, Relaxed);
            *table = None;
        }
    }

    /// A policy's blocks that have not ended, with their keys.
    pub fn list(&self, policy: &str, now: Time) -> Vec<(Box<str>, Block)> {
        let table = self.table.read();
        let blocks = table.as_ref().and_then(|table| table.blocks.get(policy));
        let current = blocks.into_iter().flatten().filter(|(_, it)| it.ends > now);
        current
            .map(|(key, block)| (key.clone(), block.clone()))
            .collect()
    }

    /// Gives whether there was such a block.
    pub fn lift(&self, policy: &str, key: &str) -> bool {
        let mut table = self.table.write();
        let blocks = table.as_mut().and_then(|it| it.blocks.get_mut(policy));
        blocks.is_some_and(|blocks| blocks.remove(key).is_some())
    }

    /// Lifts the blocks of all other policies.
    pub fn retain_policies(&self, is_kept: impl Fn(&ConfigName) -> bool) {
        if self.last_end.load(Relaxed) == 0 {
            return;
        }
        if let Some(table) = self.table.write().as_mut() {
            table.blocks.retain(|policy, _| is_kept(policy));
            table.update_borrowed();
        }
    }
}

impl Table {
    fn len(&self) -> usize {
        self.blocks.values().map(HashMap::len).sum()
    }

    fn is_full(&self) -> bool {
        let len = self.len();
        len >= MAX_BLOCKS || (len >= OWN_BLOCKS + self.borrowed && LENT.load(Relaxed) >= MAX_LENT)
    }

    fn update_borrowed(&mut self) {
        let borrowed = self.len().saturating_sub(OWN_BLOCKS);
        // Adding a difference that has wrapped subtracts.
        LENT.fetch_add(borrowed.wrapping_sub(self.borrowed), Relaxed);
        self.borrowed = borrowed;
    }

    fn sweep(&mut self, now: Time) {
        if now < self.next_sweep {
            return;
        }
        self.next_sweep = now + SWEEP_EVERY;
        self.blocks.retain(|_, blocks| {
            blocks.retain(|_, block| block.ends > now);
            blocks.shrink_to(2 * blocks.len());
            !blocks.is_empty()
        });
        self.update_borrowed();
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        LENT.fetch_sub(self.borrowed, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_outlast_a_flood_of_other_keys_and_make_room_when_they_end() {
        let at = |seconds| Time::default() + Duration::from_secs(seconds);
        let policy = ConfigName::from("limit");
        let blocks = Blocks::default();
        assert!(blocks.add(&policy, "first", "why", at(100), at(0)));
        let added = (0..3 * MAX_BLOCKS)
            .filter(|key| blocks.add(&policy, &key.to_string(), "", at(10), at(1)))
            .count();
        assert_eq!(added, MAX_BLOCKS - 1);
        assert_eq!(blocks.reason("limit", "first", at(2)).unwrap(), "why");
        assert_eq!(blocks.reason("other", "first", at(2)), None);
        assert!(blocks.add(&policy, "first", "shorter", at(5), at(2)));

        assert!(blocks.add(&policy, "late", "", at(20), at(10)));
        assert_eq!(blocks.list("limit", at(10)).len(), 2);
        assert_eq!(blocks.reason("limit", "first", at(99)).unwrap(), "why");
        assert_eq!(blocks.reason("limit", "first", at(100)), None);
        assert!(blocks.table.read().is_none(), "its memory is given back");
        assert!(blocks.add(&policy, "first", "again", at(200), at(101)));
        assert_eq!(blocks.reason("limit", "first", at(102)).unwrap(), "again");

        // In this test, since two that ran at once would share what is lent.
        let fill = |blocks: &Blocks| {
            (0..MAX_BLOCKS)
                .take_while(|key| blocks.add(&policy, &key.to_string(), "", at(10), at(1)))
                .count()
        };
        let tenants = [(); 20].map(|()| Blocks::default());
        let held = tenants.each_ref().map(fill);
        assert_eq!(held[19], OWN_BLOCKS, "the last still has its own room");
        assert_eq!(held.iter().sum::<usize>(), MAX_LENT + 20 * OWN_BLOCKS);
        assert_eq!(tenants[0].reason("limit", "0", at(10)), None);
        assert_eq!(
            fill(&tenants[19]),
            MAX_BLOCKS,
            "what has ended is lent again"
        );
    }
}
