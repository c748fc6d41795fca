//! Readiness: an example of each threshold, and seeded sequences held against their history.

mod direct;
mod examples;
mod loops;
mod sequences;
mod tenants;

use std::sync::Arc;
use std::time::Duration;

use namegate_core::digest::Digest;
use namegate_core::readiness::*;
use namegate_core::rules::Access;
use namegate_core::snapshot::{Backend, Gated, Resources, Snapshot};
use namegate_core::time::Time;
use namegate_model::*;

const LISTENERS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Gate {
    ByHand,
    ByApply,
}

/// Drives a `Readiness` as the binary does.
struct Node {
    readiness: Readiness,
    snapshot: Arc<Snapshot>,
    now: Time,
}

impl Node {
    fn new() -> Self {
        Self {
            readiness: Readiness::new(LISTENERS),
            snapshot: Arc::default(),
            now: Time(1 << 42),
        }
    }

    fn install(&mut self, rules: &Value, gates: &[(&str, Gate)]) {
        let rules = valid_rules(&rules.to_string()).rules.into();
        let resources = Resources {
            keys: [("key".into(), b"secret"[..].into())].into(),
            ..Resources::default()
        };
        let mut next = (self.snapshot).next(1, Digest::default(), rules, &resources, 1 << 10);
        for (name, gate) in gates {
            let gated = Gated {
                by_hand: *gate == Gate::ByHand,
                withdrawn: match gate {
                    Gate::ByHand => Vec::new(),
                    Gate::ByApply => vec![Access::Tenant],
                },
            };
            let slot = next.tenants.slot_of(name).unwrap();
            next.gates.insert(slot, gated);
        }
        self.snapshot = Arc::new(next);
        let questions = Questions::new(&self.snapshot);
        self.readiness
            .install(self.snapshot.clone(), &questions, self.now);
    }

    /// It is told the time only when it asked to be.
    fn wait(&mut self, millis: u64) {
        let end = self.now + Duration::from_millis(millis);
        while let Some(deadline) = self.readiness.next_deadline(self.now)
            && deadline <= end
        {
            assert!(deadline > self.now);
            self.now = deadline;
            self.readiness.on_time(deadline);
        }
        self.now = end;
    }

    /// The backend at `127.0.0.1:port`.
    fn backend(&self, port: u16) -> Arc<Backend> {
        let mut backends = self.snapshot.backends.iter().map(|it| &it.backend);
        let found = backends.find(|it| it.key.address.port() == port);
        found.unwrap().clone()
    }

    fn probe_backend(&mut self, port: u16, reply: ProbeReply) -> Option<LivenessChange> {
        let serial = self.backend(port).serial;
        let result = BackendResult {
            unanswered: 0,
            reply: BackendReply::Root(reply),
        };
        self.readiness.on_backend_probe(serial, result)
    }

    fn probe_listener(&mut self, index: usize, reply: ProbeReply) {
        let listener = Listener {
            index,
            transport: Transport::Udp,
            address: ([127, 0, 0, 1], 53 + index as u16).into(),
        };
        self.readiness.on_listener_probe(listener, reply, self.now);
    }

    fn probe_id(&self, pool: &str) -> PoolProbeId {
        let slot = self.snapshot.pools.slot_of(pool).unwrap();
        let mut probes = self.readiness.pool_probes();
        probes.find(|id| id.slot == slot).unwrap()
    }

    /// Gives the result without reporting it, or nothing if the check has to wait.
    fn check_pool(
        &self,
        pool: &str,
        mut answer: impl FnMut(&ProbeQuestion) -> u16,
    ) -> Option<PoolResult> {
        let check = self.readiness.start_pool_check(self.probe_id(pool));
        let mut check = check.unwrap();
        for _ in 0..100 {
            match check.step() {
                CheckStep::Ask(question) => check.on_reply(answer(&question)),
                CheckStep::Wait => return None,
                CheckStep::Done(result) => return Some(result),
            }
        }
        panic!("the check does not end");
    }

    /// Gives the questions that it asked.
    fn probe_pool(&mut self, pool: &str, answer: impl Fn(&ProbeQuestion) -> u16) -> Vec<String> {
        let mut asked = Vec::new();
        let result = self.check_pool(pool, |question| {
            asked.push(question.to_string());
            answer(question)
        });
        if let Some(result) = result {
            let id = self.probe_id(pool);
            self.readiness.on_pool_probe(id, result, self.now);
        }
        asked
    }

    fn verification(&self, pool: &str) -> Verification {
        self.readiness.pool(pool).unwrap().verification()
    }
}

fn silence() -> ProbeReply {
    Err("it gives no reply".into())
}
