//! A fleet on one machine: how long a publish takes to be acknowledged by every node, what it
//! moves, and what an idle node costs. The nodes, the broker and the publisher share two cores.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use namegate_core::client::Transport::Udp;
use serde_json::{Value, json};

use super::Suite;
use super::applies::{full_rules, millis};
use crate::harness::{Harness, Subject, free_port};
use crate::machine;

const SECTION: &str = "A fleet";
const TENANTS: usize = 1000;
const REPLICAS: usize = 3;
/// A node counts its traffic every second.
const COUNTS_SETTLE: Duration = Duration::from_millis(1200);
/// The first publish waits until the buckets are this old, which is no part of what is measured.
const NEW_BUCKETS: Duration = Duration::from_secs(3);
const HEARTBEAT: Duration = Duration::from_secs(5);

struct Fleet<'a> {
    harness: &'a Harness,
    nodes: Vec<Subject>,
    servers: Vec<Subject>,
    /// Only its directory is used.
    publisher: Subject,
}

/// What one publish took.
struct Publish {
    millis: f64,
    publisher_kib: f64,
    node_kib: f64,
}

pub fn run(suite: &mut Suite<'_>) -> anyhow::Result<()> {
    let Suite {
        harness,
        results,
        options,
        ..
    } = suite;
    let root = options.dnsdist_root.as_ref();
    let program = root.map(|root| root.join("usr/sbin/nats-server"));
    let Some(program) = program.filter(|program| program.exists()) else {
        results.leave_out("nats-server");
        return Ok(());
    };
    let (count, changes, heartbeats) = if options.quick {
        (3, 1, 1)
    } else {
        (100, 5, 6)
    };
    let backend = harness.backend()?;
    let fleet = Fleet::start(harness, &program, count)?;
    let id = |case: &str| format!("fleet-{count}-{case}");

    let mut rules = full_rules(backend.address, TENANTS);
    let whole = fleet.publish(&rules)?;
    let title = format!("{count} nodes: 1,000 tenants, and a policy that each node compiles");
    (results.row(SECTION, &id("whole"), title))
        .add("ms", whole.millis)
        .add("KiB from the publisher", whole.publisher_kib)
        .add("KiB to a node", whole.node_kib);

    let mut small = Vec::new();
    for change in 0..changes {
        rules["tenants"][format!("t{}", 100 + change * 200)]["labels"]["tier"] = json!("gold");
        small.push(fleet.publish(&rules)?);
    }
    small.sort_by(|a, b| a.millis.total_cmp(&b.millis));
    let mean = |figure: fn(&Publish) -> f64| small.iter().map(figure).sum::<f64>() / changes as f64;
    let title = format!("{count} nodes: a change to one of those tenants");
    (results.row(SECTION, &id("one"), title))
        .add("ms", small[changes / 2].millis)
        .add("slowest ms", small[changes - 1].millis)
        .add("KiB from the publisher", mean(|it| it.publisher_kib))
        .add("KiB to a node", mean(|it| it.node_kib));

    let (before, started) = (fleet.totals()?, Instant::now());
    std::thread::sleep(HEARTBEAT * heartbeats);
    let (seconds, after) = (started.elapsed().as_secs_f64(), fleet.totals()?);
    let [process, thread, bytes, broker] =
        [0, 1, 2, 3].map(|it| (after[it] - before[it]) / seconds);
    let title = format!("{count} idle nodes, each");
    (results.row("An idle fleet", &id("idle"), title))
        .add("% of a core", process * 100.0)
        .add("the fleet's thread, µs a second", thread * 1e6)
        .add("bytes a second", bytes)
        .add("MiB", fleet.mean(Subject::resident_mib)?)
        .add("the broker, µs a second", broker * 1e6);
    Ok(())
}

impl<'a> Fleet<'a> {
    fn start(
        harness: &'a Harness,
        program: &std::path::Path,
        count: usize,
    ) -> anyhow::Result<Self> {
        let routes = [(); REPLICAS].map(|()| free_port());
        let servers = (0..REPLICAS).map(|index| harness.nats(program, &routes, index));
        let mut fleet = Self {
            harness,
            nodes: Vec::new(),
            servers: servers.collect::<Result<_, _>>()?,
            publisher: harness.prepare_namegate(Udp, 1, &Value::Null)?,
        };
        let url = |server: &Subject| format!("nats://127.0.0.1:{}", server.port);
        let mut table = json!({
            "servers": fleet.servers.iter().map(url).collect::<Vec<_>>(),
            "name": "bench",
            "trust": [fleet.publisher.path("publisher.key.pub")],
        });
        (fleet.publisher).write("namegate.json", json!({ "fleet": table }).to_string())?;
        fleet.command(&[
            "init",
            "--key",
            "publisher.key",
            "--replicas",
            &REPLICAS.to_string(),
        ])?;
        let initialised = Instant::now();

        for number in 0..count {
            let mut node = harness.prepare_namegate(Udp, 1, &Value::Null)?;
            table["node"] = json!(format!("node-{number}"));
            let settings = json!({
                "workers": 1,
                "listen": [{ "address": format!("0.0.0.0:{}", node.port), "protocols": [Udp] }],
                "keys": { "backends": "edns.key" },
                "fleet": table,
            });
            node.write("namegate.json", settings.to_string())?;
            harness.start_namegate(&mut node, 2)?;
            fleet.nodes.push(node);
        }
        while fleet.command(&["status"])?["nodes"]
            .as_array()
            .map(Vec::len)
            != Some(count)
        {
            ensure!(
                initialised.elapsed().as_secs() < 600,
                "not every node has reported"
            );
            std::thread::sleep(Duration::from_millis(200));
        }
        std::thread::sleep(NEW_BUCKETS.saturating_sub(initialised.elapsed()));
        Ok(fleet)
    }

    /// It must succeed.
    fn command(&self, arguments: &[&str]) -> anyhow::Result<Value> {
        let harness = self.harness;
        let arguments = [&["--json", "fleet"], arguments].concat();
        machine::pin(&[harness.cores.load, harness.cores.subject])?;
        let output = harness
            .namegate_command(&self.publisher, &arguments)
            .output()?;
        machine::pin(&[harness.cores.load])?;
        let text = String::from_utf8_lossy(&output.stdout);
        ensure!(output.status.success(), "{arguments:?}: {text}");
        Ok(serde_json::from_str(&text)?)
    }

    /// The time is the whole command's: the check, the upload, the wait and the sweep.
    fn publish(&self, rules: &Value) -> anyhow::Result<Publish> {
        self.publisher.write("rules.json", rules.to_string())?;
        let received = |node: &Subject| fleet_bytes(node, "received_bytes");
        let before = self.mean(received)?;
        let started = Instant::now();
        let arguments = [
            "publish",
            "rules.json",
            "--key",
            "publisher.key",
            "--wait",
            "600",
        ];
        let report = self.command(&arguments)?;
        let took = started.elapsed();
        for node in &self.nodes {
            ensure!(
                status(node)?["digest"] == report["digest"],
                "the wait ended before every node served the rules"
            );
        }
        std::thread::sleep(COUNTS_SETTLE);
        Ok(Publish {
            millis: millis(took),
            publisher_kib: report["sent_bytes"].as_f64().context("no sent_bytes")? / 1024.0,
            node_kib: (self.mean(received)? - before) / 1024.0,
        })
    }

    /// So far, for each node: its CPU seconds, those of its fleet thread, its bytes to and from the
    /// broker, and its share of the broker's CPU seconds.
    fn totals(&self) -> anyhow::Result<[f64; 4]> {
        let bytes = |node: &Subject| {
            Ok(fleet_bytes(node, "received_bytes")? + fleet_bytes(node, "sent_bytes")?)
        };
        let broker = self.servers.iter().map(Subject::cpu_seconds);
        Ok([
            self.mean(Subject::cpu_seconds)?,
            self.mean(|node| machine::thread_seconds(node.id(), "fleet"))?,
            self.mean(bytes)?,
            broker.sum::<anyhow::Result<f64>>()? / self.nodes.len() as f64,
        ])
    }

    fn mean(&self, figure: impl Fn(&Subject) -> anyhow::Result<f64>) -> anyhow::Result<f64> {
        let sum: anyhow::Result<f64> = self.nodes.iter().map(figure).sum();
        Ok(sum? / self.nodes.len() as f64)
    }
}

fn status(node: &Subject) -> anyhow::Result<Value> {
    Ok(serde_json::from_str(&node.call(
        "GET",
        "/v1/status",
        String::new(),
    )?)?)
}

fn fleet_bytes(node: &Subject, field: &str) -> anyhow::Result<f64> {
    let count = status(node)?["fleet"][field].as_f64();
    count.with_context(|| format!("no {field}"))
}
