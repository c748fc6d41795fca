//! The cache. How entries age is in the simulation, where time is free.

use namegate_core::wire::{edns, flag, rtype};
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
fn it_is_off_by_default() {
    let (backend, proxy, _) = start("", json!({ "cache": false }));
    (0..3).for_each(|_| _ = proxy.ask(ACME, "a.test"));
    assert_eq!(backend.seen("a.test").len(), 3);
}

#[test]
fn a_hit_is_made_for_its_asker_on_any_worker() {
    let (backend, proxy, _) = start("", json!({}));
    let first = proxy.ask(
        ACME,
        Query::from("big-5.test")
            .option(edns::COOKIE, b"12345678")
            .option(edns::NSID, &[]),
    );
    assert!(first.view().options().is_empty() && backend.last("test").view().options().is_empty());
    for id in 0..20 {
        let hit = proxy.ask(ACME, Query::from("BiG-5.tEsT").id(id));
        assert_eq!(
            (
                hit.view().id(),
                hit.view().name(),
                hit.message.answers.len()
            ),
            (id, &b"\x05BiG-5\x04tEsT\0"[..], 6)
        );
    }
    let small = proxy.ask(ACME, Query::from("big-5.test").opt(None));
    assert!(small.has(flag::TC) && !small.view().has_opt());
    assert_eq!(
        (
            backend.seen("test").len(),
            proxy.metric("queries_total", "cache")
        ),
        (1, 21)
    );
}

#[test]
fn all_that_can_shape_an_answer_is_in_the_key() {
    for identity in ["proxy-tenant", "proxy-client", "none"] {
        let (backend, proxy, rules) = start("", json!({ "identity": identity }));
        proxy.apply(
            &patched(
                &rules,
                json!({ "tenants": { "acme": { "addresses": [ACME, "127.0.1.11"] } } }),
            ),
            "applied",
        );
        let query = Query::from("nx.test");
        let variants = [
            ("127.0.9.1", ACME, query.clone(), true),
            ("127.0.9.1", GLOBEX, query.clone(), true),
            ("127.0.9.1", "127.0.1.11", query.clone(), identity != "none"),
            ("127.0.9.2", ACME, query.clone(), identity == "proxy-client"),
            ("127.0.9.1", ACME, "nx.test A".into(), true),
            ("127.0.9.1", ACME, query.clone().class(3), true),
            ("127.0.9.1", ACME, query.clone().flags(0), true),
            (
                "127.0.9.1",
                ACME,
                query.clone().flags(flag::RD | flag::CD),
                true,
            ),
            (
                "127.0.9.1",
                ACME,
                query.clone().flags(flag::RD | flag::AD),
                true,
            ),
            (
                "127.0.9.1",
                ACME,
                query.clone().opt(Some((1232, edns::DNSSEC_OK))),
                true,
            ),
        ];
        for (index, (from, to, query, is_new)) in variants.into_iter().enumerate() {
            let before = backend.seen("test").len();
            (0..2).for_each(|_| {
                assert_eq!(
                    proxy
                        .client_from(from, Transport::Udp, to)
                        .ask(query.clone())
                        .rcode(),
                    NXDOMAIN
                )
            });
            assert_eq!(
                backend.seen("test").len() - before,
                usize::from(is_new),
                "variant {index} under {identity}"
            );
        }
    }
}

#[test]
fn only_what_may_be_kept_is_kept() {
    let (backend, proxy, _) = start("", json!({}));
    backend.behave(|seen| match &*seen.name {
        "nosoa.test" => seen.code(NXDOMAIN),
        "nodata.test" => Act::Reply(seen.reply(0, [&[], &[Seen::soa(30, 900)]], &[])),
        "long.test" => Act::Reply(seen.reply(
            0,
            [&[Seen::record(rtype::TXT, u32::MAX, b"\x01x")], &[]],
            &[],
        )),
        "refused.test" => seen.code(REFUSED),
        "badcookie.test" => seen.code(23),
        "tc.test" => Act::Reply(
            seen.answer()
                .into_iter()
                .enumerate()
                .map(|(at, byte)| if at == 2 { byte | 2 } else { byte })
                .collect(),
        ),
        _ => seen.as_named(),
    });
    for (name, fetches, ttl) in [
        ("ttl-0.test", 2, None),
        ("nosoa.test", 2, None),
        ("refused.test", 2, None),
        ("badcookie.test", 2, None),
        ("tc.test", 2, None),
        ("nx.test", 1, Some(60)),
        ("nodata.test", 1, Some(30)),
        ("long.test", 1, Some(86_400)),
        ("fail.test", 1, None),
    ] {
        let second = [proxy.ask(ACME, name), proxy.ask(ACME, name)]
            .into_iter()
            .next_back()
            .unwrap();
        assert_eq!(backend.seen(name).len(), fetches, "{name}");
        assert!(
            ttl.is_none_or(|ttl: u32| (ttl - 5..=ttl).contains(&second.ttl())),
            "{name}"
        );
    }
}

#[test]
fn identical_misses_share_one_backend_query() {
    let (backend, proxy, _) = start("", json!({}));
    let mut streams: Vec<Stream> = (0..20)
        .map(|_| Stream::connect(&proxy.target(Transport::Tcp, ACME)))
        .collect();
    streams
        .iter_mut()
        .for_each(|stream| _ = stream.write(&Query::from("slow-200.test").frame()));
    streams
        .iter_mut()
        .for_each(|stream| assert_eq!(stream.reply().unwrap().tenant(), ACME));
    assert_eq!(backend.seen("test").len(), 1);
}

#[test]
fn stale_answers_serve_while_the_pool_is_down_but_never_past_a_withdrawal() {
    let (backend, proxy, rules) = start("", json!({}));
    proxy.ask(ACME, "ttl-1.test");
    proxy.ask(ACME, Query::from("ttl-1.test").flags(0));
    backend.stop();
    pause(1100);
    let stale = proxy.ask(ACME, "ttl-1.test");
    assert_eq!(
        (stale.why(), stale.ttl(), &*stale.tenant()),
        ((NOERROR, Some(3)), 30, ACME)
    );
    assert_eq!(
        proxy.ask(ACME, Query::from("ttl-1.test").flags(0)).rcode(),
        SERVFAIL
    );
    assert_eq!(proxy.ask(GLOBEX, "ttl-1.test").rcode(), SERVFAIL);

    proxy.cli("gate acme").ok();
    assert_eq!(proxy.ask(ACME, "ttl-1.test").why(), (SERVFAIL, Some(14)));
    proxy.cli("ungate acme").ok();
    proxy.apply(
        &patched(&rules, json!({ "tenants": { "acme": null } })),
        "applied",
    );
    proxy.apply(&rules, "applied");
    assert_eq!(
        proxy.ask(ACME, "ttl-1.test").why(),
        (SERVFAIL, Some(23)),
        "a successor inherits nothing"
    );
}

#[test]
fn no_tenant_can_push_anothers_entries_out() {
    let (backend, proxy, _) = start("limits = { cache_mb = 1 }", json!({}));
    proxy.ask(GLOBEX, "kept.test");
    let mut client = proxy.client(Transport::Tcp, ACME);
    (0..300).for_each(|n| _ = client.ask(format!("big-100.n{n}.flood")));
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
        [ACME, GLOBEX].iter().for_each(|tenant| {
            ["a.one.test", "a.two.test"]
                .iter()
                .for_each(|name| _ = proxy.ask(tenant, name))
        });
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
