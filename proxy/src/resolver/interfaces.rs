//! The indexes of the network interfaces that link-local backends name.

use std::collections::BTreeMap;

use namegate_core::rules::{Endpoint, RuleSet};
use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};

/// `None` if this network namespace has no such interface now.
pub fn index_of(name: &str) -> Option<u32> {
    let flags = SocketFlags::CLOEXEC;
    let socket = socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None).ok()?;
    netdevice::name_to_index(socket, name).ok()
}

/// Notices when an interface comes, goes, or is made again under another index.
#[derive(Default)]
pub struct Watcher {
    last: BTreeMap<String, Option<u32>>,
}

impl Watcher {
    /// Whether the interfaces that `rules` name differ from those at the last call.
    pub fn has_changed(&mut self, rules: &RuleSet) -> bool {
        let mut now = BTreeMap::new();
        for backend in rules.pools.values().flat_map(|pool| &pool.backends) {
            if let Endpoint::LinkLocal { interface, .. } = backend.endpoint() {
                now.entry(interface.clone())
                    .or_insert_with(|| index_of(interface));
            }
        }
        let has_changed = now != self.last;
        self.last = now;
        has_changed
    }
}
