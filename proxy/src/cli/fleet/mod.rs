//! `namegate fleet`.

mod arguments;
mod text;

use std::cell::RefCell;
use std::io::{IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

use namegate_core::diagnostic::{Diagnostic, printable};
use namegate_core::reconcile::Author;
use namegate_core::state::ApplyOutcome;
use namegate_sandbox::compile::Compiler;
use serde_json::json;

pub use self::arguments::FleetCommand;
use self::arguments::PublishArguments;
use super::files::Config;
use super::history::history_lines;
use super::output::{self, Exit, Failure, Output};
use super::{Outcome, block_on};
use crate::api::MAX_REASON_BYTES;
use crate::control::{LocalFiles, Offline, Source};
use crate::fleet::{
    Broker, CanaryPlan, Change, Options, Package, Publisher, SigningKey, Trust, create_key_pair,
};
use crate::settings::{self, Settings};
use crate::sys;

pub fn run(command: FleetCommand, config: &Config, output: Output) -> Outcome {
    let settings = config.load()?;
    let Some(fleet) = &settings.fleet else {
        let fix =
            "add one with `servers`, `name` and `trust`, or name other settings with --config";
        return Err(Failure::bad_input(
            "the settings have no [fleet] table",
            fix,
        ));
    };
    match command {
        FleetCommand::Init { key, replicas } => block_on(init(fleet, &key, replicas, output)),
        FleetCommand::Publish { rules, common } => {
            let change = Change::Rules(Box::new(check(&rules)?));
            block_on(publish(&settings, fleet, change, common, output))
        }
        FleetCommand::Rollback {
            digest,
            regrant,
            common,
        } => {
            let change = Change::Rollback { digest, regrant };
            block_on(publish(&settings, fleet, change, common, output))
        }
        FleetCommand::Status => block_on(async {
            let status = connect(fleet, load_trust(fleet)?).await?.status().await?;
            output::print_warnings(&status.warnings);
            output.show(&status, || text::status_lines(&status));
            Ok(Exit::Done)
        }),
        FleetCommand::History { tenant, limit } => block_on(async {
            let publisher = connect(fleet, load_trust(fleet)?).await?;
            let limit = limit.unwrap_or(usize::MAX);
            let history = publisher.history(tenant.as_deref(), limit).await?;
            output.show(&history, || history_lines(&history));
            Ok(Exit::Done)
        }),
        FleetCommand::Forget { node } => block_on(forget(fleet, &node, output)),
    }
}

fn load_trust(fleet: &settings::Fleet) -> Result<Trust, Failure> {
    if fleet.trust.is_empty() {
        let fix = "add trust = [\"publisher.key.pub\"] under [fleet]";
        return Err(Failure::bad_input(
            "the settings trust no publisher's key",
            fix,
        ));
    }
    Trust::load(&fleet.trust).map_err(bad_file)
}

fn bad_file(diagnostic: Diagnostic) -> Failure {
    Failure::Diagnostics(vec![diagnostic])
}

async fn connect(fleet: &settings::Fleet, trust: Trust) -> Result<Publisher, Failure> {
    Ok(Publisher {
        broker: Broker::for_publisher(fleet).await?,
        fleet: fleet.name.clone(),
        trust,
    })
}

async fn init(
    fleet: &settings::Fleet,
    key: &Path,
    replicas: Option<u8>,
    output: Output,
) -> Outcome {
    let written = create_key_pair(key).map_err(bad_file)?;
    let broker = Broker::for_publisher(fleet).await?;
    let buckets = broker.create_buckets(replicas.map(usize::from)).await?;
    let result = json!({ "fleet": fleet.name, "buckets": buckets, "written": written });
    output.show(&result, || {
        let written = written.iter().map(|it| format!("wrote {}", it.display()));
        let last = format!(
            "fleet {} has its buckets: {}",
            fleet.name,
            buckets.join(", ")
        );
        written.chain([last]).collect()
    });
    Ok(Exit::Done)
}

async fn forget(fleet: &settings::Fleet, node: &str, output: Output) -> Outcome {
    let name = printable(node);
    if !Broker::for_publisher(fleet).await?.forget(node).await? {
        let cause = format!("there is no node {name:?} on the roster");
        return Err(Failure::bad_input(
            cause,
            "`namegate fleet status` lists them",
        ));
    }
    output.show(&json!({ "forgotten": node }), || {
        vec![format!(
            "forgot {name}; if it still runs, its next report brings it back"
        )]
    });
    Ok(Exit::Done)
}

/// Loads the rules as a node would, except for what only a node has, such as its keys.
fn check(path: &Path) -> Result<Package, Failure> {
    let source = Source::read(&LocalFiles, path).map_err(Failure::Diagnostics)?;
    let parsed = source.parsed.clone().map_err(Failure::Diagnostics)?;
    let contents = source.contents.clone();
    let mut offline = Offline::new(Compiler::new(sys::own_program(), None), None)?;
    let checked = offline.load(source).map_err(Failure::Diagnostics)?;
    output::print_warnings(&checked.warnings);
    Package::new(parsed, &contents).map_err(Failure::Diagnostics)
}

async fn publish(
    settings: &Settings,
    fleet: &settings::Fleet,
    change: Change,
    arguments: PublishArguments,
    output: Output,
) -> Outcome {
    let key = SigningKey::load(&arguments.key).map_err(bad_file)?;
    let trust = match fleet.trust[..] {
        [] => Trust::only(&key),
        _ => load_trust(fleet)?,
    };
    if !trust.includes(&key) {
        let cause = format!(
            "`trust` does not have the public key of {}",
            arguments.key.display()
        );
        return Err(Failure::bad_input(
            cause,
            "add it there, and on every node first",
        ));
    }
    let reason = arguments.change.why.reason;
    if reason
        .as_ref()
        .is_some_and(|it| it.len() > MAX_REASON_BYTES)
    {
        let cause = format!("the reason is over {MAX_REASON_BYTES} bytes");
        return Err(Failure::bad_input(cause, "shorten it"));
    }
    let uid = rustix::process::getuid().as_raw();
    let actor = match uzers::get_user_by_uid(uid) {
        Some(user) => user.name().to_string_lossy().into_owned(),
        None => format!("uid {uid}"),
    };
    let limit = settings.limits.withdrawals.map(|it| it.0.into());
    let progress = ProgressLine::default();
    let options = Options {
        key,
        author: Author { actor, reason },
        dry_run: arguments.change.dry_run,
        if_version: arguments.change.if_version,
        max_withdrawals: arguments.change.max_withdrawals.or(limit),
        kept_rule_sets: settings.history.rule_sets.0 as usize,
        wait: arguments.wait.map(Duration::from_secs),
        forget_missing: arguments.forget_missing,
        canary: arguments.canary.map(|count| CanaryPlan {
            count: count as usize,
            select: arguments.select,
            watch: Duration::from_secs(arguments.canary_seconds),
        }),
        progress: &|line| progress.show(line),
    };
    let report = connect(fleet, trust)
        .await?
        .publish(&change, &options)
        .await;
    progress.show("");
    let report = report?;
    output::print_warnings(&report.status.warnings);
    for error in &report.errors {
        output::print_error(error);
    }
    output.show(&report, || {
        text::published_lines(&report, options.wait.is_some())
    });
    Ok(match report.outcome {
        _ if report.is_incomplete => Exit::NotEverywhere,
        ApplyOutcome::Applied | ApplyOutcome::Unchanged => Exit::Done,
        ApplyOutcome::Stale => Exit::Stale,
        _ => Exit::BadInput,
    })
}

/// One line of a terminal, which is written over. Elsewhere it shows nothing.
#[derive(Default)]
struct ProgressLine(RefCell<String>);

impl ProgressLine {
    fn show(&self, line: &str) {
        if self.0.replace(line.into()) != line && std::io::stderr().is_terminal() {
            let _ = write!(std::io::stderr(), "\r\x1b[K{line}");
        }
    }
}
