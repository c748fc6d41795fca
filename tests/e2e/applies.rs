//! The outcome table, gates and readiness.

use std::time::Instant;

use namegate_core::readiness::GRACE;
use namegate_tests::*;

fn start() -> (Backend, Proxy, Value) {
    let backend = Backend::start("main");
    let acme = json!({ "id": "a1", "addresses": [ACME, "127.0.1.11"], "routes": { "private.test": "main" } });
    let rules = patched(
        &two_tenants(&backend),
        json!({ "version": 5, "tenants": { "acme": acme } }),
    );
    let proxy = Proxy::start(&rules);
    (backend, proxy, rules)
}

/// A mistake that has nothing to do with any tenant.
fn broken(rules: &Value, patch: Value) -> Value {
    patched(
        &patched(
            rules,
            json!({ "pools": { "other": { "backends": ["nowhere:0"] } } }),
        ),
        patch,
    )
}

#[test]
fn each_row_of_the_outcome_table() {
    let (_backend, proxy, rules) = start();
    let digest = proxy.get("/v1/status")["digest"].clone();
    let without_globex =
        |version: u64| json!({ "version": version, "tenants": { "globex": null } });

    for unreadable in ["{", "{}", "", "[tenants.acme]\naddresses = ['127.0.1.1']\n"] {
        proxy.write("cut.toml", unreadable);
        assert_eq!(
            proxy.cli("apply cut.toml --json").exits(2).json()["outcome"],
            "rejected"
        );
    }
    assert_eq!(
        proxy
            .cli("apply rules.json --if-version 4 --json")
            .exits(2)
            .json()["outcome"],
        "conflict"
    );
    proxy.apply(&patched(&rules, without_globex(4)), "stale");
    proxy.apply(&patched(&rules, without_globex(5)), "conflict");
    proxy.apply(&broken(&rules, json!({ "version": 6 })), "rejected");
    assert_eq!(
        proxy.apply(&patched(&rules, json!({ "version": 6 })), "unchanged")["version"],
        6
    );
    assert_eq!(
        (
            &proxy.get("/v1/status")["digest"],
            &*proxy.ask(GLOBEX, "a.test").tenant()
        ),
        (&digest, GLOBEX)
    );

    assert_eq!(
        proxy.apply(&broken(&rules, without_globex(9)), "gated")["gated"],
        json!(["globex"])
    );
    assert_eq!(proxy.ask(GLOBEX, "a.test").why(), (SERVFAIL, Some(14)));
    proxy.apply(&patched(&rules, json!({ "version": 8 })), "stale");

    let report = proxy.apply(&patched(&rules, without_globex(9)), "applied");
    assert_eq!(
        (&report["gated"], &report["changes"][0]["withdrawal"]),
        (&json!([]), &json!(true))
    );
    assert_eq!(proxy.ask(GLOBEX, "a.test").why(), (REFUSED, Some(18)));
    assert_eq!(
        proxy.apply(&patched(&rules, json!({ "version": null })), "applied")["version"],
        10
    );

    proxy
        .cli("apply rules.json --reset-version --if-version 10")
        .ok();
    assert_eq!(proxy.get("/v1/status")["version"], 5);
}

#[test]
fn a_gate_covers_only_what_was_withdrawn() {
    let probes = [
        ("127.0.0.1", ACME, "a.test"),
        ("127.0.0.1", ACME, "a.private.test"),
        ("127.0.0.1", "127.0.1.11", "a.test"),
        ("127.0.9.9", ACME, "a.test"),
    ];
    for (change, is_gated) in [
        (json!(null), [true; 4]),
        (json!({ "id": "a2" }), [true; 4]),
        (json!({ "id": null }), [true; 4]),
        (
            json!({ "routes": { "private.test": null } }),
            [false, true, false, false],
        ),
        (
            json!({ "routes": { "private.test": { "action": "refuse" } } }),
            [false, true, false, false],
        ),
        (json!({ "addresses": [ACME] }), [false, false, true, false]),
        (
            json!({ "clients": ["127.0.0.0/24"] }),
            [false, false, false, true],
        ),
    ] {
        let (_backend, mut proxy, rules) = start();
        proxy.apply(
            &broken(
                &rules,
                json!({ "version": 6, "tenants": { "acme": change } }),
            ),
            "gated",
        );
        for _ in ["before a restart", "after it"] {
            let seen = probes.map(|(from, to, name)| {
                proxy.client_from(from, Transport::Udp, to).ask(name).why()
            });
            assert_eq!(
                seen,
                is_gated.map(|is| if is {
                    (SERVFAIL, Some(14))
                } else {
                    (NOERROR, None)
                }),
                "{change}"
            );
            assert_eq!(proxy.ask(GLOBEX, "a.test").tenant(), GLOBEX);
            eventually("the other tenant is ready", || {
                proxy.is_ok("/readyz?tenant=globex")
            });
            assert_eq!(
                ["/servingz", "/readyz", "/readyz?tenant=acme"].map(|path| proxy.is_ok(path)),
                [true, false, false]
            );
            proxy.restart();
        }
    }
}

#[test]
fn only_a_deliberate_step_lifts_a_gate() {
    let (_backend, proxy, rules) = start();
    let is_gated = || proxy.ask(GLOBEX, "a.test").rcode() == SERVFAIL;
    let gate = |version: u64| {
        proxy.apply(
            &broken(
                &rules,
                json!({ "version": version, "tenants": { "globex": null } }),
            ),
            "gated",
        )
    };
    gate(6);
    proxy.apply(&rules, "stale");
    proxy.apply(&patched(&rules, json!({ "version": null })), "unchanged");
    proxy.apply(
        &patched(
            &rules,
            json!({ "version": null, "tenants": { "acme": { "metrics": true } } }),
        ),
        "applied",
    );
    assert_eq!(
        proxy
            .http(
                "PUT",
                "/v1/tenants/new",
                r#"{ "addresses": ["127.0.1.7"] }"#
            )
            .0,
        200
    );
    assert!(is_gated());
    proxy.apply(&patched(&rules, json!({ "version": 7 })), "applied");
    assert!(!is_gated());

    gate(8);
    proxy.cli("ungate globex").ok();
    assert!(!is_gated());
    proxy.cli("gate globex").ok();
    proxy.apply(&patched(&rules, json!({ "version": 20 })), "unchanged");
    assert!(is_gated(), "a gate set by hand lasts until `ungate`");
    assert_has(
        &proxy.cli("gate glbex").exits(2).stderr,
        &["did you mean \"globex\""],
    );
}

#[test]
fn the_usual_mistakes_give_file_line_cause_and_fix_and_cut_nobody_off() {
    let backend = Backend::start("main");
    let proxy = Proxy::start(&two_tenants(&backend));
    let good = format!(
        "[pools.main]\nbackends = ['{}']\n[tenants.acme]\naddresses = ['{ACME}']\nroutes = {{ '.' = 'main' }}\n\
         [tenants.globex]\naddresses = ['{GLOBEX}']\nroutes = {{ '.' = 'main' }}\n[end]\n",
        backend.address
    );
    for (right, wrong, line, cause, fix) in [
        (
            "routes",
            "rotues",
            5,
            "unknown key \"rotues\"",
            "did you mean \"routes\"",
        ),
        (
            "addresses",
            "adresses",
            4,
            "unknown key",
            "did you mean \"addresses\"",
        ),
        (
            "'main' }",
            "'mian' }",
            5,
            "pool \"mian\" is not defined",
            "did you mean \"main\"",
        ),
        (
            "['127.0.1.2']",
            "['127.0.1.2', '127.0.1.1']",
            7,
            "overlaps",
            "addresses of its own",
        ),
        (
            "'127.0.1.2'",
            "'127.0.1.'",
            7,
            "is not an address",
            "write it like",
        ),
        (
            "[tenants.globex]",
            "[tenant.globex]",
            6,
            "unknown key \"tenant\"",
            "did you mean \"tenants\"",
        ),
        ("'.' =", "a.test =", 5, "nested tables", "in quotes"),
        (
            "'.' =",
            "'\\042.test' =",
            5,
            "is a wildcard",
            "write \"test\"",
        ),
        ("[end]\n", "", 8, "there is no [end]", "add [end]"),
        ("'.'", "“.”", 5, "not valid TOML", "straight quotes"),
    ] {
        proxy.write("typed.toml", good.replacen(right, wrong, 1));
        let ran = proxy.cli("apply typed.toml").exits(2);
        assert_has(&ran.stderr, &[&format!("typed.toml:{line}: "), cause, fix]);
        assert_eq!(proxy.cli("check typed.toml").exits(2).stderr, ran.stderr);
        assert_eq!(
            [ACME, GLOBEX].map(|tenant| proxy.ask(tenant, "a.test").tenant()),
            [ACME, GLOBEX]
        );
    }

    let utf16: Vec<u8> = "\u{feff}"
        .encode_utf16()
        .chain(good.encode_utf16())
        .flat_map(u16::to_le_bytes)
        .collect();
    for saved in [
        format!("\u{feff}{}", good.replace('\n', "\r\n")).into_bytes(),
        good.trim().into(),
        utf16,
    ] {
        proxy.write("saved.toml", saved);
        assert_has(&proxy.cli("apply saved.toml").ok(), &["unchanged"]);
    }
}

#[test]
fn a_dry_run_marks_withdrawals_and_changes_nothing() {
    let (_backend, proxy, rules) = start();
    let change = json!({ "version": 6, "pools": { "main": { "cache": true } }, "tenants": { "globex": null } });
    proxy.write("next.json", patched(&rules, change.clone()).to_string());
    let shown = proxy.cli("apply next.json --dry-run").ok();
    assert_has(
        &shown,
        &[
            "WITHDRAWN  tenant globex: removed",
            "pool main: cache: default -> true",
            "it would be applied",
        ],
    );
    proxy.write("next.json", broken(&rules, change).to_string());
    assert_has(
        &proxy.cli("apply next.json --dry-run").exits(4).stdout,
        &["it would be gated"],
    );
    assert_eq!(
        (
            proxy.ask(GLOBEX, "a.test").tenant(),
            &proxy.get("/v1/status")["version"]
        ),
        (GLOBEX.into(), &json!(5))
    );
}

#[test]
fn a_query_in_flight_gets_what_a_new_one_would() {
    let (backend, proxy, rules) = start();
    let rules = patched(
        &rules,
        json!({ "version": null, "pools": { "main": { "timeout_ms": 60_000 } } }),
    );
    proxy.apply(&rules, "applied");
    let mut stream = Stream::connect(&proxy.target(Transport::Tcp, GLOBEX));
    stream.write(&Query::from("silent.test").frame());
    eventually("the backend has it", || {
        !backend.seen("silent.test").is_empty()
    });
    proxy.apply(
        &patched(&rules, json!({ "tenants": { "globex": null } })),
        "applied",
    );
    assert_eq!(stream.reply().unwrap().why(), (REFUSED, Some(18)));
}

#[test]
fn a_successor_inherits_nothing() {
    let backend = Backend::start("main");
    let acme = json!({ "id": "1", "metrics": true, "policies": [misbehaving("own")] });
    let rules = patched(
        &two_tenants(&backend),
        json!({ "pools": { "main": { "cache": true } }, "tenants": { "acme": acme } }),
    );
    let proxy = Proxy::start_with("workers = 1", &rules);
    let ask = |name| proxy.ask(ACME, name).text();
    assert_eq!(
        [ask("calls.test"), ask("calls.test"), ask("counter.test")],
        ["1", "2", "1"]
    );
    ask("cached.test");

    proxy.apply(
        &patched(&rules, json!({ "tenants": { "acme": { "id": "2" } } })),
        "applied",
    );
    assert_eq!(proxy.metric("tenant_queries_total", "acme"), 0);
    assert_eq!([ask("calls.test"), ask("counter.test")], ["1", "1"]);
    ask("cached.test");
    assert_eq!(
        backend.connections_for("cached.test"),
        2,
        "it is asked again, on another connection"
    );

    proxy.apply(
        &patched(&rules, json!({ "tenants": { "acme": null } })),
        "applied",
    );
    assert_eq!(
        (
            proxy.metric("cache_entries", ""),
            proxy.metric("policy_instances", "")
        ),
        (0, 0)
    );
    assert!(!proxy.metrics().contains("acme"));
    for folder in ["state/modules", "state/compiled"] {
        assert_eq!(
            std::fs::read_dir(proxy.path(folder)).unwrap().count(),
            0,
            "{folder}"
        );
    }
}

#[test]
fn a_missing_key_is_retried_at_apply_and_at_start() {
    let backend = Backend::start("main");
    let rules = two_tenants(&backend);
    let mut proxy = Proxy::start_with("keys = { backends = 'edns.key' }", &rules);
    let keyed = json!({ "pools": { "main": { "identity": "edns", "edns": { "code": 65431, "key": "backends" } } } });
    assert_eq!(
        proxy.apply(&patched(&rules, keyed), "rejected")["retrying"],
        true
    );
    proxy.write("edns.key", "secret\n");
    eventually("it is applied", || {
        proxy.ask(ACME, "a.test").tenant() == "secret127.0.1.1"
    });

    std::fs::remove_file(proxy.path("edns.key")).unwrap();
    proxy.restart();
    assert_eq!(
        (proxy.ask(ACME, "a.test").why(), proxy.is_ok("/readyz")),
        ((SERVFAIL, Some(14)), false)
    );
    proxy.write("edns.key", "other");
    eventually("it is ready", || proxy.is_ok("/readyz"));
    assert_eq!(proxy.ask(ACME, "a.test").tenant(), "other127.0.1.1");
}

#[test]
fn the_rule_file_is_applied_only_when_it_has_changed() {
    let backend = Backend::start("main");
    let rules = two_tenants(&backend);
    let mut proxy = Proxy::start(&rules);
    proxy.apply(
        &patched(&rules, json!({ "tenants": { "globex": null } })),
        "applied",
    );
    proxy.process().signal(Signal::HUP);
    eventually("the signal is handled", || {
        proxy.log().contains("certificates reloaded")
    });
    assert_eq!(proxy.ask(GLOBEX, "a.test").rcode(), REFUSED);
    proxy.restart();
    assert_eq!(
        proxy.ask(GLOBEX, "a.test").rcode(),
        REFUSED,
        "neither undoes a later push"
    );

    proxy.write(
        "rules.json",
        patched(&rules, json!({ "tenants": { "acme": null } })).to_string(),
    );
    proxy.process().signal(Signal::HUP);
    eventually("the file is applied", || {
        proxy.ask(GLOBEX, "a.test").rcode() == NOERROR
    });
    proxy.write("rules.json", "{");
    proxy.restart();
    assert_eq!(
        [ACME, GLOBEX].map(|tenant| proxy.ask(tenant, "a.test").rcode()),
        [REFUSED, NOERROR]
    );
}

#[test]
fn a_file_that_is_gone_or_half_written_for_a_while_undoes_no_push() {
    let backend = Backend::start("main");
    let naming = |list| {
        patched(
            &two_tenants(&backend),
            json!({ "policies": [{ "name": "block", "module": "builtin:blocklist", "lists": { "ads": list } }] }),
        )
    };
    let proxy = Proxy::prepare("", &naming("ads.txt"));
    proxy.write("ads.txt", "ads.test");
    let mut proxy = proxy.started();
    proxy.http("DELETE", "/v1/tenants/globex", "");
    let reload = |proxy: &mut Proxy| {
        let before = proxy.log().matches("rule_file_changed").count();
        proxy.process().signal(Signal::HUP);
        eventually("it has reloaded", || {
            proxy.log().matches("rule_file_changed").count() > before
        });
    };
    for (file, meanwhile) in [
        ("ads.txt", None),
        ("rules.json", Some(String::new())),
        ("rules.json", Some(naming("late.txt").to_string())),
    ] {
        let whole = read(proxy.path(file));
        meanwhile.map_or_else(
            || std::fs::remove_file(proxy.path(file)).unwrap(),
            |text| proxy.write(file, text),
        );
        reload(&mut proxy);
        if file == "ads.txt" {
            proxy.cli("apply rules.json").exits(2);
            assert_eq!(
                proxy
                    .http("PUT", "/v1/rules", read(proxy.path("rules.json")))
                    .0,
                422
            );
        }
        proxy.write(file, whole);
        reload(&mut proxy);
        assert_eq!(
            (
                proxy.ask(GLOBEX, "a.test").rcode(),
                &proxy.get("/v1/status")["retrying"]
            ),
            (REFUSED, &json!(false))
        );
    }
}

#[test]
fn dropping_an_id_fails_and_older_sets_stay_out_once_the_gate_has_gone() {
    let (_backend, mut proxy, rules) = start();
    let report = proxy.apply(
        &patched(
            &rules,
            json!({ "version": 9, "tenants": { "acme": { "id": null } } }),
        ),
        "gated",
    );
    assert_has(
        &report["errors"].to_string(),
        &["had an id, and now has none"],
    );
    let report = proxy.http("DELETE", "/v1/tenants/acme", "").1;
    assert_eq!(
        (&report["version"], &report["gated"]),
        (&json!(5), &json!([]))
    );
    proxy.restart();
    for version in [8, 9] {
        proxy.apply(&patched(&rules, json!({ "version": version })), "stale");
    }
}

#[test]
fn applying_the_rule_file_by_command_counts_as_trying_it() {
    let backend = Backend::start("main");
    let rules = two_tenants(&backend);
    let mut proxy = Proxy::start(&rules);
    proxy.write(
        "rules.json",
        patched(&rules, json!({ "pools": { "main": { "cache": true } } })).to_string(),
    );
    proxy.cli("apply rules.json --if-version 99").exits(2);
    proxy.restart();
    assert_eq!(
        proxy.get("/v1/status")["version"],
        2,
        "unless it was not even looked at"
    );

    proxy.write("rules.json", rules.to_string());
    proxy.cli("apply rules.json").ok();
    proxy.http("DELETE", "/v1/tenants/globex", "");
    proxy.restart();
    assert_eq!(proxy.ask(GLOBEX, "a.test").rcode(), REFUSED);
}

#[test]
fn a_missing_module_is_retried_only_where_the_proxy_can_look_for_it() {
    let backend = Backend::start("main");
    let mut proxy = Proxy::start(&two_tenants(&backend));
    let rules = patched(
        &two_tenants(&backend),
        json!({ "policies": [{ "name": "own", "module": "late.wasm" }] }),
    );
    assert_eq!(proxy.apply(&rules, "rejected")["retrying"], false);
    proxy.write("rules.json", rules.to_string());
    proxy.process().signal(Signal::HUP);
    eventually("it is retrying", || {
        proxy.get("/v1/status")["retrying"] == true
    });
    proxy.write(
        "late.wasm",
        std::fs::read(provided("NAMEGATE_MISBEHAVING")).unwrap(),
    );
    eventually("it is applied", || {
        proxy.ask(ACME, "counter.test").text() == "1"
    });
}

#[test]
fn a_backend_that_refuses_everything_is_alive_but_never_verified() {
    let backend = Backend::start("main");
    backend.behave(|seen| seen.code(REFUSED));
    let mut proxy = Proxy::start(&two_tenants(&backend));
    for _ in ["before a restart", "after it"] {
        eventually("the pool is judged", || {
            proxy.get("/v1/status")["pools"][0]["state"] == "failing"
        });
        assert_has(
            &proxy.get("/readyz").to_string(),
            &["\"ok\":false", "got REFUSED"],
        );
        // Listeners and backends have probes of their own.
        eventually("it serves, and the backend is up", || {
            proxy.is_ok("/servingz") && proxy.metric("backend_up", "") == 1
        });
        assert!(!proxy.log().contains("\"ready\":true"));
        proxy.restart();
    }
    backend.behave(Seen::as_named);
    eventually("it is ready", || proxy.is_ok("/readyz"));
}

#[test]
fn a_thousand_swaps_lose_and_mix_nothing() {
    let right = Backend::start("right");
    let wrong = Backend::start("wrong");
    // Either set alone leads to the right backend. One's policy with the other's pools leads to the wrong one.
    let [even, odd] = [("one", "two"), ("two", "one")].map(|(chosen, other)| {
        let tenant = json!({ "pools": ["one", "two"], "routes": { ".": other } });
        let change = json!({
            "pools": { "main": null, chosen: { "backends": [right.address] }, other: { "backends": [wrong.address] } },
            "policies": [{ "name": "steer", "module": "builtin:router", "settings": { "rules": [{ "pool": chosen }] } }],
            "tenants": { "acme": tenant, "globex": tenant },
        });
        patched(&two_tenants(&right), change)
    });
    let mut proxy = Proxy::start(&odd);
    eventually("it is ready", || proxy.is_ok("/readyz"));
    let load = Load::start(
        TRANSPORTS
            .iter()
            .flat_map(|it| [ACME, GLOBEX].map(|to| proxy.target(*it, to))),
        "a.test",
    );
    let mut ready = proxy.get("/readyz");
    let mut lapses = 0;
    let descriptors = proxy.process().descriptors();
    for rules in [even.to_string(), odd.to_string()]
        .iter()
        .cycle()
        .take(1000)
    {
        let started = Instant::now();
        assert_eq!(
            proxy.http("PUT", "/v1/rules", rules).1["outcome"],
            "applied"
        );
        // A stall that outlasts the new pools' grace rightly makes it unready for a moment.
        if started.elapsed() >= GRACE && proxy.get("/readyz") != ready {
            lapses += 1;
            assert!(lapses <= 3, "new pools keep missing their grace");
            eventually("it is ready again", || proxy.is_ok("/readyz"));
            ready = proxy.get("/readyz");
        }
    }
    assert_eq!(
        load.results(),
        [ACME, GLOBEX].map(|it| format!("{it}: right {it} {it}"))
    );
    assert_eq!(proxy.get("/readyz"), ready);
    eventually("no descriptor has leaked", || {
        proxy.process().descriptors() <= descriptors + 8
    });
}
