//! Chooses which datagrams to drop while a listener's buffer is filling up.
//!
//! Left to itself the kernel would drop every tenant's alike. Reading a datagram costs far less than
//! answering it, so dropping those of the largest senders empties the buffer for all others.

use namegate_core::shares::Shares;

use super::permits::Holder;
use crate::sys::BATCH;

/// Which datagrams of one batch are dropped.
#[derive(Clone, Copy, Default)]
pub(super) struct Dropped(u64);

const _: () = assert!(BATCH <= u64::BITS as usize);

impl Dropped {
    /// `free` is the part of the buffer that is free, and so of a full batch that is kept. No sender
    /// loses its last datagram.
    #[cold]
    pub fn choose(senders: impl Iterator<Item = Holder>, free: f64) -> Self {
        let mut shares = Shares::new((BATCH as f64 * free) as usize);
        for (position, sender) in senders.enumerate() {
            shares.claim(sender, 1, position);
        }
        let mut dropped = 0;
        while shares
            .holdings()
            .largest()
            .is_some_and(|(_, count)| count > 1)
            && let Some(position) = shares.take_excess()
        {
            dropped |= 1 << position;
        }
        Self(dropped)
    }

    pub fn contains(self, position: usize) -> bool {
        self.0 >> position & 1 == 1
    }
}

#[cfg(test)]
mod tests {
    use namegate_core::ids::TenantSerial;

    use super::*;

    #[test]
    fn only_the_largest_senders_lose_datagrams() {
        let [flood, other_flood, quiet] = [(); 3].map(|()| Holder::Tenant(TenantSerial::fresh()));
        let batch = [vec![quiet; 3], vec![flood; 40], vec![other_flood; 21]].concat();
        let dropped = Dropped::choose(batch.iter().copied(), 15.0 / 64.0);
        let kept_of = |sender| {
            (0..BATCH)
                .filter(|at| batch[*at] == sender && !dropped.contains(*at))
                .count()
        };
        assert_eq!([flood, other_flood, quiet].map(kept_of), [6, 6, 3]);
    }
}
