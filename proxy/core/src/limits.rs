//! Rate limits and expiring counters. One tenant's are shared by all workers, and by no other
//! tenant.

use std::hash::{BuildHasher, Hash};
use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;

use crate::rules::Limits;
use crate::time::Time;

const SECOND: u64 = 1_000_000_000;
/// How many clients, and how many policy counters, one tenant keeps. The least recently used is
/// forgotten.
const MAX_ENTRIES: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();

/// A token bucket as one number: the time at which it is full again.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bucket(u64);

impl Bucket {
    /// Takes a token, if one is left of `burst` that refill at `per_second`.
    pub fn take(&mut self, now: Time, per_second: u64, burst: u64) -> bool {
        let interval = SECOND / per_second;
        let full_at = self.0.max(now.0) + interval;
        let is_allowed = full_at - now.0 <= burst * interval;
        if is_allowed {
            self.0 = full_at;
        }
        is_allowed
    }

    /// Spends `tokens` whether or not they are there.
    pub fn spend(&mut self, now: Time, tokens: u64, per_second: u64) {
        self.0 = self.0.max(now.0) + tokens * SECOND / per_second;
    }

    /// Gives part of a token back.
    pub fn earn(&mut self, nanos: u64) {
        self.0 = self.0.saturating_sub(nanos);
    }

    /// How long it needs to be full again.
    pub fn debt(&self, now: Time) -> Duration {
        Time(self.0) - now
    }
}

/// A map that costs nothing until it is used, since most tenants never use theirs.
struct Recent<K, V>(Mutex<Option<Box<LruCache<K, V>>>>);

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<K: Hash + Eq, V: Default> Recent<K, V> {
    fn update<T>(&self, key: K, change: impl FnOnce(&mut V) -> T) -> T {
        let mut map = self.0.lock();
        let map = map.get_or_insert_with(|| Box::new(LruCache::unbounded()));
        let result = change(map.get_or_insert_mut(key, V::default));
        if map.len() > MAX_ENTRIES.get() {
            map.pop_lru();
        }
        result
    }
}

#[derive(Default)]
pub struct RateLimiter {
    tenant: AtomicU64,
    clients: Recent<IpAddr, Bucket>,
}

impl RateLimiter {
    /// Each limit allows a burst of one second's worth. A client over its own limit costs its
    /// tenant nothing.
    pub fn admits(&self, limits: &Limits, client: IpAddr, now: Time) -> bool {
        if let Some(rate) = limits.client_qps {
            let rate = rate.0.into();
            if !self
                .clients
                .update(client, |bucket| bucket.take(now, rate, rate))
            {
                return false;
            }
        }
        let Some(rate) = limits.qps else {
            return true;
        };
        let rate = rate.0.into();
        let take = |state| {
            let mut bucket = Bucket(state);
            bucket.take(now, rate, rate).then_some(bucket.0)
        };
        self.tenant.fetch_update(Relaxed, Relaxed, take).is_ok()
    }
}

/// The counters that policies keep. Keys are held as hashes, so a long one costs no memory.
#[derive(Default)]
pub struct Counters(Recent<u64, (u64, Time)>);

impl Counters {
    /// Adds to a counter and gives its value. A new one, or one whose time is up, starts at 0 and
    /// lives for `window`.
    pub fn add(&self, key: impl Hash, amount: u64, window: Duration, now: Time) -> u64 {
        self.update(key, |(value, expires)| {
            if now >= *expires || *value == 0 {
                *value = 0;
                *expires = now + window;
            }
            *value = value.saturating_add(amount);
            *value
        })
    }

    /// Uses the key for a bucket that holds `burst` tokens and gains one each `interval`. Gives
    /// whether it has one, and if so takes `tokens`: 1, or 0 just to look.
    pub fn take(
        &self,
        key: impl Hash,
        tokens: u64,
        interval: Duration,
        burst: u64,
        now: Time,
    ) -> bool {
        let interval = interval.as_nanos() as u64;
        self.update(key, |(_, full_at)| {
            let debt = full_at.0.saturating_sub(now.0);
            let has_one = burst > 0 && debt <= (burst - 1).saturating_mul(interval);
            if has_one {
                *full_at = now + Duration::from_nanos(debt.saturating_add(tokens * interval));
            }
            has_one
        })
    }

    /// Makes a counter 0, or a bucket full.
    pub fn clear(&self, key: impl Hash) {
        self.update(key, |entry| *entry = Default::default());
    }

    fn update<T>(&self, key: impl Hash, change: impl FnOnce(&mut (u64, Time)) -> T) -> T {
        static HASHER: LazyLock<std::hash::RandomState> = LazyLock::new(Default::default);
        self.0.update(HASHER.hash_one(key), change)
    }
}
