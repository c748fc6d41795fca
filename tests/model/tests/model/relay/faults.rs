//! Backends that fail at random, and keep a record of how.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use namegate_core::name;
use namegate_core::time::Time;
use namegate_core::wire::{HEADER, flag, set_u16};
use namegate_model::{BackendQuery, Backends, Connection, Delivery, Seen, pick};

/// Nothing takes longer than this, unless it is delayed.
pub const PROMPT: Duration = Duration::from_millis(2);

/// How likely each fault is, in percent.
#[derive(Clone, Copy, Default)]
pub struct Faults {
    pub refuse: u8,
    pub close: u8,
    pub lose: u8,
    pub delay: u8,
    pub duplicate: u8,
    pub garble: u8,
}

impl Faults {
    pub fn random(random: &mut Rng) -> Self {
        let mut rate = || pick(random, &[0, 0, 5, 30]);
        Self {
            refuse: rate(),
            close: rate(),
            lose: rate(),
            delay: rate(),
            duplicate: rate(),
            garble: rate(),
        }
    }
}

pub struct FaultyBackends {
    pub faults: Faults,
    random: Rng,
    /// By a send's index: when an intact reply to it arrives, or [`Time::NEVER`].
    reply_times: Vec<Time>,
    /// By a connection's index: when it connects, or [`Time::NEVER`] if it is refused.
    connect_times: Vec<Time>,
    /// By a connection's index: when the backend closes it.
    close_times: BTreeMap<usize, Time>,
}

impl FaultyBackends {
    pub fn new(faults: Faults, random: Rng) -> Self {
        Self {
            faults,
            random,
            reply_times: Vec::new(),
            connect_times: Vec::new(),
            close_times: BTreeMap::new(),
        }
    }

    pub fn reply_time(&self, send: &BackendQuery) -> Time {
        self.reply_times[send.index]
    }

    pub fn connect_time(&self, connection: &Connection) -> Time {
        self.connect_times[connection.index]
    }

    pub fn has_closed(&self, connection: &Connection) -> bool {
        self.close_times.get(&connection.index) == Some(&connection.closed_at.get())
    }

    fn happens(&mut self, percent: u8) -> bool {
        self.random.u8(..100) < percent
    }

    fn latency(&mut self) -> Duration {
        let longest = if self.happens(self.faults.delay) {
            Duration::from_secs(3)
        } else {
            PROMPT
        };
        Duration::from_micros(self.random.u64(100..longest.as_micros() as u64))
    }

    fn garble(&mut self, reply: &mut Vec<u8>) {
        match self.random.u8(..5) {
            0 => reply[0] ^= 0x80,
            1 => reply[HEADER + 1] ^= 1,
            2 => reply.truncate(self.random.usize(..reply.len())),
            3 => reply[2] &= 0x7f,
            _ => reply.push(0),
        }
    }
}

impl Backends for FaultyBackends {
    fn connect(&mut self, connection: &Connection) -> Option<(Duration, Delivery)> {
        let after = self.latency();
        if self.happens(self.faults.refuse) {
            self.connect_times.push(Time::NEVER);
            return Some((after, Delivery::Closed));
        }
        self.connect_times.push(connection.opened_at + after);
        Some((after, Delivery::Connected))
    }

    fn serve(&mut self, send: &BackendQuery) -> Vec<(Duration, Delivery)> {
        let mut reply = answer(send);
        let is_garbled = self.happens(self.faults.garble);
        if is_garbled {
            self.garble(&mut reply);
        }
        let mut copies = usize::from(self.happens(self.faults.duplicate));
        let mut deliveries = Vec::new();
        if self.happens(self.faults.close) {
            let after = self.latency();
            let earliest = self
                .close_times
                .entry(send.connection.index)
                .or_insert(Time::NEVER);
            *earliest = (send.at + after).min(*earliest);
            deliveries.push((after, Delivery::Closed));
        } else if !self.happens(self.faults.lose) {
            copies += 1;
        }
        let mut reply_time = Time::NEVER;
        for _ in 0..copies {
            let after = self.latency();
            if !is_garbled {
                reply_time = reply_time.min(send.at + after);
            }
            deliveries.push((after, Delivery::Message(reply.clone())));
        }
        self.reply_times.push(reply_time);
        deliveries
    }
}

/// A TXT record of `NAME INDEX`, with the index of the send that it answers.
fn answer(send: &BackendQuery) -> Vec<u8> {
    let query = send.view();
    let text = format!("{} {}", name::to_text(query.name()), send.index);
    let mut reply = [
        &query.bytes[..HEADER],
        query.question(),
        &Seen::txt(5, &text),
    ]
    .concat();
    set_u16(&mut reply, 2, query.flags() | flag::QR);
    // One answer, and no OPT.
    set_u16(&mut reply, 6, 1);
    set_u16(&mut reply, 10, 0);
    reply
}
