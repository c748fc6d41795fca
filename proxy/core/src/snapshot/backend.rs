//! One backend at one address, as all pools and workers share it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;

use super::Opaque;
use crate::digest::Digest;
use crate::ids::BackendSerial;
use crate::keyword::Keyword;
use crate::rules::{BackendTransport, Egress, HttpPath};
use crate::stats::{BackendStats, BackendTotals};

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct BackendKey {
    pub address: SocketAddr,
    pub transport: BackendTransport,
    pub expects_header: bool,
    /// The name that its certificate must hold, and the roots to trust.
    pub tls: Option<(String, Option<Digest>)>,
    /// For DoH only.
    pub path: Option<HttpPath>,
    /// One address may be another server by each way out of this host.
    pub egress: Egress,
}

impl BackendKey {
    /// What logs and metrics call it: its address, and its egress if it has one.
    pub fn name(&self) -> String {
        self.egress.describe(self.address)
    }

    /// Where a DoH backend takes queries. The host is the name that its certificate must hold.
    pub fn url(&self) -> Option<String> {
        let path = self.path.as_ref()?;
        let (name, _) = self.tls.as_ref()?;
        let host = if name.contains(':') {
            format!("[{name}]")
        } else {
            name.clone()
        };
        Some(match self.address.port() {
            443 => format!("https://{host}{path}"),
            port => format!("https://{host}:{port}{path}"),
        })
    }
}

crate::keywords! {
    /// What health checks say of a backend.
    pub enum Liveness {
        Unknown = "unknown",
        Alive = "alive",
        /// It replies with SERVFAIL.
        Failing = "failing",
        /// It does not reply.
        Dead = "dead",
    }
}

impl Liveness {
    pub fn is_down(self) -> bool {
        matches!(self, Self::Failing | Self::Dead)
    }
}

pub struct Backend {
    pub key: BackendKey,
    pub serial: BackendSerial,
    pub trust: Option<Opaque>,
    liveness: AtomicU8,
    egress_error: Mutex<Option<String>>,
    /// One for each worker, which writes it without this lock.
    stats: Mutex<Vec<Arc<BackendStats>>>,
    /// On a cache line of its own, since queries read the fields above while other workers open
    /// connections.
    connections: Connections,
}

#[derive(Default)]
#[repr(align(128))]
struct Connections {
    open: AtomicU32,
    wanted: AtomicBool,
}

/// A backend and its settings. Where pools share one and disagree, the lowest value holds.
#[derive(Clone)]
pub struct CompiledBackend {
    pub backend: Arc<Backend>,
    pub max_connections: u32,
    pub rise: u32,
    pub fall: u32,
}

impl Backend {
    pub(super) fn new(key: BackendKey, serial: BackendSerial, trust: Option<Opaque>) -> Self {
        Self {
            key,
            serial,
            trust,
            liveness: AtomicU8::new(Liveness::Unknown as u8),
            egress_error: Mutex::default(),
            stats: Mutex::default(),
            connections: Connections::default(),
        }
    }

    pub fn liveness(&self) -> Liveness {
        Liveness::ALL[usize::from(self.liveness.load(Relaxed))]
    }

    pub fn set_liveness(&self, liveness: Liveness) {
        if self.liveness() != liveness {
            self.liveness.store(liveness as u8, Relaxed);
        }
    }

    /// What this host lacked, at the last probe, to send as the key's egress says.
    pub fn egress_error(&self) -> Option<String> {
        self.egress_error.lock().clone()
    }

    pub fn set_egress_error(&self, error: Option<String>) {
        *self.egress_error.lock() = error;
    }

    /// What all workers have counted.
    pub fn totals(&self) -> BackendTotals {
        let mut totals = BackendTotals::default();
        for stats in self.stats.lock().iter() {
            totals += stats.read();
        }
        totals
    }

    /// Gives one more worker counters of its own.
    pub(crate) fn new_stats(&self) -> Arc<BackendStats> {
        let stats = Arc::<BackendStats>::default();
        self.stats.lock().push(stats.clone());
        stats
    }

    pub fn open_connections(&self) -> u32 {
        self.connections.open.load(Relaxed)
    }

    pub(crate) fn claim_connection(&self, cap: u32) -> bool {
        self.connections
            .open
            .fetch_update(Relaxed, Relaxed, |open| (open < cap).then_some(open + 1))
            .is_ok()
    }

    pub(crate) fn release_connection(&self) {
        self.connections.open.fetch_sub(1, Relaxed);
    }

    /// With fewer connections than workers, one that has none asks the others to give one up.
    pub(crate) fn ask_for_connection(&self) {
        self.connections.wanted.store(true, Relaxed);
    }

    pub(crate) fn take_request(&self) -> bool {
        self.connections.wanted.swap(false, Relaxed)
    }
}
