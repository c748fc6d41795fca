//! The state directory: what a restart serves, and when it refuses to start.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use namegate_core::digest::Digest;
use namegate_tests::*;

/// A few kilobytes, built from policies/example-c.
fn small_module() -> PathBuf {
    fs::read_dir(repository("tests/fixtures/state-format-1/modules"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path()
}

fn files_in(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .filter_map(|path| Some((path.clone(), fs::read(path).ok()?)))
        .collect()
}

#[test]
fn the_state_directory_is_enough_and_outlasts_changed_settings() {
    let backend = Backend::start("main");
    let policy = json!({ "name": "own", "module": "own.wasm" });
    let list =
        json!({ "name": "block", "module": "builtin:blocklist", "lists": { "ads": "ads.txt" } });
    let rules = patched(
        &two_tenants(&backend),
        json!({ "policies": [policy, list] }),
    );
    let proxy = Proxy::prepare("", &rules);
    fs::copy(provided("NAMEGATE_MISBEHAVING"), proxy.path("own.wasm")).unwrap();
    proxy.write("ads.txt", "ads.test\n");
    let mut proxy = proxy.started();
    let digest = proxy.cli("check rules.json --json").json()["digest"].clone();
    assert_has(
        &proxy.cli("run").exits(1).stderr,
        &["another namegate uses the state directory"],
    );

    proxy.kill();
    for file in ["own.wasm", "ads.txt", "rules.json"] {
        fs::remove_file(proxy.path(file)).unwrap();
    }
    fs::remove_dir_all(proxy.path("state/compiled")).unwrap();
    proxy.configure("workers = 1\nlisten = [{ address = '0.0.0.0:0' }]");
    proxy.restart();
    assert_eq!(proxy.get("/v1/status")["digest"], digest);
    assert_eq!(
        ["calls.test", "ads.test", "a.test"].map(|name| proxy.ask(ACME, name).tenant()),
        ["1", "NXDOMAIN", ACME]
    );
}

#[test]
fn with_nothing_retained_it_refuses_every_query_or_exits_on_bad_rules() {
    let proxy = Proxy::start_with("# rules", &json!({}));
    assert_eq!(proxy.ask(ACME, "a.test").why(), (REFUSED, Some(18)));
    assert_eq!(
        proxy.http("DELETE", "/v1/tenants/acme", "").1["outcome"],
        "rejected"
    );
    assert_eq!(
        ["/healthz", "/servingz", "/readyz"].map(|path| proxy.is_ok(path)),
        [true, false, false]
    );
    assert_has(
        &Proxy::prepare("", &json!({ "tenants": { "acme": {} } }))
            .cli("run")
            .exits(2)
            .stderr,
        &["rules.json:1"],
    );
}

#[test]
fn any_damage_stops_start_up_before_it_binds_and_is_left_untouched() {
    let backend = Backend::start("main");
    let rules = patched(
        &two_tenants(&backend),
        json!({ "policies": [{ "name": "own", "module": small_module() }] }),
    );
    let mut proxy = Proxy::start(&rules);
    proxy.cli("gate globex").ok();
    proxy.kill();
    // Were it to bind first, it would fail on this port with another status.
    proxy.configure(&format!("listen = [{{ address = '{}' }}]", backend.address));
    let refuses = |name: &str, damaged: Option<&[u8]>, cause: &str| {
        let path = proxy.path(&format!("state/{name}"));
        let state = proxy.path("state");
        let whole = fs::read(&path).unwrap();
        damaged
            .map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes))
            .unwrap();
        let before = files_in(&state);
        assert_has(
            &proxy.cli("run").exits(3).stderr,
            &[name, cause, "namegate state reset"],
        );
        assert!(files_in(&state) == before, "it rewrote something");
        fs::write(&path, whole).unwrap();
    };

    let whole = fs::read(proxy.path("state/rules.retained")).unwrap();
    for at in 0..whole.len() {
        let mut changed = whole.clone();
        changed[at] ^= 1 << (at % 8);
        refuses("rules.retained", Some(&whole[..at]), "");
        refuses("rules.retained", Some(&changed), "");
    }
    let newer = String::from_utf8(whole).unwrap().replacen(" 1 ", " 2 ", 1);
    refuses("rules.retained", Some(newer.as_bytes()), "newer namegate");
    let gates = fs::read(proxy.path("state/gates")).unwrap();
    for (damaged, cause) in [
        (None, "is missing"),
        (Some(&[][..]), "is empty"),
        (Some(&gates[..200]), "is cut short"),
    ] {
        refuses("gates", damaged, cause);
    }
    let module = format!("modules/{}", small_module().file_name().unwrap().display());
    refuses(&module, None, "is missing");
    refuses(&module, Some(b"other"), "was altered");

    proxy.write("state/rules.retained", "");
    assert_has(
        &proxy.cli("state reset").ok(),
        &["rules.retained.damaged-", "kept 1 gate"],
    );
    proxy.configure("");
    proxy.restart();
    assert_eq!(
        [ACME, GLOBEX].map(|tenant| proxy.ask(tenant, "a.test").rcode()),
        [NOERROR, SERVFAIL]
    );
}

#[test]
fn what_is_acknowledged_after_a_state_file_was_lost_outlasts_a_restart() {
    let backend = Backend::start("main");
    let mut proxy = Proxy::start(&two_tenants(&backend));
    let before_gate = fs::read(proxy.path("state/gates")).unwrap();
    proxy.cli("gate globex").ok();
    proxy.write("state/gates", before_gate);
    assert_eq!(
        proxy.http("PUT", "/v1/tenants/globex/gate", "").1["durable"],
        true
    );
    proxy.kill();
    proxy.restart();
    assert_eq!(proxy.ask(GLOBEX, "a.test").rcode(), SERVFAIL);

    for (file, outcome) in [
        ("state/gates", "applied"),
        ("state/gates", "unchanged"),
        ("state/rules.retained", "unchanged"),
    ] {
        fs::remove_file(proxy.path(file)).unwrap();
        let (_, report) = proxy.http("DELETE", "/v1/tenants/acme", "");
        assert_eq!(report["outcome"], outcome, "{file}");
        proxy.kill();
        proxy.restart();
        assert_eq!(
            [ACME, GLOBEX].map(|tenant| proxy.ask(tenant, "a.test").rcode()),
            [REFUSED, SERVFAIL]
        );
    }
}

#[test]
fn a_reset_warns_only_if_gates_may_be_lost() {
    let backend = Backend::start("main");
    for (file, is_lost) in [("state/gates", true), ("state/rules.retained", false)] {
        let mut proxy = Proxy::start(&two_tenants(&backend));
        proxy.cli("gate globex").ok();
        proxy.kill();
        fs::remove_file(proxy.path(file)).unwrap();
        let warnings = proxy.cli("state reset --json").json()["warnings"].to_string();
        assert_eq!(warnings.contains("gates may be lost"), is_lost, "{file}");
    }
}

/// The fixture was written by the first release, and is never to be made again.
#[test]
fn a_state_directory_of_format_1_opens_whole() {
    let proxy = Proxy::prepare("# rules", &json!({}));
    run(Command::new("cp")
        .arg("-r")
        .arg(repository("tests/fixtures/state-format-1"))
        .arg(proxy.path("state")))
    .ok();
    let proxy = proxy.started();
    let status = proxy.get("/v1/status");
    assert_eq!(
        (&status["version"], &status["gated"]),
        (&json!(7), &json!(["globex", "initech"]))
    );
    let source = repository("tests/fixtures/state-format-1.toml");
    assert_eq!(
        status["digest"],
        proxy
            .cli(&format!("check {} --json", source.display()))
            .json()["digest"]
    );
    assert_eq!(proxy.ask(ACME, "gone.test").rcode(), NXDOMAIN);
    assert_eq!(
        proxy
            .ask(ACME, format!("{0}.{0}.test", "a".repeat(60)))
            .why(),
        (REFUSED, Some(15))
    );
    assert_eq!(proxy.ask(GLOBEX, "a.test").why(), (SERVFAIL, Some(14)));
}

#[test]
fn two_hundred_kills_during_applies_never_lose_what_was_acknowledged() {
    let backend = Backend::start("main");
    let module = fs::read(small_module()).unwrap();
    let digest = Digest::of(&module);
    let rules = |version: u64| {
        let routes = json!({ "routes": { format!("v{version}.test"): { "action": "nxdomain" } } });
        let policies = version
            .is_multiple_of(5)
            .then(|| json!([{ "name": "own", "module": digest }]));
        patched(
            &two_tenants(&backend),
            json!({ "version": version, "policies": policies, "tenants": { "acme": routes, "globex": routes } }),
        )
    };
    let mut proxy = Proxy::start_with(
        "workers = 1\nlisten = [{ address = '0.0.0.0:0' }]",
        &rules(1),
    );
    let mut random = fastrand::Rng::with_seed(9);
    let sent = AtomicU64::new(1);
    let acknowledged = AtomicU64::new(1);
    for round in 0..200 {
        let before = acknowledged.load(SeqCst);
        let id = rustix::process::Pid::from_raw(proxy.process().id() as i32).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                loop {
                    let version = sent.fetch_add(1, SeqCst) + 1;
                    let _ = proxy.try_http(
                        "PUT",
                        &format!("/v1/modules/{}", digest.hex()),
                        &[],
                        &module,
                    );
                    let Some((status, report)) =
                        proxy.try_http("PUT", "/v1/rules", &[], rules(version).to_string())
                    else {
                        break;
                    };
                    assert_eq!(status, 200, "{report}");
                    acknowledged.store(version, SeqCst);
                }
            });
            // On a slow disk, every kill would otherwise come before the first acknowledgement.
            if round % 8 == 7 {
                eventually("an apply is acknowledged", || {
                    acknowledged.load(SeqCst) > before
                });
            }
            std::thread::sleep(std::time::Duration::from_micros(random.u64(..40_000)));
            rustix::process::kill_process(id, Signal::KILL).unwrap();
        });
        proxy.restart();
        let served = proxy.get("/v1/rules");
        let version = served["version"].as_u64().unwrap();
        assert!(
            [acknowledged.load(SeqCst), sent.load(SeqCst)].contains(&version),
            "{version} serves"
        );
        assert_eq!(served, rules(version));
        assert_eq!(
            proxy.ask(GLOBEX, format!("v{version}.test")).rcode(),
            NXDOMAIN
        );
        acknowledged.store(version, SeqCst);
    }
    assert!(
        acknowledged.load(SeqCst) > 220,
        "hardly any apply was under way"
    );
}

const ON_SMALL_DISK: &str = "state_dir = 'disk'\nadmin = { socket = 'state/admin.sock' }\nlisten = [{ address = '0.0.0.0:53' }]";

/// Starts the proxy, and then fills its disk.
fn on_small_disk(proxy: &mut Proxy) -> Namespace {
    let inside = Namespace::new(
        &proxy.path(""),
        "mkdir disk; mount -t tmpfs -o size=1m none disk",
    );
    proxy.launch(&mut inside.command("exec namegate run"));
    inside.run("! cat /dev/zero >disk/filler");
    inside
}

#[test]
fn on_a_full_file_system_a_withdrawal_is_gated_durably_and_applied_once_there_is_room() {
    let tenant =
        |address| json!({ "addresses": [address], "routes": { ".": { "action": "nxdomain" } } });
    let rules = json!({ "tenants": { "acme": tenant(ACME), "globex": tenant(GLOBEX) } });
    let mut proxy = Proxy::prepare(ON_SMALL_DISK, &rules);
    let inside = on_small_disk(&mut proxy);
    let codes = || {
        [ACME, GLOBEX]
            .map(|tenant| inside.run(&format!("dig @{tenant} a.test | grep -o 'status: [A-Z]*'")))
    };
    let [served, gated, gone] =
        ["NXDOMAIN", "SERVFAIL", "REFUSED"].map(|code| format!("status: {code}\n"));

    let report = proxy.apply(
        &patched(
            &rules,
            json!({ "tenants": { "acme": { "metrics": true } } }),
        ),
        "rejected",
    );
    assert_has(&report["errors"].to_string(), &["No space left"]);
    let withdrawn = patched(&rules, json!({ "tenants": { "globex": null } }));
    assert_eq!(proxy.apply(&withdrawn, "gated")["durable"], true);
    proxy.kill();
    proxy.launch(&mut inside.command("exec namegate run"));
    assert_eq!(codes(), [served.clone(), gated]);

    assert_eq!(proxy.apply(&withdrawn, "gated")["retrying"], true);
    inside.run("rm disk/filler");
    eventually("the retry succeeds", || proxy.is_ok("/readyz"));
    assert_eq!(codes(), [served, gone]);
}

#[test]
fn more_gates_than_were_given_room_still_outlast_a_kill() {
    let rules = |clients: Value| {
        let tenant = |n| {
            (
                format!("t{n}"),
                json!({ "addresses": [format!("127.0.2.{n}")], "clients": clients }),
            )
        };
        json!({ "tenants": (1..=100).map(tenant).collect::<Value>() })
    };
    let mut proxy = Proxy::prepare(ON_SMALL_DISK, &rules(Value::Null));
    let inside = on_small_disk(&mut proxy);
    assert_eq!(
        proxy.apply(&rules(json!(["10.1.2.3"])), "gated")["durable"],
        false
    );
    proxy.kill();
    proxy.launch(&mut inside.command("exec namegate run"));
    assert_has(&inside.run("dig @127.0.2.100 a.test"), &["SERVFAIL"]);
}

#[test]
fn rules_that_have_gone_missing_are_damage_and_a_reset_warns_of_the_rule_file() {
    let backend = Backend::start("main");
    let mut proxy = Proxy::start_with("# rules", &two_tenants(&backend));
    proxy.restart();
    proxy.configure("");
    proxy.restart();
    proxy.http("DELETE", "/v1/tenants/globex", "");
    proxy.kill();
    fs::remove_file(proxy.path("state/rules.retained")).unwrap();
    let mut refused = proxy.spawn(Command::new(binary()).arg("run"));
    assert_eq!(refused.wait(), 3);
    assert_has(&refused.log(), &["rules.retained is missing"]);
    assert_has(
        &proxy.cli("state reset").exits(0).stderr,
        &[
            "warning: the next start will apply the rule file",
            "rules.json",
        ],
    );
    proxy.restart();
    assert_eq!(proxy.ask(GLOBEX, "a.test").tenant(), GLOBEX);
}

#[test]
fn opening_a_released_directory_changes_nothing_and_a_change_keeps_its_format() {
    let proxy = Proxy::prepare("# rules", &json!({}));
    let (fixture, state) = (
        repository("tests/fixtures/state-format-1"),
        proxy.path("state"),
    );
    run(Command::new("cp").arg("-r").arg(fixture).arg(&state)).ok();
    let before = files_in(&state);
    let proxy = proxy.started();
    assert_eq!(
        proxy.get("/v1/history"),
        json!({ "changes": [], "kept": [] })
    );
    assert!(files_in(&state) == before, "it wrote something");

    let released = proxy.get("/v1/status")["digest"].clone();
    assert_eq!(
        proxy
            .http("PUT", "/v1/tenants/new", "addresses = ['127.0.9.9']")
            .0,
        200
    );
    assert_eq!(proxy.get("/v1/history")["kept"], json!([released]));
    assert!(read(state.join("rules.retained")).starts_with("namegate-rules 1 "));
}

/// Each tenant has an address from 127.2.0.0 on.
fn many_tenants(count: u16, table: Value) -> Value {
    let tenant = |n: u16| {
        let address = json!({ "addresses": [format!("127.2.{}.{}", n / 256, n % 256)] });
        (format!("t{n}"), patched(&table, address))
    };
    json!({ "tenants": (0..count).map(tenant).collect::<Value>() })
}

#[test]
fn on_a_full_file_system_kept_rule_sets_make_way_for_a_withdrawal() {
    let rules = |label| many_tenants(100, json!({ "labels": { "revision": label } }));
    let mut proxy = Proxy::prepare(ON_SMALL_DISK, &rules("first"));
    let inside = on_small_disk(&mut proxy);
    inside.run("rm disk/filler");
    for label in ["second", "third", "fourth"] {
        proxy.apply(&rules(label), "applied");
    }
    inside.run("! cat /dev/zero >disk/filler");
    assert_eq!(
        proxy.http("PUT", "/v1/tenants/t1/gate", "").1["durable"],
        true
    );
    assert_eq!(
        proxy.http("DELETE", "/v1/tenants/t2", "").1["outcome"],
        "applied"
    );
    assert_eq!(
        proxy.get("/v1/history")["changes"][0]["source"],
        "tenant t2"
    );
    proxy.kill();
    proxy.launch(&mut inside.command("exec namegate run"));
    let status = proxy.get("/v1/status");
    assert_eq!(
        (&status["tenants"], &status["gated"]),
        (&json!(99), &json!(["t1"]))
    );
}

#[test]
fn a_large_set_keeps_its_gates_file_small_and_can_still_be_gated_whole_on_a_full_file_system() {
    let routes = json!({ "routes": { "a.test": "main", "b.test": "main" } });
    let pools = json!({ "pools": { "main": { "backends": ["127.0.0.1:9"], "identity": "none" } } });
    let mut proxy = Proxy::prepare(ON_SMALL_DISK, &patched(&many_tenants(8000, routes), pools));
    let inside = Namespace::new(
        &proxy.path(""),
        "mkdir disk; mount -t tmpfs -o size=32m none disk",
    );
    proxy.launch(&mut inside.command("exec namegate run"));
    inside.run("test $(stat -c %s disk/gates) -lt 1500000; ! cat /dev/zero >disk/filler");
    let report = proxy.apply(&many_tenants(8000, json!({})), "gated");
    assert_eq!(report["durable"], true);
    proxy.kill();
    proxy.launch(&mut inside.command("exec namegate run"));
    let status = proxy.get("/v1/status");
    assert_eq!(status["gated"].as_array().unwrap().len(), 8000);
    assert_eq!(status["gates"][0]["access"], json!({ "pool": "main" }));
}

#[test]
fn on_a_full_file_system_the_history_makes_way_for_a_withdrawal_and_for_nothing_less() {
    let settings = format!("{ON_SMALL_DISK}\nhistory = {{ rule_sets = 0 }}");
    let rules =
        |label: u8| many_tenants(100, json!({ "labels": { "revision": label.to_string() } }));
    let mut proxy = Proxy::prepare(&settings, &rules(0));
    let inside = on_small_disk(&mut proxy);
    inside.run("rm disk/filler");
    for label in 1..15 {
        proxy.apply(&rules(label), "applied");
    }
    inside.run("! cat /dev/zero >disk/filler");
    proxy.apply(&rules(15), "rejected");
    assert_eq!(
        proxy.http("DELETE", "/v1/tenants/t2", "").1["outcome"],
        "applied"
    );
}
