//! The policy author's kit. It runs policies with the proxy's own loader, host and limits.

mod bench;
mod build;
mod cases;
mod harness;
mod query;
mod replay;
mod replies;
mod stale;
mod test;
mod traffic;
mod trial;

use std::path::PathBuf;

use clap::Subcommand;
use namegate_core::digest::Digest;
use serde_json::json;

use self::replay::Replay;
use self::trial::Trial;
use super::Outcome;
use super::output::{Exit, Output, row};

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// Start a policy in Rust. The project carries the SDK and the contract
    New {
        #[arg(value_name = "DIR")]
        directory: PathBuf,
    },
    /// Build a project, or a core module from any language, into a component
    #[command(after_help = "\
Examples:
  namegate policy build
  namegate policy build core.wasm --output policy.wasm")]
    Build {
        /// A Cargo project, or a core .wasm module
        #[arg(default_value = ".")]
        source: PathBuf,
        /// Default: policy.wasm, in the project or beside the module
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Ask a policy about one query, and show its verdict, logs and fuel
    #[command(after_help = "\
Examples:
  namegate policy run ads.example AAAA
  namegate policy run www.example --reply 'www.example 60 A 10.0.0.1'
  namegate policy run a.old --follow-up 'a.new A = a.new 60 A 10.0.0.1'
  namegate policy run a.test --module builtin:router --settings '{ rules = [{ action = \"drop\" }] }'")]
    Run(Trial),
    /// Run the cases in a file
    Test {
        /// A file of cases, or a directory that has cases.toml
        #[arg(default_value = ".")]
        cases: PathBuf,
        /// Default: the file's `module`, or policy.wasm beside it
        #[arg(long, short)]
        module: Option<String>,
    },
    /// Measure the time and fuel that one query takes, and with --reply its reply
    Bench(Trial),
    /// Run recorded queries through two versions of a policy, and show where they differ
    #[command(after_help = "\
Examples:
  namegate tail --json --count 10000 >queries.json
  namegate policy replay queries.json --against old.wasm
  namegate policy replay queries.dnstap --against builtin:blocklist --module builtin:blocklist \\
      --against-list ads=old.txt --list ads=new.txt")]
    Replay(Replay),
    /// Show a module's digest, size, hooks and imports, and whether it fits the contract
    Inspect {
        #[arg(default_value = harness::DEFAULT_MODULE)]
        module: String,
    },
}

pub fn run(command: PolicyCommand, output: Output) -> Outcome {
    match command {
        PolicyCommand::New { directory } => build::new_project(&directory, output),
        PolicyCommand::Build {
            source,
            output: target,
        } => build::build(&source, target, output),
        PolicyCommand::Run(trial) => trial::run(trial, output),
        PolicyCommand::Test { cases, module } => test::test(&cases, module, output),
        PolicyCommand::Bench(trial) => bench::bench(trial, output),
        PolicyCommand::Replay(arguments) => replay::replay(arguments, output),
        PolicyCommand::Inspect { module } => inspect(&module, output),
    }
}

fn inspect(module: &str, output: Output) -> Outcome {
    let wasm = harness::read_module(module)?;
    let interfaces = harness::compile(module, &wasm)?.interfaces;
    let hooks = interfaces.hooks();
    let contract = interfaces.contract_version().unwrap_or_default();
    let digest = Digest::of(&wasm);
    let result = json!({
        "digest": digest,
        "bytes": wasm.len(),
        "contract": contract,
        "hooks": hooks,
        "can_ask": interfaces.can_ask,
        "imports": interfaces.imports,
        "exports": interfaces.exports,
    });
    output.show(&result, || {
        vec![
            row("digest", digest),
            row("size", format_args!("{} KiB", wasm.len().div_ceil(1024))),
            row("contract", contract),
            row("hooks", hooks.join(", ")),
            row(
                "follow-ups",
                if interfaces.can_ask {
                    "may ask"
                } else {
                    "never asks"
                },
            ),
            row("imports", interfaces.imports.join(", ")),
        ]
    });
    Ok(Exit::Done)
}
