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
