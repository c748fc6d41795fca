//! A client that was written against a released admin API finds all that it was promised.

use std::collections::BTreeSet;

use namegate_tests::*;

fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// Adds the path of each field in `schema`, whatever the schemas on the way are called.
fn add_fields(document: &Value, schema: &Value, path: &str, found: &mut BTreeSet<String>) {
    if let Some(pointer) = schema["$ref"].as_str() {
        let target = document.pointer(&pointer[1..]).expect(pointer);
        add_fields(document, target, path, found);
    }
    for (name, field) in entries(&schema["properties"]) {
        let path = format!("{path}.{name}");
        add_fields(document, field, &path, found);
        found.insert(path);
    }
    let variants = ["oneOf", "anyOf", "allOf"].map(|key| schema[key].as_array());
    let inner = ["items", "additionalProperties"].map(|key| schema.get(key));
    for part in (variants.into_iter().flatten().flatten()).chain(inner.into_iter().flatten()) {
        add_fields(document, part, path, found);
    }
}

/// Each operation's parameters and statuses, and the fields of its bodies.
fn promises(document: &Value) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for (path, methods) in entries(&document["paths"]) {
        for (method, operation) in entries(methods) {
            for parameter in operation["parameters"].as_array().into_iter().flatten() {
                found.insert(format!("{method} {path} takes {}", parameter["name"]));
            }
            let responses = entries(&operation["responses"]).map(|(code, it)| (&**code, it));
            for (code, body) in responses.chain([("request", &operation["requestBody"])]) {
                let path = format!("{method} {path} {code}");
                let schema = &body["content"]["application/json"]["schema"];
                add_fields(document, schema, &path, &mut found);
                found.insert(path);
            }
        }
    }
    found
}

#[test]
fn every_released_operation_parameter_and_field_is_still_there() {
    let released = read(repository("tests/fixtures/api-0.1.0/openapi.json"));
    let released = promises(&serde_json::from_str(&released).unwrap());
    let served = Proxy::start(&json!({ "tenants": {} })).get("/v1/openapi.json");
    let served = promises(&served);
    assert!(released.contains("get /v1/status 200.digest"));
    assert_eq!(Vec::from_iter(released.difference(&served)), [""; 0]);
}
