//! Policies whose verdicts a test chooses.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use namegate_core::policy::{Policies, PolicyCall};
use namegate_core::snapshot::Snapshot;
use namegate_core::verdict::{PolicyFailure, Verdict};
use namegate_core::wire::Answer;

pub type PolicyResult = Result<Verdict, PolicyFailure>;

/// It is given the response in a response hook, and gives nothing for a call that is not its own.
type Script = Box<dyn Fn(&PolicyCall<'_>, Option<&Answer>) -> Option<PolicyResult>>;

/// The last script that has a result decides. With none, the policy passes.
/// Clones share their scripts.
#[derive(Clone, Default)]
pub struct ScriptedPolicies(Rc<RefCell<Vec<Script>>>);

impl ScriptedPolicies {
    pub fn add(
        &self,
        script: impl Fn(&PolicyCall<'_>, Option<&Answer>) -> Option<PolicyResult> + 'static,
    ) {
        self.0.borrow_mut().push(Box::new(script));
    }

    fn run(&self, call: &PolicyCall<'_>, response: Option<&Answer>) -> PolicyResult {
        let scripts = self.0.borrow();
        let result = scripts
            .iter()
            .rev()
            .find_map(|script| script(call, response));
        result.unwrap_or(Ok(Verdict::Pass))
    }
}

impl Policies for ScriptedPolicies {
    fn on_query(&mut self, call: &PolicyCall<'_>) -> PolicyResult {
        self.run(call, None)
    }

    fn on_response(&mut self, call: &PolicyCall<'_>, response: &Answer) -> PolicyResult {
        self.run(call, Some(response))
    }

    fn report(&mut self, _: &PolicyCall<'_>, _: Result<&Verdict, &PolicyFailure>) {}

    fn install(&mut self, _: &Arc<Snapshot>) {}
}
