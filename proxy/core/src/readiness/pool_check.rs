//! One probe of a pool: its questions are asked in turn until one gets NOERROR or NXDOMAIN.

use std::sync::Arc;

use super::ProbeQuestion;
use crate::snapshot::{CompiledPool, Liveness};
use crate::wire::{rcode, rcode_text};

const NONE_ALIVE: &str =
    "no backend is alive, and the log says why; check its address, and that `identity` suits it";

/// How a pool passed its probe, or why it did not.
pub type PoolResult = Result<Passed, String>;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Passed {
    /// The question at this place got an answer.
    Answered(usize),
    /// There is nothing to ask, and a backend is alive.
    Alive,
}

#[derive(Debug, Eq, PartialEq)]
pub enum CheckStep {
    /// Ask the pool this, and give the response code to [`PoolCheck::on_reply`].
    Ask(ProbeQuestion),
    /// A backend's first probe will decide. Look again shortly.
    Wait,
    Done(PoolResult),
}

pub struct PoolCheck {
    pool: Arc<CompiledPool>,
    questions: Arc<[ProbeQuestion]>,
    /// Where in `questions` it starts. It may be past their end, and wraps round.
    first: usize,
    failures: usize,
    result: Option<PoolResult>,
}

impl PoolCheck {
    pub(super) fn new(
        pool: Arc<CompiledPool>,
        questions: Arc<[ProbeQuestion]>,
        first: usize,
    ) -> Self {
        let missing = pool.waiting_for.as_ref();
        Self {
            result: missing.map(|missing| Err(format!("it is waiting for {missing}"))),
            pool,
            questions,
            first,
            failures: 0,
        }
    }

    pub fn pool(&self) -> &CompiledPool {
        &self.pool
    }

    pub fn step(&self) -> CheckStep {
        if let Some(result) = &self.result {
            CheckStep::Done(result.clone())
        } else if !self.questions.is_empty() {
            CheckStep::Ask(self.questions[self.current()].clone())
        } else if self.has_backend(Liveness::Alive) {
            CheckStep::Done(Ok(Passed::Alive))
        } else if self.has_backend(Liveness::Unknown) {
            CheckStep::Wait
        } else {
            CheckStep::Done(Err(self.why_none_is_alive()))
        }
    }

    /// Follows a [`CheckStep::Ask`]. No reply counts as SERVFAIL, as it would for a client.
    pub fn on_reply(&mut self, code: u16) {
        let current = self.current();
        if rcode::is_answer(code) {
            self.result = Some(Ok(Passed::Answered(current)));
            return;
        }
        self.failures += 1;
        let is_unreachable = code == rcode::SERVFAIL && !self.has_backend(Liveness::Alive);
        if self.pool.is_down() || is_unreachable {
            self.result = Some(Err(self.why_none_is_alive()));
        } else if self.failures == self.questions.len() {
            let why = format!("{}, got {}", self.questions[current], rcode_text(code));
            self.result = Some(Err(why));
        }
    }

    fn why_none_is_alive(&self) -> String {
        let mut backends = self.pool.backends.iter();
        let lacking = backends.find_map(|it| it.backend.egress_error());
        lacking.unwrap_or_else(|| NONE_ALIVE.into())
    }

    fn current(&self) -> usize {
        (self.first + self.failures) % self.questions.len()
    }

    fn has_backend(&self, liveness: Liveness) -> bool {
        let mut backends = self.pool.backends.iter();
        backends.any(|it| it.backend.liveness() == liveness)
    }
}
