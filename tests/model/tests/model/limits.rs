//! Token buckets, rate limits and expiring counters.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use namegate_core::limits::{Bucket, Counters, RateLimiter};
use namegate_core::time::Time;
use namegate_model::{START, for_seeds, json, pick, valid_rules};

fn at(millis: u64) -> Time {
    START + Duration::from_millis(millis)
}

#[test]
fn a_bucket_admits_exactly_what_counting_its_tokens_would() {
    for_seeds(500, |random| {
        let per_second = pick(random, &[1, 10, 50, 1000]);
        let burst = random.u64(1..20);
        let mut bucket = Bucket::default();
        let mut now = 0;
        // In thousandths of a token.
        let mut level = burst * 1000;
        for _ in 0..200 {
            let pause = pick(random, &[0, 0, 0, 0, 1, 20, 700]);
            now += pause;
            level = (level + pause * per_second).min(burst * 1000);
            let has_token = level >= 1000;
            assert_eq!(bucket.take(at(now), per_second, burst), has_token);
            if has_token {
                level -= 1000;
            }
        }
    });
}

#[test]
fn a_buckets_debt_is_paid_by_time_or_by_what_it_earns() {
    let mut bucket = Bucket::default();
    bucket.spend(at(0), 30, 10);
    assert_eq!(bucket.debt(at(1000)), Duration::from_secs(2));
    assert!(!bucket.take(at(1000), 10, 10));
    bucket.earn(1_500_000_000);
    assert_eq!(bucket.debt(at(1000)), Duration::from_millis(500));
    assert_eq!(bucket.debt(at(9000)), Duration::ZERO);
}

#[test]
fn a_limiter_remembers_the_last_16384_clients() {
    let acme = json!({ "addresses": ["10.0.0.1"], "limits": { "client_qps": 1 } });
    let rules = valid_rules(&json!({ "tenants": { "acme": acme } }).to_string());
    let limits = &rules.rules.tenants["acme"].limits;
    let limiter = RateLimiter::default();
    let admits = |client: u32| limiter.admits(limits, IpAddr::V4(Ipv4Addr::from(client)), at(0));
    for client in 0..=16_384 {
        assert!(admits(client));
    }
    assert!(!admits(1));
    assert!(admits(0), "the least recent is forgotten");
}

#[test]
fn a_counter_starts_again_when_its_window_ends() {
    let counters = Counters::default();
    let add = |key, millis| counters.add(key, 2, Duration::from_secs(1), at(millis));
    assert_eq!([add("a", 0), add("b", 500), add("a", 999)], [2, 2, 4]);
    assert_eq!([add("a", 1000), add("b", 1000)], [2, 4]);
}
