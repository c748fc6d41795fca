//! Whether each listener works: `CH TXT ready.namegate.` through it, from this host, gets NOERROR.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use namegate_core::client::Transport;
use namegate_core::engine::READY_NAME;
use namegate_core::wire::{build_query, class, proxy, rcode, rcode_text, rtype};

use super::Health;
use super::PROBE_INTERVAL;
use super::backends::probe;
use crate::client::Target;

const PROBE_LIMIT: Duration = Duration::from_secs(2);
/// A flood that overflows a socket now and then must not pull the node from its load balancer.
const FAILURES_TO_FALL: u32 = 3;

pub async fn probe_listener(
    health: Arc<Health>,
    index: usize,
    transport: Transport,
    address: SocketAddr,
    expects_header: bool,
) {
    let header = if expects_header {
        proxy::local_header()
    } else {
        Vec::new()
    };
    let target = Target {
        header,
        ..Target::new(transport, reachable(address))
    };
    let query = build_query(0, 0, READY_NAME, rtype::TXT, class::CH);
    let (mut connection, mut failures) = (None, FAILURES_TO_FALL);
    loop {
        let changed = health.changed.notified();
        let has_rules = health.state.lock().snapshot.digest.is_some();
        if !*health.started.borrow() {
            return;
        } else if !has_rules {
            changed.await;
            continue;
        }
        let why = match probe(&target, &mut connection, &query, PROBE_LIMIT).await {
            Ok(rcode::NOERROR) => None,
            Ok(code) => Some(format!("it answers {}", rcode_text(code))),
            Err(error) => Some(format!("{error:#}")),
        };
        let had_failed = failures >= FAILURES_TO_FALL;
        failures = if why.is_some() { failures + 1 } else { 0 };
        if had_failed || failures >= FAILURES_TO_FALL {
            health.update(|state| {
                state.listeners[index] = why.map(|why| {
                    format!("the {transport} listener on {address} fails its probe: {why}")
                })
            });
        }
        tokio::time::sleep(PROBE_INTERVAL).await;
    }
}

/// A wildcard listener is asked on the loopback address.
fn reachable(address: SocketAddr) -> SocketAddr {
    match address {
        _ if !address.ip().is_unspecified() => address,
        SocketAddr::V6(_) if UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)).is_ok() => {
            (Ipv6Addr::LOCALHOST, address.port()).into()
        }
        _ => (Ipv4Addr::LOCALHOST, address.port()).into(),
    }
}
