//! Modules and lists that were uploaded for an apply that has not come yet.
//!
//! They wait in memory: a full disk then cannot stop an upload, and so cannot stop the withdrawal
//! that follows it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use namegate_core::digest::Digest;
use parking_lot::Mutex;

const MAX_TOTAL_BYTES: usize = 1 << 30;
const MAX_FILES: usize = 16_384;
const LIFETIME: Duration = Duration::from_secs(600);

struct Upload {
    bytes: Arc<[u8]>,
    received_at: Instant,
}

#[derive(Default)]
pub struct Uploads(Mutex<HashMap<Digest, Upload>>);

impl Uploads {
    /// Gives false if too much is waiting already.
    pub fn add(&self, digest: Digest, bytes: Arc<[u8]>) -> bool {
        let mut waiting = self.0.lock();
        waiting.remove(&digest);
        let total: usize = waiting.values().map(|upload| upload.bytes.len()).sum();
        if total + bytes.len() > MAX_TOTAL_BYTES || waiting.len() >= MAX_FILES {
            return false;
        }
        let received_at = Instant::now();
        waiting.insert(digest, Upload { bytes, received_at });
        true
    }

    pub fn get(&self, digest: &Digest) -> Option<Arc<[u8]>> {
        Some(self.0.lock().get(digest)?.bytes.clone())
    }

    /// For a file that is on disk now.
    pub fn forget(&self, digest: &Digest) {
        self.0.lock().remove(digest);
    }

    pub fn expire(&self) {
        self.0
            .lock()
            .retain(|_, upload| upload.received_at.elapsed() < LIFETIME);
    }
}
