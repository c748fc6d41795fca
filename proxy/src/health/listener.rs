//! Asks `CH TXT ready.namegate.` through a listener, from this host.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use namegate_core::engine::READY_NAME;
use namegate_core::readiness::{Listener, ProbeReply, Readiness, Subject};
use namegate_core::time::Time;
use namegate_core::wire::{build_query, class, proxy, rtype};

use super::exchange::ProbeClient;
use super::probe::Probe;
use super::{Health, State};
use crate::client::Target;
use crate::sockets;

const PROBE_LIMIT: Duration = Duration::from_secs(2);

pub(super) struct ListenerProbe {
    listener: Listener,
    client: ProbeClient,
}

impl ListenerProbe {
    pub fn new(listener: Listener, bound: &sockets::Listener) -> Self {
        let mut target = Target::new(listener.transport, reachable(listener.address));
        if bound.proxy_from.is_some() {
            target.header = proxy::local_header();
        }
        Self {
            listener,
            client: ProbeClient::new(target),
        }
    }
}

impl Probe for ListenerProbe {
    type Result = ProbeReply;

    fn subject(&self) -> Subject {
        Subject::Listener(self.listener.index)
    }

    fn can_start(state: &State) -> bool {
        state.readiness.has_rules()
    }

    async fn run(&mut self, _: &Health) -> ProbeReply {
        // A probe of an address that has not come yet would leave this host.
        if sockets::is_absent(self.listener.address) {
            return Err("this host does not have that address".into());
        }
        let query = build_query(0, 0, READY_NAME, rtype::TXT, class::CH);
        self.client.ask(&query, PROBE_LIMIT).await
    }

    fn record(&self, reply: ProbeReply, readiness: &mut Readiness, now: Time) {
        readiness.on_listener_probe(self.listener, reply, now);
    }
}

/// A wildcard listener is asked on the loopback address.
fn reachable(address: SocketAddr) -> SocketAddr {
    if !address.ip().is_unspecified() {
        address
    } else if address.is_ipv6() && UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)).is_ok() {
        (Ipv6Addr::LOCALHOST, address.port()).into()
    } else {
        (Ipv4Addr::LOCALHOST, address.port()).into()
    }
}
