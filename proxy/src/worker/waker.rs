//! Wakes one task of the same worker. Unlike `tokio::sync::Notify`, it takes no lock.

use std::cell::RefCell;
use std::task::Waker;

/// It remembers no wake, so the task must register before it looks at the state that it waits for.
#[derive(Default)]
pub(super) struct TaskWaker(RefCell<Option<Waker>>);

impl TaskWaker {
    pub fn register(&self, waker: &Waker) {
        let mut known = self.0.borrow_mut();
        if !known.as_ref().is_some_and(|known| known.will_wake(waker)) {
            *known = Some(waker.clone());
        }
    }

    pub fn wake(&self) {
        if let Some(waker) = &*self.0.borrow() {
            waker.wake_by_ref();
        }
    }
}
