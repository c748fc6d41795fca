//! `namegate policy bench`: the time and fuel of a query hook, and of a response hook.

use std::time::{Duration, Instant};

use anyhow::anyhow;
use namegate_core::annotations::Annotations;
use namegate_core::pipeline::{Decision, MatchResult, Pipeline, RateLimits, Start};
use namegate_core::policy::{FREE_FUEL, Policies};
use namegate_core::wire::{Answer, MessageRef, Response};
use namegate_sandbox::{HookKind, Runner, Step};
use serde_json::json;

use super::harness::{Harness, Trace};
use super::loader::Loader;
use super::trial::Trial;
use crate::cli::Outcome;
use crate::cli::output::{Exit, Failure, Output, counted, row};
use crate::clock;
use crate::explain::Question;

const CALLS_PER_ROUND: u32 = 1000;
/// The policy's clock runs fast, so that its budget for each second never holds it back.
const TIME_PER_CALL: Duration = Duration::from_secs(1);

struct Timing {
    /// Of one call, in the median round.
    nanos: f64,
    rounds: usize,
}

pub fn bench(trial: Trial, loader: &Loader, output: Output) -> Outcome {
    let (mut harness, question, replies) = trial.set_up(loader)?;
    // An instance's first call costs more than the rest.
    harness.ask(&question, &replies)?;
    let trace = harness.ask(&question, &replies)?;
    let step = first_call(&trace, HookKind::Query)?;
    let timing = time_query(&harness, &question)?;
    let response = match &replies.to_query {
        Some(reply) => Some((
            first_call(&trace, HookKind::Response)?,
            time_response(&harness, &question, reply)?,
        )),
        None => None,
    };

    let charged = |step: &Step| step.fuel.saturating_sub(FREE_FUEL);
    let fuel = charged(step) + response.as_ref().map_or(0, |(step, _)| charged(step));
    let most_per_second = loader.limits.fuel_per_second.checked_div(fuel);
    let result = json!({
        "verdict": step.verdict,
        "nanoseconds": timing.nanos,
        "fuel": step.fuel,
        "fuel_limit": loader.limits.fuel,
        "queries_per_second_limit": most_per_second,
        "response": response.as_ref().map(|(step, timing)| {
            json!({ "verdict": step.verdict, "nanoseconds": timing.nanos, "fuel": step.fuel })
        }),
    });
    output.show(&result, || {
        let mut lines = vec![
            row("verdict", &step.verdict),
            row("time", timing.describe("a query, routing included")),
            row(
                "fuel",
                format_args!("{} of {}", step.fuel, loader.limits.fuel),
            ),
        ];
        if let Some((step, timing)) = &response {
            lines.push(row("response", &step.verdict));
            lines.push(row("time", timing.describe("a reply, decoding included")));
            lines.push(row("fuel", step.fuel));
        } else if harness.has_response_hook() {
            lines.push(row(
                "response",
                "not measured: give it a reply with --reply",
            ));
        }
        let budget = match most_per_second {
            Some(most) => {
                format!("allows {most} such queries a second for a tenant on each worker")
            }
            None => "never limits it".into(),
        };
        lines.push(row("budget", budget));
        lines
    });
    Ok(Exit::Done)
}

fn first_call(trace: &Trace, hook: HookKind) -> Result<&Step, Failure> {
    let Some(step) = trace.calls(hook).next() else {
        return Err(Failure::bad_input(
            format!("the {hook} hook was not called"),
            "give a query that the policy passes, and a reply that its `interests` ask for",
        ));
    };
    if step.has_failed {
        let why = step.detail.as_deref().unwrap_or_default();
        return Err(anyhow!("the policy fails on this {hook}: {why}").into());
    }
    Ok(step)
}

fn time_query(harness: &Harness, question: &Question) -> anyhow::Result<Timing> {
    let (mut pipeline, mut runner) = start(harness, question)?;
    Ok(Timing::measure(|| {
        pipeline.now = pipeline.now + TIME_PER_CALL;
        pipeline.decide(&mut runner, RateLimits::Skip, &mut MatchResult::default());
    }))
}

fn time_response(harness: &Harness, question: &Question, reply: &Answer) -> anyhow::Result<Timing> {
    let (mut pipeline, mut runner) = start(harness, question)?;
    let mut matched = MatchResult::default();
    let mut annotations = Annotations::default();
    let decision = pipeline.decide_from(
        &mut runner,
        Start::default(),
        &mut matched,
        &mut annotations,
    );
    let Decision::Forward(pool) = decision else {
        return Err(anyhow!("the query hook does not send this query to a pool"));
    };
    let start = Start {
        pool: Some(pool),
        ..Start::default()
    };
    let message = (reply.encode_as_relayed(&pipeline.query)).map_err(anyhow::Error::msg)?;
    Ok(Timing::measure(|| {
        let mut response = Response {
            message: message.clone(),
            options: Vec::new(),
            rcode: reply.rcode,
            signed: None,
            backend: None,
        };
        pipeline.now = pipeline.now + TIME_PER_CALL;
        pipeline.run_response_hooks(
            &mut runner,
            start,
            &mut response,
            &mut matched,
            &mut annotations.clone(),
        );
    }))
}

/// As a worker would run the policy.
fn start<'a>(
    harness: &'a Harness,
    question: &'a Question,
) -> anyhow::Result<(Pipeline<'a>, Runner)> {
    let query =
        MessageRef::parse(&question.message).map_err(|_| anyhow!("the query is not valid"))?;
    let pipeline = Pipeline::new(harness.snapshot(), query, &question.client, clock::now());
    let mut runner = Runner::new(Default::default(), clock::FOR_POLICIES);
    runner.install(harness.snapshot());
    Ok((pipeline, runner))
}

impl Timing {
    /// Takes about a second.
    fn measure(mut call: impl FnMut()) -> Self {
        let mut rounds = Vec::new();
        let started = Instant::now();
        while rounds.is_empty() || started.elapsed() < Duration::from_secs(1) {
            let round = Instant::now();
            for _ in 0..CALLS_PER_ROUND {
                call();
            }
            rounds.push(round.elapsed().as_nanos() as f64 / f64::from(CALLS_PER_ROUND));
        }
        rounds.sort_by(f64::total_cmp);
        Self {
            nanos: rounds[rounds.len() / 2],
            rounds: rounds.len(),
        }
    }

    fn describe(&self, what: &str) -> String {
        let rounds = counted(self.rounds, "round");
        format!(
            "{:.0} ns {what} (median of {rounds} of {CALLS_PER_ROUND} calls)",
            self.nanos
        )
    }
}
