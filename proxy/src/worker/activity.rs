//! Decides when a client connection should end, for TCP, DoT, DoH and DoQ alike.
//!
//! A transport records what it owes its client, and when the client last made progress. It races
//! its own work against [`Activity::until_close`], and then closes as its protocol asks.

use std::cell::Cell;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

/// How often to look again at a connection that is quiet, but is still owed something.
const RECHECK_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum CloseReason {
    /// The client is quiet, and is owed nothing.
    Idle,
    /// Replies wait, and the client has made no progress for the idle timeout.
    SlowReader,
    /// The worker is shutting down. The client may still be owed replies.
    Drain,
}

/// Recording only sets a cell. No timer is moved for a query: the cells are read when it fires.
pub(super) struct Activity {
    idle_timeout: Duration,
    last_progress: Cell<Instant>,
    unanswered: Cell<u32>,
    unsent_bytes: Cell<usize>,
}

impl Activity {
    pub fn new(idle_timeout: Duration) -> Self {
        Self {
            idle_timeout,
            last_progress: Cell::new(Instant::now()),
            unanswered: Cell::new(0),
            unsent_bytes: Cell::new(0),
        }
    }

    /// The client sent a whole query, or took some of a reply. Part of a query does not count
    /// (RFC 7766 §6.2.3).
    pub fn record_progress(&self, now: Instant) {
        self.last_progress.set(now);
    }

    /// Each call must be matched by one of [`Activity::end_query`].
    pub fn begin_query(&self) {
        self.unanswered.set(self.unanswered.get() + 1);
    }

    pub fn end_query(&self) {
        self.unanswered.set(self.unanswered.get() - 1);
    }

    /// Counts a query as unanswered until the guard is dropped.
    pub fn guard_query(&self) -> QueryGuard<'_> {
        self.begin_query();
        QueryGuard(self)
    }

    pub fn unanswered(&self) -> u32 {
        self.unanswered.get()
    }

    /// The proxy holds this many more bytes of replies for the client.
    pub fn add_unsent(&self, bytes: usize) {
        self.unsent_bytes.set(self.unsent_bytes.get() + bytes);
    }

    pub fn remove_unsent(&self, bytes: usize) {
        self.unsent_bytes.set(self.unsent_bytes.get() - bytes);
    }

    pub fn has_nothing_pending(&self) -> bool {
        self.unanswered.get() == 0 && self.unsent_bytes.get() == 0
    }

    /// Resolves when the connection should begin to close.
    pub async fn until_close(&self, draining: &CancellationToken) -> CloseReason {
        tokio::select! {
            biased;
            reason = self.until_quiet(self.idle_timeout) => reason,
            () = draining.cancelled() => CloseReason::Drain,
        }
    }

    /// Resolves once the client is owed nothing and has been quiet for `period`, or has turned out
    /// to be a slow reader.
    pub async fn until_quiet(&self, period: Duration) -> CloseReason {
        loop {
            let now = Instant::now();
            let last_progress = self.last_progress.get();
            if self.unsent_bytes.get() > 0 && now >= last_progress + self.idle_timeout {
                return CloseReason::SlowReader;
            }
            if self.has_nothing_pending() && now >= last_progress + period {
                return CloseReason::Idle;
            }
            sleep_until((last_progress + period).max(now + RECHECK_INTERVAL)).await;
        }
    }
}

pub(super) struct QueryGuard<'a>(&'a Activity);

impl Drop for QueryGuard<'_> {
    fn drop(&mut self) {
        self.0.end_query();
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Poll, Waker};

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(3600);

    fn decide(activity: &Activity, draining: &CancellationToken) -> Poll<CloseReason> {
        pin!(activity.until_close(draining)).poll(&mut Context::from_waker(Waker::noop()))
    }

    #[tokio::test]
    async fn a_quiet_client_is_kept_only_for_an_unanswered_query() {
        let serving = CancellationToken::new();
        let activity = Activity::new(Duration::ZERO);
        activity.begin_query();
        assert_eq!(decide(&activity, &serving), Poll::Pending);
        activity.add_unsent(40);
        let slow = Poll::Ready(CloseReason::SlowReader);
        assert_eq!(decide(&activity, &serving), slow);
        activity.remove_unsent(40);
        activity.end_query();
        assert_eq!(decide(&activity, &serving), Poll::Ready(CloseReason::Idle));
    }

    #[tokio::test]
    async fn a_drain_does_not_wait_for_the_timeout() {
        let draining = CancellationToken::new();
        let activity = Activity::new(TIMEOUT);
        activity.add_unsent(40);
        assert_eq!(decide(&activity, &draining), Poll::Pending);
        draining.cancel();
        let drain = Poll::Ready(CloseReason::Drain);
        assert_eq!(decide(&activity, &draining), drain);
    }
}
