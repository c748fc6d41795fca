//! Shows finished queries to whoever is looking. While nobody is, it costs a query one read of a
//! flag.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arc_swap::ArcSwap;
use namegate_core::engine::Event;

/// Beyond this, the live views would themselves be the load.
const MAX_OBSERVERS: usize = 16;

/// Runs on the workers, so it must never wait.
pub trait Observer: Send + Sync {
    fn observe(&self, event: &Event<'_>);
}

pub struct Tap {
    count: AtomicUsize,
    observers: ArcSwap<Vec<Arc<dyn Observer>>>,
}

/// Observing ends when it is dropped.
pub struct Subscription {
    tap: Arc<Tap>,
    observer: Arc<dyn Observer>,
}

impl Tap {
    /// With `is_always_observed`, the workers have a use for every query besides the live views.
    pub fn new(is_always_observed: bool) -> Self {
        Self {
            count: AtomicUsize::new(is_always_observed.into()),
            observers: ArcSwap::default(),
        }
    }

    pub fn is_observed(&self) -> bool {
        self.count.load(Relaxed) > 0
    }

    pub fn observe(&self, event: &Event<'_>) {
        for observer in self.observers.load().iter() {
            observer.observe(event);
        }
    }

    pub fn subscribe(self: &Arc<Self>, observer: Arc<dyn Observer>) -> Option<Subscription> {
        self.count
            .fetch_update(Relaxed, Relaxed, |count| {
                (count < MAX_OBSERVERS).then_some(count + 1)
            })
            .ok()?;
        self.observers
            .rcu(|all| all.iter().chain([&observer]).cloned().collect::<Vec<_>>());
        Some(Subscription {
            tap: self.clone(),
            observer,
        })
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.tap.observers.rcu(|all| {
            all.iter()
                .filter(|other| !Arc::ptr_eq(other, &self.observer))
                .cloned()
                .collect::<Vec<_>>()
        });
        self.tap.count.fetch_sub(1, Relaxed);
    }
}
