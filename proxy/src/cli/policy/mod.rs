//! The policy author's kit. It runs policies with the proxy's own loader, host and limits.

mod build;
mod cases;
mod rig;

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::{Args, Subcommand};
use namegate_core::digest::Digest;
use namegate_core::pipeline::{MatchResult, Pipeline, RateLimits};
use namegate_core::policy::{Budget, Policies};
use namegate_core::wire::{Answer, MessageRef, Record, parse_rcode};
use serde_json::json;

use self::cases::Cases;
use self::rig::{Rig, Scene};
use super::Outcome;
use super::arguments::QueryArguments;
use super::output::{self, Exit, Failure, Output, counted, row};
use crate::clock;
use namegate_sandbox::compile::{self, Compiler};
use namegate_sandbox::{QUERY_FUEL, Runner, Sandbox};

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// Start a policy in Rust. The project carries the SDK and the contract
    New {
        #[arg(value_name = "DIR")]
        directory: PathBuf,
    },
    /// Build a project, or a core module from any language, into a component
    #[command(
        after_help = "Examples:\n  namegate policy build\n  namegate policy build core.wasm --output policy.wasm"
    )]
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
  namegate policy run a.test --module builtin:router --settings '{ rules = [{ action = \"drop\" }] }'")]
    Run {
        #[command(flatten)]
        trial: Trial,
        /// A record of the backend's reply, for the response hook; may be repeated
        #[arg(long, value_name = "RECORD")]
        reply: Vec<Record>,
        /// The code of the backend's reply
        #[arg(long, value_name = "RCODE", value_parser = |text: &str| parse_rcode(text).ok_or("write it like NXDOMAIN"))]
        reply_rcode: Option<u16>,
    },
    /// Run the cases in a file
    Test {
        /// A file of cases, or a directory that has cases.toml
        #[arg(default_value = ".")]
        cases: PathBuf,
        /// Default: the file's `module`, or policy.wasm beside it
        #[arg(long, short)]
        module: Option<String>,
    },
    /// Measure the time and fuel that one query takes
    Bench(Trial),
    /// Show a module's digest, size, hooks and imports, and whether it fits the contract
    Inspect {
        #[arg(default_value = rig::DEFAULT_MODULE)]
        module: String,
    },
}

#[derive(Args)]
pub struct Trial {
    #[command(flatten)]
    query: QueryArguments,
    /// A .wasm file, or builtin:NAME [default: policy.wasm]
    #[arg(long, short)]
    module: Option<String>,
    /// As a TOML inline table or JSON [default: those in cases.toml]
    #[arg(long, short)]
    settings: Option<String>,
    /// A list for the policy; may be repeated
    #[arg(long, value_name = "NAME=FILE", value_parser = pair)]
    list: Vec<(String, String)>,
    /// A label of the tenant; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    label: Vec<(String, String)>,
    /// A pool that the tenant is granted, the first being its default; may be repeated [default: default]
    #[arg(long, value_name = "NAME")]
    pool: Vec<String>,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(key, value)| (key.into(), value.into()))
        .ok_or("write it as KEY=VALUE")
}

pub fn run(command: PolicyCommand, output: Output) -> Outcome {
    match command {
        PolicyCommand::New { directory } => build::new_project(&directory, output),
        PolicyCommand::Build {
            source,
            output: target,
        } => build::build(&source, target, output),
        PolicyCommand::Run {
            trial,
            reply,
            reply_rcode,
        } => {
            let has_reply = !reply.is_empty() || reply_rcode.is_some();
            ask(
                trial,
                has_reply.then(|| Answer {
                    rcode: reply_rcode.unwrap_or(0),
                    records: reply,
                }),
                output,
            )
        }
        PolicyCommand::Test { cases, module } => cases::test(&cases, module, output),
        PolicyCommand::Bench(trial) => bench(trial, output),
        PolicyCommand::Inspect { module } => inspect(&module, output),
    }
}

impl Trial {
    /// With no `--module`, it starts from the project's cases, so that trying a query needs no flags.
    fn set_up(self) -> Result<(Rig, crate::explain::Question), Failure> {
        let has_cases = self.module.is_none() && Path::new(cases::DEFAULT_FILE).exists();
        let mut scene = if has_cases {
            Cases::read(Path::new(cases::DEFAULT_FILE))?.scene
        } else {
            Scene::default()
        };
        scene.module = self.module.unwrap_or(scene.module);
        if let Some(text) = self.settings {
            scene.settings = rig::parse_settings(&text)?;
        }
        scene.lists.extend(self.list);
        scene.labels.extend(self.label);
        if !self.pool.is_empty() {
            scene.pools = self.pool;
        }
        let rig = Rig::new(&mut rig::loader()?, &scene)?;
        let QueryArguments {
            name,
            qtype,
            from,
            transport,
        } = self.query;
        let question = rig.question(name, qtype, from, transport);
        Ok((rig, question))
    }
}

fn ask(trial: Trial, reply: Option<Answer>, output: Output) -> Outcome {
    let (mut rig, question) = trial.set_up()?;
    let steps = rig.ask(&question, reply.as_ref())?;
    output.show(
        &json!({ "verdict": steps.first().map(|step| &step.verdict), "steps": steps }),
        || {
            let unseen = (reply.is_some() && steps.len() < 2)
                .then(|| row("response", "the hook was not shown this reply"));
            steps
                .iter()
                .flat_map(|step| output::step_lines(&step.hook, "", step))
                .chain(unseen)
                .collect()
        },
    );
    Ok(if steps.iter().any(|step| step.verdict == "failure") {
        Exit::Failed
    } else {
        Exit::Done
    })
}

fn bench(trial: Trial, output: Output) -> Outcome {
    const CALLS: u32 = 1000;
    let (mut rig, question) = trial.set_up()?;
    let step = [rig.ask(&question, None)?, rig.ask(&question, None)?]
        .concat()
        .pop()
        .ok_or_else(|| anyhow::anyhow!("the policy was not asked"))?;
    if step.verdict == "failure" {
        return Err(anyhow::anyhow!(
            "the policy fails on this query: {}",
            step.detail.unwrap_or_default()
        )
        .into());
    }
    let (snapshot, bytes, mut runner) = (
        &rig.explainer.snapshot,
        question.to_wire(),
        Runner::new(1, crate::clock::FOR_POLICIES),
    );
    runner.install(snapshot);
    let query = MessageRef::parse(&bytes)
        .ok()
        .ok_or_else(|| anyhow::anyhow!("the query is not valid"))?;
    let (started, mut now, mut rounds) = (Instant::now(), clock::now(), Vec::new());
    while started.elapsed() < Duration::from_secs(1) {
        let round = Instant::now();
        for _ in 0..CALLS {
            // The policy's clock runs fast, so that its budget for each second never holds it back.
            now = now + Duration::from_millis(10);
            let _ = Pipeline {
                snapshot,
                query,
                client: &question.client,
                now,
            }
            .decide(&mut runner, RateLimits::Skip, &mut MatchResult::default());
        }
        rounds.push(round.elapsed().as_nanos() as f64 / f64::from(CALLS));
    }
    rounds.sort_by(f64::total_cmp);
    let nanos = rounds[rounds.len() / 2];
    let most_per_second = step
        .fuel
        .checked_sub(Budget::FREE_FUEL)
        .and_then(|charged| Budget::FUEL_PER_SECOND.checked_div(charged));
    let result = json!({ "verdict": step.verdict, "nanoseconds": nanos, "fuel": step.fuel, "fuel_limit": QUERY_FUEL, "queries_per_second_limit": most_per_second });
    output.show(&result, || {
        let budget = most_per_second.map_or("never limits it".into(), |most| {
            format!("allows {most} such queries a second for a tenant on each worker")
        });
        vec![
            row("verdict", &step.verdict),
            row(
                "time",
                format_args!(
                    "{nanos:.0} ns a query, routing included (median of {} of {CALLS} calls)",
                    counted(rounds.len(), "round")
                ),
            ),
            row("fuel", format_args!("{} of {QUERY_FUEL}", step.fuel)),
            row("budget", budget),
        ]
    });
    Ok(Exit::Done)
}

fn inspect(module: &str, output: Output) -> Outcome {
    let (wasm, sandbox) = (rig::module_bytes(module)?, Sandbox::new()?);
    let component = Compiler::new(crate::sys::own_program(), None)
        .component(&sandbox, &wasm, &|| true)
        .map_err(|error| rig::unloadable(module, error))?;
    compile::link(&sandbox, &component).map_err(|mistake| {
        Failure::bad_input(format!("{module} {}", mistake.cause), mistake.fix)
    })?;
    let (imports, exports) = compile::interfaces(&component);
    let hooks: Vec<&str> = exports
        .iter()
        .filter_map(|name| name.strip_prefix("namegate:policy/")?.split_once("-hook@"))
        .map(|it| it.0)
        .collect();
    let contract = exports
        .iter()
        .find_map(|name| name.strip_prefix("namegate:policy/query-hook@"))
        .unwrap_or_default();
    let digest = Digest::of(&wasm);
    output.show(&json!({ "digest": digest, "bytes": wasm.len(), "contract": contract, "hooks": hooks, "imports": imports, "exports": exports }), || {
        let size = format!("{} KiB", wasm.len().div_ceil(1024));
        vec![row("digest", digest), row("size", size), row("contract", contract), row("hooks", hooks.join(", ")), row("imports", imports.join(", "))]
    });
    Ok(Exit::Done)
}

/// The address that the kit's one tenant is asked at.
const ASKED: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 53));
