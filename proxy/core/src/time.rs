//! The core is told the time; it never reads a clock.

use std::ops::{Add, Sub};
use std::time::Duration;

/// Nanoseconds on a monotonic clock that all workers share.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct Time(pub u64);

impl Time {
    pub const NEVER: Time = Time(u64::MAX);

    pub fn saturating_sub(self, span: Duration) -> Time {
        Time(self.0.saturating_sub(span.as_nanos() as u64))
    }
}

impl Add<Duration> for Time {
    type Output = Time;

    fn add(self, span: Duration) -> Time {
        Time(self.0.saturating_add(span.as_nanos() as u64))
    }
}

/// Saturates, because another worker's reading may be a little ahead of ours.
impl Sub for Time {
    type Output = Duration;

    fn sub(self, earlier: Time) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// `first`, doubled for each earlier failure, up to `cap`.
pub fn back_off(first: Duration, earlier_failures: u32, cap: Duration) -> Duration {
    first.saturating_mul(1 << earlier_failures.min(20)).min(cap)
}
