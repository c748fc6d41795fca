//! The controller's way to the compiler and the workers of a running proxy.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use namegate_core::rules::RuleSet;
use namegate_core::snapshot::Snapshot;
use namegate_core::state::{CompileDeadline, FileSource, Interrupted, Prepared, Runtime};

use super::ControlContext;
use super::resources::Gatherer;

/// How long compiling may keep a withdrawal, or any later change, waiting.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Live {
    pub gatherer: Gatherer,
    pub shared: Arc<ControlContext>,
    /// Changes that wait for the one at hand.
    pub waiting: Arc<AtomicUsize>,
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
        let _last = self.shared.rules.replace(snapshot.clone());
        let installed = self.shared.workers.install();
        if !snapshot.is_provisional {
            self.shared.health.follow(&snapshot);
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
        installed
    }
}
