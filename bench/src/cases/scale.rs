//! Inputs of ten times the usual size: very many files, ranges or pools, and huge wrong files.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::ensure;
use namegate_core::client::Transport::Udp;
use serde_json::{Value, json};

use super::Suite;
use super::applies::{apply, millis};
use crate::harness::{self, Harness, Subject, tenant_address};
use crate::report::Results;

const SECTION: &str = "Large inputs";
const READY_LIMIT: Duration = Duration::from_secs(300);

pub fn run(
    Suite {
        harness,
        results,
        options,
        ..
    }: &mut Suite<'_>,
) -> anyhow::Result<()> {
    let backend = harness.backend()?;
    let divisor = if options.quick { 10 } else { 1 };
    lists(harness, results, backend.address, 20_000 / divisor)?;
    clients(harness, results, backend.address, 40_000 / divisor as u32)?;
    pools(harness, results, backend.address, 40_000 / divisor)?;
    files(harness, results, backend.address, divisor)
}

fn small_rules(backend: SocketAddr) -> Value {
    harness::rules(backend, 1, json!({ "identity": "edns" }))
}

fn start(harness: &Harness, rules: &Value) -> anyhow::Result<Subject> {
    let mut subject = harness.prepare_namegate(Udp, 2, rules)?;
    // 1 GiB: past it the process aborts, and so ends the run.
    subject.ulimit = Some("-d 1048576".into());
    harness.start_namegate(&mut subject, 2)?;
    Ok(subject)
}

/// Each tenant has a list of its own.
fn lists(
    harness: &Harness,
    results: &mut Results,
    backend: SocketAddr,
    count: usize,
) -> anyhow::Result<()> {
    let mut subject = start(harness, &small_rules(backend))?;
    let mut rules = harness::rules(backend, count, json!({ "identity": "edns" }));
    for (name, tenant) in rules["tenants"].as_object_mut().into_iter().flatten() {
        subject.write(name, format!("ads.{name}.test\n"))?;
        tenant["policies"] =
            json!([{ "name": "block", "module": "builtin:blocklist", "lists": { "own": name } }]);
    }
    subject.write("rules.json", rules.to_string())?;
    let applied = harness.start_namegate(&mut subject, 2)?;
    let restored = harness.start_namegate(&mut subject, 2)?;
    results
        .row(SECTION, "scale-lists", format!("{count} list files"))
        .add("apply ms", millis(applied))
        .add("restore ms", millis(restored))
        .add("peak MiB", subject.peak_mib()?);
    Ok(())
}

/// The apply replaces every one of them.
fn clients(
    harness: &Harness,
    results: &mut Results,
    backend: SocketAddr,
    count: u32,
) -> anyhow::Result<()> {
    let rules = |offset: u32| {
        let client = |index: u32| Ipv4Addr::from_bits((10 << 24) + 4 * index + offset).to_string();
        let mut rules = small_rules(backend);
        rules["tenants"]["t0"]["clients"] = (0..count)
            .map(client)
            .chain(["127.0.0.0/8".into()])
            .collect();
        rules
    };
    let mut subject = start(harness, &rules(0))?;
    let applied = apply(harness, &subject, &rules(2))?;
    let peak = subject.peak_mib()?;
    let restored = harness.start_namegate(&mut subject, 2)?;
    results
        .row(
            SECTION,
            "scale-clients",
            format!("one tenant with {count} clients"),
        )
        .add("apply ms", applied)
        .add("restore ms", millis(restored))
        .add("peak MiB", peak);
    Ok(())
}

/// Each tenant has a pool of its own, which a query verifies.
fn pools(
    harness: &Harness,
    results: &mut Results,
    backend: SocketAddr,
    count: usize,
) -> anyhow::Result<()> {
    let mut rules = small_rules(backend);
    let mut subject = start(harness, &rules)?;
    for index in 1..count {
        let name = format!("t{index}");
        rules["pools"][&name] = rules["pools"]["main"].clone();
        rules["tenants"][&name] =
            json!({ "addresses": [tenant_address(index)], "routes": { "own.test": name } });
    }
    let applied = apply(harness, &subject, &rules)?;
    let started = Instant::now();
    let restored = harness.start_namegate(&mut subject, 2)?;
    while subject.call("GET", "/readyz", String::new()).is_err() {
        ensure!(started.elapsed() < READY_LIMIT, "it never got ready");
        std::thread::sleep(Duration::from_millis(20));
    }
    results
        .row(SECTION, "scale-pools", format!("{count} pools"))
        .add("apply ms", applied)
        .add("restore ms", millis(restored))
        .add("ready ms", millis(started.elapsed()))
        .add("peak MiB", subject.peak_mib()?);
    Ok(())
}

/// Each is the rule file at a restart, and only the first is a rule set.
fn files(
    harness: &Harness,
    results: &mut Results,
    backend: SocketAddr,
    divisor: usize,
) -> anyhow::Result<()> {
    let tenant = |index| {
        let address = tenant_address(index);
        format!("[tenants.t{index}]\naddresses = ['{address}']\nroutes = {{ '.' = 'main' }}\n")
    };
    let tenants: String = (0..100_000 / divisor).map(tenant).collect();
    let good = format!("[pools.main]\nbackends = ['{backend}']\n{tenants}[end]\n");
    let filled = |unit: &str, mib: usize| unit.repeat((mib << 20) / unit.len() / divisor);
    for (name, what, text, outcome) in [
        ("toml", "tenants in TOML", good, "applied"),
        (
            "list",
            "a block list",
            filled("0.0.0.0 ads.example.com\n", 45),
            "rejected",
        ),
        (
            "numbers",
            "an array of numbers",
            format!("x = [{}]", filled("1,", 8)),
            "rejected",
        ),
        (
            "strings",
            "an array of empty strings",
            format!("x = [{}]", filled("'',", 63)),
            "rejected",
        ),
    ] {
        let mut subject = start(harness, &small_rules(backend))?;
        let settings = std::fs::read_to_string(subject.path("namegate.json"))?;
        subject.write(
            "namegate.json",
            settings.replace("rules.json", "large.toml"),
        )?;
        subject.write("large.toml", &text)?;
        let took = harness.start_namegate(&mut subject, 2)?;
        let status: Value =
            serde_json::from_str(&subject.call("GET", "/v1/status", String::new())?)?;
        ensure!(
            status["last_apply"]["outcome"] == outcome,
            "{what}: {}",
            status["last_apply"]
        );
        let title = format!(
            "{:.0} MiB of {what}, {outcome}",
            text.len() as f64 / f64::from(1 << 20)
        );
        results
            .row(SECTION, &format!("scale-{name}"), title)
            .add("apply ms", millis(took))
            .add("peak MiB", subject.peak_mib()?);
    }
    Ok(())
}
