//! SIGTERM, takeovers, and what systemd is told.

use std::process::Command;

use namegate_tests::*;

fn take_over(proxy: &mut Proxy, program: std::path::PathBuf) -> Process {
    proxy
        .launch(Command::new(program).args(["run", "--takeover"]))
        .unwrap()
}

#[test]
fn sigterm_turns_servingz_off_finishes_what_is_in_flight_and_exits_0() {
    let backend = Backend::start("main");
    let rules = patched(
        &two_tenants(&backend),
        json!({ "pools": { "main": { "timeout_ms": 20_000 } } }),
    );
    let mut proxy = Proxy::start_with("shutdown = { timeout_ms = 20000 }", &rules);
    let ask = |transport| {
        let mut client = proxy.client(transport, ACME);
        std::thread::spawn(move || client.ask(format!("slow-1500.{transport}.test")).tenant())
    };
    let asking = TRANSPORTS.map(ask);
    eventually("all are in flight", || {
        TRANSPORTS
            .iter()
            .all(|it| !backend.seen(&format!("{it}.test")).is_empty())
    });
    proxy.process().signal(Signal::TERM);
    eventually("it says that it drains", || {
        proxy.get("/servingz").to_string().contains("draining")
    });
    assert_eq!(asking.map(|thread| thread.join().unwrap()), [ACME; 5]);
    assert_eq!(proxy.process().wait(), 0);
}

#[test]
fn takeovers_and_a_rollback_lose_no_query_and_tell_doq_clients_to_reconnect() {
    let backend = Backend::start("main");
    let mut proxy = Proxy::start(&two_tenants(&backend));
    run(Command::new("cp")
        .arg(binary())
        .arg(proxy.path("successor")))
    .ok();
    let load = Load::start(
        TRANSPORTS
            .iter()
            .chain(&[Transport::Udp; 4])
            .map(|it| proxy.target(*it, ACME)),
        "a.test",
    );
    for (program, workers) in [(proxy.path("successor"), 3), (binary(), 1), (binary(), 2)] {
        let namegate::client::Connection::Quic(quic) = proxy.client(Transport::Doq, ACME).0 else {
            unreachable!()
        };
        let mut stream = Stream::connect(&proxy.target(Transport::Tcp, GLOBEX));
        stream.write(&Query::from("slow-400.test").frame().repeat(20));
        proxy.configure(&format!("workers = {workers}"));
        let mut old = take_over(&mut proxy, program);

        assert_eq!(
            (old.wait(), &proxy.get("/v1/status")["workers"]),
            (0, &json!(workers))
        );
        for _ in 0..20 {
            assert_eq!(stream.reply().unwrap().tenant(), GLOBEX);
        }
        let closed = block_on(quic.closed());
        assert!(
            matches!(&closed, quinn::ConnectionError::ApplicationClosed(it) if it.error_code.into_inner() == 0),
            "{closed}"
        );
        load.wait_for(20);
    }
    let results = load.results();
    assert!(
        results
            .iter()
            .all(|it| it.ends_with(ACME) || it.starts_with("reconnected")),
        "{results:?}"
    );
}

#[test]
fn a_withdrawal_sent_during_a_takeover_holds() {
    let backend = Backend::start("main");
    for delay in [0, 10, 30, 100] {
        let rules = two_tenants(&backend);
        let mut proxy = Proxy::start(&rules);
        let mut open = proxy.client(Transport::Tcp, GLOBEX);
        let _successor = proxy.spawn(Command::new(binary()).args(["run", "--takeover"]));
        pause(delay);
        proxy.apply(
            &patched(&rules, json!({ "tenants": { "globex": null } })),
            "applied",
        );
        assert!(
            open.send(&Query::from("a.test").bytes(), PATIENCE / 3)
                .is_none_or(|reply| reply.rcode() == REFUSED)
        );
        while proxy.process().exit_code().is_none() {
            assert_eq!(proxy.ask(GLOBEX, "a.test").rcode(), REFUSED);
        }
        assert_eq!(
            [ACME, GLOBEX].map(|tenant| proxy.ask(tenant, "a.test").rcode()),
            [NOERROR, REFUSED]
        );
    }
}

#[test]
fn a_gate_that_the_disk_refused_passes_to_the_successor() {
    let backend = Backend::start("main");
    let mut proxy = Proxy::start(&two_tenants(&backend));
    let spare = proxy.path("state/gates.spare");
    std::fs::remove_file(&spare)
        .and_then(|()| std::fs::create_dir(&spare))
        .unwrap();
    assert_has(&proxy.cli("gate globex").ok(), &["NOT ON DISK"]);
    take_over(&mut proxy, binary());
    assert_eq!(proxy.ask(GLOBEX, "a.test").why(), (SERVFAIL, Some(14)));

    std::fs::remove_dir(&spare).unwrap();
    eventually("it is written", || {
        proxy.get("/v1/status")["durable"] == true
    });
    proxy.restart();
    assert_eq!(proxy.ask(GLOBEX, "a.test").why(), (SERVFAIL, Some(14)));
}

#[test]
fn the_old_process_goes_on_if_its_successor_fails() {
    let backend = Backend::start("main");
    let rules = two_tenants(&backend);
    let proxy = Proxy::start(&rules);
    let load = Load::start(
        TRANSPORTS.map(|transport| proxy.target(transport, ACME)),
        "a.test",
    );
    proxy.configure(&format!("metrics = {{ address = '{}' }}", backend.address));
    assert_has(
        &proxy.cli("run --takeover").exits(1).stderr,
        &["cannot listen for metrics"],
    );
    proxy.apply(
        &patched(&rules, json!({ "tenants": { "globex": null } })),
        "applied",
    );
    assert_eq!(load.results(), ["127.0.1.1: main 127.0.1.1 127.0.1.1"]);
}

#[test]
fn a_reload_during_a_takeover_that_fails_is_not_lost() {
    let backend = Backend::start("main");
    let mut proxy = Proxy::start(&two_tenants(&backend));
    let successor =
        std::os::unix::net::UnixStream::connect(proxy.path("state/takeover.sock")).unwrap();
    eventually("it has stopped applying", || {
        proxy.log().contains("taking over")
    });
    proxy.write(
        "rules.json",
        patched(
            &two_tenants(&backend),
            json!({ "tenants": { "globex": null } }),
        )
        .to_string(),
    );
    proxy.process().signal(Signal::HUP);
    eventually("the signal is handled", || {
        proxy.log().contains("certificates reloaded")
    });
    drop(successor);
    eventually("the file is applied", || {
        proxy.ask(GLOBEX, "a.test").rcode() == REFUSED
    });
}

#[test]
fn systemd_is_told_of_each_step() {
    let backend = Backend::start("main");
    let mut proxy = Proxy::prepare("", &two_tenants(&backend));
    let systemd = std::os::unix::net::UnixDatagram::bind(proxy.path("notify")).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let hears = |start: &str| {
        let mut message = [0; 256];
        let length = systemd.recv(&mut message).unwrap();
        assert_has(&String::from_utf8_lossy(&message[..length]), &[start]);
    };
    let mut command = Command::new(binary());
    command
        .args(["run", "--takeover"])
        .env("NOTIFY_SOCKET", proxy.path("notify"));
    proxy.launch(&mut command);
    hears("READY=1");
    proxy.process().signal(Signal::HUP);
    hears("RELOADING=1");
    hears("READY=1");
    proxy.launch(&mut command);
    hears(&format!("MAINPID={}", proxy.process().id()));
    hears("READY=1");
    proxy.process().signal(Signal::TERM);
    hears("STOPPING=1");
}
