//! The steps of an UPDATE, a NOTIFY or a transfer.
//!
//! Such a message has a backend connection of its own, and is never retried, cached or edited. Its
//! reply may be far too long to hold, so the driver moves the bytes, at the client's pace. The
//! engine keeps nothing meanwhile: all that the driver must know is in a [`ZoneExchange`].

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use super::Engine;
use super::balancer::Selection;
use super::io::{ConnectParams, Io};
use super::query::{QueryContext, ReplyTo};
use crate::client::Client;
use crate::follow_up::Reply;
use crate::ids::{BackendSerial, PoolSlot, TenantSerial};
use crate::name::Name;
use crate::outcome::Reason;
use crate::outliers::BackendSet;
use crate::pipeline::{LocalResponse, MatchResult, Pipeline};
use crate::policy::Policies;
use crate::rules::ZoneOperation;
use crate::snapshot::{CompiledPool, CompiledTenant, Snapshot, TenantState};
use crate::time::Time;
use crate::upstream::header_addresses;
use crate::wire::{MessageRef, OwnedMessage, Response, TransferProgress, flag, proxy, rcode};

/// One message that was let through to a backend. It counts against its tenant's limit until it is
/// dropped.
pub struct ZoneExchange {
    pub client: Client,
    pub tenant: TenantSerial,
    pub connect: ConnectParams,
    /// For the connection and the reply's first message together.
    pub timeout: Duration,
    message: OwnedMessage,
    started: Time,
    permit: TenantPermit,
}

impl ZoneExchange {
    /// What the backend gets.
    pub fn message(&self) -> &[u8] {
        self.message.as_ref().bytes
    }

    pub fn replies(&self) -> ZoneReplies<'_> {
        let query = self.message.as_ref();
        let is_transfer = self.permit.operation == ZoneOperation::Transfer;
        ZoneReplies {
            query,
            transfer: is_transfer.then(|| TransferProgress::new(&query)),
        }
    }

    /// The driver asks after each swap, and ends the exchange at once if not.
    pub fn may_go_on(&self, snapshot: &Snapshot) -> bool {
        let matched = &mut MatchResult::default();
        self.decide_again(snapshot, matched).is_ok()
    }

    /// The tenant whose cache must forget this zone, before its client hears of the result. An
    /// UPDATE that got no reply may have been carried out too.
    pub fn outdated_zone(&self, reply: Option<&[u8]>) -> Option<(Arc<TenantState>, Name)> {
        let TenantPermit { tenant, operation } = &self.permit;
        let reply = reply.and_then(|bytes| MessageRef::parse(bytes).ok());
        let may_have_changed = *operation == ZoneOperation::Update
            && reply.is_none_or(|reply| reply.rcode() == rcode::NOERROR);
        (may_have_changed && tenant.cache.was_ever_used())
            .then(|| (tenant.clone(), self.message.as_ref().canonical_name()))
    }

    /// Succeeds only if the same message would still reach the same backend, as the same tenant.
    fn decide_again(
        &self,
        snapshot: &Snapshot,
        matched: &mut MatchResult,
    ) -> Result<PoolSlot, LocalResponse> {
        let tenant = snapshot.tenant_at(self.client.destination.ip());
        if tenant.is_none_or(|tenant| tenant.serial != self.tenant) {
            return Err(Reason::UnknownTenant.into());
        }
        let pipeline = Pipeline::new(snapshot, self.message.as_ref(), &self.client, self.started);
        let pool = &snapshot.pools[pipeline.decide_zone_message(self.permit.operation, matched)?];
        let mut backends = pool.backends.iter();
        if !backends.any(|it| it.backend.serial == self.connect.backend.serial)
            || proxy_header(pool, &self.client) != self.connect.header
        {
            return Err(Reason::NoBackend.into());
        }
        Ok(pool.slot)
    }
}

/// Checks the messages that a backend sends in one exchange.
pub struct ZoneReplies<'a> {
    query: MessageRef<'a>,
    transfer: Option<TransferProgress>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum ReplyPart {
    /// Only a transfer has these.
    NotLast,
    Last,
    /// It is malformed, or replies to something else.
    Invalid,
}

impl ZoneReplies<'_> {
    pub fn check(&mut self, bytes: &[u8]) -> ReplyPart {
        let Ok(reply) = MessageRef::parse(bytes) else {
            return ReplyPart::Invalid;
        };
        let is_reply = reply.flags() & flag::QR != 0
            && reply.id() == self.query.id()
            && reply.opcode() == self.query.opcode()
            && (reply.question().is_empty() || reply.same_question(&self.query));
        if !is_reply {
            return ReplyPart::Invalid;
        }
        if self.transfer.as_mut().is_none_or(|it| it.ends_with(&reply)) {
            ReplyPart::Last
        } else {
            ReplyPart::NotLast
        }
    }
}

impl<I: Io, P: Policies> Engine<I, P> {
    /// `result` is the last message of the reply, or why there is none.
    pub fn end_zone_exchange(
        &mut self,
        exchange: ZoneExchange,
        target: I::ReplyTarget,
        result: Result<Vec<u8>, Reason>,
        now: Time,
    ) {
        let query = exchange.message.as_ref();
        let mut context = QueryContext::new(query, &exchange.client, exchange.started);
        let reply = match exchange.decide_again(&self.snapshot, &mut context.matched) {
            Ok(pool) => {
                context.pool = Some(pool);
                let backend = exchange.connect.backend.serial;
                match result {
                    Ok(bytes) => {
                        Reply::Relayed(unedited(&context, bytes, backend), Reason::Backend)
                    }
                    Err(reason) => Reply::Local(LocalResponse {
                        backend: reason.is_pool_failure().then_some(backend),
                        ..reason.into()
                    }),
                }
            }
            Err(local) => Reply::Local(local),
        };
        self.reply_to_client(&context, target, reply, &[], now);
    }

    #[cold]
    #[inline(never)]
    pub(super) fn begin_zone_exchange(
        &mut self,
        context: &QueryContext<'_>,
        target: I::ReplyTarget,
        now: Time,
    ) {
        let mut context = *context;
        match self.new_zone_exchange(&mut context, now) {
            Ok(exchange) => {
                self.stats.backend_queries.add(1);
                self.io.start_zone_exchange(exchange, target);
            }
            Err(local) => self.respond_locally(&context, ReplyTo::Client(target), local, now),
        }
    }

    fn new_zone_exchange(
        &mut self,
        context: &mut QueryContext<'_>,
        now: Time,
    ) -> Result<ZoneExchange, LocalResponse> {
        let QueryContext { query, client, .. } = *context;
        let operation = ZoneOperation::of(&query).ok_or(Reason::Transfer)?;
        let pipeline = Pipeline::new(&self.snapshot, query, client, now);
        let slot = pipeline.decide_zone_message(operation, &mut context.matched)?;
        context.pool = Some(slot);
        let pool = &self.snapshot.pools[slot];
        let tenant = &self.snapshot.tenants[context.matched.tenant.expect("its tenant was found")];
        let permit = TenantPermit::acquire(tenant, operation)?;
        let selection = Selection {
            pool,
            name: query.name(),
            tenant: tenant.serial,
            may_be_trial: false,
            excluded: BackendSet::default(),
            avoid: None,
        };
        let chosen = self.balancer.pick(&selection, &self.connections, now);
        let backend = self.connections.backend(chosen.ok_or(Reason::NoBackend)?);
        Ok(ZoneExchange {
            client: *client,
            tenant: tenant.serial,
            connect: ConnectParams {
                backend: backend.shared().clone(),
                datagram: false,
                header: proxy_header(pool, client),
            },
            timeout: pool.timeout(),
            message: query.to_owned(),
            started: context.started,
            permit,
        })
    }
}

fn proxy_header(pool: &CompiledPool, client: &Client) -> Vec<u8> {
    match header_addresses(pool.config.identity, client) {
        Some((source, destination)) => proxy::header(source, destination),
        None => Vec::new(),
    }
}

/// The client gets `reply` as it came or, if that does not fit its datagram, TC.
fn unedited(context: &QueryContext<'_>, reply: Vec<u8>, backend: BackendSerial) -> Response {
    let mut truncated = Vec::new();
    context.response_builder().start(&mut truncated, flag::TC);
    Response {
        message: truncated,
        options: Vec::new(),
        rcode: MessageRef::parse(&reply).map_or(rcode::SERVFAIL, |it| it.rcode()),
        signed: Some(reply.into()),
        backend: Some(backend),
    }
}

/// One of a tenant's `limits.transfers` or `limits.updates`. They are counted apart, so that slow
/// transfers hold up no update.
struct TenantPermit {
    tenant: Arc<TenantState>,
    operation: ZoneOperation,
}

impl TenantPermit {
    fn acquire(tenant: &CompiledTenant, operation: ZoneOperation) -> Result<Self, LocalResponse> {
        let (limit, key) = match operation {
            ZoneOperation::Transfer => (tenant.limits.transfers.0, "transfers"),
            ZoneOperation::Update | ZoneOperation::Notify => (tenant.limits.updates.0, "updates"),
        };
        let one_more = |count| (count < limit).then_some(count + 1);
        let count = under_way(&tenant.state, operation);
        if count.fetch_update(Relaxed, Relaxed, one_more).is_err() {
            return Err(LocalResponse {
                text: Some(format!("the tenant is at its limits.{key}")),
                ..Reason::InFlightLimit.into()
            });
        }
        Ok(Self {
            tenant: tenant.state.clone(),
            operation,
        })
    }
}

impl Drop for TenantPermit {
    fn drop(&mut self) {
        under_way(&self.tenant, self.operation).fetch_sub(1, Relaxed);
    }
}

fn under_way(tenant: &TenantState, operation: ZoneOperation) -> &AtomicU32 {
    match operation {
        ZoneOperation::Transfer => &tenant.transfers,
        ZoneOperation::Update | ZoneOperation::Notify => &tenant.updates,
    }
}
