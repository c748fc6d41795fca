//! The commands that the control thread takes, and how other threads send them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use namegate_core::reconcile::{Change, GateAction, Paused, RuleFileState, SetGateError, Summary};
use namegate_core::state::{GateTable, Options, Report};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::api::GateReport;

#[derive(Clone)]
pub struct ControlHandle {
    commands: mpsc::Sender<Command>,
    urgent: UrgentCommands,
    summary: Arc<Mutex<Summary>>,
}

impl ControlHandle {
    /// How things stood after the last command. It does not wait for the control thread.
    pub fn summary(&self) -> Summary {
        self.summary.lock().clone()
    }

    pub async fn apply(&self, change: Change, options: Options) -> Result<Report, Paused> {
        self.send(|reply| Command::Apply(change, options, reply))
            .await
    }

    pub async fn set_gate(
        &self,
        tenant: String,
        action: GateAction,
    ) -> Result<GateReport, SetGateError> {
        self.send(|reply| Command::SetGate(tenant, action, reply))
            .await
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
        self.send(Command::Pause).await
    }

    pub async fn resume(&self) {
        self.send(Command::Resume).await
    }

    /// The old process has gone, so this one may apply.
    pub async fn finish_takeover(&self) {
        self.send(Command::FinishTakeover).await
    }

    async fn send<T>(&self, with_reply: impl FnOnce(Reply<T>) -> Command) -> T {
        let (reply, result) = oneshot::channel();
        let command = with_reply(reply);
        if command.is_urgent() {
            self.urgent.0.fetch_add(1, Relaxed);
        }
        let _ = self.commands.send(command);
        result
            .await
            .expect("the control thread outlives its handles")
    }
}

pub(super) type Reply<T> = oneshot::Sender<T>;

/// All that the control thread can be asked to do.
pub(super) enum Command {
    Apply(Change, Options, Reply<Result<Report, Paused>>),
    SetGate(String, GateAction, Reply<Result<GateReport, SetGateError>>),
    Reload(Reply<Result<RuleFileState, Paused>>),
    Refresh(Reply<()>),
    Pause(Reply<GateTable>),
    Resume(Reply<()>),
    FinishTakeover(Reply<()>),
}

impl Command {
    /// Whether it cuts a slow compilation short.
    fn is_urgent(&self) -> bool {
        match self {
            Self::Apply(_, options, _) => !options.dry_run,
            Self::SetGate(..) | Self::Reload(_) | Self::Pause(_) => true,
            Self::Refresh(_) | Self::Resume(_) | Self::FinishTakeover(_) => false,
        }
    }
}

/// Counts the urgent commands that were sent and not yet received.
#[derive(Clone, Default)]
pub(super) struct UrgentCommands(Arc<AtomicUsize>);

impl UrgentCommands {
    pub fn are_waiting(&self) -> bool {
        self.0.load(Relaxed) > 0
    }
}

/// The control thread's end of the channel.
pub(super) struct Inbox {
    commands: mpsc::Receiver<Command>,
    urgent: UrgentCommands,
    summary: Arc<Mutex<Summary>>,
}

impl Inbox {
    pub fn new() -> (Self, ControlHandle) {
        let (sender, receiver) = mpsc::channel();
        let inbox = Self {
            commands: receiver,
            urgent: UrgentCommands::default(),
            summary: Arc::default(),
        };
        let handle = ControlHandle {
            commands: sender,
            urgent: inbox.urgent.clone(),
            summary: inbox.summary.clone(),
        };
        (inbox, handle)
    }

    pub fn receive(&self, timeout: Duration) -> Result<Command, RecvTimeoutError> {
        let command = self.commands.recv_timeout(timeout)?;
        if command.is_urgent() {
            self.urgent.0.fetch_sub(1, Relaxed);
        }
        Ok(command)
    }

    pub fn urgent_commands(&self) -> UrgentCommands {
        self.urgent.clone()
    }

    pub fn set_summary(&self, summary: Summary) {
        *self.summary.lock() = summary;
    }
}
