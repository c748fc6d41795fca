//! Decides an UPDATE, a NOTIFY or a request for a transfer. Only `allow` and the zone's route
//! count: no policy sees one, and it has no fallback.

use super::{Decision, LocalResponse, MatchResult, Pipeline, RateLimits};
use crate::client::Transport;
use crate::ids::PoolSlot;
use crate::net::aggregate_contains;
use crate::outcome::Reason;
use crate::rules::{BackendTransport, ZoneOperation};
use crate::snapshot::CompiledPool;
use crate::upstream::outbound;
use crate::wire::{Outbound, client_serial, edns, flag, rcode, rtype};

impl Pipeline<'_> {
    /// Charges no rate limit, since [`Pipeline::decide`] has done that.
    pub fn decide_zone_message(
        &self,
        operation: ZoneOperation,
        matched: &mut MatchResult,
    ) -> Result<PoolSlot, LocalResponse> {
        let tenant = self.snapshot.tenant_at(self.client.destination.ip());
        let tenant = tenant.ok_or(Reason::UnknownTenant)?;
        matched.tenant = Some(tenant.slot);
        let gated = self.snapshot.gates.get(&tenant.slot);
        match self.admit(tenant, gated, RateLimits::Skip) {
            Ok(()) | Err(Reason::Transfer) => {}
            Err(reason) => return Err(reason.into()),
        }
        let source = self.client.source.ip();
        if !aggregate_contains(tenant.config.allow.clients(operation), source) {
            return Err(Reason::Transfer.into());
        }
        if gated.is_some_and(|gated| gated.stops_operation(operation, source)) {
            return Err(Reason::Gated.into());
        }
        if !self.is_well_formed(operation) {
            return Err(Reason::Malformed.into());
        }

        let slot = match self.route(tenant, gated, matched) {
            Ok(Some(slot)) => slot,
            Err(Decision::Respond(local)) => return Err(local),
            _ => return Err(Reason::NoRoute.into()),
        };
        self.check_pool(&self.snapshot.pools[slot])?;
        if operation == ZoneOperation::Transfer {
            self.check_client_takes_a_stream()?;
        }
        Ok(slot)
    }

    fn is_well_formed(&self, operation: ZoneOperation) -> bool {
        let query = &self.query;
        let suits_operation = match (operation, query.qtype()) {
            (ZoneOperation::Update, qtype) => qtype == rtype::SOA,
            // A server that looks at the type before the opcode would start a transfer.
            (ZoneOperation::Notify, qtype) => qtype != rtype::AXFR && qtype != rtype::IXFR,
            (ZoneOperation::Transfer, rtype::IXFR) => client_serial(query).is_some(),
            (ZoneOperation::Transfer, _) => true,
        };
        suits_operation
            && !query.question().is_empty()
            && query.flags() & flag::TC == 0
            && edns::valid_in_query(query.options())
    }

    /// The message goes as it came, so only a PROXY header can name its tenant.
    fn check_pool(&self, pool: &CompiledPool) -> Result<(), LocalResponse> {
        if !pool.config.identity.uses_header() && self.snapshot.is_shared(pool.slot) {
            return Err(refusal("the pool is shared, and sends no PROXY header"));
        }
        if pool.config.transport == BackendTransport::Https {
            return Err(refusal("zones cannot be managed through an https pool"));
        }
        let removals = Outbound {
            tenant_option: None,
            subnet: None,
            ..outbound(self.snapshot, pool, self.query, self.client)
        };
        if removals.needs_edit() {
            return Err(refusal("it has an EDNS option that the pool may not get"));
        }
        if pool.waiting_for.is_some() {
            return Err(LocalResponse::pool_not_ready(pool.slot));
        }
        Ok(())
    }

    fn check_client_takes_a_stream(&self) -> Result<(), LocalResponse> {
        let mut local = match self.client.transport {
            Transport::Tcp | Transport::Dot | Transport::Doq => return Ok(()),
            Transport::Udp | Transport::Doh => refusal("a transfer needs TCP, DoT or DoQ"),
        };
        // An IXFR may start over UDP (RFC 1995 §2), and TC moves it to TCP.
        if self.client.transport == Transport::Udp && self.query.qtype() == rtype::IXFR {
            let mut message = Vec::new();
            self.response_builder().start(&mut message, flag::TC);
            local.message = Some(message);
            local.rcode = rcode::NOERROR;
        }
        Err(local)
    }
}

fn refusal(text: &str) -> LocalResponse {
    LocalResponse {
        text: Some(text.into()),
        ..Reason::Transfer.into()
    }
}
