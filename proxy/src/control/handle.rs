//! How other threads get work done on the control thread.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use tokio::sync::oneshot;

use super::Control;

type Job = Box<dyn FnOnce(&mut Control) + Send>;

#[derive(Clone)]
pub struct Handle {
    jobs: mpsc::Sender<Job>,
    waiting: Arc<AtomicUsize>,
}

pub struct Inbox {
    pub(super) jobs: mpsc::Receiver<Job>,
    /// How many of them are urgent.
    pub(super) waiting: Arc<AtomicUsize>,
}

pub fn channel() -> (Handle, Inbox) {
    let ((jobs, receiver), waiting) = (mpsc::channel(), Arc::<AtomicUsize>::default());
    (
        Handle {
            jobs,
            waiting: waiting.clone(),
        },
        Inbox {
            jobs: receiver,
            waiting,
        },
    )
}

impl Handle {
    /// Runs `job` on the control thread. A job that `is_urgent` cuts a slow compilation short.
    pub async fn run<T: Send + 'static>(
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

    /// Like [`Handle::run`], but gives nothing during a takeover.
    pub async fn change<T: Send + 'static>(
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
