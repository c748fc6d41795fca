//! `namegate-bench load`.

use std::net::{IpAddr, UdpSocket};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use namegate_core::client::Transport;
use namegate_core::diagnostic::Diagnostic;
use namegate_core::name::Name;
use namegate_core::wire::{build_query, class, flag, parse_type};
use serde_json::json;

use super::{Pace, Plan, Server};
use crate::machine::cpu_seconds;

#[derive(clap::Args)]
pub struct Arguments {
    /// A server, and optionally the address that each of its answers must hold; may be repeated
    #[arg(long, required = true, value_name = "ADDRESS:PORT[=ANSWER]", value_parser = server)]
    to: Vec<Server>,
    /// A dnsperf query file: a name and a type on each line
    #[arg(long, value_name = "FILE")]
    queries: PathBuf,
    /// udp, tcp, doq, dot or doh. Certificates are not verified
    #[arg(long, default_value = "udp")]
    transport: Transport,
    /// Send this many queries a second, to measure latency [default: as many as are answered]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    rate: Option<u32>,
    /// Without --rate, keep this many queries in flight
    #[arg(long, default_value_t = 512, conflicts_with = "rate", value_parser = clap::value_parser!(u16).range(1..))]
    in_flight: u16,
    /// Or UDP sockets
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..))]
    connections: u16,
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=86_400))]
    seconds: u32,
    /// An address to ask from; may be repeated
    #[arg(long, value_name = "ADDRESS")]
    from: Vec<IpAddr>,
    /// Give each query a socket or a connection of its own
    #[arg(long)]
    fresh: bool,
    #[arg(long)]
    json: bool,
}

fn server(text: &str) -> Result<Server, &'static str> {
    let (address, answer) = text
        .split_once('=')
        .map_or((text, None), |(address, answer)| (address, Some(answer)));
    let parsed = address
        .parse()
        .ok()
        .zip(answer.map(str::parse).transpose().ok());
    parsed
        .map(|(address, answer)| Server { address, answer })
        .ok_or("write it like 127.0.1.1:53 or [::1]:53=10.0.0.5")
}

/// Queries with ID 0, from the lines of a dnsperf file.
pub fn read_queries(file: &str, text: &str) -> anyhow::Result<Vec<Vec<u8>>> {
    let mut queries = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        let words: Vec<&str> = line
            .split([';', '#'])
            .next()
            .unwrap_or_default()
            .split_whitespace()
            .collect();
        let question = match words[..] {
            [] => continue,
            [name] => name.parse::<Name>().ok().zip(parse_type("A")),
            [name, qtype] => name.parse().ok().zip(parse_type(qtype)),
            _ => None,
        };
        let mistake = || {
            Diagnostic::new(
                file,
                number,
                format!("{line:?} is not a query"),
                "write it like www.example A",
            )
        };
        let (name, qtype) = question.ok_or_else(|| anyhow!("{}", mistake()))?;
        queries.push(build_query(0, flag::RD, name.wire(), qtype, class::IN));
    }
    ensure!(!queries.is_empty(), "{file} has no queries");
    Ok(queries)
}

impl Arguments {
    pub fn run(self) -> anyhow::Result<()> {
        let text = namegate::control::read_text(&self.queries)
            .map_err(|diagnostics| anyhow!("{}", diagnostics[0]))?;
        for source in &self.from {
            let is_alike = |server: &Server| server.address.is_ipv4() == source.is_ipv4();
            ensure!(
                self.to.iter().all(is_alike),
                "--from {source} and a --to mix IPv4 and IPv6; give addresses of one kind"
            );
            UdpSocket::bind((*source, 0)).with_context(|| {
                format!("cannot ask --from {source}; give an address of this host")
            })?;
        }
        let closed = Pace::Closed {
            in_flight: self.in_flight.into(),
        };
        let plan = Plan {
            transport: self.transport,
            connections: usize::from(self.connections).max(if self.transport == Transport::Udp {
                1
            } else {
                self.to.len()
            }),
            servers: self.to,
            queries: read_queries(&self.queries.display().to_string(), &text)?,
            sources: self.from,
            pace: self
                .rate
                .map_or(closed, |rate| Pace::Open { rate: rate.into() }),
            duration: Duration::from_secs(self.seconds.into()),
            timeout: Duration::from_secs(5),
            is_fresh: self.fresh,
            is_stub: false,
        };
        let started = Instant::now();
        let cpu = cpu_seconds("self")?;
        let stats = plan.run()?;
        let busy = (cpu_seconds("self")? - cpu) / started.elapsed().as_secs_f64();
        let super::LoadStats {
            sent,
            right,
            wrong,
            errors,
            lost,
            ..
        } = stats;
        let [p50, p99, p999] = [0.5, 0.99, 0.999].map(|quantile| stats.micros(quantile));
        if self.json {
            let latency = json!({ "p50": p50, "p99": p99, "p99.9": p999 });
            let counts = json!({ "sent": sent, "right": right, "wrong": wrong, "errors": errors, "lost": lost });
            println!(
                "{}",
                json!({ "queries": counts, "per_second": stats.rate(), "micros": latency, "generator_busy": busy })
            );
        } else {
            println!("{sent} sent: {right} right, {wrong} wrong, {errors} errors, {lost} lost");
            println!(
                "{:.0} right answers a second; p50 {p50:.0} µs, p99 {p99:.0} µs, p99.9 {p999:.0} µs",
                stats.rate()
            );
            if busy > 0.9 {
                println!(
                    "The generator was the bottleneck: it used {:.0}% of its core.",
                    busy * 100.0
                );
            }
        }
        ensure!(wrong == 0, "{wrong} answers were wrong");
        ensure!(right > 0, "no query got an answer; try one with `dig`");
        Ok(())
    }
}
