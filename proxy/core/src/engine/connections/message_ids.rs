//! The message IDs in use on one connection.

use hashbrown::HashMap;
use rand::Rng;
use slotmap::Key;

use crate::engine::query::QueryId;
use crate::time::Time;

/// UDP sockets are replaced often, so that their ports cannot be learnt (RFC 5452 §9.2).
const DATAGRAMS_PER_SOCKET: u32 = 256;

/// How a connection chooses IDs.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub(in crate::engine) enum IdPolicy {
    /// They count up, and one is used again once its reply has come.
    Sequential,
    /// They count up, and none is used twice. This is for connections that tenants share while they
    /// get different answers: a reply that a backend repeats late must not match another tenant's
    /// query for the same name.
    SingleUse,
    /// For UDP. They are unpredictable (RFC 5452 §9.2), and none is used twice, since datagrams are
    /// duplicated.
    Random,
}

/// One send of a query.
#[derive(Clone, Copy)]
pub(super) struct Attempt {
    /// It may have ended, or stopped waiting for this send.
    pub query: QueryId,
    /// How many queries were sent on the connection before it.
    pub sequence: u32,
    pub sent_at: Time,
}

/// An ID stays reserved until its reply comes, even when its query has ended. So a late reply is
/// never taken for a later query.
pub(super) struct MessageIds {
    policy: IdPolicy,
    reserved: HashMap<u16, Attempt>,
    sent: u32,
}

impl MessageIds {
    pub fn new(policy: IdPolicy) -> Self {
        Self {
            policy,
            reserved: HashMap::new(),
            sent: 0,
        }
    }

    pub fn policy(&self) -> IdPolicy {
        self.policy
    }

    pub fn sent(&self) -> u32 {
        self.sent
    }

    pub fn reserved(&self) -> usize {
        self.reserved.len()
    }

    /// Whether the connection has carried all the queries that it may.
    pub fn is_used_up(&self) -> bool {
        let limit = match self.policy {
            IdPolicy::Sequential => u32::MAX,
            IdPolicy::SingleUse => 1 << 16,
            IdPolicy::Random => DATAGRAMS_PER_SOCKET,
        };
        self.sent == limit
    }

    /// Reserves an ID that is free. The caller keeps the number reserved far below 65,536.
    #[inline]
    pub fn reserve(&mut self, query: QueryId, random: &mut impl Rng, now: Time) -> u16 {
        let attempt = Attempt {
            query,
            sequence: self.sent,
            sent_at: now,
        };
        let mut counter = self.sent as u16;
        self.sent += 1;
        loop {
            let id = match self.policy {
                IdPolicy::Random => random.next_u32() as u16,
                IdPolicy::Sequential | IdPolicy::SingleUse => counter,
            };
            if self.reserved.try_insert(id, attempt).is_ok() {
                return id;
            }
            counter = counter.wrapping_add(1);
        }
    }

    /// The send with this ID, unless its reply has come.
    #[inline]
    pub fn get(&self, id: u16) -> Option<Attempt> {
        let attempt = self.reserved.get(&id)?;
        (!attempt.query.is_null()).then_some(*attempt)
    }

    /// The reply with this ID has come.
    #[inline]
    pub fn release(&mut self, id: u16) {
        if self.policy != IdPolicy::Random {
            self.reserved.remove(&id);
        } else if let Some(attempt) = self.reserved.get_mut(&id) {
            attempt.query = QueryId::default();
        }
    }

    /// The queries that were sent and not answered, in the order of sending.
    pub fn into_unanswered(self) -> impl Iterator<Item = QueryId> {
        let mut attempts: Vec<Attempt> = self.reserved.into_values().collect();
        attempts.sort_unstable_by_key(|attempt| attempt.sequence);
        attempts.into_iter().map(|attempt| attempt.query)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::SeedableRng;
    use rand::rngs::StdRng;

    use super::*;

    /// Sends queries that are answered at once, until `count` or until the IDs are used up.
    fn exchange(ids: &mut MessageIds, count: usize) -> Vec<u16> {
        let mut random = StdRng::seed_from_u64(3);
        let mut used = Vec::new();
        while used.len() < count && !ids.is_used_up() {
            let id = ids.reserve(QueryId::default(), &mut random, Time(0));
            ids.release(id);
            used.push(id);
        }
        used
    }

    #[test]
    fn an_unanswered_id_is_skipped_when_the_counter_wraps() {
        let mut ids = MessageIds::new(IdPolicy::Sequential);
        let mut random = StdRng::seed_from_u64(1);
        let query = slotmap::SlotMap::with_key().insert(());
        let unanswered = ids.reserve(query, &mut random, Time(7));

        let later = exchange(&mut ids, 200_000);

        assert_eq!(later.len(), 200_000);
        assert!(!later.contains(&unanswered));
        assert_eq!(ids.get(unanswered).map(|it| it.sent_at), Some(Time(7)));
    }

    #[test]
    fn where_tenants_share_a_connection_no_id_is_used_twice() {
        for (policy, lifetime) in [(IdPolicy::SingleUse, 65_536), (IdPolicy::Random, 256)] {
            let used = exchange(&mut MessageIds::new(policy), 200_000);
            assert_eq!(used.len(), lifetime);
            assert_eq!(BTreeSet::from_iter(used).len(), lifetime);
        }
    }
}
