//! The controller's way to the compiler and the workers of a running proxy.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use namegate_core::rules::RuleSet;
use namegate_core::snapshot::Snapshot;
use namegate_core::state::{CompileDeadline, FileSource, Interrupted, Prepared, Runtime};

use super::resources::Gatherer;
use crate::node::Shared;
use crate::worker::Command;

/// How long compiling may keep a withdrawal, or any later change, waiting.
const PATIENCE: Duration = Duration::from_secs(1);
const SWAP_LIMIT: Duration = Duration::from_secs(10);

pub struct Live {
    pub gatherer: Gatherer,
    pub shared: Arc<Shared>,
    /// Changes that wait for the one at hand.
    pub waiting: Arc<AtomicUsize>,
    /// False until the workers have started; they then begin with the shared snapshot.
    pub has_workers: bool,
}

impl Runtime for Live {
    fn prepare(
        &mut self,
        file: &str,
        rules: &RuleSet,
        files: FileSource<'_>,
        deadline: CompileDeadline,
    ) -> Result<Prepared, Interrupted> {
        let (started, waiting) = (Instant::now(), &self.waiting);
        let keep_going = || match deadline {
            CompileDeadline::Restore => true,
            CompileDeadline::Full => waiting.load(Relaxed) == 0 || started.elapsed() < PATIENCE,
            CompileDeadline::Brief => started.elapsed() < PATIENCE,
        };
        self.gatherer.gather(file, rules, files, &keep_going)
    }

    fn publish(&mut self, snapshot: Arc<Snapshot>) -> Result<(), String> {
        // Held until the workers have let go, so that this thread frees it and none of them stalls doing so.
        let _last = self.shared.snapshot.swap(snapshot.clone());
        let (done, acknowledgements) = mpsc::channel();
        let workers = if self.has_workers {
            &self.shared.workers[..]
        } else {
            &[]
        };
        workers
            .iter()
            .for_each(|worker| _ = worker.commands.send(Command::Install(done.clone())));
        let deadline = Instant::now() + SWAP_LIMIT;
        let all_serve = workers.iter().all(|_| {
            acknowledgements
                .recv_timeout(deadline.saturating_duration_since(Instant::now()))
                .is_ok()
        });
        if !snapshot.is_provisional {
            self.shared.health.follow(&self.shared, &snapshot);
        }
        for tenant in snapshot.tenants.iter() {
            let caches = tenant
                .grants
                .iter()
                .any(|slot| snapshot.pools[*slot].config.cache);
            tenant
                .state
                .cache
                .shrink_to(if caches { snapshot.cache_quota } else { 0 });
        }
        if all_serve {
            Ok(())
        } else {
            Err(format!(
                "a worker did not take the rules within {} s",
                SWAP_LIMIT.as_secs()
            ))
        }
    }
}
