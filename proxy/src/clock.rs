//! The clock that the core is told about.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use namegate_core::time::Time;
use namegate_sandbox::Clocks;

pub const FOR_POLICIES: Clocks = Clocks {
    monotonic: now,
    thread_cpu: crate::sys::thread_time,
};

static START: LazyLock<Instant> = LazyLock::new(Instant::now);
/// The core reads time 0 as "long ago", so the clock starts well after it.
const TIME_AT_START: Time = Time(3_600_000_000_000);
/// Stands for [`Time::NEVER`], which an `Instant` may not be able to hold.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);

pub fn now() -> Time {
    TIME_AT_START + START.elapsed()
}

pub fn instant(time: Time) -> tokio::time::Instant {
    (*START + (time - TIME_AT_START).min(CENTURY)).into()
}

/// The wall clock, as RFC 3339 in UTC.
pub fn timestamp() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
}
