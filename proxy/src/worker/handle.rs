//! How other threads reach the workers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::Context;
use namegate_core::ids::Slot;
use namegate_core::rules::ConfigName;
use namegate_core::snapshot::CompiledPool;
use namegate_core::stats::Stats;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::{Command, ListenerStats, WorkerContext};
use crate::sockets::Listener;

const INSTALL_LIMIT: Duration = Duration::from_secs(10);
const PING_LIMIT: Duration = Duration::from_secs(2);
/// How much longer than its limit a drain may take to say that it is over.
const DRAIN_MARGIN: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Workers {
    handles: Arc<[WorkerHandle]>,
    is_started: Arc<AtomicBool>,
}

pub struct WorkerHandle {
    commands: mpsc::UnboundedSender<Command>,
    pub stats: Arc<Stats>,
    pub listeners: Arc<ListenerStats>,
}

/// Workers that have no threads yet. What they are sent waits for them.
pub struct UnstartedWorkers(Vec<mpsc::UnboundedReceiver<Command>>);

impl UnstartedWorkers {
    /// Each serves the active rules from its first query on.
    pub fn start(self, context: WorkerContext, listeners: &[Listener]) -> anyhow::Result<()> {
        context.workers.is_started.store(true, SeqCst);
        let context = Arc::new(context);
        for (index, commands) in self.0.into_iter().enumerate() {
            super::spawn(context.clone(), index, listeners, commands)
                .context("a worker did not start")?;
        }
        Ok(())
    }
}

impl Workers {
    pub fn new(count: usize) -> (Self, UnstartedWorkers) {
        let mut handles = Vec::new();
        let mut queues = Vec::new();
        for _ in 0..count {
            let (commands, queue) = mpsc::unbounded_channel();
            handles.push(WorkerHandle {
                commands,
                stats: Arc::default(),
                listeners: Arc::default(),
            });
            queues.push(queue);
        }
        let workers = Self {
            handles: handles.into(),
            is_started: Arc::default(),
        };
        (workers, UnstartedWorkers(queues))
    }

    pub fn handles(&self) -> &[WorkerHandle] {
        &self.handles
    }

    /// Blocks until every worker serves the active rules. One that has yet to start will begin
    /// with them.
    pub fn install(&self) -> Result<(), String> {
        if !self.is_started.load(SeqCst) {
            return Ok(());
        }
        let (done, acknowledgements) = std::sync::mpsc::channel();
        for worker in self.handles() {
            worker.send(Command::Install(done.clone()));
        }
        let deadline = Instant::now() + INSTALL_LIMIT;
        for _ in self.handles() {
            let left = deadline.saturating_duration_since(Instant::now());
            if acknowledgements.recv_timeout(left).is_err() {
                let seconds = INSTALL_LIMIT.as_secs();
                return Err(format!(
                    "a worker did not take the rules within {seconds} s"
                ));
            }
        }
        Ok(())
    }

    /// Whether all answer promptly. Each also refreshes its gauges.
    pub async fn ping(&self) -> bool {
        let answers = self.ask_all(Command::Ping);
        let all_answer = async {
            for answer in answers {
                if answer.await.is_err() {
                    return false;
                }
            }
            true
        };
        timeout(PING_LIMIT, all_answer).await.unwrap_or(false)
    }

    /// Asks `pool` as `tenant` would. Gives nothing if a swap dropped the query, or if either
    /// has gone.
    pub async fn probe(
        &self,
        tenant: ConfigName,
        pool: &CompiledPool,
        query: Vec<u8>,
    ) -> Option<Vec<u8>> {
        let (reply, answer) = oneshot::channel();
        let worker = &self.handles[pool.slot.index() % self.handles.len()];
        let pool = pool.name.clone();
        worker.send(Command::Probe {
            tenant,
            pool,
            query,
            reply,
        });
        answer.await.ok().flatten()
    }

    /// Starts the DoQ endpoints. In a takeover, that waits until the old process has stopped
    /// reading their sockets.
    pub fn open_quic(&self) {
        for worker in self.handles() {
            worker.send(Command::OpenQuic);
        }
    }

    /// They take no new work, and get `limit` to finish what they have.
    pub async fn drain(&self, limit: Duration) {
        for drained in self.ask_all(|done| Command::Drain(limit, done)) {
            let _ = timeout(limit + DRAIN_MARGIN, drained).await;
        }
    }

    fn ask_all(
        &self,
        command: impl Fn(oneshot::Sender<()>) -> Command,
    ) -> Vec<oneshot::Receiver<()>> {
        let mut answers = Vec::new();
        for worker in self.handles() {
            let (done, answer) = oneshot::channel();
            worker.send(command(done));
            answers.push(answer);
        }
        answers
    }
}

impl WorkerHandle {
    /// A worker ends only with the process, so nothing is lost that anyone waits for.
    pub(super) fn send(&self, command: Command) {
        let _ = self.commands.send(command);
    }
}
