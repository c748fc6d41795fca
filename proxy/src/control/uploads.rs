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
/// What it takes to keep a file, beside its bytes.
const OVERHEAD_BYTES: usize = 256;
const LIFETIME: Duration = Duration::from_secs(600);

struct Upload {
    bytes: Arc<[u8]>,
    received_at: Instant,
}

impl Upload {
    fn cost(&self) -> usize {
        self.bytes.len() + OVERHEAD_BYTES
    }
}

#[derive(Default)]
pub struct Uploads(Mutex<Waiting>);

#[derive(Default)]
struct Waiting {
    files: HashMap<Digest, Upload>,
    /// The sum of their costs.
    total: usize,
}

impl Uploads {
    /// Gives false if too much is waiting already.
    pub fn add(&self, digest: Digest, bytes: Arc<[u8]>) -> bool {
        let received_at = Instant::now();
        let upload = Upload { bytes, received_at };
        let mut waiting = self.0.lock();
        if !waiting.files.contains_key(&digest) {
            if waiting.total + upload.cost() > MAX_TOTAL_BYTES {
                return false;
            }
            waiting.total += upload.cost();
        }
        waiting.files.insert(digest, upload);
        true
    }

    pub fn get(&self, digest: &Digest) -> Option<Arc<[u8]>> {
        Some(self.0.lock().files.get(digest)?.bytes.clone())
    }

    /// For a file that is on disk now.
    pub fn forget(&self, digest: &Digest) {
        let mut waiting = self.0.lock();
        if let Some(upload) = waiting.files.remove(digest) {
            waiting.total -= upload.cost();
        }
    }

    pub fn expire(&self) {
        let Waiting { files, total } = &mut *self.0.lock();
        for (_, upload) in files.extract_if(|_, upload| upload.received_at.elapsed() >= LIFETIME) {
            *total -= upload.cost();
        }
        if files.is_empty() {
            files.shrink_to_fit();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_their_size_limits_uploads_and_a_repeat_costs_nothing() {
        let uploads = Uploads::default();
        let digest = |number: usize| Digest::of(&number.to_be_bytes());
        let mebibyte: Arc<[u8]> = vec![0; 1 << 20].into();
        assert!((0..20_000).all(|number| uploads.add(digest(number), [1].into())));
        let add_large = |number: usize| uploads.add(digest(20_000 + number), mebibyte.clone());
        let fitting = (0..2000).take_while(|number| add_large(*number)).count();
        assert!((1000..1024).contains(&fitting), "{fitting}");
        assert!(add_large(0));
        uploads.forget(&digest(20_000));
        assert!(add_large(fitting) && !add_large(fitting + 1));
    }
}
