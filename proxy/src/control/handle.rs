//! How other threads get work done on the control thread.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use tokio::sync::oneshot;

use namegate_core::rules::ConfigName;
use namegate_core::state::{GateError, GateTable, Options, Report};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Change, Control, Summary};

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct GateReport {
    pub tenant: String,
    /// All the tenants that are gated now.
    pub gated: Vec<ConfigName>,
    /// False if the disk refused the gate. It holds in memory, and writing it is retried.
    pub durable: bool,
}

type Job = Box<dyn FnOnce(&mut Control) + Send>;

#[derive(Clone)]
pub struct ControlHandle {
    summary: Arc<Mutex<Summary>>,
    jobs: mpsc::Sender<Job>,
    waiting: Arc<AtomicUsize>,
}

pub struct Inbox {
    pub(super) jobs: mpsc::Receiver<Job>,
    /// How many of them are urgent.
    pub(super) waiting: Arc<AtomicUsize>,
}

pub fn channel(summary: Arc<Mutex<Summary>>) -> (ControlHandle, Inbox) {
    let ((jobs, receiver), waiting) = (mpsc::channel(), Arc::<AtomicUsize>::default());
    (
        ControlHandle {
            summary,
            jobs,
            waiting: waiting.clone(),
        },
        Inbox {
            jobs: receiver,
            waiting,
        },
    )
}

impl ControlHandle {
    pub fn summary(&self) -> Summary {
        self.summary.lock().clone()
    }

    pub async fn apply(&self, change: Change, options: Options) -> Option<Report> {
        self.change(!options.dry_run, move |control| {
            control.apply(change, options)
        })
        .await
    }

    pub async fn set_gate(
        &self,
        tenant: String,
        is_gated: bool,
    ) -> Option<Result<GateReport, GateError>> {
        self.change(true, move |control| {
            let controller = &mut control.controller;
            if is_gated {
                controller.gate(&tenant)
            } else {
                controller.ungate(&tenant)
            }?;
            let name = namegate_core::diagnostic::printable(&tenant);
            tracing::warn!(tenant = %name, gated = is_gated, "gate changed by hand");
            Ok(GateReport {
                tenant,
                gated: controller.snapshot().gated_names(),
                durable: controller.is_saved(),
            })
        })
        .await
    }

    /// Gives whether the rule file had changed.
    pub async fn reload(&self) -> Option<bool> {
        self.change(true, |control| {
            let has_changed = control.apply_file().is_some();
            control.refresh();
            has_changed
        })
        .await
    }

    pub async fn refresh(&self) {
        self.run(false, Control::refresh).await
    }

    /// Takes no more changes. Gives the gates, which may not all be on disk.
    pub async fn pause(&self) -> GateTable {
        self.run(true, |control| {
            control.is_frozen = true;
            control.controller.save();
            control.controller.ledger().clone()
        })
        .await
    }

    pub async fn resume(&self) {
        self.run(false, |control| control.is_frozen = false).await
    }

    /// The old process has gone, so this one may apply.
    pub async fn finish_takeover(&self) {
        self.run(false, |control| {
            control.is_frozen = false;
            control.apply_file();
        })
        .await
    }

    /// Runs `job` on the control thread. A job that `is_urgent` cuts a slow compilation short.
    async fn run<T: Send + 'static>(
        &self,
        is_urgent: bool,
        job: impl FnOnce(&mut Control) -> T + Send + 'static,
    ) -> T {
        let ((done, result), waiting) = (oneshot::channel(), self.waiting.clone());
        waiting.fetch_add(is_urgent.into(), Relaxed);
        let _ = self.jobs.send(Box::new(move |control| {
            waiting.fetch_sub(is_urgent.into(), Relaxed);
            let result = job(control);
            control.summarise();
            let _ = done.send(result);
        }));
        result
            .await
            .expect("the control thread outlives its handles")
    }

    /// Like [`ControlHandle::run`], but gives nothing during a takeover.
    async fn change<T: Send + 'static>(
        &self,
        is_urgent: bool,
        job: impl FnOnce(&mut Control) -> T + Send + 'static,
    ) -> Option<T> {
        self.run(is_urgent, |control| {
            (!control.is_frozen).then(|| job(control))
        })
        .await
    }
}
