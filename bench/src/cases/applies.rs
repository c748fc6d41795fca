//! What rule sets cost: to apply, to restore, to swap again and again, and to hold while nothing
//! happens.

use std::time::{Duration, Instant};

use anyhow::ensure;
use namegate_core::client::Transport::Udp;
use serde_json::{Value, json};

use super::{Suite, checked, warmed};
use crate::harness::{self, Harness, Subject};
use crate::load::{Pace, Plan};
use crate::machine;

/// The wall time of `namegate apply`, in milliseconds. It may use both cores, as it would on a
/// node.
pub fn apply(harness: &Harness, subject: &Subject, rules: &Value) -> anyhow::Result<f64> {
    subject.write("next.json", rules.to_string())?;
    machine::pin(&[harness.cores.load, harness.cores.subject])?;
    let started = Instant::now();
    let output = harness
        .namegate_command(subject, &["apply", "next.json", "--json"])
        .output()?;
    let took = started.elapsed();
    machine::pin(&[harness.cores.load])?;
    let report: Value = serde_json::from_slice(&output.stdout)?;
    ensure!(
        report["outcome"] == "applied",
        "the apply failed: {}",
        report["errors"]
    );
    Ok(millis(took))
}

pub fn millis(span: Duration) -> f64 {
    span.as_secs_f64() * 1000.0
}

/// Each tenant has an id, a label, its own client range and two routes.
pub fn full_rules(backend: std::net::SocketAddr, tenants: usize) -> Value {
    let mut rules = harness::rules(backend, tenants, json!({ "identity": "edns" }));
    for (name, tenant) in rules["tenants"].as_object_mut().into_iter().flatten() {
        tenant["id"] = json!(format!("id-{name}"));
        tenant["labels"] = json!({ "tier": "free" });
        tenant["clients"] = json!(["127.0.0.0/8"]);
        tenant["routes"] = json!({ format!("{name}.internal"): "main", ".": "main" });
    }
    rules
}

/// In milliseconds.
fn timed_call(subject: &Subject, method: &str, path: &str, body: String) -> anyhow::Result<f64> {
    let started = Instant::now();
    subject.call(method, path, body)?;
    Ok(millis(started.elapsed()))
}

/// Each changes its own tenant. Gives how many changes they make in a second, all together.
fn eight_writers(subject: &Subject, rules: &Value) -> anyhow::Result<f64> {
    const EACH: usize = 10;
    let write = |writer: usize| {
        let name = format!("t{}", writer * 1000);
        let mut tenant = rules["tenants"][&name].clone();
        for count in 0..EACH {
            tenant["labels"]["count"] = json!(count.to_string());
            subject.call("PUT", &format!("/v1/tenants/{name}"), tenant.to_string())?;
        }
        anyhow::Ok(())
    };
    let started = Instant::now();
    std::thread::scope(|scope| {
        let writers = [1, 2, 3, 4, 5, 6, 7, 8].map(|writer| scope.spawn(move || write(writer)));
        writers
            .into_iter()
            .try_for_each(|it| it.join().expect("it does not panic"))
    })?;
    Ok((8 * EACH) as f64 / started.elapsed().as_secs_f64())
}

/// Gates a tenant every 200 ms while a whole set is applied. Gives the longest wait, in
/// milliseconds, and leaves no gate.
fn gates_during_an_apply(subject: &Subject, rules: &Value) -> anyhow::Result<f64> {
    let text = rules.to_string();
    let mut paths = vec!["/v1/tenants/t1/gate".to_owned()];
    let mut longest: f64 = 0.0;
    std::thread::scope(|scope| {
        let applying = scope.spawn(|| subject.call("PUT", "/v1/rules", text));
        while !applying.is_finished() {
            std::thread::sleep(Duration::from_millis(200));
            let path = format!("/v1/tenants/t{}/gate", paths.len() + 1);
            longest = longest.max(timed_call(subject, "PUT", &path, String::new())?);
            paths.push(path);
        }
        applying.join().expect("it does not panic")
    })?;
    for path in paths {
        subject.call("DELETE", &path, String::new())?;
    }
    Ok(longest)
}

pub fn run(
    Suite {
        harness,
        results,
        options,
        ..
    }: &mut Suite<'_>,
) -> anyhow::Result<()> {
    let backend = harness.backend()?;
    for tenants in [10_000, 100_000]
        .into_iter()
        .take(if options.quick { 1 } else { 2 })
    {
        let mut subject = harness.prepare_namegate(Udp, 2, &full_rules(backend.address, 1))?;
        harness.start_namegate(&mut subject, 2)?;
        let mut rules = full_rules(backend.address, tenants);
        let applied = apply(harness, &subject, &rules)?;

        // A hash is taken up again where the text first differs, so the first name costs most.
        let mut change = |name: &str| {
            let tenant = &mut rules["tenants"][name];
            tenant["routes"]["added.internal"] = json!("main");
            timed_call(
                &subject,
                "PUT",
                &format!("/v1/tenants/{name}"),
                tenant.to_string(),
            )
        };
        let changed = change("t77")?;
        let first_changed = change("t0")?;
        let changes_a_second = eight_writers(&subject, &rules)?;
        let idle_gate = timed_call(&subject, "PUT", "/v1/tenants/t1/gate", String::new())?;
        let busy_gate = gates_during_an_apply(&subject, &rules)?;
        let restored = harness.start_namegate(&mut subject, 2)?;
        checked(
            Plan {
                duration: Duration::from_millis(300),
                ..harness.plan(&subject, tenants)
            }
            .run()?,
        )?;

        let mut row = results.row(
            "Rule sets",
            &format!("apply-{tenants}"),
            format!("{tenants} tenants"),
        );
        row.add("apply ms", applied)
            .add("one tenant ms", changed)
            .add("first tenant ms", first_changed)
            .add("8 writers, changes/s", changes_a_second)
            .add("gate ms", idle_gate)
            .add("slowest gate during an apply ms", busy_gate)
            .add("restore ms", millis(restored));
        row.add("resident MiB", subject.resident_mib()?);
    }
    Ok(())
}

pub fn idle(
    Suite {
        harness, results, ..
    }: &mut Suite<'_>,
) -> anyhow::Result<()> {
    let backend = harness.backend()?;
    let subject = harness.namegate(
        Udp,
        2,
        &harness::rules(backend.address, 1000, json!({ "max_connections": 4000 })),
    )?;
    warmed(&harness.plan(&subject, 1000))?;
    let before = subject.cpu_seconds()?;
    let span = harness.duration * 4;
    std::thread::sleep(span);
    let share = (subject.cpu_seconds()? - before) / span.as_secs_f64();
    results
        .row(
            "Idle",
            "idle",
            "1,000 tenants, with their connections open".into(),
        )
        .add("% of a core", share * 100.0);
    Ok(())
}

/// Every swap replaces a tenant and a policy, while another thread keeps asking.
pub fn swaps(
    Suite {
        harness,
        results,
        options,
        is_first_round,
    }: &mut Suite<'_>,
) -> anyhow::Result<()> {
    if !*is_first_round {
        return Ok(());
    }
    let backend = harness.backend()?;
    let count = if options.quick { 200 } else { 1000 };
    let mut rules = full_rules(backend.address, 100);
    let subject = harness.namegate(Udp, 2, &rules)?;
    let plan = Plan {
        pace: Pace::Open { rate: 5000.0 },
        duration: Duration::from_millis(200),
        ..harness.plan(&subject, 100)
    };
    let swap_all = |rules: &mut Value| {
        let mut marks = Vec::new();
        for swap in 1..=count {
            rules["tenants"]["t1"]["id"] = json!(swap.to_string());
            rules["policies"][0]["settings"]["rules"][0]["suffix"] = json!(format!("s{swap}.test"));
            subject.call("PUT", "/v1/rules", rules.to_string())?;
            if swap == count / 10 || swap == count {
                std::thread::sleep(Duration::from_millis(300));
                marks.push(subject.resident_mib()?);
            }
        }
        anyhow::Ok(marks)
    };
    let (marks, unanswered) = std::thread::scope(|scope| {
        let swapping = scope.spawn(|| swap_all(&mut rules));
        let mut unanswered = 0;
        while !swapping.is_finished() {
            unanswered += checked(plan.run()?).map(|stats| stats.lost + stats.errors)?;
        }
        anyhow::Ok((swapping.join().expect("it does not panic")?, unanswered))
    })?;
    let mut row = results.row(
        "Swaps under load",
        "swaps",
        format!("{count} swaps of 100 tenants"),
    );
    row.add("MiB after a tenth", marks[0])
        .add("MiB after all", marks[1])
        .add("unanswered", unanswered as f64);
    Ok(())
}
