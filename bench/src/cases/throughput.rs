//! CPU time for each right answer, at the peak rate.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Context;
use namegate_core::client::Transport::{self, Doh, Doq, Dot, Tcp, Udp};
use serde_json::{Value, json};

use super::{Suite, checked, warmed};
use crate::harness::{self, Harness, Subject};
use crate::load::{Pace, Plan};
use crate::machine::cpu_seconds;

#[derive(Clone)]
pub enum Program {
    /// With these keys in its pool.
    Namegate(Value),
    /// With these words, as bench/peers/dnsdist.lua reads them.
    Dnsdist(&'static str),
    Relay,
    RelayWithGso,
    RelayOverUdp,
    QuicEcho,
}

#[derive(Clone)]
struct Case {
    id: &'static str,
    title: &'static str,
    program: Program,
    transport: Transport,
    tenants: usize,
    workers: usize,
    /// How many addresses the queries come from.
    clients: u8,
    /// Or connections.
    sockets: usize,
    is_fresh: bool,
    uses_unbound: bool,
}

fn cases() -> Vec<Case> {
    use Program::{Dnsdist, Namegate, QuicEcho, Relay, RelayWithGso};
    let case = |id, title, transport, program| Case {
        id,
        title,
        program,
        transport,
        tenants: 1,
        workers: 1,
        clients: 1,
        sockets: 32,
        is_fresh: false,
        uses_unbound: false,
    };
    let plain = || Namegate(json!({}));
    let told = |identity: &str| Namegate(json!({ "identity": identity }));
    let roomy = || Namegate(json!({ "max_connections": 2000 }));
    let many = |tenants, case| Case { tenants, ..case };
    // With one query in flight for each socket, no two replies can leave as one GSO batch.
    let spread = |case| Case {
        sockets: 512,
        ..case
    };
    let fresh = |case| Case {
        is_fresh: true,
        ..case
    };
    vec![
        case("udp", "UDP to PROXY TCP", Udp, plain()),
        case("udp-dnsdist", "UDP to PROXY TCP", Udp, Dnsdist("proxy")),
        case(
            "udp-dnsdist-lua",
            "UDP to PROXY TCP, Lua",
            Udp,
            Dnsdist("proxy lua"),
        ),
        case("udp-relay", "UDP to PROXY TCP", Udp, Relay),
        case("udp-relay-gso", "UDP to PROXY TCP", Udp, RelayWithGso),
        spread(case(
            "spread",
            "UDP to PROXY TCP, 512 sockets",
            Udp,
            plain(),
        )),
        spread(case(
            "spread-dnsdist",
            "UDP to PROXY TCP, 512 sockets",
            Udp,
            Dnsdist("proxy"),
        )),
        spread(case(
            "spread-relay",
            "UDP to PROXY TCP, 512 sockets",
            Udp,
            Relay,
        )),
        case(
            "plain",
            "UDP to UDP",
            Udp,
            Namegate(json!({ "identity": "none", "transport": "udp" })),
        ),
        case("plain-dnsdist", "UDP to UDP", Udp, Dnsdist("")),
        case("plain-dnsdist-lua", "UDP to UDP, Lua", Udp, Dnsdist("lua")),
        Case {
            clients: 100,
            ..case("clients", "100 clients", Udp, told("proxy-client"))
        },
        Case {
            clients: 100,
            ..case("clients-dnsdist", "100 clients", Udp, Dnsdist("proxy"))
        },
        fresh(case(
            "exact",
            "a new port for each query",
            Udp,
            told("proxy-exact"),
        )),
        fresh(case(
            "exact-dnsdist",
            "a new port for each query",
            Udp,
            Dnsdist("proxy"),
        )),
        many(100, case("tenants-100", "100 tenants", Udp, roomy())),
        many(1000, case("tenants-1000", "1,000 tenants", Udp, roomy())),
        many(
            1000,
            case(
                "tenants-1000-capped",
                "1,000 tenants, default max_connections",
                Udp,
                plain(),
            ),
        ),
        many(
            1000,
            case(
                "tenants-1000-dnsdist",
                "1,000 tenants",
                Udp,
                Dnsdist("proxy"),
            ),
        ),
        many(
            1000,
            case("tenants-1000-relay", "1,000 tenants", Udp, Relay),
        ),
        case("edns-1", "one tenant", Udp, told("edns")),
        many(1000, case("edns-1000", "1,000 tenants", Udp, told("edns"))),
        many(
            10_000,
            case("edns-10000", "10,000 tenants", Udp, told("edns")),
        ),
        case(
            "cache",
            "cache hit",
            Udp,
            Namegate(json!({ "cache": true })),
        ),
        case("cache-dnsdist", "cache hit", Udp, Dnsdist("cache")),
        spread(case(
            "cache-spread",
            "cache hit, 512 sockets",
            Udp,
            Namegate(json!({ "cache": true })),
        )),
        spread(case(
            "cache-spread-dnsdist",
            "cache hit, 512 sockets",
            Udp,
            Dnsdist("cache"),
        )),
        case("tcp", "TCP to PROXY TCP", Tcp, plain()),
        case("tcp-dnsdist", "TCP to PROXY TCP", Tcp, Dnsdist("proxy")),
        case("dot", "DoT to PROXY TCP", Dot, plain()),
        case("dot-dnsdist", "DoT to PROXY TCP", Dot, Dnsdist("proxy")),
        case("doh", "DoH to PROXY TCP", Doh, plain()),
        case("doh-dnsdist", "DoH to PROXY TCP", Doh, Dnsdist("proxy")),
        case("doh-dnsdist-plain", "DoH to UDP", Doh, Dnsdist("")),
        case("doq", "DoQ to PROXY TCP", Doq, plain()),
        case("doq-echo", "DoQ, sent back", Doq, QuicEcho),
        fresh(case(
            "doq-handshakes",
            "DoQ, a full handshake for each query",
            Doq,
            plain(),
        )),
        Case {
            uses_unbound: true,
            ..case("unbound", "UDP to a real Unbound", Udp, plain())
        },
        Case {
            uses_unbound: true,
            ..case(
                "unbound-dnsdist",
                "UDP to a real Unbound",
                Udp,
                Dnsdist("proxy"),
            )
        },
        Case {
            workers: 2,
            ..case(
                "workers-2",
                "UDP to PROXY TCP, two workers on both cores",
                Udp,
                plain(),
            )
        },
    ]
}

impl Program {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Namegate(_) => "namegate",
            Self::Dnsdist(_) => "dnsdist",
            Self::Relay | Self::RelayOverUdp => "bare relay",
            Self::RelayWithGso => "bare relay with GSO",
            Self::QuicEcho => "quinn echo",
        }
    }

    /// What the backend learns.
    pub fn tells(&self) -> &'static str {
        match self {
            Self::Namegate(pool) => match pool["identity"].as_str() {
                None => "tenant",
                Some("edns") => "tenant, by EDNS",
                Some("proxy-client") => "tenant, client",
                Some("proxy-exact") => "tenant, client, port",
                Some(_) => "nothing",
            },
            Self::Dnsdist(words) if words.contains("proxy") => "tenant, client, port",
            Self::Relay | Self::RelayWithGso => "tenant",
            Self::RelayOverUdp => "tenant, client, port",
            Self::Dnsdist(_) | Self::QuicEcho => "nothing",
        }
    }

    /// The running program and the usual load for it. Gives nothing if it is not installed.
    pub fn start(
        &self,
        harness: &Harness,
        (transport, backend): (Transport, SocketAddr),
        (tenants, workers): (usize, usize),
    ) -> anyhow::Result<Option<(Subject, Plan)>> {
        let subject = match self {
            Self::Namegate(pool) => Some(harness.namegate(
                transport,
                workers,
                &harness::rules(backend, tenants, pool.clone()),
            )?),
            Self::Dnsdist(words) => harness.dnsdist(transport, backend, words)?,
            Self::Relay => Some(harness.helper(transport, "relay", &[backend.to_string()])?),
            Self::RelayWithGso => {
                Some(harness.helper(transport, "relay", &[backend.to_string(), "--gso".into()])?)
            }
            Self::RelayOverUdp => {
                Some(harness.helper(transport, "udp-relay", &[backend.to_string()])?)
            }
            Self::QuicEcho => Some(harness.helper(transport, "quic-echo", &[])?),
        };
        Ok(subject.map(|subject| {
            let mut plan = harness.plan(&subject, tenants);
            if self.tells() == "nothing" {
                for server in &mut plan.servers {
                    server.answer = None;
                }
            }
            (subject, plan)
        }))
    }
}

pub fn run(suite: &mut Suite<'_>) -> anyhow::Result<()> {
    for case in cases()
        .into_iter()
        .filter(|case| suite.options.wants("throughput") || suite.options.wants(case.id))
    {
        measure(suite, &case).context(case.id)?;
    }
    Ok(())
}

fn measure(
    Suite {
        harness, results, ..
    }: &mut Suite<'_>,
    case: &Case,
) -> anyhow::Result<()> {
    let backend = harness.backend()?;
    let unbound = if case.uses_unbound {
        harness.unbound()?
    } else {
        None
    };
    if case.uses_unbound && unbound.is_none() {
        results.leave_out("Unbound");
        return Ok(());
    }
    let address = unbound.as_ref().map_or(backend.address, |unbound| {
        (Ipv4Addr::LOCALHOST, unbound.port).into()
    });
    let Some((subject, mut plan)) = case.program.start(
        harness,
        (case.transport, address),
        (case.tenants, case.workers),
    )?
    else {
        results.leave_out("dnsdist");
        return Ok(());
    };
    // The first is the tenant's own address: Unbound picks its view by the source, which dnsdist
    // takes from the client.
    plan.sources = (0..case.clients)
        .map(|client| harness::tenant_address(client.into()).into())
        .collect();
    plan.connections = case.sockets.max(case.clients.into());
    plan.is_fresh = case.is_fresh;
    if case.is_fresh && case.transport == Doq {
        plan.pace = Pace::Closed { in_flight: 32 };
    }
    warmed(&plan)?;

    let backend_task = unbound
        .as_ref()
        .map_or(backend.task.clone(), |unbound| unbound.id().to_string());
    let clocks = || {
        anyhow::Ok([
            subject.cpu_seconds()?,
            cpu_seconds("thread-self")?,
            cpu_seconds(&backend_task)?,
        ])
    };
    let before = clocks()?;
    let opened = backend.counts.opened.load(Relaxed);
    let stats = checked(plan.run()?)?;
    let after = clocks()?;
    let [busy, generator, behind] =
        [0, 1, 2].map(|index| (after[index] - before[index]) / stats.seconds);

    let mut row = results.row(
        "Throughput",
        case.id,
        format!("{}: {}", case.program.name(), case.title),
    );
    row.add("CPU µs", busy * 1e6 / stats.rate())
        .add("answers/s", stats.rate())
        .add("peak MiB", subject.peak_mib()?);
    row.add("unanswered", (stats.lost + stats.errors) as f64);
    if unbound.is_none() {
        row.add(
            "connections held",
            backend.counts.most_open.load(Relaxed) as f64,
        );
        row.add(
            "opened/s",
            (backend.counts.opened.load(Relaxed) - opened) as f64 / stats.seconds,
        );
    }
    let limit = match () {
        () if busy > 0.9 * case.workers as f64 => "the program",
        () if busy + generator + behind > 1.8 && case.workers > 1 => "the cores, shared",
        () if generator + behind < 0.9 => "waiting",
        () if generator >= behind => "the generator",
        () => "the backend",
    };
    row.say("backend told", case.program.tells())
        .say("bottleneck", limit);
    Ok(())
}

/// The same rate from dnsperf and from this generator should cost the proxy about the same, and
/// lose nothing.
pub fn cross_check(
    Suite {
        harness, results, ..
    }: &mut Suite<'_>,
) -> anyhow::Result<()> {
    let backend = harness.backend()?;
    for (id, program) in [
        ("dnsperf", Program::Namegate(json!({}))),
        ("dnsperf-dnsdist", Program::Dnsdist("proxy")),
    ] {
        let Some((subject, plan)) = program.start(harness, (Udp, backend.address), (1, 1))? else {
            continue;
        };
        subject.write("queries", harness::query_lines("www"))?;
        let ours = checked(warmed(&plan)?.run()?)?;
        let mut dnsperf = Command::new("dnsperf");
        dnsperf
            .arg("-d")
            .arg(subject.path("queries"))
            .args(["-s", &harness::tenant_address(0).to_string()]);
        dnsperf.args([
            "-p",
            &subject.port.to_string(),
            "-l",
            &harness.duration.as_secs_f64().to_string(),
        ]);
        let counted = || {
            if matches!(program, Program::Namegate(_)) {
                subject.total(&["namegate_queries_total"]).ok()
            } else {
                None
            }
        };
        let before = counted();
        let Ok(output) = dnsperf
            .args(["-c", "32", "-q", "512", "-e", "-t", "2"])
            .output()
        else {
            results.leave_out("dnsperf");
            return Ok(());
        };
        let text = String::from_utf8_lossy(&output.stdout);
        let read = |label| {
            let word = text
                .split_once(label)
                .and_then(|(_, rest)| rest.split_whitespace().next());
            word.and_then(|word| word.parse::<f64>().ok())
                .with_context(|| format!("dnsperf printed no {label}\n{text}"))
        };
        let mut row = results.row(
            "Cross-check with dnsperf",
            id,
            format!("{}: UDP to PROXY TCP", program.name()),
        );
        row.add("answers/s, this generator", ours.rate())
            .add("answers/s, dnsperf", read("Queries per second:")?);
        row.add("lost, dnsperf", read("Queries lost:")?);
        if let Some((before, after)) = before.zip(counted()) {
            row.add("counted less sent", after - before - read("Queries sent:")?);
        }
    }
    Ok(())
}
