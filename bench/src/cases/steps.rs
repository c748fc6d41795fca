//! The steps of a query without any socket, in instructions and in nanoseconds.
//!
//! Instructions are counted by single-stepping a child process, which needs no hardware counters
//! and gives the same figure on a noisy machine.

use std::hint::black_box;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{anyhow, ensure};
use clap::ValueEnum;
use namegate::control::{LocalFiles, Offline, Source};
use namegate_core::client::{Client, Transport};
use namegate_core::engine::{
    CloseMode, ConnectParams, ConnectionId, Engine, Event, Io, WorkerIndex,
};
use namegate_core::pipeline::{Decision, MatchResult, Pipeline, RateLimits, validate};
use namegate_core::policy::Policies;
use namegate_core::wire::frames;
use namegate_sandbox::Runner;
use namegate_sandbox::compile::Compiler;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};
use serde_json::json;

use super::Suite;
use crate::servers::backend::answer;
use crate::{harness, sys};

const TRACED_QUERIES: usize = 50;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Step {
    Parse,
    Route,
    Policy,
    Blocklist,
    CacheHit,
}

pub fn run(
    Suite {
        harness,
        results,
        is_first_round,
        ..
    }: &mut Suite<'_>,
) -> anyhow::Result<()> {
    for (step, id, title) in [
        (Step::Parse, "parse", "parse"),
        (Step::Route, "route", "parse, find the tenant, admit, route"),
        (Step::Policy, "policy", "the same, and the routing policy"),
        (
            Step::Blocklist,
            "blocklist",
            "the same, with a million-name blocklist as the policy",
        ),
        (
            Step::CacheHit,
            "cache-hit",
            "a whole cache hit, with no policy",
        ),
    ] {
        let mut ask = prepare(step, &harness.namegate)?;
        let mut rounds: Vec<f64> = (0..201).map(|_| time(&mut ask, 1000)).collect();
        rounds.sort_by(f64::total_cmp);
        let instructions = is_first_round
            .then(|| count_instructions(id, &harness.namegate))
            .transpose()?;
        let mut row = results.row("Steps of a query", &format!("step-{id}"), title.into());
        row.add("ns", rounds[rounds.len() / 2]);
        if let Some(count) = instructions {
            row.add("instructions", count);
        }
    }
    Ok(())
}

fn time(ask: &mut dyn FnMut(), queries: usize) -> f64 {
    let started = Instant::now();
    for _ in 0..queries {
        ask();
    }
    started.elapsed().as_nanos() as f64 / queries as f64
}

/// The child's side: it stops before and after the part that counts.
pub fn run_traced(step: Step, namegate: &Path) -> anyhow::Result<()> {
    let mut ask = prepare(step, namegate)?;
    time(&mut ask, 2000);
    sys::be_traced()?;
    kill_process(getpid(), Signal::STOP)?;
    for _ in 0..TRACED_QUERIES {
        ask();
    }
    Ok(kill_process(getpid(), Signal::STOP)?)
}

fn count_instructions(step: &str, namegate: &Path) -> anyhow::Result<f64> {
    let mut child = Command::new(std::env::current_exe()?)
        .args(["helper", "steps", step])
        .arg(namegate)
        .spawn()?;
    let pid = Pid::from_child(&child);
    let mut count = 0;
    let stopped_by = |signal: Signal| {
        let status = waitpid(Some(pid), WaitOptions::empty())?;
        anyhow::Ok(status.and_then(|(_, status)| status.stopping_signal()) == Some(signal.as_raw()))
    };
    ensure!(stopped_by(Signal::STOP)?, "the child could not be traced");
    while sys::step(child.id()).is_ok() && stopped_by(Signal::TRAP)? {
        count += 1;
    }
    child.kill()?;
    child.wait()?;
    Ok(f64::from(count) / TRACED_QUERIES as f64)
}

/// Gives a function that takes the next query through `step`.
fn prepare(step: Step, namegate: &Path) -> anyhow::Result<Box<dyn FnMut()>> {
    let directory = tempfile::tempdir()?;
    let mut rules = harness::rules(([127, 0, 0, 1], 53).into(), 1, json!({ "cache": true }));
    rules["tenants"]["t0"]["routes"] = json!({ "bench.test": "main", ".": "main" });
    if step == Step::Blocklist {
        std::fs::write(
            directory.path().join("ads.txt"),
            super::policies::million_names(),
        )?;
        rules["policies"] = json!([{ "name": "block", "module": "builtin:blocklist", "lists": { "ads": "ads.txt" } }]);
    } else if step != Step::Policy {
        rules["policies"] = json!([]);
    }
    let source = Source::from_text(
        &LocalFiles,
        &directory.path().join("rules.json"),
        rules.to_string(),
    );
    let loaded = Offline::new(Compiler::new(namegate.into(), None), None)?.load(source);
    let snapshot = loaded
        .map_err(|diagnostics| anyhow!("{}", diagnostics[0]))?
        .snapshot;

    let asked = SocketAddr::from((harness::tenant_address(0), 53));
    let client = Client::new(Transport::Udp, asked, asked);
    let now = namegate::clock::now();
    let mut engine = Engine::new(
        Sink::default(),
        Runner::new(Default::default(), namegate::clock::FOR_POLICIES),
        WorkerIndex {
            index: 0,
            workers: 1,
        },
        Default::default(),
        [0; 32],
    );
    engine.install(snapshot.clone(), now);
    let queries = harness::queries("www");
    for query in &queries {
        engine.on_query(query, &client, (), now);
        engine.process_pending(now);
        let connection = engine
            .io()
            .connection
            .ok_or_else(|| anyhow!("the query went to no backend"))?;
        let sent = engine.output(connection).to_vec();
        engine.consume_output(connection, sent.len());
        let mut reply = Vec::new();
        for query in frames(&sent) {
            answer(query, harness::tenant_address(0), &mut reply);
        }
        engine.on_reply(connection, &reply, now);
    }
    ensure!(engine.in_flight() == 0, "the cache was not filled");

    let mut runner = Runner::new(Default::default(), namegate::clock::FOR_POLICIES);
    runner.install(&snapshot);
    let mut next = 0;
    Ok(Box::new(move || {
        next = (next + 1) % queries.len();
        let bytes = black_box(&queries[next]);
        if step == Step::CacheHit {
            engine.on_query(bytes, &client, (), now);
            return assert_eq!(engine.in_flight(), 0);
        }
        let Ok(query) = black_box(validate(bytes)) else {
            unreachable!("these queries are sound")
        };
        let pipeline = Pipeline::new(&snapshot, query, &client, now);
        if step != Step::Parse {
            let decision =
                pipeline.decide(&mut runner, RateLimits::Apply, &mut MatchResult::default());
            assert!(matches!(decision, Decision::Forward(_)));
        }
    }))
}

/// Sockets that take everything.
#[derive(Default)]
struct Sink {
    connection: Option<ConnectionId>,
}

impl Io for Sink {
    type ReplyTarget = ();

    fn reply(&mut self, (): (), message: Option<&[u8]>) -> bool {
        black_box(message).is_some()
    }

    fn wake(&mut self, connection: ConnectionId) {
        self.connection = Some(connection);
    }

    fn open(&mut self, _: ConnectionId, _: ConnectParams) {}

    fn close(&mut self, _: ConnectionId, _: CloseMode) {}

    fn is_observed(&self) -> bool {
        false
    }

    fn observe(&mut self, _: &Event<'_>) {}
}
