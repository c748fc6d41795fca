//! Ends queries: builds the reply, counts it, and shows it to observers.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::flight::{Ask, FlightId, Waiter, outbound};
use super::{Engine, Io};
use crate::client::{Client, Transport};
use crate::outcome::{Outcome, Reason};
use crate::pipeline::{Local, Pipeline, Trail};
use crate::plan::{Snapshot, TenantPlan};
use crate::policy::Policies;
use crate::time::Time;
use crate::wire::{Answer, Ede, Record, Section, View, class, flag, rcode, rtype, set_u16};

/// Asked as `CH TXT` from this host, it shows that a listener works, and which rules it serves.
pub const READY_NAME: &[u8] = b"\x05ready\x08namegate\x00";

/// A query that has ended.
pub struct Event<'a> {
    pub snapshot: &'a Snapshot,
    pub client: &'a Client,
    pub query: View<'a>,
    pub reply: Option<&'a [u8]>,
    pub reason: Reason,
    pub rcode: u16,
    pub trail: Trail,
    pub pool: Option<u32>,
    pub took: Duration,
}

impl Event<'_> {
    pub fn tenant(&self) -> Option<&TenantPlan> {
        self.trail.tenant.map(|slot| &self.snapshot.tenants[slot])
    }

    /// The policy or route that decided it.
    pub fn rule(&self) -> Option<String> {
        let tenant = self.tenant()?;
        let policy = self
            .trail
            .policy
            .map(|step| format!("policy {}", tenant.chain[usize::from(step)].spec.name));
        policy.or_else(|| {
            Some(format!(
                "route {}",
                tenant.spec.routes[self.trail.route? as usize].0
            ))
        })
    }
}

pub(super) fn is_readiness_probe(query: &View<'_>, client: &Client) -> bool {
    (query.qclass(), query.qtype(), query.opcode()) == (class::CH, rtype::TXT, 0)
        && query.name().eq_ignore_ascii_case(READY_NAME)
        && client.is_this_host()
}

impl<I: Io, P: Policies> Engine<I, P> {
    pub(super) fn answer_readiness_probe(&mut self, ask: &Ask<'_>, token: I::Token) {
        let strings = self.snapshot.digest.map(|digest| {
            [
                format!("version={}", self.snapshot.version),
                format!("digest={digest}"),
            ]
        });
        let records = strings.iter().map(|strings| Record {
            section: Section::Answer,
            name: crate::name::to_text(READY_NAME),
            rtype: rtype::TXT,
            class: class::CH,
            ttl: 0,
            data: strings
                .iter()
                .flat_map(|text| [text.len() as u8].into_iter().chain(text.bytes()))
                .collect(),
        });
        let answer = Answer {
            rcode: if strings.is_some() {
                rcode::NOERROR
            } else {
                rcode::REFUSED
            },
            records: records.collect(),
        };
        let mut reply = answer
            .encode(&ask.asker())
            .expect("the proxy's own record is well-formed");
        ask.asker().seal(&mut reply, answer.rcode, &[], None);
        self.io.reply(token, Some(&reply));
    }

    pub(super) fn answer_locally(
        &mut self,
        ask: &Ask<'_>,
        waiter: Waiter<I::Token>,
        mut local: Local,
        now: Time,
    ) {
        if local.reason == Reason::RateLimit && ask.client.transport == Transport::Udp {
            // TC lets a real client in over TCP, while a forged source gains nothing.
            self.slip = !self.slip;
            if self.slip {
                local = Reason::RateLimitTruncate.into();
            }
        }
        let outcome = local.reason.outcome();
        match local.message {
            Some(message) => self.reply = message,
            None if outcome == Outcome::Truncated => {
                ask.asker().start(&mut self.reply, flag::RA | flag::TC)
            }
            None if outcome == Outcome::Refused && !rcode::is_answer(local.rcode) => {
                ask.asker().start(&mut self.reply, 0)
            }
            None => ask.asker().start(&mut self.reply, flag::RA),
        }
        let ede = local.reason.extended_error().map(|(code, text)| Ede {
            code,
            text: local.text.as_deref().unwrap_or(text),
        });
        ask.asker().seal(&mut self.reply, local.rcode, &[], ede);
        self.finish(ask, waiter, local.reason, local.rcode, now);
    }

    /// Ends a flight with a backend's reply, whose bare form is in `self.reply`.
    pub(super) fn answer_from_backend(&mut self, id: FlightId, reply: &View<'_>, now: Time) {
        let mut flight = self.land(id);
        let waiter = flight.take_waiter();
        let (ask, code, snapshot) = (flight.ask(), reply.rcode(), self.snapshot.clone());
        let Some(waiter) = self.feed_cache(&ask, waiter, flight.cache, reply, now) else {
            return;
        };
        outbound(
            &snapshot,
            &snapshot.pools[flight.pool],
            ask.query,
            ask.client,
        )
        .write_reply_options(&mut self.reply_options, reply.options());
        let verbatim = ask.query.layout.signed.then_some(reply.bytes);
        self.relay(&ask, waiter, Reason::Backend, code, verbatim, now);
    }

    /// Ends a query with the message in `self.reply` and the options in `self.reply_options`, once the tenant's
    /// response hooks have seen it. `verbatim` is the same reply as it came, for a client that checks its signature.
    pub(super) fn relay(
        &mut self,
        ask: &Ask<'_>,
        waiter: Waiter<I::Token>,
        reason: Reason,
        mut code: u16,
        mut verbatim: Option<&[u8]>,
        now: Time,
    ) {
        let mut ask = *ask;
        let has_hook = ask
            .trail
            .tenant
            .is_some_and(|slot| self.snapshot.tenants[slot].has_response_hook);
        if let (true, Waiter::Client(_), Some(pool)) = (has_hook, &waiter, ask.pool) {
            let pipeline = Pipeline {
                snapshot: &self.snapshot,
                query: ask.query,
                client: ask.client,
                now,
            };
            match pipeline.review(&mut self.policies, pool, &self.reply, code, &mut ask.trail) {
                Some(Local {
                    message: Some(message),
                    rcode,
                    ..
                }) => (self.reply, code, verbatim) = (message, rcode, None),
                Some(local) => return self.answer_locally(&ask, waiter, local, now),
                None => {}
            }
        }
        if let Some(signed) = verbatim.filter(|signed| signed.len() <= ask.asker().size_limit()) {
            signed.clone_into(&mut self.reply);
            set_u16(&mut self.reply, 0, ask.query.id());
        } else {
            let stale = Ede {
                code: if code == rcode::NXDOMAIN { 19 } else { 3 },
                text: "",
            };
            ask.asker().seal(
                &mut self.reply,
                code,
                &self.reply_options,
                (reason == Reason::Stale).then_some(stale),
            );
        }
        self.finish(&ask, waiter, reason, code, now);
    }

    /// Ends a flight that no backend answered.
    pub(super) fn fail(&mut self, id: FlightId, reason: Reason, now: Time) {
        let mut flight = self.land(id);
        let waiter = flight.take_waiter();
        if let Some(waiter) =
            self.fall_back_on_cache(&flight.ask(), waiter, flight.cache, reason, now)
        {
            self.answer_locally(&flight.ask(), waiter, reason.into(), now);
        }
    }

    fn finish(
        &mut self,
        ask: &Ask<'_>,
        waiter: Waiter<I::Token>,
        reason: Reason,
        rcode: u16,
        now: Time,
    ) {
        let reply = (reason.outcome() != Outcome::Dropped).then_some(&self.reply[..]);
        let is_delivered = match waiter {
            Waiter::Client(token) => self.io.reply(token, reply),
            Waiter::Probe(token) => {
                self.io.reply(token, reply);
                return;
            }
            Waiter::Nobody => return,
        };
        let (reason, reply) = if is_delivered {
            (reason, reply)
        } else {
            (Reason::ClientGone, None)
        };
        let took = now - ask.started;
        self.stats.count_query(ask.client.transport, reason, took);
        let tenant = ask.trail.tenant.map(|slot| &self.snapshot.tenants[slot]);
        if let Some(tenant) = tenant.filter(|tenant| tenant.spec.metrics) {
            tenant.state.queries[reason.outcome() as usize].fetch_add(1, Relaxed);
        }
        if self.io.is_observed() {
            let Ask {
                query,
                client,
                trail,
                pool,
                ..
            } = *ask;
            self.io.observe(&Event {
                snapshot: &self.snapshot,
                client,
                query,
                reply,
                reason,
                rcode,
                trail,
                pool,
                took,
            });
        }
    }
}
