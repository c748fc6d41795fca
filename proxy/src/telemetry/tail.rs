//! The proxy's side of `namegate tail`.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use namegate_core::engine::Event;
use namegate_core::follow_up::Step;
use namegate_core::name::{self, Name};
use namegate_core::net::Prefix;
use namegate_core::outcome::{Outcome, Reason};
use namegate_core::rules::ZoneOperation;
use namegate_core::wire::{rcode_text, type_text};
use tokio::sync::mpsc;

use super::Observer;
use crate::api::{Rcode, Span, TailLine, TailStep};
use crate::clock;

const TAIL_BACKLOG: usize = 1024;

#[derive(Default)]
pub struct TailFilter {
    pub tenant: Option<String>,
    pub suffix: Option<Name>,
    pub outcome: Option<Outcome>,
    pub reason: Option<Reason>,
    pub rcode: Option<Rcode>,
    pub client: Option<Prefix>,
    pub pool: Option<String>,
    pub backend: Option<SocketAddr>,
    pub slower_than: Option<Span>,
}

pub struct Tail {
    filter: TailFilter,
    lines: mpsc::Sender<TailLine>,
    missed: AtomicU64,
}

impl Tail {
    pub fn new(filter: TailFilter) -> (Self, mpsc::Receiver<TailLine>) {
        let (lines, receiver) = mpsc::channel(TAIL_BACKLOG);
        let tail = Self {
            filter,
            lines,
            missed: AtomicU64::new(0),
        };
        (tail, receiver)
    }
}

impl TailFilter {
    fn matches(&self, event: &Event<'_>) -> bool {
        let tenant = event.tenant().map(|tenant| &*tenant.name);
        let is_in = |zone: &Name| zone.covers(&event.query.name().to_ascii_lowercase());
        (self.tenant.is_none() || self.tenant.as_deref() == tenant)
            && self.outcome.is_none_or(|it| it == event.reason.outcome())
            && self.reason.is_none_or(|it| it == event.reason)
            && (self.rcode).is_none_or(|it| event.reply.is_some() && it.0 == event.rcode)
            && (self.client).is_none_or(|it| it.contains(event.client.source.ip()))
            && self.slower_than.is_none_or(|it| event.took > it.0)
            && self.suffix.as_ref().is_none_or(is_in)
            && (self.matches_path(event)
                || (event.steps.iter()).any(|step| self.matches_path(&step_event(event, step))))
    }

    fn matches_path(&self, event: &Event<'_>) -> bool {
        let pool = event.pool().map(|pool| &*pool.name);
        let is_backend = |address| event.backend().is_some_and(|it| it.key.address == address);
        (self.pool.is_none() || self.pool.as_deref() == pool) && self.backend.is_none_or(is_backend)
    }
}

impl Observer for Tail {
    fn observe(&self, event: &Event<'_>) {
        if !self.filter.matches(event) {
            return;
        }
        let Ok(permit) = self.lines.try_reserve() else {
            self.missed.fetch_add(1, Relaxed);
            return;
        };
        permit.send(TailLine {
            at: clock::timestamp(),
            tenant: event.tenant().map(|tenant| tenant.name.clone()),
            client: event.client.source.to_string(),
            asked: event.client.destination.to_string(),
            transport: event.client.transport,
            name: name::to_text(event.query.name()),
            qtype: type_text(event.query.qtype()),
            operation: ZoneOperation::of(&event.query),
            outcome: event.reason.outcome(),
            reason: event.reason,
            rcode: event.reply.map(|_| rcode_text(event.rcode)),
            rule: event.rule(),
            pool: event.pool().map(|pool| pool.name.clone()),
            backend: event.backend().map(|backend| backend.key.name()),
            micros: event.took.as_micros() as u64,
            missed: self.missed.swap(0, Relaxed),
            steps: event.steps.iter().map(|it| tail_step(event, it)).collect(),
        });
    }
}

/// `event`, with the way that one of its steps took.
fn step_event<'a>(event: &Event<'a>, step: &Step) -> Event<'a> {
    Event {
        matched: step.matched,
        pool: step.pool,
        backend: step.backend,
        ..*event
    }
}

fn tail_step(event: &Event<'_>, step: &Step) -> TailStep {
    let as_event = step_event(event, step);
    TailStep {
        cause: step.cause_text(event.snapshot),
        name: name::to_text(step.name.wire()),
        qtype: type_text(step.qtype),
        rule: as_event.rule(),
        pool: as_event.pool().map(|pool| pool.name.clone()),
        backend: as_event.backend().map(|backend| backend.key.name()),
        reason: step.result.map(|(reason, _)| reason),
        rcode: step.result.map(|(_, rcode)| rcode_text(rcode)),
    }
}
