//! A bad neighbour costs a quiet tenant no query. The cases that need no socket are in the
//! simulation, and the benchmark has each at full size.

use std::io::{Read, Write};
use std::net::Shutdown;

use namegate_tests::*;

#[test]
fn a_tenant_gets_one_turn_however_many_connections_it_has() {
    let backend = Backend::start("main");
    let change = json!({ "tenants": { "acme": { "limits": { "qps": 100 } } } });
    let mut proxy = Proxy::start_with("workers = 1", &patched(&two_tenants(&backend), change));
    let flood = Query::from("a.test").frame().repeat(1000);
    let mut streams =
        Vec::from_iter((0..200).map(|_| Stream::connect(&proxy.target(Transport::Tcp, ACME))));
    let mut quiet =
        [Transport::Udp, Transport::Tcp].map(|transport| proxy.client(transport, GLOBEX));

    proxy.process().signal(Signal::STOP);
    for stream in &mut streams {
        stream.0.write_all(&flood).unwrap();
        stream.0.shutdown(Shutdown::Write).unwrap();
    }
    proxy.process().signal(Signal::CONT);
    for client in &mut quiet {
        assert_eq!(client.ask("a.test").tenant(), GLOBEX);
    }
    // What counts is how much of the flood went first, and not how long that took.
    assert!(proxy.metric("queries_total", "rate_limit") < 100_000);
    for stream in &mut streams {
        let mut replies = Vec::new();
        stream.0.read_to_end(&mut replies).unwrap();
        assert_eq!(namegate_core::wire::frames(&replies).count(), 1000);
    }
}

#[test]
fn the_tenant_that_breaks_a_platform_policy_pays_for_its_restart() {
    let backend = Backend::start("main");
    let policy = patched(
        &misbehaving("shared"),
        json!({ "settings": { "start_mb": 12 } }),
    );
    let rules = patched(&two_tenants(&backend), json!({ "policies": [policy] }));
    let proxy = Proxy::start_with("workers = 1", &rules);
    let mut quiet = proxy.client(Transport::Udp, GLOBEX);
    for _ in 0..60 {
        assert_eq!(proxy.ask(ACME, "panic.test").rcode(), SERVFAIL);
        assert_eq!(quiet.ask("a.test").tenant(), GLOBEX);
    }
    assert!(proxy.metric("policy_failures_total", "budget") > 0);
}

/// The proxy has 10.7.0.1, and its clients all the rest of 10.7.0.0/24. Only 10.7.0.2 answers ARP.
fn across_a_veth(tenant: Value) -> (Proxy, Namespace, Namespace) {
    let tenant = patched(
        &tenant,
        json!({ "addresses": ["10.7.0.1"], "routes": { ".": { "action": "nxdomain" } } }),
    );
    let listen = "workers = 1\nlisten = [
        { address = '[::]:53' },
        { address = '[::]:853', protocols = ['doq', 'dot'] },
        { address = '[::]:443', protocols = ['doh'] },
    ]";
    let mut proxy = Proxy::prepare(listen, &json!({ "tenants": { "acme": tenant } }));
    let host = Namespace::new(&proxy.path(""), "");
    let clients = host.child("");
    host.run(&format!(
        "ip link add near type veth peer name far netns {}
        ip address add 10.7.0.1/24 dev near
        ip link set near up
        echo 30000 >/proc/sys/net/ipv4/neigh/near/retrans_time_ms",
        clients.id()
    ));
    clients.run(
        "ip address add 10.7.0.2/24 dev far
        ip link set far up
        ip route add local 10.7.0.128/25 dev lo
        echo 1 >/proc/sys/net/ipv4/conf/far/arp_ignore
        echo 2 >/proc/sys/net/ipv4/conf/far/arp_announce",
    );
    proxy.launch(&mut host.command("exec namegate run"));
    (proxy, host, clients)
}

#[test]
fn clients_that_do_not_answer_arp_cost_no_other_client_a_reply() {
    let (proxy, _host, clients) = across_a_veth(json!({}));
    proxy.write("queries", "a.test A\n");
    clients.run(
        "for host in $(seq 128 191); do
            dnsperf -s 10.7.0.1 -a 10.7.0.$host -d queries -n 250 -q 250 -Q 250 -t 0.1 >/dev/null &
        done; wait",
    );
    assert!(proxy.metric("queries_total", "route_action") > 1000);
    for client in ["dig +tries=1", "kdig +quic"] {
        assert_has(
            &clients.run(&format!("{client} @10.7.0.1 a.test")),
            &["NXDOMAIN"],
        );
    }
    assert_eq!(proxy.metric("unsent_replies_total", ""), 0);
}

#[test]
fn a_client_of_no_tenant_is_turned_away_before_a_handshake() {
    let (proxy, _host, clients) = across_a_veth(json!({ "clients": ["10.8.0.0/16"] }));
    for client in ["+tls", "+https", "+quic"] {
        let ran = run(&mut clients.command(&format!(
            "kdig {client} +retry=0 +timeout=2 @10.7.0.1 a.test"
        )));
        assert!(!ran.stdout.contains("REFUSED"), "{ran:?}");
    }
    assert!(proxy.metric("clients_shed_total", "no_tenant") >= 3);
    assert_has(&clients.run("dig +tcp @10.7.0.1 a.test"), &["REFUSED"]);
    assert!(proxy.is_ok("/servingz"));
}

#[test]
fn connections_that_take_turns_leave_no_port_waiting() {
    let backend = Backend::start("main");
    let change = json!({ "pools": { "main": { "max_connections": 1 } } });
    let proxy = Proxy::start_with("workers = 1", &patched(&two_tenants(&backend), change));
    let targets = [ACME, GLOBEX].map(|address| proxy.target(Transport::Udp, address));
    let load = Load::start(targets, "slow-60.test");
    assert_eq!(load.results().len(), 2);
    assert!(proxy.metric("backend_connections_closed_total", "retired") >= 5);
    let filter = [
        "-Htn",
        "state",
        "time-wait",
        "dst",
        &backend.address.to_string(),
    ];
    assert_eq!(run(std::process::Command::new("ss").args(filter)).ok(), "");
}
