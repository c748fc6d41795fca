//! The steps of a backend's reply: it is matched and checked, and then relayed or, if another
//! backend or transport may do better, held back.

use super::Engine;
use super::balancer::Answered;
use super::connections::{Arrival, BackendId, Isolation};
use super::forwarding::Encoder;
use super::in_flight::{CacheRole, HeldError};
use super::io::{ConnectionId, Io};
use super::query::QueryId;
use crate::outcome::Reason;
use crate::outliers::Fault;
use crate::policy::Policies;
use crate::stats::Retry;
use crate::time::Time;
use crate::wire::{MessageRef, Outbound, Response, edns, flag, get_u16, rcode};

impl<I: Io, P: Policies> Engine<I, P> {
    /// Takes bytes from a stream. Gives whether more replies are expected on it.
    pub fn on_data(&mut self, connection: ConnectionId, bytes: &[u8], now: Time) -> bool {
        let Some((group, mut input)) = self.connections.begin_read(connection) else {
            return false;
        };
        input.feed(bytes, |message| {
            self.on_reply(connection, message, now);
            true
        });
        let encoder = Encoder {
            in_flight: &self.in_flight,
            snapshot: &self.snapshot,
        };
        self.connections
            .after_replies(group, &mut self.io, &encoder, now);
        self.connections.end_read(connection, input)
    }

    /// Takes one whole message from a backend.
    pub fn on_reply(&mut self, connection: ConnectionId, message: &[u8], now: Time) {
        let Some(arrival) = self.connections.find_send(connection, message) else {
            return;
        };
        let Some(id) = arrival.query else {
            // A slow backend's replies often come after another's, and must still show.
            let stats = self.connections.backend(arrival.backend).stats();
            stats.count_response(get_u16(message, 2) & flag::RCODE, arrival.nanos(now));
            return self.connections.accept(&arrival, now);
        };
        let query = &self.in_flight[id];
        let edits = query.outbound(&self.snapshot);
        let reply = match MessageRef::parse(message) {
            Ok(reply) => reply,
            // A truncated datagram may stop anywhere, so only its question is checked.
            Err(malformed) if arrival.is_truncated => malformed.partial(message),
            Err(_) => return self.stats.discarded_replies.add(1),
        };
        if !is_reply_to(&reply, &edits) {
            return self.stats.discarded_replies.add(1);
        }
        if arrival.is_truncated {
            self.connections.accept(&arrival, now);
            return self.retry_over_stream(id, &arrival, now);
        }
        let Some(mut response) =
            self.writer
                .read(&reply, query.context().response_builder(), &edits)
        else {
            return self.stats.discarded_replies.add(1);
        };
        self.connections.accept(&arrival, now);
        let backend = self.connections.backend(arrival.backend);
        response.backend = Some(backend.serial());
        if !query.is_probe() {
            let stats = backend.stats();
            stats.count_response(response.rcode, arrival.nanos(now));
        }

        if !rcode::is_answer(response.rcode) {
            // RFC 6891 §7: this is how a server says that it does not know EDNS.
            let lacks_edns = response.rcode == rcode::FORMERR && !reply.has_opt();
            if lacks_edns && edits.may_omit_opt() {
                return self.retry_without_edns(id, &arrival, now);
            }
            // It may be to another send with an OPT, while the one without is still under way.
            if lacks_edns && edits.omits_opt && self.connections.awaited(id).count() > 1 {
                self.connections.end_send(&arrival, &mut self.io);
                return;
            }
            return self.on_error(id, &arrival, response, now);
        }
        if self.balancer.has_choice(query.pool()) {
            self.compare_backends(id, &arrival, now);
        }
        let subnet = edns::find(reply.options(), edns::SUBNET);
        let scope = subnet.and_then(|payload| payload.get(3).copied());
        self.end_with_reply(id, response, scope.unwrap_or(0), now);
    }

    /// `subnet_scope` is the scope of the reply's client subnet option.
    #[inline]
    pub(super) fn end_with_reply(
        &mut self,
        id: QueryId,
        response: Response,
        subnet_scope: u8,
        now: Time,
    ) {
        let mut query = self.remove(id);
        let reply_to = query.take_reply_to();
        let context = query.context();
        if let CacheRole::Fetch(lock) = query.cache_role()
            && let Some((hit, cached)) =
                self.complete_fetch(&context, lock, &response, subnet_scope, now)
        {
            return self.relay(&context, reply_to, cached, hit.reason(), now);
        }
        self.relay(&context, reply_to, response, Reason::Backend, now);
    }

    /// SERVFAIL or REFUSED is held while one other backend is tried. Unless that answers, the first
    /// reply counts.
    fn on_error(&mut self, id: QueryId, arrival: &Arrival, response: Response, now: Time) {
        let backend = self.connections.end_send(arrival, &mut self.io);
        if let Some(held) = self.in_flight[id].held_error() {
            let is_same_again =
                held.backend == backend && !self.connections.sends(id).is_stranded();
            if !is_same_again {
                self.fail(id, Reason::BackendFailure, now);
            }
            return;
        }
        let pool = self.in_flight[id].pool();
        if ![rcode::SERVFAIL, rcode::REFUSED].contains(&response.rcode)
            || !self.balancer.has_choice(pool)
        {
            return self.end_with_reply(id, response, 0, now);
        }
        let query = &mut self.in_flight[id];
        query.exclude(self.balancer.positions_of(pool, backend));
        query.hold_error(HeldError { response, backend });
        if self
            .connections
            .awaited(id)
            .any(|(other, _)| other != backend)
        {
            return;
        }
        match self.pick(id, None, now) {
            Some(other) if !self.connections.backend(other).is_surely_dead(now) => {
                if !self.is_trusted(id, other, now) {
                    self.limit_wait(id, now);
                }
                self.stats.count_retry(Retry::Error);
                self.send(id, other, Isolation::Pipelined, now);
            }
            _ => self.fail(id, Reason::BackendFailure, now),
        }
    }

    /// Tells the balancer of an answer, and of the backends that did worse with the same query.
    fn compare_backends(&mut self, id: QueryId, answer: &Arrival, now: Time) {
        let query = &self.in_flight[id];
        // A broken resolver may pass its probes.
        if query.is_probe() {
            return;
        }
        let answered = Answered {
            pool: &self.snapshot.pools[query.pool()],
            tenant: self.snapshot.tenants[query.tenant()].serial,
            backend: answer.backend,
            took: now - answer.sent_at(),
        };
        self.balancer.record_answer(&answered, now);
        if let Some(held) = query.held_error() {
            self.balancer
                .record_worse(&answered, held.backend, Fault::Errors, now);
        }
        let is_far_behind = |&(other, sent_at): &(BackendId, Time)| {
            other != answer.backend
                && now - sent_at >= answered.took * 4
                && sent_at < answer.sent_at()
        };
        if let Some((slow, _)) = self.connections.awaited(id).find(is_far_behind) {
            self.balancer
                .record_worse(&answered, slow, Fault::Slow, now);
        }
    }

    fn retry_over_stream(&mut self, id: QueryId, truncated: &Arrival, now: Time) {
        let backend = self.connections.end_send(truncated, &mut self.io);
        let query = &mut self.in_flight[id];
        // An earlier send of it may have been truncated too.
        if !query.needs_stream() {
            query.require_stream();
            self.connections.restart_send_count(id);
            self.stats.count_retry(Retry::Truncated);
            self.send(id, backend, Isolation::Pipelined, now);
        }
    }

    fn retry_without_edns(&mut self, id: QueryId, formerr: &Arrival, now: Time) {
        let backend = self.connections.end_send(formerr, &mut self.io);
        self.in_flight[id].omit_opt();
        self.connections.restart_send_count(id);
        self.stats.count_retry(Retry::Edns);
        self.send(id, backend, Isolation::Pipelined, now);
    }
}

/// Whether `reply` is to the query that was sent. Some servers leave the question out of an error.
#[inline]
fn is_reply_to(reply: &MessageRef<'_>, sent: &Outbound<'_>) -> bool {
    let query = &sent.query;
    let is_error = !rcode::is_answer(reply.rcode()) || reply.flags() & flag::TC != 0;
    (reply.same_question(query) || (reply.question().is_empty() && is_error))
        && reply.opcode() == query.opcode()
        && (query.layout.signed || !reply.layout.signed)
        && sent.accepts(reply)
}
