//! Open-loop runs: latency against load, and overload.

use std::time::Duration;

use namegate_core::client::Transport::Udp;
use serde_json::json;

use super::throughput::Program;
use super::{Suite, checked, warmed};
use crate::harness;
use crate::load::{Pace, Plan, Server};

pub const RATES: [u32; 6] = [1000, 5000, 10_000, 25_000, 50_000, 100_000];

fn at(rate: u32, plan: &Plan) -> Plan {
    Plan {
        pace: Pace::Open { rate: rate.into() },
        ..plan.clone()
    }
}

pub fn against_load(
    Suite {
        harness,
        results,
        options,
        ..
    }: &mut Suite<'_>,
) -> anyhow::Result<()> {
    let backend = harness.backend()?;
    for (id, title, program) in [
        (
            "latency",
            "namegate: UDP to PROXY TCP",
            Program::Namegate(json!({})),
        ),
        (
            "latency-dnsdist",
            "dnsdist: UDP to PROXY TCP",
            Program::Dnsdist("proxy"),
        ),
        (
            "latency-dnsdist-plain",
            "dnsdist: UDP to UDP",
            Program::Dnsdist(""),
        ),
    ] {
        let Some((_subject, plan)) = program.start(harness, (Udp, backend.address), (1, 1))? else {
            continue;
        };
        let direct = Plan {
            servers: vec![Server {
                address: backend.address,
                answer: None,
            }],
            ..plan.clone()
        };
        warmed(&at(RATES[0], &plan))?;
        for rate in RATES
            .into_iter()
            .filter(|rate| !options.quick || [1000, 10_000, 50_000].contains(rate))
        {
            let stats = checked(at(rate, &plan).run()?)?;
            let mut row = results.row(
                "Latency",
                &format!("{id}-{rate}"),
                format!("{title}, {rate} a second"),
            );
            row.add("p50 µs", stats.micros(0.5))
                .add("p99 µs", stats.micros(0.99));
            row.add("unanswered", (stats.lost + stats.errors) as f64);
            if rate == 10_000 {
                row.add(
                    "added p99 µs",
                    stats.micros(0.99) - checked(at(rate, &direct).run()?)?.micros(0.99),
                );
            }
            // Past its peak, a higher rate shows only a longer queue.
            if stats.micros(0.5) > 20_000.0 || stats.lost * 100 > stats.sent {
                break;
            }
        }
    }
    Ok(())
}

pub fn overload(
    Suite {
        harness, results, ..
    }: &mut Suite<'_>,
) -> anyhow::Result<()> {
    let backend = harness.backend()?;
    // With one tenant, offering twice the peak takes much of the core that the backend needs too.
    for (id, title, tenants) in [
        ("overload", "one tenant", 1),
        ("overload-1000", "1,000 tenants", 1000),
    ] {
        let subject = harness.namegate(
            Udp,
            1,
            &harness::rules(backend.address, tenants, json!({ "max_connections": 2000 })),
        )?;
        let plan = Plan {
            connections: 8,
            ..harness.plan(&subject, tenants)
        };
        let peak = checked(warmed(&plan)?.run()?)?.rate();

        let accounted = || {
            subject.total(&[
                "namegate_queries_total",
                "namegate_kernel_drops_total",
                "namegate_clients_shed_total",
            ])
        };
        let before = accounted()?;
        let stats = checked(
            Plan {
                timeout: Duration::from_millis(500),
                ..at((2.0 * peak) as u32, &plan)
            }
            .run()?,
        )?;
        let mut row = results.row("Offered twice its peak", id, title.into());
        row.add("peak answers/s", peak).add(
            "offered, of peak",
            stats.sent as f64 / plan.duration.as_secs_f64() / peak,
        );
        row.add("answered, of peak", stats.rate() / peak)
            .add("peak MiB", subject.peak_mib()?);
        row.add(
            "errors, of peak",
            stats.errors as f64 / stats.seconds / peak,
        );
        row.add("uncounted", stats.sent as f64 - (accounted()? - before));
    }
    Ok(())
}
