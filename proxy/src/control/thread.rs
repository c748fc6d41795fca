//! The control thread's start and its loop.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use namegate_core::diagnostic::Diagnostic;
use namegate_core::reconcile::{self, Paused, Reconciler, Request, SetGateError, Start};
use namegate_core::state::{Controller, CorruptState, Report};
use namegate_core::time::Time;
use namegate_sandbox::ModuleCache;
use namegate_sandbox::compile::Compiler;
use tokio::sync::oneshot;

use super::disk::StateDir;
use super::early_gates::EarlyGates;
use super::environment::ProcessEnvironment;
use super::handle::{Command, ControlHandle, GateRequest, Inbox, Reply};
use super::publisher::Publisher;
use super::resources::ResourceLoader;
use super::uploads::Uploads;
use crate::active_rules::ActiveRules;
use crate::api::GateReport;
use crate::clock;
use crate::health::Health;
use crate::resolver::Resolver;
use crate::settings::Settings;
use crate::worker::Workers;

/// Freed memory goes back to the system once applies have paused this long.
const RELEASE_MEMORY_AFTER: Duration = Duration::from_millis(100);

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
    workers_started: mpsc::Sender<()>,
}

impl Restored {
    /// Call it once the workers run.
    pub fn serve(self) -> ControlHandle {
        let _ = self.workers_started.send(());
        self.handle
    }
}

/// Starts the control thread, and waits until it has restored the rules.
pub(crate) async fn restore(
    context: ControlContext,
    start: Start,
) -> Result<Restored, RestoreError> {
    let early_gates = Arc::new(EarlyGates::new(
        StateDir::new(context.settings.state_dir.clone()),
        context.rules.clone(),
        context.workers.clone(),
        context.health.clone(),
    ));
    let (inbox, handle) = Inbox::new(early_gates.clone());
    let (report_restored, restored) = oneshot::channel();
    let (workers_started, wait_for_workers) = mpsc::channel();
    let run = move || match ControlThread::start(context, inbox, early_gates, start) {
        Ok(control) => {
            let _ = report_restored.send(Ok(()));
            // The sender is dropped if start-up fails after the restore.
            if wait_for_workers.recv().is_ok() {
                control.run();
            }
        }
        Err(error) => {
            let _ = report_restored.send(Err(error));
        }
    };
    std::thread::Builder::new()
        .name("control".into())
        .spawn(run)
        .map_err(|error| RestoreError::Other(error.into()))?;
    restored.await.expect("a panic ends the process")?;
    Ok(Restored {
        handle,
        workers_started,
    })
}

struct ControlThread {
    reconciler: Reconciler<StateDir, Publisher, ProcessEnvironment>,
    inbox: Inbox,
    early_gates: Arc<EarlyGates>,
}

impl ControlThread {
    fn start(
        context: ControlContext,
        inbox: Inbox,
        early_gates: Arc<EarlyGates>,
        start: Start,
    ) -> Result<Self, RestoreError> {
        let settings = context.settings;
        let directory = StateDir::new(settings.state_dir.clone());
        let compiler = Compiler::new(crate::sys::own_program(), Some(directory.compiled_code()))
            .with_limits(settings.module_limits());
        let modules = ModuleCache::new(compiler).map_err(RestoreError::Other)?;
        let loader = ResourceLoader::new(modules, Some(settings.clone()))
            .with_resolver(context.resolver, context.runtime);
        let publisher = Publisher::new(loader, early_gates.clone(), inbox.urgent_commands());
        let cache_bytes = (settings.limits.cache_mb.0 as usize) << 20;
        let controller = Controller::restore(directory.clone(), publisher, cache_bytes)
            .map_err(RestoreError::Corrupt)?;
        // Not before now, since nothing is written to a directory that is corrupt.
        directory.create_compiled_code();

        let config = reconcile::Config {
            rule_file: settings.rules.clone(),
            watch: settings.watch,
            // A fleet's node may skip versions, so only the publisher can tell what one change takes.
            max_withdrawals: (settings.limits.withdrawals)
                .filter(|_| settings.fleet.is_none())
                .map(|it| it.0.into()),
            kept_rule_sets: settings.history.rule_sets.0 as usize,
            seed: fastrand::u64(..),
        };
        let environment = ProcessEnvironment::new(context.uploads);
        let reconciler = Reconciler::start(controller, environment, config, start)
            .map_err(RestoreError::BadRules)?;
        inbox.set_summary(reconciler.summary());
        Ok(Self {
            reconciler,
            inbox,
            early_gates,
        })
    }

    fn run(mut self) {
        let mut release_memory_at = clock::now();
        loop {
            let now = clock::now();
            let wake_at = self.reconciler.schedule(now).min(release_memory_at);
            let mut has_worked = false;
            match self.inbox.receive(wake_at - now) {
                Ok(command) => {
                    self.execute(command);
                    has_worked = true;
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if self.reconciler.poll(clock::now()) {
                self.settle();
                has_worked = true;
            }
            if has_worked {
                release_memory_at = clock::now() + RELEASE_MEMORY_AFTER;
            } else if release_memory_at <= clock::now() {
                release_memory_at = Time::NEVER;
                crate::sys::release_free_memory();
            }
        }
    }

    fn execute(&mut self, command: Command) {
        match command {
            Command::Apply(request, reply) => self.apply(&request, reply),
            Command::SetGate(request, reply) => {
                let report = self.set_gate(request);
                self.reply(reply, report);
            }
            Command::History(reply) => self.reply(reply, self.reconciler.history()),
            Command::Reload(reply) => {
                let rule_file = self.reconciler.reload();
                self.reply(reply, rule_file);
            }
            Command::Refresh(reply) => {
                self.reconciler.refresh();
                self.reply(reply, ());
            }
            Command::Pause(reply) => {
                let gates = self.reconciler.pause();
                self.reply(reply, gates);
            }
            Command::Nothing(reply) => self.reply(reply, ()),
            Command::Resume(reply) => {
                self.reconciler.resume();
                self.reply(reply, ());
            }
            Command::FinishTakeover(reply) => {
                self.reconciler.finish_takeover();
                self.reply(reply, ());
            }
        }
    }

    /// Also answers the waiting changes that share its commit.
    fn apply(&mut self, request: &Request, reply: Reply<Result<Report, Paused>>) {
        let mut waiting = vec![request];
        waiting.extend(self.inbox.waiting_changes());
        let reports = match self.reconciler.apply_next(&waiting) {
            Ok(reports) => reports,
            Err(paused) => return self.reply(reply, Err(paused)),
        };
        let mut replies = vec![reply];
        while replies.len() < reports.len() {
            match self.inbox.receive(Duration::ZERO) {
                Ok(Command::Apply(_, reply)) => replies.push(reply),
                _ => unreachable!("each report is for a change that was waiting"),
            }
        }
        self.settle();
        for (reply, report) in replies.into_iter().zip(reports) {
            let _ = reply.send(Ok(report));
        }
    }

    fn reply<T>(&self, reply: Reply<T>, result: T) {
        self.settle();
        let _ = reply.send(result);
    }

    /// Call it before a reply, so that a `status` after a command shows that command.
    fn settle(&self) {
        let summary = self.reconciler.summary();
        if summary.is_saved {
            self.early_gates.forget_adopted();
        }
        self.inbox.set_summary(summary);
    }

    fn set_gate(&mut self, request: GateRequest) -> Result<GateReport, SetGateError> {
        let GateRequest {
            tenant,
            action,
            author,
            ticket,
        } = request;
        match self.early_gates.adopt(&ticket) {
            Some(gate) => self.reconciler.adopt_gate(&gate.tenant, gate.id, &author)?,
            None => self.reconciler.set_gate(&tenant, action, &author)?,
        }
        Ok(GateReport {
            tenant,
            gated: self.reconciler.snapshot().gated_names(),
            durable: self.reconciler.summary().is_saved,
        })
    }
}
