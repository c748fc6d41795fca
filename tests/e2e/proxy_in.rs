//! PROXY v2 from a load balancer in front.

use std::time::Duration;

use namegate::client::Target;
use namegate_core::wire::proxy::{FIXED_SIZE, header, local_header};
use namegate_core::wire::set_u16;
use namegate_tests::*;

const BEHIND_BALANCER: &str = "listen = [
    { address = '0.0.0.0:0', proxy_from = ['127.0.5.0/24'] },
    { address = '0.0.0.0:0', protocols = ['dot'], proxy_from = ['127.0.5.0/24'] },
    { address = '0.0.0.0:0', protocols = ['doh'], proxy_from = ['127.0.5.0/24'] },
]";

fn start(settings: &str) -> (Backend, Proxy) {
    let backend = Backend::start("main");
    let rules = patched(
        &two_tenants(&backend),
        json!({ "pools": { "main": { "identity": "proxy-client" } } }),
    );
    let proxy = Proxy::start_with(settings, &rules);
    (backend, proxy)
}

fn speaking_for(client: &str) -> Vec<u8> {
    header(
        format!("{client}:999").parse().unwrap(),
        format!("{GLOBEX}:53").parse().unwrap(),
    )
}

/// `header` with these bytes after its addresses.
fn with_tlvs(header: &[u8], tlvs: &[u8]) -> Vec<u8> {
    let mut header = [header, tlvs].concat();
    let length = header.len() - FIXED_SIZE;
    set_u16(&mut header, 14, length as u16);
    header
}

fn ask(proxy: &Proxy, transport: Transport, from: &str, header: &[u8]) -> Option<String> {
    ask_within(proxy, transport, from, header, PATIENCE)
}

/// For a query that should get no reply. Over UDP, only silence shows that.
fn ask_in_vain(proxy: &Proxy, transport: Transport, from: &str, header: &[u8]) -> Option<String> {
    let wait = if transport == Transport::Udp {
        Duration::from_millis(300)
    } else {
        PATIENCE
    };
    ask_within(proxy, transport, from, header, wait)
}

fn ask_within(
    proxy: &Proxy,
    transport: Transport,
    from: &str,
    header: &[u8],
    wait: Duration,
) -> Option<String> {
    let target = Target {
        source: from.parse().ok(),
        header: header.into(),
        ..proxy.target(transport, ACME)
    };
    Some(
        Client::try_connect(&target)?
            .send(&Query::from("a.test").bytes(), wait)?
            .text(),
    )
}

#[test]
fn a_trusted_header_picks_tenant_and_client_and_no_other_does() {
    let (backend, proxy) = start(BEHIND_BALANCER);
    let good = speaking_for("10.1.2.3");
    let mut with_tlv = [&good[..], b"\xe0\0\x03abc"].concat();
    set_u16(&mut with_tlv, 14, 18);
    let changed = |at: usize, byte| [&good[..at], &[byte], &good[at + 1..]].concat();
    for transport in [
        Transport::Udp,
        Transport::Tcp,
        Transport::Dot,
        Transport::Doh,
    ] {
        let trusted = |header: &[u8]| ask(&proxy, transport, "127.0.5.1", header);
        assert_eq!(trusted(&with_tlv).unwrap(), "main 10.1.2.3 127.0.1.2");
        assert_eq!(
            backend.last("a.test").header.len(),
            28,
            "TLVs are not passed on"
        );
        // A stranger gets no handshake.
        assert_eq!(
            trusted(&speaking_for("203.0.113.1")).as_deref(),
            (!transport.is_encrypted()).then_some("REFUSED"),
            "the ACL sees the real client"
        );
        assert_eq!(
            trusted(&local_header()).unwrap(),
            "main 127.0.5.1 127.0.1.1"
        );
        for bad in [
            Vec::new(),
            changed(0, 0),
            changed(12, 0x11),
            changed(12, 0x2f),
            changed(13, 0x41),
            changed(13, 0x13),
            changed(13, 0),
        ] {
            let got = ask_in_vain(&proxy, transport, "127.0.5.1", &bad);
            assert_eq!(got, None, "{bad:?} over {transport}");
        }
        assert_eq!(ask_in_vain(&proxy, transport, "127.0.6.1", &good), None);
        assert_eq!(
            ask(&proxy, transport, "127.0.6.1", &local_header()).unwrap(),
            "REFUSED"
        );
    }
    assert!(proxy.is_ok("/servingz"));
}

#[test]
fn a_header_may_come_in_pieces() {
    let (_backend, proxy) =
        start("listen = [{ address = '0.0.0.0:0', proxy_from = ['127.0.0.0/8'] }]");
    let mut stream = Stream::connect(&proxy.target(Transport::Tcp, ACME));
    for piece in [speaking_for("10.0.0.1"), Query::from("a.test").frame()]
        .concat()
        .chunks(5)
    {
        stream.write(piece);
        pause(5);
    }
    assert_eq!(stream.reply().unwrap().tenant(), GLOBEX);
}

#[test]
fn on_any_other_listener_a_header_is_a_malformed_query() {
    let (backend, proxy) = start("limits = { idle_timeout_ms = 300 }");
    assert_eq!(
        ask(
            &proxy,
            Transport::Udp,
            "127.0.5.1",
            &speaking_for("10.0.0.1")
        )
        .unwrap(),
        "NOTIMP"
    );
    assert_eq!(
        ask(
            &proxy,
            Transport::Tcp,
            "127.0.5.1",
            &speaking_for("10.0.0.1")
        ),
        None
    );
    assert!(backend.seen("a.test").is_empty());
}

#[test]
fn a_datagram_that_does_not_fit_gets_formerr_even_if_its_start_is_a_query() {
    const LARGEST_DATAGRAM: usize = 4672;
    let (_backend, proxy) = start(BEHIND_BALANCER);
    let query = Query::from("a.test").bytes();
    let addresses = speaking_for("10.1.2.3");
    let length = LARGEST_DATAGRAM - addresses.len() - 3 - query.len();
    let no_op = [&[4][..], &(length as u16).to_be_bytes(), &vec![0; length]].concat();
    let mut client = Client::connect(&Target {
        source: "127.0.5.1".parse().ok(),
        header: with_tlvs(&addresses, &no_op),
        ..proxy.target(Transport::Udp, ACME)
    });
    for (excess, expected) in [(0, NOERROR), (1, FORMERR), (30_000, FORMERR)] {
        let datagram = [query.clone(), vec![0; excess]].concat();
        assert_eq!(client.send(&datagram, PATIENCE).unwrap().rcode(), expected);
    }
}

#[test]
fn a_header_is_checked_as_the_specification_says() {
    let (_backend, proxy) = start(BEHIND_BALANCER);
    let good = speaking_for("10.1.2.3");
    let changed =
        |header: &[u8], at: usize, byte| [&header[..at], &[byte], &header[at + 1..]].concat();
    let summed = with_tlvs(&good, b"\x04\0\x01x\x03\0\x04\xa4\xdf\x46\x20\xe0\0\0");
    let client = Some("main 10.1.2.3 127.0.1.2");
    let peer = Some("main 127.0.5.1 127.0.1.1");
    let table = [
        ("STREAM", good.clone(), client),
        ("DGRAM", changed(&good, 13, 0x12), client),
        ("a checksum", summed.clone(), client),
        ("a changed address", changed(&summed, 19, 4), None),
        ("a short checksum", with_tlvs(&good, b"\x03\0\x01x"), None),
        ("a TLV past the end", with_tlvs(&good, b"\xe0\0\x09x"), None),
        ("half a TLV", with_tlvs(&good, b"\xe0\0"), None),
        ("too few addresses", changed(&good, 13, 0x21), None),
        ("LOCAL with addresses", changed(&good, 12, 0x20), peer),
        ("LOCAL over IPv4", changed(&local_header(), 13, 0x11), peer),
        ("LOCAL over UNIX", changed(&local_header(), 13, 0x31), peer),
        ("LOCAL with junk", with_tlvs(&local_header(), b"x"), peer),
    ];
    let mut wrong = Vec::new();
    for transport in [Transport::Udp, Transport::Tcp] {
        for (what, header, expected) in &table {
            let got = match expected {
                Some(_) => ask(&proxy, transport, "127.0.5.1", header),
                None => ask_in_vain(&proxy, transport, "127.0.5.1", header),
            };
            if got.as_deref() != *expected {
                wrong.push(format!("{what} over {transport}: {got:?}"));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
