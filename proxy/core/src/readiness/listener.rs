//! Whether a listener works: `CH TXT ready.namegate.` through it gets NOERROR.

use std::net::SocketAddr;

use super::ProbeReply;
use super::rise_fall::{Effect, RiseFall, Thresholds};
use crate::client::Transport;
use crate::wire::{rcode, rcode_text};

/// A flood that overflows a socket now and then must not pull the node from its load balancer.
const THRESHOLDS: Thresholds = Thresholds { rise: 1, fall: 3 };

/// A listener, and its place among all of them.
#[derive(Clone, Copy, Debug)]
pub struct Listener {
    pub index: usize,
    pub transport: Transport,
    pub address: SocketAddr,
}

pub(super) struct ListenerHealth {
    counter: RiseFall,
    fault: Option<String>,
}

impl ListenerHealth {
    pub fn new() -> Self {
        Self {
            counter: RiseFall::default(),
            fault: Some("a listener has not been probed yet".into()),
        }
    }

    /// What is wrong with it, if anything.
    pub fn fault(&self) -> Option<&String> {
        self.fault.as_ref()
    }

    /// Gives whether its fault changed.
    pub fn record(&mut self, listener: Listener, reply: ProbeReply) -> bool {
        let result = match reply {
            Ok(rcode::NOERROR) => Ok(()),
            Ok(code) => Err(format!("it answers {}", rcode_text(code))),
            Err(why) => Err(why),
        };
        if self.counter.record(&result, THRESHOLDS) == Effect::Outweighed {
            return false;
        }
        let Listener {
            transport, address, ..
        } = listener;
        let fault = result
            .err()
            .map(|why| format!("the {transport} listener on {address} fails its probe: {why}"));
        let has_changed = fault != self.fault;
        self.fault = fault;
        has_changed
    }
}
