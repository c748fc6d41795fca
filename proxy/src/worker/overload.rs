//! Chooses which datagrams to drop while a listener's buffer is filling up.
//!
//! Left to itself the kernel would drop every tenant's alike. Reading a datagram costs far less than
//! answering it, so dropping those of the largest senders empties the buffer for all others.

use hashbrown::HashMap;
use namegate_core::shares::Shares;

use super::permits::Holder;
use crate::sys::BATCH;

/// The counts of recent datagrams are halved after this many batches.
const HALF_LIFE: usize = 16;
/// A sender with no more recent datagrams than this loses none, so a short burst is safe.
const SMALL_COUNT: usize = 40;

#[derive(Default)]
pub(super) struct Overload {
    recent: HashMap<Holder, usize>,
    batches: usize,
}

/// Which datagrams of one batch are dropped.
#[derive(Clone, Copy, Default)]
pub(super) struct Dropped(u64);

const _: () = assert!(BATCH <= u64::BITS as usize);

impl Overload {
    /// `free` is the part of the buffer that is free, and so of a full batch that the large senders
    /// keep.
    #[cold]
    pub fn choose(
        &mut self,
        senders: impl Iterator<Item = Holder>,
        free: f64,
        tenants: usize,
    ) -> Dropped {
        self.batches += 1;
        if self.batches.is_multiple_of(HALF_LIFE) {
            self.recent.retain(|_, count| {
                *count /= 2;
                *count > 0
            });
        }
        let mut large = Vec::new();
        for (position, sender) in senders.enumerate() {
            let count = self.recent.entry(sender).or_default();
            *count += 1;
            if *count > SMALL_COUNT {
                large.push((sender, position));
            }
        }
        // A lone tenant has nobody to give way to, and the kernel drops its excess for less.
        if tenants < 2
            && large
                .iter()
                .all(|(sender, _)| matches!(sender, Holder::Tenant(_)))
        {
            return Dropped::default();
        }
        let mut shares = Shares::new((BATCH as f64 * free) as usize);
        for (sender, position) in large {
            shares.claim(sender, 1, position);
        }
        let mut dropped = 0;
        while let Some(position) = shares.take_excess() {
            dropped |= 1 << position;
        }
        Dropped(dropped)
    }
}

impl Dropped {
    pub fn contains(self, position: usize) -> bool {
        self.0 >> position & 1 == 1
    }
}

#[cfg(test)]
mod tests {
    use namegate_core::ids::TenantSerial;

    use super::*;

    /// How many each sender keeps of `batch`, after a while in which the first two flooded.
    fn kept(senders: [Holder; 3], batch: [usize; 3], tenants: usize) -> [usize; 3] {
        let mut overload = Overload::default();
        for _ in 0..100 {
            overload.choose(senders[..2].repeat(BATCH / 2).into_iter(), 0.25, tenants);
        }
        let batch = [0, 1, 2]
            .map(|index| vec![senders[index]; batch[index]])
            .concat();
        let dropped = overload.choose(batch.iter().copied(), 0.25, tenants);
        senders.map(|sender| {
            (0..BATCH)
                .filter(|at| batch[*at] == sender && !dropped.contains(*at))
                .count()
        })
    }

    fn tenant() -> Holder {
        Holder::Tenant(TenantSerial::fresh())
    }

    #[test]
    fn those_who_flood_share_what_is_kept_and_a_quiet_tenants_burst_is_safe() {
        assert_eq!(
            kept([tenant(), tenant(), tenant()], [24, 10, 30], 3),
            [8, 8, 30]
        );
    }

    #[test]
    fn a_lone_tenant_is_shed_only_beside_strangers() {
        let lone = tenant();
        assert_eq!(
            kept([lone, lone, Holder::ThisHost], [32, 31, 1], 1),
            [63, 63, 1]
        );
        assert_eq!(
            kept([Holder::Nobody, Holder::Nobody, lone], [30, 30, 4], 1),
            [16, 16, 4]
        );
    }
}
