//! What a worker counts outside its engine.

use namegate_core::client::Transport;
use namegate_core::keyword::Keyword;
use namegate_core::stats::Counter;

namegate_core::keywords! {
    /// Why the proxy turned a client connection away, or ended it.
    pub enum RejectReason {
        Limit = "limit",
        Descriptors = "descriptors",
        Handshake = "handshake",
        ProxyHeader = "proxy_header",
        Protocol = "protocol",
        SlowReader = "slow_reader",
        /// It was no tenant's, and wanted a handshake.
        NoTenant = "no_tenant",
        /// Its tenant held most of the connections, or of the unsent replies, when those ran out.
        Evicted = "evicted",
        /// Its tenant sent most of the datagrams that were filling a listener's buffer.
        Overload = "overload",
    }
}

/// Only its worker writes it. The alignment keeps two workers' counters off one cache line.
#[derive(Default)]
#[repr(align(128))]
pub struct ListenerStats {
    pub accepted: [Counter; Transport::ALL.len()],
    pub rejected: [Counter; RejectReason::ALL.len()],
    pub unsent_datagrams: Counter,
    pub policy_instances: Counter,
}

impl ListenerStats {
    pub(super) fn count_accepted(&self, transport: Transport) {
        self.accepted[transport as usize].add(1);
    }

    pub(super) fn count_rejected(&self, reason: RejectReason) {
        self.rejected[reason as usize].add(1);
    }
}
