//! Real servers and clients, with the files in config/ as they stand. Each test has a network of
//! its own.

use std::process::Command;

use namegate_tests::*;

const LISTENERS: &str = "listen = [
    { address = '[::]:53' },
    { address = '[::]:853', protocols = ['doq', 'dot'] },
    { address = '[::]:443', protocols = ['doh'] },
    { address = '127.0.0.1:5353', proxy_from = ['127.0.0.1'] },
]";

/// The proxy, not yet started, among copies of config/backends.
fn prepare(settings: &str, setup: &str) -> (Proxy, Namespace) {
    let proxy = Proxy::prepare(
        &format!("{LISTENERS}\nrules = 'rules.toml'\n{settings}"),
        &json!({}),
    );
    run(Command::new("cp")
        .arg("-r")
        .arg(repository("config/backends/."))
        .arg(proxy.path("")))
    .ok();
    let network = Namespace::new(&proxy.path(""), setup);
    (proxy, network)
}

fn start(proxy: &mut Proxy, network: &Namespace) {
    proxy.launch(&mut network.command("exec namegate run"));
    eventually("it is ready", || proxy.is_ok("/readyz"));
}

fn gives_each_tenant_its_own_answer(server: &str) {
    let (mut proxy, network) = prepare("", "");
    let _server = network.spawn("server", server);
    start(&mut proxy, &network);
    for client in ["dig", "dig +tcp", "kdig +quic", "kdig +tls", "kdig +https"] {
        let ask = |address| network.run(&format!("{client} @{address} db.internal"));
        assert_has(&ask(ACME), &["NOERROR", "10.1.0.5"]);
        assert_has(&ask(GLOBEX), &["NOERROR", "10.2.0.5"]);
        assert_has(&ask(NOBODY), &["REFUSED"]);
    }
    // Some servers close the connection on each of these, if they ever see one.
    for odd in [
        "+opcode=15",
        "+tcflag",
        "+header-only",
        "+opcode=notify",
        "+edns=1 +noednsneg",
    ] {
        assert!(
            !network
                .run(&format!("dig @{ACME} db.internal {odd}"))
                .contains("NOERROR"),
            "{odd}"
        );
    }
    proxy.write("queries", "db.internal A\n");
    let report = network.run(&format!("dnsperf -s {GLOBEX} -d queries -n 2000 -q 50"));
    assert_has(&report, &["NOERROR 2000 (100.00%)"]);
    assert_eq!(proxy.metric("backend_retries_total", "closed"), 0);

    // The same with a header on each datagram. The long query must go over TCP.
    let rules = read(proxy.path("rules.toml"));
    proxy.write(
        "udp.toml",
        rules.replace("[pools.private]", "[pools.private]\ntransport = 'udp'"),
    );
    proxy.cli("apply udp.toml").ok();
    eventually("it is ready again", || proxy.is_ok("/readyz"));
    let opened = || proxy.metric("backend_connections_opened_total", "");
    let opened_before = opened();
    let long = format!("+ednsopt=65001:{}", "00".repeat(500));
    for options in ["", "+noedns", &long] {
        assert_eq!(opened(), opened_before);
        for (address, answer) in [(ACME, "10.1.0.5\n"), (GLOBEX, "10.2.0.5\n")] {
            assert_eq!(
                network.run(&format!("dig +short @{address} db.internal {options}")),
                answer
            );
        }
    }
    assert!(opened() > opened_before);
    let report = network.run(&format!("dnsperf -s {GLOBEX} -d queries -n 2000 -q 50"));
    assert_has(&report, &["NOERROR 2000 (100.00%)"]);
}

#[test]
fn unbound() {
    gives_each_tenant_its_own_answer("unbound -d -c unbound.conf");
}

#[test]
fn powerdns_authoritative() {
    gives_each_tenant_its_own_answer("pdns_server --config-dir=.");
}

#[test]
fn powerdns_recursor() {
    gives_each_tenant_its_own_answer("pdns_recursor --config-dir=.");
}

#[test]
fn bind() {
    let root = provided("NAMEGATE_TRIXIE");
    let inside = format!(
        "mount --bind . {root}/mnt; exec chroot {root} env -C /mnt named -g -n 1 -c named.conf"
    );
    gives_each_tenant_its_own_answer(&format!("sh -ec '{inside}'"));
}

#[test]
fn haproxy_in_front_and_dnstap_behind() {
    let (mut proxy, network) = prepare(
        "dnstap = { file = 'queries.tap', tenants = ['globex'] }",
        "",
    );
    let _unbound = network.spawn("unbound", "unbound -d -c unbound.conf");
    let _haproxy = network.spawn(
        "haproxy",
        &format!(
            "haproxy -n 100 -f {}",
            repository("config/haproxy.cfg").display()
        ),
    );
    start(&mut proxy, &network);
    eventually("HAProxy listens", || {
        network.run("ss -ltn").contains(":5300")
    });
    for (address, answer) in [(ACME, "10.1.0.5\n"), (GLOBEX, "10.2.0.5\n")] {
        assert_eq!(
            network.run(&format!(
                "dig +short +tcp -b 127.0.7.7 -p 5300 @{address} db.internal"
            )),
            answer
        );
    }
    proxy.process().signal(Signal::TERM);
    assert_eq!(proxy.process().wait(), 0);

    let entries = network.run("dnstap-read -p queries.tap");
    assert_has(
        &entries,
        &[
            " CQ 127.0.7.7:",
            " CR 127.0.7.7:",
            "127.0.1.2:5300 TCP",
            "db.internal/IN/A",
            "10.2.0.5",
        ],
    );
    assert!(
        !entries.contains("10.1.0.5"),
        "only the chosen tenant is logged"
    );
}

#[test]
fn haproxy_may_add_a_checksum() {
    let (mut proxy, network) = prepare("", "");
    let config = read(repository("config/haproxy.cfg"));
    let with_checksum = "send-proxy-v2 proxy-v2-options crc32c source";
    let config = config.replace("send-proxy-v2 source", with_checksum);
    assert_has(&config, &[with_checksum]);
    proxy.write("haproxy.cfg", config);
    let _unbound = network.spawn("unbound", "unbound -d -c unbound.conf");
    let _haproxy = network.spawn("haproxy", "haproxy -n 100 -f haproxy.cfg");
    start(&mut proxy, &network);
    eventually("HAProxy listens", || {
        network.run("ss -ltn").contains(":5300")
    });
    let answer = network.run(&format!("dig +short +tcp -p 5300 @{ACME} db.internal"));
    assert_eq!(answer, "10.1.0.5\n");
}

#[test]
fn workloads_resolve_three_classes_of_name_and_only_as_their_own_tenant() {
    let setup = "ip -6 route add local fd53::/64 dev lo
                 sed -i 's|127.0.1.\\([12]\\)/32|fd53::\\1/128|' unbound.conf
        sed -i 's|^server:|&\\n    access-control: fd53::/64 allow|' unbound.conf";
    let (mut proxy, node) = prepare("", setup);
    proxy.write("rules.toml", read(repository("config/network/rules.toml")));
    let stand_in = |name: &str, port, zone, record| {
        let lines = format!(
            "interface: 127.0.0.1@{port}\nlocal-zone: '{zone}' static\nlocal-data: '{record}'"
        );
        proxy.write(
            name,
            format!("server:\nusername: ''\nchroot: ''\npidfile: ''\nuse-syslog: no\n{lines}\n")
                .replace('\'', "\""),
        );
        node.spawn(name, &format!("unbound -d -c {name}"))
    };
    let _servers = [
        node.spawn("private", "unbound -d -c unbound.conf"),
        stand_in(
            "platform",
            5302,
            "platform.test",
            "api.platform.test A 10.0.0.80",
        ),
        stand_in("public", 5303, ".", "www.example A 192.0.2.80"),
    ];
    start(&mut proxy, &node);

    let [acme, globex] = [1, 2].map(|n| {
        let files = format!(
            "echo 'nameserver fd53::{n}\noptions timeout:3 attempts:1' >resolv{n}
             echo 'hosts: dns' >nsswitch"
        );
        let workload = node.child(&format!(
            "{files}; mount --bind resolv{n} /etc/resolv.conf
             mount --bind nsswitch /etc/nsswitch.conf"
        ));
        node.run(&format!(
            "ip link add tenant{n} up type veth peer name eth0 netns {}
             ip addr add fd00:{n}::1/64 dev tenant{n} nodad",
            workload.id()
        ));
        workload.run(&format!(
            "ip link set eth0 up; ip addr add fd00:{n}::2/64 dev eth0 nodad
             ip -6 route add default via fd00:{n}::1"
        ));
        eventually("the link is up", || {
            run(&mut workload.command("getent hosts www.example")).code == 0
        });
        workload
    });
    let names = "getent hosts db.internal api.platform.test www.example";
    assert_has(&acme.run(names), &["10.1.0.5", "10.0.0.80", "192.0.2.80"]);
    assert_has(&globex.run(names), &["10.2.0.5", "10.0.0.80", "192.0.2.80"]);
    assert_has(
        &acme.run("getent hosts secret.acme.internal"),
        &["10.1.0.9"],
    );

    let steals = || run(&mut globex.command("getent hosts secret.acme.internal")).code == 0;
    assert!(!steals());
    globex.run("sed s/::2/::1/ resolv2 >changed; cat changed >resolv2");
    assert!(!steals(), "`clients` keeps it out");
    proxy.write(
        "open.toml",
        read(proxy.path("rules.toml")).replace("fd00:1::/64", "fd00::/16"),
    );
    proxy.cli("apply open.toml").ok();
    assert!(
        steals(),
        "with neither `clients` nor the network, whoever reaches the address is the tenant"
    );
    node.run(&format!(
        "{} fd53::/64 tenant1=fd53::1 tenant2=fd53::2",
        repository("config/network/isolate").display()
    ));
    assert!(!steals(), "the network keeps it out");
    assert_has(&acme.run(names), &["10.1.0.5"]);
}
