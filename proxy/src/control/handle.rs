//! The commands that the control thread takes, and how other threads send them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use namegate_core::diagnostic::printable;
use namegate_core::digest::Digest;
use namegate_core::reconcile::{
    Author, GateAction, Paused, Request, RuleFileState, SetGateError, Summary,
};
use namegate_core::state::{GateTable, HistoryText, Report};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::early_gates::{EarlyGates, Ticket};
use crate::api::GateReport;

/// How long a gate waits for the control thread before it is set without it.
const GATE_PATIENCE: Duration = Duration::from_millis(100);
/// How many changes may share one commit.
const MAX_GROUP: usize = 256;

#[derive(Clone)]
pub struct ControlHandle {
    commands: mpsc::Sender<Command>,
    urgent: UrgentCommands,
    summary: Arc<Mutex<Summary>>,
    early_gates: Arc<EarlyGates>,
    /// A pause has been asked for, so the state directory may be passing to another process.
    is_pausing: Arc<AtomicBool>,
}

impl ControlHandle {
    /// How things stood after the last command. It does not wait for the control thread.
    pub fn summary(&self) -> Summary {
        self.summary.lock().clone()
    }

    pub async fn apply(&self, request: Request) -> Result<Report, Paused> {
        self.send(|reply| Command::Apply(request, reply)).await
    }

    pub async fn set_gate(
        &self,
        tenant: String,
        action: GateAction,
        author: Author,
    ) -> Result<GateReport, SetGateError> {
        let report = self.change_gate(tenant, action, author.clone()).await?;
        tracing::warn!(
            tenant = %printable(&report.tenant),
            gated = action == GateAction::Gate,
            actor = %printable(&author.actor),
            reason = author.reason.as_deref().map(printable),
            "gate changed by hand"
        );
        Ok(report)
    }

    async fn change_gate(
        &self,
        tenant: String,
        action: GateAction,
        author: Author,
    ) -> Result<GateReport, SetGateError> {
        let ticket = Ticket::default();
        let request = GateRequest {
            tenant: tenant.clone(),
            action,
            author,
            ticket: ticket.clone(),
        };
        let mut reply = std::pin::pin!(self.post(|reply| Command::SetGate(request, reply)));
        // Behind a pause, the control thread would never adopt it.
        if action != GateAction::Gate || self.is_pausing.load(Relaxed) {
            return reply.await;
        }
        if let Ok(result) = tokio::time::timeout(GATE_PATIENCE, &mut reply).await {
            return result;
        }
        let (early_gates, name) = (self.early_gates.clone(), tenant.clone());
        match tokio::task::spawn_blocking(move || early_gates.set(&ticket, &name)).await {
            Ok(Some(gated)) => Ok(GateReport {
                tenant,
                gated,
                durable: true,
            }),
            _ => reply.await,
        }
    }

    /// The history, and the digests of the earlier rule sets that are kept.
    pub async fn history(&self) -> (HistoryText, Vec<Digest>) {
        self.send(Command::History).await
    }

    /// Ends when every command that was sent before it has been carried out.
    pub async fn wait_for_earlier_commands(&self) {
        self.send(Command::Nothing).await
    }

    /// Applies the rule file if it has changed, and reads keys again.
    pub async fn reload(&self) -> Result<RuleFileState, Paused> {
        self.send(Command::Reload).await
    }

    /// Serves the active rules with keys and addresses as they are now.
    pub async fn refresh(&self) {
        self.send(Command::Refresh).await
    }

    /// Takes no more changes. Gives the gates, which may not all be on disk.
    pub async fn pause(&self) -> GateTable {
        self.is_pausing.store(true, Relaxed);
        self.send(Command::Pause).await
    }

    pub async fn resume(&self) {
        self.send(Command::Resume).await;
        self.is_pausing.store(false, Relaxed);
    }

    /// The old process has gone, so this one may apply.
    pub async fn finish_takeover(&self) {
        self.send(Command::FinishTakeover).await
    }

    async fn send<T>(&self, with_reply: impl FnOnce(Reply<T>) -> Command) -> T {
        self.post(with_reply).await
    }

    /// Sends the command at once, and gives the wait for its reply.
    fn post<T, F: FnOnce(Reply<T>) -> Command>(
        &self,
        with_reply: F,
    ) -> impl Future<Output = T> + use<T, F> {
        let (reply, result) = oneshot::channel();

        let command = with_reply(reply);
        if command.is_urgent() {
            self.urgent.0.lock().push_back(Instant::now());
        }
        let _ = self.commands.send(command);
        async {
            result
                .await
                .expect("the control thread outlives its handles")
        }
    }
}

pub(super) type Reply<T> = oneshot::Sender<T>;

pub(super) struct GateRequest {
    pub tenant: String,
    pub action: GateAction,
    pub author: Author,
    pub ticket: Ticket,
}

/// All that the control thread can be asked to do.
pub(super) enum Command {
    Apply(Request, Reply<Result<Report, Paused>>),
    SetGate(GateRequest, Reply<Result<GateReport, SetGateError>>),
    History(Reply<(HistoryText, Vec<Digest>)>),
    Reload(Reply<Result<RuleFileState, Paused>>),
    Refresh(Reply<()>),
    Pause(Reply<GateTable>),
    Resume(Reply<()>),
    FinishTakeover(Reply<()>),
    /// It cuts a slow compilation short, as the change that follows it would.
    Nothing(Reply<()>),
}

impl Command {
    /// Whether it cuts a slow compilation short.
    fn is_urgent(&self) -> bool {
        match self {
            Self::Apply(request, _) => !request.options.dry_run,
            Self::SetGate(..) | Self::Reload(_) | Self::Pause(_) | Self::Nothing(_) => true,
            Self::History(_) | Self::Refresh(_) | Self::Resume(_) | Self::FinishTakeover(_) => {
                false
            }
        }
    }
}

/// When each urgent command that has yet to be received was sent.
#[derive(Clone, Default)]
pub(super) struct UrgentCommands(Arc<Mutex<VecDeque<Instant>>>);

impl UrgentCommands {
    pub fn longest_wait(&self) -> Option<Duration> {
        self.0.lock().front().map(Instant::elapsed)
    }
}

/// The control thread's end of the channel.
pub(super) struct Inbox {
    commands: mpsc::Receiver<Command>,
    /// Taken from the channel for a look ahead. They still count as waiting.
    next: VecDeque<Command>,
    urgent: UrgentCommands,
    summary: Arc<Mutex<Summary>>,
}

impl Inbox {
    pub fn new(early_gates: Arc<EarlyGates>) -> (Self, ControlHandle) {
        let (sender, receiver) = mpsc::channel();
        let inbox = Self {
            commands: receiver,
            next: VecDeque::new(),
            urgent: UrgentCommands::default(),
            summary: Arc::default(),
        };
        let handle = ControlHandle {
            commands: sender,
            urgent: inbox.urgent.clone(),
            summary: inbox.summary.clone(),
            early_gates,
            is_pausing: Arc::default(),
        };
        (inbox, handle)
    }

    pub fn receive(&mut self, timeout: Duration) -> Result<Command, RecvTimeoutError> {
        let command = match self.next.pop_front() {
            Some(command) => command,
            None => self.commands.recv_timeout(timeout)?,
        };
        if command.is_urgent() {
            self.urgent.0.lock().pop_front();
        }
        Ok(command)
    }

    /// The changes that come next, up to the first command of another kind.
    pub fn waiting_changes(&mut self) -> impl Iterator<Item = &Request> {
        self.next.extend(self.commands.try_iter());
        let changes = self.next.iter().map_while(|command| match command {
            Command::Apply(request, _) => Some(request),
            _ => None,
        });
        changes.take(MAX_GROUP - 1)
    }

    pub fn urgent_commands(&self) -> UrgentCommands {
        self.urgent.clone()
    }

    pub fn set_summary(&self, summary: Summary) {
        *self.summary.lock() = summary;
    }
}
