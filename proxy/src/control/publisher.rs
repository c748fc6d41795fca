//! The controller's way to the compiler and the workers of a running proxy.

use std::sync::Arc;
use std::time::{Duration, Instant};

use namegate_core::rules::RuleSet;
use namegate_core::snapshot::Snapshot;
use namegate_core::state::{CompileDeadline, Excused, FileSource, Interrupted, Prepared, Runtime};

use super::early_gates::EarlyGates;
use super::handle::UrgentCommands;
use super::resources::ResourceLoader;

/// How long compiling may keep a withdrawal, or any later change, waiting.
const COMPILE_LIMIT: Duration = Duration::from_secs(1);
/// What every attempt gets, whatever waits. A retry, which may come again and again, gets no more.
const LEAST_TURN: Duration = Duration::from_millis(100);

pub(super) struct Publisher {
    loader: ResourceLoader,
    early_gates: Arc<EarlyGates>,
    urgent_commands: UrgentCommands,
    has_prepared: bool,
}

impl Publisher {
    pub fn new(
        loader: ResourceLoader,
        early_gates: Arc<EarlyGates>,
        urgent_commands: UrgentCommands,
    ) -> Self {
        Self {
            loader,
            early_gates,
            urgent_commands,
            has_prepared: false,
        }
    }
}

impl Runtime for Publisher {
    fn prepare(
        &mut self,
        file: &str,
        rules: &RuleSet,
        excused: &Excused,
        files: FileSource<'_>,
        deadline: CompileDeadline,
    ) -> Result<Prepared, Interrupted> {
        let started = Instant::now();
        let keep_going = || {
            // Counted from the command's arrival, so that slow changes before it do not add up.
            let waited = self.urgent_commands.longest_wait();
            let has_time = waited.is_none_or(|waited| waited < COMPILE_LIMIT);
            let is_new = started.elapsed() < LEAST_TURN;
            match deadline {
                CompileDeadline::Restore => true,
                CompileDeadline::Full => is_new || has_time,
                CompileDeadline::Retry => is_new || waited.is_none(),
                CompileDeadline::Brief => is_new || (has_time && started.elapsed() < COMPILE_LIMIT),
            }
        };
        let prepared = self.loader.load(file, rules, excused, files, &keep_going)?;
        // Retained rules start without an apply, whose report would carry their warnings.
        if !self.has_prepared && deadline == CompileDeadline::Restore {
            for warning in &prepared.warnings {
                tracing::warn!("{warning}");
            }
        }
        self.has_prepared = true;
        Ok(prepared)
    }

    fn publish(&mut self, snapshot: Arc<Snapshot>) -> Result<(), String> {
        let installed = self.early_gates.publish(snapshot.clone());
        for tenant in snapshot.tenants.iter() {
            let mut pools = tenant.grants.iter().map(|slot| &snapshot.pools[*slot]);
            if !pools.any(|pool| pool.config.cache) {
                tenant.state.cache.flush(None);
            }
            if installed.is_ok() {
                tenant.lift_blocks_of_removed_policies();
            }
        }
        installed
    }

    fn keep_only(&mut self, rule_sets: &[&RuleSet]) {
        self.loader.keep_only(rule_sets);
    }
}
