//! The policy author's kit. It runs policies with the proxy's own loader, host and limits.

mod bench;
mod build;
mod cases;
mod harness;
mod loader;
mod project;
mod pull;
mod query;
mod registry;
mod replay;
mod replies;
mod stale;
mod stubs;
mod test;
mod toolchains;
mod traffic;
mod trial;

use std::path::{Path, PathBuf};

use clap::Subcommand;
use namegate_core::digest::Digest;
use serde_json::json;

use self::loader::Loader;
use self::registry::Reference;
use self::replay::Replay;
use self::toolchains::Language;
use self::trial::Trial;
use super::Outcome;
use super::files::Config;
use super::output::{Exit, Output, row};

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// Start a policy. The project carries the contract, and an SDK for Rust or Go
    New {
        #[arg(value_name = "DIR")]
        directory: PathBuf,
        #[arg(long, value_enum, default_value = "rust")]
        lang: Language,
    },
    /// Build a project, or a .wasm file from any toolchain, into a policy
    #[command(after_help = "\
Examples:
  namegate policy build
  namegate policy build core.wasm --output policy.wasm")]
    Build {
        /// A project in Rust, JavaScript, Python or Go, a core module, or a component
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
    /// Show a module's digest, size, hooks and imports, and whether it fits the contract and starts
    Inspect {
        #[arg(default_value = harness::DEFAULT_MODULE)]
        module: String,
    },
    /// Fetch a module from an OCI registry, by the digest of its manifest
    #[command(after_help = "\
Example:
  namegate policy pull registry.example/team/tunnels@sha256:HEX --output tunnels.wasm

A registry that asks for a login gets NAMEGATE_REGISTRY_USER and NAMEGATE_REGISTRY_PASSWORD.")]
    Pull {
        #[arg(value_name = "HOST/REPOSITORY@sha256:HEX")]
        reference: Reference,
        /// Default: the last part of the repository's name, with .wasm
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

pub fn run(command: PolicyCommand, config: &Config, output: Output) -> Outcome {
    let loader_for = |path: &Path| Loader::new(config, build::home_of(path));
    let loader = || loader_for(Path::new("."));
    match command {
        PolicyCommand::New { directory, lang } => project::create(&directory, lang, output),
        PolicyCommand::Build {
            source,
            output: target,
        } => build::build(&source, target, &loader_for(&source)?, output),
        PolicyCommand::Run(trial) => trial::run(trial, &loader()?, output),
        PolicyCommand::Test { cases, module } => {
            test::test(&cases, module, &loader_for(&cases)?, output)
        }
        PolicyCommand::Bench(trial) => bench::bench(trial, &loader()?, output),
        PolicyCommand::Replay(arguments) => replay::replay(arguments, &loader()?, output),
        PolicyCommand::Inspect { module } => {
            inspect(&module, &loader_for(Path::new(&module))?, output)
        }
        PolicyCommand::Pull {
            reference,
            output: target,
        } => super::block_on(pull::pull(&reference, target, &loader()?, output)),
    }
}

fn inspect(module: &str, loader: &Loader, output: Output) -> Outcome {
    let wasm = harness::read_module(module)?;
    let (compiled, memory_bytes) = loader.start(module, &wasm)?;
    let interfaces = &compiled.interfaces;
    let hooks = interfaces.hooks();
    let contract = interfaces.contract_version().unwrap_or_default();
    let digest = Digest::of(&wasm);
    let result = json!({
        "digest": digest,
        "bytes": wasm.len(),
        "memory_bytes": memory_bytes,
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
            row(
                "memory",
                format_args!("{} KiB at its start", memory_bytes / 1024),
            ),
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
