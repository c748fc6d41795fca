//! Decides which change to the rules to make, and when.
//!
//! The [`Reconciler`] takes pushes, follows the rule file, retries what failed for a reason that
//! may pass, and holds still during a takeover. It hands each change to a [`Controller`], which
//! carries it out.
//!
//! Its driver runs a loop: ask [`Reconciler::schedule`] when to wake, wait until then or for a
//! request, make the request's call if there is one, and call [`Reconciler::poll`].

mod attempts;
mod environment;
mod group;
mod job;
mod pending;
mod record;
mod request;
mod retry_timer;
mod rule_file;
mod source;
mod summary;
mod watcher;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use self::environment::{Environment, Event, FileStamp, FileSystem};
use self::pending::PendingJobs;
pub use self::request::{Author, Change, Precondition, Request, Tags};
use self::retry_timer::RetryTimer;
pub use self::source::{Contents, Found, MAX_FILE_BYTES, Source, WrittenRules, read_text};
use self::summary::MAX_LISTED_GATES;
pub use self::summary::{LastAttempt, Summary};
use self::watcher::Watcher;
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::rules::ConfigName;
use crate::snapshot::Snapshot;
use crate::state::{
    CompileDeadline, Controller, Disk, GateError, GateTable, HistoryEntry, HistoryText, Report,
    Runtime,
};
use crate::time::Time;

const WATCH_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Default)]
pub struct Config {
    /// The settings' `rules`.
    pub rule_file: Option<PathBuf>,
    /// Whether to apply the rule file as soon as it changes.
    pub watch: bool,
    /// For a change that names no limit of its own.
    pub max_withdrawals: Option<u64>,
    /// How many earlier rule sets are kept for a rollback.
    pub kept_rule_sets: usize,
    /// For the jitter of retries.
    pub seed: u64,
}

/// How the process starts.
pub enum Start {
    Fresh,
    /// Beside an old process, with its gates. It stays paused until
    /// [`Reconciler::finish_takeover`].
    Takeover(GateTable),
}

/// No change is taken, since the state directory is passing from one process to another.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Paused;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum GateAction {
    Gate,
    Ungate,
    /// Lifts only the gates that failed changes to single tenants left.
    UngateFailed,
}

#[derive(Debug, Eq, PartialEq)]
pub enum SetGateError {
    Paused,
    UnknownTenant,
    Failed(String),
}

/// What a reload found.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum RuleFileState {
    /// So it was tried, with whatever outcome.
    Changed,
    Unchanged,
}

pub struct Reconciler<D, R, E> {
    controller: Controller<D, R>,
    environment: E,
    config: Config,
    pending: PendingJobs,
    /// The active rules lack a key, an address or a policy.
    lacks_resources: bool,
    retry_timer: RetryTimer,
    watcher: Watcher,
    /// While it is set, nothing is written to the state directory, which another process may own.
    is_paused: bool,
    /// Only the fields that [`Summary::record`] writes are current.
    attempts: Summary,
    /// The last that this process put in the history, without its time.
    last_entry: Option<HistoryEntry>,
    /// How many of the next requests are from a group that failed.
    ungrouped: usize,
}

impl<D: Disk, R: Runtime, E: Environment> Reconciler<D, R, E> {
    /// Serves what `controller` restored, and applies the rule file if it has changed. Fails with
    /// that file's errors if nothing is retained and it is at fault. What this host lacks, such as
    /// a backend's name, may come just after the start, and is waited for.
    pub fn start(
        controller: Controller<D, R>,
        environment: E,
        config: Config,
        start: Start,
    ) -> Result<Self, Vec<Diagnostic>> {
        let mut reconciler = Self {
            controller,
            environment,
            pending: PendingJobs::default(),
            lacks_resources: false,
            retry_timer: RetryTimer::new(config.seed),
            watcher: Watcher::default(),
            is_paused: false,
            attempts: Summary::default(),
            last_entry: None,
            ungrouped: 0,
            config,
        };
        if let Start::Takeover(gates) = start {
            reconciler.is_paused = true;
            reconciler.controller.inherit(gates);
        }
        reconciler.refresh();
        if !reconciler.is_paused
            && let Some(report) = reconciler.take_charge()
            && !reconciler.controller.has_rules()
            && (!report.retrying || reconciler.names_missing_file())
        {
            return Err(report.errors);
        }
        Ok(reconciler)
    }

    pub fn snapshot(&self) -> &Arc<Snapshot> {
        self.controller.snapshot()
    }

    pub fn summary(&self) -> Summary {
        let gates = self.controller.gates().gates();
        Summary {
            gates: gates.take(MAX_LISTED_GATES).collect(),
            is_saved: self.controller.is_saved(),
            is_retrying: !self.pending.is_empty(),
            ..self.attempts.clone()
        }
    }

    /// The history, and the digests of the earlier rule sets that are kept, newest first.
    pub fn history(&self) -> (HistoryText, Vec<Digest>) {
        (self.controller.history(), self.controller.kept_digests())
    }

    pub fn apply(&mut self, request: &Request) -> Result<Report, Paused> {
        if self.is_paused {
            return Err(Paused);
        }
        Ok(self.answer(request))
    }

    /// Applies the first of `waiting`, and as many after it as can share its commit. Gives a report
    /// for each of those.
    pub fn apply_next(&mut self, waiting: &[&Request]) -> Result<Vec<Report>, Paused> {
        if !self.is_paused && self.ungrouped == 0 && waiting.len() > 1 {
            let group = self.group(waiting);
            let count = group.len();
            if count > 1 {
                if let Some(reports) = self.commit_group(group) {
                    let pairs = reports.into_iter().zip(waiting);
                    let finish = |(report, request): (_, &&Request)| {
                        self.with_tenant_digest(report, &request.change)
                    };
                    return Ok(pairs.map(finish).collect());
                }
                self.ungrouped = count;
            }
        }
        self.ungrouped = self.ungrouped.saturating_sub(1);
        Ok(vec![self.apply(waiting[0])?])
    }

    pub fn set_gate(
        &mut self,
        tenant: &str,
        action: GateAction,
        author: &Author,
    ) -> Result<(), SetGateError> {
        self.change_gates(tenant, action, author, |controller| match action {
            GateAction::Gate => controller.gate(tenant),
            GateAction::Ungate => controller.ungate(tenant),
            GateAction::UngateFailed => controller.ungate_failed(tenant),
        })
    }

    /// Takes over a gate that was set by hand while this was busy, and has been acknowledged.
    pub fn adopt_gate(
        &mut self,
        tenant: &str,
        id: Option<ConfigName>,
        author: &Author,
    ) -> Result<(), SetGateError> {
        self.change_gates(tenant, GateAction::Gate, author, |controller| {
            controller.gate_by_hand(tenant.into(), id)
        })
    }

    fn change_gates(
        &mut self,
        tenant: &str,
        action: GateAction,
        author: &Author,
        change: impl FnOnce(&mut Controller<D, R>) -> Result<(), GateError>,
    ) -> Result<(), SetGateError> {
        if self.is_paused {
            return Err(SetGateError::Paused);
        }
        let before = self.controller.gates().clone();
        let result = change(&mut self.controller);
        if *self.controller.gates() != before {
            self.record_gate(tenant, action, author);
        }
        result.map_err(|error| match error {
            GateError::UnknownTenant => SetGateError::UnknownTenant,
            GateError::Failed(why) => SetGateError::Failed(why),
        })
    }

    /// Applies the rule file if it has changed, and reads keys again.
    pub fn reload(&mut self) -> Result<RuleFileState, Paused> {
        if self.is_paused {
            return Err(Paused);
        }
        let state = match self.apply_rule_file() {
            Some(_) => RuleFileState::Changed,
            None => RuleFileState::Unchanged,
        };
        self.refresh();
        Ok(state)
    }

    /// Serves the active rules with keys and addresses as they are now. It writes nothing, so it
    /// also runs while paused.
    pub fn refresh(&mut self) {
        self.refresh_within(CompileDeadline::Restore);
    }

    fn refresh_within(&mut self, deadline: CompileDeadline) {
        for missing in self.controller.refresh_within(deadline) {
            self.environment.log(Event::ResourceMissing(&missing));
        }
        self.lacks_resources = lacks_resources(self.controller.snapshot());
    }

    /// Takes no more changes. Gives the gates, which may not all be on disk.
    pub fn pause(&mut self) -> GateTable {
        self.is_paused = true;
        self.controller.save();
        self.controller.gates().clone()
    }

    /// The takeover failed, so this process goes on.
    pub fn resume(&mut self) {
        self.is_paused = false;
    }

    /// The old process has gone, so this one may apply.
    pub fn finish_takeover(&mut self) {
        self.is_paused = false;
        self.take_charge();
    }

    /// The state directory is this process's to write now. Gives the rule file's report.
    fn take_charge(&mut self) -> Option<Report> {
        self.controller.keep_rule_sets(self.config.kept_rule_sets);
        let author = Author {
            actor: "unknown".into(),
            reason: None,
        };
        for tenant in self.controller.take_unrecorded_gates() {
            self.record_gate(&tenant, GateAction::Gate, &author);
        }
        self.apply_rule_file()
    }

    /// Gives when [`Reconciler::poll`] next has something to do. Call it after every other call,
    /// with the time at which that ended: the delay before a retry counts from here.
    pub fn schedule(&mut self, now: Time) -> Time {
        let is_done = self.pending.is_empty()
            && !self.lacks_resources
            && self.controller.is_saved()
            && self.controller.is_history_saved();
        let retry_at = if is_done {
            self.retry_timer.reset();
            Time::NEVER
        } else if self.pending.is_any_due() {
            now
        } else {
            self.retry_timer.start(now)
        };
        if self.is_paused {
            Time::NEVER
        } else if self.config.watch {
            retry_at.min(now + WATCH_INTERVAL)
        } else {
            retry_at
        }
    }

    /// Applies a watched rule file that has changed, and makes the retry that is due. Gives whether
    /// there was anything to do.
    pub fn poll(&mut self, now: Time) -> bool {
        if self.is_paused {
            return false;
        }
        let has_changed = self.config.watch && self.watcher.has_changed(self.environment.files());
        if has_changed {
            self.apply_rule_file();
        }
        let is_new_round = self.retry_timer.fire(now);
        if is_new_round {
            self.start_retries();
        }
        let is_retry_due = self.pending.is_any_due();
        self.retry_next();
        has_changed || is_new_round || is_retry_due
    }
}

fn lacks_resources(snapshot: &Snapshot) -> bool {
    snapshot.lacks_programs || snapshot.pools.iter().any(|pool| pool.waiting_for.is_some())
}
