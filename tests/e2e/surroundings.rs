//! A host that is not as expected: late addresses and names, a read-only disk, little memory.

use std::process::Command;

use namegate_core::digest::Digest;
use namegate_tests::*;

const ON_PORT_53: &str = "listen = [{ address = '[::]:53' }]";

/// It needs no backend.
fn blocking() -> Value {
    json!({ "tenants": { "acme": { "addresses": [ACME, "10.9.0.1"], "routes": { ".": { "action": "nxdomain" } } } } })
}

fn with_backend(backend: &str) -> Value {
    patched(
        &blocking(),
        json!({ "pools": { "main": { "backends": [backend] } } }),
    )
}

fn start_inside(proxy: &mut Proxy, setup: &str) -> Namespace {
    let inside = Namespace::new(&proxy.path(""), setup);
    proxy.launch(&mut inside.command("exec namegate run"));
    inside
}

fn first_backend(proxy: &Proxy) -> Value {
    proxy.get("/v1/status")["pools"][0]["backends"][0]["address"].clone()
}

#[test]
fn a_read_only_state_directory_serves_its_rules_and_can_be_taken_over() {
    let settings =
        format!("{ON_PORT_53}\nstate_dir = 'disk'\nadmin = {{ socket = 'state/admin.sock' }}");
    let mut proxy = Proxy::prepare(&settings, &blocking());
    let inside = start_inside(&mut proxy, "");
    proxy.kill();
    inside.run("rm rules.json; mount --bind disk disk; mount -o remount,bind,ro disk");
    for _ in 0..2 {
        proxy.launch(&mut inside.command("exec namegate run --takeover"));
        assert_has(&inside.run(&format!("dig @{ACME} a.test")), &["NXDOMAIN"]);
    }
    let report = proxy.apply(&json!({ "tenants": {} }), "gated");
    assert_has(&report["errors"].to_string(), &["Read-only"]);
    assert_has(&inside.run(&format!("dig @{ACME} a.test")), &["SERVFAIL"]);
}

#[test]
fn a_listen_address_that_comes_late_is_served_once_it_is_there() {
    let settings = format!(
        "listen = [{{ address = '{ACME}:53' }}, {{ address = '10.9.0.1:53' }}, \
         {{ address = '[fd09::1]:853', protocols = ['dot', 'doq'] }}]\n\
         metrics = {{ address = '10.9.0.1:9153' }}"
    );
    let mut proxy = Proxy::prepare(&settings, &blocking());
    let inside = start_inside(&mut proxy, "");
    assert_has(&inside.run(&format!("dig @{ACME} a.test")), &["NXDOMAIN"]);
    assert_has(
        &proxy.get("/servingz").to_string(),
        &["10.9.0.1:53", "does not have that address"],
    );
    inside.run("ip address add 10.9.0.1 dev lo; ip address add fd09::1 dev lo");
    eventually("it serves", || proxy.is_ok("/servingz"));
    assert_has(&inside.run("dig @10.9.0.1 a.test"), &["NXDOMAIN"]);
    inside.run("curl -sf --noproxy '*' http://10.9.0.1:9153/healthz");

    // A takeover would trade a node that serves for one that does not.
    proxy.configure("listen = [{ address = '10.9.0.2:53' }]");
    let mut successor = proxy.spawn(&mut inside.command("exec namegate run --takeover"));
    assert_eq!(successor.wait(), 1);
    assert_has(&successor.log(), &["give this host that address"]);
}

#[test]
fn a_backends_line_in_the_hosts_file_may_come_late_and_change() {
    let settings = "resolver = { servers = ['127.0.0.1:5399'] }";
    let mut proxy = Proxy::prepare(settings, &with_backend("dns.test"));
    let inside = start_inside(&mut proxy, "touch hosts; mount --bind hosts /etc/hosts");
    assert!(!proxy.is_ok("/servingz") && proxy.get("/v1/status")["retrying"] == true);
    for address in ["127.0.0.2", "127.0.0.3"] {
        inside.run(&format!("echo {address} dns.test >hosts"));
        eventually("it is followed", || {
            first_backend(&proxy) == format!("{address}:53")
        });
    }
}

#[test]
fn a_first_start_waits_for_a_key_but_not_for_a_misspelt_path() {
    let backend = Backend::start("main");
    let edns = json!({ "code": namegate_model::KEYED_CODE, "key": "key" });
    let keyed = json!({ "pools": { "main": { "identity": "edns", "edns": edns } } });
    let proxy = Proxy::start_with(
        "keys = { key = 'edns.key' }",
        &patched(&two_tenants(&backend), keyed),
    );
    assert!(!proxy.is_ok("/servingz"));
    proxy.write("edns.key", "secret");
    eventually("it is ready", || proxy.is_ok("/readyz"));

    let policies = json!({ "policies": [{ "name": "own", "module": "onw.wasm" }] });
    let proxy = Proxy::prepare("", &patched(&blocking(), policies));
    assert_has(&proxy.cli("run").exits(2).stderr, &["onw.wasm"]);
}

#[test]
fn only_this_hosts_own_addresses_are_the_proxy_itself() {
    let mut proxy = Proxy::prepare(ON_PORT_53, &blocking());
    let _inside = start_inside(
        &mut proxy,
        "echo 1 | tee /proc/sys/net/ipv{4,6}/ip_nonlocal_bind
         ip link add near type veth peer name far; ip link set near up; ip link set far up
         ip address add 10.8.0.1/24 dev near; ip address add 10.8.0.2/24 dev near
         ip address add fd08::1/64 dev near nodad; ip route add local 10.7.0.0/24 dev lo",
    );
    for own in [
        "10.8.0.1",
        "10.8.0.2",
        "10.7.0.9",
        "127.0.0.9",
        "[fd08::1]:53",
        "[::1]:53",
    ] {
        let report = proxy.apply(&with_backend(own), "rejected");
        assert_has(&report.to_string(), &["this proxy itself"]);
    }
    for remote in ["10.8.0.3", "[fd08::3]:53"] {
        proxy.apply(&with_backend(remote), "applied");
    }
}

#[test]
fn dockers_resolver_is_not_the_proxy_itself() {
    let settings = format!("{ON_PORT_53}\nresolver = {{ servers = ['127.0.0.11:53'] }}");
    let mut proxy = Proxy::prepare(&settings, &with_backend("dns.example:5353"));
    proxy.write(
        "unbound.conf",
        "server:\n interface: 127.0.0.11@5353\n username: \"\"\n chroot: \"\"\n pidfile: \"\"\n \
         use-syslog: no\n local-zone: \".\" static\n local-data: \"dns.example. A 127.0.0.11\"\n",
    );
    let inside = start_inside(
        &mut proxy,
        "nft 'add table ip nat; add chain ip nat out { type nat hook output priority -100; };
              add rule ip nat out ip daddr 127.0.0.11 th dport 53 meta l4proto { tcp, udp } dnat to 127.0.0.11:5353'",
    );
    let _resolver = inside.spawn("unbound", "unbound -d -c unbound.conf");
    eventually("the name resolves", || {
        first_backend(&proxy) == "127.0.0.11:5353"
    });
    proxy.apply(&with_backend("127.0.0.11"), "applied");
}

#[test]
fn a_module_whose_compiler_is_killed_is_compiled_again() {
    let backend = Backend::start("main");
    let mut proxy = Proxy::start(&two_tenants(&backend));
    let rules = patched(
        &two_tenants(&backend),
        json!({ "policies": [misbehaving("own")] }),
    );
    let threads = format!("/proc/{}/task", proxy.process().id());
    let kill_child = || {
        let mut threads = std::fs::read_dir(&threads).unwrap().flatten();
        let child = threads.find_map(|thread| {
            let children = std::fs::read_to_string(thread.path().join("children")).ok()?;
            rustix::process::Pid::from_raw(children.trim().parse().ok()?)
        });
        child.is_some_and(|child| rustix::process::kill_process(child, Signal::KILL).is_ok())
    };
    let report = std::thread::scope(|scope| {
        scope.spawn(|| eventually("the compiler runs", kill_child));
        proxy.apply(&rules, "rejected")
    });
    assert_eq!(report["retrying"], true, "{report}");
    assert_has(&report["errors"].to_string(), &["SIGKILL"]);
    eventually("the policy serves", || {
        proxy.ask(ACME, "calls.test").tenant() != ACME
    });
}

#[test]
fn a_huge_wrong_rule_file_is_refused_within_a_gibibyte() {
    let mut proxy = Proxy::start(&blocking());
    proxy.configure("rules = 'wrong'");
    for (text, cause) in [
        (
            "0.0.0.0 ads.example.com\n".repeat(2_000_000),
            "not valid TOML",
        ),
        (format!("x = [{}]", "1,".repeat(20 << 20)), "100000 items"),
        (
            format!("{{\"x\": [{}1]}}", "1,".repeat(20 << 20)),
            "100000 items",
        ),
    ] {
        proxy.kill();
        proxy.write("wrong", text);
        proxy.launch(
            Command::new("prlimit")
                .arg("--data=1073741824")
                .arg(binary())
                .arg("run"),
        );
        let error = &proxy.get("/v1/status")["last_apply"]["errors"][0];
        assert_eq!(error["line"], 1);
        assert_has(&error.to_string(), &[cause]);
        assert_eq!(proxy.ask(ACME, "a.test").rcode(), NXDOMAIN);
    }
}

#[test]
fn very_many_tiny_uploads_keep_nobody_else_out() {
    let proxy = Proxy::start(&blocking());
    for number in 0..17_000 {
        let list = format!("ads{number}.test\n");
        let path = format!("/v1/modules/{}", Digest::of(list.as_bytes()).hex());
        let (status, reply) = proxy.http("PUT", &path, list);
        assert_eq!(status, 200, "upload {number}: {reply}");
    }
}
