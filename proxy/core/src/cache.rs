//! One tenant's cache, shared by all workers. Its size is its own, so no tenant can push another's
//! entries out.

use std::cell::Cell;
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;

use crate::name::{self, Name};
use crate::outcome::Reason;
use crate::time::{Time, back_off};
use crate::wire::{MessageRef, RawRecord, Section, class, flag, get_u16, get_u32, rcode, rtype};

const MAX_TTL: u32 = 86_400;
const MAX_NEGATIVE_TTL: u32 = 3600;
/// RFC 8767 §4.
const STALE_TTL: u32 = 30;
/// What an entry takes beside its key and message: the map's node and the allocator's headers.
const ENTRY_OVERHEAD: usize = 224;

/// Lower-cased name in wire form, then all else that can shape the answer.
pub type Key = smallvec::SmallVec<[u8; 96]>;

/// It allocates nothing until it is used, since there is one for each of very many tenants.
#[derive(Default)]
pub struct Cache(Mutex<Option<Box<Entries>>>);

/// What the caller knows that the cache does not.
pub struct Request {
    pub now: Time,
    /// The tenant's share of the cache, in bytes.
    pub quota: usize,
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

pub enum FetchResult {
    Answer(Stored),
    /// A true answer that may not be kept. It still replaces what was there.
    Uncacheable,
    Failed(Reason),
    /// It ended with no result, as when the rules changed under it.
    Abandoned,
}

impl Cache {
    /// On a hit, replaces `out` with the message, which has no OPT.
    pub fn lookup(&self, key: &[u8], request: &Request, out: &mut Vec<u8>) -> Lookup {
        let now = request.now;
        let new_lock = FetchLock {
            expires: now + request.timeout,
        };
        let mut entries = self.0.lock();
        let entries = entries.get_or_insert_with(|| Box::new(Entries::new()));
        let Some(entry) = entries.map.get_mut(key) else {
            let entry = Entry {
                lock: Some(new_lock),
                ..Entry::default()
            };
            entries.insert(key.into(), entry, request.quota);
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
        let mut entries = self.0.lock();
        let answer = entries.as_mut()?.map.get(key)?.usable(request)?;
        Some(answer.write(out, request.now))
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
        let mut entries = self.0.lock();
        let Some(entries) = entries.as_mut() else {
            return;
        };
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
            FetchResult::Uncacheable => return,
            FetchResult::Abandoned if entry.answer.is_none() => return,
            FetchResult::Abandoned => {}
            FetchResult::Failed(reason) => entry.record_failure(reason, request),
        }
        entries.insert(key, entry, request.quota);
    }

    /// Forgets what lies under `zone`, or everything. Gives how many answers went.
    pub fn flush(&self, zone: Option<&Name>) -> usize {
        let Some(zone) = zone else {
            // Counted and freed outside the lock.
            let entries = self.0.lock().take();
            let all = entries.iter().flat_map(|entries| entries.map.iter());
            return all.filter(|(_, entry)| entry.answer.is_some()).count();
        };
        let mut entries = self.0.lock();
        let Some(entries) = entries.as_mut() else {
            return 0;
        };
        let keys = entries.map.iter().map(|(key, _)| key);
        let keys: Vec<Box<[u8]>> = keys
            .filter(|key| zone.covers(name_in(key)))
            .cloned()
            .collect();
        let mut answers = 0;
        for key in keys {
            if let Some((
                _,
                Entry {
                    answer: Some(_), ..
                },
            )) = entries.remove(&key)
            {
                answers += 1;
            }
        }
        answers
    }

    pub fn shrink_to(&self, quota: usize) {
        if let Some(entries) = self.0.lock().as_mut() {
            entries.shrink_to(quota);
        }
    }

    /// Entries and bytes.
    pub fn size(&self) -> (usize, usize) {
        let entries = self.0.lock();
        entries
            .as_ref()
            .map_or((0, 0), |entries| (entries.map.len(), entries.bytes))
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
}

impl Entries {
    fn new() -> Self {
        Self {
            map: LruCache::unbounded(),
            bytes: 0,
        }
    }

    /// `key` must not be there.
    fn insert(&mut self, key: Box<[u8]>, entry: Entry, quota: usize) {
        let size = entry.size(&key);
        if size <= quota {
            self.bytes += size;
            self.map.put(key, entry);
            self.shrink_to(quota);
        }
    }

    fn remove(&mut self, key: &[u8]) -> Option<(Box<[u8]>, Entry)> {
        let (key, entry) = self.map.pop_entry(key)?;
        self.bytes -= entry.size(&key);
        Some((key, entry))
    }

    fn shrink_to(&mut self, quota: usize) {
        while self.bytes > quota
            && let Some((key, entry)) = self.map.pop_lru()
        {
            self.bytes -= entry.size(&key);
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
        let answer = self.answer.as_ref().map_or(0, |it| {
            it.message.len() + 2 * (it.ttl_offsets.len() + it.addresses.len())
        });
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

/// A reply without its OPT.
pub struct Stored {
    message: Box<[u8]>,
    ttl_offsets: Box<[u16]>,
    /// Where each address of the answer starts, if it has several.
    addresses: Box<[u16]>,
    /// How often it has been written. The addresses are rotated by that, since many clients use
    /// only the first.
    hits: Cell<u16>,
    subnet_scope: u8,
    stored_at: Time,
    /// The lowest of its records', so ageing takes none of them below 0.
    ttl: u32,
}

impl Stored {
    /// `bytes` is the reply without its OPT. Gives nothing for what may not be cached.
    pub fn new(bytes: &[u8], subnet_scope: u8, now: Time) -> Option<Self> {
        let reply = MessageRef::parse(bytes).ok()?;
        if reply.flags() & flag::TC != 0 {
            return None;
        }
        let mut stored = Self {
            message: bytes.into(),
            ttl_offsets: Box::default(),
            addresses: address_offsets(&reply),
            hits: Cell::new(0),
            subnet_scope,
            stored_at: now,
            ttl: MAX_TTL,
        };
        let mut ttl_offsets = Vec::new();
        let mut has_soa = false;
        let mut has_data = false;
        let mut has_alias = false;
        for (section, record) in reply.records_by_section() {
            let mut ttl = reply.ttl(&record).min(MAX_TTL);
            if section == Section::Answer
                && (record.rtype == reply.qtype() || reply.qtype() == rtype::ANY)
            {
                has_data = true;
            }
            has_alias |= section == Section::Answer && record.rtype == rtype::CNAME;
            if section == Section::Authority
                && let Some(negative_ttl) = reply.negative_ttl(&record)
            {
                has_soa = true;
                ttl = negative_ttl.min(MAX_NEGATIVE_TTL);
            }
            stored.message[record.ttl_at()..][..4].copy_from_slice(&ttl.to_be_bytes());
            stored.ttl = stored.ttl.min(ttl);
            ttl_offsets.push(record.ttl_at() as u16);
        }
        stored.ttl_offsets = ttl_offsets.into();
        // An alias with no SOA after it denies nothing: its target is for another server to answer.
        let is_negative = reply.rcode() == rcode::NXDOMAIN || !(has_data || has_alias);
        (stored.ttl > 0 && (has_soa || !is_negative)).then_some(stored)
    }

    fn expires(&self) -> Time {
        self.stored_at + Duration::from_secs(self.ttl.into())
    }

    /// Whether it is in the last tenth of its life, or past it.
    fn needs_refresh(&self, now: Time) -> bool {
        (self.expires() - now) * 10 <= Duration::from_secs(self.ttl.into())
    }

    fn write(&self, out: &mut Vec<u8>, now: Time) -> Hit {
        let age = (now - self.stored_at).as_secs() as u32;
        let is_stale = now >= self.expires();
        out.clear();
        out.extend_from_slice(&self.message);
        for at in self.ttl_offsets.iter().map(|at| usize::from(*at)) {
            let ttl = if is_stale {
                STALE_TTL
            } else {
                get_u32(out, at) - age
            };
            out[at..at + 4].copy_from_slice(&ttl.to_be_bytes());
        }
        if !self.addresses.is_empty() {
            self.rotate_addresses(out);
        }
        Hit {
            is_stale,
            refresh: None,
            subnet_scope: self.subnet_scope,
        }
    }

    fn rotate_addresses(&self, out: &mut [u8]) {
        self.hits.set(self.hits.get().wrapping_add(1));
        let (earlier, later) = self
            .addresses
            .split_at(usize::from(self.hits.get()) % self.addresses.len());
        let length = usize::from(get_u16(out, usize::from(self.addresses[0]) - 2));
        for (to, from) in self.addresses.iter().zip(later.iter().chain(earlier)) {
            out[usize::from(*to)..][..length]
                .copy_from_slice(&self.message[usize::from(*from)..][..length]);
        }
    }
}

/// Empty unless the answer has several addresses, all of one name. No name can point into an
/// address, so they can change places.
fn address_offsets(reply: &MessageRef<'_>) -> Box<[u16]> {
    let length = match (reply.qtype(), reply.qclass()) {
        (rtype::A, class::IN) => 4,
        (rtype::AAAA, class::IN) => 16,
        _ => return Box::default(),
    };
    let answers = reply.records().take(reply.counts()[0].into());
    let addresses: Vec<RawRecord> = answers
        .filter(|record| record.rtype == reply.qtype())
        .collect();
    let owner = |record: &RawRecord| {
        let mut name = Vec::new();
        reply.write_name(record.start, &mut name);
        name.to_ascii_lowercase()
    };
    let is_alike = |record: &RawRecord| {
        record.end - record.data_at() == length && owner(record) == owner(&addresses[0])
    };
    if addresses.len() < 2 || !addresses.iter().all(is_alike) {
        return Box::default();
    }
    addresses
        .iter()
        .map(|record| record.data_at() as u16)
        .collect()
}
