//! One tenant's cache, shared by all workers. Its size is its own, so no tenant can push another's entries out.

use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;

use crate::name::{self, Name};
use crate::outcome::Reason;
use crate::time::{Time, back_off};
use crate::wire::{View, flag, get_u32, rcode, rtype};

const MAX_TTL: u32 = 86_400;
const MAX_NEGATIVE_TTL: u32 = 3600;
/// RFC 8767 §4.
const STALE_TTL: u32 = 30;
/// What an entry takes beside its key and message: the map's node and the allocator's headers.
const ENTRY_OVERHEAD: usize = 224;

/// Lower-cased name in wire form, then all else that can shape the answer.
pub type Key = smallvec::SmallVec<[u8; 96]>;

#[derive(Default)]
pub struct Cache(Mutex<Option<Box<Entries>>>);

struct Entries {
    map: LruCache<Box<[u8]>, Entry>,
    bytes: usize,
}

#[derive(Default)]
struct Entry {
    answer: Option<Stored>,
    /// Until then, some worker is asking a backend, and others need not.
    fetching_until: Time,
    /// Until then, the last failure is remembered and nothing is sent upstream (RFC 9520 §3.2).
    failed_until: Time,
    failure: Option<Reason>,
    failures: u32,
}

/// A reply without its OPT.
pub struct Stored {
    message: Box<[u8]>,
    ttl_offsets: Box<[u16]>,
    subnet_scope: u8,
    stored_at: Time,
    ttl: u32,
}

/// What the asker knows that the cache does not.
pub struct Request {
    pub now: Time,
    /// The tenant's share of the cache, in bytes.
    pub quota: usize,
    /// How long past its TTL an answer may serve; zero if not at all.
    pub stale_for: Duration,
    /// How long a fetch can take.
    pub timeout: Duration,
    pub pool_is_down: bool,
}

impl Request {
    /// When a fetch that starts now must have ended. It also tells that fetch from others.
    pub fn lease(&self) -> Time {
        self.now + self.timeout
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Lookup {
    /// The message is in `out`. With `refresh`, the asker now owes the cache a fetch.
    Found {
        stale: bool,
        refresh: bool,
        subnet_scope: u8,
    },
    Failed(Reason),
    /// Another query is fetching it, under this lease.
    Wait(Time),
    /// The asker now holds [`Request::lease`], and owes the cache a [`Cache::settle`].
    Fetch,
}

/// How a fetch ended.
pub enum Fetched {
    Answer(Stored),
    /// A true answer that may not be kept. It still replaces what was there.
    Uncacheable,
    Failed(Reason),
    /// It ended with no news, as when the rules changed under it.
    Abandoned,
}

impl Stored {
    /// `bare` is the reply without its OPT. Gives nothing for what may not be cached.
    pub fn new(bare: &[u8], subnet_scope: u8, now: Time) -> Option<Self> {
        let view = View::parse(bare)
            .ok()
            .filter(|view| view.flags() & flag::TC == 0)?;
        let mut message: Box<[u8]> = bare.into();
        let [answers, authorities, _] = view.counts().map(usize::from);
        let (mut ttl, mut ttl_offsets) = (MAX_TTL, Vec::new());
        let (mut has_soa, mut has_asked_type) = (false, false);
        for (index, record) in view.records().enumerate() {
            let mut own_ttl = get_u32(bare, record.fields + 4).min(MAX_TTL);
            has_asked_type |=
                index < answers && (record.rtype == view.qtype() || view.qtype() == 255);
            if record.rtype == rtype::SOA && (answers..answers + authorities).contains(&index) {
                has_soa = record.end - record.fields >= 32;
                own_ttl = own_ttl
                    .min(get_u32(bare, record.end - 4))
                    .min(MAX_NEGATIVE_TTL);
            }
            message[record.fields + 4..][..4].copy_from_slice(&own_ttl.to_be_bytes());
            ttl_offsets.push(record.fields as u16 + 4);
            ttl = ttl.min(own_ttl);
        }
        let is_negative = view.rcode() == rcode::NXDOMAIN || !has_asked_type;
        let stored = Self {
            message,
            ttl_offsets: ttl_offsets.into(),
            subnet_scope,
            stored_at: now,
            ttl,
        };
        (ttl > 0 && (has_soa || !is_negative)).then_some(stored)
    }

    fn expires(&self) -> Time {
        self.stored_at + Duration::from_secs(self.ttl.into())
    }

    fn write(&self, out: &mut Vec<u8>, now: Time, refresh: bool) -> Lookup {
        let (age, stale) = (
            (now - self.stored_at).as_secs() as u32,
            now >= self.expires(),
        );
        out.clear();
        out.extend_from_slice(&self.message);
        for at in self.ttl_offsets.iter().map(|at| usize::from(*at)) {
            let ttl = if stale {
                STALE_TTL
            } else {
                get_u32(out, at) - age
            };
            out[at..at + 4].copy_from_slice(&ttl.to_be_bytes());
        }
        Lookup::Found {
            stale,
            refresh,
            subnet_scope: self.subnet_scope,
        }
    }
}

impl Entry {
    fn size(&self, key: &[u8]) -> usize {
        ENTRY_OVERHEAD
            + key.len()
            + self
                .answer
                .as_ref()
                .map_or(0, |it| it.message.len() + 2 * it.ttl_offsets.len())
    }

    fn usable(&self, request: &Request) -> Option<&Stored> {
        self.answer
            .as_ref()
            .filter(|answer| request.now < answer.expires() + request.stale_for)
    }
}

impl Entries {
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

impl Cache {
    pub fn lookup(&self, key: &[u8], request: &Request, out: &mut Vec<u8>) -> Lookup {
        let now = request.now;
        let mut entries = self.0.lock();
        let entries = entries.get_or_insert_with(|| {
            Box::new(Entries {
                map: LruCache::unbounded(),
                bytes: 0,
            })
        });
        let Some(entry) = entries.map.get_mut(key) else {
            entries.insert(
                key.into(),
                Entry {
                    fetching_until: request.lease(),
                    ..Entry::default()
                },
                request.quota,
            );
            return Lookup::Fetch;
        };
        let (is_fetching, has_failed) = (now < entry.fetching_until, now < entry.failed_until);
        let may_fetch = !is_fetching && !has_failed;
        let lookup = match (entry.usable(request), entry.failure) {
            (Some(answer), _) if now < answer.expires() => {
                let is_in_last_tenth =
                    (answer.expires() - now) * 10 <= Duration::from_secs(answer.ttl.into());
                answer.write(out, now, may_fetch && is_in_last_tenth)
            }
            // Once a refresh has failed, clients no longer wait for the next try.
            (Some(answer), failure) if failure.is_some() || request.pool_is_down => {
                answer.write(out, now, may_fetch)
            }
            (_, Some(reason)) if has_failed => Lookup::Failed(reason),
            _ if is_fetching => Lookup::Wait(entry.fetching_until),
            _ => Lookup::Fetch,
        };
        if matches!(lookup, Lookup::Fetch | Lookup::Found { refresh: true, .. }) {
            entry.fetching_until = request.lease();
        }
        lookup
    }

    /// Whatever is held for `key`, fresh or stale, for a query whose fetch failed or is slow.
    pub fn last_resort(&self, key: &[u8], request: &Request, out: &mut Vec<u8>) -> Option<Lookup> {
        Some(
            self.0
                .lock()
                .as_mut()?
                .map
                .get(key)?
                .usable(request)?
                .write(out, request.now, false),
        )
    }

    /// Ends a fetch. If its entry was flushed meanwhile, its result is from before the flush and is not kept.
    pub fn settle(&self, key: &[u8], lease: Time, fetched: Fetched, request: &Request) {
        let mut entries = self.0.lock();
        let holds_lease = |entries: &&mut Box<Entries>| {
            entries
                .map
                .peek(key)
                .is_some_and(|it| it.fetching_until == lease)
        };
        let Some(entries) = entries.as_mut().filter(holds_lease) else {
            return;
        };
        let Some((key, mut entry)) = entries.remove(key) else {
            return;
        };
        entry.fetching_until = Time::default();
        match fetched {
            Fetched::Answer(stored) => {
                entry = Entry {
                    answer: Some(stored),
                    ..Entry::default()
                }
            }
            Fetched::Uncacheable => return,
            Fetched::Abandoned if entry.answer.is_none() => return,
            Fetched::Abandoned => {}
            Fetched::Failed(reason) => {
                // Clients with no stale answer to live on should see the pool's recovery soon.
                let cap = Duration::from_secs(if entry.usable(request).is_some() {
                    30
                } else {
                    4
                });
                entry.failed_until =
                    request.now + back_off(Duration::from_secs(1), entry.failures, cap);
                (entry.failure, entry.failures) = (Some(reason), entry.failures.saturating_add(1));
            }
        }
        entries.insert(key, entry, request.quota);
    }

    /// Forgets what lies under `zone`, or everything. Gives how many answers went.
    pub fn flush(&self, zone: Option<&Name>) -> usize {
        let mut guard = self.0.lock();
        let Some(zone) = zone else {
            let entries = guard.take();
            drop(guard);
            return entries.map_or(0, |entries| {
                entries
                    .map
                    .iter()
                    .filter(|(_, entry)| entry.answer.is_some())
                    .count()
            });
        };
        let Some(entries) = guard.as_mut() else {
            return 0;
        };
        let is_under = |key: &[u8]| {
            zone.covers(
                &key[..name::labels(key)
                    .map(|label| 1 + label.len())
                    .sum::<usize>()
                    + 1],
            )
        };
        let keys: Vec<Box<[u8]>> = entries
            .map
            .iter()
            .map(|(key, _)| key)
            .filter(|key| is_under(key))
            .cloned()
            .collect();
        keys.iter()
            .filter_map(|key| entries.remove(key)?.1.answer)
            .count()
    }

    pub fn shrink_to(&self, quota: usize) {
        if let Some(entries) = self.0.lock().as_mut() {
            entries.shrink_to(quota);
        }
    }

    /// Entries and bytes.
    pub fn size(&self) -> (usize, usize) {
        self.0
            .lock()
            .as_ref()
            .map_or((0, 0), |entries| (entries.map.len(), entries.bytes))
    }
}
