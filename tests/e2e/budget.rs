//! The process stays within its memory and its descriptors, and whoever holds most gives way.

use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use namegate::client::Connection;
use namegate_tests::*;

/// `limit` is what `ulimit` is given.
fn start_under(limit: &str, settings: &str, rules: &Value) -> Proxy {
    let mut proxy = Proxy::prepare(settings, rules);
    let script = format!("ulimit {limit}; exec \"$0\" run");
    proxy.launch(Command::new("sh").args(["-ec", &script]).arg(binary()));
    // Another thread writes the log, and this line comes after the budget's.
    eventually("the start is logged", || proxy.log().contains("listening"));
    proxy
}

fn address(tenant: usize) -> String {
    format!("127.1.{}.{}", tenant / 200, tenant % 200 + 1)
}

fn many_tenants(count: usize, tenant: impl Fn(usize) -> Value) -> Value {
    let entry = |index| {
        (
            format!("t{index}"),
            patched(&tenant(index), json!({ "addresses": [address(index)] })),
        )
    };
    (0..count).map(entry).collect()
}

/// It sends `count` queries, and reads nothing while the runtime that it gives stands still.
fn ask_and_stop_reading(
    proxy: &Proxy,
    transport: Transport,
    count: usize,
    backend: &Backend,
) -> tokio::runtime::Runtime {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let query = Query::from("big-600.unread");
    let seen = backend.seen("unread").len();
    runtime.block_on(async {
        let connection = proxy.target(transport, ACME).connect().await.unwrap();
        if let Connection::Stream(mut stream) = connection {
            tokio::io::AsyncWriteExt::write_all(&mut stream, &query.frame().repeat(count))
                .await
                .unwrap();
            tokio::spawn(async move {
                let _open = stream;
                std::future::pending::<()>().await
            });
        } else {
            for _ in 0..count {
                let mut handle = connection.share().unwrap();
                let bytes = query.bytes();
                tokio::spawn(async move { handle.ask(&bytes).await });
            }
        }
        while backend.seen("unread").len() < seen + count {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    });
    runtime
}

#[test]
fn unsent_replies_are_bounded_on_every_transport_and_cost_only_their_own_tenant() {
    for transport in [
        Transport::Tcp,
        Transport::Dot,
        Transport::Doh,
        Transport::Doq,
    ] {
        let backend = Backend::start("main");
        backend.behave(|seen| match seen.as_named() {
            Act::Reply(reply) if seen.name.ends_with("unread") => Act::Later(300, vec![reply]),
            other => other,
        });
        let settings = "limits = { unsent_mb = 2, idle_timeout_ms = 60000 }";
        let proxy = Proxy::start_with(settings, &two_tenants(&backend));
        let mut neighbour = proxy.client(transport, GLOBEX);
        let _clients = [(); 4].map(|()| ask_and_stop_reading(&proxy, transport, 24, &backend));
        eventually("some of them give way", || {
            assert!(proxy.metric("unsent_bytes", "") <= 2 << 20);
            proxy.metric("clients_shed_total", "evicted") >= 2
        });
        assert_eq!(
            neighbour.ask("big-600.test").view().counts()[0],
            601,
            "{transport}"
        );
    }
}

#[test]
fn when_connections_run_out_the_tenant_with_most_gives_way() {
    let backend = Backend::start("main");
    let proxy = Proxy::start_with("limits = { connections = 24 }", &two_tenants(&backend));
    eventually("its own checks have their connections", || {
        proxy.is_ok("/servingz")
    });
    let connect = |address| {
        let mut client = Client::try_connect(&proxy.target(Transport::Tcp, address))?;
        client
            .send(&Query::from("a.test").bytes(), PATIENCE)
            .map(|_| client)
    };
    let mut greedy = Vec::from_iter(std::iter::from_fn(|| connect(ACME)));
    let _quiet = [(); 5].map(|()| connect(GLOBEX).expect("it gets in"));
    assert!(greedy[0].gets_no_reply(&Query::from("a.test").bytes()));
    assert_eq!(greedy.last_mut().unwrap().ask("a.test").tenant(), ACME);
    assert!(connect(ACME).is_none());
    assert!(proxy.is_ok("/servingz"));
}

#[test]
fn few_descriptors_serve_many_tenants_and_backends_and_leave_the_admin_socket_its_own() {
    let backends = [(); 10].map(|()| Backend::start("main"));
    let pool = |(index, backend): (usize, &Backend)| {
        (
            format!("p{index}"),
            json!({ "backends": [backend.address] }),
        )
    };
    let rules = json!({
        "pools": backends.iter().enumerate().map(pool).collect::<Value>(),
        "tenants": many_tenants(400, |index| json!({ "routes": { ".": format!("p{}", index % 10) } })),
    });
    let proxy = start_under("-n 256", "listen = [{ address = '[::]:0' }]", &rules);
    assert_has(
        &proxy.log(),
        &[r#""descriptors":256,"client_connections":128"#],
    );
    let _clients = Vec::from_iter(
        (0..200).map(|_| Stream::connect(&proxy.target(Transport::Tcp, &address(0)))),
    );
    for tenant in 0..400 {
        assert_eq!(
            proxy.ask(&address(tenant), "a.test").tenant(),
            address(tenant)
        );
    }
    proxy.cli("gate t7").ok();
    assert!(proxy.is_ok("/healthz"));
    assert_eq!(proxy.metric("backends_down", ""), 0);
}

#[test]
fn a_descriptor_limit_that_leaves_few_sockets_to_backends_is_warned_of() {
    let backend = Backend::start("main");
    for (limit, is_warned_of) in [("-n 128", true), ("-n 1024", false)] {
        let settings = "listen = [{ address = '[::]:0' }]";
        let log = start_under(limit, settings, &two_tenants(&backend)).log();
        assert_eq!(log.contains("slow queries may fail"), is_warned_of, "{log}");
    }
}

#[test]
fn idle_connections_do_not_keep_a_health_check_from_the_metrics_port() {
    let backend = Backend::start("main");
    let proxy = Proxy::start(&two_tenants(&backend));
    let _idle =
        Vec::from_iter((0..300).map(|_| TcpStream::connect(proxy.metrics_address()).unwrap()));
    let url = format!("http://{}/healthz", proxy.metrics_address());
    run(Command::new("curl").args(["--noproxy", "*", "-sf", "--max-time", "20", &url])).ok();
}

#[test]
fn more_policies_than_the_address_space_holds_take_turns() {
    let backend = Backend::start("main");
    let tenant = json!({ "routes": { ".": "main" }, "policies": [misbehaving("own")] });
    let rules = patched(
        &two_tenants(&backend),
        json!({ "tenants": many_tenants(200, |_| tenant.clone()) }),
    );
    let proxy = start_under("-v 2097152", "", &rules);
    for tenant in 0..200 {
        assert_eq!(
            proxy.ask(&address(tenant), "a.test").tenant(),
            address(tenant)
        );
    }
    assert!(proxy.metric("policy_instances", "") < 64);
}

#[test]
fn when_policy_memory_runs_out_the_tenant_with_most_loses_its_instance() {
    let backend = Backend::start("main");
    let own = json!({ "policies": [misbehaving("own")] });
    let rules = patched(
        &two_tenants(&backend),
        json!({ "tenants": { "acme": own, "globex": own } }),
    );
    let proxy = Proxy::start_with("workers = 1\nlimits = { policy_memory_mb = 4 }", &rules);
    assert_eq!(proxy.ask(GLOBEX, "calls.test").text(), "1");
    for _ in 0..4 {
        eventually("it takes one more megabyte", || {
            proxy.ask(ACME, "hold.test").tenant() == ACME
        });
    }
    eventually("its instance starts afresh", || {
        proxy.ask(ACME, "calls.test").text() == "1"
    });
    assert_eq!(proxy.ask(GLOBEX, "calls.test").text(), "2");
}

#[test]
fn tenants_settings_for_a_bundled_policy_share_an_instance_and_stay_apart() {
    let backend = Backend::start("main");
    let tenant = |index| {
        let rules = json!([{ "suffix": format!("t{index}.test"), "action": "nxdomain" }]);
        let router =
            json!({ "name": "own", "module": "builtin:router", "settings": { "rules": rules } });
        let block = json!({ "name": "block", "module": "builtin:blocklist", "lists": { "ads": format!("{}.txt", index % 2) } });
        json!({ "routes": { ".": "main" }, "policies": [router, block] })
    };
    let mut rules = patched(
        &two_tenants(&backend),
        json!({ "tenants": many_tenants(50, tenant) }),
    );
    let proxy = Proxy::prepare("workers = 1", &rules);
    for list in 0..2 {
        proxy.write(&format!("{list}.txt"), format!("ads{list}.test\n"));
    }
    let proxy = proxy.started();
    // The long name takes the contract's other call.
    let long = format!("{0}.{0}.", "x".repeat(50));
    let check = |index: usize, blocked: usize| {
        for prefix in ["", &long] {
            let is_stopped = |name: String| {
                proxy
                    .ask(&address(index), format!("{prefix}{name}.test"))
                    .rcode()
                    != NOERROR
            };
            assert!(is_stopped(format!("T{blocked}")) && !is_stopped(format!("t{}", blocked + 1)));
            assert!(
                is_stopped(format!("ads{}", blocked % 2))
                    && !is_stopped(format!("ads{}", 1 - blocked % 2))
            );
        }
    };
    for index in 0..50 {
        check(index, index);
    }
    // The old settings' slot is used again.
    rules["tenants"]["t3"]["policies"] = tenant(70)["policies"].clone();
    proxy.apply(&rules, "applied");
    for (index, blocked) in [(3, 70), (2, 2), (4, 4)] {
        check(index, blocked);
    }
    assert_eq!(proxy.metric("policy_instances", ""), 2);
}
