//! DoQ, DoT and DoH, and their certificates.

use std::process::Command;
use std::sync::Arc;

use namegate::client::{Connection, Target};
use namegate::tls;
use namegate_core::wire::{edns, flag, rtype, set_u16};
use namegate_tests::*;
use quinn::{ConnectionError, ReadError, ReadToEndError};
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

fn start(settings: &str) -> (Backend, Proxy) {
    let backend = Backend::start("main");
    let proxy = Proxy::start_with(settings, &two_tenants(&backend));
    (backend, proxy)
}

fn quic(proxy: &Proxy) -> quinn::Connection {
    let Connection::Quic(connection) = proxy.client(Transport::Doq, ACME).0 else {
        unreachable!()
    };
    connection
}

/// Verifies the server as `name`, against one certificate.
fn verifying(proxy: &Proxy, transport: Transport, name: &str, certificate: &str) -> Option<Client> {
    let mut config = tls::trusting(Some(certificate.as_bytes())).unwrap();
    config.alpn_protocols = tls::alpn(transport);
    Client::try_connect(&Target {
        tls: Some((Arc::new(config), name.into())),
        ..proxy.target(transport, ACME)
    })
}

#[test]
fn doq_closes_the_connection_on_each_protocol_error() {
    let (_backend, proxy) = start("limits = { handshake_timeout_ms = 1000 }");
    let frame = Query::from("a.test").frame();
    for (what, bytes, ends, is_bidirectional) in [
        ("an ID", Query::from("a.test").id(1).frame(), true, true),
        (
            "an end inside the message",
            frame[..20].to_vec(),
            true,
            true,
        ),
        ("two queries", frame.repeat(2), true, true),
        ("no end", frame.clone(), false, true),
        (
            "keepalive",
            Query::from("a.test").option(edns::KEEPALIVE, &[]).frame(),
            true,
            true,
        ),
        ("a one-way stream", frame.clone(), true, false),
    ] {
        let connection = quic(&proxy);
        let closed = block_on(async {
            let (mut send, _receive) = if is_bidirectional {
                let (send, receive) = connection.open_bi().await.unwrap();
                (send, Some(receive))
            } else {
                (connection.open_uni().await.unwrap(), None)
            };
            send.write_all(&bytes).await.unwrap();
            if ends {
                send.finish().unwrap();
            }
            connection.closed().await
        });
        let ConnectionError::ApplicationClosed(close) = &closed else {
            panic!("{what}: {closed}");
        };
        assert_eq!(close.error_code, 2u32.into(), "{what}");
    }
}

#[test]
fn doq_cancels_one_stream_at_a_time_and_outlasts_a_flood_of_resets() {
    let backend = Backend::start("main");
    let settings = json!({ "rules": [{ "suffix": "drop.test", "action": "drop" }] });
    let policy = json!({ "name": "p", "module": "builtin:router", "settings": settings });
    let proxy = Proxy::start_with(
        "limits = { streams = 16 }",
        &patched(&two_tenants(&backend), json!({ "policies": [policy] })),
    );
    let connection = quic(&proxy);
    let load = Load::start([proxy.target(Transport::Doq, GLOBEX)], "a.test");
    block_on(async {
        let (mut send, mut receive) = connection.open_bi().await.unwrap();
        send.write_all(&Query::from("drop.test").frame())
            .await
            .unwrap();
        send.finish().unwrap();
        assert_eq!(
            receive.read_to_end(999).await,
            Err(ReadToEndError::Read(ReadError::Reset(1u32.into())))
        );
        for round in 0..600 {
            let (mut send, mut receive) = connection.open_bi().await.unwrap();
            send.write_all(&Query::from("slow-100.test").frame())
                .await
                .unwrap();
            if round % 2 == 0 {
                send.reset(3u32.into()).unwrap();
            } else {
                send.finish().unwrap();
                receive.stop(99u32.into()).unwrap();
            }
        }
    });
    assert_eq!(
        Client(Connection::Quic(connection)).ask("a.test").tenant(),
        ACME
    );
    assert_eq!(load.results(), ["127.0.1.2: main 127.0.1.2 127.0.1.2"]);
    eventually("nothing is left in flight", || {
        proxy.metric("queries_in_flight", "") == 0
    });
}

#[test]
fn a_query_that_is_too_large_gets_formerr_on_every_transport() {
    let (_backend, proxy) = start("");
    for transport in TRANSPORTS {
        assert_eq!(
            proxy
                .client(transport, ACME)
                .ask(Query::from("a.test").option(65001, &[0; 5000]))
                .rcode(),
            FORMERR
        );
    }
}

#[test]
fn a_doq_client_may_move_and_is_checked_again_where_it_arrives() {
    let backend = Backend::start("main");
    let rules = patched(
        &two_tenants(&backend),
        json!({ "tenants": { "acme": { "clients": ["127.0.9.1"] } } }),
    );
    let proxy = Proxy::start_with("limits = { quic_retry = true }", &rules);
    let endpoint =
        block_on(async { quinn::Endpoint::client("127.0.9.1:0".parse().unwrap()).unwrap() });
    let mut client = Client(Connection::Quic(
        block_on(proxy.target(Transport::Doq, ACME).quic(&endpoint)).unwrap(),
    ));
    for (source, expected) in [
        ("127.0.9.1", ACME),
        ("127.0.9.1", ACME),
        ("127.0.9.1", ACME),
        ("127.0.9.2", "REFUSED"),
    ] {
        client.ask("a.test");
        pause(50);
        block_on(async {
            endpoint
                .rebind(std::net::UdpSocket::bind((source, 0)).unwrap())
                .unwrap()
        });
        assert_eq!(client.ask("a.test").tenant(), expected);
    }
}

#[test]
fn a_doq_client_gains_nothing_by_an_address_that_its_handshake_did_not_prove() {
    let backend = Backend::start("main");
    let change = json!({
        "pools": { "main": { "identity": "proxy-client" } },
        "tenants": { "acme": { "clients": ["127.0.9.1", "127.0.9.3"] } },
    });
    let proxy = Proxy::start(&patched(&two_tenants(&backend), change));
    for (proven, expected) in [
        ("127.0.9.2", "REFUSED"),
        ("127.0.9.3", "main 127.0.9.3 127.0.1.1"),
    ] {
        let socket = format!("{proven}:0").parse().unwrap();
        let endpoint = block_on(async { quinn::Endpoint::client(socket).unwrap() });
        let mut client = Client(Connection::Quic(
            block_on(proxy.target(Transport::Doq, ACME).quic(&endpoint)).unwrap(),
        ));
        client.ask("a.test");
        pause(50);
        let allowed = std::net::UdpSocket::bind("127.0.9.1:0").unwrap();
        block_on(async { endpoint.rebind(allowed).unwrap() });
        assert_eq!(client.ask("a.test").text(), expected);
    }
}

#[test]
fn past_64_open_doq_handshakes_a_client_must_first_prove_its_address() {
    /// The form and type bits of a Retry packet (RFC 9000 §17.2.5).
    const RETRY: u8 = 0xb0;
    let (_backend, proxy) = start(
        "limits = { handshake_timeout_ms = 60000, idle_timeout_ms = 60000, \
         connections_per_client = 200 }",
    );
    let listener = proxy.target(Transport::Doq, ACME).address;
    let endpoint =
        block_on(async { quinn::Endpoint::client("127.0.0.1:0".parse().unwrap()).unwrap() });
    // They stay open, so that no later socket gets their ports and their late packets.
    let mut sockets = Vec::new();
    // Only a client's first packet is passed on, so its handshake never ends.
    let first_retry = (0..70).position(|_| {
        let [near, far] = [(); 2].map(|()| {
            let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            socket
        });
        let target = Target {
            address: near.local_addr().unwrap(),
            ..proxy.target(Transport::Doq, ACME)
        };
        let endpoint = endpoint.clone();
        let connecting = async move { target.quic(&endpoint).await.is_ok() };
        let client = block_on(async { tokio::spawn(connecting).abort_handle() });
        let mut packet = [0; 2048];
        let length = near.recv(&mut packet).unwrap();
        client.abort();
        far.send_to(&packet[..length], listener).unwrap();
        far.recv(&mut packet).unwrap();
        sockets.extend([near, far]);
        packet[0] & RETRY == RETRY
    });
    // The proxy's checks of its own listener may have a handshake open too.
    assert!(matches!(first_retry, Some(56..=64)), "{first_retry:?}");
    let reply = proxy.client(Transport::Doq, GLOBEX).ask("a.test");
    assert_eq!(reply.tenant(), GLOBEX);
}

#[test]
fn encrypted_replies_are_padded_and_padding_never_travels_in_clear() {
    let (backend, proxy) = start("");
    for transport in TRANSPORTS {
        let padded = proxy
            .client(transport, ACME)
            .ask(Query::from("a.test").option(edns::PADDING, &[0; 30]));
        assert_eq!(
            padded.bytes.len() == 468,
            transport.is_encrypted(),
            "{transport}"
        );
        assert_eq!(backend.last("a.test").option(edns::PADDING), None);
        let unpadded_query = proxy.client(transport, ACME).ask("a.test");
        assert_eq!(
            unpadded_query.option(edns::PADDING).is_some(),
            transport == Transport::Doq
        );
    }

    // Over DoQ a short reply looks like a longer one, whoever made it.
    for (tenant, name, size) in [
        (ACME, "a.test", 468),
        (ACME, "big-3.test", 468),
        (ACME, "big-5.test", 936),
        (NOBODY, "a.test", 468),
    ] {
        let reply = proxy.client(Transport::Doq, tenant).ask(name);
        assert_eq!(reply.bytes.len(), size, "{name}");
    }
    let without_edns = Query::from("a.test").opt(None);
    assert!(
        !proxy
            .client(Transport::Doq, ACME)
            .ask(without_edns)
            .view()
            .has_opt()
    );
}

#[test]
fn aioquic_gets_replies_that_come_after_many_bare_acknowledgements() {
    let (backend, proxy) = start("");
    backend.behave(|seen| {
        let address = Seen::record(rtype::A, 60, &[192, 0, 2, 1]);
        Act::Later(300, vec![seen.reply(NOERROR, [&[address], &[]], &[])])
    });
    let names: Vec<String> = (0..16).map(|n| format!("host{n}.test")).collect();
    let port = proxy.port(Transport::Doq).to_string();
    let said = run(Command::new(provided("NAMEGATE_PYTHON"))
        .arg(repository("tests/clients.py"))
        .args(["--port", &port, "doq", ACME])
        .args(&names))
    .ok();
    let expected: Vec<String> = names
        .iter()
        .map(|name| format!("{name} 192.0.2.1"))
        .collect();
    assert_eq!(said.lines().collect::<Vec<_>>(), expected);
}

#[test]
fn dot_never_speaks_clear_text_and_sends_close_notify() {
    let (backend, proxy) = start("limits = { idle_timeout_ms = 300 }");
    let target = proxy.target(Transport::Dot, ACME);
    assert!(
        Stream::connect(&target)
            .write(&Query::from("a.test").frame())
            .ends()
            .len()
            < 12
    );
    assert!(backend.seen("a.test").is_empty());
    // rustls reports an end without close_notify as an error.
    assert_eq!(
        block_on(async { target.stream().await.unwrap().read(&mut [0; 9]).await }).unwrap(),
        0
    );
}

#[test]
fn a_handshake_takes_one_round_trip_and_its_session_resumes_on_any_worker() {
    let (_backend, proxy) = start("");
    let config = Arc::new(tls::unverified());
    let kinds: Vec<_> = (0..8)
        .map(|_| {
            let mut session =
                rustls::ClientConnection::new(config.clone(), "localhost".try_into().unwrap())
                    .unwrap();
            let mut socket = Stream::connect(&proxy.target(Transport::Dot, ACME)).0;
            let mut stream = rustls::Stream::new(&mut session, &mut socket);
            std::io::Write::write_all(&mut stream, &Query::from("a.test").frame()).unwrap();
            std::io::Read::read_exact(&mut stream, &mut [0; 14]).unwrap();
            session.handshake_kind().unwrap()
        })
        .collect();
    assert_eq!(kinds[0], rustls::HandshakeKind::Full);
    assert_eq!(kinds[1..], [rustls::HandshakeKind::Resumed; 7]);
}

#[test]
fn certificates_are_chosen_by_name_and_reloaded_without_dropping_anyone() {
    let backend = Backend::start("main");
    let settings = "tls = { certificate = 'cert.pem', key = 'key.pem', \
                    more = [{ certificate = 'b.pem', key = 'b.key' }] }";
    let proxy = Proxy::prepare(settings, &two_tenants(&backend));
    let issue = |proxy: &Proxy| {
        let (certificate, key) = tls::self_signed(&["*.b.test"]).unwrap();
        proxy.write(
            "b.pem",
            format!("\u{feff}{}", certificate.replace('\n', "\r\n")),
        );
        proxy.write("b.key", key);
        certificate
    };
    let first = issue(&proxy);
    let mut proxy = proxy.started();
    let mut open = [Transport::Doq, Transport::Dot, Transport::Doh].map(|transport| {
        assert!(
            verifying(
                &proxy,
                transport,
                "localhost",
                &read(proxy.path("cert.pem"))
            )
            .is_some()
        );
        verifying(&proxy, transport, "dns.b.test", &first).unwrap()
    });

    let second = issue(&proxy);
    proxy.process().signal(Signal::HUP);
    eventually("the new one serves", || {
        verifying(&proxy, Transport::Doq, "dns.b.test", &second).is_some()
    });
    for client in &mut open {
        assert_eq!(client.ask("a.test").tenant(), ACME);
    }

    proxy.write("b.key", "half a file");
    proxy.process().signal(Signal::HUP);
    eventually("it complains", || {
        proxy.log().contains("certificates not reloaded")
    });
    assert!(verifying(&proxy, Transport::Dot, "dns.b.test", &second).is_some());
}

#[test]
fn doh_follows_rfc_8484_for_curl() {
    let (_backend, proxy) = start("");
    let curl = |path: &str, arguments: &[&str]| {
        let url = format!("https://{ACME}:{}{path}", proxy.port(Transport::Doh));
        let format = "%{http_version} %{http_code} %{content_type} %header{cache-control}";
        let mut command = Command::new("curl");
        run(command
            .current_dir(proxy.path(""))
            .args(["-sk", "--noproxy", "*", "-o", "body", "-w", format, &url])
            .args(arguments))
        .ok()
    };
    let post = |name: &str, version| {
        proxy.write("query", Query::from(name).bytes());
        curl(
            "/dns-query",
            &[
                version,
                "-H",
                "Content-Type: application/dns-message",
                "--data-binary",
                "@query",
            ],
        )
    };
    let body = || Reply::new(std::fs::read(proxy.path("body")).unwrap());
    for (flag, version) in [("--http2", "2"), ("--http1.1", "1.1")] {
        for (name, age) in [("ttl-42.test", 42), ("nx.test", 60), ("fail.test", 0)] {
            assert_eq!(
                post(name, flag),
                format!("{version} 200 application/dns-message private, max-age={age}")
            );
        }
        assert_eq!(body().rcode(), SERVFAIL);
        assert_has(
            &curl("/dns-query?dns=AAABAAABAAAAAAAAAWEEdGVzdAAAEAAB", &[flag]),
            &[" 200 "],
        );
        assert_eq!(body().tenant(), ACME);
        assert_has(
            &curl("/dns-query", &[flag, "--data-binary", "@query"]),
            &[" 415 "],
        );
        assert_has(&curl("/dns-query?dns=AAAB", &[flag]), &[" 400 "]);
        assert_has(&curl("/dns-query?dns=!", &[flag]), &[" 400 "]);
        assert_has(&curl("/dns-query", &[flag, "-X", "DELETE"]), &[" 405 "]);
        assert_has(&curl("/other", &[flag]), &[" 404 "]);
    }
}

/// The status line and headers of curl's response, in lower case.
fn http_head(proxy: &Proxy, target: &str, arguments: &[&str]) -> String {
    let url = format!("https://{ACME}:{}{target}", proxy.port(Transport::Doh));
    let mut curl = Command::new("curl");
    curl.current_dir(proxy.path(""))
        .args(["-sk", "--noproxy", "*", "-o", "body", "-D", "-", &url])
        .args(arguments);
    // Over HTTP/2 curl may call an early response an error, after it has shown it.
    String::from_utf8_lossy(&curl.output().unwrap().stdout).to_lowercase()
}

const POST_QUERY: [&str; 4] = [
    "-H",
    "Content-Type: application/dns-message",
    "--data-binary",
    "@query",
];
const GET_QUERY: &str = "/dns-query?dns=AAABAAABAAAAAAAAAWEEdGVzdAAAEAAB";

#[test]
fn doh_answers_head_as_it_would_get() {
    let (_backend, proxy) = start("");
    for version in ["--http2", "--http1.1"] {
        let head = http_head(&proxy, GET_QUERY, &[version, "--head"]);
        let get = http_head(&proxy, GET_QUERY, &[version]);
        let length = std::fs::read(proxy.path("body")).unwrap().len();
        let length = format!("content-length: {length}\r");
        for response in [head, get] {
            assert_has(&response, &[" 200", &length, "max-age=300", "\ndate: "]);
        }
        let refused = http_head(&proxy, GET_QUERY, &[version, "-X", "PUT"]);
        assert_has(&refused, &[" 405", "allow: get, head, post", "\ndate: "]);
    }
}

#[test]
fn doh_says_which_bodies_it_takes() {
    let (_backend, proxy) = start("");
    for version in ["--http2", "--http1.1"] {
        let post = |body: &[u8], header: &str| {
            proxy.write("query", body);
            let arguments = [&POST_QUERY[..], &[version, "-H", header]].concat();
            http_head(&proxy, "/dns-query", &arguments)
        };
        let query = Query::from("a.test").bytes();
        assert_has(
            &post(&query, "Content-Encoding: gzip"),
            &[" 415", "accept-encoding: identity"],
        );
        assert_has(&post(&query, "Content-Encoding: Identity"), &[" 200"]);
        // A client must take this media type, whatever it asked for (RFC 8484 §4.1).
        assert_has(&post(&query, "Accept: text/html"), &[" 200"]);
        let other_type = http_head(&proxy, "/dns-query", &[version, "--data-binary", "@query"]);
        assert_has(&other_type, &[" 415", "accept: application/dns-message"]);

        let mut largest = query.clone();
        largest.resize(65_535, 0);
        assert_has(&post(&largest, "Expect:"), &[" 200"]);
        let reply = Reply::new(std::fs::read(proxy.path("body")).unwrap());
        assert_eq!(reply.rcode(), FORMERR);
        largest.push(0);
        assert_has(&post(&largest, "Expect:"), &[" 413"]);
    }
}

#[test]
fn doh_lets_only_whole_answers_be_cached_and_not_for_ever() {
    let (backend, proxy) = start("");
    backend.behave(|seen| match seen.name.as_str() {
        "cut.test" => {
            let mut reply = seen.answer();
            set_u16(&mut reply, 2, flag::QR | flag::TC);
            Act::Reply(reply)
        }
        "no-soa.test" => {
            let alias = Seen::record(5, 300, b"\x04gone\0");
            Act::Reply(seen.reply(NXDOMAIN, [&[alias], &[]], &[]))
        }
        "empty.test" => seen.code(NOERROR),
        _ => seen.as_named(),
    });
    let names = [
        "ttl-2147483648.test",
        "cut.test",
        "no-soa.test",
        "empty.test",
    ];
    let ages = names.map(|name| {
        proxy.write("query", Query::from(name).bytes());
        let head = http_head(&proxy, "/dns-query", &POST_QUERY);
        let (_, rest) = head.split_once("max-age=").unwrap();
        rest.lines().next().unwrap().to_owned()
    });
    assert_eq!(ages, ["604800", "0", "0", "0"]);
}

#[test]
fn stalled_and_flooding_clients_stay_within_the_caps_while_others_are_served() {
    let (backend, proxy) = start(
        "limits = { handshake_timeout_ms = 1500, idle_timeout_ms = 1500, \
         connections_per_client = 20, streams = 16 }",
    );
    let load = Load::start(
        TRANSPORTS.map(|transport| proxy.target(transport, GLOBEX)),
        "a.test",
    );

    let stall = |transport| Stream::connect(&proxy.target(transport, ACME));
    let mut stalled: Vec<Stream> = [Transport::Dot, Transport::Doh]
        .repeat(20)
        .into_iter()
        .map(stall)
        .collect();
    for stream in &mut stalled {
        stream.write(&[0x16, 3, 1, 2, 0, 1]);
    }
    for stream in &mut stalled {
        stream.ends();
    }
    eventually("all are counted", || {
        proxy.metric("clients_shed_total", "") == 40
    });
    assert_eq!(
        (
            proxy.metric("clients_shed_total", "limit"),
            proxy.metric("clients_shed_total", "handshake")
        ),
        (20, 20)
    );

    let http1 = Target {
        tls: Some((tls::unverified().into(), "localhost".into())),
        ..proxy.target(Transport::Doh, ACME)
    };
    let post = "POST /dns-query HTTP/1.1\r\ncontent-type: application/dns-message\r\n\
                content-length: 40\r\n\r\nhalf";
    for half in ["GET /dns-qu", post] {
        let said = block_on(async {
            let mut stream = http1.stream().await.unwrap();
            let mut said = String::new();
            stream.write_all(half.as_bytes()).await.unwrap();
            let _ = stream.read_to_string(&mut said).await;
            said
        });
        assert_eq!(said.starts_with("HTTP/1.1 408"), half == post, "{said}");
    }

    // HTTP/2 "rapid reset": each request is cancelled as soon as it is sent.
    let path = b"/dns-query?dns=AAABAAABAAAAAAAABnNpbGVudAR0ZXN0AAAQAAE";
    let fields = [
        &[0x82, 0x87, 0x01, 1, b'x', 0x04, path.len() as u8][..],
        path,
    ]
    .concat();
    let frame = |kind, flags, id: u32, payload: &[u8]| {
        [
            &[0, 0, payload.len() as u8, kind, flags][..],
            &id.to_be_bytes(),
            payload,
        ]
        .concat()
    };
    let flood = (0..20_000).flat_map(|n| {
        [
            frame(1, 5, 2 * n + 1, &fields),
            frame(3, 0, 2 * n + 1, &[0, 0, 0, 8]),
        ]
        .concat()
    });
    let flood = [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(),
        frame(4, 0, 0, &[]),
        flood.collect(),
    ]
    .concat();
    block_on(async {
        let mut stream = proxy.target(Transport::Doh, ACME).stream().await.unwrap();
        let _ = stream.write_all(&flood).await;
        let _ = stream.read_to_end(&mut Vec::new()).await;
    });
    assert!(
        backend.seen("silent.test").len() <= 3 * 1024,
        "the tenant's in-flight cap bounds what reaches the backend"
    );
    eventually("the flood is cut off", || {
        proxy.metric("clients_shed_total", "protocol") > 0
    });
    assert_eq!(load.results(), ["127.0.1.2: main 127.0.1.2 127.0.1.2"]);
}
