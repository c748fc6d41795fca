//! When to try unfinished work again.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::time::{Time, back_off};

const FIRST_DELAY: Duration = Duration::from_millis(250);
const LONGEST_DELAY: Duration = Duration::from_secs(10);

pub(super) struct RetryTimer {
    retries: u32,
    due_at: Option<Time>,
    /// The next retry is due no later than this.
    latest: Time,
    random: StdRng,
}

impl RetryTimer {
    pub fn new(seed: u64) -> Self {
        Self {
            retries: 0,
            due_at: None,
            latest: Time::NEVER,
            random: StdRng::seed_from_u64(seed),
        }
    }

    /// Gives when the next retry is due. A timer that is running keeps its time.
    pub fn start(&mut self, now: Time) -> Time {
        *self.due_at.get_or_insert_with(|| {
            // Jitter keeps nodes that failed together from retrying together.
            let jitter = self.random.random_range(0.5..1.0);
            let delay = back_off(FIRST_DELAY, self.retries, LONGEST_DELAY).mul_f64(jitter);
            (now + delay).min(std::mem::replace(&mut self.latest, Time::NEVER))
        })
    }

    /// Stops the timer, and goes back to the shortest delay.
    pub fn reset(&mut self) {
        self.retries = 0;
        self.due_at = None;
        self.latest = Time::NEVER;
    }

    /// Goes back to the shortest delay, but puts off no retry: a stream of failing changes would
    /// otherwise starve the older ones.
    pub fn hurry(&mut self) {
        self.retries = 0;
        if let Some(due_at) = self.due_at.take() {
            self.latest = due_at;
        }
    }

    /// Whether a retry is due. If so, the timer stops, and its next delay is longer.
    pub fn fire(&mut self, now: Time) -> bool {
        let is_due = self.due_at.is_some_and(|due_at| due_at <= now);
        if is_due {
            self.due_at = None;
            self.retries += 1;
        }
        is_due
    }
}
