//! The starter policy of each language: its size, its memory and what a query through it costs.

use std::path::Path;

use namegate_core::client::Transport::Udp;
use namegate_core::document::Document;
use namegate_core::rules::Builtin;
use namegate_sandbox::builtin_bytes;
use serde_json::{Value, json};

use super::applies::apply;
use super::headline::Cost;
use super::{Suite, warmed};
use crate::harness;

const MAX_FUEL_PER_SECOND: u64 = 4_000_000_000;

pub fn run(suite: &mut Suite<'_>) -> anyhow::Result<()> {
    let Some(projects) = &suite.options.languages else {
        suite.results.leave_out("policies in other languages");
        return Ok(());
    };
    measure(suite, "rust", "Rust: the bundled blocklist", None)?;
    for (id, title) in [("js", "JavaScript"), ("go", "Go"), ("python", "Python")] {
        // It takes as long to compile as the others together.
        if id != "python" || !suite.options.quick {
            measure(suite, id, title, Some(&projects.join(id)))?;
        }
    }
    Ok(())
}

fn measure(
    suite: &mut Suite<'_>,
    id: &str,
    title: &str,
    project: Option<&Path>,
) -> anyhow::Result<()> {
    let harness = &suite.harness;
    let backend = harness.backend()?;
    let mut rules = harness::rules(backend.address, 1, json!({}));
    let mut subject = harness.prepare_namegate(Udp, 1, &rules)?;
    let mut settings: Value =
        serde_json::from_slice(&std::fs::read(subject.path("namegate.json"))?)?;
    settings["limits"]["policy"] = limits_of(project);
    subject.write("namegate.json", settings.to_string())?;
    harness.start_namegate(&mut subject, 1)?;
    let plan = harness.plan(&subject, 1);
    warmed(&plan)?;
    let before = subject.resident_mib()?;

    let (module, key) = match project {
        Some(project) => (std::fs::read(project.join("policy.wasm"))?, "blocked"),
        None => (builtin_bytes(Builtin::Blocklist).into(), "names"),
    };
    subject.write("own.wasm", &module)?;
    let own = json!({ "name": "own", "module": "own.wasm", "settings": { key: ["ads.test"] } });
    rules["tenants"]["t0"]["policies"] = json!([own]);
    let took = apply(harness, &subject, &rules)?;
    let cost = Cost::of(&subject, warmed(&plan)?)?;
    let mut row = suite
        .results
        .row("Policy languages", &format!("language-{id}"), title.into());
    row.add("KiB", (module.len() / 1024) as f64)
        .add("apply ms", took)
        .add("MiB", subject.resident_mib()? - before)
        .add("CPU µs", cost.cpu_micros)
        .add("failed", cost.stats.errors as f64);
    Ok(())
}

/// Those that the project asks for, and a whole worker's fuel, since one tenant has all the load.
fn limits_of(project: Option<&Path>) -> Value {
    let text = project.and_then(|it| std::fs::read_to_string(it.join("namegate.toml")).ok());
    let text = text.unwrap_or_default();
    let mut limits = match Document::parse("namegate.toml", &text) {
        Ok(document) => document.root.to_json()["limits"]["policy"].take(),
        Err(_) => Value::Null,
    };
    limits["fuel_per_second"] = json!(MAX_FUEL_PER_SECOND);
    limits
}
