//! "Ready" means that real queries get real answers.

use std::time::Instant;

use namegate_core::state::{add_header, check_header};
use namegate_tests::*;

const NEWCOMER: &str = "127.0.1.3";

#[test]
fn a_tenant_that_the_backend_refuses_is_not_ready_until_it_is_let_in() {
    let backend = Backend::start("main");
    backend.behave(|seen| match seen.addresses() {
        Some((_, tenant)) if tenant.ip().to_string() == NEWCOMER => seen.code(REFUSED),
        _ => seen.as_named(),
    });
    let proxy = Proxy::start(&two_tenants(&backend));
    let tenant = json!({ "addresses": [NEWCOMER], "routes": { "new.test": "main" } });
    assert_eq!(
        proxy
            .http("PUT", "/v1/tenants/initech", tenant.to_string())
            .0,
        200
    );
    eventually("the others are ready", || {
        proxy.is_ok("/readyz") && proxy.is_ok("/readyz?tenant=globex")
    });
    let (status, report) = proxy.http("GET", "/readyz?tenant=initech", "");
    assert_eq!(status, 503);
    assert_has(
        &report.to_string(),
        &["new.test SOA, asked as initech, got REFUSED"],
    );

    let started = Instant::now();
    assert!((0..200).all(|_| !proxy.is_ok("/readyz?tenant=initech")));
    let probes = backend.seen("new.test").len() as u64;
    assert!(probes <= 4 + started.elapsed().as_secs(), "{probes}");

    backend.behave(Seen::as_named);
    eventually("it is ready", || proxy.is_ok("/readyz?tenant=initech"));
}

#[test]
fn a_retained_policy_that_no_longer_loads_shows_in_the_health_paths() {
    let backend = Backend::start("main");
    let policy = json!({ "name": "block", "module": "builtin:blocklist", "settings": { "names": ["ads.test"] } });
    for (patch, expected) in [
        (
            json!({ "policies": [policy] }),
            [true, false, false, false, false],
        ),
        (
            json!({ "tenants": { "acme": { "policies": [policy] } } }),
            [true, true, false, false, true],
        ),
    ] {
        let mut proxy = Proxy::start(&patched(&two_tenants(&backend), patch));
        proxy.kill();
        // As if a later release had dropped a setting.
        let file = std::fs::read(proxy.path("state/rules.retained")).unwrap();
        let text = str::from_utf8(check_header("rules", &file).unwrap()).unwrap();
        let changed = text.replace("\"names\"", "\"gone\"");
        proxy.write(
            "state/rules.retained",
            add_header("rules", changed.as_bytes()),
        );
        proxy.restart();

        assert_eq!(proxy.ask(ACME, "a.test").rcode(), SERVFAIL);
        let paths = [
            "/healthz",
            "/servingz",
            "/readyz",
            "/readyz?tenant=acme",
            "/readyz?tenant=globex",
        ];
        eventually("each path tells the truth", || {
            paths.map(|path| proxy.is_ok(path)) == expected
        });
        assert_has(
            &proxy.get("/readyz").to_string(),
            &["policy block", "did not load"],
        );
        proxy.apply(&two_tenants(&backend), "applied");
        eventually("it is ready", || proxy.is_ok("/readyz"));
    }
}
