//! The cache's settings, metrics and commands. What it keeps, and for how long, is in the scenarios.

use namegate_tests::*;

fn start(settings: &str, pool: Value) -> (Backend, Proxy, Value) {
    let backend = Backend::start("main");
    let rules = patched(
        &two_tenants(&backend),
        json!({ "pools": { "main": patched(&json!({ "cache": true }), pool) } }),
    );
    let proxy = Proxy::start_with(settings, &rules);
    (backend, proxy, rules)
}

#[test]
fn workers_share_it_and_its_hits_are_counted() {
    let (backend, proxy, _) = start("", json!({}));
    // Each query has its own port, so they spread over both workers.
    for _ in 0..22 {
        assert_eq!(proxy.ask(ACME, "a.test").tenant(), ACME);
    }
    assert_eq!(backend.seen("a.test").len(), 1);
    assert_eq!(proxy.metric("queries_total", "cache"), 21);
}

#[test]
fn no_tenant_can_push_anothers_entries_out() {
    let (backend, proxy, _) = start("limits = { cache_mb = 1 }", json!({}));
    proxy.ask(GLOBEX, "kept.test");
    let mut client = proxy.client(Transport::Tcp, ACME);
    for n in 0..300 {
        _ = client.ask(format!("big-100.n{n}.flood"));
    }
    assert!((400_000..=1 << 20).contains(&proxy.metric("cache_bytes", "")));
    proxy.ask(GLOBEX, "kept.test");
    assert_eq!(backend.seen("kept.test").len(), 1);
}

#[test]
fn a_tenant_that_stops_caching_frees_its_share() {
    let (_backend, proxy, rules) = start("", json!({}));
    proxy.ask(ACME, "a.test");
    assert_eq!(proxy.metric("cache_entries", ""), 1);
    proxy.apply(
        &patched(&rules, json!({ "pools": { "main": { "cache": false } } })),
        "applied",
    );
    assert_eq!(proxy.metric("cache_entries", ""), 0);
}

#[test]
fn flush_forgets_by_tenant_and_zone_and_an_unchanged_apply_forgets_nothing() {
    let (backend, proxy, rules) = start("", json!({}));
    let fetches = || {
        let before = backend.seen("test").len();
        for tenant in [ACME, GLOBEX].iter() {
            for name in ["a.one.test", "a.two.test"].iter() {
                _ = proxy.ask(tenant, name);
            }
        }
        backend.seen("test").len() - before
    };
    assert_eq!(fetches(), 4);
    proxy.apply(&rules, "unchanged");
    assert_eq!(fetches(), 0);
    for (filter, flushed) in [
        (" --tenant acme --suffix ONE.test.", 1),
        (" --suffix two.test", 2),
        (" --tenant globex", 2),
        (" --suffix test", 4),
    ] {
        assert_eq!(
            proxy.cli(&format!("cache flush --json{filter}")).json()["flushed"],
            flushed
        );
        assert_eq!(fetches(), flushed);
    }
    assert_has(
        &proxy.cli("cache flush --tenant acne").exits(2).stderr,
        &["did you mean \"acme\""],
    );
}
