//! The example sidecars in config/.

use std::process::Command;

use namegate_tests::*;

fn sidecar(rules: &str) -> Command {
    let mut command = Command::new(repository("config/sidecar"));
    command
        .args([rules, "state/admin.sock"])
        .env("PATH", path_with_binary());
    command
}

#[test]
fn the_example_sidecar_retries_until_its_digest_serves() {
    let backend = Backend::start("main");
    let mut proxy = Proxy::prepare("# rules", &two_tenants(&backend));
    let mut pushing = proxy.spawn(&mut sidecar("rules.json"));
    eventually("its first try fails", || {
        pushing.log().contains("cannot be reached")
    });
    proxy.restart();
    assert_eq!(pushing.wait(), 0);
    assert_has(
        &pushing.log(),
        &[&format!(
            "serving {}",
            proxy.get("/v1/status")["digest"].as_str().unwrap()
        )],
    );
    assert_eq!(proxy.ask(ACME, "a.test").tenant(), ACME);

    proxy.write(
        "old.json",
        patched(&two_tenants(&backend), json!({ "version": 0 })).to_string(),
    );
    assert_eq!(proxy.spawn(&mut sidecar("old.json")).wait(), 5);
}

#[test]
fn the_example_sidecar_succeeds_when_its_rules_serve_on_a_node_that_is_not_ready() {
    let backend = Backend::start("main");
    let mut proxy = Proxy::start_with("# rules", &two_tenants(&backend));
    backend.stop();
    let mut pushing = proxy.spawn(sidecar("rules.json").env("ATTEMPTS", "1"));
    assert_eq!(pushing.wait(), 0);
    assert_has(&pushing.log(), &["serving sha256:", "not ready", "main"]);
}

#[test]
fn the_example_sidecar_ends_at_once_on_sigterm() {
    let backend = Backend::start("main");
    let mut proxy = Proxy::start(&two_tenants(&backend));
    let mut pushing = proxy.spawn(sidecar("rules.json").arg("3600"));
    eventually("it has pushed", || pushing.log().contains("serving"));
    pushing.signal(Signal::TERM);
    // PID 1 gets only the signals that it handles, and an unhandled one leaves no exit status.
    assert_eq!(pushing.wait(), 0);
}

fn tenant(address: &str) -> Value {
    json!({ "addresses": [address], "routes": { "Test.": "main" } })
}

fn sync_tenants() -> Command {
    let mut command = Command::new(provided("NAMEGATE_PYTHON"));
    command
        .arg(repository("config/sync_tenants.py"))
        .args(["source.json", "state/admin.sock"]);
    command
}

fn publish(proxy: &Proxy, tenants: Value) {
    proxy.write("source.json", json!({ "tenants": tenants }).to_string());
}

/// The tenant that has `address`, if it gets answers there.
fn served_at(proxy: &Proxy, address: &str) -> Option<String> {
    if proxy.ask(address, "a.test").rcode() != NOERROR {
        return None;
    }
    let rules = proxy.get("/v1/rules");
    let mut tenants = rules["tenants"].as_object().unwrap().iter();
    let found = tenants.find(|(_, tenant)| tenant["addresses"][0] == address);
    found.map(|(name, _)| name.clone())
}

#[test]
fn tenants_follow_their_source_through_mistakes_and_restarts() {
    let backend = Backend::start("main");
    let mut proxy = Proxy::start(&two_tenants(&backend));
    let serves = |proxy: &Proxy, name: &str, address: &str| {
        eventually(name, || served_at(proxy, address).as_deref() == Some(name));
    };
    // globex goes, and its address is given out again.
    let good = json!({ "acme": tenant(ACME), "initech": tenant(GLOBEX) });
    publish(&proxy, good.clone());
    let mut syncing = proxy.spawn(sync_tenants().args(["--interval", "0.05"]));
    serves(&proxy, "initech", GLOBEX);

    // A mistake stops what it withdraws, and holds up nobody else.
    let mistake = json!({ "addresses": [ACME], "limits": { "qps": 0 } });
    let tenants = json!({ "acme": mistake, "initech": tenant(GLOBEX), "zeta": tenant(NOBODY) });
    publish(&proxy, tenants);
    serves(&proxy, "zeta", NOBODY);
    assert_eq!(proxy.ask(ACME, "a.test").rcode(), SERVFAIL);
    assert_has(&syncing.log(), &["'acme': gated", "qps"]);

    // Going back lifts that gate, but not one that an operator set.
    proxy.cli("gate initech").ok();
    publish(&proxy, good);
    serves(&proxy, "acme", ACME);
    assert_eq!(proxy.ask(NOBODY, "a.test").rcode(), REFUSED);
    assert_eq!(proxy.ask(GLOBEX, "a.test").rcode(), SERVFAIL);
    proxy.cli("ungate initech").ok();

    // A source that was cut short removes nobody.
    proxy.write("source.json", r#"{"tenants": {"#);
    eventually("it says so", || syncing.log().contains("source.json"));
    assert_eq!(proxy.get("/v1/status")["tenants"], 2);

    // Two tenants exchange addresses while the node is down.
    proxy.kill();
    publish(
        &proxy,
        json!({ "acme": tenant(GLOBEX), "initech": tenant(ACME) }),
    );
    proxy.restart();
    serves(&proxy, "initech", ACME);
    serves(&proxy, "acme", GLOBEX);

    // What someone else changes is put back.
    assert_eq!(proxy.http("DELETE", "/v1/tenants/acme", "").0, 200);
    serves(&proxy, "acme", GLOBEX);

    syncing.signal(Signal::TERM);
    assert_eq!(syncing.wait(), 0);
}

#[test]
fn one_pass_over_the_tenants_tells_whether_all_are_in_step() {
    let backend = Backend::start("main");
    let mut proxy = Proxy::start(&two_tenants(&backend));
    publish(&proxy, json!({ "acme": tenant(ACME) }));
    assert_eq!(proxy.spawn(&mut sync_tenants()).wait(), 0);
    assert_eq!(proxy.ask(GLOBEX, "a.test").rcode(), REFUSED);

    publish(
        &proxy,
        json!({ "acme": tenant(ACME), "acme/gate": tenant(GLOBEX) }),
    );
    assert_eq!(proxy.spawn(&mut sync_tenants()).wait(), 1);
    proxy.write("source.json", "{}");
    assert_eq!(proxy.spawn(&mut sync_tenants()).wait(), 1);
    assert_eq!(proxy.ask(ACME, "a.test").rcode(), NOERROR);
}
