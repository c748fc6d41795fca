//! What the probes find, and how operators are told: `health.name`, loops, backends set aside.

use std::net::{SocketAddr, UdpSocket};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};
use std::time::Duration;

use namegate_model::KEYED_CODE;
use namegate_tests::*;

const LOOP_PROBE: &str = "namegate-loop-";

fn with_pool(backend: &Backend, pool: Value) -> Value {
    patched(&two_tenants(backend), json!({ "pools": { "main": pool } }))
}

fn main_pool(proxy: &Proxy) -> Value {
    let status = proxy.get("/v1/status");
    let mut pools = status["pools"].as_array().unwrap().iter();
    pools.find(|pool| pool["name"] == "main").unwrap().clone()
}

fn loop_probes(backend: &Backend) -> Vec<Seen> {
    let mut seen = backend.seen("");
    seen.retain(|it| it.name.starts_with(LOOP_PROBE));
    seen
}

/// Passes a query on, as a forwarder would, but in capitals.
fn forward(seen: &Seen, tenant: &str, port: u16) -> Act {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket
        .set_read_timeout(Some(Duration::from_millis(200)))
        .unwrap();
    let name = 12..12 + seen.view().name().len();
    let mut query = seen.bytes.clone();
    query[name.clone()].make_ascii_uppercase();
    let mut reply = vec![0; 2000];
    let sent = socket.send_to(&query, (tenant, port));
    let Ok(length) = sent.and_then(|_| socket.recv(&mut reply)) else {
        return seen.code(SERVFAIL);
    };
    reply.truncate(length);
    reply[name.clone()].copy_from_slice(&seen.bytes[name]);
    Act::Reply(reply)
}

#[test]
fn a_backend_that_answers_health_name_is_alive_whatever_it_does_with_the_root() {
    let option = json!({ "code": KEYED_CODE, "key": "key" });
    let ignore: fn(&Seen) -> Act = |_| Act::Ignore;
    let cases = [
        (json!({ "identity": "proxy-tenant" }), ignore),
        (json!({ "identity": "proxy-exact" }), |_| Act::Close),
        (json!({ "identity": "edns", "edns": option }), |it| {
            it.code(SERVFAIL)
        }),
        (json!({ "identity": "none", "transport": "udp" }), ignore),
    ];
    for (pool, on_root) in cases {
        let backend = Backend::start("main");
        let needs_tenant = pool["identity"] != "none";
        backend.behave(move |seen| {
            let has_tenant = seen.addresses().is_some() || seen.option(KEYED_CODE).is_some();
            let has_rd = seen.bytes[2] & 1 != 0;
            if seen.name == "." {
                on_root(seen)
            } else if has_rd && has_tenant == needs_tenant {
                seen.as_named()
            } else {
                seen.code(REFUSED)
            }
        });
        let pool = patched(&pool, json!({ "health": { "name": "up.test" } }));
        let proxy = Proxy::prepare("keys = { key = 'edns.key' }", &with_pool(&backend, pool));
        proxy.write("edns.key", "secret");
        let proxy = proxy.started();
        eventually("it is alive", || {
            main_pool(&proxy)["backends"][0]["state"] == "alive"
        });
    }
}

#[test]
fn a_backend_that_fails_health_name_is_still_judged_by_the_root() {
    let backend = Backend::start("main");
    let health = json!({ "health": { "name": "silent.test", "fall": 1 } });
    let proxy = Proxy::start(&with_pool(&backend, health));
    let state = || main_pool(&proxy)["backends"][0]["state"].clone();
    eventually("it is alive", || state() == "alive");
    backend.behave(|_| Act::Ignore);
    eventually("it is dead", || state() == "dead");
}

#[test]
fn a_backend_that_ignores_the_root_pins_no_stale_answer() {
    for (health, zone) in [
        (json!({ "name": "up.test" }), "."),
        (json!({}), "test"),
        (json!({}), "."),
    ] {
        let backend = Backend::start("main");
        backend.behave(|seen| match &*seen.name {
            "." => Act::Ignore,
            _ => seen.as_named(),
        });
        let proxy = Proxy::start(&json!({
            "pools": { "main": { "backends": [backend.address], "cache": true, "health": health } },
            "tenants": { "acme": { "addresses": [ACME], "routes": { zone: "main" } } },
        }));
        eventually("it has been probed", || {
            main_pool(&proxy)["backends"][0]["state"] != "unknown"
        });
        for _ in 0..3 {
            assert_eq!(proxy.ask(ACME, "ttl-1.test").rcode(), NOERROR);
            pause(1100);
        }
        assert_eq!(proxy.metric("queries_total", "stale"), 0, "{health}");
    }
}

#[test]
fn two_proxies_that_point_at_each_other_name_the_loop_and_fall_quiet() {
    let with_header = "listen = [{ address = '127.0.0.1:0', proxy_from = ['127.0.0.0/8'] }]";
    for (settings, host, pool) in [
        ("", ACME, json!({ "identity": "none", "transport": "udp" })),
        ("", ACME, json!({ "identity": "none", "cache": true })),
        (
            with_header,
            "127.0.0.1",
            json!({ "identity": "proxy-tenant" }),
        ),
    ] {
        let backend = Backend::start("main");
        let nodes = [0, 1].map(|_| Proxy::start_with(settings, &two_tenants(&backend)));
        let transport = if pool["transport"] == "udp" {
            Transport::Udp
        } else {
            Transport::Tcp
        };
        let address = |index: usize| nodes[index].target(transport, host).address;
        for (index, node) in nodes.iter().enumerate() {
            let pool = patched(&pool, json!({ "backends": [address(1 - index)] }));
            let rules = with_pool(&backend, pool).to_string();
            assert_eq!(node.http("PUT", "/v1/rules", rules).0, 200);
        }
        for (index, node) in nodes.iter().enumerate() {
            let named = format!("forwarding loop: {} sends", address(1 - index));
            eventually("/readyz names the loop", || {
                node.http("GET", "/readyz", "")
                    .1
                    .to_string()
                    .contains(&named)
            });
            assert_has(&node.cli("status").stdout, &[&named, "as tenant acme"]);
            eventually("it is logged", || node.log().contains(&named));
        }
        // A loop that nothing stops never leaves a moment without a query in flight.
        eventually("nothing goes round any more", || {
            let before = nodes[0].metric("backend_queries_total", "");
            pause(200);
            nodes[0].metric("backend_queries_total", "") == before
        });

        let mended = with_pool(&backend, pool);
        assert_eq!(nodes[1].http("PUT", "/v1/rules", mended.to_string()).0, 200);
        eventually("the loop is gone", || {
            nodes[0].is_ok("/readyz") && main_pool(&nodes[0])["degraded"] == false
        });
    }
}

#[test]
fn a_loop_through_unbound_is_named_and_its_own_names_still_resolve() {
    let address = SocketAddr::from(([127, 0, 0, 1], free_port()));
    let mut proxy = Proxy::start(&json!({
        "pools": { "main": { "backends": [address], "identity": "none" } },
        "tenants": { "acme": { "addresses": [ACME], "routes": { ".": "main" } } },
    }));
    let config = format!(
        "server:\n interface: 127.0.0.1@{}\n username: \"\"\n chroot: \"\"\n pidfile: \"\"\n \
         use-syslog: no\n do-not-query-localhost: no\n use-caps-for-id: yes\n \
         module-config: iterator\n local-data: \"db.acme.example. 60 A 10.1.0.5\"\n\
         forward-zone:\n name: \".\"\n forward-addr: {ACME}@{}\n",
        address.port(),
        proxy.port(Transport::Udp),
    );
    proxy.write("unbound.conf", config);
    let _unbound = proxy.spawn(Command::new("unbound").args(["-d", "-c", "unbound.conf"]));
    let named = format!("forwarding loop: {address} sends");
    eventually("/readyz names the loop", || {
        proxy
            .http("GET", "/readyz", "")
            .1
            .to_string()
            .contains(&named)
    });
    assert_eq!(proxy.ask(ACME, "db.acme.example A").rcode(), NOERROR);
}

#[test]
fn only_a_probe_that_would_go_round_again_is_a_loop() {
    let private = Backend::start("private");
    let public = Backend::start("public");
    let rules = json!({
        "pools": {
            "main": { "backends": [private.address] },
            "public": { "backends": [public.address] },
        },
        "tenants": {
            "acme": { "addresses": [ACME], "routes": { "acme.test": "main", ".": "public" } },
            "globex": { "addresses": [GLOBEX], "routes": { "acme.test": "main" } },
            "other": { "addresses": [NOBODY], "routes": { ".": "public" } },
        },
    });
    let proxy = Proxy::start(&rules);
    let port = proxy.port(Transport::Udp);
    // The pool fails, so it is searched. `onward` says where a tenant's probes are sent.
    let send_probes = |onward: fn(&str) -> Option<&'static str>| {
        private.behave(move |seen| {
            let tenant = seen.addresses().map(|(_, it)| it.ip().to_string());
            match tenant.and_then(|tenant| onward(&tenant)) {
                Some(to) if seen.name.starts_with(LOOP_PROBE) => forward(seen, to, port),
                _ => seen.code(REFUSED),
            }
        });
        let before = loop_probes(&private).len();
        eventually("two rounds of probes", || {
            loop_probes(&private).len() > before + 4
        });
        main_pool(&proxy)["backends"][0]["loops"].to_string()
    };
    assert_eq!(send_probes(|_| Some(NOBODY)), "[]", "to another pool");
    assert!(!loop_probes(&public).is_empty());
    let as_globex = |tenant: &str| (tenant == ACME).then_some(GLOBEX);
    assert_eq!(send_probes(as_globex), "[]", "as another tenant");
    let swapped = |tenant: &str| Some(if tenant == ACME { GLOBEX } else { ACME });
    send_probes(swapped);
    eventually("the longer loop is named", || {
        main_pool(&proxy)["reason"]
            .to_string()
            .contains("as tenant acme and globex")
    });
}

#[test]
fn a_client_cannot_fake_a_loop() {
    let backend = Backend::start("main");
    let rules = with_pool(&backend, json!({ "identity": "none", "transport": "tcp" }));
    let port = Arc::new(AtomicU16::new(0));
    let known_port = port.clone();
    // While each probe is under way, a client replays the last one and guesses another.
    let earlier = parking_lot::Mutex::new(Vec::<Seen>::new());
    backend.behave(move |seen| {
        let mut earlier = earlier.lock();
        let is_new = earlier
            .iter()
            .all(|it| !it.name.eq_ignore_ascii_case(&seen.name));
        if is_new && seen.name.starts_with(LOOP_PROBE) && !seen.name.contains("0000000000") {
            let guess = Query::from("namegate-loop-0000000000000000").bytes();
            let replay = earlier.last().map(|it| it.bytes.clone());
            let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
            for query in replay.into_iter().chain([guess]) {
                let _ = socket.send_to(&query, (ACME, known_port.load(SeqCst)));
            }
            earlier.push(seen.clone());
            return Act::Later(200, vec![seen.reply(REFUSED, [&[], &[]], &[])]);
        }
        seen.code(REFUSED)
    });
    let proxy = Proxy::start(&rules);
    port.store(proxy.port(Transport::Udp), SeqCst);
    eventually("three guesses reach the backend", || {
        backend.seen("-0000000000000000").len() >= 3
    });
    assert_eq!(main_pool(&proxy)["backends"][0]["loops"], json!([]));
    assert_eq!(proxy.metric("queries_total", "forwarding_loop"), 0);
}

#[test]
fn a_backend_that_is_set_aside_is_named_until_it_returns() {
    let good = Backend::start("good");
    let bad = Backend::start("bad");
    bad.behave(|seen| seen.code(REFUSED));
    let backends = json!({ "backends": [good.address, bad.address] });
    let mut rules = with_pool(&good, backends);
    // These come first, and would take all the room in `top` and in the metric.
    for n in 0..30 {
        rules["pools"][format!("a{n}")] = json!({ "backends": [good.address] });
    }
    let proxy = Proxy::start(&rules);
    eventually("it is verified", || {
        main_pool(&proxy)["state"] == "verified"
    });
    let ask_and_look = || {
        assert_eq!(proxy.ask(ACME, "a.test").rcode(), NOERROR);
        main_pool(&proxy)
    };
    eventually("it is set aside", || ask_and_look()["degraded"] == true);
    let pool = main_pool(&proxy);
    assert_eq!(pool["backends"][0]["set_aside"], Value::Null);
    assert_eq!(
        pool["backends"][1]["set_aside"],
        json!({ "reason": "errors", "all_tenants": false, "tenants": 1 })
    );
    let address = bad.address.to_string();
    for command in ["status", "top --interval 0.1"] {
        let text = proxy.cli(command).stdout;
        assert_has(&text, &["main: verified, but DEGRADED"]);
        let line = text.lines().find(|line| line.contains(&address)).unwrap();
        assert_has(line, &["SET ASIDE for 1 tenant: it fails queries"]);
    }
    assert_eq!(proxy.metric("backend_set_aside", &address), 1);
    assert_eq!(proxy.metric("backend_set_aside", ""), 1);
    let is_logged = |message: &str| {
        let log = proxy.log();
        log.lines()
            .any(|it| it.contains(message) && it.contains(&address))
    };
    eventually("it is logged", || is_logged("backend set aside"));

    bad.behave(Seen::as_named);
    eventually("it returns", || ask_and_look()["degraded"] == false);
    assert_eq!(proxy.metric("backend_set_aside", ""), 0);
    eventually("that is logged", || is_logged("no longer set aside"));
}
