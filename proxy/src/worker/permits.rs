//! Shares client connections, and the memory that they hold, among tenants. Workers come here only
//! when a connection opens or closes, or when much waits on it.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use namegate_core::client::Client;
use namegate_core::ids::TenantSerial;
use namegate_core::shares::{Claim, Shares};
use namegate_core::snapshot::Snapshot;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::RejectReason;
use crate::budget::Budget;
use crate::settings::Limits;

/// A connection's memory is counted in whole blocks, so one that keeps up is never counted.
const BLOCK_BYTES: usize = 16 << 10;
/// What a DoH or DoQ stream takes beside its message.
const STREAM_BYTES: usize = 1024;

/// Who is charged for a client.
#[derive(Clone, Copy, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) enum Holder {
    Tenant(TenantSerial),
    /// The proxy's own checks of its listeners, and others on this host that are no tenant's.
    ThisHost,
    /// Its PROXY header has not come yet.
    Unknown,
    /// All others who would be refused. They get only what no tenant wants.
    Nobody,
}

impl Holder {
    pub fn of(snapshot: &Snapshot, client: &Client) -> Self {
        match snapshot.tenant_at(client.destination.ip()) {
            Some(tenant) if tenant.admits(client.source.ip()) && !client.probe_only => {
                Self::Tenant(tenant.serial)
            }
            _ if client.is_this_host() => Self::ThisHost,
            _ => Self::Nobody,
        }
    }
}

pub struct Permits {
    cap_in_all: usize,
    cap_per_tenant: usize,
    cap_per_client: u32,
    state: Mutex<State>,
}

/// Each token ends its connection.
struct State {
    connections: Shares<Holder, CancellationToken>,
    /// In blocks.
    memory: Shares<Holder, CancellationToken>,
    /// Tenants' client addresses overlap, so a client is known by both. No count is 0.
    of_clients: HashMap<(Holder, Option<IpAddr>), u32>,
}

/// One open connection.
pub(super) struct Permit {
    claim: Claim<Holder>,
    client: Option<IpAddr>,
    memory: Arc<ConnectionMemory>,
}

/// What the proxy holds for one connection: replies that have not left, and parts of queries.
pub(super) struct ConnectionMemory {
    permits: Arc<Permits>,
    holder: Holder,
    revoked: CancellationToken,
    bytes: AtomicUsize,
    claim: Mutex<Option<Claim<Holder>>>,
}

/// Some of a connection's memory, until this is dropped.
pub(super) struct Charge {
    memory: Arc<ConnectionMemory>,
    bytes: usize,
}

impl Permits {
    pub fn new(limits: &Limits, budget: &Budget) -> Self {
        Self {
            cap_in_all: budget.client_connections,
            cap_per_tenant: limits.connections_per_tenant.0 as usize,
            cap_per_client: limits.connections_per_client.0,
            state: Mutex::new(State {
                connections: Shares::new(budget.client_connections),
                memory: Shares::new(budget.unsent_bytes / BLOCK_BYTES),
                of_clients: HashMap::new(),
            }),
        }
    }

    pub fn open_connections(&self) -> usize {
        self.state.lock().connections.holdings().total()
    }

    pub fn unsent_bytes(&self) -> usize {
        self.state.lock().memory.holdings().total() * BLOCK_BYTES
    }

    /// The proxy's own check of a listener asks from the address that it asks. If that is a
    /// tenant's that has no room, `client` is let in for such checks only.
    pub(super) fn admit(
        self: &Arc<Self>,
        holder: Holder,
        client: &mut Client,
    ) -> Result<Permit, RejectReason> {
        let source = client.source.ip();
        self.acquire(holder, Some(source)).or_else(|reason| {
            if source != client.destination.ip() {
                return Err(reason);
            }
            client.probe_only = true;
            self.acquire(Holder::ThisHost, Some(source))
        })
    }

    /// When all connections are taken, the largest holder loses its oldest.
    pub(super) fn acquire(
        self: &Arc<Self>,
        holder: Holder,
        client: Option<IpAddr>,
    ) -> Result<Permit, RejectReason> {
        let mut state = self.state.lock();
        let holdings = state.connections.holdings();
        let has_room = match holder {
            Holder::Nobody => holdings.total() < self.cap_in_all,
            _ => state.connections.admits(holder),
        };
        let of_client = state
            .of_clients
            .get(&(holder, client))
            .copied()
            .unwrap_or(0);
        let is_at_cap =
            holdings.of(holder) >= self.cap_per_tenant || of_client >= self.cap_per_client;
        if !has_room || (is_at_cap && holder != Holder::Unknown) {
            return Err(RejectReason::Limit);
        }
        state.of_clients.insert((holder, client), of_client + 1);
        let revoked = CancellationToken::new();
        let claim = state.connections.claim(holder, 1, revoked.clone());
        if let Some(oldest) = state.connections.take_excess() {
            oldest.cancel();
        }
        let memory = Arc::new(ConnectionMemory {
            permits: self.clone(),
            holder,
            revoked,
            bytes: AtomicUsize::new(0),
            claim: Mutex::new(None),
        });
        Ok(Permit {
            claim,
            client,
            memory,
        })
    }
}

impl Permit {
    pub fn holder(&self) -> Holder {
        self.claim.holder
    }

    pub fn memory(&self) -> &Arc<ConnectionMemory> {
        &self.memory
    }

    /// Runs `work`, unless the connection has to give way to another tenant's.
    pub async fn unless_revoked<T>(
        &self,
        work: impl Future<Output = Result<T, RejectReason>>,
    ) -> Result<T, RejectReason> {
        let result = self.memory.revoked.run_until_cancelled(work).await;
        result.unwrap_or(Err(RejectReason::Evicted))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = self.memory.permits.state.lock();
        state.connections.release(self.claim);
        if let Entry::Occupied(mut count) = state.of_clients.entry((self.claim.holder, self.client))
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}

impl ConnectionMemory {
    pub fn add(&self, bytes: usize) {
        let before = self.bytes.fetch_add(bytes, Relaxed);
        if before / BLOCK_BYTES != (before + bytes) / BLOCK_BYTES {
            self.settle();
        }
    }

    pub fn remove(&self, bytes: usize) {
        let before = self.bytes.fetch_sub(bytes, Relaxed);
        if before / BLOCK_BYTES != (before - bytes) / BLOCK_BYTES {
            self.settle();
        }
    }

    /// For a stream that holds this many bytes.
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        let bytes = STREAM_BYTES + bytes;
        self.add(bytes);
        Charge {
            memory: self.clone(),
            bytes,
        }
    }

    /// A stream's message, which counts for as long as the HTTP or QUIC library keeps it.
    pub fn hold(self: &Arc<Self>, message: Vec<u8>) -> Bytes {
        Bytes::from_owner(HeldMessage {
            _charge: self.charge(message.len()),
            message,
        })
    }

    /// While all hold too much, the largest holder loses the connection that is longest behind.
    #[cold]
    fn settle(&self) {
        let mut claim = self.claim.lock();
        let shares = &mut self.permits.state.lock().memory;
        match (*claim, self.bytes.load(Relaxed) / BLOCK_BYTES) {
            (Some(held), 0) => {
                shares.release(held);
                *claim = None;
            }
            (Some(held), blocks) => shares.resize(held, blocks),
            (None, 0) => {}
            (None, blocks) => {
                *claim = Some(shares.claim(self.holder, blocks, self.revoked.clone()))
            }
        }
        while let Some(connection) = shares.take_excess() {
            connection.cancel();
        }
    }
}

impl Drop for ConnectionMemory {
    fn drop(&mut self) {
        if let Some(claim) = *self.claim.get_mut() {
            self.permits.state.lock().memory.release(claim);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.memory.remove(self.bytes);
    }
}

struct HeldMessage {
    message: Vec<u8>,
    _charge: Charge,
}

impl AsRef<[u8]> for HeldMessage {
    fn as_ref(&self) -> &[u8] {
        &self.message
    }
}
