//! Validation, EDNS, truncation, TSIG and names.

use namegate_core::wire::{MessageRef, edns, flag, rtype, set_u16};
use namegate_tests::*;

const SUBNET: [u8; 7] = [0, 1, 24, 0, 198, 51, 100];
const TSIG: &[u8] =
    b"\x03key\0\0\xfa\0\xff\0\0\0\0\0\x21\x0bhmac-sha256\0\0\0\0\0\0\x01\x01\x2c\0\x04mac!\x12\x34\0\0\0\0";

fn start(patch: Value) -> (Backend, Proxy) {
    let backend = Backend::start("main");
    let proxy = Proxy::start(&patched(&two_tenants(&backend), patch));
    (backend, proxy)
}

fn edited(query: &Query, edit: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = query.bytes();
    edit(&mut bytes);
    bytes
}

#[test]
fn broken_queries_get_their_error_and_never_reach_a_backend() {
    let (backend, proxy) = start(json!({}));
    let (query, plain) = (
        Query::from("a.test").id(77),
        Query::from("a.test").id(77).opt(None),
    );
    let named = |name: &[u8]| [&plain.bytes()[..12], name, &[0, 1, 0, 1]].concat();
    let opt = &query.bytes()[24..];
    let cases = [
        (
            "two questions",
            FORMERR,
            edited(&plain, |it| {
                it[5] = 2;
                it.extend(plain.bytes().split_off(12))
            }),
        ),
        (
            "no question",
            REFUSED,
            edited(&plain, |it| {
                it[5] = 0;
                it.truncate(12)
            }),
        ),
        ("TC set", FORMERR, query.clone().flags(flag::TC).bytes()),
        ("opcode 15", NOTIMP, query.clone().flags(15 << 11).bytes()),
        (
            "a label of 64 bytes",
            FORMERR,
            named(&[&[64][..], &[b'a'; 64], &[0]].concat()),
        ),
        (
            "a label that starts with bits 10",
            FORMERR,
            named(&[0x81, b'a', 0]),
        ),
        (
            "a name of 257 bytes",
            FORMERR,
            named(&[[1, b'a'].repeat(128), vec![0]].concat()),
        ),
        ("a pointer to itself", FORMERR, named(&[0xc0, 12])),
        ("a pointer forward", FORMERR, named(&[0xc0, 14])),
        (
            "a pointer out of the message",
            FORMERR,
            named(&[0xff, 0xff]),
        ),
        (
            "a cut question",
            FORMERR,
            edited(&plain, |it| it.truncate(20)),
        ),
        ("a false count", FORMERR, edited(&plain, |it| it[11] = 1)),
        (
            "a byte after the end",
            FORMERR,
            edited(&query, |it| it.push(0)),
        ),
        ("two OPTs", FORMERR, query.clone().record(opt).bytes()),
        (
            "an OPT that has an owner",
            FORMERR,
            plain.clone().record(&[&[1, b'a'], opt].concat()).bytes(),
        ),
        (
            "a cut option",
            FORMERR,
            edited(&query.clone().option(99, b"ab"), |it| set_u16(it, 37, 9)),
        ),
        ("EDNS version 1", BADVERS, edited(&query, |it| it[30] = 1)),
        (
            "a cookie of 9 bytes",
            FORMERR,
            query.clone().option(edns::COOKIE, &[0; 9]).bytes(),
        ),
        (
            "a TSIG that is not last",
            FORMERR,
            plain.clone().record(TSIG).record(opt).bytes(),
        ),
        (
            "two TSIGs",
            FORMERR,
            plain.clone().record(TSIG).record(TSIG).bytes(),
        ),
        (
            "over 4096 bytes",
            FORMERR,
            query.clone().option(99, &[0; 4100]).bytes(),
        ),
        ("AXFR", REFUSED, Query::from("a.test AXFR").id(77).bytes()),
        ("IXFR", REFUSED, Query::from("a.test IXFR").id(77).bytes()),
        ("NOTIFY", REFUSED, query.clone().flags(4 << 11).bytes()),
        (
            "UPDATE",
            REFUSED,
            Query::from("a.test SOA").id(77).flags(5 << 11).bytes(),
        ),
    ];
    for transport in [Transport::Udp, Transport::Tcp] {
        let mut client = proxy.client(transport, ACME);
        for (what, code, bytes) in &cases {
            let reply = MessageRef::parse(&block_on(client.0.ask(bytes)).unwrap())
                .map(|it| (it.id(), it.rcode(), it.has_opt(), it.edns_version()));
            let (id, rcode, has_opt, version) = reply.unwrap();
            assert_eq!(
                (id, rcode, version),
                (77, *code, 0),
                "{what} over {transport}"
            );
            assert!(
                has_opt || !["a cut option", "an OPT that has an owner"].contains(what),
                "{what}"
            );
        }
    }
    assert!(backend.seen("test").is_empty());

    for junk in [vec![0; 11], query.flags(flag::QR).bytes()] {
        assert!(proxy.client(Transport::Udp, ACME).gets_no_reply(&junk));
        let mut stream = Stream::connect(&proxy.target(Transport::Tcp, ACME));
        assert!(
            stream
                .write(&[0, junk.len() as u8])
                .write(&junk)
                .ends()
                .is_empty()
        );
    }
}

#[test]
fn the_proxys_own_replies_mirror_the_query() {
    let (_backend, proxy) = start(json!({}));
    let query = Query::from("MiXed.Test")
        .id(9)
        .flags(flag::RD | flag::CD | flag::AD)
        .opt(Some((4096, edns::DNSSEC_OK)));
    let reply = proxy.ask(NOBODY, query.clone());
    assert_eq!(
        (reply.view().id(), reply.view().flags()),
        (9, flag::QR | flag::RD | flag::CD | REFUSED)
    );
    assert_eq!(reply.view().name(), b"\x05MiXed\x04Test\0");
    assert_eq!(
        (reply.view().edns_flags(), reply.view().udp_size()),
        (edns::DNSSEC_OK, Some(1232))
    );
    assert!(!proxy.ask(NOBODY, query.opt(None)).view().has_opt());
}

#[test]
fn unknown_things_are_relayed_byte_for_byte() {
    let (backend, proxy) = start(json!({}));
    let query = Query::from("CaSe.test TYPE65280")
        .class(42)
        .id(5)
        .flags(0x0040)
        .opt(Some((1232, edns::DNSSEC_OK)));
    let query = query
        .option(4242, b"mine")
        .option(edns::COOKIE, b"12345678");
    let reply = proxy.ask(ACME, query.clone());
    let seen = backend.last("case.test");
    assert_eq!(seen.bytes[2..], query.bytes()[2..]);
    assert_eq!(
        (reply.view().id(), reply.view().flags()),
        (5, flag::QR | flag::RA | 0x0040)
    );
    assert_eq!(
        (reply.option(4242), reply.option(edns::COOKIE)),
        (Some(&b"mine"[..]), Some(&b"12345678"[..]))
    );
    assert_eq!(reply.view().edns_flags(), edns::DNSSEC_OK);

    let errors = [&[0, 15, 0, 2, 0, 3][..], &[0, 15, 0, 2, 0, 22]].concat();
    let sent = errors.clone();
    backend.behave(move |seen| Act::Reply(seen.reply(23, [&[], &[]], &sent)));
    let reply = proxy.ask(ACME, "badcookie.test");
    assert_eq!((reply.rcode(), reply.view().options()), (23, &errors[..]));
    assert_eq!(backend.seen("badcookie.test").len(), 1);
}

#[test]
fn options_that_belong_to_one_hop_stop_at_the_proxy() {
    let (backend, proxy) = start(json!({}));
    let query = Query::from("a.test")
        .option(edns::SUBNET, &SUBNET)
        .option(edns::KEEPALIVE, &[])
        .option(edns::PADDING, &[0; 9]);
    for transport in [Transport::Udp, Transport::Tcp] {
        assert!(
            proxy
                .client(transport, ACME)
                .ask(query.clone())
                .view()
                .options()
                .is_empty()
        );
        assert!(backend.last("a.test").view().options().is_empty());
    }
    assert_eq!(
        proxy
            .ask(
                ACME,
                Query::from("a.test").option(edns::SUBNET, &[0, 1, 0, 0])
            )
            .rcode(),
        NOERROR
    );

    backend.behave(|seen| Act::Reply(seen.reply(0, [&[], &[]], b"\0\x03\0\x02ns")));
    assert_eq!(
        proxy
            .ask(ACME, Query::from("a.test").option(edns::NSID, b"junk"))
            .option(edns::NSID),
        Some(&b"ns"[..])
    );
    assert_eq!(backend.last("a.test").option(edns::NSID), Some(&[][..]));
    assert_eq!(proxy.ask(ACME, "a.test").option(edns::NSID), None);
}

#[test]
fn editing_an_opt_that_is_not_last_moves_no_name_from_under_a_pointer() {
    let (backend, proxy) = start(json!({}));
    let query = Query::from("a.test").option(edns::SUBNET, &SUBNET);
    let first_at = query.bytes().len() as u8;
    let address = [0, 1, 0, 1, 0, 0, 0, 9, 0, 4, 192, 0, 2, 1];
    let query = query
        .record(&[b"\x05extra\xc0\x0c", &address[..]].concat())
        .record(&[&[0xc0, first_at], &address[..]].concat());
    assert_eq!(proxy.ask(ACME, query).rcode(), NOERROR);
    let relayed = Reply::new(backend.last("a.test").bytes).message.additionals;
    assert_eq!(
        relayed
            .iter()
            .map(|record| record.name.to_string())
            .collect::<Vec<_>>(),
        ["extra.a.test."; 2]
    );
}

#[test]
fn client_subnets_are_passed_or_set_and_the_cache_keeps_them_apart() {
    let backend = Backend::start("main");
    let pool = |ecs| json!({ "backends": [backend.address], "ecs": ecs, "cache": true, "timeout_ms": 300 });
    let patch = json!({ "pools": { "main": pool("pass"), "set": pool("set") }, "tenants": { "globex": { "routes": { ".": "set" } } } });
    let proxy = Proxy::start(&patched(&two_tenants(&backend), patch));
    let with =
        |name: &str, last| Query::from(name).option(edns::SUBNET, &[0, 1, 24, 0, 198, 51, last]);
    for last in [100, 101, 100] {
        assert_eq!(
            proxy
                .ask(ACME, with("pass.test", last))
                .option(edns::SUBNET)
                .unwrap()[6],
            last
        );
    }
    assert_eq!(backend.seen("pass.test").len(), 2);

    for (source, query) in [
        ("127.0.7.1", with("set.test", 1)),
        ("127.0.7.2", Query::from("set.test").opt(None)),
        ("127.0.8.1", "set.test".into()),
    ] {
        let has_opt = query.opt.is_some();
        let reply = proxy.client_from(source, Transport::Udp, GLOBEX).ask(query);
        assert_eq!(
            (reply.view().has_opt(), reply.option(edns::SUBNET)),
            (has_opt, None)
        );
    }
    let told: Vec<_> = backend
        .seen("set.test")
        .iter()
        .map(|seen| seen.option(edns::SUBNET).unwrap().to_vec())
        .collect();
    assert_eq!(told, [[0, 1, 24, 0, 127, 0, 7], [0, 1, 24, 0, 127, 0, 8]]);
    proxy.ask(
        GLOBEX,
        Query::from("private.test").option(edns::SUBNET, &[0, 1, 0, 0]),
    );
    assert_eq!(
        backend.last("private.test").option(edns::SUBNET),
        Some(&[0, 1, 0, 0][..])
    );

    backend
        .behave(|seen| Act::Reply(seen.reply(0, [&[], &[]], &[0, 8, 0, 7, 0, 1, 24, 24, 1, 2, 3])));
    assert_eq!(
        proxy.ask(ACME, with("other.test", 1)).rcode(),
        SERVFAIL,
        "a reply for another subnet is dropped"
    );
}

#[test]
fn udp_replies_are_truncated_to_the_smaller_limit() {
    let (backend, proxy) = start(json!({}));
    for (opt, records, is_cut) in [
        (None, 4, false),
        (None, 5, true),
        (Some(100), 4, false),
        (Some(100), 5, true),
        (Some(4096), 11, false),
        (Some(4096), 12, true),
    ] {
        let reply = proxy.ask(
            ACME,
            Query::from(format!("big-{records}.test")).opt(opt.map(|size| (size, 0))),
        );
        let expected = if is_cut { 0 } else { records + 1 };
        assert_eq!(
            (reply.has(flag::TC), reply.message.answers.len()),
            (is_cut, expected),
            "{opt:?} {records}"
        );
        assert_eq!(
            (reply.message.queries.len(), reply.view().has_opt()),
            (1, opt.is_some())
        );
    }
    for transport in &TRANSPORTS[1..] {
        assert_eq!(
            proxy
                .client(*transport, ACME)
                .ask(Query::from("big-600.test").opt(Some((512, 0))))
                .message
                .answers
                .len(),
            601
        );
    }
    backend.behave(|seen| {
        Act::Reply(edited(&Query::from("a.test").id(seen.view().id()), |it| {
            set_u16(it, 2, flag::QR | flag::TC)
        }))
    });
    assert!(
        proxy.ask(ACME, "a.test").has(flag::TC),
        "a backend's TC stays"
    );
}

#[test]
fn signed_messages_pass_unchanged_or_are_refused() {
    let (backend, proxy) = start(json!({ "pools": { "main": { "cache": true } } }));
    backend.behave(|seen| {
        let mut reply = [
            &seen.reply(
                0,
                [&[Seen::record(rtype::TXT, 60, b"\x01x")], &[]],
                b"\0\x0c\0\0",
            )[..],
            TSIG,
        ]
        .concat();
        reply[11] += 1;
        Act::Reply(if seen.view().layout.signed {
            reply
        } else {
            seen.answer()
        })
    });
    let signed = Query::from("a.test")
        .id(0x1234)
        .opt(Some((4000, 0)))
        .option(edns::PADDING, &[0; 3])
        .record(TSIG);
    for _ in 0..2 {
        let reply = proxy.client(Transport::Tcp, ACME).ask(signed.clone());
        assert!(
            reply.bytes.ends_with(TSIG)
                && reply.option(edns::PADDING).is_some()
                && reply.view().id() == 0x1234
        );
        assert_eq!(backend.last("a.test").bytes[2..], signed.bytes()[2..]);
    }
    assert_eq!(backend.seen("a.test").len(), 2, "it is not cached");
    assert_eq!(
        proxy
            .ask(
                ACME,
                Query::from("a.test")
                    .option(edns::SUBNET, &SUBNET)
                    .record(TSIG)
            )
            .rcode(),
        REFUSED
    );
}

#[test]
fn routes_match_whole_labels_and_the_longest_zone_wins() {
    let routes = json!({ "Example.COM.": { "action": "nxdomain" }, "ok.example.com": "main", "bücher.test": { "action": "refuse" }, "\\221.test": { "action": "refuse" } });
    let (_backend, proxy) = start(json!({ "tenants": { "acme": { "routes": routes } } }));
    for (name, code) in [
        ("A.EXAMPLE.com", NXDOMAIN),
        ("example.com", NXDOMAIN),
        ("badexample.com", NOERROR),
        ("a.ok.example.com", NOERROR),
        ("xn--bcher-kva.test", REFUSED),
    ] {
        assert_eq!(proxy.ask(ACME, name).rcode(), code, "{name}");
    }
    let mut client = proxy.client(Transport::Udp, ACME);
    for (name, at, byte, code) in [
        ("a_example.com", 14, b'.', NOERROR),
        ("_.test", 13, 0xdd, REFUSED),
        ("_.test", 13, 0xfd, NOERROR),
        ("_.test", 13, 0, NOERROR),
    ] {
        assert_eq!(
            client
                .send(&edited(&name.into(), |it| it[at] = byte), PATIENCE)
                .unwrap()
                .rcode(),
            code,
            "{byte}"
        );
    }
}
