use super::Listing::{Absent, Excepted, Listed};
use super::*;
use crate::name::Name;

fn parse_with(text: &str, options: Options) -> List {
    List::parse(text.as_bytes(), options).unwrap_or_else(|error| panic!("{text}: {error:?}"))
}

fn parse(text: &str) -> List {
    parse_with(text, Options::default())
}

fn find<'a>(list: &'a List, name: &str) -> Option<&'a Entry> {
    match name.parse() {
        Ok(address) => list.find_address(address),
        Err(_) => list.find(name.parse::<Name>().unwrap().wire()),
    }
}

#[track_caller]
fn check(list: &List, expected: &[(&str, Listing)]) {
    for (name, listing) in expected {
        let found = find(list, name).map_or(Absent, Entry::listing);
        assert_eq!(found, *listing, "{name}");
    }
}

/// Each warning has the text at its place.
#[track_caller]
fn check_warnings(list: &List, expected: &[&str]) {
    let warnings = list.warnings();
    assert_eq!(warnings.len(), expected.len(), "{warnings:#?}");
    for (warning, part) in warnings.iter().zip(expected) {
        assert!(warning.to_string().contains(part), "{part}: {warning}");
    }
}

#[test]
fn plain_hosts_and_rpz_lines_mix() {
    let list = parse(
        "\u{feff}# plain\r\nAds.Example.\r\n!ok.ads.example\r\n*.wild.example\r\n! Title: mixed\n\
        127.0.0.1 localhost\r\nfe80::1%lo0 localhost\r\n255.255.255.255 broadcasthost\n\
        0.0.0.0\thost.example other.example # hosts\r\n\
        $TTL 60\n$ORIGIN rpz.test.\n@ IN SOA ns h (\n 1 2 3\n 4 5 )\n  NS localhost.\n\
        rpz.example CNAME .\n*.zone.example.rpz.test. 60 IN CNAME .\n\
        fine.zone.example CNAME rpz-passthru.\n  indented.example CNAME . # why\n\
        192.0.2.0/24\n!192.0.2.128/25\n2001:db8::1",
    );
    check(
        &list,
        &[
            ("ads.example", Listed),
            ("x.y.ads.example", Listed),
            ("badads.example", Absent),
            ("x.ok.ads.example", Excepted),
            ("wild.example", Absent),
            ("a.wild.example", Listed),
            ("localhost", Absent),
            ("other.example", Listed),
            ("a.host.example", Absent),
            ("rpz.example", Listed),
            ("a.rpz.example", Absent),
            ("a.zone.example", Listed),
            ("fine.zone.example", Excepted),
            ("indented.example", Listed),
            ("::ffff:192.0.2.9", Listed),
            ("192.0.2.200", Excepted),
            ("2001:db8::2", Absent),
        ],
    );
    check_warnings(&list, &[]);
    check(&parse("# old\rads.example\r"), &[("ads.example", Listed)]);
}

#[test]
fn each_syntax_covers_what_its_own_program_does() {
    for (line, itself, below) in [
        ("||ads.example^", Listed, Listed),
        ("||ads.example^|", Listed, Listed),
        ("||ADS.example^$important # why", Listed, Listed),
        ("||*.ads.example^", Absent, Listed),
        ("[Adblock Plus 2.0]\n|ads.example^", Listed, Absent),
        ("@@||ads.example^", Excepted, Excepted),
        ("address=/ads.example/#", Listed, Listed),
        (
            "address=/b.example/.ads.example/0.0.0.0 # why",
            Listed,
            Listed,
        ),
        ("address=/ads.example/::", Listed, Listed),
        ("address=/*.ads.example/", Absent, Listed),
        ("local=/ads.example/", Listed, Listed),
        ("server=/ads.example/", Listed, Listed),
        ("server=/ads.example/#", Excepted, Excepted),
        (
            "server:\n local-zone: \"ads.example.\" always_null",
            Listed,
            Listed,
        ),
        ("local-zone: ads.example static # why", Listed, Listed),
        (
            "local-zone: \"ads.example\" always_transparent",
            Excepted,
            Excepted,
        ),
        (
            "local-data: \"ads.example. 60 IN A 0.0.0.0\"",
            Listed,
            Absent,
        ),
        (
            "local-zone: ads.example transparent\nlocal-data: 'ads.example AAAA ::'",
            Listed,
            Excepted,
        ),
    ] {
        let list = parse(&format!("{line}\nfirst.test"));
        println!("{line}");
        check(&list, &[("ads.example", itself), ("a.ads.example", below)]);
        check(&list, &[("example", Absent), ("first.test", Listed)]);
        check_warnings(&list, &[]);
    }
}

#[test]
fn a_rule_that_dns_cannot_obey_is_counted_and_lists_nothing() {
    let adblock = [
        "||ads.example/banner.gif",
        "||ads.example^$third-party",
        "||ads.example^$important,dnstype=AAAA",
        "||ads.example^$client=10.0.0.1",
        "||ads.example:8080^",
        "||192.0.0.0/8",
        "||ads*.example^",
        "||ads.",
        "@@||ads.example^$document",
        "|https://ads.example/",
        "/^ads\\.example$/",
        "ads.example##.banner",
        "ads.example#@#.banner",
        "ads.example#?#div:has(> a)",
        "ads.example#$#body { color: red; }",
        "ads.example$$script",
        "##.banner",
        ".example",
        "-ads.",
        "example",
        "*$script",
    ];
    let others = [
        "ads.example/path",
        "ad*.example",
        r"(^|\.)ads[0-9]{1,2}\.example$",
        "*",
        "address=/#/0.0.0.0",
        "server=/ads.example/192.0.2.1",
        "ipset=/ads.example/ads",
        "local-zone: \".\" refuse",
        "local-zone: \"ads.example\" nodefault",
        "local-data: \"ads.example TXT hello\"",
        "ads.example.rpz-nsdname CNAME .",
        "32.1.2.0.192.rpz-client-ip CNAME .",
    ];
    for (header, rules) in [("[Adblock Plus]", &adblock[..]), ("# list", &others)] {
        let list = parse(&format!("{header}\nfirst.test\n{}", rules.join("\n")));
        assert_eq!(list.len(), 1);
        let expected = format!(
            "has {} lines that a DNS server cannot obey (line 3 is {:?}): skipped",
            rules.len(),
            rules[0]
        );
        check_warnings(&list, &[&expected]);
    }
}

#[test]
fn an_exclamation_mark_is_a_comment_only_in_an_adblock_file() {
    let ok = "ok.ads.example";
    check(&parse("ads.example\n!ok.ads.example"), &[(ok, Excepted)]);
    check(&parse("!ok.ads.example\n||ads.example^"), &[(ok, Listed)]);
    check(
        &parse("[Adblock]\nads.example\n!ok.ads.example"),
        &[(ok, Listed)],
    );
}

#[test]
fn adblock_rules_take_precedence_as_in_adguard() {
    let list = parse(
        "@@||a.example^\n||x.a.example^\n||y.a.example^$important\n@@||z.y.a.example^\n\
        @@||w.y.a.example^$important\n||off.example^\n||off.example^$badfilter\n||192.0.2.1^",
    );
    check(
        &list,
        &[
            ("x.a.example", Excepted),
            ("y.a.example", Listed),
            ("z.y.a.example", Listed),
            ("w.y.a.example", Excepted),
            ("off.example", Absent),
            ("192.0.2.1", Listed),
        ],
    );
    check_warnings(&list, &[]);
}

#[test]
fn a_list_of_only_wildcards_has_to_say_what_they_mean() {
    for (wildcards, itself, warnings) in [
        (None, Absent, &["wildcards = \"cover-name\""][..]),
        (Some(Wildcards::BelowOnly), Absent, &[]),
        (Some(Wildcards::CoverName), Listed, &[]),
    ] {
        let options = Options {
            wildcards,
            values: false,
        };
        let list = parse_with("*.ads.example\n!ok.ads.example", options);
        check(&list, &[("ads.example", itself), ("a.ads.example", Listed)]);
        check_warnings(&list, warnings);
    }
}

#[test]
fn the_longest_match_gives_the_value() {
    let mut text = String::from(
        "example wide\n a.example  two words # why\n*.b.example below\nbare.example\n\
        10.0.0.0/8 wide\n10.1.0.0/16 eu\n10.1.0.1 one\n::/0 v6\n",
    );
    text.extend((0..1000).map(|number| format!("n{number}.test {number}\n")));
    let options = Options {
        wildcards: None,
        values: true,
    };
    let list = parse_with(&text, options);
    for (key, value) in [
        ("x.example", Some("wide")),
        ("x.a.example", Some("two words")),
        ("b.example", Some("wide")),
        ("x.b.example", Some("below")),
        ("bare.example", None),
        ("10.2.0.1", Some("wide")),
        ("10.1.0.2", Some("eu")),
        ("10.1.0.1", Some("one")),
        ("2001:db8::1", Some("v6")),
    ] {
        assert_eq!(find(&list, key).unwrap().value.as_deref(), value, "{key}");
    }
    for number in 0..1000 {
        let entry = find(&list, &format!("n{number}.test")).unwrap();
        assert_eq!(entry.value, Some(number.to_string().into()));
    }
    check(&list, &[("11.0.0.1", Absent), ("eu", Absent)]);
    check_warnings(&list, &[]);
}

#[test]
fn an_rpz_keeps_each_rule_s_action() {
    let list = parse(
        "$TTL 1h\n@ SOA ns. h. 1 2 3 4 5\n NS ns.\n\
        gone CNAME .\nempty CNAME *.\nfine CNAME rpz-passthru.\nlost CNAME RPZ-DROP.\n\
        slow CNAME rpz-tcp-only.\n*.walled CNAME *.garden.example.\n\
        local 5m A 10.0.0.1\n AAAA fd00::1\n TXT \"a;b#c\"\n A 10.0.0.2\n A 10.0.0.2\n\
        twin 5m A 10.0.0.1\n AAAA fd00::1\n\
        24.0.2.0.192.rpz-ip CNAME rpz-drop.\n48.zz.db8.2001.rpz-ip CNAME *.\n* CNAME *.",
    );
    let action = |key| find(&list, key).unwrap().action.clone().unwrap();
    for (key, expected) in [
        ("gone", Action::Nxdomain),
        ("empty", Action::Nodata),
        ("fine", Action::Passthru),
        ("lost", Action::Drop),
        ("slow", Action::TcpOnly),
        ("192.0.2.1", Action::Drop),
        ("2001:db8::1", Action::Nodata),
        ("any.other", Action::Nodata),
    ] {
        assert_eq!(action(key), expected, "{key}");
    }
    let records = |name: &'static str| -> Vec<String> {
        let records = action(name).records(name.parse::<Name>().unwrap().wire());
        records.iter().map(ToString::to_string).collect()
    };
    assert_eq!(
        records("a.walled"),
        ["a.walled 3600 CNAME a.walled.garden.example."]
    );
    assert_eq!(
        records("twin"),
        ["twin 300 A 10.0.0.1", "twin 3600 AAAA fd00::1"]
    );
    assert_eq!(
        records("local")[2..],
        ["local 3600 TXT a;b#c", "local 3600 A 10.0.0.2"]
    );
    check_warnings(&list, &[]);
}

#[test]
fn an_rpz_may_have_a_digest_and_no_ttl() {
    let list = parse(
        "@ SOA ns. h. 1 2 3 4 77\n NS ns.\n@ ZONEMD 1 1 240 0102030405060708090a0b0c\n\
        a 5 A 10.0.0.1\nb A 10.0.0.1",
    );
    let ttl = |name| {
        let action = find(&list, name).unwrap().action.as_ref().unwrap();
        action.records(b"\0")[0].ttl
    };
    assert_eq!([ttl("a"), ttl("b")], [5, 77]);
    check_warnings(&list, &[]);
}

#[test]
fn an_origin_without_a_final_dot_names_the_zone_unless_an_soa_has() {
    let rules = "$ORIGIN test\nads CNAME .";
    check(&parse(rules), &[("ads", Listed), ("ads.test", Absent)]);
    let zone = parse(&format!("@ SOA ns. h. 1 2 3 4 5\n{rules}"));
    check(&zone, &[("ads", Absent), ("ads.test", Listed)]);
}

#[test]
fn doubtful_lines_that_a_release_accepted_load_with_a_warning() {
    for (text, name, listing, warning) in [
        (
            "192.168.1.10 nas.example",
            "nas.example",
            Listed,
            "no sinkhole",
        ),
        ("10.0.0.0/24 eu", "eu", Absent, "values = true"),
        ("10.0.0.0/24 eu", "10.0.0.1", Listed, "values = true"),
        ("10.0.0.1-10.0.0.9", "10.0.0.1", Absent, "faulty address"),
        ("10.0.0.256", "10.0.0.256", Listed, "faulty address"),
        ("010.000.000.001", "10.0.0.1", Absent, "faulty address"),
        ("0.0.0.0ads.example", "ads.example", Absent, "no space"),
        ("127.0.0.1ads.example", "ads.example", Absent, "no space"),
        ("a.example##.banner", "a.example", Listed, "[Adblock Plus]"),
        (r"a[0-9]+\.example$", "a1.example", Absent, "no host name"),
        ("a.example A junk", "a.example", Listed, "faulty RPZ rule"),
        (
            "$ORIGIN rpz.\n IN SOA ns. h. 202601011200 2 3 4 5\na.example.rpz. CNAME .",
            "a.example",
            Listed,
            "faulty SOA",
        ),
        (
            "@ SOA ns. h. (\n202601011200\n2 3 4 5 )\na.example CNAME .",
            "202601011200",
            Absent,
            "correct the record",
        ),
        (
            "a.example CNAME a.example.",
            "a.example",
            Excepted,
            "itself",
        ),
        (
            "$ORIGIN rpz.\na.example. CNAME .",
            "a.example",
            Listed,
            "outside",
        ),
        ("$TTL soon\na.example", "a.example", Listed, "faulty SOA"),
        ("b.example(\na.example", "a.example", Listed, "no host name"),
        (
            "@ SOA ns. h. ( 1\n2h\n3 4 5\na.example CNAME .",
            "a.example",
            Listed,
            "not closed",
        ),
        (
            "@ SOA ns. h. ( 1\n2h\n3 4 5\na.example CNAME .",
            "2h",
            Absent,
            "not closed",
        ),
        (
            "@ SOA ns. h. ( 1 2 3 4 5\na.example\n)",
            "a.example",
            Listed,
            "not closed",
        ),
        ("# only a comment", "a.example", Absent, "is empty"),
    ] {
        println!("{text}");
        let list = parse(text);
        check(&list, &[(name, listing)]);
        check_warnings(&list, &[warning]);
    }
    check_warnings(&parse("0.0.0.0.example\n127.0.0.10.example"), &[]);
    let list = parse("b(\na..b\na.example");
    check(&list, &[("a.example", Listed)]);
    check_warnings(&list, &["no host name", "line 2"]);
}

#[test]
fn a_line_that_makes_no_sense_is_named() {
    for bad in [
        "https://ads.example/x",
        "two words",
        "a.example b.example",
        "404: Not Found",
        "<html>",
        "a..b",
        "10.0.0.1/8",
        "address=/ads.example",
        "local-zone: \"ads.example\"",
        "$INCLUDE other.zone",
        "a.example MX",
    ] {
        let parsed = List::parse(
            format!("ok.example\n{bad}\n").as_bytes(),
            Options::default(),
        );
        assert_eq!(parsed.err().map(|(line, _)| line), Some(2), "{bad}");
    }
}
