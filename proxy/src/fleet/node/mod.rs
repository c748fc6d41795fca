//! A node's side of a fleet. It has a thread of its own, and changes the rules as any other client
//! of the control thread does.
//!
//! Three loops run side by side: one reads the head, one applies the newest, and one reports.

mod apply;
mod heads;
mod report;
mod writer;

use std::sync::Arc;
use std::time::Duration;

use async_nats::{ConnectOptions, Event};
use namegate_core::diagnostic::{Diagnostic, printable};
use namegate_core::digest::Digest;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};

use self::report::QueryCounts;
use super::broker::{Broker, Role, retry_delay};
use super::fetch::FetchError;
use super::head::{Active, Verified};
use super::keys::Trust;
use crate::active_rules::ActiveRules;
use crate::api::FleetMember;
use crate::control::{ControlHandle, StateDir, Uploads};
use crate::health::Health;
use crate::settings;
use crate::worker::Workers;

/// How long the last report may keep a process from ending.
const LAST_REPORT_LIMIT: Duration = Duration::from_millis(500);

pub struct NodeContext {
    pub settings: settings::Fleet,
    pub state_dir: StateDir,
    pub rules: ActiveRules,
    pub workers: Workers,
    pub health: Arc<Health>,
    pub control: ControlHandle,
    pub uploads: Arc<Uploads>,
    pub started_at: String,
}

/// Dropping it ends the thread.
pub struct Node {
    handle: NodeHandle,
    stop: oneshot::Sender<oneshot::Sender<()>>,
}

/// For `status` and the metrics.
#[derive(Clone)]
pub struct NodeHandle(Arc<Member>);

struct Member {
    context: NodeContext,
    /// As its files were when they could last be read.
    trust: Mutex<Trust>,
    /// The newest head that was taken.
    newest: watch::Sender<Option<Verified>>,
    progress: Mutex<Progress>,
    counts: Mutex<QueryCounts>,
    /// Wakes the loop that reports, to look for news.
    changed: Notify,
    /// Has it report even without any.
    report_now: Notify,
    /// Wakes the loop that reads the head.
    read_now: Notify,
}

#[derive(Default)]
struct Progress {
    /// The head that brought the rules in service.
    served: Option<Verified>,
    /// The `signed_at` of the newest head that was applied, or failed to be.
    handled: u64,
    /// In mid-apply the rules show before every worker has them.
    is_applying: bool,
    /// The digest of the broker's head, and why it was not taken.
    refusal: Option<(Digest, Diagnostic)>,
    /// Why the newest head's rules or files are not all here.
    fetch_error: Option<Diagnostic>,
    lacks_chunks: bool,
    is_connected: bool,
    broker_error: Option<Diagnostic>,
    read_error: Option<Diagnostic>,
    bytes_moved: [u64; 2],
}

impl Node {
    /// Call it once this process alone may write to the state directory.
    pub fn start(context: NodeContext, trust: Trust) -> std::io::Result<Self> {
        let member = Arc::new(Member {
            context,
            trust: Mutex::new(trust),
            newest: watch::Sender::new(None),
            progress: Mutex::default(),
            counts: Mutex::default(),
            changed: Notify::new(),
            report_now: Notify::new(),
            read_now: Notify::new(),
        });
        member.restore_heads();
        let handle = NodeHandle(member.clone());
        let (stop, stopped) = oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(2)
            .build()?;
        std::thread::Builder::new()
            .name("fleet".into())
            .spawn(move || runtime.block_on(member.run(stopped)))?;
        Ok(Self { handle, stop })
    }

    pub fn handle(&self) -> NodeHandle {
        self.handle.clone()
    }

    /// Tells the fleet, so that this node does not count as serving until its heartbeats are missed.
    pub async fn leave(self) {
        let (done, is_done) = oneshot::channel();
        let _ = self.stop.send(done);
        let _ = tokio::time::timeout(LAST_REPORT_LIMIT, is_done).await;
    }
}

impl NodeHandle {
    pub fn status(&self) -> FleetMember {
        let member = &self.0;
        let settings = &member.context.settings;
        let newest = member.newest.borrow().clone();
        let head = newest.as_ref().map(|it| &it.head);
        let release = head.map(|head| head.release_for(&settings.node));
        let progress = member.progress.lock();
        let refusal = progress.refusal.as_ref().map(|(_, why)| why);
        let errors = (progress.broker_error.iter())
            .chain(&progress.read_error)
            .chain(refusal)
            .chain(&progress.fetch_error);
        FleetMember {
            name: settings.name.clone(),
            node: settings.node.clone(),
            connected: progress.is_connected && progress.read_error.is_none(),
            version: release.map(|it| it.version),
            behind: release.is_some_and(|it| !it.is(member.active())),
            canary: head.is_some_and(|head| head.canary_of(&settings.node).is_some()),
            head_refused: refusal.is_some(),
            errors: errors.cloned().collect(),
            received_bytes: progress.bytes_moved[0],
            sent_bytes: progress.bytes_moved[1],
        }
    }
}

impl Member {
    async fn run(self: Arc<Self>, mut stopped: oneshot::Receiver<oneshot::Sender<()>>) {
        let broker = tokio::select! {
            broker = self.connect() => broker,
            _ = &mut stopped => return,
        };
        let work = async {
            tokio::join!(
                self.follow_head(&broker),
                self.apply_heads(&broker),
                self.keep_reporting(&broker),
            )
        };
        let done = tokio::select! {
            _ = work => return,
            done = stopped => done,
        };
        if let Ok(done) = done {
            self.report_stop(&broker).await;
            let _ = done.send(());
        }
    }

    async fn connect(self: &Arc<Self>) -> Broker {
        let settings = &self.context.settings;
        loop {
            let member = self.clone();
            let options = ConnectOptions::new()
                .name(format!("namegate {}", settings.node))
                // So that the broker can keep each node to its own replies.
                .custom_inbox_prefix(format!("_INBOX.{}", settings.node))
                .subscription_capacity(16)
                .event_callback(move |event| {
                    member.on_event(&event);
                    std::future::ready(())
                });
            match Broker::connect(settings, options, Role::Node).await {
                Ok(broker) => return broker,
                Err(error) => self.set_connection(Err(broker_problem(error))),
            }
            tokio::time::sleep(retry_delay()).await;
        }
    }

    fn on_event(&self, event: &Event) {
        let fix = "check the broker, and this node's rights there";
        match event {
            Event::Connected => {
                self.read_now.notify_one();
                self.report_now.notify_one();
            }
            Event::Disconnected => {
                let cause = "the connection is lost";
                self.set_connection(Err(Diagnostic::new("broker", 0, cause, fix)));
            }
            Event::ServerError(error) => {
                let error = printable(&error.to_string());
                tracing::error!(%error, fix, "the fleet's broker refuses something");
            }
            _ => {}
        }
    }

    /// A node counts as connected once the broker has stored its report.
    fn set_connection(&self, result: Result<(), Diagnostic>) {
        let mut progress = self.progress.lock();
        match &result {
            Ok(()) if !progress.is_connected => tracing::info!("the fleet's broker is reached"),
            Err(error) if progress.broker_error.is_none() => tracing::error!(
                cause = %error.cause, fix = %error.fix,
                "the fleet's broker is out of reach; the rules in service stay"
            ),
            _ => {}
        }
        progress.is_connected = result.is_ok();
        progress.broker_error = result.err();
    }

    fn active(&self) -> Active {
        let snapshot = self.context.rules.load();
        (snapshot.version, snapshot.digest)
    }

    fn heartbeat(&self) -> Duration {
        Duration::from_secs(self.context.settings.heartbeat_seconds.0.into())
    }

    /// What the history and errors call a version of the fleet's rules.
    fn source_name(&self, version: u64) -> String {
        format!("fleet {}, version {version}", self.context.settings.name)
    }
}

fn broker_problem(error: anyhow::Error) -> Diagnostic {
    FetchError::Broker(error).diagnostic("broker")
}
