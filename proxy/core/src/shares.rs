//! The one rule for all that tenants share: anyone may use what is free, and when a resource runs
//! short, its largest holder gives way.
//!
//! [`Holdings`] knows who that is. [`Shares`] also knows what each holder has, and so what it must
//! give back. [`FairQueue`] is for what is waited for, such as a worker's time.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::Hash;

use hashbrown::HashMap;
use lru::LruCache;

/// Whoever is charged. Mostly it is a tenant.
pub trait Holder: Copy + Hash + Ord {}

impl<K: Copy + Hash + Ord> Holder for K {}

/// How much each holder has of one resource.
pub struct Holdings<K> {
    /// No amount is 0.
    amounts: HashMap<K, usize>,
    by_amount: BTreeSet<(usize, K)>,
    total: usize,
}

impl<K> Default for Holdings<K> {
    fn default() -> Self {
        Self {
            amounts: HashMap::new(),
            by_amount: BTreeSet::new(),
            total: 0,
        }
    }
}

impl<K: Holder> Holdings<K> {
    pub fn total(&self) -> usize {
        self.total
    }

    pub fn of(&self, holder: K) -> usize {
        self.amounts.get(&holder).copied().unwrap_or(0)
    }

    pub fn largest(&self) -> Option<(K, usize)> {
        let (amount, holder) = self.by_amount.last()?;
        Some((*holder, *amount))
    }

    /// Whether nobody holds more.
    pub fn is_largest(&self, holder: K) -> bool {
        self.largest()
            .is_some_and(|(_, most)| self.of(holder) == most)
    }

    /// The holder that must give one unit up for `asker`. It is left with no less than `asker`
    /// then has, so the two never take turns at taking it back.
    pub fn gives_way_to(&self, asker: K) -> Option<K> {
        let (holder, amount) = self.largest()?;
        (amount > self.of(asker) + 1).then_some(holder)
    }

    pub fn add(&mut self, holder: K, amount: usize) {
        self.set(holder, self.of(holder) + amount);
    }

    pub fn remove(&mut self, holder: K, amount: usize) {
        self.set(holder, self.of(holder) - amount);
    }

    pub fn set(&mut self, holder: K, amount: usize) {
        let before = if amount == 0 {
            self.amounts.remove(&holder)
        } else {
            self.amounts.insert(holder, amount)
        };
        if let Some(before) = before {
            self.by_amount.remove(&(before, holder));
            self.total -= before;
        }
        if amount > 0 {
            self.by_amount.insert((amount, holder));
            self.total += amount;
        }
    }
}

/// One thing that a holder has, such as a connection. Each holder's sort oldest first.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Claim<K> {
    pub holder: K,
    number: u64,
}

/// A resource of a fixed size, and the claims on it.
pub struct Shares<K, T> {
    capacity: usize,
    holdings: Holdings<K>,
    claims: BTreeMap<Claim<K>, (usize, T)>,
    claims_made: u64,
}

impl<K: Holder, T> Shares<K, T> {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            holdings: Holdings::default(),
            claims: BTreeMap::new(),
            claims_made: 0,
        }
    }

    pub fn holdings(&self) -> &Holdings<K> {
        &self.holdings
    }

    /// Whether one more unit is free, or is due to `holder` from a larger one.
    pub fn admits(&self, holder: K) -> bool {
        !self.is_full() || self.holdings.gives_way_to(holder).is_some()
    }

    /// It always succeeds. [`Shares::take_excess`] then says who pays for it.
    pub fn claim(&mut self, holder: K, amount: usize, value: T) -> Claim<K> {
        self.claims_made += 1;
        let claim = Claim {
            holder,
            number: self.claims_made,
        };
        self.claims.insert(claim, (amount, value));
        self.holdings.add(holder, amount);
        claim
    }

    /// A claim that has ended is ignored.
    pub fn resize(&mut self, claim: Claim<K>, amount: usize) {
        if let Some((held, _)) = self.claims.get_mut(&claim) {
            let of_others = self.holdings.of(claim.holder) - *held;
            self.holdings.set(claim.holder, of_others + amount);
            *held = amount;
        }
    }

    /// Gives nothing if the claim has ended already.
    pub fn release(&mut self, claim: Claim<K>) -> Option<T> {
        let (amount, value) = self.claims.remove(&claim)?;
        self.holdings.remove(claim.holder, amount);
        Some(value)
    }

    /// The oldest claim of the largest holder.
    pub fn first_to_give_way(&self) -> Option<(Claim<K>, &T)> {
        self.oldest_of(self.holdings.largest()?.0)
    }

    pub fn oldest_of(&self, holder: K) -> Option<(Claim<K>, &T)> {
        let (claim, (_, value)) = self.claims.range(Claim { holder, number: 0 }..).next()?;
        (claim.holder == holder).then_some((*claim, value))
    }

    pub fn is_full(&self) -> bool {
        self.holdings.total() >= self.capacity
    }

    pub fn is_over(&self) -> bool {
        self.holdings.total() > self.capacity
    }

    /// While more is claimed than there is, ends the claim that gives way first.
    pub fn take_excess(&mut self) -> Option<T> {
        if self.is_over() {
            self.take_from_largest()
        } else {
            None
        }
    }

    pub fn take_from_largest(&mut self) -> Option<T> {
        let (claim, _) = self.first_to_give_way()?;
        self.release(claim)
    }
}

/// A queue in which holders take turns, so one with a thousand items delays another by one place.
pub struct FairQueue<K, T> {
    /// The least recently used has the next turn. No queue is empty.
    queues: LruCache<K, VecDeque<T>>,
    len: usize,
}

impl<K: Holder, T> Default for FairQueue<K, T> {
    fn default() -> Self {
        Self {
            queues: LruCache::unbounded(),
            len: 0,
        }
    }
}

impl<K: Holder, T> FairQueue<K, T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn holders(&self) -> usize {
        self.queues.len()
    }

    pub fn push(&mut self, holder: K, item: T) {
        self.len += 1;
        match self.queues.peek_mut(&holder) {
            Some(queue) => queue.push_back(item),
            None => {
                self.queues.put(holder, VecDeque::from([item]));
            }
        }
    }

    /// The holder whose turn it is, and its first item.
    pub fn front(&self) -> Option<(K, &T)> {
        let (holder, queue) = self.queues.peek_lru()?;
        Some((*holder, queue.front()?))
    }

    pub fn pop(&mut self) -> Option<T> {
        self.pop_of(self.front()?.0)
    }

    /// Takes the first item of `holder`, and ends its turn.
    pub fn pop_of(&mut self, holder: K) -> Option<T> {
        let queue = self.queues.get_mut(&holder)?;
        let item = queue.pop_front();
        if queue.is_empty() {
            self.queues.pop(&holder);
        }
        self.len -= 1;
        item
    }

    /// All other holders go before this one.
    pub fn end_turn(&mut self, holder: K) {
        self.queues.promote(&holder);
    }

    /// Puts `item` before all else that waits, if it is among those of `holder`.
    pub fn hurry(&mut self, holder: K, item: &T)
    where
        T: PartialEq,
    {
        if let Some(queue) = self.queues.peek_mut(&holder)
            && let Some(position) = queue.iter().position(|known| known == item)
            && let Some(item) = queue.remove(position)
        {
            queue.push_front(item);
            self.queues.demote(&holder);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_is_lent_to_one_holder_who_gives_it_back_oldest_first_down_to_an_equal_share() {
        let mut shares = Shares::new(6);
        for number in 0..6 {
            assert!(shares.admits('b'));
            shares.claim('b', 1, number);
        }
        assert!(!shares.admits('b'));
        let mut given_back = Vec::new();
        while shares.admits('a') {
            shares.claim('a', 1, 9);
            given_back.extend(shares.take_excess());
            assert_eq!(shares.take_excess(), None);
        }
        assert_eq!(given_back, [0, 1, 2]);
        assert!(!shares.admits('b'));
    }

    #[test]
    fn a_claim_that_was_taken_is_not_released_or_resized_again() {
        let mut shares = Shares::new(10);
        let small = shares.claim('a', 3, "small");
        let large = shares.claim('b', 2, "large");
        shares.resize(large, 8);
        assert_eq!(shares.take_excess(), Some("large"));
        shares.resize(large, 5);
        assert_eq!(shares.release(large), None);
        assert_eq!(shares.holdings().total(), 3);
        assert_eq!(shares.release(small), Some("small"));
        assert_eq!(shares.holdings().largest(), None);
    }

    #[test]
    fn holders_take_turns_unless_an_item_is_hurried() {
        let mut queue = FairQueue::default();
        for (holder, item) in [('b', 1), ('b', 2), ('b', 3), ('a', 4), ('c', 5), ('c', 6)] {
            queue.push(holder, item);
        }
        queue.hurry('c', &6);
        let order = Vec::from_iter(std::iter::from_fn(|| queue.pop()));
        assert_eq!(order, [6, 1, 4, 5, 2, 3]);
        assert!(queue.is_empty());
    }
}
