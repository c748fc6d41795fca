//! Every transport goes through one pipeline, so one table holds them all to the same behaviour.

use namegate_core::wire::{flag, rtype};
use namegate_tests::*;

#[test]
fn every_transport_gives_the_same_tenant_acl_gate_limit_and_policy() {
    let main = Backend::start("main");
    let other = Backend::start("other");
    let steer = json!({ "rules": [
        { "suffix": "steered.test", "pool": "other" },
        { "suffix": "blocked.test", "action": "nxdomain" },
        { "suffix": "dropped.test", "action": "drop" },
        { "suffix": "forced.test", "action": "truncate" },
    ] });
    let rules = patched(
        &two_tenants(&main),
        json!({
            "pools": { "other": { "backends": [other.address] } },
            "policies": [{ "name": "steer", "module": "builtin:router", "settings": steer }],
            "tenants": {
                "acme": { "pools": ["other"], "routes": { "gone.test": { "action": "nxdomain" } } },
                "six": { "addresses": ["::1"], "routes": { ".": "main" } },
                "range": { "addresses": ["127.0.2.0/24"], "routes": { "only.test": "main" } },
                "fenced": { "addresses": ["127.0.1.3"], "clients": ["127.0.9.0/24"],
                            "routes": { ".": "main" } },
                "gated": { "addresses": ["127.0.1.4"], "routes": { ".": "main" } },
                "limited": { "addresses": ["127.0.1.5"], "limits": { "qps": 1 },
                             "routes": { ".": "main" } },
            },
        }),
    );
    let proxy = Proxy::start(&rules);
    proxy.cli("gate gated").ok();

    let table = [
        (ACME, "a.test", "main 127.0.1.1 127.0.1.1", None),
        (GLOBEX, "a.test", "main 127.0.1.2 127.0.1.2", None),
        ("::1", "a.test", "main ::1 ::1", None),
        (
            "127.0.2.77",
            "a.only.test",
            "main 127.0.2.77 127.0.2.77",
            None,
        ),
        ("127.0.2.77", "a.test", "REFUSED", Some(20)),
        (NOBODY, "a.test", "REFUSED", Some(18)),
        ("127.0.1.3", "a.test", "REFUSED", Some(18)),
        ("127.0.1.4", "a.test", "SERVFAIL", Some(14)),
        (ACME, "a.gone.test", "NXDOMAIN", Some(15)),
        (ACME, "a.steered.test", "other 127.0.1.1 127.0.1.1", None),
        (GLOBEX, "a.steered.test", "SERVFAIL", Some(0)),
        (ACME, "a.blocked.test", "NXDOMAIN", Some(15)),
    ];
    for transport in TRANSPORTS {
        for (address, name, text, ede) in table {
            let reply = proxy.client(transport, address).ask(name);
            assert_eq!(
                (&*reply.text(), reply.why().1),
                (text, ede),
                "{name} at {address} over {transport}"
            );
        }
        assert_eq!(
            proxy
                .client_from("127.0.9.9", transport, "127.0.1.3")
                .ask("a.test")
                .tenant(),
            "127.0.1.3"
        );
        assert!(
            proxy
                .client(transport, ACME)
                .gets_no_reply(&Query::from("dropped.test").bytes()),
            "{transport}"
        );
        assert_eq!(
            proxy
                .client(transport, ACME)
                .ask("forced.test")
                .has(flag::TC),
            transport == Transport::Udp
        );

        let mut limited = proxy.client(transport, "127.0.1.5");
        let refused = (0..10)
            .filter(|_| limited.ask("a.test").why() == (REFUSED, Some(0)))
            .count();
        assert!(refused > 0, "{transport}");
        // No reply shows that the dropped query's worker has got to it.
        let counted = || proxy.metric("queries_total", &transport.to_string());
        let asked = table.len() as u64 + 13;
        eventually("each is counted", || counted() >= asked);
        assert_eq!(counted(), asked, "each is counted once");
    }
}

#[test]
fn a_withdrawal_holds_on_connections_that_were_open() {
    let backend = Backend::start("main");
    let rules = two_tenants(&backend);
    let proxy = Proxy::start(&rules);
    let mut clients = TRANSPORTS.map(|transport| proxy.client(transport, ACME));
    for client in &mut clients {
        assert_eq!(client.ask("a.test").tenant(), ACME);
    }

    proxy.apply(
        &patched(
            &rules,
            json!({ "tenants": { "acme": { "clients": ["10.0.0.0/8"] } } }),
        ),
        "applied",
    );
    for client in &mut clients {
        assert_eq!(client.ask("a.test").why(), (REFUSED, Some(18)));
    }
}

#[test]
fn replies_leave_from_the_address_asked_on_every_kind_of_socket() {
    let backend = Backend::start("main");
    for address in ["0.0.0.0:0", "[::]:0"] {
        let proxy = Proxy::start_with(
            &format!("listen = [{{ address = '{address}' }}]"),
            &two_tenants(&backend),
        );
        let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        for tenant in [ACME, GLOBEX, NOBODY] {
            let asked = proxy.target(Transport::Udp, tenant).address;
            socket
                .send_to(&Query::from("a.test").bytes(), asked)
                .unwrap();
            assert_eq!(socket.recv_from(&mut [0; 512]).unwrap().1, asked);
        }
    }
    let proxy = Proxy::start_with(
        "listen = [{ address = '127.0.1.2:0' }]",
        &two_tenants(&backend),
    );
    assert_eq!(proxy.ask(GLOBEX, "a.test").tenant(), GLOBEX);
}

#[test]
fn the_readiness_name_is_answered_to_this_host_and_not_counted() {
    let backend = Backend::start("main");
    let proxy = Proxy::start(&patched(&two_tenants(&backend), json!({ "version": 7 })));
    for transport in TRANSPORTS {
        assert_eq!(
            proxy
                .client(transport, NOBODY)
                .ask(Query::from("Ready.Namegate").class(3))
                .text(),
            "version=7"
        );
    }
    assert_eq!(proxy.metric("queries_total", ""), 0);
}

#[test]
fn replies_that_leave_together_arrive_apart_and_from_their_own_addresses() {
    let backend = Backend::start("main");
    let cached = json!({ "pools": { "main": {
        "cache": true, "identity": "edns", "transport": "udp", "edns": { "code": 65431, "key": "k" }
    } } });
    let proxy = Proxy::prepare(
        "keys = { k = 'edns.key' }",
        &patched(&two_tenants(&backend), cached),
    );
    proxy.write("edns.key", "-");
    let mut proxy = proxy.started();
    let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let query = |id: u16| {
        (
            [ACME, GLOBEX][usize::from(id / 7 % 2)],
            format!(
                "{}.test.",
                "a".repeat([9, 9, 9, 3, 3, 20][usize::from(id % 6)])
            ),
        )
    };
    for _ in ["misses", "hits"] {
        // While it is stopped they pile up, and so it reads them as one batch.
        proxy.process().signal(Signal::STOP);
        for (id, (tenant, name)) in (0..100).map(|id| (id, query(id))) {
            socket
                .send_to(
                    &Query::from(name).id(id).bytes(),
                    proxy.target(Transport::Udp, tenant).address,
                )
                .unwrap();
        }
        proxy.process().signal(Signal::CONT);
        let mut unanswered: std::collections::BTreeSet<u16> = (0..100).collect();
        while !unanswered.is_empty() {
            let mut bytes = [0; 4096];
            let (length, from) = socket.recv_from(&mut bytes).unwrap();
            let reply = Reply::new(bytes[..length].into());
            let (tenant, name) = query(unanswered.take(&reply.view().id()).unwrap());
            assert_eq!(
                [
                    from.ip().to_string(),
                    reply.tenant(),
                    reply.message.queries[0].name.to_string()
                ],
                [tenant.into(), format!("-{tenant}"), name]
            );
        }
    }
}

#[test]
fn a_reply_that_the_interface_cannot_carry_is_truncated() {
    let records: Vec<String> = (0..50).map(|n| format!("big.test A 10.0.0.{n}")).collect();
    let policy =
        json!({ "name": "local", "module": "builtin:records", "settings": { "records": records } });
    let mut proxy = Proxy::prepare(
        "listen = [{ address = '0.0.0.0:53' }]",
        &json!({ "tenants": { "acme": { "addresses": [ACME], "policies": [policy] } } }),
    );
    let network = Namespace::new(
        &proxy.path(""),
        "ip link set lo mtu 600; echo big.test A >queries",
    );
    proxy.launch(&mut network.command("exec namegate run"));
    assert_has(
        &network.run(&format!("dig @{ACME} big.test")),
        &["Truncated, retrying in TCP", "ANSWER: 50"],
    );
    assert_has(
        &network.run(&format!("dnsperf -e -s {ACME} -d queries -n 100")),
        &["NOERROR 100 "],
    );
}

#[test]
fn a_connection_is_not_idle_while_its_query_waits_for_a_backend() {
    let backend = Backend::start("main");
    let patient = json!({ "pools": { "main": { "timeout_ms": 15000 } } });
    let rules = patched(&two_tenants(&backend), patient);
    // Long enough that a stalled machine does not miss the keep-alives of QUIC.
    let proxy = Proxy::start_with("limits = { idle_timeout_ms = 3000 }", &rules);
    let query = &Query::from("slow-7500.test").bytes();
    let targets = TRANSPORTS.map(|transport| proxy.target(transport, ACME));
    let tenants = std::thread::scope(|scope| {
        let clients = targets
            .each_ref()
            .map(|target| scope.spawn(move || Client::connect(target).send(query, PATIENCE / 3)));
        clients.map(|client| client.join().unwrap().map(|reply| reply.tenant()))
    });
    assert_eq!(tenants, TRANSPORTS.map(|_| Some(ACME.to_owned())));
}

/// Two links both have the address fe80::53, and `listener` is the address to listen on.
fn link_local_clients_are_served(listener: &str, links: &[u32]) {
    let records = json!({ "records": ["a.test A 192.0.2.1"] });
    let policy = json!({ "name": "local", "module": "builtin:records", "settings": records });
    let tenant = json!({
        "addresses": ["fe80::53", "fd00:53::53"],
        "clients": ["fd00::/16", "fe80::/64"],
        "policies": [policy],
    });
    let settings = format!(
        "listen = [{{ address = '[{listener}]:53' }}, \
         {{ address = '[{listener}]:853', protocols = ['doq'] }}]"
    );
    let mut proxy = Proxy::prepare(&settings, &json!({ "tenants": { "acme": tenant } }));
    let node = Namespace::new(&proxy.path(""), "ip addr add fd00:53::53 dev lo");
    let workloads = [7, 8].map(|n| {
        let workload = node.child("");
        node.run(&format!(
            "ip link add link{n} index {n} up type veth peer name eth0 index 20 netns {}
             ip addr add fe80::53/64 dev link{n} nodad
             ip addr add fd00:{n}::1/64 dev link{n} nodad",
            workload.id()
        ));
        workload.run(&format!(
            "ip link set eth0 addrgenmode none; ip link set eth0 up
             ip addr add fe80::2/64 dev eth0 nodad
             ip addr add fd00:{n}::2/64 dev eth0 nodad
             ip -6 route add default via fe80::53 dev eth0"
        ));
        (n, workload)
    });
    proxy.launch(&mut node.command("exec namegate run"));
    eventually("it has probed its listeners", || proxy.is_ok("/servingz"));

    let mut failed = Vec::new();
    for (n, workload) in workloads.iter().filter(|(n, _)| links.contains(n)) {
        let global = format!("fd00:{n}::2");
        let mut pairs = vec![
            ("fe80::2%eth0", "fe80::53%eth0"),
            (&global, "fe80::53%eth0"),
        ];
        if listener == "::" {
            pairs.push(("fe80::2%eth0", "fd00:53::53"));
        }
        for (source, server) in pairs {
            for transport in ["+tcp", "+notcp", "+quic"] {
                let query =
                    format!("kdig +retry=0 +timeout=4 {transport} -b {source} @{server} a.test");
                if !workload
                    .run(&format!("{query} 2>&1 || true"))
                    .contains("192.0.2.1")
                {
                    failed.push(format!("link{n}: {query}"));
                }
            }
        }
    }
    assert!(failed.is_empty(), "{failed:#?}");
}

#[test]
fn a_wildcard_listener_serves_link_local_addresses_and_clients() {
    link_local_clients_are_served("::", &[7, 8]);
}

#[test]
fn a_link_local_listener_serves_its_link() {
    link_local_clients_are_served("fe80::53%8", &[8]);
}

#[test]
fn a_link_local_listener_must_name_its_interface() {
    let rules = json!({ "tenants": {} });
    let proxy = Proxy::prepare("listen = [{ address = '[fe80::53]:53' }]", &rules);
    let network = Namespace::new(&proxy.path(""), "");
    let said = network.run("! namegate run 2>&1");
    assert_has(&said, &["needs its interface's index"]);
}

#[test]
fn a_backend_datagram_that_does_not_fit_is_retried_over_tcp() {
    let backend = Backend::start("main");
    backend.behave(|seen| {
        let count = seen.name.split('.').next().unwrap().parse().unwrap_or(0);
        let records = vec![Seen::record(rtype::TXT, 300, &[87; 88]); count];
        Act::Reply(seen.reply(NOERROR, [&records, &[]], &[]))
    });
    let over_udp =
        json!({ "pools": { "main": { "identity": "none", "transport": "udp", "cache": true } } });
    let proxy = Proxy::start(&patched(&two_tenants(&backend), over_udp));
    // Each record has 100 bytes.
    for (count, retries) in [(46, 0), (48, 1), (600, 2)] {
        let name = format!("{count}.test");
        let reply = proxy.ask(ACME, &name);
        assert_eq!((reply.rcode(), reply.has(flag::TC)), (NOERROR, true));
        assert_eq!(proxy.metric("backend_retries_total", "truncated"), retries);
        let whole = proxy.client(Transport::Tcp, ACME).ask(&name);
        assert_eq!(whole.message.answers.len(), count);
    }
}
