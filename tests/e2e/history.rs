//! History, rollback, and the guard on mass removal.

use std::process::Command;

use namegate_tests::*;

fn start(settings: &str) -> (Backend, Proxy, Value) {
    let backend = Backend::start("main");
    let rules = two_tenants(&backend);
    let proxy = Proxy::start_with(settings, &rules);
    (backend, proxy, rules)
}

fn digest(proxy: &Proxy) -> String {
    proxy.get("/v1/status")["digest"].as_str().unwrap().into()
}

#[test]
fn each_change_and_gate_is_listed_with_its_actor_reason_and_diff_across_a_kill() {
    let (_backend, mut proxy, rules) = start("");
    let first = digest(&proxy);
    let next = patched(&rules, json!({ "tenants": { "globex": null } }));
    proxy.write("next.json", next.to_string());
    let reason = "contract\nended \u{1b}[31m für\u{202e}";
    namegate(&proxy.path(""), &["apply", "next.json", "--reason", reason]).ok();
    proxy.cli("gate acme --reason abuse").ok();
    let lift = |reason| {
        proxy.try_http(
            "DELETE",
            "/v1/tenants/acme/gate",
            &[("change-reason", reason)],
            "",
        )
    };
    let long = "x".repeat(1025);
    assert_eq!(lift(&long).unwrap().0, 400);
    assert_eq!(lift("mended").unwrap().0, 200);
    eventually("the log has the diff", || {
        proxy.log().contains("tenant globex: removed")
    });
    proxy.restart();

    let user = run(Command::new("id").arg("-un")).ok();
    let user = user.trim();
    let history = proxy.cli("history --json").json();
    let changes = history["changes"].as_array().unwrap();
    let fields = |it: &Value| json!([it["actor"], it["reason"], it["outcome"], it["version"]]);
    assert_eq!(
        changes.iter().map(fields).collect::<Value>(),
        json!([
            [user, "mended", "ungated", 2],
            [user, "abuse", "gated", 2],
            [user, "contract ended  [31m für\u{202e}", "applied", 2],
            ["rule file", null, "applied", 1],
        ])
    );
    assert_eq!(
        (
            &changes[2]["changes"],
            &changes[2]["digest"],
            &history["kept"]
        ),
        (
            &json!([{ "subject": "tenant globex", "description": "removed", "withdrawal": true }]),
            &json!(digest(&proxy)),
            &json!([first]),
        )
    );
    assert!(changes.is_sorted_by(|a, b| a["time"].as_str() >= b["time"].as_str()));
    let shown = proxy.cli("history --tenant globex -n 1").ok();
    assert_has(
        &shown,
        &["WITHDRAWN  tenant globex: removed", "für\\u{202e}"],
    );
    assert!(
        !shown.contains("rule file") && !shown.contains("abuse"),
        "{shown}"
    );
}

#[test]
fn a_rollback_needs_regrant_to_give_back_what_was_withdrawn() {
    let (_backend, mut proxy, rules) = start("");
    proxy.write("ads.txt", "ads.test\n");
    let list =
        json!({ "name": "block", "module": "builtin:blocklist", "lists": { "ads": "ads.txt" } });
    proxy.apply(&patched(&rules, json!({ "policies": [list] })), "applied");
    let blocking = digest(&proxy);
    std::fs::remove_file(proxy.path("ads.txt")).unwrap();
    proxy.apply(&rules, "applied");
    proxy.restart();

    let rollback = format!("rollback {blocking}");
    assert_has(
        &proxy.cli(&format!("{rollback} --dry-run")).ok(),
        &["policy block added"],
    );
    assert_eq!(proxy.ask(ACME, "ads.test").rcode(), NOERROR);
    assert_has(
        &proxy.cli(&rollback).ok(),
        &["applied: version 4", &blocking],
    );
    assert_eq!(proxy.ask(ACME, "ads.test").rcode(), NXDOMAIN);

    proxy.http("DELETE", "/v1/tenants/globex", "");
    assert_has(
        &proxy.cli(&rollback).exits(2).stderr,
        &["tenant \"globex\"", "--regrant"],
    );
    assert_eq!(proxy.ask(GLOBEX, "a.test").rcode(), REFUSED);
    proxy.cli(&format!("{rollback} --regrant")).ok();
    proxy.restart();
    assert_eq!(
        (proxy.ask(GLOBEX, "a.test").tenant(), digest(&proxy)),
        (GLOBEX.into(), blocking)
    );
}

#[test]
fn a_rollback_needs_regrant_to_give_back_a_range_of_allow() {
    let (_backend, proxy, rules) = start("");
    let allow =
        json!({ "update": ["10.1.0.0/24"], "transfer": ["10.1.0.7"], "notify": ["10.1.0.8"] });
    let allowing = patched(&rules, json!({ "tenants": { "acme": { "allow": allow } } }));
    proxy.apply(&allowing, "applied");
    let first = digest(&proxy);
    proxy.apply(&rules, "applied");
    assert_has(
        &proxy.cli(&format!("rollback {first}")).exits(2).stderr,
        &[
            "back updates from 10.1.0.0/24",
            "back transfers to 10.1.0.7",
            "back NOTIFY from 10.1.0.8",
        ],
    );
    assert_ne!(digest(&proxy), first);
    proxy.cli(&format!("rollback {first} --regrant")).ok();
    assert_eq!(digest(&proxy), first);
}

#[test]
fn with_no_rule_set_kept_there_is_a_history_and_no_rollback() {
    let (_backend, proxy, _) = start("history = { rule_sets = 0 }");
    let first = digest(&proxy);
    proxy.http("DELETE", "/v1/tenants/globex", "");
    assert_has(
        &proxy
            .cli(&format!("rollback {first} --regrant"))
            .exits(2)
            .stderr,
        &["is not kept"],
    );
    assert_eq!(
        proxy.get("/v1/history")["changes"][1]["source"],
        "tenant globex"
    );
    let holders = run(Command::new("grep")
        .args(["-rl", GLOBEX])
        .arg(proxy.path("state")));
    assert_eq!(holders.stdout, "");
}

#[test]
fn a_change_that_withdraws_from_too_many_tenants_is_rejected_and_gates_nothing() {
    let (_backend, mut proxy, _) = start("limits = { withdrawals = 1 }");
    let emptied = r#"{"tenants": {}}"#;
    proxy.write("empty.json", emptied);
    assert_has(
        &proxy.cli("apply empty.json").exits(2).stderr,
        &["from 2 of the tenants", "--max-withdrawals 2"],
    );
    for (method, path, body) in [
        ("PUT", "/v1/rules", emptied),
        (
            "PATCH",
            "/v1/rules",
            r#"{"tenants": {"acme": null, "globex": null}}"#,
        ),
        ("DELETE", "/v1/tenants/acme?max_withdrawals=0", ""),
    ] {
        let (status, report) = proxy.http(method, path, body);
        assert_eq!(
            (status, &report["outcome"], &report["gated"]),
            (422, &json!("rejected"), &json!([]))
        );
    }
    proxy.write("rules.json", emptied);
    proxy.restart();
    assert_eq!(
        [ACME, GLOBEX].map(|it| proxy.ask(it, "a.test").tenant()),
        [ACME, GLOBEX]
    );
    proxy.cli("apply empty.json --max-withdrawals 2").ok();
    assert_eq!(proxy.ask(ACME, "a.test").rcode(), REFUSED);
}
