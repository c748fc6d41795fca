//! The queries of one socket or connection: which are due, which are in flight, and what their answers are worth.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Instant;

use namegate::client::Target;
use namegate_core::client::Transport;
use namegate_core::wire::{HEADER, MessageRef, flag, get_u16, rcode, rtype};
use tokio::sync::Notify;

use super::{Pace, Plan, Run, Server};

pub(super) struct Lane {
    run: Rc<Run>,
    index: usize,
    due: RefCell<Vec<Instant>>,
    pub bell: Notify,
    window: RefCell<Window>,
}

/// Queries in the order of their IDs. Those that have ended are `None`.
#[derive(Default)]
struct Window {
    first_id: u16,
    sent: VecDeque<Option<Sent>>,
}

#[derive(Clone, Copy)]
struct Sent {
    due: Instant,
    query: usize,
    server: usize,
}

impl Window {
    fn advance(&mut self) -> Option<Sent> {
        self.first_id = self.first_id.wrapping_add(1);
        self.sent.pop_front().flatten()
    }

    fn take(&mut self, id: u16) -> Option<Sent> {
        let sent = self
            .sent
            .get_mut(usize::from(id.wrapping_sub(self.first_id)))?
            .take();
        while self.sent.front().is_some_and(Option::is_none) {
            self.advance();
        }
        sent
    }
}

impl Lane {
    pub fn new(run: Rc<Run>, index: usize) -> Self {
        Self {
            run,
            index,
            due: RefCell::default(),
            bell: Notify::new(),
            window: RefCell::default(),
        }
    }

    pub fn plan(&self) -> &Plan {
        &self.run.plan
    }

    pub fn target(&self) -> Target {
        let Plan {
            transport,
            servers,
            sources,
            ..
        } = self.plan();
        let source = sources.get(self.index % sources.len().max(1)).copied();
        Target {
            source,
            ..Target::new(*transport, servers[self.index % servers.len()].address)
        }
    }

    pub fn is_idle(&self) -> bool {
        self.window.borrow().sent.is_empty()
    }

    pub fn fall_due(&self, at: Instant) {
        let mut due = self.due.borrow_mut();
        due.push(at);
        if due.len() == 1 {
            self.bell.notify_one();
        }
    }

    /// Shows each due query to `send`, with the ID to give it and its server.
    pub fn issue(&self, mut send: impl FnMut(u16, &[u8], SocketAddr)) {
        let Plan {
            transport,
            servers,
            queries,
            ..
        } = self.plan();
        let (mut window, mut tally) = (self.window.borrow_mut(), self.run.tally.borrow_mut());
        for due in self.due.borrow_mut().drain(..) {
            if window.sent.len() > usize::from(u16::MAX) {
                tally.lost += u64::from(window.advance().is_some());
            }
            let count = tally.sent as usize;
            let server = if *transport == Transport::Udp {
                count
            } else {
                self.index
            } % servers.len();
            let query = (count / servers.len() + server) % queries.len();
            send(
                window.first_id.wrapping_add(window.sent.len() as u16),
                &queries[query],
                servers[server].address,
            );
            window.sent.push_back(Some(Sent { due, query, server }));
            tally.sent += 1;
        }
    }

    /// `sender` is known for a datagram. A reply to a query that was given up on is ignored.
    pub fn on_reply(&self, reply: &[u8], sender: Option<SocketAddr>, now: Instant) {
        let mut tally = self.run.tally.borrow_mut();
        if reply.len() < HEADER {
            return tally.wrong += 1;
        }
        let Some(sent) = self.window.borrow_mut().take(get_u16(reply, 0)) else {
            return;
        };
        let server = &self.plan().servers[sent.server];
        let is_from_server = sender.is_none_or(|sender| sender == server.address);
        match judge(reply, &self.plan().queries[sent.query], server).filter(|_| is_from_server) {
            Some(true) => {
                tally.right += 1;
                tally
                    .latency
                    .saturating_record((now - sent.due).as_nanos() as u64);
            }
            Some(false) => tally.errors += 1,
            None => tally.wrong += 1,
        }
        self.run.answered_at.set(now);
        self.replace(now);
    }

    pub fn expire(&self) {
        let (mut window, now) = (self.window.borrow_mut(), Instant::now());
        while window
            .sent
            .front()
            .is_some_and(|sent| sent.is_none_or(|sent| now - sent.due > self.plan().timeout))
        {
            if window.advance().is_some() {
                self.run.tally.borrow_mut().lost += 1;
                self.replace(now);
            }
        }
    }

    fn replace(&self, now: Instant) {
        if self.run.is_sending.get() && matches!(self.plan().pace, Pace::Closed { .. }) {
            self.fall_due(now);
        }
    }
}

/// Whether `reply` is an answer, not an error. Gives nothing if it is another question's or another tenant's.
fn judge(reply: &[u8], query: &[u8], server: &Server) -> Option<bool> {
    let reply = MessageRef::parse(reply)
        .ok()
        .filter(|reply| reply.flags() & flag::QR != 0)?;
    query[HEADER..]
        .starts_with(reply.question())
        .then_some(())?;
    if !rcode::is_answer(reply.rcode()) || reply.flags() & flag::TC != 0 {
        return Some(false);
    }
    let holds = |data: &[u8], wanted| {
        reply
            .records()
            .any(|it| it.rtype == wanted && reply.bytes[it.fields + 10..it.end] == *data)
    };
    let is_tenants = server.answer.is_none_or(|answer| match answer {
        std::net::IpAddr::V4(v4) => holds(&v4.octets(), rtype::A),
        std::net::IpAddr::V6(v6) => holds(&v6.octets(), 28),
    });
    (is_tenants && !reply.question().is_empty()).then_some(true)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load::read_queries;
    use crate::servers::backend::answer;

    #[test]
    fn only_this_tenants_answer_to_this_question_is_right() {
        let queries = read_queries("", "a.test A\nb.test A").unwrap();
        let server = Server {
            address: ([127, 0, 0, 1], 53).into(),
            answer: Some([10, 0, 0, 1].into()),
        };
        let reply = |query: &[u8], tenant: [u8; 4]| {
            let mut reply = Vec::new();
            answer(query, tenant.into(), &mut reply)
                .map(|()| reply)
                .unwrap()
        };
        let mut refused = reply(&queries[0], [10, 0, 0, 1]);
        assert_eq!(judge(&refused, &queries[0], &server), Some(true));
        assert_eq!(
            judge(&reply(&queries[0], [10, 0, 0, 2]), &queries[0], &server),
            None
        );
        assert_eq!(
            judge(&reply(&queries[1], [10, 0, 0, 1]), &queries[0], &server),
            None
        );
        refused[3] |= rcode::REFUSED as u8;
        assert_eq!(judge(&refused, &queries[0], &server), Some(false));
    }
}
