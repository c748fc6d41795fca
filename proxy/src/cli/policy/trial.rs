//! `namegate policy run`: one query, given on the command line.

use std::path::Path;

use clap::Args;
use namegate_core::document::Document;
use namegate_sandbox::HookKind;
use serde_json::{Value, json};

use super::cases::{self, Cases};
use super::harness::{Fixture, Harness, Trace};
use super::loader::Loader;
use super::replies::{Replies, ReplyArguments};
use crate::cli::Outcome;
use crate::cli::arguments::QueryArguments;
use crate::cli::output::{self, Exit, Failure, Output, row};
use crate::explain::{FollowUp, Question};

#[derive(Args)]
pub struct Trial {
    #[command(flatten)]
    query: QueryArguments,
    #[command(flatten)]
    fixture: FixtureArguments,
    #[command(flatten)]
    replies: ReplyArguments,
}

// A policy and its tenant.
#[derive(Args)]
pub struct FixtureArguments {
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
    /// A pool that the tenant is granted, the first being its default; may be repeated [default:
    /// default]
    #[arg(long, value_name = "NAME")]
    pool: Vec<String>,
}

pub fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(key, value)| (key.into(), value.into()))
        .ok_or("write it as KEY=VALUE")
}

impl FixtureArguments {
    /// With no `--module`, it starts from the project's cases, so that trying a query needs no
    /// flags.
    pub fn into_fixture(self) -> Result<Fixture, Failure> {
        let cases = Path::new(cases::DEFAULT_FILE);
        let mut fixture = match self.module {
            Some(module) => Fixture {
                module,
                ..Fixture::default()
            },
            None if cases.exists() => Cases::read(cases)?.fixture,
            None => Fixture::default(),
        };
        if let Some(text) = self.settings {
            fixture.settings = parse_settings(&text)?;
        }
        fixture.add_lists(self.list);
        fixture.labels.extend(self.label);
        if !self.pool.is_empty() {
            fixture.pools = self.pool;
        }
        if let Some(why) = fixture.staleness() {
            output::print_warnings(&[format!("{why}; run `namegate policy build`")]);
        }
        Ok(fixture)
    }
}

impl Trial {
    pub fn set_up(self, loader: &Loader) -> Result<(Harness, Question, Replies), Failure> {
        let fixture = self.fixture.into_fixture()?;
        let harness = Harness::new(&mut loader.module_cache()?, &fixture)?;
        output::print_warnings(harness.warnings());
        let query = self.query;
        let question = harness.question(query.name, query.qtype, query.from, query.transport);
        Ok((harness, question, self.replies.into()))
    }
}

pub fn run(trial: Trial, loader: &Loader, output: Output) -> Outcome {
    let (mut harness, question, replies) = trial.set_up(loader)?;
    let trace = harness.ask(&question, &replies)?;
    let steps = &trace.explanation.policies;
    let result = json!({
        "verdict": trace.calls(HookKind::Query).last().map(|step| &step.verdict),
        "steps": steps,
        "follow_ups": trace.explanation.follow_ups,
    });
    output.show(&result, || describe(&trace, &replies));
    if steps.iter().any(|step| step.has_failed) {
        return Ok(Exit::Failed);
    }
    Ok(Exit::Done)
}

fn describe(trace: &Trace, replies: &Replies) -> Vec<String> {
    let mut lines = Vec::new();
    for step in &trace.explanation.policies {
        let subject = step
            .follow_up
            .as_ref()
            .map(|asked| format!("for {asked}: "));
        lines.extend(output::step_lines(
            &step.hook.to_string(),
            &subject.unwrap_or_default(),
            step,
        ));
    }
    if replies.to_query.is_some() && trace.calls(HookKind::Response).next().is_none() {
        lines.push(row("response", "the hook was not shown this reply"));
    }
    for follow_up in &trace.explanation.follow_ups {
        lines.push(output::follow_up_line(follow_up));
        if follow_up.pool.is_some() && follow_up.reason.is_none() {
            let FollowUp { name, qtype, .. } = follow_up;
            let hint = format!("give its reply with --follow-up '{name} {qtype} = RECORD'");
            lines.push(row("", hint));
        }
    }
    for question in &trace.unused {
        lines.push(row("follow-up", format_args!("{question} was not sent")));
    }
    lines
}

/// Takes JSON, a TOML document or a TOML inline table.
pub fn parse_settings(text: &str) -> Result<Value, Failure> {
    let parse = |text: &str| match Document::parse("--settings", text) {
        Ok(document) => Ok(document.root.to_json()),
        Err(diagnostic) => Err(Failure::Diagnostics(vec![diagnostic])),
    };
    match parse(text) {
        Err(_) if text.trim_start().starts_with('{') => {
            Ok(parse(&format!("settings = {text}"))?["settings"].take())
        }
        parsed => parsed,
    }
}
