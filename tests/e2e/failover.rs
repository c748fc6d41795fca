//! Health checks, and backends whose sockets fail. Balancing and retries are in the scenarios.

use namegate_tests::*;

fn pair(pool: Value) -> (Backend, Backend, Value) {
    let a = Backend::start("a");
    let b = Backend::start("b");
    let pool = patched(&json!({ "backends": [a.address, b.address] }), pool);
    let rules = patched(&two_tenants(&a), json!({ "pools": { "main": pool } }));
    (a, b, rules)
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
fn a_pool_that_is_down_says_why_and_never_falls_through() {
    let public = Backend::start("public");
    let private = Backend::start("private");
    // A backend that is down gets only a quarter of the timeout.
    let patch = json!({
        "pools": { "private": { "backends": [private.address], "timeout_ms": 4000 } },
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
    eventually("the pool's own probes fail", || !proxy.is_ok("/readyz"));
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
