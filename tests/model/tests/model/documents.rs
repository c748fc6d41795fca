//! The TOML parser against the `toml` crate, and the limits on a document's size.

use fastrand::Rng;
use namegate_core::document::Document;
use namegate_core::rules::{NoFiles, ParsedRules};
use namegate_model::*;

const SCALARS: &[&str] = &[
    "1",
    "-0",
    "+1_000",
    "0x1F",
    "0o17",
    "0b1",
    "01",
    "1__0",
    "9223372036854775808",
    "1.5",
    "1e3",
    "1.",
    ".5",
    "1. 5",
    "1 2",
    "inf",
    "true",
    "True",
    "\"a\"",
    "'a\\'",
    "\"\\u00e9\\t\"",
    "\"\\q\"",
    "\"\"\"a\\\n  b\"\"\"",
    "'''\na'''",
    "\"\"",
    "1979-05-27",
    "1979-05-27 07:32:00.5Z",
    "07:32",
    "1979-13-27",
    "a",
];

/// Few names, so that tables often meet.
fn key(random: &mut Rng) -> String {
    let names = [
        "a",
        "a",
        "b",
        "b",
        "c",
        "\"a\"",
        "'b'",
        "\"\\u0063\"",
        "\"\"",
        "1",
    ];
    let parts: Vec<_> = (0..random.usize(1..4))
        .map(|_| pick(random, &names))
        .collect();
    parts.join(pick(random, &[".", ".", " . "]))
}

fn value(random: &mut Rng, depth: usize) -> String {
    let space = pick(random, &["", " ", " ", "\n", " # note\r\n"]);
    let kind = random.usize(..3 + 3 * depth);
    let item = |random: &mut Rng| match kind {
        0 => value(random, depth + 1),
        _ => format!("{}{space}={space}{}", key(random), value(random, depth + 1)),
    };
    if kind > 1 {
        return if random.bool() {
            "1"
        } else {
            pick(random, SCALARS)
        }
        .into();
    }
    let items: Vec<_> = (0..random.usize(..3)).map(|_| item(random)).collect();
    let items = items.join(&format!("{space},{space}")) + pick(random, &["", "", ","]);
    match kind {
        0 => format!("[{space}{items}{space}]"),
        _ => format!("{{{space}{items}{space}}}"),
    }
}

fn text(random: &mut Rng) -> String {
    let mut text = String::new();
    for _ in 0..random.usize(1..6) {
        text += &match random.u8(..20) {
            0..5 => format!("[{}]", key(random)),
            5..9 => format!("[[ {} ]]", key(random)),
            9 => (0..20)
                .map(|_| format!("k{} = 1\n", random.u16(..600)))
                .collect(),
            _ => format!("{} = {}", key(random), value(random, 0)),
        };
        text += pick(random, &["\n", "\n", "\r\n", " # note\n\n\t"]);
    }
    if random.u8(..3) == 0 {
        let at = random.usize(..text.len());
        let stray = [
            "", " ", "\n", "\r", ".", ",", "=", "[", "]", "{", "}", "\"", "#", "\u{1}",
        ];
        text.replace_range(at..at + random.usize(..2), pick(random, &stray));
    }
    text
}

/// Gives nothing for a number that JSON cannot hold.
fn as_json(value: &toml::Value) -> Option<Value> {
    Some(match value {
        toml::Value::Float(number) if !number.is_finite() => return None,
        toml::Value::Float(number) if number.fract() == 0.0 && number.abs() < 1e15 => {
            json!(*number as i64)
        }
        toml::Value::Datetime(moment) => json!(moment.to_string()),
        toml::Value::Array(items) => items.iter().map(as_json).collect::<Option<_>>()?,
        toml::Value::Table(table) => {
            let entry = |(key, value): (&String, _)| Some((key.clone(), as_json(value)?));
            table.iter().map(entry).collect::<Option<_>>()?
        }
        other => json!(other),
    })
}

#[test]
fn toml_is_read_as_the_toml_crate_reads_it() {
    for_seeds(100, |random| {
        let mut valid = 0;
        for _ in 0..1000 {
            let text = text(random);
            let expected = text
                .parse()
                .ok()
                .and_then(|table| as_json(&toml::Value::Table(table)));
            let read = Document::parse("test.toml", &text);
            let read = read
                .ok()
                .filter(|it| it.is_toml)
                .map(|it| it.root.to_json());
            assert_eq!(read, expected, "{text:?}");
            valid += usize::from(read.is_some());
        }
        assert!((200..800).contains(&valid), "{valid}");
    });
}

#[test]
fn a_document_that_is_too_large_or_too_deep_is_refused_at_its_line() {
    let numbers = "1,".repeat(100_001);
    let escaped_key = "\\t".repeat(6400);
    for (text, values, cause) in [
        (format!("\nx = [{numbers}1]"), usize::MAX, "100000 items"),
        (
            format!("{{\n\"x\": [{numbers}1]}}"),
            usize::MAX,
            "100000 items",
        ),
        ("a = 1\nx = ['', '', '']".into(), 4, "values"),
        ("{\n\"x\": [\"\", \"\", \"\", \"\"]}".into(), 4, "values"),
        (format!("\n\"{escaped_key}\" = [1, 1]"), 200, "values"),
        (
            format!("\nx = {}", "[".repeat(100_000)),
            usize::MAX,
            "32 deep",
        ),
        (
            format!("\nx = {}", "{a=".repeat(100_000)),
            usize::MAX,
            "32 deep",
        ),
        (
            format!("\n[{}a]", "a.".repeat(100_000)),
            usize::MAX,
            "32 deep",
        ),
    ] {
        let error = Document::parse_within("test", &text, values).err().unwrap();
        assert!(error.line == 2 && error.cause.contains(cause), "{error}");
    }
    let names = format!("x = [{}]", "'a',".repeat(200_000));
    assert!(Document::parse("test", &names).is_ok());
}

#[test]
fn retained_rules_may_have_more_values_than_new_ones() {
    let numbers = "1,".repeat(30_000);
    let policy =
        format!(r#"{{"name":"p","module":"builtin:split","settings":{{"x":[{numbers}1]}}}}"#);
    let tenant = |n| format!(r#""t{n}":{{"addresses":["10.0.0.{n}"],"policies":[{policy}]}}"#);
    let tenants: Vec<_> = (0..201).map(tenant).collect();
    let text = format!(r#"{{"tenants":{{{}}}}}"#, tenants.join(","));
    let errors = ParsedRules::read("new", &text, &mut NoFiles).unwrap_err();
    assert!(
        errors[0].cause.contains("more than 6000000 values"),
        "{errors:?}"
    );
    let retained = ParsedRules::read_retained("retained", &text).unwrap();
    assert_eq!(
        (retained.rules.tenants.len(), retained.diagnostics),
        (201, Vec::new())
    );
}

#[test]
fn every_offset_has_its_line() {
    for_seeds(20, |random| {
        let line = |_| format!("#{}\n", "x".repeat(pick(random, &[0, 5, 126, 300])));
        let text: String = (0..20).map(line).collect();
        let document = Document::parse("test", &text).unwrap();
        for at in 0..=text.len() {
            let expected = 1 + text[..at].matches('\n').count();
            assert_eq!(document.line(at as u32) as usize, expected);
        }
        assert_eq!(document.last_line(), 20);
    });
}
