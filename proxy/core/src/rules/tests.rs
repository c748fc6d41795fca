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
    let tenant = json!({ "addresses": [], "limits": {} });
    let valid = json!({ "pools": { "x": pool }, "tenants": { "x": tenant } });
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
    let parsed = ParsedRules::with_tenant(&base, "a", Some(text)).unwrap();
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
fn dropping_a_fallback_withdraws_its_pool() {
    let old = "'x.test' = { pool = 'a', fallback = 'b' }";
    assert_eq!(lost(old, "'x.test' = 'a'"), ["pool b"]);
    assert_eq!(lost(old, ""), ["pool a", "pool b", "zone x.test"]);
    assert!(lost(old, "'x.test' = 'a', '.' = 'b'").is_empty());
    assert!(lost(old, "'x.test' = { pool = 'a', fallback = 'c' }").is_empty());
}
