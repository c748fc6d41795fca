//! Caps client connections: in all, for each tenant and for each client. Workers touch it only at open and close.

use std::net::IpAddr;
use std::sync::Arc;

use hashbrown::HashMap;
use namegate_core::client::Client;
use namegate_core::ids::TenantSerial;
use namegate_core::net::aggregate_contains;
use namegate_core::snapshot::Snapshot;
use parking_lot::Mutex;

use crate::settings::Limits;

#[derive(Clone, Copy, Eq, Hash, PartialEq)]
enum Holder {
    Everyone,
    /// All who would be refused count as `None`, so they cannot use up a real tenant's connections.
    Tenant(Option<TenantSerial>),
    /// Tenants' client addresses overlap, so a client is known by both.
    Client(Option<TenantSerial>, IpAddr),
}

pub struct Permits {
    /// For everyone, a tenant and a client.
    caps: [u32; 3],
    held: Mutex<HashMap<Holder, u32>>,
}

/// One open connection.
pub struct Permit {
    permits: Arc<Permits>,
    holders: Vec<Holder>,
}

impl Permits {
    pub fn new(limits: &Limits, descriptors: u64) -> Self {
        let all = u64::from(limits.connections.0).min(descriptors / 2) as u32;
        Self {
            caps: [
                all,
                limits.connections_per_tenant.0,
                limits.connections_per_client.0,
            ],
            held: Mutex::default(),
        }
    }

    pub fn open_connections(&self) -> u32 {
        self.held
            .lock()
            .get(&Holder::Everyone)
            .copied()
            .unwrap_or(0)
    }

    /// For a connection whose client is not known yet.
    pub(super) fn acquire(self: &Arc<Self>) -> Option<Permit> {
        let mut permit = Permit {
            permits: self.clone(),
            holders: Vec::with_capacity(3),
        };
        permit.add(Holder::Everyone).then_some(permit)
    }
}

impl Permit {
    /// Counts the connection against its tenant and client too.
    pub(super) fn assign(mut self, snapshot: &Snapshot, client: &Client) -> Option<Self> {
        let source = client.source.ip();
        let tenant = snapshot
            .tenant_at(client.destination.ip())
            .filter(|tenant| aggregate_contains(&tenant.config.clients, source));
        let serial = tenant.map(|tenant| tenant.serial);
        (self.add(Holder::Tenant(serial)) && self.add(Holder::Client(serial, source)))
            .then_some(self)
    }

    fn add(&mut self, holder: Holder) -> bool {
        let mut held = self.permits.held.lock();
        let has_room = held
            .get(&holder)
            .is_none_or(|count| *count < self.permits.caps[self.holders.len()]);
        if has_room {
            *held.entry(holder).or_default() += 1;
            self.holders.push(holder);
        }
        has_room
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut held = self.permits.held.lock();
        for holder in &self.holders {
            held.entry(*holder)
                .and_replace_entry_with(|_, count| (count > 1).then(|| count - 1));
        }
    }
}
