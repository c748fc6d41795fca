//! The control thread. It alone changes what serves, one request at a time and off the query path.

mod disk;
mod handle;
mod live;
mod offline;
mod resources;
mod source;
mod uploads;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use namegate_core::diagnostic::Diagnostic;
use namegate_core::rules::ParsedRules;
use namegate_core::state::GateTable;
use namegate_core::state::{
    ApplyOutcome, Controller, CorruptState, Fingerprint, Gate, Options, Report,
};
use namegate_core::time::back_off;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::disk::StateDir;
use self::handle::Inbox;
pub use self::handle::{ControlHandle, GateReport};
use self::live::Live;
pub use self::offline::{Checked, Offline};
use self::resources::Gatherer;
pub use self::source::{Bundle, Found, MAX_FILE_BYTES, Source, read_text};
use self::source::{Contents, Watcher};
pub use self::uploads::Uploads;
use crate::active_rules::ActiveRules;
use crate::clock;
use crate::health::Health;
use crate::resolver::Resolver;
use crate::settings::Settings;
use crate::worker::Workers;
use namegate_sandbox::ModuleCache;
use namegate_sandbox::compile::Compiler;

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
const WATCH_INTERVAL: Duration = Duration::from_millis(500);
/// Freed memory goes back to the system once applies have paused this long.
const TIDY_AFTER: Duration = Duration::from_millis(100);

/// A change to the rules.
#[derive(Clone)]
pub enum Change {
    Pushed(Arc<Bundle>),
    /// One tenant's table; `None` removes the tenant.
    Tenant {
        name: String,
        text: Option<String>,
    },
    /// The settings' `rules`, as it was read. What it names is read again at each try.
    File {
        path: PathBuf,
        text: String,
    },
}

#[derive(Clone, Debug, Deserialize, JsonSchema, Serialize)]
pub struct LastApply {
    pub at: String,
    pub source: String,
    pub outcome: ApplyOutcome,
    pub errors: Vec<Diagnostic>,
}

/// What the control thread last did, for `status` and metrics, which must not wait for it.
#[derive(Clone, Default)]
pub struct Summary {
    pub last_apply: Option<LastApply>,
    pub gates: Vec<Gate>,
    pub is_saved: bool,
    pub is_retrying: bool,
    pub outcomes: [u64; 6],
    pub applied_at: Option<std::time::SystemTime>,
}

/// A failed change that may yet work.
struct Pending {
    change: Change,
    contents: Contents,
    options: Options,
    /// Set if this is the settings' `rules`.
    fingerprint: Option<Fingerprint>,
}

pub struct Control {
    pub(crate) controller: Controller<StateDir, Live>,
    shared: Arc<ControlContext>,
    summary: Arc<Mutex<Summary>>,
    pending: Option<Pending>,
    /// The active rules lack a key or an address.
    is_incomplete: bool,
    retries: u32,
    retry_at: Option<Instant>,
    watcher: Watcher,
    /// The sockets and the state belong to a successor, or still to a predecessor.
    pub(crate) is_frozen: bool,
}

/// What the control thread is given.
pub(crate) struct ControlContext {
    pub settings: Arc<Settings>,
    pub rules: ActiveRules,
    pub workers: Workers,
    pub health: Arc<Health>,
    pub uploads: Arc<Uploads>,
    pub resolver: Arc<Resolver>,
    /// Where host names are looked up.
    pub runtime: tokio::runtime::Handle,
}

pub(crate) enum RestoreError {
    Corrupt(CorruptState),
    /// Nothing is retained, and `rules` cannot be applied.
    BadRules(Vec<Diagnostic>),
    Other(anyhow::Error),
}

/// A control thread that has restored the rules, and waits for the workers to start.
pub(crate) struct Restored {
    handle: ControlHandle,
    go: std::sync::mpsc::Sender<()>,
}

impl Restored {
    pub fn serve(self) -> ControlHandle {
        let _ = self.go.send(());
        self.handle
    }
}

/// Starts the control thread. With `inherited` gates, it applies nothing until the takeover is finished.
pub(crate) async fn restore(
    context: ControlContext,
    inherited: Option<GateTable>,
) -> Result<Restored, RestoreError> {
    let summary = Arc::<Mutex<Summary>>::default();
    let (handle, inbox) = handle::channel(summary.clone());
    let (done, restored) = tokio::sync::oneshot::channel();
    let (go, workers_started) = std::sync::mpsc::channel();
    let thread = std::thread::Builder::new()
        .name("control".into())
        .spawn(move || {
            match Control::start(Arc::new(context), summary, &inbox, inherited) {
                Ok(control) => {
                    let _ = done.send(Ok(()));
                    // The sender is dropped if start-up fails after the restore.
                    if workers_started.recv().is_ok() {
                        control.serve(inbox);
                    }
                }
                Err(error) => {
                    let _ = done.send(Err(error));
                }
            }
        });
    thread.map_err(|error| RestoreError::Other(error.into()))?;
    restored.await.expect("a panic ends the process")?;
    Ok(Restored { handle, go })
}

impl Control {
    fn start(
        context: Arc<ControlContext>,
        summary: Arc<Mutex<Summary>>,
        inbox: &Inbox,
        inherited: Option<GateTable>,
    ) -> Result<Self, RestoreError> {
        let mut control = Self::restore(context, summary, inbox)
            .map_err(RestoreError::Other)?
            .map_err(RestoreError::Corrupt)?;
        control.is_frozen = inherited.is_some();
        if let Some(gates) = inherited {
            control.controller.inherit(gates);
        }
        control.refresh();
        let report = if control.is_frozen {
            None
        } else {
            control.apply_file()
        };
        control.summarise();
        match report {
            Some(report) if control.controller.snapshot().digest.is_none() => {
                Err(RestoreError::BadRules(report.errors))
            }
            _ => Ok(control),
        }
    }

    /// Reads the state directory, and writes nothing to it.
    fn restore(
        shared: Arc<ControlContext>,
        summary: Arc<Mutex<Summary>>,
        inbox: &Inbox,
    ) -> anyhow::Result<Result<Self, CorruptState>> {
        let settings = shared.settings.clone();
        let library = ModuleCache::new(Compiler::new(
            crate::sys::own_program(),
            Some(settings.state_dir.join(disk::COMPILED)),
        ))?;
        let mut gatherer = Gatherer::new(library, Some(settings.clone()));
        gatherer.hosts = Some((shared.resolver.clone(), shared.runtime.clone()));
        let live = Live {
            gatherer,
            shared: shared.clone(),
            waiting: inbox.waiting.clone(),
        };
        let controller = Controller::restore(
            StateDir(settings.state_dir.clone()),
            live,
            (settings.limits.cache_mb.0 as usize) << 20,
        );
        Ok(controller.map(|controller| {
            let _ = disk::private_directory(&settings.state_dir.join(disk::COMPILED));
            let watcher = Watcher::default();
            Self {
                controller,
                shared,
                summary,
                pending: None,
                is_incomplete: false,
                retries: 0,
                retry_at: None,
                watcher,
                is_frozen: false,
            }
        }))
    }

    /// Call it once the workers run.
    fn serve(mut self, inbox: Inbox) {
        let mut tidy_at = Some(Instant::now());
        loop {
            self.summarise();
            let watch_at = self
                .shared
                .settings
                .watch
                .then(|| Instant::now() + WATCH_INTERVAL);
            let wake_at = [self.retry_at.filter(|_| !self.is_frozen), watch_at, tidy_at]
                .into_iter()
                .flatten()
                .min();
            let wait = wake_at.map_or(Duration::from_secs(3600), |at| {
                at.saturating_duration_since(Instant::now())
            });
            if let Ok(job) = inbox.jobs.recv_timeout(wait) {
                job(&mut self);
                tidy_at = Some(Instant::now() + TIDY_AFTER);
            } else if tidy_at.take_if(|at| *at <= Instant::now()).is_some() {
                crate::sys::release_free_memory();
            }
            if self.is_frozen {
                continue;
            }
            if self.shared.settings.watch && self.watcher.has_changed() {
                self.apply_file();
                tidy_at = Some(Instant::now() + TIDY_AFTER);
            }
            if self.retry_at.take_if(|at| *at <= Instant::now()).is_some() {
                self.retry();
            }
        }
    }

    /// Serves the active rules with keys and addresses as they are now.
    pub fn refresh(&mut self) {
        for problem in self.controller.refresh() {
            tracing::warn!(cause = %problem.cause, fix = %problem.fix, "the rules in service lack something");
        }
        let snapshot = self.controller.snapshot();
        let policies = snapshot
            .platform
            .iter()
            .chain(snapshot.tenants.iter().flat_map(|tenant| &tenant.chain));
        self.is_incomplete =
            snapshot.pools.iter().any(|pool| pool.waiting_for.is_some()) || { policies }
                .any(|it| it.program.is_none());
    }

    /// Applies the settings' `rules`, if it or a file that it names has changed since it was last tried.
    pub fn apply_file(&mut self) -> Option<Report> {
        let path = self.shared.settings.rules.clone()?;
        self.watcher.restamp(&path);
        let Source {
            bundle,
            contents,
            draft,
        } = match Source::read(&path) {
            Ok(source) => source,
            Err(diagnostics) => {
                return Some(self.attempt(
                    &path.display().to_string(),
                    Err(diagnostics),
                    &Contents::new(),
                    Options::default(),
                ));
            }
        };
        self.watcher.follow(&path, &bundle);
        let fingerprint = bundle.fingerprint();
        if self
            .pending
            .as_ref()
            .is_some_and(|pending| pending.fingerprint == Some(fingerprint))
        {
            return None;
        }
        if self.has_tried(&bundle, fingerprint) {
            for file in bundle.missing() {
                tracing::warn!(file = %namegate_core::diagnostic::printable(file), "the rules name a file that is missing; its retained copy serves, and changes to other files wait for it");
            }
            // The file was put back, so what it held in between is no longer wanted.
            self.pending
                .take_if(|pending| pending.fingerprint.is_some());
            return None;
        }
        let change = Change::File {
            path,
            text: bundle.text,
        };
        Some(self.first_attempt(
            &bundle.name,
            draft,
            Pending {
                change,
                contents,
                options: Options::default(),
                fingerprint: Some(fingerprint),
            },
        ))
    }

    /// A file that has gone is no change: the state directory has its own copy.
    fn has_tried(&self, bundle: &Bundle, now: Fingerprint) -> bool {
        let is_same = |tried: Fingerprint| {
            now.text == tried.text
                && (now.files == tried.files || bundle.missing().next().is_some())
        };
        self.controller.snapshot().digest.is_some()
            && self.controller.ledger().tried.is_some_and(is_same)
    }

    /// Pushing the settings' own `rules` is a try of it. Otherwise the next restart would undo later pushes with it.
    fn fingerprint_if_first_try(&self, pushed: &Bundle) -> Option<Fingerprint> {
        let path = self.shared.settings.rules.as_ref()?;
        let text = read_text(path).ok().filter(|text| *text == pushed.text)?;
        let fingerprint = Some(pushed.fingerprint()).filter(|now| !self.has_tried(pushed, *now))?;
        (Source::from_text(path, text).bundle.fingerprint() == fingerprint).then_some(fingerprint)
    }

    pub fn apply(&mut self, change: Change, options: Options) -> Report {
        let fingerprint = match &change {
            Change::Pushed(bundle) => self.fingerprint_if_first_try(bundle),
            _ => None,
        };
        let mut pending = Pending {
            change,
            contents: Contents::new(),
            options,
            fingerprint,
        };
        let (source, draft) = self.draft(&mut pending);
        self.first_attempt(&source, draft, pending)
    }

    fn draft(&self, pending: &mut Pending) -> (String, Result<ParsedRules, Vec<Diagnostic>>) {
        let (source, draft) = match &pending.change {
            Change::Pushed(bundle) => (bundle.name.clone(), bundle.draft()),
            Change::Tenant { name, .. } if self.controller.snapshot().digest.is_none() => {
                let source = format!("tenant {name}");
                let problem = Diagnostic::new(
                    &source,
                    0,
                    "there is no rule set to change",
                    "apply a whole one first",
                );
                (source, Err(vec![problem]))
            }
            Change::Tenant { name, text } => (
                format!("tenant {name}"),
                ParsedRules::with_tenant(&self.controller.snapshot().rules, name, text.as_deref()),
            ),
            Change::File { path, text } => {
                let Source {
                    bundle,
                    contents,
                    draft,
                } = Source::from_text(path, text.clone());
                (pending.contents, pending.fingerprint) = (contents, Some(bundle.fingerprint()));
                (bundle.name, draft)
            }
        };
        let named = draft.iter().flat_map(|draft| draft.rules.files());
        pending
            .contents
            .extend(named.filter_map(|digest| Some((digest, self.shared.uploads.get(&digest)?))));
        (source, draft)
    }

    fn first_attempt(
        &mut self,
        source: &str,
        draft: Result<ParsedRules, Vec<Diagnostic>>,
        pending: Pending,
    ) -> Report {
        if draft.is_err() || pending.options.dry_run {
            return self.attempt(source, draft, &pending.contents, pending.options);
        }
        // Were this change made first, a crash could leave the file untried, and a restart would undo the change with it.
        let tried = self.controller.ledger().tried;
        self.controller.mark_tried(
            self.pending
                .as_ref()
                .and_then(|replaced| replaced.fingerprint)
                .or(tried),
        );
        let report = self.attempt(source, draft, &pending.contents, pending.options);
        if matches!(report.outcome, ApplyOutcome::Stale | ApplyOutcome::Conflict) {
            self.controller.mark_tried(tried);
            if !matches!(pending.change, Change::File { .. }) {
                return report;
            }
        } else {
            (self.pending, self.retries, self.retry_at) = (None, 0, None);
        }
        self.conclude(pending, &report);
        report
    }

    fn conclude(&mut self, pending: Pending, report: &Report) {
        if report.retrying {
            self.pending = Some(Pending {
                options: Options {
                    is_retry: true,
                    ..pending.options
                },
                ..pending
            });
        } else if pending.fingerprint.is_some() {
            self.controller.mark_tried(pending.fingerprint);
        }
    }

    fn attempt(
        &mut self,
        source: &str,
        draft: Result<ParsedRules, Vec<Diagnostic>>,
        contents: &Contents,
        options: Options,
    ) -> Report {
        // What a failed or dry apply compiled stays until the next one, which most likely needs it.
        let candidate = draft
            .as_ref()
            .map(|draft| draft.rules.clone())
            .unwrap_or_default();
        let report = self
            .controller
            .apply(draft, &|digest| contents.get(digest).cloned(), options);
        let active = self.controller.snapshot().rules.clone();
        let is_active = report.outcome.is_success() && !options.dry_run;
        let kept = [&*active, &candidate];
        self.controller
            .runtime
            .gatherer
            .keep_only(&kept[..if is_active { 1 } else { 2 }]);
        if is_active {
            self.is_incomplete = false;
            self.shared.uploads.forget(contents.keys());
        }
        if !options.dry_run {
            self.record(source, &report);
        }
        report
    }

    fn record(&self, source: &str, report: &Report) {
        let Report {
            outcome,
            version,
            digest,
            errors,
            ..
        } = report;
        let source = namegate_core::diagnostic::printable(source);
        if outcome.is_success() {
            tracing::info!(%source, %outcome, version, digest = %digest.unwrap_or_default(), "rules applied");
        } else {
            tracing::error!(%source, %outcome, gated = report.gated.len(), retrying = report.retrying, "rules not applied");
        }
        for Diagnostic {
            file,
            line,
            cause,
            fix,
            ..
        } in errors.iter().take(20)
        {
            tracing::error!(%file, line, %cause, %fix, "mistake in the rules");
        }
        report
            .warnings
            .iter()
            .take(20)
            .filter(|_| *outcome == ApplyOutcome::Applied)
            .for_each(|warning| tracing::warn!("{warning}"));
        let mut summary = self.summary.lock();
        summary.outcomes[*outcome as usize] += 1;
        summary.applied_at = (*outcome == ApplyOutcome::Applied)
            .then(std::time::SystemTime::now)
            .or(summary.applied_at);
        summary.last_apply = Some(LastApply {
            at: clock::timestamp(),
            source,
            outcome: *outcome,
            errors: errors.clone(),
        });
    }

    fn retry(&mut self) {
        self.retries += 1;
        self.controller.save();
        if let Some(mut pending) = self.pending.take() {
            let (source, draft) = self.draft(&mut pending);
            let report = self.attempt(&source, draft, &pending.contents, pending.options);
            self.conclude(pending, &report);
        }
        if self.is_incomplete {
            self.refresh();
        }
    }

    /// Publishes how things stand, and schedules a retry if anything is left undone.
    pub(crate) fn summarise(&mut self) {
        if self.pending.is_none() && !self.is_incomplete && self.controller.is_saved() {
            (self.retries, self.retry_at) = (0, None);
        } else if self.retry_at.is_none() {
            // Jitter keeps nodes that failed together from retrying together.
            self.retry_at = Some(
                Instant::now()
                    + back_off(FIRST_RETRY, self.retries, LONGEST_RETRY)
                        .mul_f64(0.5 + fastrand::f64() / 2.0),
            );
        }
        let mut summary = self.summary.lock();
        summary.gates = self.controller.ledger().gates().take(1000).collect();
        (summary.is_saved, summary.is_retrying) =
            (self.controller.is_saved(), self.pending.is_some());
    }
}
