//! The compiler and the workers, as the controller sees them in a simulation.

use std::collections::VecDeque;
use std::sync::Arc;

use namegate_core::diagnostic::Diagnostic;
use namegate_core::rules::RuleSet;
use namegate_core::snapshot::{Program, Snapshot};
use namegate_core::state::{CompileDeadline, Excused, FileSource, Interrupted, Prepared, Runtime};
use namegate_core::verdict::Interests;

/// The name of the only key that there is, and also its bytes.
pub const KEY: &str = "key";

/// How compiling goes.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Compile {
    #[default]
    Quick,
    /// It succeeds, but takes too long for a withdrawal to wait.
    Slow,
    /// It is slow, and then a later change interrupts it.
    Interrupted,
    Fails,
}

#[derive(Default)]
pub struct SimulatedRuntime {
    pub compile: Compile,
    /// The next swap reaches the workers, but is not acknowledged.
    pub fails_to_swap: bool,
    /// The snapshots that the workers are to install, oldest first.
    pub published: VecDeque<Arc<Snapshot>>,
}

impl Runtime for SimulatedRuntime {
    fn prepare(
        &mut self,
        file: &str,
        rules: &RuleSet,
        _: &Excused,
        _: FileSource<'_>,
        deadline: CompileDeadline,
    ) -> Result<Prepared, Interrupted> {
        let mut prepared = Prepared::default();
        match (self.compile, deadline) {
            (_, CompileDeadline::Restore) => {}
            (Compile::Slow, CompileDeadline::Brief) | (Compile::Interrupted, _) => {
                return Err(Interrupted);
            }
            (Compile::Fails, _) => {
                let diagnostic = Diagnostic::new(file, 1, "it does not compile", "");
                prepared.diagnostics.push(diagnostic);
            }
            (Compile::Quick | Compile::Slow, _) => {}
        }
        let resources = &mut prepared.resources;
        resources.keys.insert(KEY.into(), KEY.as_bytes().into());
        let program = Program {
            handle: Arc::new(()),
            has_joined_hook: false,
            interests: Some(Arc::new(Interests {
                always: true,
                ..Interests::default()
            })),
        };
        for policy in rules.all_policies() {
            resources
                .programs
                .insert(policy.fingerprint, program.clone());
        }
        Ok(prepared)
    }

    fn publish(&mut self, snapshot: Arc<Snapshot>) -> Result<(), String> {
        self.published.push_back(snapshot);
        if std::mem::take(&mut self.fails_to_swap) {
            return Err("a worker is stuck".into());
        }
        Ok(())
    }
}
