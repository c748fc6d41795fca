//! When a takeover must not go ahead, and those that are hard: a hung process, a wider address.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::time::Duration;

use namegate::client::Target;
use namegate_tests::*;

fn takeover() -> Command {
    let mut command = Command::new(binary());
    command.args(["run", "--takeover"]);
    command
}

/// Gives the log of a successor that must give up, and sees that the old process goes on.
#[track_caller]
pub fn refused(proxy: &mut Proxy, successor: &mut Command) -> String {
    let mut successor = proxy.spawn(successor);
    assert_eq!(successor.wait(), 1);
    assert_eq!(proxy.get("/v1/status")["pid"], proxy.process().id());
    assert_eq!(proxy.ask(ACME, "a.test").rcode(), NOERROR);
    successor.log()
}

#[test]
fn a_successor_that_cannot_load_a_policy_gives_up() {
    let backend = Backend::start("main");
    let policies = json!({ "policies": [misbehaving("own")] });
    let mut proxy = Proxy::start(&patched(&two_tenants(&backend), policies));
    // It finds its compiler through /proc, so without that and the cache it cannot load the module.
    std::fs::remove_dir_all(proxy.path("state/compiled")).unwrap();
    let inside = Namespace::new(&proxy.path(""), "mount -t tmpfs none /proc");
    let log = refused(
        &mut proxy,
        &mut inside.command("exec namegate run --takeover"),
    );
    assert_has(&log, &["cannot serve all", "policy own did not load"]);
    proxy.launch(&mut takeover());
}

#[test]
fn a_successor_may_lack_only_what_the_old_process_lacks() {
    let backend = Backend::start("main");
    let edns = json!({ "code": namegate_model::KEYED_CODE, "key": "key" });
    let keyed = json!({ "backends": [backend.address], "identity": "edns", "edns": edns });
    let rules = patched(
        &two_tenants(&backend),
        json!({ "pools": { "keyed": keyed } }),
    );
    let proxy = Proxy::prepare("keys = { key = 'edns.key' }", &rules);
    proxy.write("edns.key", "secret");
    let mut proxy = proxy.started();
    std::fs::remove_file(proxy.path("edns.key")).unwrap();
    assert_has(
        &refused(&mut proxy, &mut takeover()),
        &["pool keyed is waiting for the key"],
    );

    proxy.restart();
    assert_eq!(proxy.launch(&mut takeover()).unwrap().wait(), 0);
}

#[test]
fn a_successor_that_finds_other_rules_on_disk_gives_up() {
    let backend = Backend::start("main");
    let mut proxy = Proxy::start(&two_tenants(&backend));
    let earlier = std::fs::read(proxy.path("state/rules.retained")).unwrap();
    let without_globex = json!({ "tenants": { "globex": null } });
    proxy.apply(&patched(&two_tenants(&backend), without_globex), "applied");
    proxy.write("state/rules.retained", earlier);
    assert_has(
        &refused(&mut proxy, &mut takeover()),
        &["does not hold the rules"],
    );
    assert_eq!(proxy.ask(GLOBEX, "a.test").rcode(), REFUSED);
}

#[test]
fn a_second_takeover_kills_the_process_that_hangs() {
    let backend = Backend::start("main");
    let patient = json!({ "pools": { "main": { "timeout_ms": 20_000 } } });
    let mut proxy = Proxy::start(&patched(&two_tenants(&backend), patient));
    // It is not waited for, so its PID goes to nobody else.
    let _first = proxy.launch(&mut takeover());
    let mut stream = Stream::connect(&proxy.target(Transport::Tcp, ACME));
    stream.write(&Query::from("slow-15000.test").frame());
    eventually("it is in flight", || {
        !backend.seen("slow-15000.test").is_empty()
    });

    let third = proxy.spawn(&mut takeover());
    eventually("the second drains", || proxy.log().contains("draining"));
    proxy.process().signal(Signal::STOP);
    assert_eq!(proxy.process().wait(), -1);
    eventually("the third takes requests", || {
        let status = proxy.try_http("GET", "/v1/status", &[], "");
        status.is_some_and(|(_, status)| status["pid"] == third.id())
    });
}

/// Asks every 50 ms until it sees the connection close. Gives how many queries got no reply.
async fn unanswered_at_close(target: Target) -> usize {
    use tokio::io::AsyncWriteExt;
    let (mut reader, mut writer) = tokio::io::split(target.stream().await.unwrap());
    let mut sent = 0;
    let mut answered = 0;
    let send = async {
        loop {
            // A reply is owed most of the time, but not always.
            let name = if sent % 8 == 0 {
                "slow-270.test"
            } else {
                "a.test"
            };
            sent += 1;
            let _ = writer.write_all(&Query::from(name).frame()).await;
            let _ = writer.flush().await;
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    let receive = async {
        while namegate::client::read_frame(&mut reader).await.is_ok() {
            answered += 1;
        }
    };
    tokio::select! {
        biased;
        () = receive => {}
        () = send => {}
    }
    sent - answered
}

#[test]
fn a_stream_client_that_keeps_asking_gets_every_reply_before_the_close() {
    let backend = Backend::start("main");
    let mut proxy = Proxy::start(&two_tenants(&backend));
    let mut clients = Vec::new();
    for transport in [Transport::Tcp, Transport::Dot].repeat(8) {
        let target = proxy.target(transport, ACME);
        clients.push(std::thread::spawn(move || {
            block_on(unanswered_at_close(target))
        }));
        pause(25);
    }
    eventually("all have begun", || {
        backend.seen("slow-270.test").len() >= 32
    });
    proxy.launch(&mut takeover());
    let lost: Vec<usize> = clients.into_iter().map(|it| it.join().unwrap()).collect();
    // A query may still cross the close on the wire.
    assert!(lost.iter().sum::<usize>() <= 2, "{lost:?}");
}

#[test]
fn a_takeover_may_widen_an_address_and_narrow_it_again() {
    let backend = Backend::start("main");
    let [plain, secure, metrics] = [(); 3].map(|()| free_port());
    let settings = |host: &str| {
        format!(
            "listen = [{{ address = '{host}:{plain}' }}, \
             {{ address = '{host}:{secure}', protocols = ['dot', 'doq'] }}]\n\
             metrics = {{ address = '{host}:{metrics}' }}"
        )
    };
    let is_live_at = |host: &str| {
        let address = SocketAddr::new(host.parse().unwrap(), metrics);
        let mut stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        reply.contains("200 OK")
    };
    let transports = [
        Transport::Udp,
        Transport::Tcp,
        Transport::Dot,
        Transport::Doq,
    ];
    let mut proxy = Proxy::start_with(&settings(ACME), &two_tenants(&backend));
    let load = Load::start(transports.map(|it| proxy.target(it, ACME)), "a.test");
    for (host, tenant) in [
        ("0.0.0.0", GLOBEX),
        ("[::]", GLOBEX),
        ("[::]", ACME),
        (ACME, ACME),
    ] {
        proxy.configure(&settings(host));
        assert_eq!(proxy.launch(&mut takeover()).unwrap().wait(), 0);
        for transport in transports {
            assert_eq!(
                proxy.client(transport, tenant).ask("a.test").tenant(),
                tenant
            );
        }
        assert!(is_live_at(ACME) && is_live_at(tenant), "{host}");
        assert_eq!(
            proxy.get("/v1/status")["listeners"]
                .as_array()
                .unwrap()
                .len(),
            4
        );
        load.wait_for(20);
    }
    let results = load.results();
    let is_good = |it: &String| it.ends_with(ACME) || it.starts_with("reconnected");
    assert!(results.iter().all(is_good), "{results:?}");

    // These could not start afresh.
    proxy.configure(&format!(
        "listen = [{{ address = '{ACME}:{plain}' }}, {{ address = '0.0.0.0:{plain}' }}]"
    ));
    let log = refused(&mut proxy, &mut takeover());
    assert!(
        log.contains("in use") && !log.contains("--takeover"),
        "{log}"
    );
}

#[test]
fn a_process_on_standby_serves_again_when_its_successor_dies_and_never_its_old_rules() {
    let backend = Backend::start("main");
    let mut proxy = Proxy::prepare("", &two_tenants(&backend));
    proxy.launch(takeover().arg("--standby"));
    let mut first = proxy.launch(&mut takeover()).unwrap();
    eventually("it stands by", || first.log().contains("standing by"));
    first.signal(Signal::HUP);
    assert_eq!(proxy.http("DELETE", "/v1/tenants/globex", "").0, 200);
    assert_eq!(proxy.get("/v1/status")["pid"], proxy.process().id());

    proxy.kill();
    let mut status = Value::Null;
    eventually("the first process serves again", || {
        let reply = proxy.try_http("GET", "/v1/status", &[], "");
        status = reply.map_or(Value::Null, |(_, body)| body);
        status["pid"] == first.id()
    });
    // The admin socket waits only half a second for the first probes.
    eventually("its listeners pass their probes", || {
        proxy.get("/v1/status")["serving"] == true
    });
    assert_eq!(status["tenants"], 1);

    proxy.launch(&mut takeover());
    eventually("it stands by again", || {
        first.log().matches("standing by").count() == 2
    });
    first.signal(Signal::TERM);
    assert_eq!(first.wait(), 0);
    assert_eq!(proxy.ask(ACME, "a.test").rcode(), NOERROR);
}

#[test]
fn the_ready_file_tells_which_process_serves() {
    let backend = Backend::start("main");
    let mut proxy = Proxy::prepare("", &two_tenants(&backend));
    proxy.launch(takeover().args(["--ready-file", "old"]));
    eventually("it is written", || proxy.path("old").exists());

    for bad in ["no/such/directory", "rules.json"] {
        let mut successor = proxy.spawn(takeover().args(["--ready-file", bad]));
        assert_eq!(successor.wait(), 2);
        assert_has(&successor.log(), &[bad, "--ready-file"]);
    }
    assert!(proxy.path("rules.json").exists());

    // While the old process is stopped, no takeover can end.
    proxy.write("new", "");
    proxy.process().signal(Signal::STOP);
    let _successor = proxy.spawn(takeover().args(["--ready-file", "new"]));
    eventually("a leftover is removed", || !proxy.path("new").exists());
    proxy.process().signal(Signal::CONT);
    eventually("it has taken over", || proxy.path("new").exists());
    assert!(!proxy.path("old").exists());
}
