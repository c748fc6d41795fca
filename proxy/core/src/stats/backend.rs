//! What one backend did with the queries that it was sent. The proxy's own probes are left out,
//! since a backend that fails real queries may pass them.

use std::ops::{AddAssign, Sub};
use std::time::Duration;

use super::Counter;
use crate::keyword::Keyword;
use crate::wire::rcode;

/// Few, since each costs a series for every backend.
pub const BACKEND_BUCKETS_MICROS: [u64; 5] = [1000, 10_000, 100_000, 250_000, 1_000_000];

const RCODES: usize = BackendRcode::ALL.len();
const BUCKETS: usize = BACKEND_BUCKETS_MICROS.len() + 1;

crate::keywords! {
    pub enum BackendRcode {
        NoError = "NOERROR",
        NxDomain = "NXDOMAIN",
        ServFail = "SERVFAIL",
        Refused = "REFUSED",
        Other = "other",
    }
}

/// One worker's counters for one backend.
#[derive(Default)]
#[repr(align(128))]
pub struct BackendStats {
    responses: [Counter; RCODES],
    buckets: [Counter; BUCKETS],
    nanos: Counter,
    unanswered: Counter,
}

impl BackendStats {
    #[inline]
    pub fn count_response(&self, rcode: u16, nanos: u64) {
        let kind = match rcode {
            rcode::NOERROR => BackendRcode::NoError,
            rcode::NXDOMAIN => BackendRcode::NxDomain,
            rcode::SERVFAIL => BackendRcode::ServFail,
            rcode::REFUSED => BackendRcode::Refused,
            _ => BackendRcode::Other,
        };
        self.responses[kind as usize].add(1);
        let mut bounds = BACKEND_BUCKETS_MICROS.iter();
        let bucket = bounds.position(|bound| nanos <= bound * 1000);
        self.buckets[bucket.unwrap_or(BUCKETS - 1)].add(1);
        self.nanos.add(nanos);
    }

    pub fn count_unanswered(&self) {
        self.unanswered.add(1);
    }

    pub fn read(&self) -> BackendTotals {
        BackendTotals {
            responses: self.responses.each_ref().map(Counter::get),
            buckets: self.buckets.each_ref().map(Counter::get),
            nanos: self.nanos.get(),
            unanswered: self.unanswered.get(),
        }
    }
}

/// A reading of [`BackendStats`], or a sum or difference of readings.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct BackendTotals {
    /// By [`BackendRcode`].
    pub responses: [u64; RCODES],
    /// Not cumulative. The last holds all that is slower than every bound.
    pub buckets: [u64; BUCKETS],
    /// The time that all the responses took.
    pub nanos: u64,
    /// Queries that were still open when their retry was due, or whose connection failed.
    pub unanswered: u64,
}

impl BackendTotals {
    pub fn queries(&self) -> u64 {
        self.responses.iter().sum::<u64>() + self.unanswered
    }

    /// The queries that got neither NOERROR nor NXDOMAIN in time.
    pub fn failures(&self) -> u64 {
        let answers = [BackendRcode::NoError, BackendRcode::NxDomain];
        self.queries()
            - answers
                .map(|it| self.responses[it as usize])
                .iter()
                .sum::<u64>()
    }

    pub fn mean_latency(&self) -> Option<Duration> {
        let nanos = self.nanos.checked_div(self.buckets.iter().sum())?;
        Some(Duration::from_nanos(nanos))
    }

    fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            responses: std::array::from_fn(|at| with(self.responses[at], other.responses[at])),
            buckets: std::array::from_fn(|at| with(self.buckets[at], other.buckets[at])),
            nanos: with(self.nanos, other.nanos),
            unanswered: with(self.unanswered, other.unanswered),
        }
    }
}

impl AddAssign for BackendTotals {
    fn add_assign(&mut self, other: Self) {
        *self = self.combine(other, u64::wrapping_add);
    }
}

impl Sub for BackendTotals {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        self.combine(earlier, u64::wrapping_sub)
    }
}
