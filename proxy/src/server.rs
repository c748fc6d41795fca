//! The life of the process: it builds every part, gives each what it needs, serves, and ends by a
//! signal or a takeover.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use namegate_core::diagnostic::Diagnostic;
use namegate_core::reconcile::{Paused, RuleFileState, Start};
use namegate_core::state::CorruptState;
use sd_notify::NotifyState;
use tokio::net::{TcpListener, UnixListener};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::active_rules::ActiveRules;
use crate::admin::{self, AdminState};
use crate::budget::Budget;
use crate::clock;
use crate::control::{self, ControlContext, ControlHandle, RestoreError, StateDir, Uploads};
use crate::fleet::{Node, NodeContext, Trust};
use crate::health::Health;
use crate::resolver::{self, Resolver};
use crate::settings::{Settings, millis};
use crate::sockets::{self, Inheritance, Sockets};
use crate::telemetry::{QueryLogs, Tap, Traffic};
use crate::tls::Certificates;
use crate::upgrade::{self, Handover, OldProcess, Service};
use crate::worker::{Permits, WorkerContext, Workers};

/// At shutdown, an apply that is under way gets this long to end.
const LAST_APPLY_LIMIT: Duration = Duration::from_secs(2);

pub enum StartError {
    /// The retained state is incomplete.
    Corrupt(CorruptState),
    /// Nothing is retained, and `rules` has a mistake.
    BadRules(Vec<Diagnostic>),
    BadCertificate(anyhow::Error),
    BadTrust(Diagnostic),
    Other(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for StartError {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

impl From<RestoreError> for StartError {
    fn from(error: RestoreError) -> Self {
        match error {
            RestoreError::Corrupt(state) => Self::Corrupt(state),
            RestoreError::BadRules(diagnostics) => Self::BadRules(diagnostics),
            RestoreError::Other(error) => Self::Other(error),
        }
    }
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum StartMode {
    Fresh,
    /// It replaces the running process, if there is one.
    Takeover,
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum End {
    /// By a signal.
    Stopped,
    /// By a takeover.
    Replaced,
}

pub struct Server {
    settings: Arc<Settings>,
    signals: Signals,
    certificates: Option<Arc<Certificates>>,
    workers: Workers,
    health: Arc<Health>,
    control: ControlHandle,
    fleet: Option<Node>,
    handover: Handover,
    metrics: Vec<AbortOnDropHandle<()>>,
    query_logs: Arc<QueryLogs>,
}

struct Signals {
    hangup: Signal,
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    async fn has_unread_stop(&mut self) -> bool {
        tokio::select! {
            biased;
            _ = self.terminate.recv() => true,
            _ = self.interrupt.recv() => true,
            () = std::future::ready(()) => false,
        }
    }
}

impl Server {
    /// When it returns, the rules are installed and every socket is served.
    pub async fn start(settings: Settings, mode: StartMode) -> Result<Self, StartError> {
        // Caught from the start, since by default a SIGHUP would end the process.
        let signals = Signals {
            hangup: signal(SignalKind::hangup())?,
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        };
        let settings = Arc::new(settings);
        let certificates = settings.tls.as_ref().map(Certificates::load).transpose();
        let certificates = certificates
            .map_err(StartError::BadCertificate)?
            .map(Arc::new);
        warn_if_out_of_date(certificates.as_deref());
        let trust = settings.fleet.as_ref().map(|it| Trust::load(&it.trust));
        let trust = trust.transpose().map_err(StartError::BadTrust)?;
        let (mut old_process, inherited) = match mode {
            StartMode::Takeover => OldProcess::find(&settings)?.unzip(),
            StartMode::Fresh => (None, None),
        };
        let mut inherited = inherited.unwrap_or_default();
        let lock = lock_state(&settings, &mut inherited)?;

        let rules = ActiveRules::default();
        let budget = Budget::of_this_process(&settings);
        budget.log();
        let permits = Arc::new(Permits::new(&settings.limits, &budget));
        let (workers, unstarted_workers) = Workers::new(settings.workers);
        let listeners = settings.listen.iter().map(|listen| listen.protocols.len());
        let health = Arc::new(Health::new(listeners.sum(), workers.clone(), &budget));
        let uploads = Arc::<Uploads>::default();
        let resolver = Arc::new(Resolver::new(settings.clone()));
        let query_logs = Arc::new(QueryLogs::start(&settings)?);
        let tap = Arc::new(Tap::new(query_logs.wants_all_queries()));
        let traffic = Arc::new(Traffic::new(clock::now()));
        let started_at = clock::timestamp();

        // No socket is bound until the retained state has been found whole.
        let control_context = ControlContext {
            settings: settings.clone(),
            rules: rules.clone(),
            workers: workers.clone(),
            health: health.clone(),
            uploads: uploads.clone(),
            resolver: resolver.clone(),
            runtime: tokio::runtime::Handle::current(),
        };
        let start = match &old_process {
            Some(old_process) => Start::Takeover(old_process.gates().clone()),
            None => Start::Fresh,
        };
        let restored = control::restore(control_context, start).await?;
        if let Some(old_process) = &old_process {
            old_process.check_replacement(&Service::new(&rules.load(), certificates.as_deref()))?;
        }
        let sockets = Arc::new(Sockets::open(&settings, inherited)?);

        if let Some(old_process) = &mut old_process {
            old_process.ask_to_serve()?;
        }
        let tls_configs = certificates
            .as_ref()
            .map(Certificates::server_configs)
            .transpose()?;
        let worker_context = WorkerContext {
            rules: rules.clone(),
            limits: settings.limits.clone(),
            budget,
            permits: permits.clone(),
            tap: tap.clone(),
            query_logs: query_logs.clone(),
            tls_configs: tls_configs.unwrap_or_default(),
            workers: workers.clone(),
        };
        unstarted_workers.start(worker_context, &sockets.listeners)?;
        let control = restored.serve();
        health.start();
        if let Some(old_process) = old_process {
            let _ = sd_notify::notify(&[NotifyState::MainPid(std::process::id())]);
            old_process.wait_for_exit().await?;
            control.finish_takeover().await;
        }

        // From here this process is alone on its sockets.
        workers.open_quic();
        health.probe_listeners(sockets.configured());
        for listener in sockets.configured() {
            let address = listener.address;
            tracing::info!(protocol = %listener.transport, %address, "listening");
        }
        tokio::spawn(run_maintenance(
            rules.clone(),
            uploads.clone(),
            resolver,
            control.clone(),
        ));
        tokio::spawn(follow_traffic(rules.clone(), traffic.clone()));
        // Requests wait in the sockets' queues meanwhile, so a load balancer never sees a healthy
        // node as starting.
        health.first_probes_done().await;
        let fleet = settings.fleet.clone().zip(trust).map(|(fleet, trust)| {
            let context = NodeContext {
                settings: fleet,
                state_dir: StateDir::new(settings.state_dir.clone()),
                rules: rules.clone(),
                workers: workers.clone(),
                health: health.clone(),
                control: control.clone(),
                uploads: uploads.clone(),
                started_at: started_at.clone(),
            };
            Node::start(context, trust)
        });
        let fleet = fleet.transpose()?;
        let admin_state = Arc::new(AdminState {
            fleet: fleet.as_ref().map(Node::handle),
            rules: rules.clone(),
            workers: workers.clone(),
            health: health.clone(),
            control: control.clone(),
            uploads,
            permits,
            tap,
            traffic,
            query_logs: query_logs.clone(),
            certificates: certificates.clone(),
            sockets: sockets.clone(),
            started_at,
            budget,
        });
        let (admin_open, is_admin_open) = watch::channel(true);
        let metrics = serve_http(admin_state, is_admin_open, &sockets)?;
        let _ = sd_notify::notify(&[NotifyState::Ready]);
        Ok(Self {
            handover: Handover {
                sockets,
                lock,
                control: control.clone(),
                rules,
                certificates: certificates.clone(),
                admin_open,
            },
            settings,
            signals,
            certificates,
            workers,
            health,
            control,
            fleet,
            metrics,
            query_logs,
        })
    }

    /// Serves until it is told to stop or is replaced.
    pub async fn serve(mut self) -> anyhow::Result<End> {
        let new_process = self.wait_for_end().await?;
        let mut limit = millis(self.settings.shutdown.timeout_ms);
        if new_process.is_some() {
            // The new process answers /servingz now, and this one must not turn it off for both.
            self.metrics.clear();
            self.fleet = None;
            limit = limit.min(upgrade::DRAIN_LIMIT);
            tracing::info!("the successor serves; draining");
        } else {
            let _ = sd_notify::notify(&[NotifyState::Stopping]);
            self.health.drain();
            tracing::info!("draining");
            tokio::time::sleep(millis(self.settings.shutdown.delay_ms)).await;
        }
        self.health.stop_probing();
        let leave_fleet = async {
            if let Some(node) = self.fleet.take() {
                node.leave().await;
            }
        };
        tokio::join!(self.workers.drain(limit), leave_fleet);
        if new_process.is_none() {
            let _ = tokio::time::timeout(LAST_APPLY_LIMIT, self.control.pause()).await;
            // The last apply's report gets a moment to leave.
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        self.query_logs.stop().await;
        tracing::info!("stopped");
        // The new process takes the end of this stream as the end of this process.
        let is_replaced = new_process.is_some();
        std::mem::forget(new_process);
        if is_replaced && !self.signals.has_unread_stop().await {
            return Ok(End::Replaced);
        }
        Ok(End::Stopped)
    }

    /// Gives the stream to the process that took over, or nothing after a signal to stop.
    async fn wait_for_end(&mut self) -> anyhow::Result<Option<std::os::unix::net::UnixStream>> {
        let mut takeover = std::pin::pin!(self.handover.wait_for_new_process());
        loop {
            tokio::select! {
                _ = self.signals.hangup.recv() => {
                    self.query_logs.reopen();
                    let certificates = self.certificates.clone();
                    tokio::spawn(reload(certificates, self.control.clone()));
                }
                _ = self.signals.terminate.recv() => return Ok(None),
                _ = self.signals.interrupt.recv() => return Ok(None),
                stream = &mut takeover => return Ok(Some(stream?)),
            }
        }
    }
}

fn lock_state(settings: &Settings, inherited: &mut Inheritance) -> anyhow::Result<OwnedFd> {
    match sockets::take(inherited, upgrade::LOCK).pop() {
        Some(lock) => Ok(lock),
        None => Ok(StateDir::new(settings.state_dir.clone()).lock()?.into()),
    }
}

fn warn_if_out_of_date(certificates: Option<&Certificates>) {
    for (file, why) in certificates.into_iter().flat_map(Certificates::out_of_date) {
        let file = file.display();
        tracing::error!(%file, %why, "clients will refuse a certificate; renew it");
    }
}

/// Gives the tasks that serve the metrics.
fn serve_http(
    state: Arc<AdminState>,
    is_admin_open: watch::Receiver<bool>,
    sockets: &Sockets,
) -> anyhow::Result<Vec<AbortOnDropHandle<()>>> {
    let listener = UnixListener::from_std(sockets.admin.try_clone()?)?;
    tokio::spawn(admin::serve_admin(state.clone(), listener, is_admin_open));
    let mut tasks = Vec::new();
    for (_, socket) in &sockets.metrics {
        let listener = TcpListener::from_std(socket.try_clone()?.into())?;
        let task = tokio::spawn(admin::serve_metrics(state.clone(), listener));
        tasks.push(AbortOnDropHandle::new(task));
    }
    Ok(tasks)
}

/// Forgets old uploads, and follows backends' host names.
async fn run_maintenance(
    rules: ActiveRules,
    uploads: Arc<Uploads>,
    resolver: Arc<Resolver>,
    control: ControlHandle,
) {
    let mut interfaces = resolver::interfaces::Watcher::default();
    loop {
        tokio::time::sleep(resolver::REFRESH_INTERVAL).await;
        uploads.expire();
        let names = resolver::names_in(&rules.load().rules);
        let interfaces_changed = interfaces.has_changed(&rules.load().rules);
        if resolver.look_up(names).await || interfaces_changed {
            control.refresh().await;
        }
    }
}

async fn follow_traffic(rules: ActiveRules, traffic: Arc<Traffic>) {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        traffic.update(&rules.load(), clock::now());
    }
}

async fn reload(certificates: Option<Arc<Certificates>>, control: ControlHandle) {
    if let Ok(now) = NotifyState::monotonic_usec_now() {
        let _ = sd_notify::notify(&[NotifyState::Reloading, now]);
    }
    if let Some(certificates) = &certificates {
        match certificates.reload() {
            Ok(()) => tracing::info!("certificates reloaded"),
            Err(error) => {
                let error = format!("{error:#}");
                tracing::error!(%error, "certificates not reloaded; the old ones serve");
            }
        }
    }
    warn_if_out_of_date(certificates.as_deref());
    let rule_file_changed = loop {
        match control.reload().await {
            Ok(state) => break state == RuleFileState::Changed,
            // If the takeover fails, this process still owes the reload.
            Err(Paused) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    };
    tracing::info!(
        rule_file_changed,
        "reloaded; new settings need `run --takeover`"
    );
    let _ = sd_notify::notify(&[NotifyState::Ready]);
}
