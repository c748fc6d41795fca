//! Balancing, health checks and retries.

use std::collections::{BTreeMap, BTreeSet};

use namegate_tests::*;

fn pair(pool: Value) -> (Backend, Backend, Value) {
    let (a, b) = (Backend::start("a"), Backend::start("b"));
    let pool = patched(&json!({ "backends": [a.address, b.address] }), pool);
    let rules = patched(&two_tenants(&a), json!({ "pools": { "main": pool } }));
    (a, b, rules)
}

fn shares(proxy: &Proxy, names: impl Iterator<Item = String>) -> BTreeMap<String, usize> {
    let (mut client, mut shares) = (proxy.client(Transport::Udp, ACME), BTreeMap::new());
    names.for_each(|name| *shares.entry(client.ask(name).backend()).or_default() += 1);
    shares
}

fn everyone(proxy: &Proxy) -> Load {
    Load::start(
        TRANSPORTS
            .iter()
            .flat_map(|transport| [ACME, GLOBEX].map(|tenant| proxy.target(*transport, tenant))),
        "a.test",
    )
}

#[track_caller]
fn assert_all_answered(load: Load) {
    let results = load.finish();
    assert!(
        results
            .keys()
            .all(|result| result.split(": ").next() == result.rsplit(' ').next()),
        "{results:?}"
    );
}

#[test]
fn one_of_two_backends_is_killed_then_frozen_and_no_query_fails() {
    for patch in [
        json!({}),
        json!({ "balance": "failover" }),
        json!({ "balance": "round-robin" }),
    ] {
        let (a, _b, rules) = pair(patch);
        let proxy = Proxy::start(&rules);
        let load = everyone(&proxy);
        let is_up =
            |address: std::net::SocketAddr| proxy.metric("backend_up", &address.to_string()) == 1;
        a.stop();
        load.wait_for(50);

        let a = Backend::start_at("a", a.address);
        eventually("it takes queries again", || a.seen("a.test").len() > 20);
        a.behave(|_| Act::Ignore);
        eventually("it is ejected", || !is_up(a.address));
        assert_all_answered(load);
        assert!(proxy.is_ok("/readyz"));
    }
}

#[test]
fn backends_come_and_go_by_apply_without_losing_a_query() {
    let (a, b, rules) = pair(json!({}));
    let proxy = Proxy::start(&rules);
    let load = everyone(&proxy);
    for backends in [
        json!([a.address]),
        json!([b.address]),
        json!([a.address, b.address]),
        json!([b.address]),
    ] {
        proxy.apply(
            &patched(
                &rules,
                json!({ "pools": { "main": { "backends": backends } } }),
            ),
            "applied",
        );
        load.wait_for(10);
    }
    eventually("the one that left has no connection", || {
        a.open_connections() == 0
    });
    assert_all_answered(load);
}

#[test]
fn each_way_of_balancing_does_what_it_says() {
    let (a, b, rules) = pair(json!({}));
    let with = |pool: Value| patched(&rules, json!({ "pools": { "main": pool } }));
    let same = || (0..40).map(|_| "a.test".to_owned());
    let proxy = Proxy::start_with(
        "workers = 1",
        &with(json!({ "balance": "failover", "backends": [b.address, a.address] })),
    );
    assert_eq!(shares(&proxy, same()), [("b".into(), 40)].into());

    proxy.apply(
        &with(json!({ "balance": "round-robin", "backends": [{ "address": a.address, "weight": 3 }, b.address] })),
        "applied",
    );
    assert!((29..=31).contains(&shares(&proxy, same())["a"]));

    proxy.apply(&with(json!({ "balance": "hash" })), "applied");
    assert_eq!(shares(&proxy, same().chain(["A.TEST".into()])).len(), 1);
    assert!(
        shares(&proxy, (0..100).map(|n| format!("n{n}.test")))
            .values()
            .all(|share| (25..=75).contains(share))
    );

    proxy.apply(&with(json!({ "timeout_ms": 20_000 })), "applied");
    a.behave(|seen| {
        if seen.name == "a.test" {
            Act::Ignore
        } else {
            seen.as_named()
        }
    });
    let mut stream = Stream::connect(&proxy.target(Transport::Tcp, ACME));
    for _ in 0..4 {
        stream.write(&Query::from("a.test").frame());
        pause(20);
    }
    assert_eq!(
        shares(&proxy, (0..40).map(|_| "b.test".into())),
        [("b".into(), 40)].into(),
        "least outstanding"
    );
}

#[test]
fn a_pool_that_is_down_says_why_and_never_falls_through() {
    let (public, private) = (Backend::start("public"), Backend::start("private"));
    let patch = json!({
        "pools": { "private": { "backends": [private.address], "timeout_ms": 300 } },
        "tenants": { "acme": { "routes": { "internal": "private" } } },
    });
    let proxy = Proxy::start(&patched(&two_tenants(&public), patch));
    assert_eq!(
        proxy.ask(ACME, "silent.internal").why(),
        (SERVFAIL, Some(22))
    );
    assert!(private.seen("silent.internal").len() <= 3);
    assert_eq!(
        proxy.ask(ACME, "db.internal").backend(),
        "private",
        "one ignored name does not eject it"
    );

    private.stop();
    assert_eq!(proxy.ask(ACME, "db.internal").why(), (SERVFAIL, Some(23)));
    eventually("it is marked down", || {
        proxy.metric("backends_down", "") == 1
    });
    assert_eq!(
        (
            proxy.is_ok("/readyz"),
            proxy.is_ok("/readyz?tenant=globex"),
            proxy.is_ok("/servingz")
        ),
        (false, true, true)
    );
    let _private = Backend::start_at("private", private.address);
    assert_eq!(
        proxy.ask(ACME, "db.internal").backend(),
        "private",
        "a pool that is all down is still tried"
    );
    assert!(public.seen("internal").is_empty());
}

#[test]
fn a_query_that_makes_backends_close_fails_alone() {
    let backend = Backend::start("main");
    let proxy = Proxy::start_with("workers = 1", &two_tenants(&backend));
    let mut stream = Stream::connect(&proxy.target(Transport::Tcp, ACME));
    for round in 0..5 {
        let names = (0..30).map(|n| {
            if n == 3 {
                format!("close.r{round}.test")
            } else {
                format!("slow-5.n{n}.test")
            }
        });
        stream.write(
            &names
                .flat_map(|name| Query::from(name).frame())
                .collect::<Vec<_>>(),
        );
        let failed: Vec<Reply> = (0..30)
            .map(|_| stream.reply().unwrap())
            .filter(|reply| reply.rcode() != NOERROR)
            .collect();
        assert_eq!(
            failed
                .iter()
                .map(|reply| reply.message.queries[0].name.to_string())
                .collect::<Vec<_>>(),
            [format!("close.r{round}.test.")]
        );
        assert!(backend.seen(&format!("close.r{round}.test")).len() <= 3);
    }
}

#[test]
fn idle_closes_go_unnoticed() {
    let backend = Backend::start("main");
    let proxy = Proxy::start(&two_tenants(&backend));
    let mut client = proxy.client(Transport::Udp, ACME);
    for _ in 0..200 {
        backend.close_connections();
        assert_eq!(client.ask("a.test").tenant(), ACME);
    }
}

#[test]
fn a_backend_that_answers_serially_gets_more_connections() {
    let backend = Backend::start("main");
    backend.behave(|seen| {
        pause(if seen.name == "stuck.test" { 3000 } else { 0 });
        seen.as_named()
    });
    let proxy = Proxy::start_with("workers = 1", &two_tenants(&backend));
    let mut stream = Stream::connect(&proxy.target(Transport::Tcp, ACME));
    stream.write(
        &["stuck.test", "a.test", "b.test"]
            .map(|name| Query::from(name).frame())
            .concat(),
    );
    let first_two: BTreeSet<String> = (0..2)
        .map(|_| stream.reply().unwrap())
        .map(|it| format!("{} {}", it.message.queries[0].name, it.tenant()))
        .collect();
    assert_eq!(
        first_two,
        ["a.test. 127.0.1.1".into(), "b.test. 127.0.1.1".into()].into()
    );
}

#[test]
fn a_connection_that_is_accepted_but_never_served_is_given_up() {
    let backend = Backend::start("main");
    let proxy = Proxy::start_with("workers = 1", &two_tenants(&backend));
    let dead = std::sync::OnceLock::new();
    backend.behave(move |seen| {
        if seen.name == "a.test" && *dead.get_or_init(|| seen.peer) == seen.peer {
            Act::Ignore
        } else {
            seen.as_named()
        }
    });
    let mut client = proxy.client(Transport::Udp, GLOBEX);
    (0..10).for_each(|_| assert_eq!(client.ask("a.test").tenant(), GLOBEX));
    assert_eq!(
        backend.seen("a.test").len(),
        11,
        "only the first query went to it"
    );
}

#[test]
fn retries_cannot_swamp_a_sick_pool() {
    let backend = Backend::start("main");
    let proxy = Proxy::start_with(
        "workers = 1\nlimits = { streams = 1000 }",
        &patched(
            &two_tenants(&backend),
            json!({ "pools": { "main": { "timeout_ms": 600 } } }),
        ),
    );
    let mut stream = Stream::connect(&proxy.target(Transport::Tcp, ACME));
    stream.write(&Query::from("silent.test").frame().repeat(1000));
    (0..1000).for_each(|_| assert_eq!(stream.reply().unwrap().rcode(), SERVFAIL));
    assert!(
        (1010..1400).contains(&backend.seen("silent.test").len()),
        "{}",
        backend.seen("silent.test").len()
    );
    assert!(proxy.metric("backend_retries_total", "over_budget") > 0);
}
