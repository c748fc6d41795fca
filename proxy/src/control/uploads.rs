//! Modules and lists that were uploaded for an apply that has not come yet.
//!
//! They wait in memory: a full disk then cannot stop an upload, and so cannot stop the withdrawal that follows it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use namegate_core::digest::Digest;
use parking_lot::Mutex;

const MAX_TOTAL_BYTES: usize = 1 << 30;
const MAX_FILES: usize = 16_384;
const LIFE: Duration = Duration::from_secs(600);

/// Its bytes, and when they came.
type Upload = (Arc<[u8]>, Instant);

#[derive(Default)]
pub struct Uploads(Mutex<HashMap<Digest, Upload>>);

impl Uploads {
    /// Gives false if too much is waiting already.
    pub fn add(&self, digest: Digest, bytes: Arc<[u8]>) -> bool {
        let mut waiting = self.0.lock();
        waiting.remove(&digest);
        let total = waiting
            .values()
            .map(|(bytes, _)| bytes.len())
            .sum::<usize>()
            + bytes.len();
        let has_room = total <= MAX_TOTAL_BYTES && waiting.len() < MAX_FILES;
        waiting.extend(has_room.then(|| (digest, (bytes, Instant::now()))));
        has_room
    }

    pub fn get(&self, digest: &Digest) -> Option<Arc<[u8]>> {
        self.0.lock().get(digest).map(|(bytes, _)| bytes.clone())
    }

    /// For files that are on disk now.
    pub fn forget<'a>(&self, digests: impl Iterator<Item = &'a Digest>) {
        let mut waiting = self.0.lock();
        digests.for_each(|digest| _ = waiting.remove(digest));
    }

    pub fn expire(&self) {
        self.0.lock().retain(|_, (_, since)| since.elapsed() < LIFE);
    }
}
