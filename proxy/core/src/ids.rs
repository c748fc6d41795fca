//! Identities. Each is a type of its own, so that a tenant's can never stand in for a pool's.
//!
//! A **slot** is a place in a snapshot. It lasts while the name does, and is then given to another.
//! A **serial** is never reused, so whatever outlives a snapshot is keyed by one.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A place in one of a snapshot's tables.
pub trait Slot: Copy + Eq {
    fn from_index(index: usize) -> Self;

    fn index(self) -> usize;
}

macro_rules! slots {
    ($($(#[$meta:meta])* $name:ident;)+) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
        pub struct $name(u32);

        impl Slot for $name {
            #[inline]
            fn from_index(index: usize) -> Self {
                Self(index as u32)
            }

            #[inline]
            fn index(self) -> usize {
                self.0 as usize
            }
        }
    )+};
}

macro_rules! serials {
    ($($(#[$meta:meta])* $name:ident;)+) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
        pub struct $name(NonZeroU64);

        impl $name {
            /// One that is higher than all that this process has made.
            pub fn fresh() -> Self {
                Self(next_serial())
            }
        }
    )+};
}

slots! {
    TenantSlot;
    PoolSlot;
}

serials! {
    /// A tenant that is made again, under the same name or address, gets another.
    TenantSerial;
    BackendSerial;
    /// A pool whose probes start afresh gets another.
    PoolProbeSerial;
    /// A policy's module, settings and lists, as they were loaded.
    PolicySerial;
    /// Part of every cache key. It lasts while a pool would give the same answers.
    CacheEpoch;
}

impl CacheEpoch {
    pub fn to_bytes(self) -> [u8; 8] {
        self.0.get().to_ne_bytes()
    }
}

fn next_serial() -> NonZeroU64 {
    static MADE: AtomicU64 = AtomicU64::new(0);
    NonZeroU64::MIN.saturating_add(MADE.fetch_add(1, Relaxed))
}
