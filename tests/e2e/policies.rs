//! Policies that behave, in a running proxy.

use std::process::Command;

use namegate_tests::*;

pub fn builtin(module: &str, settings: Value) -> Value {
    json!({ "name": module, "module": format!("builtin:{module}"), "settings": settings })
}

#[test]
fn the_chain_runs_in_order_for_the_tenants_that_it_selects() {
    let main = Backend::start("main");
    let other = Backend::start("other");
    let steer = builtin(
        "router",
        json!({ "rules": [{ "suffix": "refused.test", "action": "refuse" }, { "pool": "other" }] }),
    );
    let tenant = |tier| {
        json!({
            "labels": { "tier": tier },
            "pools": ["other"],
            "policies": [misbehaving("own")],
        })
    };
    let change = json!({
        "pools": { "other": {
            "backends": [other.address],
            "identity": "edns",
            "edns": { "code": 65431, "key": "backends" },
        } },
        "policies": [patched(&steer, json!({ "select": { "tier": "free" } }))],
        "tenants": { "acme": tenant("free"), "globex": tenant("paid") },
    });
    let proxy = Proxy::prepare(
        "keys = { backends = 'edns.key' }",
        &patched(&two_tenants(&main), change),
    );
    proxy.write("edns.key", "key");
    let proxy = proxy.started();
    let context = Query::from("context.test")
        .option(65431, b"key")
        .option(65001, b"x");
    let seen = proxy
        .client_from("127.0.9.9", Transport::Doq, ACME)
        .ask(context)
        .text();
    assert_eq!(
        seen, "acme free 127.0.9.9 127.0.1.1 other 2 [65001]",
        "and never the keyed option"
    );
    assert_eq!(
        proxy.ask(GLOBEX, "context.test").text(),
        "globex paid 127.0.0.1 127.0.1.2 main 0 []"
    );
    assert_eq!(
        proxy.ask(ACME, "context.refused.test").why(),
        (REFUSED, Some(15))
    );
    assert_eq!(
        ["a.test", "pool.main.test"].map(|name| proxy.ask(ACME, name).backend()),
        ["other", "main"]
    );
}

#[test]
fn a_typo_in_settings_or_a_wrong_pin_rejects_the_apply() {
    let backend = Backend::start("main");
    let rules = two_tenants(&backend);
    let proxy = Proxy::start(&rules);
    proxy.write("bad.list", "ads.test\nhttps://ads.test/\n");
    for (policy, cause) in [
        (
            builtin(
                "router",
                json!({ "rules": [{ "sufix": "a.test", "pool": "main" }] }),
            ),
            "sufix",
        ),
        (
            builtin("router", json!({ "rules": [{ "pool": "mian" }] })),
            "did you mean \\\"main",
        ),
        (builtin("ruoter", json!({})), "did you mean \\\"router"),
        (
            patched(&misbehaving("own"), json!({ "settings": { "max_tll": 1 } })),
            "max_tll",
        ),
        (
            patched(&misbehaving("own"), json!({ "sha256": "0".repeat(64) })),
            "does not match its pin",
        ),
        (
            patched(
                &builtin("blocklist", json!({})),
                json!({ "lists": { "ads": "bad.list" } }),
            ),
            "on line 2",
        ),
    ] {
        assert_has(
            &proxy.apply(
                &patched(&rules, json!({ "policies": [policy] })),
                "rejected",
            )["errors"]
                .to_string(),
            &[cause],
        );
    }
}

#[test]
fn cached_and_stale_answers_pass_through_the_response_hook() {
    let backend = Backend::start("main");
    let capped = patched(&misbehaving("cap"), json!({ "settings": { "max_ttl": 7 } }));
    let change = json!({
        "pools": { "main": { "cache": true } },
        "tenants": { "acme": { "policies": [capped] } },
    });
    let proxy = Proxy::start(&patched(&two_tenants(&backend), change));
    assert_eq!(
        [ACME, ACME, GLOBEX].map(|tenant| proxy.ask(tenant, "a.test").ttl()),
        [7, 7, 300]
    );
    assert_eq!(backend.seen("a.test").len(), 2);
    assert_eq!(proxy.ask(ACME, "late.test").why(), (SERVFAIL, Some(0)));

    proxy.ask(ACME, "ttl-1.test");
    backend.stop();
    eventually("it is stale", || {
        proxy.ask(ACME, "ttl-1.test").why() == (NOERROR, Some(3))
    });
    assert_eq!(proxy.ask(ACME, "ttl-1.test").ttl(), 7);
}

#[test]
fn a_shadow_is_counted_and_sampled_but_not_obeyed() {
    let backend = Backend::start("main");
    let shadow = |policy| patched(&policy, json!({ "mode": "shadow" }));
    let policies = [
        shadow(builtin("blocklist", json!({ "names": ["ads.test"] }))),
        shadow(misbehaving("own")),
    ];
    let proxy = Proxy::start(&patched(
        &two_tenants(&backend),
        json!({ "policies": policies }),
    ));
    assert_eq!(
        ["ads.test", "ads.test", "panic.test"].map(|name| proxy.ask(ACME, name).tenant()),
        [ACME; 3]
    );
    assert_eq!(
        (
            proxy.metric("policy_shadow_verdicts_total", "refuse"),
            proxy.metric("policy_failures_total", "trap")
        ),
        (2, 1)
    );
    eventually("it is logged", || {
        proxy.log().contains("\"name\":\"ads.test\"")
    });
}

#[test]
fn counters_hold_across_workers_and_nothing_passes_between_tenants() {
    let backend = Backend::start("main");
    let own = json!({ "policies": [misbehaving("own")] });
    let proxy = Proxy::start_with(
        AMPLE_BUDGET,
        &patched(
            &two_tenants(&backend),
            json!({ "tenants": { "acme": own, "globex": own } }),
        ),
    );
    for count in 1..=20 {
        assert_eq!(proxy.ask(ACME, "counter.test").text(), count.to_string());
    }
    assert_eq!(
        ["calls.test", "counter.test"].map(|name| proxy.ask(GLOBEX, name).text()),
        ["1", "1"]
    );
}

#[test]
fn split_shares_queries_by_weight() {
    let main = Backend::start("main");
    let canary = Backend::start("canary");
    let split = builtin(
        "split",
        json!({ "weights": { "main": 3, "canary": 1 }, "by": "name" }),
    );
    let change = json!({
        "pools": { "canary": { "backends": [canary.address] } },
        "tenants": { "acme": { "pools": ["canary"], "policies": [split] } },
    });
    let proxy = Proxy::start(&patched(&two_tenants(&main), change));
    let ask_all = || {
        (0..400)
            .map(|n| proxy.ask(ACME, format!("n{n}.test")).backend())
            .collect::<Vec<_>>()
    };
    assert_eq!(ask_all(), ask_all(), "a name stays with its pool");
    assert!((140..260).contains(&canary.seen(".test").len()));
}

#[test]
fn the_bundled_components_are_built_from_these_sources_and_pass_their_cases() {
    let hash = run(Command::new(repository("policies/build")).arg("--hash")).ok();
    assert_eq!(
        hash,
        read(repository("policies/built/sources.sha256")),
        "run policies/build"
    );
    for policy in [
        "router",
        "blocklist",
        "records",
        "rate-limit",
        "split",
        "rebind-guard",
        "rewrite",
        "dns64",
        "reply-filter",
    ] {
        assert_has(
            &namegate(&repository("policies"), &["policy", "test", policy]).ok(),
            &[" passed, 0 failed"],
        );
    }
}

/// The fixtures were built against the first contract, and are never to be built again.
#[test]
fn components_of_contract_1_0_0_still_run() {
    let fixture = |name| repository(&format!("tests/fixtures/contract-1.0.0/{name}.wasm"));
    let backend = Backend::start("main");
    let policies =
        json!([{ "name": "old", "module": fixture("misbehaving"), "settings": { "max_ttl": 7 } }]);
    let proxy = Proxy::start(&patched(
        &two_tenants(&backend),
        json!({ "policies": policies }),
    ));
    assert_eq!(
        proxy.ask(ACME, "context.test").text(),
        "acme  127.0.0.1 127.0.1.1 main 0 []"
    );
    assert_eq!(
        (
            proxy.ask(ACME, "a.test").ttl(),
            proxy.ask(ACME, "counter.test").text()
        ),
        (7, "1".into())
    );
    namegate(
        &repository("policies"),
        &[
            "policy",
            "test",
            "blocklist",
            "--module",
            fixture("blocklist").to_str().unwrap(),
        ],
    )
    .ok();
}

/// These fixtures, and their cases, are never to be built or changed again either.
#[test]
fn components_of_contract_1_1_0_still_run() {
    let fixtures = repository("tests/fixtures/contract-1.1.0");
    for policy in ["rewrite", "dns64", "rebind-guard"] {
        let cases = format!("{policy}.toml");
        assert_has(
            &namegate(&fixtures, &["policy", "test", &cases]).ok(),
            &[" passed, 0 failed"],
        );
    }
}
