//! What policies cost at scale: a large list, an instance for every tenant, and many distinct
//! modules.

use std::time::Duration;

use namegate_core::client::Transport::Udp;
use namegate_core::rules::Builtin;
use namegate_sandbox::builtin_bytes;
use serde_json::{Value, json};

use super::applies::{apply, millis};
use super::headline::Cost;
use super::{Suite, warmed};
use crate::{harness, machine};

pub fn million_names() -> String {
    let mut random = fastrand::Rng::with_seed(1);
    (0..1_000_000)
        .map(|number| format!("ads{number}.host{:x}.example\n", random.u32(..1 << 20)))
        .collect()
}

/// Gives every tenant a router of its own, from the file that `module` names for it.
fn with_own_policies(mut rules: Value, module: impl Fn(usize) -> String) -> Value {
    let steer = rules["policies"][0]["settings"].take();
    rules["policies"] = json!([]);
    for (index, (name, tenant)) in rules["tenants"]
        .as_object_mut()
        .into_iter()
        .flatten()
        .enumerate()
    {
        let mut settings = steer.clone();
        settings["rules"][0]["suffix"] = json!(format!("{name}.internal"));
        tenant["policies"] =
            json!([{ "name": "own", "module": module(index), "settings": settings }]);
    }
    rules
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
    let mut rules = harness::rules(backend.address, 1, json!({}));
    let mut block = json!({ "name": "block", "module": "builtin:blocklist", "settings": { "names": ["ads.test"] } });
    rules["tenants"]["t0"]["policies"] = json!([block]);
    let subject = harness.namegate(Udp, 2, &rules)?;
    let settled = || {
        warmed(&harness.plan(&subject, 1))?;
        std::thread::sleep(Duration::from_millis(500));
        subject.resident_mib()
    };
    let before = settled()?;
    subject.write("ads.txt", million_names())?;
    block["lists"] = json!({ "ads": "ads.txt" });
    rules["tenants"]["t0"]["policies"] = json!([block]);
    let took = apply(harness, &subject, &rules)?;
    let mut row = results.row(
        "Policies at scale",
        "blocklist",
        "a list of a million names, two workers".into(),
    );
    row.add("apply ms", took).add("MiB", settled()? - before);
    drop((row, subject));

    let tenants = if options.quick { 1000 } else { 10_000 };
    let rules = harness::rules(backend.address, tenants, json!({ "identity": "edns" }));
    let subject = harness.namegate(Udp, 1, &rules)?;
    subject.write("own.wasm", builtin_bytes(Builtin::Router))?;
    let took = apply(
        harness,
        &subject,
        &with_own_policies(rules, |_| "own.wasm".into()),
    )?;
    let plan = harness.plan(&subject, tenants);
    let plan = warmed(&plan)?;
    let cost = Cost::of(&subject, plan)?;
    let mappings = std::fs::read_to_string(format!("/proc/{}/maps", subject.id()))?
        .lines()
        .count();
    let mut row = results.row(
        "Policies at scale",
        &format!("own-{tenants}"),
        format!("{tenants} tenants, each with its own module"),
    );
    row.add("apply ms", took)
        .add("MiB", subject.peak_mib()?)
        .add(
            "MiB of shared pages",
            machine::status(subject.id(), "RssShmem")? / 1024.0,
        )
        .add("mappings", mappings as f64);
    row.add("CPU µs", cost.cpu_micros);
    Ok(())
}

/// Every tenant is asked as often as any other, so that all their settings are in use.
pub fn own_settings(suite: &mut Suite<'_>) -> anyhow::Result<()> {
    let backend = suite.harness.backend()?;
    let sizes: &[usize] = if suite.options.quick {
        &[1000]
    } else {
        &[10_000, 100_000]
    };
    for &tenants in sizes {
        let shared = harness::rules(backend.address, tenants, json!({ "transport": "udp" }));
        let own = with_own_policies(shared.clone(), |_| "builtin:router".into());
        for (id, title, rules) in [
            ("shared", "one `builtin:router` for all", shared),
            ("own", "each with its own settings for it", own),
        ] {
            let subject = suite.harness.namegate(Udp, 1, &rules)?;
            let plan = suite.harness.plan(&subject, tenants).with_stub_clients();
            let cost = Cost::of(&subject, warmed(&plan)?)?;
            let mut row = suite.results.row(
                "Policies at scale",
                &format!("settings-{id}-{tenants}"),
                format!("{tenants} tenants, {title}"),
            );
            row.add("MiB", subject.peak_mib()?)
                .add("CPU µs", cost.cpu_micros);
        }
    }
    Ok(())
}

/// Compiling them all takes minutes, so it is done once, and the restart is repeated.
pub fn many_modules(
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
    let count = if options.quick { 10 } else { 1000 };
    let rules = harness::rules(backend.address, count, json!({ "identity": "edns" }));
    let mut subject = harness.namegate(Udp, 2, &rules)?;
    for index in 0..count {
        // A custom section gives the same code another digest.
        let section = [&[0, 9, 8][..], format!("{index:08}").as_bytes()].concat();
        subject.write(
            &format!("{index}.wasm"),
            [builtin_bytes(Builtin::Router), &section].concat(),
        )?;
    }
    eprintln!("  compiling {count} modules");
    let took = apply(
        harness,
        &subject,
        &with_own_policies(rules, |index| format!("{index}.wasm")),
    )?;
    for _ in 0..3 {
        let restored = harness.start_namegate(&mut subject, 2)?;
        warmed(&harness.plan(&subject, count))?;
        let mut row = results.row(
            "Policies at scale",
            &format!("modules-{count}"),
            format!("{count} distinct modules"),
        );
        row.add("apply ms", took)
            .add("MiB", subject.peak_mib()?)
            .add("restart ms", millis(restored));
    }
    Ok(())
}
