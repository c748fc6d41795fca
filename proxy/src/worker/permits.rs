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
/// How many connections beyond the cap may wait for their PROXY header.
const UNKNOWN_OVERDRAFT: usize = 8;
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
    /// In blocks, by worker. The allocator keeps each thread's memory apart, so a budget that they
    /// shared could be used in full by each in turn.
    memory: Box<[Arc<WorkerMemory>]>,
}

type WorkerMemory = Mutex<Shares<Holder, CancellationToken>>;

/// Each token ends its connection.
struct State {
    connections: Shares<Holder, CancellationToken>,
    /// Tenants' client addresses overlap, so a client is known by both. No count is 0.
    of_clients: HashMap<(Holder, Option<IpAddr>), u32>,
}

/// One open connection.
pub(super) struct Permit {
    claim: Claim<Holder>,
    client: Option<IpAddr>,
    permits: Arc<Permits>,
    revoked: CancellationToken,
}

/// What the proxy holds for one connection: replies that have not left, and parts of queries.
pub(super) struct ConnectionMemory {
    shares: Arc<WorkerMemory>,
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
        let workers = budget.policies.workers;
        let blocks = budget.unsent_bytes / BLOCK_BYTES / workers;
        Self {
            memory: (0..workers)
                .map(|_| Arc::new(Mutex::new(Shares::new(blocks))))
                .collect(),
            cap_in_all: budget.client_connections,
            cap_per_tenant: limits.connections_per_tenant.0 as usize,
            cap_per_client: limits.connections_per_client.0,
            state: Mutex::new(State {
                connections: Shares::new(budget.client_connections),

                of_clients: HashMap::new(),
            }),
        }
    }

    pub fn open_connections(&self) -> usize {
        self.state.lock().connections.holdings().total()
    }

    pub fn unsent_bytes(&self) -> usize {
        self.memory
            .iter()
            .map(|it| it.lock().holdings().total() * BLOCK_BYTES)
            .sum()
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

    pub(super) fn acquire(
        self: &Arc<Self>,
        holder: Holder,
        client: Option<IpAddr>,
    ) -> Result<Permit, RejectReason> {
        let mut state = self.state.lock();
        let of_client = state
            .of_clients
            .get(&(holder, client))
            .copied()
            .unwrap_or(0);
        let is_at_cap = state.connections.holdings().of(holder) >= self.cap_per_tenant
            || of_client >= self.cap_per_client;
        let has_room = match holder {
            // It takes no tenant's place until it is known to be one.
            Holder::Unknown => {
                state.connections.holdings().total() < self.cap_in_all + UNKNOWN_OVERDRAFT
            }
            _ => !is_at_cap && state.make_room_for(holder),
        };
        if !has_room {
            return Err(RejectReason::Limit);
        }
        state.of_clients.insert((holder, client), of_client + 1);
        let revoked = CancellationToken::new();
        let claim = state.connections.claim(holder, 1, revoked.clone());
        Ok(Permit {
            claim,
            client,
            permits: self.clone(),
            revoked,
        })
    }
}

impl State {
    /// When all connections are taken, a stranger loses one, or else the largest holder.
    fn make_room_for(&mut self, holder: Holder) -> bool {
        let connections = &mut self.connections;
        if !connections.is_full() {
            return true;
        }
        let evicted = match connections.oldest_of(Holder::Nobody) {
            _ if holder == Holder::Nobody => None,
            Some((claim, _)) => connections.release(claim),
            None if connections.admits(holder) => connections.take_from_largest(),
            None => None,
        };
        let Some(evicted) = evicted else {
            return false;
        };
        evicted.cancel();
        true
    }
}

impl Permit {
    pub fn holder(&self) -> Holder {
        self.claim.holder
    }

    /// Call it once, on the worker that serves the connection.
    pub fn memory(&self, worker: usize) -> Arc<ConnectionMemory> {
        Arc::new(ConnectionMemory {
            shares: self.permits.memory[worker].clone(),
            holder: self.holder(),
            revoked: self.revoked.clone(),
            bytes: AtomicUsize::new(0),
            claim: Mutex::new(None),
        })
    }

    /// Runs `work`, unless the connection has to give way to another tenant's.
    pub async fn unless_revoked<T>(
        &self,
        work: impl Future<Output = Result<T, RejectReason>>,
    ) -> Result<T, RejectReason> {
        let result = self.revoked.run_until_cancelled(work).await;
        result.unwrap_or(Err(RejectReason::Evicted))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = self.permits.state.lock();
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
        let mut shares = self.shares.lock();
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
            self.shares.lock().release(claim);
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
