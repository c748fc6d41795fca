//! The controller's way to the compiler and the workers of a running proxy.

use std::sync::Arc;
use std::time::{Duration, Instant};

use namegate_core::rules::RuleSet;
use namegate_core::snapshot::Snapshot;
use namegate_core::state::{CompileDeadline, FileSource, Interrupted, Prepared, Runtime};

use super::handle::UrgentCommands;
use super::resources::ResourceLoader;
use crate::active_rules::ActiveRules;
use crate::health::Health;
use crate::worker::Workers;

/// How long compiling may keep a withdrawal, or any later change, waiting.
const COMPILE_LIMIT: Duration = Duration::from_secs(1);

pub(super) struct Publisher {
    loader: ResourceLoader,
    rules: ActiveRules,
    workers: Workers,
    health: Arc<Health>,
    urgent_commands: UrgentCommands,
}

impl Publisher {
    pub fn new(
        loader: ResourceLoader,
        rules: ActiveRules,
        workers: Workers,
        health: Arc<Health>,
        urgent_commands: UrgentCommands,
    ) -> Self {
        Self {
            loader,
            rules,
            workers,
            health,
            urgent_commands,
        }
    }
}

impl Runtime for Publisher {
    fn prepare(
        &mut self,
        file: &str,
        rules: &RuleSet,
        files: FileSource<'_>,
        deadline: CompileDeadline,
    ) -> Result<Prepared, Interrupted> {
        let started = Instant::now();
        let has_time = || started.elapsed() < COMPILE_LIMIT;
        let keep_going = || match deadline {
            CompileDeadline::Restore => true,
            CompileDeadline::Full => !self.urgent_commands.are_waiting() || has_time(),
            CompileDeadline::Brief => has_time(),
        };
        self.loader.load(file, rules, files, &keep_going)
    }

    fn publish(&mut self, snapshot: Arc<Snapshot>) -> Result<(), String> {
        // Held until the workers have let go, so that this thread frees it and none of them stalls
        // doing so.
        let _previous = self.rules.replace(snapshot.clone());
        let installed = self.workers.install();
        if !snapshot.is_provisional {
            self.health.follow(&snapshot);
        }
        for tenant in snapshot.tenants.iter() {
            let mut pools = tenant.grants.iter().map(|slot| &snapshot.pools[*slot]);
            if !pools.any(|pool| pool.config.cache) {
                tenant.state.cache.flush(None);
            }
        }
        installed
    }

    fn keep_only(&mut self, rule_sets: &[&RuleSet]) {
        self.loader.keep_only(rule_sets);
    }
}
