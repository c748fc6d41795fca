//! What backends are told, and how they are reached.

use std::collections::BTreeSet;

use namegate::tls;
use namegate_core::wire::{flag, rtype};
use namegate_tests::*;
use rustix::process::Signal;

fn start(pool: Value) -> (Backend, Proxy) {
    let backend = Backend::start("main");
    let proxy = Proxy::start_with(
        "workers = 1",
        &patched(&two_tenants(&backend), json!({ "pools": { "main": pool } })),
    );
    (backend, proxy)
}

#[test]
fn the_header_is_as_the_specification_lays_it_out() {
    let backend = Backend::start("main");
    let proxy = Proxy::start(&patched(
        &two_tenants(&backend),
        json!({ "tenants": { "globex": { "addresses": ["::1"] } } }),
    ));
    let signature = b"\r\n\r\n\0\r\nQUIT\n";
    proxy.ask(ACME, "a.test");
    assert_eq!(
        backend.last("a.test").header,
        [
            signature,
            &[0x21, 0x11, 0, 12, 127, 0, 1, 1, 127, 0, 1, 1, 0, 53, 0, 53][..]
        ]
        .concat()
    );
    proxy.ask("::1", "a.test");
    let one = &1u128.to_be_bytes()[..];
    assert_eq!(
        backend.last("a.test").header,
        [
            signature,
            &[0x21, 0x21, 0, 36][..],
            one,
            one,
            &[0, 53, 0, 53]
        ]
        .concat()
    );

    let local = [signature, &[0x20, 0, 0, 0][..]].concat();
    eventually("the backend is probed", || {
        backend.seen("").iter().any(|seen| seen.header == local)
    });
    let probes: Vec<Seen> = backend
        .seen("")
        .into_iter()
        .filter(|seen| seen.header == local)
        .collect();
    assert!(
        !probes.is_empty()
            && probes
                .iter()
                .all(|seen| seen.name == "." && seen.view().flags() & flag::RD == 0)
    );
}

#[test]
fn each_identity_tells_what_it_promises_and_shares_what_it_may() {
    for (identity, told, connections) in [
        ("proxy-tenant", "main 127.0.1.1 127.0.1.1", 2),
        ("proxy-client", "main 127.0.9.2 127.0.1.1", 4),
        ("proxy-exact", "main 127.0.9.2 127.0.1.1", 8),
        ("none", "main - -", 1),
    ] {
        let (backend, proxy) = start(json!({ "identity": identity }));
        let sources = [
            ("127.0.9.1", GLOBEX),
            ("127.0.9.2", GLOBEX),
            ("127.0.9.1", ACME),
            ("127.0.9.2", ACME),
        ]
        .repeat(2);
        let mut clients: Vec<Client> = sources
            .iter()
            .map(|(from, to)| proxy.client_from(from, Transport::Udp, to))
            .collect();
        assert_eq!(
            clients
                .iter_mut()
                .map(|client| client.ask("a.test").text())
                .collect::<Vec<_>>()[7],
            told
        );
        assert_eq!(backend.connections_for("a.test"), connections, "{identity}");
        let port = backend
            .last("a.test")
            .addresses()
            .map(|(_, asked)| asked.port());
        assert_eq!(
            port,
            (identity != "none").then(|| if identity == "proxy-exact" {
                proxy.port(Transport::Udp)
            } else {
                53
            })
        );
    }
}

#[test]
fn the_keyed_option_names_the_tenant_and_cannot_be_forged_or_seen() {
    for transport in ["tcp", "udp"] {
        let backend = Backend::start("main");
        let pool = json!({ "identity": "edns", "transport": transport, "edns": { "code": 65431, "key": "k" } });
        let proxy = Proxy::prepare(
            "keys = { k = 'edns.key' }\nlog = { level = 'debug' }",
            &patched(&two_tenants(&backend), json!({ "pools": { "main": pool } })),
        );
        proxy.write("edns.key", "\u{feff}s3cret-\r\n");
        let mut proxy = proxy.started();

        let reply = proxy.ask(
            ACME,
            Query::from("a.test").option(65431, b"s3cret-127.0.1.2"),
        );
        assert_eq!(
            (&*reply.tenant(), reply.option(65431)),
            ("s3cret-127.0.1.1", None)
        );
        assert_eq!(
            backend.last("a.test").view().options().len(),
            4 + 16,
            "the client's copy is gone"
        );
        let reply = proxy.ask(GLOBEX, Query::from("a.test").opt(None));
        assert_eq!(
            (&*reply.tenant(), reply.view().has_opt()),
            ("s3cret-127.0.1.2", false)
        );

        let shown = [
            proxy.log(),
            proxy.metrics(),
            proxy.get("/v1/status").to_string(),
            proxy.get("/v1/rules").to_string(),
        ];
        let explained = proxy.cli("explain a.test --to 127.0.1.1 --json").ok();
        assert!(
            ![
                shown.concat(),
                explained,
                read(proxy.path("state/rules.retained"))
            ]
            .concat()
            .contains("s3cret")
        );

        proxy.write("edns.key", "rotated-");
        proxy.process().signal(Signal::HUP);
        eventually("the new key is used", || {
            proxy.ask(ACME, "a.test").tenant() == "rotated-127.0.1.1"
        });
    }
}

#[test]
fn connections_stay_capped_while_clients_vary_their_port_and_tenants_take_turns() {
    let backend = Backend::start("main");
    for (identity, cap) in [("proxy-exact", 4), ("proxy-tenant", 1)] {
        let pool = json!({ "identity": identity, "max_connections": cap, "timeout_ms": 10_000 });
        let rules = patched(
            &two_tenants(&backend),
            json!({ "pools": { "main": pool }, "tenants": { "acme": { "addresses": ["127.0.2.0/24"] } } }),
        );
        let proxy = Proxy::start(&rules);
        let addresses: Vec<String> = (1..=12).map(|last| format!("127.0.2.{last}")).collect();
        let load = Load::start(
            addresses
                .iter()
                .map(|address| proxy.target(Transport::Udp, address)),
            "a.test",
        );
        for _ in 0..20 {
            assert_eq!(proxy.ask(GLOBEX, "a.test").tenant(), GLOBEX);
            assert!(proxy.metric("backend_connections", "") <= cap);
        }
        assert!(
            load.results()
                .iter()
                .all(|result| result.split(": ").next() == result.rsplit(' ').next())
        );
        eventually("the backend agrees, beside the health check's one", || {
            backend.open_connections() as u64 <= cap + 1
        });
    }
}

#[test]
fn only_a_reply_that_matches_counts() {
    for transport in ["tcp", "udp"] {
        let (backend, proxy) = start(json!({ "transport": transport, "identity": "none" }));
        backend.behave(|seen| {
            let wrong = |at: usize| {
                let mut reply = seen.reply(NXDOMAIN, [&[], &[]], &[]);
                reply[at] ^= 0x81;
                reply
            };
            let replies = if seen.name == "a.test" {
                vec![
                    wrong(0),
                    wrong(2),
                    wrong(13),
                    wrong(21),
                    wrong(23),
                    vec![0; 5],
                ]
            } else {
                Vec::new()
            };
            Act::Later(0, [replies, vec![seen.answer(); 2]].concat())
        });
        assert_eq!(proxy.ask(ACME, "a.test").backend(), "main");
        eventually("the wrong replies and the repeated one are counted", || {
            proxy.metric("backend_discarded_replies_total", "") >= 7
        });

        backend.behave(|seen| {
            Act::Reply([&seen.bytes[..2], &[0x80, REFUSED as u8], &[0; 8]].concat())
        });
        let reply = proxy.ask(ACME, "b.test");
        assert_eq!(
            (reply.rcode(), reply.message.queries.len()),
            (REFUSED, 1),
            "an error may lack its question"
        );
    }
}

#[test]
fn udp_backends_get_unpredictable_queries_and_tcp_when_it_is_needed() {
    let (backend, proxy) = start(json!({ "transport": "udp", "identity": "none" }));
    let mut client = proxy.client(Transport::Udp, ACME);
    for _ in 0..600 {
        _ = client.ask("a.test");
    }
    let ids: Vec<u16> = backend
        .seen("a.test")
        .iter()
        .map(|seen| seen.view().id())
        .collect();
    assert!(
        ids.windows(2)
            .map(|pair| pair[1].wrapping_sub(pair[0]))
            .collect::<BTreeSet<_>>()
            .len()
            > 550
    );
    assert!(backend.connections_for("a.test") >= 3 && backend.last("a.test").is_udp);

    assert!(client.ask("big-20.test").has(flag::TC));
    assert_eq!(
        backend
            .seen("big-20.test")
            .iter()
            .map(|seen| seen.is_udp)
            .collect::<Vec<_>>(),
        [true, false]
    );
    proxy.client(Transport::Tcp, ACME).ask("stream.test");
    assert!(backend.seen("stream.test").iter().all(|seen| !seen.is_udp));
}

#[test]
fn tls_backends_are_verified() {
    // A second namegate is the TLS server, and takes the first one's PROXY header.
    let backend = Backend::start("main");
    let inner = Proxy::start_with(
        "listen = [{ address = '127.0.0.1:0', protocols = ['dot'], proxy_from = ['127.0.0.1'] }]",
        &two_tenants(&backend),
    );
    let trusting = |name: &str, ca| {
        let pool = json!({ "backends": [inner.target(Transport::Dot, "127.0.0.1").address], "transport": "tls", "tls": { "name": name, "ca": ca } });
        patched(&two_tenants(&backend), json!({ "pools": { "main": pool } }))
    };
    let proxy = Proxy::start(&trusting("localhost", inner.path("cert.pem")));
    assert_eq!(
        [ACME, GLOBEX].map(|tenant| proxy.ask(tenant, "a.test").tenant()),
        [ACME, GLOBEX]
    );
    eventually("it is ready", || proxy.is_ok("/readyz"));

    proxy.write("stranger.pem", tls::self_signed(&["localhost"]).unwrap().0);
    for rules in [
        trusting("other.test", inner.path("cert.pem")),
        trusting("localhost", proxy.path("stranger.pem")),
    ] {
        proxy.apply(&rules, "applied");
        assert_eq!(proxy.ask(ACME, "a.test").why(), (SERVFAIL, Some(23)));
    }
}

#[test]
fn a_backends_name_is_followed_as_it_changes() {
    let resolver = Backend::start("resolver");
    let port = free_port();
    let backends = [("first", 1), ("second", 2)]
        .map(|(name, last)| Backend::start_at(name, ([127, 0, 3, last], port).into()));
    let point_at = |last: u8| {
        resolver.behave(move |seen| {
            Act::Reply(seen.reply(
                0,
                [&[Seen::record(rtype::A, 1, &[127, 0, 3, last])], &[]],
                &[],
            ))
        })
    };
    point_at(1);
    let rules = patched(
        &two_tenants(&resolver),
        json!({ "pools": { "main": { "backends": [format!("DNS.internal.:{port}")] } } }),
    );
    let mut proxy = Proxy::start_with(
        &format!("resolver = {{ servers = ['{}'] }}", resolver.address),
        &rules,
    );

    let load = Load::start([proxy.target(Transport::Udp, ACME)], "load.test");
    point_at(2);
    eventually("it moves", || {
        proxy.ask(ACME, "a.test").backend() == "second"
    });
    // The load may be on a worker that has yet to hear of it.
    eventually("the load moves", || {
        !backends[1].seen("load.test").is_empty()
    });
    assert_eq!(
        load.results(),
        [
            "127.0.1.1: first 127.0.1.1 127.0.1.1",
            "127.0.1.1: second 127.0.1.1 127.0.1.1"
        ]
    );

    resolver.behave(|seen| seen.code(SERVFAIL));
    proxy.restart();
    assert_eq!(
        (proxy.ask(ACME, "a.test").why(), proxy.is_ok("/readyz")),
        ((SERVFAIL, Some(14)), false)
    );
    point_at(1);
    eventually("it recovers", || {
        proxy.ask(ACME, "a.test").backend() == "first"
    });
}

#[test]
fn the_proxy_is_never_its_own_backend() {
    let backend = Backend::start("main");
    let port = free_port();
    let proxy = Proxy::start_with(
        &format!("listen = [{{ address = '0.0.0.0:{port}' }}]"),
        &two_tenants(&backend),
    );
    let looping = patched(
        &two_tenants(&backend),
        json!({ "pools": { "main": { "backends": [format!("{ACME}:{port}")] } } }),
    );
    assert_has(
        &proxy.apply(&looping, "rejected").to_string(),
        &["this proxy itself"],
    );
}

#[test]
fn a_burst_of_udp_replies_waits_for_a_worker_that_is_held_up() {
    const QUERIES: usize = 250;
    let (backend, mut proxy) = start(json!({ "transport": "udp", "timeout_ms": 60_000 }));
    let client = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = proxy.target(Transport::Udp, ACME).address;
    // Together their replies take more than a socket's default buffer.
    let long = "x".repeat(60);
    for number in 0..QUERIES {
        let query = Query::from(format!(
            "slow-1000.{number}.{long}.{long}.{long}.burst.test"
        ));
        client.send_to(&query.bytes(), address).unwrap();
    }
    let sent = || backend.seen("burst.test").len();
    eventually("all are sent", || sent() == QUERIES);

    proxy.process().signal(Signal::STOP);
    pause(1500);
    proxy.process().signal(Signal::CONT);

    eventually("all are answered", || {
        proxy.metric("queries_total", "backend") == QUERIES as u64
    });
    assert_eq!(sent(), QUERIES, "none was lost and sent again");
}

#[test]
fn check_says_how_tenants_can_stop_taking_turns_at_connections() {
    let backend = Backend::start("main");
    let warnings = |pool: Value| {
        let rules = patched(&two_tenants(&backend), json!({ "pools": { "main": pool } }));
        let proxy = Proxy::prepare("workers = 2", &rules);
        proxy.cli("check --json").json()["warnings"].to_string()
    };

    assert_has(
        &warnings(json!({ "max_connections": 3 })),
        &["take turns", "udp", "edns", "if the backend accepts"],
    );
    let encrypted = warnings(json!({ "max_connections": 3, "transport": "tls" }));
    assert!(encrypted.contains("edns") && !encrypted.contains("udp"));
    for pool in [
        json!({ "max_connections": 128 }),
        json!({ "max_connections": 3, "transport": "udp" }),
    ] {
        assert_eq!(warnings(pool), "[]");
    }
}
