//! The suite. Each section adds rows to the results, and all sections take turns in every round, so
//! that a noisy minute falls on every program alike.

mod applies;
mod fleet;
mod headline;
mod languages;
mod latency;
mod neighbours;
mod policies;
mod scale;
mod sharing;
pub mod steps;
mod throughput;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};

pub use self::latency::RATES;
use crate::harness::Harness;
use crate::load::{LoadStats, Plan};
use crate::machine::{self, Cores};
use crate::report::Results;

#[derive(clap::Args)]
pub struct Options {
    /// One short round, without the slowest cases
    #[arg(long)]
    quick: bool,
    /// Only the sections or cases whose names start like this; may be repeated
    #[arg(long, value_name = "NAME")]
    only: Vec<String>,
    /// [default: 5, or 1 with --quick]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=100))]
    rounds: Option<u32>,
    /// The length of one measurement [default: 2000, or 1000 with --quick]
    #[arg(long, value_parser = clap::value_parser!(u64).range(100..=600_000))]
    millis: Option<u64>,
    /// Where the tables, the JSON and the charts go
    #[arg(long, default_value = "target/bench", value_name = "DIR")]
    out: PathBuf,
    /// The binary to measure [default: the one beside this program]
    #[arg(long, value_name = "FILE")]
    namegate: Option<PathBuf>,
    /// A root directory that has dnsdist and nats-server
    #[arg(long, env = "NAMEGATE_TRIXIE", value_name = "DIR")]
    dnsdist_root: Option<PathBuf>,
    /// The built policies/misbehaving
    #[arg(long, env = "NAMEGATE_MISBEHAVING", value_name = "FILE")]
    misbehaving: Option<PathBuf>,
    /// A folder with a built starter project for each language
    #[arg(long, env = "NAMEGATE_LANGUAGES", value_name = "DIR")]
    languages: Option<PathBuf>,
}

pub struct Suite<'a> {
    harness: Harness,
    options: &'a Options,
    results: Results,
    is_first_round: bool,
}

type Section = fn(&mut Suite<'_>) -> anyhow::Result<()>;

const SECTIONS: [(&str, Section); 17] = [
    ("headline", headline::run),
    ("throughput", throughput::run),
    ("dnsperf", throughput::cross_check),
    ("latency", latency::against_load),
    ("overload", latency::overload),
    ("neighbours", neighbours::run),
    ("idle", applies::idle),
    ("applies", applies::run),
    ("scale", scale::run),
    ("swaps", applies::swaps),
    ("fleet", fleet::run),
    ("policies", policies::run),
    ("settings", policies::own_settings),
    ("modules", policies::many_modules),
    ("languages", languages::run),
    ("steps", steps::run),
    ("sharing", sharing::run),
];

/// These are always entered, since `--only` can name their cases.
const WITH_CASES: [&str; 3] = ["headline", "throughput", "neighbours"];

pub fn run(options: &Options) -> anyhow::Result<()> {
    let may_enter = |root: &PathBuf| {
        root.join("usr/bin/dnsdist").exists() && rustix::process::geteuid().is_root()
    };
    let beside = std::env::current_exe()?.with_file_name("namegate");
    let harness = Harness {
        namegate: std::path::absolute(options.namegate.as_ref().unwrap_or(&beside))?,
        dnsdist_root: options.dnsdist_root.clone().filter(may_enter),
        cores: Cores::find()?,
        duration: Duration::from_millis(options.millis.unwrap_or(if options.quick {
            1000
        } else {
            2000
        })),
    };
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit {
            current: limit,
            maximum: limit,
        },
    )?;
    machine::pin(&[harness.cores.load])?;

    let rounds = options.rounds.unwrap_or(if options.quick { 1 } else { 5 });
    let method = format!(
        "{}; {rounds} rounds of {} s",
        machine::describe(),
        harness.duration.as_secs_f64()
    );
    let mut suite = Suite {
        harness,
        options,
        results: Results::new(method),
        is_first_round: true,
    };
    for round in 1..=rounds {
        eprintln!("round {round} of {rounds}");
        for (name, section) in SECTIONS
            .into_iter()
            .filter(|(name, _)| WITH_CASES.contains(name) || options.wants(name))
        {
            section(&mut suite).with_context(|| format!("in the section {name}"))?;
        }
        suite.is_first_round = false;
    }
    suite.results.write(&options.out)
}

impl Options {
    fn wants(&self, name: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|start| name.starts_with(start))
    }
}

/// Runs a plan after a warm-up that reaches every tenant.
fn warmed(plan: &Plan) -> anyhow::Result<&Plan> {
    let mut sent = 0;
    while sent < plan.servers.len() as u64 {
        sent += checked(
            Plan {
                duration: plan.duration / 5,
                ..plan.clone()
            }
            .run()?,
        )?
        .sent;
    }
    Ok(plan)
}

/// A wrong answer ends the benchmark: no figure from such a program means anything.
fn checked(stats: LoadStats) -> anyhow::Result<LoadStats> {
    let LoadStats {
        wrong,
        right,
        errors,
        lost,
        ..
    } = stats;
    ensure!(
        wrong == 0 && right > 0,
        "{wrong} answers were wrong and {right} right, with {errors} errors and {lost} lost"
    );
    Ok(stats)
}
