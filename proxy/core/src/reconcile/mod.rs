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
mod job;
mod retry_timer;
mod rule_file;
mod source;
mod summary;
mod watcher;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use self::environment::{Environment, Event, FileStamp, FileSystem};
pub use self::job::Change;
use self::job::{Job, Origin, PendingJobs};
use self::retry_timer::RetryTimer;
pub use self::source::{Contents, Found, MAX_FILE_BYTES, Source, WrittenRules, read_text};
use self::summary::MAX_LISTED_GATES;
pub use self::summary::{LastAttempt, Summary};
use self::watcher::Watcher;
use crate::diagnostic::Diagnostic;
use crate::snapshot::Snapshot;
use crate::state::{Controller, Disk, GateError, GateTable, Options, Report, Runtime};
use crate::time::Time;

const WATCH_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Default)]
pub struct Config {
    /// The settings' `rules`.
    pub rule_file: Option<PathBuf>,
    /// Whether to apply the rule file as soon as it changes.
    pub watch: bool,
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
}

impl<D: Disk, R: Runtime, E: Environment> Reconciler<D, R, E> {
    /// Serves what `controller` restored, and applies the rule file if it has changed. Fails with
    /// that file's errors if nothing is retained and it cannot be applied.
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
            config,
        };
        if let Start::Takeover(gates) = start {
            reconciler.is_paused = true;
            reconciler.controller.inherit(gates);
        }
        reconciler.refresh();
        if !reconciler.is_paused
            && let Some(report) = reconciler.apply_rule_file()
            && !reconciler.controller.has_rules()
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

    pub fn apply(&mut self, change: Change, options: Options) -> Result<Report, Paused> {
        if self.is_paused {
            return Err(Paused);
        }
        let file_hash = match &change {
            Change::Pushed(written) => self.hash_if_untried_rule_file(written),
            Change::Tenant { .. } => None,
        };
        let mut job = Job {
            origin: Origin::Api(change),
            options,
            contents: Contents::new(),
            file_hash,
        };
        let parsed = job.parse(self.controller.snapshot(), &self.environment);
        Ok(self.first_attempt(job, parsed))
    }

    pub fn set_gate(&mut self, tenant: &str, action: GateAction) -> Result<(), SetGateError> {
        if self.is_paused {
            return Err(SetGateError::Paused);
        }
        let result = match action {
            GateAction::Gate => self.controller.gate(tenant),
            GateAction::Ungate => self.controller.ungate(tenant),
        };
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
        for missing in self.controller.refresh() {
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
        self.apply_rule_file();
    }

    /// Gives when [`Reconciler::poll`] next has something to do. Call it after every other call,
    /// with the time at which that ended: the delay before a retry counts from here.
    pub fn schedule(&mut self, now: Time) -> Time {
        let is_done =
            self.pending.is_empty() && !self.lacks_resources && self.controller.is_saved();
        let retry_at = if is_done {
            self.retry_timer.reset();
            Time::NEVER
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
        let is_retry_due = self.retry_timer.fire(now);
        if is_retry_due {
            self.retry();
        }
        has_changed || is_retry_due
    }
}

fn lacks_resources(snapshot: &Snapshot) -> bool {
    let chains = snapshot.tenants.iter().flat_map(|tenant| &tenant.chain);
    let mut policies = snapshot.platform.iter().chain(chains);
    snapshot.pools.iter().any(|pool| pool.waiting_for.is_some())
        || policies.any(|policy| policy.program.is_none())
}
