//! A DNS load generator, and the benchmark that sets namegate beside its peers.

mod cases;
mod harness;
mod load;
mod machine;
mod network;
mod report;
mod servers;
mod sys;

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Parser, Subcommand};
use namegate::sys::Datagrams;

/// Load generator and benchmark for namegate
#[derive(Parser)]
#[command(after_help = "\
Examples:
  bench/run --quick
  bench/run load --to 127.0.1.1:5353 --queries names.txt --rate 10000")]
enum Command {
    /// Run namegate and its peers side by side, and write tables, JSON and charts
    Suite(cases::Options),
    /// Send queries to a server of your own, and check the answers
    Load(load::Arguments),
    #[command(subcommand, hide = true)]
    Helper(Helper),
}

/// What the suite runs in processes of their own.
#[derive(Subcommand)]
enum Helper {
    Relay {
        port: u16,
        backend: SocketAddr,
        #[arg(long)]
        gso: bool,
    },
    UdpRelay {
        port: u16,
        backend: SocketAddr,
    },
    QuicEcho {
        port: u16,
    },
    Steps {
        step: cases::steps::Step,
        namegate: PathBuf,
    },
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Suite(options) => cases::run(&options),
        Command::Load(arguments) => arguments.run(),
        Command::Helper(Helper::Relay { port, backend, gso }) => {
            let replies = if gso {
                Datagrams::with_gso()
            } else {
                Datagrams::default()
            };
            servers::relay::serve(port, backend, replies)
        }
        Command::Helper(Helper::UdpRelay { port, backend }) => {
            servers::relay::serve_over_udp(port, backend)
        }
        Command::Helper(Helper::QuicEcho { port }) => servers::quic_echo::serve(port),
        Command::Helper(Helper::Steps { step, namegate }) => {
            cases::steps::run_traced(step, &namegate)
        }
    }
}

/// Runs `work` on this thread alone.
fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build_local(Default::default())?
        .block_on(work)
}
