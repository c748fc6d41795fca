//! TCP clients: framing, pipelining, timeouts and caps.

use std::io::Write;
use std::net::Shutdown;
use std::process::Command;

use namegate_tests::*;

fn start(settings: &str) -> (Backend, Proxy, Stream) {
    let backend = Backend::start("main");
    let proxy = Proxy::start_with(settings, &two_tenants(&backend));
    let stream = Stream::connect(&proxy.target(Transport::Tcp, ACME));
    (backend, proxy, stream)
}

#[test]
fn reads_may_split_anywhere() {
    let (_backend, _proxy, mut stream) = start("");
    let two = [
        Query::from("a.test").id(1).frame(),
        Query::from("b.test").id(2).frame(),
    ]
    .concat();
    for cut in 1..two.len() {
        stream.write(&two[..cut]);
        pause(1);
        stream.write(&two[cut..]);
        assert_eq!(
            stream.reply().unwrap().view().id() + stream.reply().unwrap().view().id(),
            3
        );
    }
}

#[test]
fn pipelined_queries_are_answered_when_ready_even_with_one_id_and_a_half_close() {
    let (_backend, _proxy, mut stream) = start("");
    stream.write(
        &[
            Query::from("slow-300.test").id(7).frame(),
            Query::from("quick.test").id(7).frame(),
        ]
        .concat(),
    );
    stream.0.shutdown(Shutdown::Write).unwrap();
    for name in ["quick.test.", "slow-300.test."] {
        let reply = stream.reply().unwrap();
        assert_eq!(
            (reply.view().id(), reply.message.queries[0].name.to_string()),
            (7, name.into())
        );
    }
    assert!(stream.reply().is_none());
}

#[test]
fn at_the_stream_cap_reading_pauses_and_nothing_is_lost() {
    let backend = Backend::start("main");
    let patient = json!({ "pools": { "main": { "timeout_ms": 60_000 } } });
    let rules = patched(&two_tenants(&backend), patient);
    let proxy = Proxy::start_with("limits = { streams = 4 }", &rules);
    let mut stream = Stream::connect(&proxy.target(Transport::Tcp, ACME));
    // The first four must still wait when they are counted, even on a stalled machine.
    let name = |id: u16| {
        if id < 4 {
            "slow-2000.test"
        } else {
            "slow-200.test"
        }
    };
    stream.write(
        &(0..12)
            .flat_map(|id| Query::from(name(id)).id(id).frame())
            .collect::<Vec<_>>(),
    );
    eventually("four are sent", || backend.seen("test").len() >= 4);
    assert_eq!(backend.seen("test").len(), 4);
    assert_eq!(
        (0..12)
            .map(|_| stream.reply().unwrap().view().id())
            .sum::<u16>(),
        66
    );
}

#[test]
fn only_a_whole_message_keeps_a_connection_open() {
    let (_backend, _proxy, mut stream) = start("limits = { idle_timeout_ms = 2000 }");
    // Together the pauses outlast the timeout, and each leaves room for a stall.
    for _ in 0..30 {
        pause(100);
        assert!(
            stream
                .write(&Query::from("a.test").frame())
                .reply()
                .is_some()
        );
    }
    stream.write(&[0x0f, 0xff]);
    eventually("a trickle is cut off", || stream.0.write_all(&[0]).is_err());
}

#[test]
fn a_client_that_never_reads_is_dropped() {
    let (_backend, proxy, mut stream) = start("limits = { idle_timeout_ms = 500 }");
    stream.write(&Query::from("big-600.test").frame().repeat(400));
    eventually("it is shed", || {
        proxy.metric("clients_shed_total", "slow_reader") == 1
    });
    assert_eq!(
        proxy.client(Transport::Tcp, ACME).ask("a.test").tenant(),
        ACME
    );
}

#[test]
fn connections_are_capped_by_client_and_by_tenant() {
    let (_backend, proxy, first) =
        start("limits = { connections_per_client = 8, connections_per_tenant = 12 }");
    drop(first);
    eventually("only the proxy's four probes are connected", || {
        proxy.metric("client_connections", "") == 4
    });
    let open = |source: &str, tenant| {
        let mut clients: Vec<Client> = (0..10)
            .map(|_| proxy.client_from(source, Transport::Tcp, tenant))
            .collect();
        clients.retain_mut(|client| {
            client
                .send(&Query::from("a.test").bytes(), PATIENCE)
                .is_some()
        });
        clients
    };
    let held = [
        open("127.0.9.1", ACME),
        open("127.0.9.2", ACME),
        open("127.0.9.1", GLOBEX),
    ];
    assert_eq!(held.each_ref().map(Vec::len), [8, 4, 8]);
    // A connection is closed before it is counted.
    let shed = || proxy.metric("clients_shed_total", "limit");
    eventually("the others are counted", || shed() >= 10);
    assert_eq!(shed(), 10);
}

#[test]
fn running_out_of_descriptors_sheds_load_and_recovers() {
    let (_backend, mut proxy, _) = start("workers = 1");
    assert_eq!(proxy.ask(ACME, "a.test").tenant(), ACME);
    let pid = proxy.process().id();
    let limit = proxy.process().descriptors() + 10;
    run(Command::new("prlimit").args([format!("--pid={pid}"), format!("--nofile={limit}")])).ok();

    let flood: Vec<Stream> = (0..60)
        .map(|_| Stream::connect(&proxy.target(Transport::Tcp, GLOBEX)))
        .collect();
    eventually("every descriptor is used", || {
        proxy.process().descriptors() >= limit
    });
    pause(100);
    assert_eq!(
        proxy.ask(ACME, "a.test").tenant(),
        ACME,
        "a tenant that has its backend connection is served"
    );
    assert_eq!(proxy.ask(GLOBEX, "a.test").why(), (SERVFAIL, Some(23)));
    drop(flood);
    eventually("it recovers", || {
        proxy.client(Transport::Tcp, GLOBEX).ask("a.test").tenant() == GLOBEX
    });
    assert!(proxy.metric("clients_shed_total", "descriptors") > 0);
}
