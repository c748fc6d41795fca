//! One running copy of a policy.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use namegate_core::diagnostic::printable;
use namegate_core::ids::PolicySerial;
use namegate_core::name;
use namegate_core::policy::PolicyCall;
use namegate_core::rules::{ConfigName, Module, Settings};
use namegate_core::verdict::{FailureKind, Interests, PolicyFailure, Verdict};
use namegate_core::wire::Answer;
use wasmtime::{Store, Trap};

use crate::bindings::namegate::policy::types::Query;
use crate::compact::{self, Compact};
use crate::host::HostState;
use crate::{
    CompiledModule, ConfiguredPolicy, FUEL_PER_RECORD, MAX_REPLY_FUEL, START_FUEL_PER_SETTINGS_KIB,
    TRANSFER_BYTES, WARM_UP_FUEL, alias_hook, query_hook, response_hook,
};

/// Matching is not metered, so a hook that wants more types and codes than this sees every reply.
const MAX_INTERESTS: usize = 32;
/// WASI's streams and timers. Handles are memory that no other limit covers.
const MAX_HANDLES: usize = 64;

namegate_core::keywords! {
    #[derive(Default)]
    pub enum HookKind {
        #[default]
        Query = "query",
        Response = "response",
        Alias = "alias",
    }
}

/// A hook to call, with what it is shown beside the query.
#[derive(Clone, Copy)]
pub(crate) enum Hook<'a> {
    Query,
    Response(&'a Answer),
    /// With the names of the pools that it came from.
    Joined(&'a Answer, &'a [String]),
}

pub(crate) struct Instance {
    store: Store<HostState>,
    query_hook: query_hook::Guest,
    response_hook: Option<response_hook::Guest>,
    alias_hook: Option<alias_hook::Guest>,
    compact: Option<Compact>,
    /// By slot, as `configure` listed them.
    pools: Vec<Box<[ConfigName]>>,
    call_fuel: u64,
    /// What is left of [`WARM_UP_FUEL`].
    warm_up_fuel: u64,
}

pub(crate) enum StartError {
    /// The policy read its settings, and said what is wrong with them.
    Settings(String),
    Failed(PolicyFailure),
}

/// What a policy says of itself once it has its settings.
pub(crate) struct Declaration {
    pub pools: Vec<String>,
    pub interests: Option<Arc<Interests>>,
}

impl Hook<'_> {
    pub fn kind(self) -> HookKind {
        match self {
            Self::Query => HookKind::Query,
            Self::Response(_) => HookKind::Response,
            Self::Joined(..) => HookKind::Alias,
        }
    }
}

impl CompiledModule {
    /// Makes an instance, and gives it no settings. Gives the size of its memories.
    pub fn try_start(self: &Arc<Self>) -> Result<usize, PolicyFailure> {
        let policy = ConfiguredPolicy {
            serial: PolicySerial::fresh(),
            module: self.clone(),
            settings: Settings::default(),
            lists: Arc::default(),
            patterns: Default::default(),
        };
        Ok(Instance::new(&policy, None, &mut 0)?.memory_bytes())
    }
}

impl Instance {
    /// Adds what it burns to `fuel`, whether or not it starts.
    pub fn start(
        policy: &ConfiguredPolicy,
        wall_clock: Option<Duration>,
        fuel: &mut u64,
    ) -> Result<(Self, Declaration), StartError> {
        let mut instance = Self::new(policy, wall_clock, fuel).map_err(StartError::Failed)?;
        let declaration = instance.configure(0, policy, fuel)?;
        Ok((instance, declaration))
    }

    fn new(
        policy: &ConfiguredPolicy,
        wall_clock: Option<Duration>,
        fuel: &mut u64,
    ) -> Result<Self, PolicyFailure> {
        let module = &policy.module;
        let mut store = Store::new(module.linked.engine(), HostState::new(policy));
        store.data_mut().set_wall_clock(wall_clock);
        store.limiter(|host| host.limits());
        store.set_hostcall_fuel(TRANSFER_BYTES);
        store.set_max_component_handles(MAX_HANDLES);
        let hooks = metered(&mut store, module.limits.start_fuel, fuel, |store| {
            let instance = module.linked.instantiate(&mut *store)?;
            let response_hook = match &module.response_hook {
                Some(hook) => Some(hook.load(&mut *store, &instance)?),
                None => None,
            };
            let alias_hook = match &module.alias_hook {
                Some(hook) => Some(hook.load(&mut *store, &instance)?),
                None => None,
            };
            let compact = match &module.compact {
                Some(calls) => Some(calls.load(store, &instance)?),
                None => None,
            };
            Ok((
                module.query_hook.load(store, &instance)?,
                response_hook,
                alias_hook,
                compact,
            ))
        });
        let (query_hook, response_hook, alias_hook, compact) = hooks?;
        Ok(Self {
            store,
            query_hook,
            response_hook,
            alias_hook,
            compact,
            pools: Vec::new(),
            warm_up_fuel: WARM_UP_FUEL,
            call_fuel: module.limits.fuel,
        })
    }

    /// `policy` must be of the module that this instance was started from. Only a module with
    /// compact calls has any slot but 0.
    pub fn configure(
        &mut self,
        slot: usize,
        policy: &ConfiguredPolicy,
        fuel: &mut u64,
    ) -> Result<Declaration, StartError> {
        self.host().begin_configure(slot, policy);
        let settings_kib = (policy.settings.json().len() >> 10) as u64;
        let allowance =
            policy.module.limits.start_fuel + START_FUEL_PER_SETTINGS_KIB * settings_kib;
        let declared = metered(&mut self.store, allowance, fuel, |store| {
            compact::select(self.compact.as_ref(), store, slot)?;
            let pools = match self
                .query_hook
                .call_configure(&mut *store, policy.settings.json())?
            {
                Ok(pools) => pools,
                Err(why) => return Ok(Err(StartError::Settings(why))),
            };
            let interests = match &self.response_hook {
                Some(hook) => read_interests(hook.call_wanted(store)?),
                None => None,
            };
            Ok(Ok(Declaration { pools, interests }))
        });
        let declaration: Declaration = declared.map_err(StartError::Failed)??;
        self.host().end_configure(policy);
        if self.pools.len() <= slot {
            self.pools.resize(slot + 1, Box::default());
        }
        self.pools[slot] = declaration
            .pools
            .iter()
            .map(|pool| pool.as_str().into())
            .collect();
        Ok(declaration)
    }

    pub fn memory_bytes(&self) -> usize {
        self.store.data().memory_bytes()
    }

    pub fn host(&mut self) -> &mut HostState {
        self.store.data_mut()
    }

    /// `fuel` must start at 0. After a failure the instance is unusable.
    pub fn call(
        &mut self,
        slot: usize,
        call: &PolicyCall<'_>,
        hook: Hook<'_>,
        fuel: &mut u64,
    ) -> Result<Verdict, PolicyFailure> {
        let shown = match hook {
            Hook::Query => 0,
            Hook::Response(answer) | Hook::Joined(answer, _) => answer.records.len(),
        };
        let for_records = (FUEL_PER_RECORD * shown as u64).min(MAX_REPLY_FUEL);
        let allowance = self.call_fuel + for_records + self.host().extra_fuel();
        let warm_up = match call.policy().config.module {
            Module::Builtin(_) => 0,
            Module::Stored(_) => self.warm_up_fuel,
        };
        let transfer = TRANSFER_BYTES + self.host().bytes_seen(hook);
        self.store.set_hostcall_fuel(transfer);
        let verdict = metered(&mut self.store, allowance + warm_up, fuel, |store| {
            if let (Hook::Query, Some(compact)) = (hook, &self.compact)
                && let Some(query) = compact::pack(call)
            {
                return compact.on_query(store, slot, query, &self.pools[slot]);
            }
            compact::select(self.compact.as_ref(), store, slot)?;
            let query = &describe_query(call);
            Ok(match (hook, &self.response_hook, &self.alias_hook) {
                (Hook::Query, ..) => self.query_hook.call_on_query(store, query)?.into(),
                (Hook::Response(answer), Some(guest), _) => {
                    guest.call_on_response(store, query, &answer.into())?.into()
                }
                (Hook::Joined(answer, pools), _, Some(guest)) => guest
                    .call_on_joined(store, query, &answer.into(), pools)?
                    .into(),
                _ => Verdict::Pass,
            })
        })?;
        self.warm_up_fuel -= fuel.saturating_sub(allowance).min(warm_up);
        // A hook that lacked a reply has not decided yet, whatever it returned.
        Ok(self.host().take_question().map_or(verdict, Verdict::Ask))
    }
}

fn describe_query(call: &PolicyCall<'_>) -> Query {
    Query {
        name: name::to_text(call.query.name()),
        qtype: call.query.qtype(),
        qclass: call.query.qclass(),
        header_flags: call.query.flags(),
        transport: call.client.transport as u8,
    }
}

/// `None` if the hook wants no reply.
fn read_interests(wanted: response_hook::Interests) -> Option<Arc<Interests>> {
    let distinct = |codes: Vec<u16>| Vec::from_iter(BTreeSet::from_iter(codes));
    let rtypes = distinct(wanted.rtypes);
    let rcodes = distinct(wanted.rcodes);
    let interests = Interests {
        always: wanted.always || rtypes.len() + rcodes.len() > MAX_INTERESTS,
        rtypes,
        rcodes,
    };
    (interests != Interests::default()).then(|| Arc::new(interests))
}

/// Runs guest code with `allowance` fuel for itself, and as much again for the work that it asks of
/// the host.
fn metered<T>(
    store: &mut Store<HostState>,
    allowance: u64,
    burnt: &mut u64,
    run: impl FnOnce(&mut Store<HostState>) -> wasmtime::Result<T>,
) -> Result<T, PolicyFailure> {
    store.data_mut().set_fuel(allowance);
    let result = store.set_fuel(allowance).and_then(|()| run(store));
    *burnt += 2 * allowance - store.get_fuel().unwrap_or(0) - store.data().fuel();
    let host = store.data_mut();
    let result = result.map_err(|error| describe_failure(host, &error, allowance));
    if !host.output.is_empty() {
        host.log_output();
    }
    result
}

#[cold]
fn describe_failure(host: &mut HostState, error: &wasmtime::Error, fuel: u64) -> PolicyFailure {
    if let Some(panic) = host.take_panic() {
        return PolicyFailure::new(FailureKind::Trap, panic);
    }
    let (kind, why) = match error.downcast_ref() {
        Some(Trap::OutOfFuel) => (
            FailureKind::Fuel,
            format!("it ran out of its {fuel} units of fuel"),
        ),
        _ => (
            FailureKind::Trap,
            printable(&error.root_cause().to_string()),
        ),
    };
    match host.output.take_errors() {
        Some(errors) => PolicyFailure::new(kind, format!("{errors} ({why})")),
        None => PolicyFailure::new(kind, why),
    }
}
