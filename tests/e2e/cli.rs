//! The commands that no other file covers.

use std::process::Command;

use namegate_tests::*;

#[test]
fn the_demo_gives_two_tenants_different_answers_on_every_transport() {
    let directory = tempfile::tempdir().unwrap();
    let shown = Namespace::new(directory.path(), "").run("namegate demo --once --json");
    let answers = serde_json::from_str::<Value>(&shown).unwrap()["answers"].take();
    let rows: Vec<String> = answers
        .as_array()
        .unwrap()
        .iter()
        .map(|it| format!("{} {} {}", it["tenant"], it["transport"], it["answer"]))
        .collect();
    let expected = [("acme", 1), ("globex", 2)].map(|(name, n)| {
        ["udp", "tcp", "doq"].map(|over| format!("\"{name}\" \"{over}\" \"10.{n}.0.5\""))
    });
    assert_eq!(rows, expected.concat());
}

#[test]
fn init_writes_files_that_check_and_never_overwrites() {
    let directory = tempfile::tempdir().unwrap();
    let cli = |arguments: &[&str]| namegate(directory.path(), arguments);
    assert_has(
        &cli(&["status"]).exits(2).stderr,
        &["namegate.toml", "namegate init"],
    );
    cli(&["init"]).ok();
    assert_has(
        &cli(&["check"]).ok(),
        &["ok: 1 tenant, 2 pools, 1 policy", "digest sha256:"],
    );
    assert_has(
        &cli(&["check", "namegate.toml"]).exits(2).stderr,
        &["these are settings"],
    );
    assert_has(
        &cli(&["status", "--config", "rules.toml"]).exits(2).stderr,
        &["this is a rule set", "--socket"],
    );
    assert_has(
        cli(&["gate", "--json"]).exits(2).json()["error"]
            .as_str()
            .unwrap(),
        &["<TENANT>"],
    );
    assert_has(&cli(&["init"]).exits(2).stderr, &["exists already"]);
    assert_has(
        cli(&["status", "--json"]).exits(1).json()["fix"]
            .as_str()
            .unwrap(),
        &["namegate run"],
    );
}

#[test]
fn one_run_reports_every_mistake_in_the_settings() {
    let proxy = Proxy::prepare("", &json!({}));
    proxy.write(
        "namegate.toml",
        "wokers = 2\n[[listen]]\naddress = '0.0.0.0'\n[[listen]]\naddress = '[::]:853'\nprotocols = ['DoQ']\n",
    );
    let parts = [
        "namegate.toml:1:",
        "did you mean \"workers\"",
        "namegate.toml:3:",
        "with a port",
        "namegate.toml:6:",
        "[tls]",
    ];
    assert_has(&proxy.cli("run").exits(2).stderr, &parts);
}

#[test]
fn explain_shows_the_same_way_live_and_from_a_file() {
    let backend = Backend::start("main");
    let steer = json!({ "name": "steer", "module": "builtin:router", "settings": { "rules": [{ "suffix": "db.test", "pool": "db" }] } });
    let change = json!({
        "pools": { "db": { "backends": [backend.address], "identity": "proxy-client" } },
        "tenants": { "acme": { "pools": ["db"], "policies": [steer] } },
    });
    let proxy = Proxy::start(&patched(&two_tenants(&backend), change));
    eventually("its pools are verified", || proxy.is_ok("/readyz"));
    let explain = |rest: &str| {
        proxy
            .cli(&format!(
                "explain DB.test. AAAA --from 10.0.0.7 --to {rest}"
            ))
            .ok()
    };
    let live = explain(ACME);
    assert_has(
        &live,
        &[
            "tenant     acme",
            ". -> pool main",
            "steer: pool db",
            "source 10.0.0.7:53, destination 127.0.1.1:53",
        ],
    );
    let offline = explain("127.0.1.1 --rules rules.json");
    let only_live = live.strip_prefix(&offline).unwrap();
    assert_has(only_live, &["health     db: ", "cache      off"]);
    let by_name = "explain DB.test. AAAA --from 10.0.0.7 --tenant acme";
    assert!(proxy.cli(by_name).ok().starts_with(&offline));
    assert_eq!(
        proxy.cli(&format!("{by_name} --rules rules.json")).ok(),
        offline
    );
    for (flags, error) in [
        ("AAAA", "--tenant"),
        ("--tenant acne", "did you mean \"acme\""),
        ("--tenant acme --to 127.0.1.2", "is not tenant acme"),
    ] {
        assert_has(
            &proxy
                .cli(&format!("explain a.test {flags}"))
                .exits(2)
                .stderr,
            &[error],
        );
    }
    assert_has(&explain(NOBODY), &["REFUSED (unknown_tenant)"]);
    proxy
        .cli("gate acme --config absent.toml --socket state/admin.sock")
        .ok();
    assert_has(&explain(ACME), &["SERVFAIL (gated)"]);
    assert_has(
        &proxy.cli("status").ok(),
        &["acme: everything, by hand", "main: verified"],
    );
    assert!(backend.seen("db.test").is_empty());
}

#[test]
fn explain_shows_what_the_cache_holds_for_that_tenant_alone() {
    let backend = Backend::start("main");
    let cached = json!({ "pools": { "main": { "cache": true, "stale_seconds": 600 } } });
    let proxy = Proxy::start(&patched(&two_tenants(&backend), cached));
    let state = |tenant: &str, name: &str| {
        let path = format!("/v1/explain?name={name}&type=TXT&tenant={tenant}");
        proxy.get(&path)["cache"]["state"].take()
    };
    assert_eq!(state("acme", "a.test"), "empty");
    proxy.ask(ACME, Query::from("A.test").opt(Some((1232, 0x8000))));
    assert_eq!(
        [state("acme", "a.test"), state("globex", "a.test")],
        ["fresh", "empty"]
    );
    proxy.ask(ACME, "ttl-1.test");
    eventually("it expires", || state("acme", "ttl-1.test") == "stale");
    eventually("a failure is remembered", || {
        proxy.ask(ACME, "fail.test");
        state("acme", "fail.test") == "failure"
    });
}

#[test]
fn tail_filters_by_code_client_pool_backend_and_time() {
    let [main, other] = ["main", "other"].map(Backend::start);
    let change = json!({
        "pools": { "other": { "backends": [other.address] } },
        "tenants": { "acme": { "routes": { "other": "other" } } },
    });
    let mut proxy = Proxy::start(&patched(&two_tenants(&main), change));
    let backend = format!("--backend {}", other.address);
    for (filter, from, name, answered_by) in [
        ("--rcode NXDomain", "127.0.0.1", "nx.test", &main),
        ("--client 127.0.9.0/24", "127.0.9.9", "b.test", &main),
        ("--pool other", "127.0.0.1", "b.other", &other),
        (&backend, "127.0.0.1", "b.other", &other),
        // It times out, and the line names the backend that was waited for.
        ("--slower-than 1.5s", "127.0.0.1", "silent.test", &main),
    ] {
        let mut command = Command::new(binary());
        let mut tail = proxy.spawn(command.args(["tail", "-n", "1"]).args(filter.split(' ')));
        eventually("it waits", || tail.log().contains("waiting for queries"));
        proxy.ask(ACME, "a.test");
        proxy.client_from(from, Transport::Udp, ACME).ask(name);
        assert_eq!(tail.wait(), 0);
        assert_has(
            &tail.log(),
            &[name, &format!("backend {}", answered_by.address)],
        );
    }
    for (filter, error) in [
        ("--rcode SERVAIL", "like SERVFAIL"),
        ("--slower-than soon", "like 100ms"),
        ("--pool mian", "there is no pool"),
        ("--backend 127.0.0.1:1", "no pool has the backend"),
    ] {
        assert_has(
            &proxy.cli(&format!("tail {filter}")).exits(2).stderr,
            &[error],
        );
    }
}

#[test]
fn tail_and_top_show_live_queries_as_text() {
    let backend = Backend::start("main");
    let blocked =
        json!({ "tenants": { "acme": { "routes": { "ads.test": { "action": "nxdomain" } } } } });
    let mut proxy = Proxy::start(&patched(&two_tenants(&backend), blocked));
    let ask = |tenant, name| Load::start([proxy.target(Transport::Udp, tenant)], name);
    let _loads = [
        ask(ACME, "\x1b[2J.ads.test"),
        ask(ACME, "a.test"),
        ask(GLOBEX, "b.test"),
    ];

    let mut tail = |filter: &str| {
        let mut tail = proxy.spawn(
            Command::new(binary())
                .args(["tail", "-n", "5"])
                .args(filter.split(' ')),
        );
        assert_eq!(tail.wait(), 0);
        tail.log()
            .lines()
            .skip(1)
            .map(String::from)
            .collect::<Vec<_>>()
    };
    for (filter, parts) in [
        (
            "--outcome refused",
            [
                "acme",
                r"\027[2j.ads.test TXT -> NXDOMAIN",
                "route ads.test",
            ],
        ),
        (
            "--tenant globex",
            ["globex", "b.test TXT -> NOERROR (backend)", "pool main"],
        ),
        (
            "--name A.test --json",
            ["\"acme\"", "\"name\":\"a.test\"", "\"answered\""],
        ),
    ] {
        let lines = tail(filter);
        assert_eq!(lines.len(), 5);
        for line in lines.iter() {
            assert_has(line, &parts);
        }
    }
    let top = proxy.cli("top --once").ok();
    assert_has(
        &top,
        &[
            "globex",
            "b.test",
            "127.0.0.1 in acme",
            "route_action",
            "alive",
        ],
    );
    assert!(!top.contains('\x1b'));
}

#[test]
fn the_debian_package_holds_a_working_program_and_a_sound_unit() {
    let directory = tempfile::tempdir().unwrap();
    let package = run(Command::new(repository("config/deb/build"))
        .arg(binary())
        .arg(directory.path()))
    .ok();
    let inside = Namespace::new(
        directory.path(),
        &format!("dpkg-deb --extract {} root", package.trim()),
    );
    assert_has(
        &inside.run("root/usr/bin/namegate demo --once"),
        &["10.2.0.5"],
    );
    assert_has(
        &inside.run("root/usr/bin/namegate check --config root/etc/namegate/namegate.toml"),
        &["ok: 1 tenant"],
    );
    assert_has(
        &inside.run("zcat root/usr/share/man/man1/namegate.1.gz"),
        &["NAMEGATE POLICY BUILD"],
    );
    inside.run(". root/usr/share/bash-completion/completions/namegate; complete -p namegate");
    let verify = "sed \"s|/usr/bin/|$PWD/root&|\" root/lib/systemd/system/namegate.service >namegate.service
                  mount -t tmpfs none /run; systemd-analyze verify --man=no ./namegate.service 2>&1";
    assert_eq!(inside.run(verify), "");
}
