//! One tenant's cache, shared by all workers. It may grow into all of the memory that is free. When
//! that runs out, the largest cache gives way.

mod memory;
mod stored;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use lru::LruCache;
use parking_lot::{Mutex, MutexGuard};

pub use self::memory::CacheMemory;
use self::memory::Charged;
pub use self::stored::Stored;
use crate::name::{self, Name};
use crate::outcome::Reason;
use crate::time::{Time, back_off};

/// How many entries a flush puts back each time that it takes the lock.
const FLUSH_BATCH: usize = 64;
/// What an entry takes beside its key and message: the map's node and the allocator's headers.
const ENTRY_OVERHEAD: usize = 224;

/// Lower-cased name in wire form, then all else that can shape the answer.
pub type Key = smallvec::SmallVec<[u8; 96]>;

/// It allocates nothing until it is used, since there is one for each of very many tenants.
pub struct Cache {
    memory: Arc<CacheMemory>,
    charged: OnceLock<Charged>,
    /// Held during a flush, so that one never puts back what another is to forget.
    flushing: Mutex<()>,
}

/// What the caller knows that the cache does not.
pub struct Request {
    pub now: Time,
    /// How long past its TTL an answer may serve; zero if not at all.
    pub stale_for: Duration,
    /// How long a fetch can take.
    pub timeout: Duration,
    /// Then an expired answer serves at once, while it is fetched again.
    pub pool_is_down: bool,
}

/// The right to fetch one entry. Its holder owes the cache a [`Cache::complete_fetch`], and loses
/// the right when the fetch's time is up.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct FetchLock {
    /// It also tells this fetch from others.
    expires: Time,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Lookup {
    Hit(Hit),
    /// A failure is remembered, and nothing is to be sent upstream (RFC 9520 §3.2).
    Failed(Reason),
    /// Another query is fetching it, under this lock.
    Wait(FetchLock),
    Fetch(FetchLock),
}

/// An answer that was written to the caller's buffer.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Hit {
    pub is_stale: bool,
    /// Set if the caller is to fetch it again.
    pub refresh: Option<FetchLock>,
    pub subnet_scope: u8,
}

impl Hit {
    pub fn reason(&self) -> Reason {
        if self.is_stale {
            Reason::Stale
        } else {
            Reason::Cache
        }
    }
}

/// What an entry holds, for `explain`.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Held {
    /// It has `left` to live.
    Fresh { rcode: u16, left: Duration },
    /// It serves only if the pool fails, and for no longer than `left`.
    Stale { rcode: u16, left: Duration },
    /// The last fetch failed, and no other starts for `left`.
    Failure { left: Duration },
}

pub enum FetchResult {
    Answer(Stored),
    /// A true answer that may not be kept. It still replaces what was there.
    Uncacheable,
    Failed(Reason),
    /// It ended with no result, as when the rules changed under it.
    Abandoned,
}

impl Cache {
    pub fn new(memory: Arc<CacheMemory>) -> Self {
        Self {
            memory,
            charged: OnceLock::new(),
            flushing: Mutex::new(()),
        }
    }

    /// On a hit, replaces `out` with the message, which has no OPT.
    pub fn lookup(&self, key: &[u8], request: &Request, out: &mut Vec<u8>) -> Lookup {
        let now = request.now;
        let new_lock = FetchLock {
            expires: now + request.timeout,
        };
        let mut entries = self.entries();
        let Some(entry) = entries.map.get_mut(key) else {
            let entry = Entry {
                lock: Some(new_lock),
                ..Entry::default()
            };
            entries.insert(key.into(), entry);
            self.settle(entries);
            return Lookup::Fetch(new_lock);
        };
        let held_lock = entry.lock.filter(|lock| now < lock.expires);
        let recent_failure = entry.failure.filter(|failure| now < failure.until);

        if let Some(answer) = entry.usable(request) {
            let is_fresh = now < answer.expires();
            // Once a refresh has failed, clients no longer wait for the next try.
            if is_fresh || entry.failure.is_some() || request.pool_is_down {
                let mut hit = answer.write(out, now);
                if answer.needs_refresh(now) && held_lock.is_none() && recent_failure.is_none() {
                    hit.refresh = Some(new_lock);
                    entry.lock = Some(new_lock);
                }
                return Lookup::Hit(hit);
            }
        }
        if let Some(failure) = recent_failure {
            return Lookup::Failed(failure.reason);
        }
        if let Some(lock) = held_lock {
            return Lookup::Wait(lock);
        }
        entry.lock = Some(new_lock);
        Lookup::Fetch(new_lock)
    }

    /// Whatever is held for `key`, fresh or stale, for a query whose fetch failed or is slow.
    pub fn lookup_stale(&self, key: &[u8], request: &Request, out: &mut Vec<u8>) -> Option<Hit> {
        let mut entries = self.entries();
        let answer = entries.map.get(key)?.usable(request)?;
        Some(answer.write(out, request.now))
    }

    /// Changes nothing, not even which entry is evicted next.
    pub fn peek(&self, key: &[u8], request: &Request) -> Option<Held> {
        let now = request.now;
        let entries = self.charged.get()?.entries.lock();
        let entry = entries.map.peek(key)?;
        let Some(answer) = entry.usable(request) else {
            let failure = entry.failure.filter(|failure| now < failure.until)?;
            let left = failure.until - now;
            return Some(Held::Failure { left });
        };
        let rcode = answer.rcode();
        Some(if now < answer.expires() {
            let left = answer.expires() - now;
            Held::Fresh { rcode, left }
        } else {
            let left = answer.expires() + request.stale_for - now;
            Held::Stale { rcode, left }
        })
    }

    /// Ends a fetch. If its entry was flushed meanwhile, its result is from before the flush and is
    /// not kept.
    pub fn complete_fetch(
        &self,
        key: &[u8],
        lock: FetchLock,
        result: FetchResult,
        request: &Request,
    ) {
        let mut entries = self.entries();
        if entries.map.peek(key).and_then(|entry| entry.lock) != Some(lock) {
            return;
        }
        let Some((key, mut entry)) = entries.remove(key) else {
            return;
        };
        entry.lock = None;
        match result {
            FetchResult::Answer(stored) => {
                entry.answer = Some(stored);
                entry.failure = None;
            }
            FetchResult::Uncacheable => entry = Entry::default(),
            FetchResult::Abandoned if entry.answer.is_none() => entry.failure = None,
            FetchResult::Abandoned => {}
            FetchResult::Failed(reason) => entry.record_failure(reason, request),
        }
        let is_worth_keeping = entry.answer.is_some() || entry.failure.is_some();
        if is_worth_keeping && entry.size(&key) <= self.memory.capacity() {
            entries.insert(key, entry);
        }
        self.settle(entries);
    }

    /// Forgets what lies under `zone`, or everything. Gives how many answers went.
    ///
    /// All entries are taken out, and those that stay are put back a few at a time. So no worker
    /// waits for the lock, though this tenant may miss the cache meanwhile.
    pub fn flush(&self, zone: Option<&Name>) -> usize {
        if !self.was_ever_used() {
            return 0;
        }
        let _flushing = self.flushing.lock();
        let mut taken = std::mem::take(&mut *self.entries()).map;
        let mut answers = 0;
        loop {
            let mut kept = Vec::with_capacity(FLUSH_BATCH);
            while kept.len() < FLUSH_BATCH
                && let Some((key, entry)) = taken.pop_lru()
            {
                if zone.is_none_or(|zone| zone.covers(name_in(&key))) {
                    answers += usize::from(entry.answer.is_some());
                } else if entry.answer.is_some() {
                    kept.push((key, entry));
                }
            }
            let mut entries = self.entries();
            for (key, entry) in kept {
                entries.put_back(key, entry);
            }
            self.settle(entries);
            if taken.is_empty() {
                return answers;
            }
        }
    }

    /// If not, there is nothing to flush.
    pub fn was_ever_used(&self) -> bool {
        self.charged.get().is_some()
    }

    /// Entries and bytes.
    pub fn size(&self) -> (usize, usize) {
        self.charged.get().map_or((0, 0), |charged| {
            let entries = charged.entries.lock();
            (entries.map.len(), entries.bytes)
        })
    }

    #[inline]
    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.charged().entries.lock()
    }

    #[inline]
    fn charged(&self) -> &Charged {
        self.charged
            .get_or_init(|| Charged::new(self.memory.clone()))
    }

    /// For when its size has changed. It ends the lock, since any cache may have to give way.
    fn settle(&self, entries: MutexGuard<'_, Entries>) {
        drop(entries);
        self.charged().settle();
    }
}

fn name_in(key: &[u8]) -> &[u8] {
    let labels: usize = name::labels(key).map(|label| 1 + label.len()).sum();
    &key[..=labels]
}

struct Entries {
    map: LruCache<Box<[u8]>, Entry>,
    /// The sum of the entries' sizes. So an entry is taken out before its answer is changed.
    bytes: usize,
    /// What the map's table has room for.
    most_entries: usize,
}

impl Default for Entries {
    fn default() -> Self {
        Self {
            map: LruCache::unbounded(),
            bytes: 0,
            most_entries: 0,
        }
    }
}

impl Entries {
    /// `key` must not be there.
    fn insert(&mut self, key: Box<[u8]>, entry: Entry) {
        self.bytes += entry.size(&key);
        self.map.put(key, entry);
        self.most_entries = self.most_entries.max(self.map.len());
    }

    fn remove(&mut self, key: &[u8]) -> Option<(Box<[u8]>, Entry)> {
        let (key, entry) = self.map.pop_entry(key)?;
        self.bytes -= entry.size(&key);
        Some((key, entry))
    }

    /// For an entry that was away. Its fetch may have ended meanwhile, and another may have begun.
    fn put_back(&mut self, key: Box<[u8]>, mut entry: Entry) {
        entry.lock = None;
        match self.remove(&key) {
            Some((_, newer)) if newer.answer.is_some() => entry = newer,
            Some((_, newer)) => {
                entry = Entry {
                    answer: entry.answer,
                    ..newer
                }
            }
            None => {}
        }
        self.insert(key, entry);
    }

    fn evict_one(&mut self) {
        if let Some((key, entry)) = self.map.pop_lru() {
            self.bytes -= entry.size(&key);
        }
        // A map never gives its table back.
        if self.map.len() < self.most_entries / 8 {
            let mut old = std::mem::take(self).map;
            while let Some((key, entry)) = old.pop_lru() {
                self.insert(key, entry);
            }
        }
    }
}

#[derive(Default)]
struct Entry {
    answer: Option<Stored>,
    /// Until it expires, some worker is asking a backend, and others need not.
    lock: Option<FetchLock>,
    /// The last fetch failed.
    failure: Option<Failure>,
}

#[derive(Clone, Copy)]
struct Failure {
    reason: Reason,
    /// Until then, nothing is sent upstream.
    until: Time,
    in_a_row: u32,
}

impl Entry {
    fn size(&self, key: &[u8]) -> usize {
        let answer = self.answer.as_ref().map_or(0, Stored::size);
        ENTRY_OVERHEAD + key.len() + answer
    }

    fn usable(&self, request: &Request) -> Option<&Stored> {
        self.answer
            .as_ref()
            .filter(|answer| request.now < answer.expires() + request.stale_for)
    }

    fn record_failure(&mut self, reason: Reason, request: &Request) {
        // Clients with no stale answer to live on should see the pool's recovery soon.
        let longest = Duration::from_secs(if self.usable(request).is_some() {
            30
        } else {
            4
        });
        let earlier = self.failure.map_or(0, |failure| failure.in_a_row);
        self.failure = Some(Failure {
            reason,
            until: request.now + back_off(Duration::from_secs(1), earlier, longest),
            in_a_row: earlier.saturating_add(1),
        });
    }
}
