//! What the command line and the health checks make of routes that are written as prefixes.

use namegate_tests::*;

fn rules(backend: &Backend, key: &str) -> Value {
    let mut rules = two_tenants(backend);
    rules["tenants"]["globex"]["routes"] = json!({});
    rules["tenants"]["acme"]["routes"] = json!({ key: "main" });
    rules
}

#[test]
fn a_prefix_is_probed_by_its_reverse_zone_and_explained_as_written() {
    let backend = Backend::start("private");
    let rules = rules(&backend, "10.20.16.0/20");
    let proxy = Proxy::start(&rules);
    eventually("the pool is probed", || {
        !backend.seen("16.20.10.in-addr.arpa").is_empty()
    });
    assert!(backend.seen("/20").is_empty());

    let address = rules["tenants"]["acme"]["addresses"][0].as_str().unwrap();
    let explained = proxy.cli(&format!(
        "explain 9.31.20.10.in-addr.arpa PTR --to {address}"
    ));
    assert_has(&explained.ok(), &["10.20.16.0/20 -> pool main"]);
}

#[test]
fn check_and_apply_warn_of_a_key_that_is_no_zone() {
    let backend = Backend::start("private");
    let proxy = Proxy::start(&two_tenants(&backend));
    let report = proxy.apply(&rules(&backend, "10.20.0.1/16"), "applied");
    let text = read(proxy.path("pushed.json"));
    let line = 1 + text
        .lines()
        .position(|it| it.contains("10.20.0.1/16"))
        .unwrap();
    let place = format!("pushed.json:{line}: ");
    let parts = [&*place, "bits set", "fix: write 10.20.0.0/16"];
    assert_has(report["warnings"][0].as_str().unwrap(), &parts);
    assert_has(&proxy.cli("check pushed.json").exits(0).stderr, &parts);
}
