//! Pools with `transport = "https"`. The DoH server is a second namegate, or BIND.

use namegate::tls;
use namegate_core::wire::opcode;
use namegate_tests::*;

const SOURCE: &str = "127.0.5.5";

/// It takes only four requests at once on a connection, and a PROXY header only from [`SOURCE`].
fn server_behind_proxy_header(backend: &Backend) -> Proxy {
    let listener = format!(
        "{{ address = '127.0.0.1:{}', protocols = ['doh'], proxy_from = ['{SOURCE}'] }}",
        free_port()
    );
    let settings = format!("listen = [{listener}]\nlimits = {{ streams = 4 }}");
    let exact = json!({ "pools": { "main": { "identity": "proxy-exact" } } });
    Proxy::start_with(&settings, &patched(&two_tenants(backend), exact))
}

fn rules(backend: &Backend, server: &Proxy, keys: Value) -> Value {
    let pool = json!({
        "backends": [server.target(Transport::Doh, "127.0.0.1").address],
        "transport": "https",
        "tls": { "name": "localhost", "ca": server.path("cert.pem") },
        "source": SOURCE,
        "timeout_ms": 8000,
    });
    let pools = json!({ "main": patched(&pool, keys) });
    patched(&two_tenants(backend), json!({ "pools": pools }))
}

#[test]
fn every_proxy_identity_names_the_tenant_and_probes_pass() {
    let backend = Backend::start("main");
    let server = server_behind_proxy_header(&backend);
    let proxy = Proxy::start(&json!({ "tenants": {} }));
    for (identity, source, is_exact) in [
        ("proxy-tenant", ACME, false),
        ("proxy-client", "127.0.7.7", false),
        ("proxy-exact", "127.0.7.7", true),
    ] {
        let keys = json!({ "identity": identity, "health": { "name": "up.test" } });
        proxy.apply(&rules(&backend, &server, keys), "applied");
        assert_eq!(proxy.ask(GLOBEX, "a.test").tenant(), GLOBEX);
        let mut client = proxy.client_from("127.0.7.7", Transport::Udp, ACME);
        let reply = client.ask(Query::from("a.test").id(77));
        assert_eq!((reply.view().id(), reply.tenant()), (77, ACME.into()));
        let (told, _) = backend.last("a.test").addresses().unwrap();
        assert_eq!(told.ip().to_string(), source);
        assert_eq!(told.port() != 53, is_exact);
        eventually("it is ready", || {
            proxy.is_ok("/readyz") && proxy.metric("backend_up", "https") == 1
        });
    }
}

#[test]
fn edns_and_none_need_no_header() {
    let backend = Backend::start("main");
    let anyone = json!({ "tenants": { "acme": { "addresses": ["127.0.0.1"] } } });
    let server = Proxy::start(&patched(&two_tenants(&backend), anyone));
    let keyed = json!({ "identity": "edns", "edns": { "code": 65431, "key": "k" } });
    let proxy = Proxy::prepare("keys = { k = 'k.txt' }", &rules(&backend, &server, keyed));
    proxy.write("k.txt", "secret");
    let proxy = proxy.started();
    for tenant in [ACME, GLOBEX] {
        assert_eq!(proxy.ask(tenant, "a.test").rcode(), NOERROR);
        let expected = format!("secret{tenant}");
        assert_eq!(
            backend.last("a.test").option(65431),
            Some(expected.as_bytes())
        );
    }
    proxy.apply(
        &rules(&backend, &server, json!({ "identity": "none" })),
        "applied",
    );
    assert_eq!(proxy.ask(ACME, "a.test").rcode(), NOERROR);
    assert_eq!(backend.last("a.test").option(65431), None);
}

#[test]
fn many_queries_share_a_connection_and_outlast_the_servers_restart() {
    let backend = Backend::start("main");
    let mut server = server_behind_proxy_header(&backend);
    let proxy = Proxy::start(&rules(&backend, &server, json!({})));
    let ask_many = || {
        let name = |id: usize| format!("{}.{id}.test", ["slow-20", "big-300", "a"][id % 3]);
        let mut stream = Stream::connect(&proxy.target(Transport::Tcp, ACME));
        for id in 0..120 {
            stream.write(&Query::from(name(id)).id(id as u16).frame());
        }
        for _ in 0..120 {
            let reply = stream.reply().unwrap();
            let asked = reply.view().canonical_name().to_string();
            assert_eq!(asked, name(reply.view().id().into()));
            assert_eq!(reply.tenant(), ACME);
        }
    };
    ask_many();
    assert!(proxy.metric("backend_connections_opened_total", "") < 60);

    // The server sends GOAWAY, and then answers what it has.
    let mut stream = Stream::connect(&proxy.target(Transport::Tcp, ACME));
    stream.write(&Query::from("slow-300.last.test").frame());
    eventually("it is under way", || !backend.seen("last.test").is_empty());
    server.process().signal(Signal::TERM);
    assert_eq!(stream.reply().unwrap().tenant(), ACME);
    server.process().wait();
    server.restart();
    ask_many();
}

#[test]
fn requests_that_hang_and_fill_a_connection_cost_another_tenant_nothing() {
    let backend = Backend::start("main");
    let server = server_behind_proxy_header(&backend);
    let patient = json!({ "identity": "proxy-exact", "timeout_ms": 20_000 });
    let change = json!({ "pools": { "main": patient } });
    server.apply(&patched(&two_tenants(&backend), change), "applied");
    let keys = json!({ "max_connections": 2 });
    let proxy = Proxy::start_with("workers = 1", &rules(&backend, &server, keys));
    let mut stream = Stream::connect(&proxy.target(Transport::Tcp, ACME));
    for id in 0..20 {
        stream.write(&Query::from("silent.test").id(id).frame());
    }
    eventually("the server takes no more on that connection", || {
        backend.seen("silent.test").len() >= 4
    });
    assert_eq!(proxy.ask(GLOBEX, "a.test").tenant(), GLOBEX);
}

#[test]
fn a_wrong_name_root_or_path_fails_and_the_log_says_why() {
    let backend = Backend::start("main");
    let server = server_behind_proxy_header(&backend);
    let proxy = Proxy::start(&json!({ "tenants": {} }));
    proxy.write("stranger.pem", tls::self_signed(&["localhost"]).unwrap().0);
    for (keys, ede, logged) in [
        (
            json!({ "tls": { "name": "other.test" } }),
            Some(23),
            "not valid for name",
        ),
        (
            json!({ "tls": { "ca": "stranger.pem" } }),
            Some(23),
            "invalid peer certificate: BadSignature",
        ),
        (json!({ "path": "/elsewhere" }), None, "HTTP status 404"),
    ] {
        proxy.apply(&rules(&backend, &server, keys), "applied");
        assert_eq!(proxy.ask(ACME, "a.test").why(), (SERVFAIL, ede));
        eventually(logged, || proxy.log().contains(logged));
    }

    let allow = json!({ "tenants": { "acme": { "allow": { "update": ["127.0.0.0/8"] } } } });
    proxy.apply(
        &patched(&rules(&backend, &server, json!({})), allow),
        "applied",
    );
    let update = Query::from("a.test SOA").flags(opcode::UPDATE << 11);
    assert_eq!(proxy.ask(ACME, update).why(), (REFUSED, Some(21)));
    assert!(backend.seen("a.test").is_empty());
}

#[test]
fn bind_gives_each_tenant_its_own_answer_over_doh() {
    let pool = json!({
        "backends": ["127.0.0.1"],
        "transport": "https",
        "path": "/views",
        "tls": { "name": "localhost", "ca": "cert.pem" },
        "interface": "lo",
        "mark": 7,
    });
    let tenant = |address| json!({ "addresses": [address], "routes": { "internal": "bind" } });
    let tenants = json!({ "acme": tenant(ACME), "globex": tenant(GLOBEX) });
    let rules = json!({ "pools": { "bind": pool }, "tenants": tenants });
    let mut proxy = Proxy::prepare("listen = [{ address = '[::]:53' }]", &rules);
    for file in ["acme.zone", "globex.zone"] {
        proxy.write(file, read(repository(&format!("config/backends/{file}"))));
    }
    let config = read(repository("config/backends/named.conf")).replace(
        "port 5301 proxy plain",
        "port 443 proxy plain tls own http views",
    );
    let doh = r#"tls own { cert-file "cert.pem"; key-file "key.pem"; };
        http views { endpoints { "/views"; }; };"#;
    proxy.write("named.conf", format!("{doh}\n{config}"));
    // Only a packet with the mark gets to the server.
    let routing = "ip rule add pref 1 dport 443 fwmark 7 lookup local
        ip rule add pref 2 dport 443 prohibit
        ip rule add pref 3 lookup local; ip rule del pref 0";
    let network = Namespace::new(&proxy.path(""), routing);
    let _bind = network.spawn_named("named.conf");
    proxy.launch(&mut network.command("exec namegate run"));
    eventually("it is ready", || proxy.is_ok("/readyz"));
    for (address, answer) in [(ACME, "10.1.0.5\n"), (GLOBEX, "10.2.0.5\n")] {
        let dig = format!("dig +short @{address} db.internal");
        assert_eq!(network.run(&dig), answer);
    }
    proxy.write("queries", "db.internal A\n");
    let report = network.run(&format!("dnsperf -s {GLOBEX} -d queries -n 2000 -q 150"));
    assert_has(&report, &["NOERROR 2000 (100.00%)"]);
}
