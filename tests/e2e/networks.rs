//! Two tenants whose networks have the same addresses, kept apart by config/network/isolate.
//!
//! In each network the workload is 10.0.0.5 and fd00:1::5, and the tenant's own Unbound is
//! 192.168.10.53 and fd00:10::53. The host is 10.0.0.1 and fd00:1::1 in both.

use namegate_tests::*;

const SETTINGS: &str = "metrics = { address = '[::]:9153' }\nlisten = [{ address = '[::]:53' }]";
const TENANTS: [&str; 2] = ["acme", "globex"];
const BOTH_FAMILIES: &str =
    "fd53::/64,10.53.0.0/24 acme0=fd53::1,10.53.0.1 globex0=fd53::2,10.53.0.2";
const SHARED: [&str; 2] = ["169.254.53.53", "fd53:ffff::53"];

struct Site {
    proxy: Proxy,
    host: Namespace,
    workloads: [Namespace; 2],
    _backends: [Process; 2],
}

impl Site {
    fn new() -> Self {
        let mut proxy = Proxy::prepare(SETTINGS, &rules(by_interface));
        let setup = "ip route add local 10.53.0.0/24 dev lo
                     ip -6 route add local fd53::/64 dev lo";
        let host = Namespace::new(&proxy.path(""), setup);
        let workloads = [0, 1].map(|tenant| connect_network(&host, tenant));
        let backends = [0, 1].map(|tenant| start_backend(&proxy, &workloads[tenant], tenant));
        for name in TENANTS {
            // Neighbour discovery for a routed packet needs the link-local address.
            eventually("the link is up", || {
                let show = format!("ip -6 addr show dev {name}0 scope link -tentative");
                !host.run(&show).is_empty()
            });
        }
        proxy.launch(&mut host.command("exec namegate run"));
        eventually("it is ready", || proxy.is_ok("/readyz"));
        Self {
            proxy,
            host,
            workloads,
            _backends: backends,
        }
    }

    fn try_isolate(&self, arguments: &str) -> Ran {
        let script = repository("config/network/isolate");
        let command = format!("{} {arguments}", script.display());
        run(&mut self.host.command(&command))
    }

    #[track_caller]
    fn isolate(&self, arguments: &str) {
        self.try_isolate(arguments).ok();
        // So that ARP and neighbour discovery must work under the new rules.
        for network in self.workloads.iter().chain([&self.host]) {
            network.run("ip neigh flush all; ip -6 neigh flush all");
        }
    }

    fn dig(&self, tenant: usize, arguments: &str) -> String {
        let command = format!("dig +short +tries=1 +time=5 who.internal {arguments}");
        run(&mut self.workloads[tenant].command(&command)).stdout
    }

    fn gets_no_reply(&self, tenant: usize, address: &str) -> bool {
        let output = self.dig(tenant, &format!("@{address} +time=1"));
        output.contains("timed out")
    }

    #[track_caller]
    fn assert_own_answers(&self, prefix: &str) {
        for tenant in [0, 1] {
            for transport in ["+notcp", "+tcp"] {
                let arguments = format!("@{prefix}{} {transport}", tenant + 1);
                assert_eq!(self.dig(tenant, &arguments), answer(tenant), "{arguments}");
            }
        }
    }

    fn apply(&self, pool: impl Fn(usize) -> Value) {
        self.proxy.apply(&rules(pool), "applied");
        eventually("it is ready", || self.proxy.is_ok("/readyz"));
    }

    /// All that the script may change.
    fn network_state(&self) -> String {
        self.host.run(
            "nft list ruleset; ip rule; ip -6 rule; ip route show table all | sort
             cat /proc/sys/net/ipv4/conf/*/rp_filter",
        )
    }
}

fn answer(tenant: usize) -> String {
    format!("192.0.2.{}\n", tenant + 1)
}

fn by_interface(tenant: usize) -> Value {
    json!({ "interface": format!("{}0", TENANTS[tenant]) })
}

fn rules(pool: impl Fn(usize) -> Value) -> Value {
    let mut rules = json!({ "pools": {}, "tenants": {} });
    for (tenant, name) in TENANTS.into_iter().enumerate() {
        let base = json!({ "backends": ["192.168.10.53"], "identity": "none" });
        rules["pools"][name] = patched(&base, pool(tenant));
        let addresses = ["10.53.0.", "fd53::"].map(|prefix| format!("{prefix}{}", tenant + 1));
        rules["tenants"][name] = json!({ "addresses": addresses, "routes": { "internal": name } });
    }
    rules
}

fn connect_network(host: &Namespace, tenant: usize) -> Namespace {
    let workload = host.child("echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad");
    let interface = format!("{}0", TENANTS[tenant]);
    let metric = tenant + 1;
    host.run(&format!(
        "echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
         ip link add {interface} up type veth peer name eth0 netns {}
         ip addr add 10.0.0.1/24 dev {interface}
         ip addr add 10.0.0.2/24 dev {interface}
         ip addr add fd00:1::1/64 dev {interface} nodad
         ip route add 192.168.10.0/24 via 10.0.0.5 dev {interface} metric {metric}
         ip route add fd00:10::/64 via fd00:1::5 dev {interface} metric {metric}",
        workload.id()
    ));
    workload.run(
        "ip link set eth0 up
         ip addr add 10.0.0.5/24 dev eth0
         ip addr add fd00:1::5/64 dev eth0 nodad
         ip addr add 192.168.10.53/32 dev lo
         ip addr add fd00:10::53/128 dev lo preferred_lft 0
         ip route add default via 10.0.0.1
         ip -6 route add default via fd00:1::1",
    );
    workload
}

/// It gives [`answer`], except to the host's second address.
fn start_backend(proxy: &Proxy, network: &Namespace, tenant: usize) -> Process {
    let name = format!("{}.conf", TENANTS[tenant]);
    let number = tenant + 1;
    let config = format!(
        r#"server:
           username: ""
           chroot: ""
           pidfile: ""
           use-syslog: no
           interface: 192.168.10.53
           interface: 192.168.10.53@853
           interface: fd00:10::53
           tls-service-key: {}
           tls-service-pem: {}
           access-control: 0.0.0.0/0 allow
           access-control: ::/0 allow
           access-control-view: 10.0.0.2/32 second
           local-zone: "." static
           local-data: "who.internal 300 A 192.0.2.{number}"
           view:
           name: second
           local-zone: "." static
           local-data: "who.internal 300 A 198.51.100.{number}"
        "#,
        proxy.path("key.pem").display(),
        proxy.path("cert.pem").display(),
    );
    proxy.write(&name, config);
    network.spawn(&name, &format!("unbound -d -c {name}"))
}

#[test]
fn workloads_at_one_address_each_get_only_their_own_answers() {
    let site = Site::new();
    site.isolate("fd53::/64 acme0=fd53::1 globex0=fd53::2");
    site.assert_own_answers("fd53::");

    // Strict filtering would take one network's ARP requests for forgeries.
    site.host
        .run("echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter");
    site.isolate(BOTH_FAMILIES);
    for prefix in ["10.53.0.", "fd53::"] {
        site.assert_own_answers(prefix);
        assert!(site.gets_no_reply(0, &format!("{prefix}2")));
        assert!(site.gets_no_reply(1, &format!("{prefix}1")));
    }
}

#[test]
fn a_reply_with_no_route_home_is_not_sent_to_another_tenant() {
    let site = Site::new();
    site.isolate(BOTH_FAMILIES);
    site.workloads[0].run(
        "nft 'add table inet seen; add chain inet seen incoming { type filter hook input priority 0; }
              add rule inet seen incoming udp sport 53 counter'",
    );
    site.assert_own_answers("10.53.0.");
    // The main table leads to acme, which has had one reply of its own.
    site.host.run("ip route del 10.0.0.0/24 table 53002");
    assert!(site.gets_no_reply(1, "10.53.0.2"));
    assert_has(&site.workloads[0].run("nft list ruleset"), &["packets 1 "]);
}

#[test]
fn both_may_ask_one_resolver_address_from_one_port_at_once() {
    let mut site = Site::new();
    site.isolate(&format!("--resolver {} {BOTH_FAMILIES}", SHARED.join(",")));
    for (resolver, client) in SHARED.into_iter().zip(["10.0.0.5", "fd00:1::5"]) {
        for (transport, flag) in [("+notcp", "-u"), ("+tcp", "-t")] {
            // Neither is answered until both have asked.
            site.proxy.process().signal(Signal::STOP);
            let dig = format!(
                "dig +short +tries=1 +time=20 +qid=7 {transport} -b {client}#4000 @{resolver} \
                 who.internal"
            );
            let asking = [0, 1].map(|tenant| site.workloads[tenant].spawn(TENANTS[tenant], &dig));
            for workload in &site.workloads {
                eventually("it has asked", || {
                    let sockets = format!("ss -Hn {flag} state established sport = :4000");
                    !workload.run(&sockets).is_empty()
                });
            }
            site.proxy.process().signal(Signal::CONT);
            for (tenant, mut process) in asking.into_iter().enumerate() {
                process.wait();
                assert_eq!(process.log(), answer(tenant), "{dig}");
            }
        }
    }
    site.assert_own_answers("10.53.0.");
    site.assert_own_answers("fd53::");
}

#[test]
fn tenants_reach_nothing_on_the_host_but_their_resolver() {
    let site = Site::new();
    let reaches_metrics = |tenant: usize, address: &str| {
        let curl = format!("curl -sfg --noproxy '*' --connect-timeout 1 {address}:9153/healthz");
        run(&mut site.workloads[tenant].command(&curl)).code == 0
    };
    assert!(reaches_metrics(0, "10.53.0.1") && reaches_metrics(0, "[fd00:1::1]"));

    site.isolate(BOTH_FAMILIES);
    for tenant in [0, 1] {
        let number = tenant + 1;
        let own = [format!("10.53.0.{number}"), format!("[fd53::{number}]")];
        for address in [&own[0], &own[1], "10.0.0.1", "[fd00:1::1]"] {
            assert!(!reaches_metrics(tenant, address), "{tenant} at {address}");
        }
    }
    site.host
        .run("curl -sf --noproxy '*' 127.0.0.1:9153/healthz");

    // Without `--ports`, what else the host serves stays open.
    site.isolate(&format!("--metrics-port 1 {BOTH_FAMILIES}"));
    assert!(reaches_metrics(0, "10.53.0.1") && reaches_metrics(0, "[fd00:1::1]"));
    assert!(!reaches_metrics(0, "10.53.0.2"));

    site.isolate(&format!("--ports 53 --metrics-port 1 {BOTH_FAMILIES}"));
    assert!(!reaches_metrics(0, "10.53.0.1") && !reaches_metrics(0, "[fd00:1::1]"));
    assert!(site.gets_no_reply(0, "10.0.0.1"));

    site.isolate(&format!("--ports 853 {BOTH_FAMILIES}"));
    assert!(site.gets_no_reply(0, "10.53.0.1"));
    site.isolate(&format!("--allow 'tcp dport 9153' {BOTH_FAMILIES}"));
    assert!(reaches_metrics(0, "10.0.0.1"));
}

#[test]
fn the_script_may_be_repeated_changed_and_undone() {
    let site = Site::new();
    site.host
        .run("echo 1 >/proc/sys/net/ipv4/conf/globex0/rp_filter");
    let before = site.network_state();
    let everything = format!("--resolver {} --mark acme0=1 {BOTH_FAMILIES}", SHARED[0]);
    site.isolate(&everything);
    let isolated = site.network_state();
    site.isolate(&everything);
    assert_eq!(site.network_state(), isolated);

    for bad in [
        "",
        "fd53::/64 acme0=",
        "fd53::/64 acme0=fd53:::1",
        "fd53::/64 'a\"b=fd53::1'",
        "fd53::/64 --mark acme0=1",
        "fd53::/64 --ports",
    ] {
        assert_has(&site.try_isolate(bad).exits(2).stderr, &["fix: "]);
        assert_eq!(site.network_state(), isolated, "{bad}");
    }

    for (bad, cause) in [
        ("acme0=10.53.0.0/25 globex0=10.53.0.2", "holds globex0="),
        ("globex0=FD53:0::2 acme0=fd53::/120", "holds globex0="),
        ("acme0=10.53.0.300", "is not an address"),
    ] {
        let ran = site.try_isolate(&format!("fd53::/64,10.53.0.0/24 {bad}"));
        assert_has(&ran.exits(2).stderr, &[cause, "fix: "]);
        assert_eq!(site.network_state(), isolated, "{bad}");
    }
    let unguarded = site.try_isolate("10.53.0.0/24 acme0=10.53.1.1");
    assert_has(&unguarded.exits(0).stderr, &["is in no PREFIX"]);
    // One tenant may have two interfaces.
    let shared = site.try_isolate("fd53::/64 acme0=fd53::1 globex0=fd53:0::1");
    assert_has(&shared.exits(0).stderr, &["reach the same tenant"]);

    site.isolate("10.53.0.0/24 globex0=10.53.0.2 acme0=10.53.0.1");
    site.assert_own_answers("10.53.0.");
    assert!(!site.network_state().contains("fwmark"));
    for _ in 0..2 {
        site.isolate("--undo");
        assert_eq!(site.network_state(), before);
    }
}

#[test]
fn each_tenant_forwards_to_its_own_backend_at_one_address() {
    let site = Site::new();
    site.isolate(&format!("--mark acme0=1 --mark globex0=2 {BOTH_FAMILIES}"));
    let by_mark = |tenant: usize| json!({ "mark": tenant + 1 });
    let ways: [&dyn Fn(usize) -> Value; 2] = [&by_interface, &by_mark];
    for way in ways {
        for pool in [
            json!({ "transport": "udp" }),
            json!({ "transport": "udp", "backends": ["fd00:10::53"] }),
            json!({ "backends": ["fd00:10::53"] }),
            json!({ "transport": "tls", "tls": { "name": "localhost", "ca": "cert.pem" } }),
            json!({}),
        ] {
            site.apply(|tenant| patched(&pool, way(tenant)));
            site.assert_own_answers("10.53.0.");
        }
    }

    let pool = &site.proxy.get("/v1/status")["pools"][1];
    assert_eq!(pool["backends"][0]["mark"], 2);
    assert_has(&site.proxy.cli("status").ok(), &["192.168.10.53:53 mark=2"]);
    let explained = site.proxy.cli("explain who.internal --to 10.53.0.2").ok();
    assert_has(&explained, &["(192.168.10.53:53) mark=2"]);

    // Each probe goes to its own backend, so only globex's finds it gone.
    site.workloads[1].run("ip addr del 192.168.10.53/32 dev lo");
    let is_up = |label| site.proxy.metric("backend_up", label) == 1;
    eventually("it is down", || !is_up("192.168.10.53:53 mark=2"));
    assert!(is_up("192.168.10.53:53 mark=1"));
}

#[test]
fn a_pool_sends_from_its_source_and_a_change_empties_its_cache() {
    let site = Site::new();
    site.isolate(BOTH_FAMILIES);
    for transport in ["udp", "tcp"] {
        for (source, answer) in [("10.0.0.1", "192.0.2.2\n"), ("10.0.0.2", "198.51.100.2\n")] {
            let pool = json!({ "cache": true, "transport": transport, "source": source });
            site.apply(|tenant| patched(&pool, by_interface(tenant)));
            assert_eq!(site.dig(1, "@10.53.0.2"), answer);
        }
    }
}

#[test]
fn a_backend_at_the_hosts_own_address_is_another_server_behind_an_interface() {
    let site = Site::new();
    site.isolate(BOTH_FAMILIES);
    site.host.run(
        "ip addr add 192.168.10.53/32 dev lo
         echo 1 >/proc/sys/net/ipv4/conf/all/accept_local",
    );
    site.apply(|tenant| patched(&by_interface(tenant), json!({ "transport": "udp" })));

    for pool in [
        json!({}),
        json!({ "interface": "lo" }),
        json!({ "interface": "acme0", "backends": ["10.0.0.1"] }),
        json!({ "interface": "acme0", "backends": ["fd00:1::1"] }),
    ] {
        let report = site.proxy.apply(&rules(|_| pool.clone()), "rejected");
        assert_has(&report["errors"].to_string(), &["is this proxy itself"]);
    }
}

#[test]
fn what_a_pool_cannot_send_from_is_named() {
    let mut site = Site::new();
    site.proxy.kill();
    let capability = "-all,+net_bind_service";
    let unprivileged = format!("exec setpriv --bounding-set {capability} namegate run");
    site.proxy.launch(&mut site.host.command(&unprivileged));
    for (pool, message) in [
        (json!({ "mark": 1 }), "CAP_NET_RAW"),
        (json!({ "source": "10.0.0.99" }), "has no address 10.0.0.99"),
        (json!({ "interface": "later0" }), "has no interface later0"),
    ] {
        let report = site.proxy.apply(&rules(|_| pool.clone()), "applied");
        assert_has(&report["warnings"].to_string(), &[message]);
        eventually("readiness says why", || {
            site.proxy.get("/readyz").to_string().contains(message)
        });
        eventually("the log says why", || site.proxy.log().contains(message));
    }

    site.host.run(
        "ip link set acme0 down; ip link set acme0 name later0 up
         ip route add 192.168.10.0/24 via 10.0.0.5 dev later0",
    );
    eventually("the interface is used", || site.proxy.is_ok("/readyz"));
}
