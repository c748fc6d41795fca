//! Odd and large messages on real sockets. EDNS, truncation and TSIG are in the scenarios.

use namegate_core::wire::{MessageRef, edns, flag, set_u16};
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
    let query = Query::from("a.test").id(77);
    let plain = Query::from("a.test").id(77).opt(None);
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
fn a_large_reply_arrives_whole_over_every_stream() {
    let (_backend, proxy) = start(json!({}));
    let query = Query::from("big-600.test").opt(Some((512, 0)));
    for transport in &TRANSPORTS[1..] {
        let reply = proxy.client(*transport, ACME).ask(query.clone());
        assert_eq!(reply.message.answers.len(), 601);
    }
}
