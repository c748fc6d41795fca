//! One client socket or connection: which queries are due, which are in flight, and whether their
//! answers are right.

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

pub(super) struct Client {
    run: Rc<Run>,
    index: usize,
    due: RefCell<Vec<Instant>>,
    pub has_due: Notify,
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

impl Client {
    pub fn new(run: Rc<Run>, index: usize) -> Self {
        Self {
            run,
            index,
            due: RefCell::default(),
            has_due: Notify::new(),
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

    pub fn make_due(&self, at: Instant) {
        let mut due = self.due.borrow_mut();
        due.push(at);
        if due.len() == 1 {
            self.has_due.notify_one();
        }
    }

    /// Shows each due query to `send`, with the ID to give it and its server.
    pub fn issue(&self, mut send: impl FnMut(u16, &[u8], SocketAddr)) {
        let Plan {
            transport,
            servers,
            queries,
            is_stub,
            ..
        } = self.plan();
        let mut window = self.window.borrow_mut();
        let mut stats = self.run.stats.borrow_mut();
        for due in self.due.borrow_mut().drain(..) {
            if window.sent.len() > usize::from(u16::MAX) {
                stats.lost += u64::from(window.advance().is_some());
            }
            let count = stats.sent as usize;
            let server = if *transport == Transport::Udp {
                count
            } else {
                self.index
            } % servers.len();
            let passes = if *is_stub { 0 } else { count / servers.len() };
            let query = (passes + server) % queries.len();
            send(
                window.first_id.wrapping_add(window.sent.len() as u16),
                &queries[query],
                servers[server].address,
            );
            window.sent.push_back(Some(Sent { due, query, server }));
            stats.sent += 1;
        }
    }

    /// `sender` is known for a datagram. A reply to a query that was given up on is ignored.
    pub fn on_reply(&self, reply: &[u8], sender: Option<SocketAddr>, now: Instant) {
        let mut stats = self.run.stats.borrow_mut();
        if reply.len() < HEADER {
            stats.wrong += 1;
            return;
        }
        let Some(sent) = self.window.borrow_mut().take(get_u16(reply, 0)) else {
            return;
        };
        let server = &self.plan().servers[sent.server];
        let is_from_server = sender.is_none_or(|sender| sender == server.address);
        let verdict = if is_from_server {
            classify(reply, &self.plan().queries[sent.query], server)
        } else {
            Verdict::Wrong
        };
        match verdict {
            Verdict::Right => {
                stats.right += 1;
                stats
                    .latency
                    .saturating_record((now - sent.due).as_nanos() as u64);
            }
            Verdict::Error => stats.errors += 1,
            Verdict::Wrong => stats.wrong += 1,
        }
        self.run.answered_at.set(now);
        self.replace(now);
    }

    pub fn expire(&self) {
        let mut window = self.window.borrow_mut();
        let now = Instant::now();
        while window
            .sent
            .front()
            .is_some_and(|sent| sent.is_none_or(|sent| now - sent.due > self.plan().timeout))
        {
            if window.advance().is_some() {
                self.run.stats.borrow_mut().lost += 1;
                self.replace(now);
            }
        }
    }

    fn replace(&self, now: Instant) {
        if !self.run.is_sending.get() || matches!(self.plan().pace, Pace::Open { .. }) {
            return;
        }
        if self.plan().is_stub {
            self.run.make_next_due(now);
        } else {
            self.make_due(now);
        }
    }
}

#[derive(Debug, PartialEq)]
enum Verdict {
    Right,
    /// Truncated, or with a code other than NOERROR and NXDOMAIN.
    Error,
    /// Another question's, or another tenant's.
    Wrong,
}

fn classify(reply: &[u8], query: &[u8], server: &Server) -> Verdict {
    let Ok(reply) = MessageRef::parse(reply) else {
        return Verdict::Wrong;
    };
    if reply.flags() & flag::QR == 0 || !query[HEADER..].starts_with(reply.question()) {
        return Verdict::Wrong;
    }
    if !rcode::is_answer(reply.rcode()) || reply.flags() & flag::TC != 0 {
        return Verdict::Error;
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
    if is_tenants && !reply.question().is_empty() {
        Verdict::Right
    } else {
        Verdict::Wrong
    }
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
        assert_eq!(classify(&refused, &queries[0], &server), Verdict::Right);
        assert_eq!(
            classify(&reply(&queries[0], [10, 0, 0, 2]), &queries[0], &server),
            Verdict::Wrong
        );
        assert_eq!(
            classify(&reply(&queries[1], [10, 0, 0, 1]), &queries[0], &server),
            Verdict::Wrong
        );
        refused[3] |= rcode::REFUSED as u8;
        assert_eq!(classify(&refused, &queries[0], &server), Verdict::Error);
    }
}
