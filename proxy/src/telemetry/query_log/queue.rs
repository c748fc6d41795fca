//! The entries that wait between the workers and a writer. When there are too many, the tenant with
//! most loses its oldest.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use namegate_core::ids::TenantSerial;
use namegate_core::shares::Shares;
use parking_lot::{Condvar, Mutex};

/// What a batch takes beside its bytes: its place in the queue, and the allocator's header.
const BATCH_OVERHEAD: usize = 128;
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// Whole entries of one tenant.
#[derive(Default)]
pub(super) struct Batch {
    /// `None` stands for all the queries that have no tenant.
    pub tenant: Option<TenantSerial>,
    pub bytes: Vec<u8>,
    pub entries: u64,
}

type Batches = Shares<Option<TenantSerial>, Batch>;

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Request {
    Reopen,
    Stop,
}

pub struct Queue {
    name: &'static str,
    capacity: usize,
    /// Never held while anything is written.
    waiting: Mutex<Waiting>,
    has_work: Condvar,
    pub written: AtomicU64,
    pub dropped: AtomicU64,
}

struct Waiting {
    batches: Batches,
    request: Option<Request>,
    warned_at: Option<Instant>,
}

impl Queue {
    pub(super) fn new(name: &'static str, capacity: usize) -> Self {
        Self {
            name,
            capacity,
            waiting: Mutex::new(Waiting {
                batches: Shares::new(capacity),
                request: None,
                warned_at: None,
            }),
            has_work: Condvar::new(),
            written: AtomicU64::new(0),
            dropped: AtomicU64::new(0),
        }
    }

    pub(super) fn add(&self, batches: impl Iterator<Item = Batch>) {
        let mut waiting = self.waiting.lock();
        for mut batch in batches {
            batch.bytes.shrink_to_fit();
            let size = batch.bytes.len() + BATCH_OVERHEAD;
            waiting.batches.claim(batch.tenant, size, batch);
        }
        let mut has_dropped = false;
        while let Some(lost) = waiting.batches.take_excess() {
            self.dropped.fetch_add(lost.entries, Relaxed);
            has_dropped = true;
        }
        let is_old = |at: Instant| at.elapsed() >= WARNING_INTERVAL;
        let should_warn = has_dropped && waiting.warned_at.is_none_or(is_old);
        if should_warn {
            waiting.warned_at = Some(Instant::now());
        }
        drop(waiting);
        self.has_work.notify_one();
        // A writer that is stuck in a write cannot say so itself.
        if should_warn {
            tracing::warn!("{} is behind, and drops entries", self.name);
        }
    }

    pub(super) fn request(&self, request: Request) {
        let mut waiting = self.waiting.lock();
        waiting.request = waiting.request.max(Some(request));
        self.has_work.notify_one();
    }

    /// Waits for work, and takes all of it, so every tenant is served in each round. A tenant's
    /// batches keep their order.
    pub(super) fn take(&self) -> (Vec<Batch>, Option<Request>) {
        let mut waiting = self.waiting.lock();
        while waiting.batches.holdings().total() == 0 && waiting.request.is_none() {
            self.has_work.wait(&mut waiting);
        }
        let mut batches = std::mem::replace(&mut waiting.batches, Shares::new(self.capacity));
        let request = waiting.request.take();
        drop(waiting);
        let batches = std::iter::from_fn(|| batches.take_from_largest());
        (batches.collect(), request)
    }
}
