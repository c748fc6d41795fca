//! Whether a backend is alive: `. SOA` gets any well-formed reply but SERVFAIL.

use super::ProbeReply;
use super::rise_fall::{Effect, RiseFall, Thresholds};
use crate::snapshot::{CompiledBackend, Liveness};
use crate::wire::rcode;

/// A backend went up or down.
#[derive(Debug, Eq, PartialEq)]
pub struct LivenessChange {
    pub liveness: Liveness,
    /// Empty if it went up.
    pub why: String,
}

/// The only writer of its backend's liveness.
pub(super) struct BackendHealth {
    compiled: CompiledBackend,
    counter: RiseFall,
}

impl BackendHealth {
    /// It carries on from `earlier`, under the thresholds of `compiled`.
    pub fn new(compiled: &CompiledBackend, earlier: Option<Self>) -> Self {
        Self {
            compiled: compiled.clone(),
            counter: earlier.map(|it| it.counter).unwrap_or_default(),
        }
    }

    pub fn record(&mut self, reply: ProbeReply) -> Option<LivenessChange> {
        let (liveness, result) = match reply {
            Ok(rcode::SERVFAIL) => (
                Liveness::Failing,
                Err("it answers . SOA with SERVFAIL".into()),
            ),
            Ok(_) => (Liveness::Alive, Ok(())),
            Err(why) => (Liveness::Dead, Err(why)),
        };
        let CompiledBackend { rise, fall, .. } = self.compiled;
        let effect = self.counter.record(&result, Thresholds { rise, fall });
        // A backend that stays down may still move between failing and dead.
        if effect != Effect::Outweighed {
            self.compiled.backend.set_liveness(liveness);
        }
        let why = result.err().unwrap_or_default();
        (effect == Effect::Changed).then_some(LivenessChange { liveness, why })
    }
}
