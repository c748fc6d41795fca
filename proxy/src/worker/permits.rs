//! Caps client connections: in all, for each tenant and for each client. Workers touch it only
//! when a connection opens or closes.

use std::net::IpAddr;
use std::sync::Arc;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use namegate_core::client::Client;
use namegate_core::ids::TenantSerial;
use namegate_core::snapshot::Snapshot;
use parking_lot::Mutex;

use crate::settings::Limits;

#[derive(Clone, Copy, Eq, Hash, PartialEq)]
enum Holder {
    Everyone,
    /// All who would be refused count as `None`, so they cannot use up a tenant's connections.
    Tenant(Option<TenantSerial>),
    /// Tenants' client addresses overlap, so a client is known by both.
    Client(Option<TenantSerial>, IpAddr),
}

pub struct Permits {
    cap_in_all: u32,
    cap_per_tenant: u32,
    cap_per_client: u32,
    /// No count is 0.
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
            cap_in_all: all,
            cap_per_tenant: limits.connections_per_tenant.0,
            cap_per_client: limits.connections_per_client.0,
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
        let permit = Permit {
            permits: self.clone(),
            holders: Vec::with_capacity(3),
        };
        permit.charge(Holder::Everyone)
    }

    fn cap(&self, holder: Holder) -> u32 {
        match holder {
            Holder::Everyone => self.cap_in_all,
            Holder::Tenant(_) => self.cap_per_tenant,
            Holder::Client(..) => self.cap_per_client,
        }
    }
}

impl Permit {
    /// Counts the connection against its tenant and client too.
    pub(super) fn assign(self, snapshot: &Snapshot, client: &Client) -> Option<Self> {
        let source = client.source.ip();
        let tenant = snapshot
            .tenant_at(client.destination.ip())
            .filter(|tenant| tenant.admits(source));
        let serial = tenant.map(|tenant| tenant.serial);
        self.charge(Holder::Tenant(serial))?
            .charge(Holder::Client(serial, source))
    }

    /// If `holder` is at its cap, the permit is dropped, which undoes its earlier charges.
    fn charge(mut self, holder: Holder) -> Option<Self> {
        let cap = self.permits.cap(holder);
        match self.permits.held.lock().entry(holder) {
            Entry::Occupied(count) if *count.get() >= cap => return None,
            entry => *entry.or_default() += 1,
        }
        self.holders.push(holder);
        Some(self)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut held = self.permits.held.lock();
        for holder in &self.holders {
            let count = held.get_mut(holder).expect("this permit is counted");
            *count -= 1;
            if *count == 0 {
                held.remove(holder);
            }
        }
    }
}
