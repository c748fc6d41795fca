//! UPDATE, NOTIFY and transfers, against a mock backend.

use namegate::client::Connection;
use namegate_core::wire::{edns, flag, frames, opcode, rtype};
use namegate_tests::*;

/// So that only a withdrawal can end a transfer that is not being read.
const SETTINGS: &str = "limits = { idle_timeout_ms = 60000 }";
/// With the two SOAs, a transfer has this many messages and 10 MB: more than all buffers hold.
const MESSAGES: usize = 202;

fn update(zone: &str) -> Query {
    Query::from(format!("{zone} SOA")).flags(opcode::UPDATE << 11)
}

fn notify(zone: &str) -> Query {
    Query::from(format!("{zone} SOA")).flags(opcode::NOTIFY << 11)
}

fn axfr(zone: &str) -> Query {
    Query::from(format!("{zone} AXFR")).flags(0)
}

/// The zone `cut.test` lacks its end, and `bad.test` ends in a reply to something else.
fn primary() -> Backend {
    let backend = Backend::start("primary");
    backend.behave(|seen| {
        if seen.view().qtype() != rtype::AXFR {
            return seen.as_named();
        }
        let message = |record| seen.reply(NOERROR, [&[record], &[]], &[]);
        let soa = message(Seen::soa(60, 60));
        let filler = message(Seen::record(65_280, 60, &[7; 50_000]));
        let mut stray = soa.clone();
        stray[0] ^= 1;
        let messages = match &*seen.name {
            "cut.test" => vec![soa, filler],
            "bad.test" => vec![soa, stray],
            _ => [vec![soa.clone()], vec![filler; MESSAGES - 2], vec![soa]].concat(),
        };
        Act::Later(0, messages)
    });
    backend
}

/// Every client on this host may manage acme's zones, and none globex's.
fn rules(backend: &Backend) -> Value {
    let all = ["127.0.0.0/8"];
    let allow = json!({ "update": all, "transfer": all, "notify": all });
    patched(
        &two_tenants(backend),
        json!({ "tenants": { "acme": { "allow": allow } } }),
    )
}

fn with_acme(rules: &Value, keys: Value) -> Value {
    patched(rules, json!({ "tenants": { "acme": keys } }))
}

fn with_pool(rules: &Value, keys: Value) -> Value {
    patched(rules, json!({ "pools": { "main": keys } }))
}

/// A transfer of which the client has read only the first message.
fn begin_transfer(proxy: &Proxy, zone: &str) -> Stream {
    let mut stream = Stream::connect(&proxy.target(Transport::Tcp, ACME));
    socket2::SockRef::from(&stream.0)
        .set_recv_buffer_size(128 << 10)
        .unwrap();
    let first = stream.write(&axfr(zone).frame()).reply().unwrap();
    assert_eq!(first.rcode(), NOERROR);
    stream
}

#[track_caller]
fn finish_transfer(stream: &mut Stream) {
    let last = (1..MESSAGES).map(|_| stream.reply().unwrap()).last();
    let record = last.unwrap().view().records().next().unwrap();
    assert_eq!(record.rtype, rtype::SOA);
}

#[test]
fn only_allowed_clients_reach_the_backend_and_nothing_is_edited() {
    let backend = primary();
    let allow = json!({ "update": ["127.0.7.1"], "notify": ["127.0.7.2"], "transfer": [] });
    let rules = with_acme(&rules(&backend), json!({ "allow": allow }));
    let proxy = Proxy::start(&with_pool(&rules, json!({ "transport": "udp" })));
    for transport in TRANSPORTS {
        let ask =
            |from, to, query: &Query| proxy.client_from(from, transport, to).ask(query.clone());
        for (allowed, other, query) in [
            ("127.0.7.1", "127.0.7.2", update("a.test")),
            ("127.0.7.2", "127.0.7.1", notify("a.test")),
        ] {
            let query = query.option(edns::COOKIE, b"12345678");
            assert_eq!(ask(other, ACME, &query).why(), (REFUSED, Some(21)));
            assert_eq!(ask(allowed, GLOBEX, &query).why(), (REFUSED, Some(21)));
            let reply = ask(allowed, ACME, &query);
            let seen = backend.last("a.test");
            assert_eq!(reply.tenant(), ACME, "{transport}");
            assert_eq!(seen.bytes, query.bytes());
            assert_eq!(reply.bytes, seen.answer());
            assert!(!seen.is_udp);
        }
        let transfer = ask("127.0.7.1", ACME, &axfr("a.test"));
        assert_eq!(transfer.why(), (REFUSED, Some(21)));
    }
    assert_eq!(backend.seen("a.test").len(), 2 * TRANSPORTS.len());
    assert_eq!(proxy.metric("queries_total", "backend"), 10);
}

#[test]
fn what_cannot_be_relayed_safely_reaches_no_backend() {
    let backend = primary();
    let proxy = Proxy::start(&rules(&backend));
    let subnet = [0, 1, 24, 0, 10, 2, 0];
    for (code, query) in [
        (FORMERR, Query::from("a.test A").flags(opcode::UPDATE << 11)),
        (FORMERR, axfr("a.test").flags(opcode::NOTIFY << 11)),
        (
            FORMERR,
            update("a.test").flags(opcode::UPDATE << 11 | flag::TC),
        ),
        (FORMERR, Query::from("a.test IXFR")),
        (REFUSED, update("a.test").option(edns::SUBNET, &subnet)),
    ] {
        assert_eq!(proxy.client(Transport::Tcp, ACME).ask(query).rcode(), code);
    }
    for transport in [Transport::Udp, Transport::Doh] {
        let reply = proxy.client(transport, ACME).ask(axfr("a.test"));
        assert_eq!(reply.why(), (REFUSED, Some(21)));
    }

    let explain = |to| {
        let words = format!("explain a.test AXFR --to {to} --transport tcp --json");
        proxy.cli(&words).json()
    };
    assert_eq!(explain(ACME)["pool"], "main");
    assert_eq!(explain(GLOBEX)["reason"], "transfer");
    for (words, why) in [
        ("--tenant acme", "a transfer needs TCP"),
        ("--tenant globex", "not in the tenant's allow list"),
        (
            "--tenant acme --from 192.0.2.7",
            "not in the tenant's `clients`",
        ),
    ] {
        let ran = proxy.cli(&format!("explain a.test AXFR {words}"));
        assert_has(&ran.stdout, &[why]);
    }

    // Without a PROXY header, only a pool's sole tenant may.
    let shared = with_pool(&rules(&backend), json!({ "identity": "none" }));
    proxy.apply(&shared, "applied");
    assert_eq!(proxy.ask(ACME, update("a.test")).why(), (REFUSED, Some(21)));
    assert!(backend.seen("a.test").is_empty());
    let mut sole = shared.clone();
    sole["tenants"]["globex"]["routes"] = json!({});
    proxy.apply(&sole, "applied");
    assert_eq!(proxy.ask(ACME, update("a.test")).rcode(), NOERROR);
    assert!(backend.last("a.test").header.is_empty());
    proxy.apply(&shared, "applied");
    assert_eq!(proxy.ask(ACME, update("a.test")).rcode(), REFUSED);
}

#[test]
fn a_transfer_is_explained_without_hooks_or_the_cache() {
    let backend = primary();
    let filter =
        json!({ "name": "ttl", "module": "builtin:reply-filter", "settings": { "max_ttl": 60 } });
    let rules = with_acme(&rules(&backend), json!({ "policies": [filter] }));
    let proxy = Proxy::start(&with_pool(&rules, json!({ "cache": true })));
    let explain = |qtype| {
        let words = format!("explain a.test {qtype} --tenant acme --transport tcp --json");
        let it = proxy.cli(&words).json();
        json!([it["pool"], it["response_hooks"], it["cache"]["state"]])
    };
    assert_eq!(explain("A"), json!(["main", ["ttl"], "empty"]));
    assert_eq!(explain("AXFR"), json!(["main", [], null]));
}

#[test]
fn an_update_is_never_sent_twice() {
    let backends = [primary(), primary()];
    let pool = json!({ "backends": [backends[0].address, backends[1].address] });
    let proxy = Proxy::start(&with_pool(&rules(&backends[0]), pool));
    for (zone, why) in [
        ("fail.test", (SERVFAIL, None)),
        ("close.test", (SERVFAIL, Some(23))),
        ("silent.test", (SERVFAIL, Some(22))),
    ] {
        assert_eq!(proxy.ask(ACME, update(zone)).why(), why);
        let sends: usize = backends.iter().map(|it| it.seen(zone).len()).sum();
        assert_eq!(sends, 1, "{zone}");
    }
}

#[test]
fn the_query_log_names_the_backend_of_an_update() {
    let backend = primary();
    let rules = with_acme(&rules(&backend), json!({ "log": true }));
    let proxy = Proxy::start_with("query_log = { file = 'queries.log' }", &rules);
    assert_eq!(proxy.ask(ACME, update("a.test")).rcode(), NOERROR);
    assert_eq!(proxy.ask(ACME, update("close.test")).rcode(), SERVFAIL);
    eventually("both are written", || {
        proxy.metric("query_log_entries_total", "written") == 2
    });
    let field = format!("\"backend\":\"{}\"", backend.address);
    assert_eq!(read(proxy.path("queries.log")).matches(&field).count(), 2);
}

#[test]
fn the_query_log_and_tail_tell_zone_messages_from_queries() {
    let backend = primary();
    let rules = with_acme(&rules(&backend), json!({ "log": true }));
    let proxy = Proxy::start_with("query_log = { file = 'queries.log' }", &rules);
    let mut command = std::process::Command::new(binary());
    command
        .args(["tail", "-n", "4"])
        .current_dir(proxy.path(""));
    let mut tail = Process::spawn(&mut command, proxy.path("tail.log"));
    eventually("it listens", || tail.log().contains("waiting for queries"));
    proxy.ask(ACME, update("a.test"));
    proxy.ask(ACME, notify("b.test"));
    proxy.ask(ACME, axfr("c.test"));
    proxy.ask(ACME, "d.test SOA");
    assert_eq!(tail.wait(), 0);
    assert_has(
        &tail.log(),
        &[
            "a.test UPDATE",
            "b.test NOTIFY",
            "c.test AXFR",
            "d.test SOA",
        ],
    );

    eventually("all are written", || {
        proxy.metric("query_log_entries_total", "written") == 4
    });
    let mut operations = json!({});
    for line in read(proxy.path("queries.log")).lines() {
        let line: Value = line.parse().unwrap();
        operations[line["name"].as_str().unwrap()] = line["operation"].clone();
    }
    assert_eq!(
        operations,
        json!({ "a.test": "update", "b.test": "notify", "c.test": "transfer", "d.test": null })
    );
}

#[test]
fn an_accepted_update_drops_its_zone_from_its_tenants_cache() {
    let backend = primary();
    let proxy = Proxy::start(&with_pool(&rules(&backend), json!({ "cache": true })));
    let fetches = || {
        let asked = [
            (ACME, "a.zone.test"),
            (ACME, "b.fail.test"),
            (GLOBEX, "c.zone.test"),
        ];
        asked.map(|(tenant, name)| {
            proxy.ask(tenant, name);
            backend.seen(name).len()
        })
    };
    assert_eq!(fetches(), [1, 1, 1]);
    assert_eq!(proxy.ask(ACME, update("fail.test")).rcode(), SERVFAIL);
    assert_eq!(proxy.ask(ACME, notify("zone.test")).rcode(), NOERROR);
    assert_eq!(fetches(), [1, 1, 1]);
    assert_eq!(proxy.ask(ACME, update("ZONE.test")).rcode(), NOERROR);
    assert_eq!(fetches(), [2, 1, 1]);
}

#[test]
fn transfers_wait_for_their_clients_within_the_tenants_limit() {
    let backend = primary();
    let rules = with_acme(&rules(&backend), json!({ "limits": { "transfers": 2 } }));
    let proxy = Proxy::start_with(SETTINGS, &rules);
    let mut streams = [(); 2].map(|()| begin_transfer(&proxy, "a.test"));
    let unsent = || proxy.metric("unsent_bytes", "");
    eventually("both are behind", || unsent() >= 2 * (96 << 10));
    assert_eq!(backend.connections_for("a.test"), 2);

    let mut third = proxy.client(Transport::Tcp, ACME);
    assert_eq!(third.ask(axfr("a.test")).why(), (SERVFAIL, Some(0)));
    assert_eq!(third.ask(update("b.test")).rcode(), NOERROR);
    // A change that leaves their access alone does not end them.
    let labelled = with_acme(&rules, json!({ "labels": { "tier": "free" } }));
    proxy.apply(&labelled, "applied");
    assert!(unsent() < 1 << 20, "{}", unsent());

    // The connection goes on serving, and a transfer that is given up frees its place.
    finish_transfer(&mut streams[0]);
    let reply = streams[0].write(&Query::from("c.test").frame()).reply();
    assert_eq!(reply.unwrap().tenant(), ACME);
    drop(streams);
    eventually("the second is given up", || {
        proxy.metric("queries_total", "client_gone") == 1
    });
    let _both = [(); 2].map(|()| begin_transfer(&proxy, "a.test"));
}

#[test]
fn updates_that_wait_fill_only_their_own_tenants_limit() {
    let backend = primary();
    let change = json!({
        "pools": { "main": { "timeout_ms": 20_000 } },
        "tenants": {
            "acme": { "limits": { "updates": 1 } },
            "globex": { "allow": { "update": ["127.0.0.0/8"] } },
        },
    });
    let proxy = Proxy::start_with(SETTINGS, &patched(&rules(&backend), change));
    let mut waiting = Stream::connect(&proxy.target(Transport::Tcp, ACME));
    waiting.write(&update("silent.test").frame());
    eventually("it waits", || !backend.seen("silent.test").is_empty());

    for message in [update("over.test"), notify("over.test")] {
        assert_eq!(proxy.ask(ACME, message).why(), (SERVFAIL, Some(0)));
    }
    assert!(backend.seen("over.test").is_empty());
    assert_eq!(proxy.ask(GLOBEX, update("a.test")).rcode(), NOERROR);
    drop(begin_transfer(&proxy, "a.test"));

    backend.close_connections();
    assert_eq!(waiting.reply().unwrap().rcode(), SERVFAIL);
    eventually("its place is free", || {
        proxy.ask(ACME, update("a.test")).rcode() == NOERROR
    });
}

#[test]
fn a_withdrawal_ends_a_transfer_at_once() {
    let backend = primary();
    let granted = rules(&backend);
    let withdrawn = with_acme(&granted, json!({ "allow": { "transfer": ["10.0.0.7"] } }));
    let broken = with_pool(&withdrawn, json!({ "timeout_ms": 0 }));
    let no_route = json!({ "routes": { "a.test": { "action": "refuse" } } });
    let blocked = with_acme(&granted, no_route);
    for (rules, outcome, reason) in [
        (&withdrawn, "applied", "transfer"),
        (&broken, "gated", "gated"),
        (&blocked, "applied", "route_action"),
    ] {
        let proxy = Proxy::start_with(SETTINGS, &granted);
        let mut stream = begin_transfer(&proxy, "a.test");
        eventually("it is behind", || proxy.metric("unsent_bytes", "") > 0);
        proxy.apply(rules, outcome);
        eventually("it has ended, though the client reads nothing", || {
            proxy.metric("queries_total", reason) == 1 && proxy.metric("unsent_bytes", "") == 0
        });
        // Only what the client's own socket held is left.
        let rest = stream.ends().len();
        assert!(rest <= 256 << 10, "{rest} more bytes came");
        let again = proxy.client(Transport::Tcp, ACME).ask(axfr("a.test"));
        assert_ne!(again.rcode(), NOERROR);
        assert_eq!(proxy.ask(ACME, update("b.test")).rcode(), NOERROR);
    }
}

#[test]
fn a_transfer_that_breaks_off_closes_the_clients_connection() {
    let backend = primary();
    let proxy = Proxy::start_with(SETTINGS, &rules(&backend));
    let mut cut = begin_transfer(&proxy, "cut.test");
    cut.reply().unwrap();
    backend.close_connections();
    assert!(cut.ends().is_empty());

    let mut bad = Stream::connect(&proxy.target(Transport::Tcp, ACME));
    let got = bad.write(&axfr("bad.test").frame()).ends();
    assert!(frames(&got).count() <= 1);
    assert_eq!(proxy.metric("queries_total", "no_backend"), 2);
}

#[test]
fn a_transfer_counts_as_one_more_connection() {
    let backend = primary();
    let proxy = Proxy::start_with("limits = { connections_per_tenant = 3 }", &rules(&backend));
    let _transfer = begin_transfer(&proxy, "a.test");
    let mut client = proxy.client(Transport::Tcp, ACME);
    assert_eq!(client.ask("b.test").rcode(), NOERROR);
    assert_eq!(client.ask(axfr("b.test")).why(), (SERVFAIL, Some(0)));
}

#[test]
fn a_transfer_over_doq_is_one_stream() {
    let backend = primary();
    let granted = rules(&backend);
    let proxy = Proxy::start_with(SETTINGS, &granted);
    let Connection::Quic(connection) = proxy.client(Transport::Doq, ACME).0 else {
        unreachable!("it asked for DoQ");
    };
    let begin = || {
        block_on(async {
            let (mut send, receive) = connection.open_bi().await.unwrap();
            send.write_all(&axfr("a.test").frame()).await.unwrap();
            send.finish().unwrap();
            receive
        })
    };
    let whole = block_on(begin().read_to_end(usize::MAX)).unwrap();
    assert_eq!(frames(&whole).count(), MESSAGES);

    let mut second = begin();
    block_on(second.read_exact(&mut [0; 2])).unwrap();
    proxy.cli("gate acme").ok();
    assert!(block_on(second.read_to_end(usize::MAX)).is_err());
    assert_eq!(proxy.metric("queries_total", "gated"), 1);
}

#[test]
fn a_doq_client_that_moves_out_of_allow_may_only_ask() {
    let backend = primary();
    let allow = json!({ "allow": { "update": ["127.0.9.1"] } });
    let proxy = Proxy::start(&with_acme(&rules(&backend), allow));
    let endpoint =
        block_on(async { quinn::Endpoint::client("127.0.9.1:0".parse().unwrap()).unwrap() });
    let connection = block_on(proxy.target(Transport::Doq, ACME).quic(&endpoint)).unwrap();
    let mut client = Client(Connection::Quic(connection));
    assert_eq!(client.ask(update("a.test")).rcode(), NOERROR);
    pause(50);
    let outside = std::net::UdpSocket::bind("127.0.9.2:0").unwrap();
    block_on(async { endpoint.rebind(outside).unwrap() });
    assert_eq!(client.ask("b.test").rcode(), NOERROR);
    assert_eq!(client.ask(update("a.test")).why(), (REFUSED, Some(21)));
    assert_eq!(backend.seen("a.test").len(), 1);
}
