//! The cache through its own interface, and its shares among many tenants.

use std::sync::Arc;
use std::time::Duration;

use namegate_core::cache::{Cache, CacheMemory, FetchLock, FetchResult, Lookup, Request, Stored};
use namegate_core::digest::Digest;
use namegate_core::outcome::Reason;
use namegate_core::snapshot::{Resources, Snapshot};
use namegate_core::time::Time;
use namegate_core::wire::{flag, rtype, set_u16};
use namegate_model::{Query, Seen, for_seeds, json, valid_rules};

const TTL: u32 = 100;

fn at(millis: u64) -> Request {
    Request {
        now: Time(0) + Duration::from_millis(millis),

        stale_for: Duration::from_secs(3600),
        timeout: Duration::from_secs(2),
        pool_is_down: false,
    }
}

fn cache_of(bytes: usize) -> Cache {
    Cache::new(Arc::new(CacheMemory::new(bytes)))
}

fn key(number: u8) -> [u8; 3] {
    [1, number, 0]
}

/// An answer of a little over `size` bytes.
fn answer(size: usize, request: &Request) -> FetchResult {
    let mut reply = Query::from("a.test").flags(flag::QR).opt(None).bytes();
    reply.extend(Seen::record(rtype::TXT, TTL, &vec![0; size]));
    set_u16(&mut reply, 6, 1);
    FetchResult::Answer(Stored::new(&reply, 0, request.now).unwrap())
}

fn look_up(cache: &Cache, number: u8, request: &Request) -> Lookup {
    cache.lookup(&key(number), request, &mut Vec::new())
}

#[track_caller]
fn lock(cache: &Cache, number: u8, request: &Request) -> FetchLock {
    match look_up(cache, number, request) {
        Lookup::Fetch(lock) => lock,
        other => panic!("{other:?}"),
    }
}

fn fill(cache: &Cache, number: u8, size: usize, request: &Request) {
    if let Lookup::Fetch(lock) = look_up(cache, number, request) {
        cache.complete_fetch(&key(number), lock, answer(size, request), request);
    }
}

fn holds(cache: &Cache, number: u8) -> bool {
    cache
        .lookup_stale(&key(number), &at(0), &mut Vec::new())
        .is_some()
}

#[test]
fn a_lock_passes_on_when_its_time_is_up_and_the_old_holder_stores_nothing() {
    let cache = cache_of(1 << 20);
    let first = lock(&cache, 1, &at(0));
    assert_eq!(look_up(&cache, 1, &at(1999)), Lookup::Wait(first));
    let second = lock(&cache, 1, &at(2000));
    cache.complete_fetch(&key(1), first, answer(1, &at(2001)), &at(2001));
    assert_eq!(look_up(&cache, 1, &at(2002)), Lookup::Wait(second));
    cache.complete_fetch(&key(1), second, FetchResult::Abandoned, &at(2003));
    assert_eq!(cache.size(), (0, 0));
}

#[test]
fn a_failure_is_remembered_for_longer_each_time_and_longest_beside_a_stale_answer() {
    for (has_stale, seconds) in [(false, [1, 2, 4, 4, 4, 4]), (true, [1, 2, 4, 8, 16, 30])] {
        let cache = cache_of(1 << 20);
        if has_stale {
            fill(&cache, 1, 1, &at(0));
        }
        let try_to_fetch = |now| match look_up(&cache, 1, &at(now)) {
            Lookup::Fetch(lock) => Some(lock),
            Lookup::Hit(hit) if has_stale && hit.is_stale => hit.refresh,
            Lookup::Failed(Reason::Timeout) if !has_stale => None,
            other => panic!("{other:?}"),
        };
        let mut now = u64::from(TTL) * 1000;
        for remembered in seconds {
            let lock = try_to_fetch(now).expect("it may be fetched again");
            cache.complete_fetch(
                &key(1),
                lock,
                FetchResult::Failed(Reason::Timeout),
                &at(now),
            );
            now += remembered * 1000;
            assert_eq!(try_to_fetch(now - 1), None);
        }
    }
}

#[test]
fn an_answer_that_may_not_be_kept_ends_the_stale_one() {
    let cache = cache_of(1 << 20);
    fill(&cache, 1, 1, &at(0));
    let later = at(200_000);
    let lock = lock(&cache, 1, &later);
    assert!(holds(&cache, 1));
    cache.complete_fetch(&key(1), lock, FetchResult::Uncacheable, &later);
    assert!(!holds(&cache, 1));
}

#[test]
fn the_least_recently_used_goes_first_and_one_too_large_displaces_nothing() {
    let cache = cache_of(35_000);
    let request = at(0);
    for number in [1, 2, 3, 1, 4] {
        fill(&cache, number, 10_000, &request);
    }
    fill(&cache, 5, 40_000, &request);
    let held = [1, 2, 3, 4, 5].map(|number| holds(&cache, number));
    assert_eq!(held, [true, false, true, true, false]);
}

#[test]
fn its_size_stays_within_the_quota_and_returns_to_zero() {
    for_seeds(200, |random| {
        let quota = random.usize(..20_000);
        let cache = cache_of(quota);
        for step in 0..100 {
            let request = at(step * 7000);
            let number = random.u8(b'a'..b'q');
            if let Lookup::Fetch(lock) = look_up(&cache, number, &request) {
                let result = match random.u8(..6) {
                    0 => FetchResult::Abandoned,
                    1 => FetchResult::Uncacheable,
                    2 => FetchResult::Failed(Reason::Timeout),
                    _ => answer(random.usize(1..3000), &request),
                };
                cache.complete_fetch(&key(number), lock, result, &request);
            }
            assert!(cache.size().1 <= quota);
        }
        cache.flush(Some(&".".parse().unwrap()));
        assert_eq!(cache.size(), (0, 0));
    });
}

#[test]
fn a_tenant_that_is_gone_leaves_its_memory_to_the_others() {
    let memory = Arc::new(CacheMemory::new(35_000));
    let [gone, staying] = [(); 2].map(|()| Cache::new(memory.clone()));
    fill(&gone, 1, 10_000, &at(0));
    drop(gone);
    for number in 1..=3 {
        fill(&staying, number, 10_000, &at(0));
    }
    assert_eq!(staying.size().0, 3);
}

#[test]
fn a_flush_keeps_other_zones_in_their_order_of_use() {
    let cache = cache_of(200 * 400);
    for number in 0..=200 {
        fill(&cache, number, 1, &at(0));
    }
    let (entries, bytes) = cache.size();
    assert_eq!(cache.flush(Some(&"a".parse().unwrap())), 1);
    assert_eq!(cache.size(), (entries - 1, bytes / entries * (entries - 1)));
    fill(&cache, 201, 40_000, &at(0));
    assert_eq!(
        [0, b'a', 200].map(|number| holds(&cache, number)),
        [false, false, true]
    );
}

#[test]
fn a_thousand_busy_tenants_each_keep_a_share_and_together_stay_within_the_cache() {
    const CACHE_BYTES: usize = 4 << 20;
    let mut rules = json!({
        "pools": {
            "cached": { "backends": ["192.0.2.1"], "cache": true },
            "plain": { "backends": ["192.0.2.1"] },
        },
    });
    for number in 0..2000 {
        let pool = if number % 2 == 0 { "cached" } else { "plain" };
        let address = format!("10.0.{}.{}", number / 256, number % 256);
        rules["tenants"][format!("{pool}{number}")] =
            json!({ "addresses": [address], "routes": { ".": pool } });
    }
    let rules = valid_rules(&rules.to_string()).rules.into();
    let resources = Resources::default();
    let snapshot = Snapshot::default().next(1, Digest::default(), rules, &resources, CACHE_BYTES);
    let request = at(0);
    let caching = snapshot
        .tenants
        .iter()
        .filter(|it| it.name.starts_with("cached"));
    let caches: Vec<&Cache> = caching.map(|tenant| &tenant.state.cache).collect();
    for cache in &caches {
        for number in 0..20 {
            fill(cache, number, 200, &request);
        }
    }
    assert!(
        caches
            .iter()
            .all(|cache| holds(cache, 19) && !holds(cache, 0))
    );
    let total: usize = caches.iter().map(|cache| cache.size().1).sum();
    assert!(
        (CACHE_BYTES * 8 / 10..=CACHE_BYTES).contains(&total),
        "{total}"
    );
}
