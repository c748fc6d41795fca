//! Backends at link-local addresses, in a network of the test's own.

use namegate_tests::*;

fn rules(transport: &str, backend: &str) -> Value {
    json!({
        "pools": { "main": { "backends": [backend], "identity": "none", "transport": transport } },
        "tenants": { "acme": { "addresses": ["127.0.0.1"], "routes": { ".": "main" } } },
    })
}

/// Unbound at fe80::53 behind a new interface, `link`. It says that a.test is `answer`.
fn server(proxy: &Proxy, node: &Namespace, link: &str, answer: &str) -> (Process, Namespace) {
    let far = node.child("");
    node.run(&format!(
        "ip link add {link} up type veth peer name eth0 netns {}
         ip addr add fe80::1/64 dev {link} nodad",
        far.id()
    ));
    far.run("ip link set eth0 up; ip addr add fe80::53/64 dev eth0 nodad");
    let settings = format!(
        "server:\nusername: ''\nchroot: ''\npidfile: ''\nuse-syslog: no\n\
         interface: ::0\ninterface-automatic: yes\naccess-control: fe80::/10 allow\n\
         local-zone: '.' static\nlocal-data: 'a.test A {answer}'\n"
    );
    proxy.write(&format!("{answer}.conf"), settings.replace('\'', "\""));
    (
        far.spawn(answer, &format!("unbound -d -c {answer}.conf")),
        far,
    )
}

#[test]
fn a_link_local_backend_is_reached_through_the_interface_that_it_names() {
    let settings = "listen = [{ address = '127.0.0.1:53' }]";
    let mut proxy = Proxy::prepare(settings, &rules("tcp", "[fe80::53%left]:53"));
    let node = Namespace::new(&proxy.path(""), "");
    let _left = server(&proxy, &node, "left", "192.0.2.1");
    let _right = server(&proxy, &node, "right", "192.0.2.2");
    proxy.launch(&mut node.command("exec namegate run"));
    let answer_becomes = |expected: &str| {
        eventually(expected, || {
            let ran = run(&mut node.command("dig +short +tries=1 +time=1 @127.0.0.1 a.test"));
            ran.stdout.trim() == expected
        });
    };
    answer_becomes("192.0.2.1");
    eventually("it is ready", || proxy.is_ok("/readyz"));

    proxy.apply(&rules("udp", "fe80::53%right"), "applied");
    answer_becomes("192.0.2.2");
    let stored = proxy.get("/v1/rules");
    assert_eq!(
        stored["pools"]["main"]["backends"][0],
        "[fe80::53%right]:53"
    );

    // The new interface has another index.
    node.run("ip link del right");
    let _again = server(&proxy, &node, "right", "192.0.2.3");
    answer_becomes("192.0.2.3");

    let index = node.run("ip -o link show left | cut -d: -f1");
    proxy.apply(
        &rules("tcp", &format!("fe80::53%{}", index.trim())),
        "applied",
    );
    answer_becomes("192.0.2.1");

    let report = proxy.apply(&rules("tcp", "fe80::53%late"), "rejected");
    assert_eq!(report["retrying"], true);
    assert_has(&report["errors"].to_string(), &["no interface", "late"]);
    let _late = server(&proxy, &node, "late", "192.0.2.4");
    answer_becomes("192.0.2.4");
}
