//! The life of the process: restore, bind, serve, and end by a signal or a takeover.

use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context;
use arc_swap::ArcSwap;
use hashbrown::HashMap;
use namegate_core::client::Transport;
use namegate_core::diagnostic::Diagnostic;
use namegate_core::snapshot::Snapshot;
use namegate_core::state::CorruptState;
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, oneshot, watch};

use crate::control::hosts::{self, Hosts};
use crate::control::{self, Control, StateDir, Summary, Uploads};
use crate::health::{self, Health};
use crate::settings::{Settings, millis};
use crate::sockets::{self, Sockets};
use crate::takeover::{self, Predecessor};
use crate::telemetry::dnstap::Dnstap;
use crate::telemetry::{Subscription, Tap};
use crate::tls::Certificates;
use crate::worker::{self, Command, Permits};
use crate::{admin, clock};

/// What all threads can reach.
pub struct Shared {
    pub settings: Arc<Settings>,
    pub snapshot: ArcSwap<Snapshot>,
    pub workers: Vec<worker::Handle>,
    /// Set once the retained state has been found whole.
    pub sockets: OnceLock<Sockets>,
    pub control: control::Handle,
    pub summary: Mutex<Summary>,
    pub uploads: Uploads,
    pub hosts: Arc<Hosts>,
    pub health: Health,
    pub permits: Arc<Permits>,
    pub tap: Arc<Tap>,
    pub dnstap: Option<Arc<Dnstap>>,
    pub certificates: Option<Arc<Certificates>>,
    /// Shared, so that a session ticket from one worker is good with all.
    pub tls_configs: HashMap<Transport, Arc<rustls::ServerConfig>>,
    pub admin_open: watch::Sender<bool>,
    pub started_at: String,
    /// The main thread's, where HTTP, probes and signals run.
    pub runtime: tokio::runtime::Handle,
}

pub enum StartError {
    /// The retained state is incomplete.
    Damaged(CorruptState),
    /// Nothing is retained, and `rules` cannot be applied.
    BadRules(Vec<Diagnostic>),
    BadCertificate(anyhow::Error),
    Other(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for StartError {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

pub struct Node {
    pub shared: Arc<Shared>,
    lock: OwnedFd,
    signals: [Signal; 3],
    metrics: Option<tokio::task::AbortHandle>,
    _dnstap: Option<Subscription>,
}

impl Node {
    /// When it returns, the rules are installed and every socket is served.
    pub async fn start(settings: Settings, takes_over: bool) -> Result<Self, StartError> {
        // Caught from the start, since by default a SIGHUP would end the process.
        let signals = [
            signal(SignalKind::hangup())?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        ];
        let certificates = settings
            .tls
            .as_ref()
            .map(Certificates::load)
            .transpose()
            .map_err(StartError::BadCertificate)?;
        let (mut predecessor, mut inherited) = if takes_over {
            Predecessor::find(&settings)?
        } else {
            None
        }
        .unzip();
        let inherited = inherited.get_or_insert_default();
        let lock = match sockets::take(inherited, takeover::LOCK).pop() {
            Some(lock) => lock,
            None => StateDir(settings.state_dir.clone()).lock()?.into(),
        };
        let (control_handle, inbox) = control::channel();
        let (shared, command_queues) = share(settings, certificates.map(Arc::new), control_handle)?;

        let ledger = predecessor
            .as_ref()
            .map(|predecessor| predecessor.ledger.clone());
        let ((restored, restoring), (workers_run, workers_started)) =
            (oneshot::channel(), std::sync::mpsc::channel());
        let for_thread = shared.clone();
        std::thread::Builder::new()
            .name("control".into())
            .spawn(move || match restore(for_thread, &inbox, ledger) {
                Ok(control) => {
                    let _ = restored.send(Ok(()));
                    workers_started
                        .recv()
                        .into_iter()
                        .zip([(control, inbox)])
                        .for_each(|((), (control, inbox))| control.serve(inbox));
                }
                Err(error) => _ = restored.send(Err(error)),
            })?;
        restoring.await??;

        let opened = Sockets::open(&shared.settings, inherited)?;
        inherited.clear();
        let sockets = shared.sockets.get_or_init(|| opened);
        predecessor
            .as_mut()
            .map(Predecessor::ask_to_serve)
            .transpose()?;
        for (index, commands) in command_queues.into_iter().enumerate() {
            worker::spawn(shared.clone(), index, &sockets.listeners, commands)
                .context("a worker did not start")?;
        }
        let dnstap = shared
            .dnstap
            .clone()
            .and_then(|dnstap| shared.tap.subscribe(dnstap));
        let _ = workers_run.send(());
        shared.health.start();
        if let Some(predecessor) = predecessor {
            let _ = sd_notify::notify(&[NotifyState::MainPid(std::process::id())]);
            predecessor.see_off().await?;
            shared
                .control
                .run(false, |control| {
                    (control.is_frozen = false, control.apply_file())
                })
                .await;
        }
        let metrics = open_doors(&shared, sockets).await?;
        let _ = sd_notify::notify(&[NotifyState::Ready]);
        Ok(Self {
            shared,
            lock,
            signals,
            metrics,
            _dnstap: dnstap,
        })
    }

    /// Serves until it is told to stop or is replaced.
    pub async fn serve(mut self) -> anyhow::Result<()> {
        let (shared, [hangup, terminate, interrupt]) = (&self.shared, &mut self.signals);
        let listener = tokio::net::UnixListener::from_std(
            shared
                .sockets
                .get()
                .context("no sockets")?
                .takeover
                .try_clone()?,
        )?;
        let mut successor = std::pin::pin!(takeover::await_successor(
            shared.clone(),
            listener,
            self.lock.try_clone()?
        ));
        let link = loop {
            tokio::select! {
                _ = hangup.recv() => drop(tokio::spawn(reload(shared.clone()))),
                _ = terminate.recv() => break None,
                _ = interrupt.recv() => break None,
                link = &mut successor => break Some(link),
            }
        };
        let mut limit = millis(shared.settings.shutdown.timeout_ms);
        if link.is_some() {
            // The successor answers /servingz now, and this process must not turn it off for both.
            self.metrics.inspect(|task| task.abort());
            limit = limit.min(takeover::DRAIN_LIMIT);
            tracing::info!("the successor serves; draining");
        } else {
            let _ = sd_notify::notify(&[NotifyState::Stopping]);
            shared.health.drain();
            tracing::info!("draining");
            tokio::time::sleep(millis(shared.settings.shutdown.delay_ms)).await;
        }
        shared.health.stop_probing();
        drain(shared, limit).await;
        if link.is_none() {
            // An apply that is under way gets a moment to end, and to be acknowledged.
            let _ = tokio::time::timeout(
                Duration::from_secs(2),
                shared.control.run(true, |control| {
                    (control.is_frozen = true, control.controller.save())
                }),
            )
            .await;
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        shared.dnstap.as_ref().inspect(|dnstap| dnstap.stop());
        tracing::info!("stopped");
        // The successor takes the end of this stream as the end of this process.
        std::mem::forget(link);
        Ok(())
    }
}

fn share(
    settings: Settings,
    certificates: Option<Arc<Certificates>>,
    control: control::Handle,
) -> anyhow::Result<(Arc<Shared>, Vec<mpsc::UnboundedReceiver<Command>>)> {
    let settings = Arc::new(settings);
    let hard_limit = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: hard_limit,
            maximum: hard_limit,
        },
    );
    let queues = (0..settings.workers).map(|_| mpsc::unbounded_channel());
    let handle = |commands| worker::Handle {
        commands,
        stats: Arc::default(),
        edge: Arc::default(),
    };
    let (workers, command_queues) = queues
        .map(|(commands, queue)| (handle(commands), queue))
        .unzip();
    let mut tls_configs = HashMap::new();
    for (certificates, transport) in certificates.iter().flat_map(|it| {
        [Transport::Doq, Transport::Dot, Transport::Doh].map(|transport| (it, transport))
    }) {
        tls_configs.insert(transport, Arc::new(certificates.server_config(transport)?));
    }
    let shared = Shared {
        snapshot: ArcSwap::default(),
        workers,
        sockets: OnceLock::new(),
        control,
        summary: Mutex::default(),
        uploads: Uploads::default(),
        hosts: Arc::new(Hosts::new(settings.clone())),
        health: Health::new(
            settings
                .listen
                .iter()
                .map(|listen| listen.protocols.len())
                .sum(),
        ),
        permits: Arc::new(Permits::new(
            &settings.limits,
            getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX),
        )),
        tap: Arc::default(),
        dnstap: settings
            .dnstap
            .clone()
            .map(Dnstap::start)
            .transpose()?
            .map(Arc::new),
        certificates,
        tls_configs,
        admin_open: watch::Sender::new(true),
        started_at: clock::timestamp(),
        runtime: tokio::runtime::Handle::current(),
        settings,
    };
    Ok((Arc::new(shared), command_queues))
}

/// Runs on the control thread, before any socket is bound. `inherited` holds a predecessor's gates.
fn restore(
    shared: Arc<Shared>,
    inbox: &control::Inbox,
    inherited: Option<namegate_core::state::GateTable>,
) -> Result<Control, StartError> {
    let mut control = Control::restore(shared, inbox)?.map_err(StartError::Damaged)?;
    control.is_frozen = inherited.is_some();
    inherited
        .into_iter()
        .for_each(|ledger| control.controller.inherit(ledger));
    control.refresh();
    let report = if control.is_frozen {
        None
    } else {
        control.apply_file()
    };
    control.summarise();
    match report {
        Some(report) if control.controller.snapshot().digest.is_none() => {
            Err(StartError::BadRules(report.errors))
        }
        _ => Ok(control),
    }
}

/// Starts all that waits until this process is alone on its sockets. Gives the metrics server's task.
async fn open_doors(
    shared: &Arc<Shared>,
    sockets: &Sockets,
) -> anyhow::Result<Option<tokio::task::AbortHandle>> {
    shared
        .workers
        .iter()
        .for_each(|worker| _ = worker.commands.send(Command::OpenQuic));
    for (index, listener) in sockets.listeners.iter().enumerate() {
        let (transport, address) = (listener.transport, listener.address);
        tokio::spawn(health::probe_listener(
            shared.clone(),
            index,
            transport,
            address,
            listener.proxy_from.is_some(),
        ));
        tracing::info!(protocol = %transport, %address, "listening");
    }
    tokio::spawn(keep_house(shared.clone()));
    // Requests wait in the sockets' queues meanwhile, so a load balancer never sees a healthy node as starting.
    shared.health.settled().await;
    tokio::spawn(admin::serve_admin(
        shared.clone(),
        tokio::net::UnixListener::from_std(sockets.admin.try_clone()?)?,
    ));
    let metrics = sockets
        .metrics
        .as_ref()
        .map(|socket| tokio::net::TcpListener::from_std(socket.try_clone()?.into()))
        .transpose()?;
    Ok(metrics.map(|listener| {
        tokio::spawn(admin::serve_metrics(shared.clone(), listener)).abort_handle()
    }))
}

async fn keep_house(shared: Arc<Shared>) {
    loop {
        tokio::time::sleep(hosts::REFRESH_INTERVAL).await;
        shared.uploads.expire();
        let names = hosts::names_in(&shared.snapshot.load().rules);
        if shared.hosts.look_up(names).await {
            shared.control.run(false, Control::refresh).await;
        }
    }
}

async fn reload(shared: Arc<Shared>) {
    let reloading = NotifyState::monotonic_usec_now().map(|now| [NotifyState::Reloading, now]);
    let _ = reloading.and_then(|states| sd_notify::notify(&states));
    if let Some((certificates, settings)) = shared
        .certificates
        .as_ref()
        .zip(shared.settings.tls.as_ref())
    {
        match certificates.reload(settings) {
            Ok(()) => tracing::info!("certificates reloaded"),
            Err(error) => {
                tracing::error!(error = %format!("{error:#}"), "certificates not reloaded; the old ones serve")
            }
        }
    }
    let reread = |control: &mut Control| {
        let tried = control.apply_file().is_some();
        control.refresh();
        tried
    };
    let tried = loop {
        match shared.control.change(true, reread).await {
            Some(tried) => break tried,
            // If the takeover fails, this process still owes the reload.
            None => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    };
    tracing::info!(
        rule_file_changed = tried,
        "reloaded; new settings need `run --takeover`"
    );
    let _ = sd_notify::notify(&[NotifyState::Ready]);
}

async fn drain(shared: &Shared, limit: Duration) {
    let requests = shared.workers.iter().map(|worker| {
        let (done, drained) = oneshot::channel();
        let _ = worker.commands.send(Command::Drain(limit, done));
        drained
    });
    for drained in requests.collect::<Vec<_>>() {
        let _ = tokio::time::timeout(limit + Duration::from_millis(200), drained).await;
    }
}
