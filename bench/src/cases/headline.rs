//! The load that namegate is for: stub clients of 1,000 tenants, at the peak rate and at a low one.

use anyhow::Context;
use namegate_core::client::Transport::Udp;
use serde_json::json;

use super::throughput::Program::{self, Dnsdist, Namegate, Relay, RelayOverUdp};
use super::{Suite, checked, warmed};
use crate::harness::Subject;
use crate::load::{LoadStats, Pace, Plan};
use crate::machine;

const TENANTS: usize = 1000;
const LOW_RATE: f64 = 5000.0;

fn cases() -> Vec<(&'static str, &'static str, Program)> {
    let exact = json!({ "transport": "udp", "identity": "proxy-exact" });
    vec![
        ("stub-udp", "PROXY over UDP", Namegate(exact)),
        ("stub-udp-dnsdist", "PROXY over UDP", Dnsdist("proxy udp")),
        (
            "stub-udp-dnsdist-rules",
            "PROXY over UDP, with rules",
            Dnsdist("proxy udp tenants"),
        ),
        ("stub-udp-relay", "PROXY over UDP", RelayOverUdp),
        (
            "stub-tcp",
            "PROXY over TCP, `max_connections = 2048`",
            Namegate(json!({ "max_connections": 2048 })),
        ),
        (
            "stub-tcp-capped",
            "PROXY over TCP, the default cap",
            Namegate(json!({})),
        ),
        ("stub-tcp-dnsdist", "PROXY over TCP", Dnsdist("proxy")),
        (
            "stub-tcp-dnsdist-rules",
            "PROXY over TCP, with rules",
            Dnsdist("proxy tenants"),
        ),
        ("stub-tcp-relay", "PROXY over TCP", Relay),
        (
            "stub-edns",
            "`edns` over TCP",
            Namegate(json!({ "identity": "edns" })),
        ),
        (
            "stub-cache",
            "cache hit",
            Namegate(json!({ "cache": true, "transport": "udp" })),
        ),
        ("stub-cache-dnsdist", "cache hit", Dnsdist("cache")),
    ]
}

pub fn run(suite: &mut Suite<'_>) -> anyhow::Result<()> {
    for (id, title, program) in cases() {
        if suite.options.wants("headline") || suite.options.wants(id) {
            measure(suite, id, title, &program).context(id)?;
        }
    }
    Ok(())
}

fn measure(suite: &mut Suite<'_>, id: &str, title: &str, program: &Program) -> anyhow::Result<()> {
    let backend = suite.harness.backend()?;
    let Some((subject, plan)) =
        program.start(&suite.harness, (Udp, backend.address), (TENANTS, 1))?
    else {
        suite.results.leave_out("dnsdist");
        return Ok(());
    };
    let peak = plan.with_stub_clients().by_zipf();
    let low = Plan {
        pace: Pace::Open { rate: LOW_RATE },
        ..warmed(&peak)?.clone()
    };
    for (section, id, plan) in [
        (
            "Stub clients of 1,000 tenants, at the peak",
            id.into(),
            &peak,
        ),
        ("The same at 5,000 a second", format!("{id}-5000"), &low),
    ] {
        let cost = Cost::of(&subject, plan)?;
        // Counting slows each call down, so it has a run of its own.
        let calls = suite
            .is_first_round
            .then(|| system_calls(&subject, plan))
            .transpose()?;
        let mut row = suite
            .results
            .row(section, &id, format!("{}: {title}", program.name()));
        row.add("CPU µs", cost.cpu_micros)
            .add("user µs", cost.user_micros);
        if let Some(Some(calls)) = calls {
            row.add("system calls", calls);
        }
        match plan.pace {
            Pace::Closed { .. } => row
                .add("answers/s", cost.stats.rate())
                .add("peak MiB", subject.peak_mib()?),
            Pace::Open { .. } => row.add("p50 µs", cost.stats.micros(0.5)),
        };
        row.add("unanswered", (cost.stats.lost + cost.stats.errors) as f64)
            .say("backend told", program.tells());
        drop(row);
        if calls == Some(None) {
            suite.results.leave_out("perf, which counts system calls");
        }
    }
    Ok(())
}

/// For each right answer.
pub struct Cost {
    pub cpu_micros: f64,
    user_micros: f64,
    pub stats: LoadStats,
}

impl Cost {
    pub fn of(subject: &Subject, plan: &Plan) -> anyhow::Result<Self> {
        let cpu = subject.cpu_seconds()?;
        let user = machine::user_seconds(subject.id())?;
        let stats = checked(plan.run()?)?;
        let micros = |seconds| seconds * 1e6 / stats.right as f64;
        Ok(Self {
            cpu_micros: micros(subject.cpu_seconds()? - cpu),
            user_micros: micros(machine::user_seconds(subject.id())? - user),
            stats,
        })
    }
}

/// For each right answer. Gives nothing if they cannot be counted here.
fn system_calls(subject: &Subject, plan: &Plan) -> anyhow::Result<Option<f64>> {
    let Some(counter) = machine::SystemCalls::start(subject.id()) else {
        return Ok(None);
    };
    let stats = checked(
        Plan {
            duration: plan.duration / 2,
            ..plan.clone()
        }
        .run()?,
    )?;
    Ok(counter.finish().map(|calls| calls / stats.right as f64))
}
