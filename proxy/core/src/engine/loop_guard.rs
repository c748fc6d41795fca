//! Stops queries that have come back from the pool that they are about to be sent to.
//!
//! The proxy's own loop probe is known by its name. Any other query is known only by its copies:
//! each time round a loop, one more is in flight. So once a loop has been found, the copies that
//! its tenant may have are limited.

use hashbrown::HashMap;

use super::Engine;
use super::in_flight::InFlight;
use super::io::Io;
use super::query::{QueryContext, QueryId, ReplyTo};
use crate::ids::{PoolSlot, TenantSerial};
use crate::policy::Policies;

/// On one worker. Above 1, so that clients who ask at the same moment are seldom mistaken.
const MAX_COPIES: usize = 4;
const MIN_SWEEP_SIZE: usize = 256;

#[derive(Default)]
pub(super) struct LoopGuard {
    /// Queries that were in flight when last looked at.
    copies: HashMap<Key, Vec<QueryId>>,
}

#[derive(Eq, Hash, PartialEq)]
pub(super) struct Key {
    tenant: TenantSerial,
    pool: PoolSlot,
    name: Vec<u8>,
    qtype: u16,
}

pub(super) enum LoopCheck {
    Pass,
    /// It passes, and must then be given to [`LoopGuard::count`].
    Count(Key),
    Stop,
}

impl<I: Io, P: Policies> Engine<I, P> {
    #[inline]
    pub(super) fn check_for_loop(
        &mut self,
        context: &QueryContext<'_>,
        reply_to: &ReplyTo<I::ReplyTarget>,
    ) -> LoopCheck {
        let pool = &self.snapshot.pools[context.pool.expect("its pool was chosen")];
        // The pool's own probe must be able to find that it works again.
        if !pool.loops.may_concern(context.query.name()) || matches!(reply_to, ReplyTo::Probe(_)) {
            return LoopCheck::Pass;
        }
        self.check_suspect(context)
    }

    #[cold]
    fn check_suspect(&mut self, context: &QueryContext<'_>) -> LoopCheck {
        let pool = &self.snapshot.pools[context.pool.expect("its pool was chosen")];
        let tenant = &self.snapshot.tenants[context.matched.tenant.expect("its tenant was found")];
        if pool.loops.note_return(context.query.name(), &tenant.name) {
            return LoopCheck::Stop;
        }
        if !pool.loops.is_looping(tenant.serial) {
            return LoopCheck::Pass;
        }
        let key = Key {
            tenant: tenant.serial,
            pool: pool.slot,
            name: context.query.name().to_ascii_lowercase(),
            qtype: context.query.qtype(),
        };
        if self.loop_guard.copies_of(&key, &self.in_flight) < MAX_COPIES {
            LoopCheck::Count(key)
        } else {
            LoopCheck::Stop
        }
    }
}

impl LoopGuard {
    #[cold]
    pub fn count<T>(&mut self, key: Key, id: QueryId, in_flight: &InFlight<T>) {
        // A sweep leaves at most one entry for each query in flight, so its cost is spread thin.
        if self.copies.len() >= MIN_SWEEP_SIZE + 2 * in_flight.len() {
            self.copies
                .retain(|_, ids| ids.iter().any(|id| in_flight.get(*id).is_some()));
            self.copies.shrink_to_fit();
        }
        self.copies.entry(key).or_default().push(id);
    }

    fn copies_of<T>(&mut self, key: &Key, in_flight: &InFlight<T>) -> usize {
        let Some(ids) = self.copies.get_mut(key) else {
            return 0;
        };
        ids.retain(|id| in_flight.get(*id).is_some());
        ids.len()
    }
}
