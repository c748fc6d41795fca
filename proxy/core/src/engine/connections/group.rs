//! Which queries may share a connection.

use std::collections::VecDeque;
use std::hash::{Hash, Hasher};
use std::net::SocketAddr;

use smallvec::SmallVec;

use super::BackendId;
use super::message_ids::IdPolicy;
use crate::client::Client;
use crate::engine::io::ConnectionId;
use crate::engine::query::QueryId;
use crate::ids::{TenantSerial, TenantSlot};
use crate::net::address_bits;
use crate::rules::{BackendTransport, Identity, Pool};
use crate::snapshot::{CompiledTenant, Snapshot};
use crate::upstream::header_addresses;

/// Which other queries of its group a query may share a connection with.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(in crate::engine) enum Isolation {
    Pipelined,
    /// Only queries whose connection was closed. One of them may be the cause, so they stay away
    /// from fresh ones.
    RetryOnly,
    /// None.
    Dedicated,
}

impl Isolation {
    pub(super) const ALL: [Self; 3] = [Self::Pipelined, Self::RetryOnly, Self::Dedicated];
}

/// Queries share a connection only if all of this is equal, so no header misstates who is asking.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(in crate::engine) struct GroupKey {
    backend: BackendId,
    ids: IdPolicy,
    /// Who is charged for its connections. Without one, all tenants share the group. An address may
    /// pass to another tenant, who must not get the connections that go with it.
    owner: Option<(TenantSlot, TenantSerial)>,
    /// The source and destination in the PROXY header that starts each connection.
    header: Option<(SocketAddr, SocketAddr)>,
}

/// Every query's key is hashed, so the fields that seldom differ are left out.
impl Hash for GroupKey {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.backend, self.tenant()).hash(state);
        if let Some((source, destination)) = self.header {
            (
                address_bits(source.ip()),
                address_bits(destination.ip()),
                source.port(),
            )
                .hash(state);
        }
    }
}

impl GroupKey {
    /// `transport` is the pool's own, or TCP for a query that a datagram cannot carry.
    #[inline]
    pub fn new(
        backend: BackendId,
        pool: &Pool,
        transport: BackendTransport,
        tenant: &CompiledTenant,
        client: &Client,
    ) -> Self {
        let ids = match (transport, pool.identity) {
            (BackendTransport::Udp, _) => IdPolicy::Random,
            (_, Identity::Edns) => IdPolicy::SingleUse,
            _ => IdPolicy::Sequential,
        };
        // Each datagram has a header of its own.
        let header = match transport {
            BackendTransport::Udp => None,
            _ => header_addresses(pool.identity, client),
        };
        Self {
            backend,
            ids,
            owner: header.map(|_| (tenant.slot, tenant.serial)),
            header,
        }
    }

    /// Keeps a query off the connections that tenants share. On a UDP socket it holds up no other.
    pub fn set_owner(&mut self, tenant: &CompiledTenant) {
        if !self.is_datagram() {
            self.owner = Some((tenant.slot, tenant.serial));
        }
    }

    pub(super) fn backend(&self) -> BackendId {
        self.backend
    }

    pub(super) fn id_policy(&self) -> IdPolicy {
        self.ids
    }

    pub(super) fn is_datagram(&self) -> bool {
        self.ids == IdPolicy::Random
    }

    /// `None` if all tenants share the group.
    pub(super) fn tenant(&self) -> Option<TenantSerial> {
        self.owner.map(|(_, serial)| serial)
    }

    /// Whether it belongs to a tenant that `snapshot` no longer has.
    pub(super) fn has_lost_tenant(&self, snapshot: &Snapshot) -> bool {
        self.owner.is_some_and(|(slot, serial)| {
            let tenant = snapshot.tenants.get(slot);
            tenant.is_none_or(|tenant| tenant.serial != serial)
        })
    }

    /// What each of the group's connections starts with; may be empty.
    pub(super) fn proxy_header(&self) -> Vec<u8> {
        match self.header {
            Some((source, destination)) => crate::wire::proxy::header(source, destination),
            None => Vec::new(),
        }
    }
}

/// The connections with one key, and the queries that wait for one. A group lasts while it has
/// either, or is in its backend's wait queue.
pub(super) struct Group {
    pub key: GroupKey,
    /// Oldest first.
    pub connections: SmallVec<[ConnectionId; 2]>,
    /// By isolation. A query that has ended or gone elsewhere is left here until it reaches the
    /// front.
    pub waiting: [VecDeque<QueryId>; Isolation::ALL.len()],
    pub is_in_wait_queue: bool,
}

impl Group {
    pub fn new(key: GroupKey) -> Self {
        Self {
            key,
            connections: SmallVec::new(),
            waiting: Default::default(),
            is_in_wait_queue: false,
        }
    }

    pub fn has_waiting(&self) -> bool {
        self.waiting.iter().any(|queue| !queue.is_empty())
    }
}
