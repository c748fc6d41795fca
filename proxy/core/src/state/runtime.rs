//! The compiler and the workers, as the controller sees them.

use std::sync::Arc;

use super::excused::Excused;
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::rules::RuleSet;
use crate::snapshot::{Resources, Snapshot};

/// Finds the bytes of a module, list or certificate.
pub type FileSource<'a> = &'a dyn Fn(&Digest) -> Option<Arc<[u8]>>;

pub trait Runtime {
    /// Loads what `rules` needs. `file` names the rule set in diagnostics. What is `excused` gives
    /// none.
    fn prepare(
        &mut self,
        file: &str,
        rules: &RuleSet,
        excused: &Excused,
        files: FileSource<'_>,
        deadline: CompileDeadline,
    ) -> Result<Prepared, Interrupted>;

    /// Returns once every worker serves `snapshot`.
    fn publish(&mut self, snapshot: Arc<Snapshot>) -> Result<(), String>;

    /// Frees whatever [`Runtime::prepare`] has cached that none of these rule sets uses.
    fn keep_only(&mut self, _rule_sets: &[&RuleSet]) {}
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum CompileDeadline {
    /// A withdrawal is waiting: give up with [`Interrupted`] unless it is quick.
    Brief,
    /// Give up only if it is slow and a later change is waiting.
    Full,
    /// Nobody waits for this, so give up soon if a change is waiting.
    Retry,
    /// These rules are in service, so nothing may interrupt it.
    Restore,
}

/// The work goes on, or what was done is kept, so that a later try gets further.
#[derive(Debug)]
pub struct Interrupted;

/// Whatever could be loaded, and why the rest could not.
#[derive(Default)]
pub struct Prepared {
    pub resources: Resources,
    pub diagnostics: Vec<Diagnostic>,
    pub warnings: Vec<String>,
}
