//! Policies as the pipeline sees them: what they are asked, and what they may spend.

mod quota;

use std::sync::Arc;

pub use self::quota::{BudgetClass, FREE_FUEL, FUEL_PER_SECOND, Quota, Usage, fuel_for};
use crate::annotations::Annotations;
use crate::client::Client;
use crate::history::History;
use crate::ids::PoolSlot;
use crate::snapshot::{CompiledPolicy, CompiledTenant, Snapshot};
use crate::time::Time;
use crate::verdict::{PolicyFailure, Verdict};
use crate::wire::{Answer, MessageRef};

/// Runs policies. The binary's is the WebAssembly sandbox.
pub trait Policies {
    fn on_query(&mut self, call: &PolicyCall<'_>) -> Result<Verdict, PolicyFailure>;

    /// [`Verdict::Pass`] keeps the response, and [`Verdict::Answer`] replaces it.
    fn on_response(
        &mut self,
        call: &PolicyCall<'_>,
        response: &Answer,
    ) -> Result<Verdict, PolicyFailure>;

    /// Like [`Policies::on_response`], for a reply that was joined along a chain of aliases from
    /// the replies of `pools`. Only a policy whose program has such a hook is called.
    fn on_joined(
        &mut self,
        _call: &PolicyCall<'_>,
        _response: &Answer,
        _pools: &[PoolSlot],
    ) -> Result<Verdict, PolicyFailure> {
        Ok(Verdict::Pass)
    }

    /// Told of every verdict and failure, once the pipeline has checked it.
    fn report(&mut self, call: &PolicyCall<'_>, result: Result<&Verdict, &PolicyFailure>);

    /// The query's annotations, if the call that was just reported changed them.
    fn take_annotations(&mut self) -> Option<Annotations> {
        None
    }

    /// Forgets whatever `snapshot` no longer holds.
    fn install(&mut self, snapshot: &Arc<Snapshot>);
}

#[derive(Clone, Copy)]
pub struct PolicyCall<'a> {
    pub snapshot: &'a Snapshot,
    pub tenant: &'a CompiledTenant,
    /// The policy's place in the tenant's chain.
    pub step: usize,
    pub query: MessageRef<'a>,
    pub client: &'a Client,
    /// The slot of the pool that the query goes to if the policy passes, or that it went to.
    pub pool: Option<PoolSlot>,
    /// Absent for a client's query that has needed no follow-up.
    pub history: Option<&'a History>,
    /// What the calls before this one have attached to the query.
    pub annotations: &'a Annotations,
    pub now: Time,
}

impl<'a> PolicyCall<'a> {
    pub fn policy(&self) -> &'a CompiledPolicy {
        &self.tenant.chain[self.step]
    }
}
