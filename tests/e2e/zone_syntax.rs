//! Records and response policy zones, held to BIND's own readers.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use fastrand::Rng;
use namegate_core::list::{Action, List, Options};
use namegate_core::name::Name;
use namegate_core::wire::{Answer, Record, type_text};
use namegate_model::{for_seeds, pick};
use namegate_tests::*;

use crate::policies::builtin;

const ORIGIN: &str = "lab.example.";
const DIGEST: &str = "2bb183af5f22588179a53b0a98631fad1a292118";

const VALID: &[&str] = &[
    "A 10.0.0.1",
    "a 10.0.0.1 ; a comment",
    "TYPE1 10.0.0.1",
    r"A \# 4 0a00 0001",
    "AAAA ::ffff:10.0.0.1",
    "NS ns",
    "CNAME @",
    r"CNAME a\.b\032c.example.",
    "DNAME new.example.",
    "PTR host.example.",
    "MX 10 mail",
    "MX 0 .",
    "SOA ns hostmaster ( 4294967295 1h 15m 1w2d 60 )",
    r#"TXT "a\032b""#,
    r#"TXT "a;b" c\"d "" "\255\000" "(é)" e\ f"#,
    r#"TXT ( "one" "two" ) ; three"#,
    r#"TXT "a""b""#,
    "TXT @ $x #y",
    r#"SPF "v=spf1 -all""#,
    r#"HINFO "one cpu" os"#,
    "RP admin.example. txt",
    "AFSDB 1 afs",
    "KX 1 kx",
    "SRV 1 2 443 www",
    r#"NAPTR 100 10 "u" "e2u+sip" "!^.*$!sip:a@example!" ."#,
    "DS 1 8 1 2bb183af5f22588179a5 3b0a98631fad1a292118",
    "CDS 0 0 0 00",
    "DNSKEY 257 3 15 l02Woi0iS8Aa25FQkUd9RMzZHJpBoRQwAQEX1SxZJA4=",
    "SSHFP 1 1 2bb183af5f22588179a53b0a98631fad1a292118",
    "TLSA 3 1 0 ( 0102 0304 )",
    "SMIMEA 3 1 0 0102",
    "DHCID AAIBY2/AuCccgoJbsaxcQc9TUapptP69lOjxfNuVAA2kjEA=",
    "OPENPGPKEY AQID BAUG",
    "CERT 1 2 3 AQID BAUG",
    "CSYNC 1 3 A NS AAAA",
    r#"URI 1 2 "https://a.example/x;y""#,
    r#"CAA 128 issue "ca.example; account=1""#,
    r#"CAA 0 iodef "mailto:a@example""#,
    "HTTPS 0 www",
    r#"HTTPS 1 . port=443 alpn="h2,h3" ipv4hint=10.0.0.1,10.0.0.2 ipv6hint=fd00::1"#,
    r#"SVCB 1 svc mandatory=port,alpn alpn=h2 no-default-alpn port=1 key667="a\210b""#,
    r#"SVCB 1 . alpn="a\\,b,c" ech=AQID"#,
    r"TYPE65280 \# 3 abcdef",
    r"LOC \# 16 00 33 16 13 89 17 2d d0 70 be 15 f0 00 98 8d 20",
];

const INVALID: &[&str] = &[
    "A 10.0.0.1 junk",
    "A 10.0.0",
    "A 010.0.0.1",
    "A",
    r"A \# 3 0a0000",
    r"A \# 5 0a000001",
    r"CNAME \# 2 c000",
    "AAAA 10.0.0.1",
    "CNAME a b",
    "CNAME a..b",
    "MX mail",
    "MX 65536 mail",
    "MX +1 mail",
    "SOA ns h 1 2 3 4",
    "SOA ns h ( 1 2 3 4 5",
    "SOA ns h 1 2 3 4 1x",
    "TXT",
    r#"TXT "open"#,
    r#"TXT "\256""#,
    r#"TXT "\25""#,
    "TXT a )",
    "SRV 1 2 www",
    "DS 1 8 2 0102",
    "TLSA 3 1 0 010",
    "CAA 0 is-sue x",
    "HTTPS 1 . port=1 port=2",
    "HTTPS 1 . mandatory=port",
    "HTTPS 1 . colour=red",
    "HTTPS 1 . alpn=",
    "TYPE65280 abcdef",
    r"OPT \# 0",
    "NOSUCH 1",
];

/// Runs a script with BIND's tools, in `directory`.
fn with_bind(directory: &Path, script: &str) -> String {
    let root = provided("NAMEGATE_TRIXIE");
    std::fs::write(directory.join("script"), script).unwrap();
    let inside = format!("mount --bind . {root}/mnt; exec chroot {root} env -C /mnt sh script");
    let arguments = ["--map-root-user", "--mount", "sh", "-ec", &inside];
    run(Command::new("unshare")
        .args(arguments)
        .current_dir(directory))
    .ok()
}

/// The data of each record, if BIND accepts it.
fn bind_reads(records: &[String]) -> Vec<Option<Vec<u8>>> {
    let directory = tempfile::tempdir().unwrap();
    let mut script = String::new();
    for (number, record) in records.iter().enumerate() {
        let file = directory.path().join(number.to_string());
        std::fs::write(file, format!("IN {record}\n")).unwrap();
        script += &format!("named-rrchecker -u -o {ORIGIN} <{number} 2>errors || echo refused\n");
    }
    let output = with_bind(directory.path(), &script);
    assert_eq!(output.lines().count(), records.len(), "{output}");
    let data = |line: &str| {
        let (_, generic) = line.split_once("\\# ")?;
        Some(hex::decode(generic.split(' ').skip(1).collect::<String>()).unwrap())
    };
    output.lines().map(data).collect()
}

/// The record's data, if it is accepted without a warning.
fn we_read(record: &str) -> Option<Vec<u8>> {
    match Record::read(&format!("$ORIGIN {ORIGIN}\nname {record}")) {
        Ok((record, None)) => Some(record.data),
        _ => None,
    }
}

#[test]
fn a_client_gets_the_bytes_that_bind_makes_of_a_record() {
    let records: Vec<String> = VALID.iter().map(ToString::to_string).collect();
    let mut lines = vec![format!("$ORIGIN {ORIGIN}")];
    lines.extend(
        (0..)
            .zip(VALID)
            .map(|(n, record)| format!("n{n} 1h30m {record}")),
    );
    let backend = Backend::start("main");
    let change = json!({
        "policies": [builtin("records", json!({ "records": lines }))],
        "tenants": { "acme": { "follow_cnames": "never" } },
    });
    let proxy = Proxy::start(&two_tenants(&backend));
    let report = proxy.apply(&patched(&two_tenants(&backend), change), "applied");
    assert_eq!(report["warnings"], json!([]));
    for (number, expected) in bind_reads(&records).into_iter().enumerate() {
        let line = &lines[number + 1];
        let rtype = format!("{}\n{line}", lines[0])
            .parse::<Record>()
            .unwrap()
            .rtype;
        let query = format!("n{number}.{ORIGIN} {}", type_text(rtype));
        let reply = proxy.ask(ACME, &*query);
        let answer = Answer::read(&reply.view()).unwrap();
        let got = answer.records.first().map(|it| (it.ttl, it.data.clone()));
        assert!(expected.is_some(), "BIND refuses {line}");
        assert_eq!(got, expected.map(|data| (5400, data)), "{line}");
    }
}

#[test]
fn a_record_that_bind_refuses_is_refused_or_gets_a_warning() {
    let mut records: Vec<String> = INVALID.iter().map(ToString::to_string).collect();
    records.push(format!("TXT {}", "a".repeat(256)));
    records.push(format!("SSHFP 1 2 {DIGEST}"));
    for (record, data) in records.iter().zip(bind_reads(&records)) {
        assert_eq!(data, None, "BIND accepts {record}");
        assert_eq!(we_read(record), None, "{record}");
    }
}

#[test]
fn a_record_that_does_not_mean_what_it_says_gets_a_warning() {
    for (text, expected) in [
        (
            "a.test TXT one\nb.test TXT two",
            "after the end of its line",
        ),
        ("a.test CSYNC 1 4 A", "flags"),
        ("10.0.0.53 ns ns1", "has an address for its name"),
    ] {
        let (_, warning) = Record::read(text).unwrap();
        assert_has(&warning.expect(text).cause, &[expected]);
    }
    for text in [
        "; why\na.test TXT ( one ; first\n two )\n; done\n",
        "$ORIGIN in-addr.arpa.\n5.0.0.10 PTR db.lab.",
    ] {
        assert!(matches!(Record::read(text), Ok((_, None))), "{text}");
    }
}

#[test]
fn a_damaged_record_never_has_other_bytes_than_in_bind() {
    for_seeds(1, |random| {
        let pieces = [
            " ", "\\", "\"", ";", ".", "0", "9", "(", ")", "\\032", "@", ",", "",
        ];
        let mut records = Vec::new();
        while records.len() < 150 {
            let mut record: Vec<char> = pick(random, VALID).chars().collect();
            let at = random.usize(..record.len());
            record.splice(at..at + random.usize(..2), pick(random, &pieces).chars());
            let record = String::from_iter(record);
            if we_read(&record).is_some() {
                records.push(record);
            }
        }
        let mut compared = 0;
        for (record, expected) in records.iter().zip(bind_reads(&records)) {
            // BIND also checks what some fields mean, such as a NAPTR's expression.
            if expected.is_some() {
                assert_eq!(we_read(record), expected, "{record}");
                compared += 1;
            }
        }
        assert!(compared > records.len() * 3 / 4, "{compared}");
    });
}

/// An RPZ named `rpz.example`, in the many ways that a zone file can be written.
fn random_rpz(random: &mut Rng) -> String {
    let mut text = String::from(pick(
        random,
        &[
            "$ORIGIN rpz.example.\n$TTL 1h\n@ SOA ns. h. 1 2 3 4 5\n NS ns.\n",
            "$TTL 60\nrpz.example. IN SOA ns. h. ( 1 ; serial\n 2h 3\n 4 5 )\n@ NS ns.\n",
            "$ORIGIN .\n$TTL 2d\nrpz.example SOA ns. h. 1 2 3 4 5\n\tNS ns.\n$ORIGIN rpz.example.\n",
            "$TTL 5\n$ORIGIN example.\nRPZ 9 SOA ns. h. (\n1 2 3 4 5\n)\n NS ns.\n$ORIGIN rpz\n",
        ],
    ));
    let mut is_at_apex = true;
    for number in 0..40 {
        if random.u8(..4) == 0 {
            let origin = pick(random, &["rpz.example.", "test.RPZ.example.", "sub"]);
            text += &format!("$ORIGIN {origin} ; moved\n");
            is_at_apex = origin == "rpz.example.";
        } else if random.u8(..12) == 0 {
            text += &format!("$TTL {}m\n\n", random.u8(1..));
        }
        let owners = [
            "aN",
            "*.aN",
            "A.bN",
            "aN.rpz.example.",
            "a\\.N",
            "ns.N",
            "N.soa",
        ];
        let mut owner = pick(random, &owners).replace('N', &number.to_string());
        if !is_at_apex && random.u8(..8) == 0 {
            text += &format!("$ORIGIN o{number}\n");
            owner = "@".into();
        }
        let head = pick(random, &["", "IN", "300", "1d IN", "in 7"]);
        let rule = pick(
            random,
            &[
                "CNAME .",
                "cname *. ; empty",
                "CNAME rpz-passthru.",
                "CNAME ( \n rpz-drop. )",
                "CNAME rpz-tcp-only.",
                "CNAME garden",
                "A 10.0.0.1\n\tAAAA fd00::1\n 30 TXT \"a;b (c\" d",
                "MX 10 @",
            ],
        );
        text += &format!("{owner}\t{head} {rule}\n");
    }
    text
}

#[test]
fn an_rpz_has_the_rules_that_bind_finds_in_it() {
    for_seeds(12, |random| {
        let text = random_rpz(random);
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("zone"), &text).unwrap();
        let script = "named-compilezone -q -i none -k ignore -o flat rpz.example zone && cat flat";
        let flat = with_bind(directory.path(), script);
        let mut expected: BTreeMap<String, Vec<Record>> = BTreeMap::new();
        for record in flat.lines().map(|line| line.parse::<Record>().unwrap()) {
            if let Some(trigger) = record.name.strip_suffix(".rpz.example") {
                expected.entry(trigger.into()).or_default().push(record);
            }
        }
        let list = List::parse(text.as_bytes(), Options::default()).unwrap();
        assert_eq!(list.warnings(), [], "{text}");
        assert_eq!((list.len(), expected.len()), (40, 40), "{text}");
        for (trigger, records) in expected {
            let name: Name = trigger.replace('*', "x.y").parse().unwrap();
            let entry = list.find(name.wire());
            let action = entry.and_then(|entry| entry.action.clone());
            let action = action.unwrap_or_else(|| panic!("{trigger} is not in {text}"));
            let target = match action {
                Action::Nxdomain => ".",
                Action::Nodata => "*.",
                Action::Passthru => "rpz-passthru.",
                Action::Drop => "rpz-drop.",
                Action::TcpOnly => "rpz-tcp-only.",
                Action::LocalData(_) => {
                    let sorted = |records: Vec<Record>| -> BTreeMap<_, _> {
                        let pairs = records.into_iter().map(|it| (it.rtype, (it.ttl, it.data)));
                        pairs.collect()
                    };
                    let local = action.records(name.wire());
                    assert_eq!(sorted(local), sorted(records), "{trigger} in {text}");
                    continue;
                }
            };
            assert_eq!(records[0].data, target.parse::<Name>().unwrap().wire());
        }
    });
}
