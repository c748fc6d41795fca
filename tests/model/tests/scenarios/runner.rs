//! Carries out a scenario's steps. Each directive is one method.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use namegate_core::client::{Client, Transport};
use namegate_core::name::Name;
use namegate_core::outcome::Reason;
use namegate_core::rules::{NoFiles, ParsedRules};
use namegate_core::snapshot::{CompiledTenant, Liveness};
use namegate_core::state::Options;
use namegate_core::stats::{CacheEvent, Close, Retry};
use namegate_core::time::Time;
use namegate_core::wire::{MessageRef, get_u16};
use namegate_model::{Compile, Value, World, patched};

use crate::backends::{Order, ScriptedBackends, State};
use crate::facts::{self, Conditions, Reply};
use crate::messages::{self, QueryTemplate};
use crate::policies;
use crate::syntax::{self, Result, Step};

/// What `apply standard` starts from.
const STANDARD_RULES: &str = r#"
    pools.main.backends = ["192.0.2.1"]
    tenants.acme = { addresses = ["10.53.0.1"], routes = { "." = "main" } }
    tenants.globex = { addresses = ["10.53.0.2"], routes = { "." = "main" } }
"#;
const CACHE_BYTES: usize = 1 << 20;
/// Longer than any pool's timeout, together with the life of an idle connection.
const LONGEST_WAIT: Duration = Duration::from_secs(120);

/// Fails with a message that names `file` and the line.
pub fn run(file: &str, text: &str) -> Result {
    let at = |line: usize, why: String| format!("{file}:{line}: {why}");
    let steps = syntax::steps(text).map_err(|(line, why)| at(line, why))?;
    let mut runner = Runner::new(1);
    for mut step in steps {
        runner.step(&mut step).map_err(|why| at(step.line, why))?;
    }
    if runner.expectations == 0 {
        return Err(format!("{file}: it expects nothing; add a step with =>"));
    }
    if let Some(line) = runner.world.backends.unused_script() {
        return Err(at(line, "no query was handled by this step".into()));
    }
    runner.world.wait(LONGEST_WAIT);
    runner.world.assert_nothing_is_left();
    Ok(())
}

struct Runner {
    world: World<ScriptedBackends>,
    /// The last rule set that was applied with success.
    last_rules: Option<Value>,
    /// One for each of the world's queries.
    labels: Vec<Option<String>>,
    expectations: usize,
}

/// Whether each query of a step waits for the one before it to end.
#[derive(Clone, Copy, PartialEq)]
enum Pace {
    AwaitEach,
    AwaitNone,
}

impl Runner {
    fn new(workers: usize) -> Self {
        let backends = ScriptedBackends::default();
        Self {
            world: World::new(backends, workers, CACHE_BYTES, Rng::with_seed(1)),
            last_rules: None,
            labels: Vec::new(),
            expectations: 0,
        }
    }

    fn step(&mut self, step: &mut Step) -> Result {
        let directive = step.left.word("the directive")?;
        let is_script = ["on", "policy"].contains(&directive.as_str());
        if !is_script && !step.right.is_empty() {
            self.expectations += 1;
        }
        match directive.as_str() {
            "workers" => self.workers(step)?,
            "apply" => self.apply(step)?,
            "gate" | "ungate" => self.set_gate(&directive, step)?,
            "flush" => self.flush(step)?,
            "restart" => self.world.restart(),
            "backend" => self.backend(step)?,
            "on" => self.world.backends.add_script(step)?,
            "policy" => policies::add_script(&self.world.policies, step)?,
            "ask" => self.query(step, Pace::AwaitEach)?,
            "send" => self.query(step, Pace::AwaitNone)?,
            "wait" => self
                .world
                .wait(syntax::duration(&step.left.word("the time")?)?),
            "expect" => self.expect(step)?,
            _ => return Err(format!("{directive:?} is not a directive; see the README")),
        }
        step.finish()
    }

    fn workers(&mut self, step: &mut Step) -> Result {
        let count: std::num::NonZeroUsize = syntax::parse(&step.left.word("the number")?)?;
        if step.index != 0 {
            return Err("`workers` must be the first step".into());
        }
        *self = Self::new(count.get());
        Ok(())
    }

    fn apply(&mut self, step: &mut Step) -> Result {
        let text = self.rules_text(step)?;
        let options = Options {
            dry_run: step.left.is_yes("dry-run")?,
            if_version: step.left.value("if-version")?,
            reset_version: step.left.is_yes("reset-version")?,
            ..Options::default()
        };
        let ways = [
            ("slow", Compile::Slow),
            ("interrupted", Compile::Interrupted),
            ("fails", Compile::Fails),
        ];
        let compile = step
            .left
            .read("compile", |text| syntax::choice(text, &ways))?;
        let controller = &mut self.world.controller;
        controller.runtime_mut().compile = compile.unwrap_or_default();
        let parsed = ParsedRules::read("rules", &text, &mut NoFiles);
        let report = controller.apply(parsed, &|_| None, options);
        self.world.install_published();

        if report.outcome.is_success() && !options.dry_run {
            self.last_rules = Some(serde_json::from_str(&text).or_else(|_| toml_value(&text))?);
        }
        let outcome = step.right.text("outcome").unwrap_or("applied".into());
        let conditions = Conditions::read(&mut step.right, &[facts::REPORT])?;
        facts::check("outcome", &outcome, &report.outcome.to_string())
            .and_then(|()| conditions.check(&report))
            .map_err(|why| format!("{why}\n  {}", facts::describe(&report, facts::REPORT)))
    }

    /// The step's body as it stands, or merged into the rule set that the step names.
    fn rules_text(&self, step: &mut Step) -> Result<String> {
        let body = step.take_body().join("\n");
        let mut base = match step.left.optional_word().as_deref() {
            None => return Ok(body),
            Some("standard") => toml_value(STANDARD_RULES)?,
            Some("last") => self
                .last_rules
                .clone()
                .ok_or("no rules have been applied yet")?,
            Some(other) => return Err(syntax::unknown(other, ["standard", "last"])),
        };
        // A version is said outright or not at all, and JSON needs no end marker.
        base = patched(&base, serde_json::json!({ "version": null, "end": null }));
        for path in step.left.list("remove").unwrap_or_default() {
            let (parent, key) = path.rsplit_once('/').unwrap_or(("", &path));
            let pointer = format!("/{parent}");
            let table = base.pointer_mut(pointer.trim_end_matches('/'));
            let removed = table.and_then(|table| table.as_object_mut()?.remove(key));
            removed.ok_or_else(|| format!("the rules have no {path}"))?;
        }
        Ok(patched(&base, toml_value(&body)?).to_string())
    }

    fn set_gate(&mut self, directive: &str, step: &mut Step) -> Result {
        let tenant = step.left.word("the tenant")?;
        let result = match directive {
            "gate" => self.world.controller.gate(&tenant),
            _ => self.world.controller.ungate(&tenant),
        };
        self.world.install_published();
        result.map_err(|error| error.to_string())
    }

    fn flush(&mut self, step: &mut Step) -> Result {
        let zone: Option<Name> = step.left.value("zone")?;
        let tenants = self.tenants(step.left.text("tenant"))?;
        let flushed = tenants.iter().map(|it| it.state.cache.flush(zone.as_ref()));
        let flushed: usize = flushed.sum();
        match step.right.text("count") {
            Some(pattern) => facts::check("count", &pattern, &flushed.to_string()),
            None => Ok(()),
        }
    }

    /// The tenant of this name, or else all.
    fn tenants(&self, name: Option<String>) -> Result<Vec<Arc<CompiledTenant>>> {
        let tenants = &self.world.controller.snapshot().tenants;
        match name {
            Some(name) => Ok(vec![
                tenants
                    .named(&name)
                    .ok_or("there is no such tenant")?
                    .clone(),
            ]),
            None => Ok(tenants.iter().cloned().collect()),
        }
    }

    fn backend(&mut self, step: &mut Step) -> Result {
        let address = messages::address(&step.left.word("the address")?)?;
        let mut known = self.world.controller.snapshot().backends.clone();
        known.retain(|it| it.backend.key.address == address);
        if known.is_empty() {
            return Err(format!("no pool has the backend {address}"));
        }
        if let Some(liveness) = step.left.value::<Liveness>("health")? {
            for compiled in known {
                compiled.backend.set_liveness(liveness);
            }
        }
        let server = self.world.backends.servers.entry(address).or_default();
        let orders = [("concurrent", Order::Concurrent), ("serial", Order::Serial)];
        if let Some(order) = step
            .left
            .read("order", |text| syntax::choice(text, &orders))?
        {
            server.order = order;
        }
        let states = [
            ("running", State::Running),
            ("stopped", State::Stopped),
            ("frozen", State::Frozen),
        ];
        if let Some(state) = step
            .left
            .read("state", |text| syntax::choice(text, &states))?
        {
            server.state = state;
        }
        if step.left.is_yes("disconnect")? || server.state == State::Stopped {
            self.world.disconnect(address);
        }
        Ok(())
    }

    fn query(&mut self, step: &mut Step, pace: Pace) -> Result {
        let arguments = &mut step.left;
        let raw = arguments.read("hex", syntax::bytes)?;
        let message: Box<dyn Fn(usize) -> Vec<u8>> = match raw {
            Some(bytes) => Box::new(move |_| bytes.clone()),
            None => {
                let template = QueryTemplate::read(arguments)?;
                Box::new(move |n| template.bytes(n))
            }
        };
        let transport = arguments.value("over")?.unwrap_or(Transport::Udp);
        let from = messages::address(&arguments.text("from").unwrap_or("10.1.0.1:4000".into()))?;
        let to = arguments.text("to").unwrap_or("10.53.0.1".into());
        let worker: Option<usize> = arguments.value("worker")?;
        if worker.is_some_and(|worker| worker >= self.world.workers()) {
            return Err("there is no such worker; they count from 0".into());
        }
        let label = arguments.text("label");
        let every = arguments.read("every", syntax::duration)?;
        let repeat: std::num::NonZeroUsize = arguments
            .value("repeat")?
            .unwrap_or(std::num::NonZeroUsize::MIN);

        let mut sent = Vec::new();
        for n in 1..=repeat.get() {
            if let Some(span) = every.filter(|_| n > 1) {
                self.world.wait(span);
            }
            let worker = worker.unwrap_or(self.labels.len() % self.world.workers());
            let to = messages::address(&to.replace("{n}", &n.to_string()))?;
            let client = Client::new(transport, from, to);
            let query = self.world.send(worker, client, message(n));
            self.labels.push(label.clone());
            sent.push(query);
            if pace == Pace::AwaitEach {
                self.world.wait_for(query, LONGEST_WAIT);
            }
        }
        if step.right.is_empty() {
            return Ok(());
        }
        self.check_replies(&sent, step)
    }

    fn expect(&mut self, step: &mut Step) -> Result {
        if step.right.is_empty() {
            return Err("say what is expected, after =>".into());
        }
        match step.left.word("what to look at")?.as_str() {
            "replies" => {
                let filter = Conditions::read(&mut step.left, &[facts::REPLY, facts::MESSAGE])?;
                let all = 0..self.labels.len();
                let chosen: Vec<usize> =
                    all.filter(|it| filter.hold_for(&self.reply(*it))).collect();
                self.check_replies(&chosen, step)
            }
            "sent" => self.check_sends(step),
            "counters" => {
                let tenants = self.tenants(step.left.text("tenant"))?;
                for (name, pattern) in step.right.take_pairs() {
                    facts::check(&name, &pattern, &self.counter(&name, &tenants)?.to_string())?;
                }
                Ok(())
            }
            other => Err(syntax::unknown(other, ["replies", "sent", "counters"])),
        }
    }

    fn reply(&self, query: usize) -> Reply<'_> {
        Reply {
            query: &self.world.queries()[query],
            label: self.labels[query].as_deref(),
        }
    }

    fn check_replies(&self, queries: &[usize], step: &mut Step) -> Result {
        check_count(queries.len(), step)?;
        let conditions = Conditions::read(&mut step.right, &[facts::REPLY, facts::MESSAGE])?;
        let records = messages::records(&step.take_body())?;
        for (n, &query) in (1..).zip(queries) {
            let reply = self.reply(query);
            let mut result = conditions
                .check(&reply)
                .and_then(|()| check_is_reply(&reply));
            if result.is_ok() && !records.is_empty() {
                result = messages::check_records(&records, reply.message());
            }
            if let Err(why) = result {
                let shown = ["name", "state", "rcode", "ede", "reason", "backend", "took"];
                let reply = facts::describe(&reply, &shown);
                return Err(format!(
                    "{why}\n  in reply {n} of {}: {reply}",
                    queries.len()
                ));
            }
        }
        Ok(())
    }

    fn check_sends(&self, step: &mut Step) -> Result {
        let known = [facts::SEND, facts::MESSAGE];
        let filter = Conditions::read(&mut step.left, &known)?;
        let all = self
            .world
            .sends()
            .iter()
            .map(|query| self.world.backends.send(query));
        let sends: Vec<_> = all.filter(|send| filter.hold_for(send)).collect();
        check_count(sends.len(), step)?;
        if let Some(pattern) = step.right.text("connections") {
            let used: BTreeSet<usize> = sends.iter().map(|it| it.query.connection.index).collect();
            facts::check("connections", &pattern, &used.len().to_string())?;
        }
        let must_be_unchanged = step.right.is_yes("unchanged")?;
        let conditions = Conditions::read(&mut step.right, &known)?;
        let records = messages::records(&step.take_body())?;
        for (n, send) in (1..).zip(&sends) {
            let mut result = conditions.check(send);
            if result.is_ok() && !records.is_empty() {
                result = messages::check_records(&records, Some(send.query.view()));
            }
            if must_be_unchanged && !self.was_asked(&send.query.bytes) {
                result = Err("expected a client's bytes, but for the ID; got others".into());
            }
            if let Err(why) = result {
                let send = facts::describe(send, &["name", "backend", "over", "connection", "at"]);
                return Err(format!("{why}\n  in send {n} of {}: {send}", sends.len()));
            }
        }
        Ok(())
    }

    fn was_asked(&self, message: &[u8]) -> bool {
        self.world
            .queries()
            .iter()
            .any(|query| query.bytes.get(2..) == message.get(2..))
    }

    fn counter(&self, name: &str, tenants: &[Arc<CompiledTenant>]) -> Result<u64> {
        let world = &self.world;
        let cache_sizes = tenants.iter().map(|tenant| tenant.state.cache.size());
        Ok(match name.split_once('.').unwrap_or((name, "")) {
            ("queries", reason) => {
                let reason = syntax::parse::<Reason>(reason)? as usize;
                world.count(|stats| stats.queries.iter().map(|it| it[reason].get()).sum())
            }
            ("retries", why) => {
                let why = syntax::parse::<Retry>(why)? as usize;
                world.count(|stats| stats.retries[why].get())
            }
            ("closed", why) => {
                let why = syntax::parse::<Close>(why)? as usize;
                world.count(|stats| stats.closed[why].get())
            }
            ("cache", "entries") => cache_sizes.map(|(entries, _)| entries as u64).sum(),
            ("cache", "bytes") => cache_sizes.map(|(_, bytes)| bytes as u64).sum(),
            ("cache", event) => {
                let event = syntax::parse::<CacheEvent>(event)? as usize;
                world.count(|stats| stats.cache[event].get())
            }
            ("discarded", "") => world.count(|stats| stats.discarded_replies.get()),
            ("connections", "") => {
                let streams = world.connections().iter().filter(|it| !it.is_udp);
                streams
                    .filter(|it| it.closed_at.get() == Time::NEVER)
                    .count() as u64
            }
            _ => return Err(format!("{name:?} is not a counter; see the README")),
        })
    }
}

/// Without `count=`, there must be at least one, or the step would check nothing.
fn check_count(count: usize, step: &mut Step) -> Result {
    match step.right.text("count") {
        Some(pattern) => facts::check("count", &pattern, &count.to_string()),
        None if count == 0 => Err("nothing matches; write count=0 if that is right".into()),
        None => Ok(()),
    }
}

/// What holds of every reply: it has the query's ID and question, and another parser reads it.
fn check_is_reply(reply: &Reply<'_>) -> Result {
    let Some(message) = reply.message() else {
        return Ok(());
    };
    if message.id() != get_u16(&reply.query.bytes, 0) {
        return Err("the reply has another ID than the query".into());
    }
    let Ok(query) = MessageRef::parse(&reply.query.bytes) else {
        return Ok(());
    };
    if message.question() != query.question() {
        return Err("the reply has another question than the query".into());
    }
    match hickory_proto::op::Message::from_vec(message.bytes) {
        Ok(_) => Ok(()),
        Err(error) => Err(format!("hickory cannot read the reply: {error}")),
    }
}

fn toml_value(text: &str) -> Result<Value> {
    toml::from_str(text).map_err(|error| format!("the rules are not TOML: {error}"))
}
