//! Lists as people download them, and records as people write them, in a running proxy.

use namegate_tests::*;

use crate::policies::builtin;

fn blocking(backend: &Backend, lists: Value) -> Value {
    let policy = patched(&builtin("blocklist", json!({})), json!({ "lists": lists }));
    patched(&two_tenants(backend), json!({ "policies": [policy] }))
}

fn is_blocked(proxy: &Proxy, name: &str) -> bool {
    proxy.ask(ACME, name).rcode() == NXDOMAIN
}

#[test]
fn each_published_syntax_blocks_and_what_is_skipped_is_reported() {
    let backend = Backend::start("main");
    let proxy = Proxy::start(&two_tenants(&backend));
    proxy.write(
        "adblock",
        "[Adblock Plus]\r\n! Title: ads\r\n||a.test^\r\n||news.test/ads\r\nnews.test##.ad\r\n",
    );
    proxy.write("dnsmasq", "address=/b.test/#\n");
    proxy.write("unbound", "server:\nlocal-zone: \"c.test.\" always_null\n");
    proxy.write("wild", "*.d.test\n");
    proxy.write(
        "rpz",
        "$ORIGIN rpz.example.\n$ORIGIN test.rpz.example.\ne CNAME .\n",
    );
    let lists = json!({
        "adblock": "adblock",
        "dnsmasq": "dnsmasq",
        "unbound": "unbound",
        "wild": "wild",
        "rpz": "rpz",
    });
    let plain = proxy.apply(&blocking(&backend, lists.clone()), "applied");
    let warnings = plain["warnings"].as_array().unwrap();
    assert_eq!(warnings.len(), 2, "{warnings:?}");
    assert_has(
        warnings[0].as_str().unwrap(),
        &[
            "\"adblock\" has 2 lines",
            "line 4 is \"||news.test/ads\"",
            "skipped",
        ],
    );
    assert_has(warnings[1].as_str().unwrap(), &["\"wild\"", "wildcards"]);
    for name in ["x.a.test", "b.test", "x.c.test", "x.d.test", "e.test"] {
        assert!(is_blocked(&proxy, name), "{name}");
    }
    for name in ["news.test", "d.test", "e"] {
        assert!(!is_blocked(&proxy, name), "{name}");
    }

    let with = |wild: Value| blocking(&backend, patched(&lists, json!({ "wild": wild })));
    let table = proxy.apply(
        &with(json!({ "file": "wild", "min_entries": 0 })),
        "unchanged",
    );
    assert_eq!(table["digest"], plain["digest"]);
    let misspelt = proxy.apply(
        &with(json!({ "file": "wild", "wildcard": "x" })),
        "rejected",
    );
    assert_has(
        &misspelt["errors"].to_string(),
        &["did you mean \\\"wildcards"],
    );
    let covering = with(json!({ "file": "wild", "wildcards": "cover-name" }));
    let report = proxy.apply(&covering, "applied");
    assert_eq!(report["warnings"].as_array().unwrap().len(), 1);
    assert!(is_blocked(&proxy, "d.test"));
}

#[test]
fn a_download_that_failed_is_refused_with_min_entries_and_gets_a_warning_without() {
    let backend = Backend::start("main");
    let guarded = blocking(
        &backend,
        json!({ "ads": { "file": "ads", "min_entries": 2 } }),
    );
    let proxy = Proxy::prepare("watch = true", &guarded);
    proxy.write("ads", "a.test\nb.test\n");
    let mut proxy = proxy.started();
    proxy.write("ads", "");
    eventually("the empty list is refused", || {
        proxy
            .log()
            .contains("has too few entries: 0, and min_entries is 2")
    });
    proxy.restart();
    assert!(is_blocked(&proxy, "a.test"));

    proxy.write(
        "rules.json",
        blocking(&backend, json!({ "ads": "ads" })).to_string(),
    );
    eventually("the empty list is warned of", || {
        proxy.log().contains("is empty, so nothing is on it")
    });
    assert!(!is_blocked(&proxy, "a.test"));
}

#[test]
fn a_list_that_many_tenants_share_is_reported_once() {
    let backend = Backend::start("main");
    let proxy = Proxy::start(&two_tenants(&backend));
    let mut rules = two_tenants(&backend);
    rules["pools"]["main"]["max_connections"] = json!(1000);
    for number in 0..250 {
        let own = builtin("blocklist", json!({ "names": [format!("n{number}.test")] }));
        rules["tenants"][format!("t{number}")] = json!({
            "addresses": [format!("127.0.2.{number}")],
            "routes": { ".": "main" },
            "policies": [patched(&own, json!({ "lists": { "ads": "ads" } }))],
        });
    }
    for (line, outcome, key) in [
        ("a..b", "rejected", "errors"),
        ("192.168.1.10 nas.test", "applied", "warnings"),
    ] {
        proxy.write("ads", format!("a.test\n{line}\n"));
        let said = proxy.apply(&rules, outcome)[key].take();
        assert_eq!(said.as_array().unwrap().len(), 1, "{said}");
        assert_has(&said.to_string(), &["and 249 more", "line 2", line]);
    }
}

#[test]
fn faulty_records_that_a_release_accepted_serve_with_a_warning_even_after_a_restart() {
    let backend = Backend::start("main");
    let with = |records: Value| {
        let policy = builtin("records", json!({ "records": records }));
        patched(&two_tenants(&backend), json!({ "policies": [policy] }))
    };
    let mut proxy = Proxy::start(&with(json!(["db.test 7 A 10.0.0.1 junk", "@ A 10.0.0.2"])));
    proxy.restart();
    assert_eq!(proxy.ask(ACME, "db.test A").ttl(), 7);
    eventually("both are warned of", || {
        let log = proxy.log();
        log.contains("after the end of its data") && log.contains("no origin")
    });
    for (line, cause) in [
        ("db.test DS 1 8 1 00", "does not suit DS"),
        ("db.test 1x A 10.0.0.1", "for a TTL"),
        ("$TTL soon", "for a TTL"),
        ("10.0.0.1 # db", "has no name"),
    ] {
        let report = proxy.apply(&with(json!([line])), "rejected");
        assert_has(&report["errors"].to_string(), &[cause]);
    }
}

/// Both are close to the limit on the size of settings.
#[test]
fn as_many_records_as_a_release_took_still_start() {
    let backend = Backend::start("main");
    let proxy = Proxy::start(&two_tenants(&backend));
    let short = Vec::from_iter((0..3600).map(|n| format!("{n:x} 7 A 1.1.1.1")));
    let in_zone = Vec::from_iter((0..2600).map(|n| format!("h{n}.l 7 A 10.0.0.1")));
    for (settings, name) in [
        (json!({ "records": short }), "ff A"),
        (json!({ "records": in_zone, "zones": ["l"] }), "h2599.l A"),
    ] {
        let change = json!({ "policies": [builtin("records", settings)] });
        proxy.apply(&patched(&two_tenants(&backend), change), "applied");
        assert_eq!(proxy.ask(ACME, name).ttl(), 7);
    }
}
