//! `namegate policy run` and `namegate policy bench`: one query, given on the command line.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use clap::Args;
use namegate_core::document::Document;
use namegate_core::pipeline::{MatchResult, Pipeline, RateLimits};
use namegate_core::policy::{FREE_FUEL, FUEL_PER_SECOND, Policies};
use namegate_core::wire::MessageRef;
use namegate_sandbox::{HookKind, QUERY_FUEL, Runner};
use serde_json::{Value, json};

use super::cases::{self, Cases};
use super::harness::{self, Fixture, Harness, Trace};
use super::replies::Replies;
use crate::cli::Outcome;
use crate::cli::arguments::QueryArguments;
use crate::cli::output::{self, Exit, Failure, Output, counted, row};
use crate::clock;
use crate::explain::{FollowUp, Question};

const CALLS_PER_ROUND: u32 = 1000;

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
    /// A pool that the tenant is granted, the first being its default; may be repeated [default:
    /// default]
    #[arg(long, value_name = "NAME")]
    pool: Vec<String>,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(key, value)| (key.into(), value.into()))
        .ok_or("write it as KEY=VALUE")
}

impl Trial {
    /// With no `--module`, it starts from the project's cases, so that trying a query needs no
    /// flags.
    fn set_up(self) -> Result<(Harness, Question), Failure> {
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
        fixture.lists.extend(self.list);
        fixture.labels.extend(self.label);
        if !self.pool.is_empty() {
            fixture.pools = self.pool;
        }
        let harness = Harness::new(&mut harness::module_cache()?, &fixture)?;
        let query = self.query;
        let question = harness.question(query.name, query.qtype, query.from, query.transport);
        Ok((harness, question))
    }
}

pub fn run(trial: Trial, replies: &Replies, output: Output) -> Outcome {
    let (mut harness, question) = trial.set_up()?;
    let trace = harness.ask(&question, replies)?;
    let steps = &trace.explanation.policies;
    let result = json!({
        "verdict": trace.calls(HookKind::Query).last().map(|step| &step.verdict),
        "steps": steps,
        "follow_ups": trace.explanation.follow_ups,
    });
    output.show(&result, || describe(&trace, replies));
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

pub fn bench(trial: Trial, output: Output) -> Outcome {
    let (mut harness, question) = trial.set_up()?;
    // An instance's first call costs more than the rest.
    harness.ask(&question, &Replies::default())?;
    let trace = harness.ask(&question, &Replies::default())?;
    let Some(step) = trace.explanation.policies.into_iter().next() else {
        return Err(anyhow!("the policy was not asked").into());
    };
    if step.has_failed {
        let why = step.detail.unwrap_or_default();
        return Err(anyhow!("the policy fails on this query: {why}").into());
    }
    let rounds = time_rounds(&harness, &question)?;
    let nanos = rounds[rounds.len() / 2];
    let most_per_second = FUEL_PER_SECOND.checked_div(step.fuel.saturating_sub(FREE_FUEL));
    let result = json!({
        "verdict": step.verdict,
        "nanoseconds": nanos,
        "fuel": step.fuel,
        "fuel_limit": QUERY_FUEL,
        "queries_per_second_limit": most_per_second,
    });
    output.show(&result, || {
        let time = format!(
            "{nanos:.0} ns a query, routing included (median of {} of {CALLS_PER_ROUND} calls)",
            counted(rounds.len(), "round")
        );
        let budget = match most_per_second {
            Some(most) => {
                format!("allows {most} such queries a second for a tenant on each worker")
            }
            None => "never limits it".into(),
        };
        vec![
            row("verdict", &step.verdict),
            row("time", time),
            row("fuel", format_args!("{} of {QUERY_FUEL}", step.fuel)),
            row("budget", budget),
        ]
    });
    Ok(Exit::Done)
}

/// The nanoseconds that a query took in each of a second's rounds, from the fastest to the slowest.
fn time_rounds(harness: &Harness, question: &Question) -> anyhow::Result<Vec<f64>> {
    let bytes = question.to_wire();
    let mut pipeline = Pipeline {
        snapshot: harness.snapshot(),
        query: MessageRef::parse(&bytes).map_err(|_| anyhow!("the query is not valid"))?,
        client: &question.client,
        history: None,
        now: clock::now(),
    };
    let mut runner = Runner::new(Default::default(), clock::FOR_POLICIES);
    runner.install(harness.snapshot());
    let mut rounds = Vec::new();
    let started = Instant::now();
    while started.elapsed() < Duration::from_secs(1) {
        let round = Instant::now();
        for _ in 0..CALLS_PER_ROUND {
            // The policy's clock runs fast, so that its budget for each second never holds it back.
            pipeline.now = pipeline.now + Duration::from_millis(10);
            pipeline.decide(&mut runner, RateLimits::Skip, &mut MatchResult::default());
        }
        rounds.push(round.elapsed().as_nanos() as f64 / f64::from(CALLS_PER_ROUND));
    }
    rounds.sort_by(f64::total_cmp);
    Ok(rounds)
}

/// Takes JSON, a TOML document or a TOML inline table.
fn parse_settings(text: &str) -> Result<Value, Failure> {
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
