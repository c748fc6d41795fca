//! The rules in service, as every thread reads them.

use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use namegate_core::snapshot::Snapshot;

#[derive(Clone, Default)]
pub struct ActiveRules(Arc<ArcSwap<Snapshot>>);

impl ActiveRules {
    /// For a quick look.
    pub fn load(&self) -> Guard<Arc<Snapshot>> {
        self.0.load()
    }

    /// For keeping.
    pub fn load_full(&self) -> Arc<Snapshot> {
        self.0.load_full()
    }

    /// Only `control` calls this, under one lock. Gives the snapshot that served before.
    pub fn replace(&self, next: Arc<Snapshot>) -> Arc<Snapshot> {
        self.0.swap(next)
    }
}
