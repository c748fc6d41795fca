//! The reconciler, under seeded sequences of changes, faults, pauses and restarts.

mod examples;
mod history;
mod node;
mod scopes;

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use namegate_core::digest::Digest;
use namegate_core::reconcile::{Author, Change, Config, GateAction, Paused, SetGateError, Start};
use namegate_core::state::{ApplyOutcome, Controller, Disk, GATES, Gate, Options, RULES, Report};
use namegate_core::time::Time;
use namegate_model::{Value, for_seeds, json, patched, pick};

use self::node::{
    Logged, MODULE_FILE, Machine, Node, RULE_FILE, needs_key, own_tenant, pushed, put, remove,
    request, request_with, rules, slow, with_module, without_globex,
};

const LONGEST_DELAY: Duration = Duration::from_secs(10);

#[test]
fn no_sequence_of_changes_and_faults_breaks_a_promise() {
    for_seeds(500, |random| {
        let mut model = Model::new(random);
        for _ in 0..50 {
            model.step(random);
        }
        model.mend_everything();
    });
}

/// A whole set whose report said `retrying`, and that nothing has replaced since.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Promised {
    /// It lasts as long as the process.
    Push(u64),
    /// So does this, unless the rule file moves on.
    PushedRuleFile(u64),
    /// It outlasts a restart, unless the rule file moves on.
    RuleFile(u64),
}

impl Promised {
    fn revision(self) -> u64 {
        let (Self::Push(revision) | Self::PushedRuleFile(revision) | Self::RuleFile(revision)) =
            self;
        revision
    }
}

/// What a user knows from what they did and what they were told.
struct Model {
    node: Node,
    last_revision: u64,
    /// Of the text in the rule file, if that is readable.
    file_revision: Option<u64>,
    module: u64,
    /// The node has read the rule file, and its module, since they last changed.
    is_file_seen: bool,
    /// And it has since acknowledged a change through the API, which the file must not undo.
    is_file_superseded: bool,
    promised: Option<Promised>,
    /// Changes to single tenants since the last whole set was offered, as revisions or removals:
    /// those that said `retrying`, and those that were made.
    promised_tenants: BTreeMap<String, Option<u64>>,
    changed_tenants: BTreeMap<String, Option<u64>>,
    is_paused: bool,
}

/// What serves, as far as a restart must keep it.
#[derive(Debug, PartialEq)]
struct Served {
    version: u64,
    digest: Option<Digest>,
    gates: Vec<Gate>,
}

impl Model {
    fn new(random: &mut Rng) -> Self {
        let config = Config {
            watch: random.bool(),
            seed: random.u64(..),
            ..node::config()
        };
        Self {
            node: Node::new(&rules(0, with_module("own.wasm")), config),
            last_revision: 0,
            file_revision: Some(0),
            module: 0,
            is_file_seen: true,
            is_file_superseded: false,
            promised: None,
            promised_tenants: BTreeMap::new(),
            changed_tenants: BTreeMap::new(),
            is_paused: false,
        }
    }

    fn step(&mut self, random: &mut Rng) {
        let while_paused = self.is_paused.then(|| (self.served(), self.stored()));
        match random.u8(..29) {
            0..=3 => self.push(random),
            4..=5 | 23..=26 => self.change_tenants(random),
            27 => self.node.machine.get().is_slow = random.bool(),
            6 => self.push_rule_file(),
            7..=9 => self.edit_rule_file(random),
            10 => self.edit_module(random),
            11..=12 => self.reload(),
            13..=14 => self.wait(random.u64(..3000)),
            15 => self.set_gate(random),
            16..=17 => self.node.machine.get().lacks_key = random.bool(),
            18 => self.node.machine.get().interrupts_compiles = random.u8(..3) == 0,
            19 => {
                let first = random.usize(..30);
                let count = pick(random, &[0, 1, 2, 1000]);
                self.node.disk.fail(first..first + count);
            }
            20 if self.is_paused => self.resume(),
            20 => {
                self.node.reconciler.pause();
                self.is_paused = true;
            }
            21 => self.restart(random),
            22 => self.take_over(),
            _ => self.mend_everything(),
        }
        if self.is_paused
            && let Some(before) = while_paused
        {
            assert!(
                (self.served(), self.stored()) == before,
                "it changed while paused"
            );
        }

        for (name, revision) in &self.changed_tenants {
            assert_eq!(self.node.revision_of(name), *revision, "{name} was undone");
        }
        let summary = self.node.reconciler.summary();
        let wake_at = self.node.reconciler.schedule(self.node.now);
        let has_work = summary.is_retrying || !summary.is_saved || !self.node.is_complete();
        if has_work && !self.is_paused {
            assert!(wake_at <= self.node.now + LONGEST_DELAY, "no retry is due");
        }
        let snapshot = self.node.reconciler.snapshot();
        assert!(std::sync::Arc::ptr_eq(snapshot, &self.node.serving()));
    }

    fn served(&self) -> Served {
        let serving = self.node.serving();
        Served {
            version: serving.version,
            digest: serving.digest,
            gates: self.node.reconciler.summary().gates,
        }
    }

    fn stored(&self) -> [Option<Vec<u8>>; 2] {
        [RULES, GATES].map(|name| self.node.disk.read(name).unwrap())
    }

    /// A new rule set, which may withdraw, need the key, be stale or have a mistake.
    fn new_rules(&mut self, random: &mut Rng) -> Value {
        self.last_revision += 1;
        let revision = self.last_revision;
        let version = pick(random, &[None, None, None, Some(2 * revision), Some(1)]);
        let mut rules = rules(revision, json!({ "version": version }));
        if random.bool() {
            rules = patched(&rules, needs_key());
        }
        if random.u8(..4) == 0 {
            rules = without_globex(rules);
        }
        if random.u8(..10) == 0 {
            rules["oops"] = json!(1);
        }
        rules
    }

    fn push(&mut self, random: &mut Rng) {
        let change = pushed(&self.new_rules(random));
        let options = Options {
            dry_run: random.u8(..8) == 0,
            ..Options::default()
        };
        self.apply(change, options, Promised::Push(self.last_revision));
    }

    /// Several may be waiting at once.
    fn change_tenants(&mut self, random: &mut Rng) {
        let mut changes = Vec::new();
        for _ in 0..random.usize(1..4) {
            self.last_revision += 1;
            let number = random.u8(..3);
            let name = format!("t{number}");
            let tenant = own_tenant(number, self.last_revision);
            let kind = random.u8(..4);
            let (change, revision) = match kind {
                0 => (remove(&name), None),
                1 => (put(&name, slow(tenant)), Some(self.last_revision)),
                _ => (put(&name, tenant), Some(self.last_revision)),
            };
            let mut request = request(change);
            request.options.if_version = pick(random, &[None, None, None, Some(9999)]);
            changes.push((request, name, revision, kind == 1));
        }
        while !changes.is_empty() {
            let waiting: Vec<_> = changes.iter().map(|change| &change.0).collect();
            let result = self.node.reconciler.apply_next(&waiting);
            self.node.machine.take_log();
            assert_eq!(result.is_err(), self.is_paused);
            let Ok(reports) = result else { return };
            for report in reports {
                let (_, name, revision, has_policy) = changes.remove(0);
                if is_out_of_order(&report) {
                    continue;
                }
                self.promised_tenants.remove(&name);
                if report.outcome.is_success() {
                    self.changed_tenants.insert(name, revision);
                    continue;
                }
                let outside = self.node.machine.get();
                let is_own_fault = outside.interrupts_compiles
                    || (outside.is_slow && has_policy)
                    || report.errors[0].cause.contains("state directory");
                assert!(
                    is_own_fault && report.retrying,
                    "it was held up: {report:?}"
                );
                self.promised_tenants.insert(name, revision);
            }
        }
    }

    fn push_rule_file(&mut self) {
        let Some(revision) = self.file_revision else {
            return;
        };
        let change = self.node.machine.send_rule_file();
        let report = self.apply(
            change,
            Options::default(),
            Promised::PushedRuleFile(revision),
        );
        if report.is_some_and(|report| report.outcome.is_success()) {
            self.is_file_seen = true;
        }
    }

    fn apply(&mut self, change: Change, options: Options, promise: Promised) -> Option<Report> {
        let before = self.served();
        let result = self.node.reconciler.apply(&request_with(change, options));
        self.node.machine.take_log();
        assert_eq!(result.is_err(), self.is_paused);
        let report = result.ok()?;
        if options.dry_run || is_out_of_order(&report) {
            assert_eq!(self.served(), before);
            return None;
        }
        self.promised = report.retrying.then_some(promise);
        self.forget_tenants();
        if report.outcome.is_success() {
            assert_eq!(self.node.revision(), promise.revision());
            self.is_file_superseded = self.is_file_seen && report.durable;
        } else {
            assert_eq!(self.served().digest, before.digest);
        }
        Some(report)
    }

    fn edit_rule_file(&mut self, random: &mut Rng) {
        if random.u8(..8) == 0 {
            self.node.machine.write(RULE_FILE, "{ cut short");
            self.file_revision = None;
        } else {
            let rules = patched(&self.new_rules(random), with_module("own.wasm"));
            self.node.machine.write(RULE_FILE, rules);
            self.file_revision = Some(self.last_revision);
        }
        self.note_edit();
    }

    /// Removes the module, puts it back, or changes it.
    fn edit_module(&mut self, random: &mut Rng) {
        if random.bool() {
            self.node.machine.remove(MODULE_FILE);
        } else {
            self.module += random.u64(..2);
            self.node.machine.write(MODULE_FILE, self.module);
        }
        self.note_edit();
    }

    fn note_edit(&mut self) {
        self.is_file_seen = false;
        self.is_file_superseded = false;
    }

    /// Runs something that may apply the rule file or retry, and learns from its log.
    fn observe(&mut self, action: impl FnOnce(&mut Node)) -> Vec<Logged> {
        let digest = self.served().digest;
        self.node.machine.take_log();
        action(&mut self.node);
        let log = self.node.machine.take_log();
        let mut has_retried = false;
        for logged in &log {
            match logged {
                Logged::Attempt(attempt) if attempt.is_retry => {
                    has_retried = true;
                    match attempt.source.strip_prefix("tenant ") {
                        Some(name) => self.note_tenant_retry(name, &attempt.report),
                        None => self.note_retry(&attempt.report),
                    }
                }
                Logged::Attempt(attempt) => {
                    assert_eq!(attempt.source, RULE_FILE);
                    if is_out_of_order(&attempt.report) {
                        self.forget_rule_file_promise();
                    } else if let Some(revision) = self.file_revision {
                        let promise = Promised::RuleFile(revision);
                        self.promised = attempt.report.retrying.then_some(promise);
                        self.forget_tenants();
                    }
                }
                // Changes to the other files wait for it.
                Logged::NamedFileMissing => self.forget_rule_file_promise(),
                Logged::ResourceMissing => {}
            }
        }
        if self.is_file_superseded && !has_retried {
            assert_eq!(
                self.served().digest,
                digest,
                "the file undid a later change"
            );
        }
        log
    }

    fn forget_rule_file_promise(&mut self) {
        self.promised.take_if(|it| !matches!(it, Promised::Push(_)));
    }

    /// A whole set replaces every earlier change.
    fn forget_tenants(&mut self) {
        self.promised_tenants.clear();
        self.changed_tenants.clear();
    }

    fn note_tenant_retry(&mut self, name: &str, report: &Report) {
        assert!(self.promised_tenants.contains_key(name), "it was replaced");
        if !report.retrying {
            assert!(report.outcome.is_success(), "{report:?}");
            self.changed_tenants
                .extend(self.promised_tenants.remove_entry(name));
        }
    }

    fn note_retry(&mut self, report: &Report) {
        if report.retrying {
            return;
        }
        let promised = self.promised.take();
        // A module that changes under a version that serves is a conflict.
        if report.outcome != ApplyOutcome::Conflict {
            assert!(report.outcome.is_success(), "{report:?}");
            if let Some(promised) = promised {
                assert_eq!(self.node.revision(), promised.revision());
            }
        }
    }

    fn reload(&mut self) {
        let is_paused = self.is_paused;
        self.observe(|node| assert_eq!(node.reconciler.reload().is_err(), is_paused));
        self.is_file_seen |= !is_paused;
    }

    fn wait(&mut self, millis: u64) {
        let end = self.node.now + Duration::from_millis(millis);
        let mut is_awake = true;
        while is_awake {
            let gates = self.served().gates;
            let log = self.observe(|node| is_awake = node.wake_by(end));
            let is_first_try = |it: &Logged| matches!(it, Logged::Attempt(it) if !it.is_retry);
            if !log.iter().any(is_first_try) {
                let is_old = |gate| gates.contains(gate);
                assert!(self.served().gates.iter().all(is_old), "a retry set a gate");
            }
        }
        self.node.now = end;
        // The driver also polls after a request that was refused.
        self.observe(|node| {
            node.reconciler.poll(end);
        });
        if self.node.config.watch && !self.is_paused && self.file_revision.is_some() {
            self.is_file_seen = true;
        }
    }

    fn set_gate(&mut self, random: &mut Rng) {
        let action = pick(random, &[GateAction::Gate, GateAction::Ungate]);
        let was_gated = self.node.is_gated("globex");
        let result = self
            .node
            .reconciler
            .set_gate("globex", action, &Author::default());
        assert_eq!(result == Err(SetGateError::Paused), self.is_paused);
        let is_gated = match result {
            Ok(()) => action == GateAction::Gate && self.has_globex(),
            Err(_) => was_gated,
        };
        assert_eq!(self.node.is_gated("globex"), is_gated);
    }

    fn has_globex(&self) -> bool {
        self.node.serving().rules.tenants.contains_key("globex")
    }

    fn resume(&mut self) {
        self.node.reconciler.resume();
        self.is_paused = false;
    }

    fn restart(&mut self, random: &mut Rng) {
        let mut disk = pick(random, &self.node.disk.after_crashes());
        // What a process finds at its start has reached the disk before the next power cut.
        disk.sync_names().unwrap();
        let is_saved = self.node.reconciler.summary().is_saved;
        if is_saved {
            let restored = Controller::restore(disk.clone(), Machine::default(), 0).unwrap();
            let found = Served {
                version: restored.snapshot().version,
                digest: restored.snapshot().digest,
                gates: restored.gates().gates().collect(),
            };
            assert_eq!(found, self.served(), "it lost what it had acknowledged");
        }
        self.end_process(is_saved);
        self.observe(|node| node.restart_on(disk, Start::Fresh));
        self.is_file_seen = true;
    }

    fn take_over(&mut self) {
        let gates = self.node.reconciler.pause();
        let before = self.served();
        let is_saved = self.node.reconciler.summary().is_saved;
        self.end_process(is_saved);
        self.node.disk.fail(0..0);
        self.node.disk.sync_names().unwrap();
        let stored = self.stored();
        self.node
            .restart_on(self.node.disk.clone(), Start::Takeover(gates));
        assert_eq!(self.node.reconciler.reload(), Err(Paused));
        self.node.wait(20_000);
        assert!(self.stored() == stored, "it wrote beside the old process");
        assert_eq!(self.served().gates, before.gates);
        assert!(self.served() == before || !is_saved);
        self.observe(|node| node.reconciler.finish_takeover());
        self.is_file_seen = true;
    }

    /// Forgets the promises that end with the process.
    fn end_process(&mut self, is_saved: bool) {
        if !is_saved || self.promised != self.file_revision.map(Promised::RuleFile) {
            self.promised = None;
        }
        self.promised_tenants.clear();
        if !is_saved {
            self.changed_tenants.clear();
        }
        self.is_file_superseded &= is_saved;
        self.is_paused = false;
    }

    /// Once every cause of failure has gone, all that was promised comes true.
    fn mend_everything(&mut self) {
        self.resume();
        self.node.disk.fail(0..0);
        self.node.machine.get().lacks_key = false;
        self.node.machine.get().interrupts_compiles = false;
        self.node.machine.get().is_slow = false;
        self.node.machine.write(MODULE_FILE, self.module);
        self.note_edit();
        self.wait(LONGEST_DELAY.as_millis() as u64);

        assert_eq!(self.promised, None, "it was never applied");
        assert_eq!(self.promised_tenants, BTreeMap::new());
        let summary = self.node.reconciler.summary();
        assert!(summary.is_saved && !summary.is_retrying && self.node.is_complete());
        if !self.node.config.watch {
            assert_eq!(self.node.reconciler.schedule(self.node.now), Time::NEVER);
        }
    }
}

fn is_out_of_order(report: &Report) -> bool {
    matches!(report.outcome, ApplyOutcome::Stale | ApplyOutcome::Conflict)
}
