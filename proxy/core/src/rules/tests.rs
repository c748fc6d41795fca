use serde_json::{Value, json};

use super::*;
use crate::document::schema_ranges;

fn read(rules: &Value) -> ParsedRules {
    ParsedRules::read("rules.json", &rules.to_string(), &mut NoFiles).unwrap()
}

#[test]
fn the_schema_gives_each_number_the_range_that_the_reader_takes() {
    let pool = json!({
        "backends": [{ "address": "192.0.2.1" }],
        "identity": "edns",
        "edns": { "code": 65431, "key": "k" },
        "health": {},
    });
    let list = json!({ "file": format!("sha256:{}", "0".repeat(64)) });
    let policy = json!({ "name": "x", "module": "builtin:blocklist", "lists": { "x": list } });
    let own = json!({ "name": "own", "module": "builtin:blocklist", "lists": { "x": list } });
    let tenant = json!({ "addresses": [], "limits": {}, "policies": [own] });
    let valid = json!({ "pools": { "x": pool }, "policies": [policy], "tenants": { "x": tenant } });
    let ranges = schema_ranges::<RuleSet>();
    assert_eq!(ranges["/pools/x/timeout_ms"], 10..=60_000);
    assert_eq!(ranges["/pools/x/backends/0/weight"], 1..=1000);
    for (path, range) in ranges {
        let (table, key) = path.rsplit_once('/').unwrap();
        for number in [
            range.start() - 1,
            *range.start(),
            *range.end(),
            range.end() + 1,
        ] {
            let mut rules = valid.clone();
            rules.pointer_mut(table).expect(&path)[key] = number.into();
            let is_taken = read(&rules).diagnostics.is_empty();
            assert_eq!(is_taken, range.contains(&number), "{path} = {number}");
        }
    }
}

#[test]
fn only_a_missing_file_is_transient() {
    struct Missing;
    impl Files for Missing {
        fn digest(&mut self, _: &str) -> Result<crate::digest::Digest, FileError> {
            let error = crate::diagnostic::ParseError::new("cannot be read", "check the path");
            Err(FileError::Transient(error))
        }
    }
    let policy = json!({ "name": "p", "module": "p.wasm", "mode": "loud" });
    let text = json!({ "policies": [policy], "tenants": {} }).to_string();
    let transient = |files: &mut dyn Files| -> Vec<bool> {
        let parsed = ParsedRules::read("rules.json", &text, files).unwrap();
        parsed
            .diagnostics
            .iter()
            .map(|it| it.is_transient)
            .collect()
    };
    assert_eq!(transient(&mut Missing), [true, false]);
    assert_eq!(transient(&mut NoFiles), [false, false]);
}

#[test]
fn an_overlap_is_reported_at_the_tenant_that_was_sent() {
    let base = read(&json!({ "tenants": { "z": { "addresses": ["10.0.0.1"] } } })).rules;
    let text = "\naddresses = ['10.0.0.0/8']";
    let parsed = Patch::of_tenant(&base, "a", Some(text))
        .unwrap()
        .applied_to(&base);
    let [overlap] = &parsed.diagnostics[..] else {
        panic!("{:?}", parsed.diagnostics);
    };
    assert_eq!(overlap.line, 2);
    assert!(
        overlap
            .cause
            .starts_with("address 10.0.0.0/8 of tenant \"a\"")
    );
}

/// A rule set of three pools and the tenant `t`, whose keys start on line 6.
fn with_tenant(keys: &str) -> ParsedRules {
    let pools = ["a", "b", "c"].map(|name| format!("pools.{name}.backends = ['192.0.2.1']\n"));
    let text = format!(
        "{}[tenants.t]\naddresses = []\n{keys}\n[end]",
        pools.concat()
    );
    ParsedRules::read("rules.toml", &text, &mut NoFiles).unwrap()
}

fn with_routes(routes: &str) -> ParsedRules {
    with_tenant(&format!("routes = {{ {routes} }}"))
}

fn canonical(parsed: &ParsedRules) -> String {
    assert_eq!(parsed.diagnostics, []);
    String::from_utf8(parsed.rules.canonical_json()).unwrap()
}

fn lost(old: &str, new: &str) -> Vec<String> {
    let old = with_routes(old);
    assert_eq!(old.diagnostics, []);
    let new = with_routes(new);
    let lost = withdrawals(&old.rules, &new.rules, &new.unparsed);
    lost.iter().map(|it| it.access.to_string()).collect()
}

#[test]
fn follow_cnames_is_in_the_digest_only_when_it_is_not_the_default() {
    let plain = canonical(&with_tenant(""));
    assert!(!plain.contains("follow_cnames"));
    assert_eq!(canonical(&with_tenant("follow_cnames = 'Dangling'")), plain);
    let always = with_tenant("follow_cnames = 'always'");
    assert_eq!(
        always.rules.tenants["t"].follow_cnames,
        FollowCnames::Always
    );
    assert!(canonical(&always).contains(r#""follow_cnames":"always""#));
    let misspelt = with_tenant("follow_cnames = 'nevr'");
    assert_eq!(misspelt.diagnostics[0].fix, "did you mean \"never\"?");
}

#[test]
fn a_route_table_without_a_fallback_is_the_plain_route() {
    let table = with_routes("'x.test' = { pool = 'a' }");
    assert_eq!(canonical(&table), canonical(&with_routes("'x.test' = 'a'")));
    let both = with_routes("'x.test' = { fallback = 'b', pool = 'a' }");
    assert!(canonical(&both).contains(r#""x.test":{"pool":"a","fallback":"b"}"#));
    assert!(both.rules.tenants["t"].is_granted("b"));
}

#[test]
fn a_wrong_route_table_is_one_error_and_withdraws_nothing() {
    for (route, cause) in [
        ("{ pool = 'a', fallback = 'a' }", "its own fallback"),
        ("{ action = 'refuse', fallback = 'b' }", "beside \"action\""),
        ("{ action = 'refuse', pool = 'a' }", "beside \"action\""),
        ("{ fallback = 'b' }", "lacks \"pool\""),
        ("{}", "lacks \"action\""),
        ("{ pool = 'a', fallbak = 'b' }", "unknown key \"fallbak\""),
        ("{ fallbak = 'b', pool = 'a' }", "unknown key \"fallbak\""),
        ("{ pol = 'a', fallback = 'b' }", "unknown key \"pol\""),
        ("{ pol = 'a' }", "unknown key \"pol\""),
        ("{ pool = 'a', fallback = 'bb' }", "\"bb\" is not defined"),
        ("{ pool = 'aa', fallback = 'b' }", "\"aa\" is not defined"),
        ("{ pool = 'a', fallback = ['b'] }", "must be a string"),
    ] {
        let new = format!("'x.test' = {route}");
        let diagnostics = with_routes(&new).diagnostics;
        assert_eq!(diagnostics.len(), 1, "{route}: {diagnostics:?}");
        assert_eq!(diagnostics[0].line, 6);
        assert!(diagnostics[0].cause.contains(cause), "{diagnostics:?}");
        let lost = lost("'x.test' = { pool = 'a', fallback = 'b' }", &new);
        assert!(lost.is_empty(), "{route}: {lost:?}");
    }
}

#[test]
fn the_table_suggested_for_a_missing_pool_would_define_it() {
    for (pool, table) in [
        ("other", "[pools.other]"),
        ("eu.west", "[pools.\"eu.west\"]"),
        ("two words", "[pools.NAME]"),
    ] {
        let diagnostics = with_routes(&format!("'x.test' = '{pool}'")).diagnostics;
        assert!(diagnostics[0].fix.contains(table), "{diagnostics:?}");
    }
}

#[test]
fn dropping_a_fallback_withdraws_its_pool() {
    let old = "'x.test' = { pool = 'a', fallback = 'b' }";
    assert_eq!(lost(old, "'x.test' = 'a'"), ["pool b"]);
    assert_eq!(lost(old, ""), ["pool a", "pool b", "zone x.test"]);
    assert!(lost(old, "'x.test' = 'a', '.' = 'b'").is_empty());
    assert!(lost(old, "'x.test' = { pool = 'a', fallback = 'c' }").is_empty());
}

#[test]
fn a_prefix_is_stored_as_written() {
    let stored = canonical(&with_routes("'10.20.0.0/20' = 'a', 'FD00:0::/50.' = 'b'"));
    assert!(
        stored.contains(r#""routes":{"10.20.0.0/20":"a","fd00:0::/50":"b"}"#),
        "{stored}"
    );
}

#[test]
fn a_prefix_is_withdrawn_by_its_meaning_and_not_by_its_spelling() {
    let old = "'10.20.0.0/16' = 'a'";
    assert_eq!(lost(old, ""), ["pool a", "zone 10.20.0.0/16"]);
    assert!(lost(old, "'20.10.in-addr.arpa' = 'a'").is_empty());
    assert!(lost("'20.10.in-addr.arpa' = 'a'", old).is_empty());
    assert!(lost(old, "'20.10.in-addr.arpa' = 'aa'").is_empty());
    let overridden = "'10.20.0.0/16' = 'a', '20.10.in-addr.arpa' = { action = 'refuse' }";
    assert_eq!(lost(old, overridden), ["zone 10.20.0.0/16"]);
    assert_eq!(lost(overridden, ""), ["pool a"]);

    let access = Access::Zone("10.20.0.0/16".parse().unwrap());
    assert!(access.is_held_by(&with_routes("'20.10.in-addr.arpa' = 'a'").rules.tenants["t"]));
    assert!(!access.is_held_by(&with_routes(overridden).rules.tenants["t"]));
}

#[test]
fn a_prefix_is_probed_by_a_real_reverse_zone() {
    for (key, zone) in [
        ("acme.internal", "acme.internal"),
        ("0.0.0.0/0", "in-addr.arpa"),
        ("10.20.0.0/16", "20.10.in-addr.arpa"),
        ("10.20.16.0/20", "16.20.10.in-addr.arpa"),
        ("192.0.2.64/26", "2.0.192.in-addr.arpa"),
        ("192.0.2.7", "2.0.192.in-addr.arpa"),
        ("::/0", "ip6.arpa"),
        ("fd1c::/14", "c.1.d.f.ip6.arpa"),
    ] {
        assert_eq!(probe_zone(&key.parse().unwrap()).to_string(), zone);
    }
}

#[test]
fn a_key_that_cannot_be_a_zone_loads_with_a_warning() {
    for (key, words) in [
        ("10.20.0.1/16", "write 10.20.0.0/16"),
        ("fd00::1/64", "write fd00::/64"),
        ("10.20.0.0/33", "from 0 to 32"),
        ("10.20.0.0/", "from 0 to 32"),
        ("10.20.0.0/255.255.0.0", "from 0 to 32"),
        ("fd00::/129", "from 0 to 128"),
        ("10.20/16", "not a valid prefix"),
        ("10.20", "not a valid prefix"),
        ("10.20.x.x", "not a valid prefix"),
        ("10.300.0.0/16", "not a valid prefix"),
        ("fd00:/8", "not a valid prefix"),
        ("10.0.0.1:53", "address with a port"),
        ("[fd00::1]:53", "address with a port"),
        ("10.0.0.1-10.0.0.9", "range"),
        ("fd00::1-fd00::9", "range"),
        (
            "https://acme.test/x?y=1",
            "write only the zone: \"acme.test\"",
        ),
        ("acme.test/index.html", "URL"),
        ("acme.test:53", "host with a port"),
        ("me@acme.test", "e-mail"),
        ("db*.acme.test", "pattern"),
        ("10.20.*.*", "pattern"),
        ("db[0-9].acme.test", "pattern"),
        ("a.test,b.test", "list"),
        ("10.0.0.0/8,172.16.0.0/12", "list"),
        ("~acme.test", "a mark"),
    ] {
        let parsed = with_routes(&format!("'{key}' = 'a'"));
        assert_eq!(parsed.diagnostics, []);
        let [warning] = &parsed.warnings[..] else {
            panic!("{key}: {:?}", parsed.warnings);
        };
        assert!(
            warning.starts_with(&format!("rules.toml:6: route {key:?} ")),
            "{warning}"
        );
        assert!(
            warning.contains(words) && warning.contains("; fix: "),
            "{warning}"
        );
    }
    for key in [
        ".",
        "x",
        "_sip._tcp.acme.test",
        "Bücher.test",
        "163.com",
        "a\\032b.test",
        "10.in-addr.arpa",
        "0/26.2.0.192.in-addr.arpa",
        "0-63.2.0.192.in-addr.arpa",
        "0/26.rev.acme.test",
        "10.20.0.0/16",
        "fd00::1",
    ] {
        assert_eq!(with_routes(&format!("'{key}' = 'a'")).warnings, [""; 0]);
    }
}
