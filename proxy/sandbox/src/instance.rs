//! One running copy of a policy.

use std::sync::Arc;

use namegate_core::diagnostic::printable;
use namegate_core::verdict::{FailureKind, Interests, PolicyFailure, Verdict};
use namegate_core::wire::Answer;
use wasmtime::{Store, StoreLimitsBuilder, Trap};

use crate::bindings::namegate::policy::types::{Query, Response};
use crate::host::HostState;
use crate::{
    ConfiguredPolicy, FUEL_PER_RECORD, MEMORY_BYTES, QUERY_FUEL, START_FUEL, TRANSFER_BYTES,
    query_hook, response_hook,
};

pub(crate) struct Instance {
    store: Store<HostState>,
    queries: query_hook::Guest,
    responses: Option<response_hook::Guest>,
}

pub(crate) enum StartError {
    /// The policy read its settings, and said what is wrong with them.
    Settings(String),
    Failed(PolicyFailure),
}

/// What a policy says of itself once it has its settings.
#[derive(Clone, Default)]
pub(crate) struct Declaration {
    pub pools: Vec<String>,
    pub interests: Option<Arc<Interests>>,
}

impl Instance {
    /// Adds what it burns to `fuel`, whether or not it starts.
    pub fn start(
        blueprint: &Arc<ConfiguredPolicy>,
        fuel: &mut u64,
    ) -> Result<(Self, Declaration), StartError> {
        let limits = StoreLimitsBuilder::new()
            .memory_size(MEMORY_BYTES)
            .memories(1)
            .table_elements(20_000)
            .tables(4)
            .instances(8);
        let state = HostState {
            blueprint: blueprint.clone(),
            limits: limits.trap_on_grow_failure(true).build(),
            context: None,
            options: Vec::new(),
            host_fuel: 0,
            logs: Vec::new(),
            panic: None,
            wire_name: Vec::new(),
        };
        let compiled = &blueprint.compiled;
        let mut store = Store::new(compiled.linked.engine(), state);
        store.limiter(|state| &mut state.limits);
        store.set_hostcall_fuel(TRANSFER_BYTES);
        // The contract has no resources, and their handles would be memory that no limit covers.
        store.set_max_component_handles(0);
        let hooks = metered(&mut store, QUERY_FUEL, fuel, |store| {
            let instance = compiled.linked.instantiate(&mut *store)?;
            let responses = compiled
                .responses
                .as_ref()
                .map(|hook| hook.load(&mut *store, &instance))
                .transpose()?;
            Ok((compiled.queries.load(store, &instance)?, responses))
        });
        let (queries, responses) = hooks.map_err(StartError::Failed)?;
        let mut instance = Self {
            store,
            queries,
            responses,
        };
        let declaration = instance.configure(blueprint, fuel)?;
        Ok((instance, declaration))
    }

    pub fn configure(
        &mut self,
        blueprint: &Arc<ConfiguredPolicy>,
        fuel: &mut u64,
    ) -> Result<Declaration, StartError> {
        self.state().blueprint = blueprint.clone();
        let declared = metered(&mut self.store, START_FUEL, fuel, |store| {
            let pools = match self
                .queries
                .call_configure(&mut *store, blueprint.settings.json())?
            {
                Ok(pools) => pools,
                Err(why) => return Ok(Err(StartError::Settings(printable(&why)))),
            };
            let wanted = self
                .responses
                .as_ref()
                .map(|hook| hook.call_wanted(store))
                .transpose()?;
            let interests = wanted.map(|wanted| {
                let distinct = |codes: Vec<u16>| {
                    std::collections::BTreeSet::from_iter(codes)
                        .into_iter()
                        .collect::<Vec<_>>()
                };
                let (rtypes, rcodes) = (distinct(wanted.rtypes), distinct(wanted.rcodes));
                // Matching is not metered, so a long list is not searched: the hook then sees every reply.
                Interests {
                    always: wanted.always || rtypes.len() + rcodes.len() > 32,
                    rtypes,
                    rcodes,
                }
            });
            Ok(Ok(Declaration {
                pools,
                interests: interests
                    .filter(|it| *it != Interests::default())
                    .map(Arc::new),
            }))
        });
        declared.map_err(StartError::Failed)?
    }

    pub fn state(&mut self) -> &mut HostState {
        self.store.data_mut()
    }

    /// After a failure the instance is unusable.
    pub fn call(
        &mut self,
        query: &Query,
        response: Option<&Answer>,
        fuel: &mut u64,
    ) -> Result<Verdict, PolicyFailure> {
        let Some((response, hook)) = response.zip(self.responses.as_ref()) else {
            return metered(&mut self.store, QUERY_FUEL, fuel, |store| {
                self.queries.call_on_query(store, query)
            })
            .map(Verdict::from);
        };
        let allowance = QUERY_FUEL + FUEL_PER_RECORD * response.records.len() as u64;
        let response = Response {
            rcode: response.rcode,
            records: response.records.iter().map(Into::into).collect(),
        };
        metered(&mut self.store, allowance, fuel, |store| {
            hook.call_on_response(store, query, &response)
        })
        .map(Verdict::from)
    }
}

/// Runs guest code with `allowance` fuel for itself, and as much again for the work that it asks of the host.
fn metered<T>(
    store: &mut Store<HostState>,
    allowance: u64,
    burnt: &mut u64,
    run: impl FnOnce(&mut Store<HostState>) -> wasmtime::Result<T>,
) -> Result<T, PolicyFailure> {
    store.data_mut().host_fuel = allowance;
    let result = store.set_fuel(allowance).and_then(|()| run(store));
    *burnt += 2 * allowance - store.get_fuel().unwrap_or(0) - store.data().host_fuel;
    result.map_err(
        |error| match (store.data_mut().panic.take(), error.downcast_ref::<Trap>()) {
            (Some(panic), _) => PolicyFailure::new(FailureKind::Trap, panic),
            (None, Some(Trap::OutOfFuel)) => PolicyFailure::new(
                FailureKind::Fuel,
                format!("it ran out of its {allowance} units of fuel"),
            ),
            (None, _) => PolicyFailure::new(
                FailureKind::Trap,
                printable(&error.root_cause().to_string()),
            ),
        },
    )
}
