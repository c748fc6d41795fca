//! The groups that wait for a connection to one backend.

use std::collections::VecDeque;

use super::GroupId;

/// Whether a group's tenant held a connection to the backend when the group began to wait.
#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub(super) enum Holding {
    #[default]
    None,
    Some,
}

/// Two queues that are served alternately, so a tenant with a thousand waiting groups delays one
/// that has no connection by a single place.
#[derive(Default)]
pub(super) struct WaitQueue {
    /// By [`Holding`].
    queues: [VecDeque<GroupId>; 2],
    next: Holding,
}

impl WaitQueue {
    pub fn len(&self) -> usize {
        self.queues[0].len() + self.queues[1].len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn push(&mut self, queue: Holding, group: GroupId) {
        self.queues[queue as usize].push_back(group);
    }

    /// The queue to serve now.
    pub fn alternate(&mut self) -> Holding {
        let other = match self.next {
            Holding::None => Holding::Some,
            Holding::Some => Holding::None,
        };
        std::mem::replace(&mut self.next, other)
    }

    pub fn front(&self, queue: Holding) -> Option<GroupId> {
        self.queues[queue as usize].front().copied()
    }

    pub fn pop(&mut self, queue: Holding) {
        self.queues[queue as usize].pop_front();
    }
}
