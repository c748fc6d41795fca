//! One worker's newest entries. They are handed to the writer in batches, so a query takes no lock.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use namegate_core::engine::Event;
use namegate_core::ids::Slot;

use super::queue::{Batch, Queue};

/// Entries are handed over when there are this many bytes, or after this long.
const FLUSH_BYTES: usize = 32 << 10;
const FLUSH_DELAY: Duration = Duration::from_millis(20);

pub(super) struct Buffer(Rc<RefCell<Pending>>);

struct Pending {
    queue: Arc<Queue>,
    /// The first is for queries that have no tenant, and the rest go by tenant slot.
    batches: Vec<Batch>,
    /// The places in `batches` of those that have entries.
    used: Vec<usize>,
    bytes: usize,
    is_timer_set: bool,
}

impl Buffer {
    pub fn new(queue: Arc<Queue>) -> Self {
        Self(Rc::new(RefCell::new(Pending {
            queue,
            batches: Vec::new(),
            used: Vec::new(),
            bytes: 0,
            is_timer_set: false,
        })))
    }

    pub fn add(&self, event: &Event<'_>, encode: fn(&Event<'_>, &mut Vec<u8>)) {
        let mut pending = self.0.borrow_mut();
        let batch = pending.batch_for(event);
        let before = batch.bytes.len();
        encode(event, &mut batch.bytes);
        batch.entries += 1;
        let added = batch.bytes.len() - before;
        pending.bytes += added;
        if pending.bytes >= FLUSH_BYTES {
            pending.flush();
        } else if !pending.is_timer_set {
            pending.is_timer_set = true;
            tokio::task::spawn_local(flush_later(self.0.clone()));
        }
    }

    pub fn flush(&self) {
        self.0.borrow_mut().flush();
    }
}

async fn flush_later(pending: Rc<RefCell<Pending>>) {
    tokio::time::sleep(FLUSH_DELAY).await;
    let mut pending = pending.borrow_mut();
    pending.is_timer_set = false;
    pending.flush();
}

impl Pending {
    fn batch_for(&mut self, event: &Event<'_>) -> &mut Batch {
        let tenant = event.tenant().map(|tenant| tenant.serial);
        let place = event.matched.tenant.map_or(0, |slot| slot.index() + 1);
        if place >= self.batches.len() {
            self.batches.resize_with(place + 1, Batch::default);
        }
        // An apply may have given the slot to another tenant.
        if self.batches[place].entries > 0 && self.batches[place].tenant != tenant {
            self.flush();
        }
        let batch = &mut self.batches[place];
        if batch.entries == 0 {
            batch.tenant = tenant;
            self.used.push(place);
        }
        batch
    }

    fn flush(&mut self) {
        let used = self.used.drain(..);
        (self.queue).add(used.map(|place| std::mem::take(&mut self.batches[place])));
        self.bytes = 0;
    }
}
