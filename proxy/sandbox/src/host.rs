//! The functions that a policy may call.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use namegate_core::client::Client;
use namegate_core::diagnostic::{ParseError, printable};
use namegate_core::history::History;
use namegate_core::ids::{PoolSlot, TenantSlot};
use namegate_core::list::List;
use namegate_core::name::{self, Name};
use namegate_core::policy::PolicyCall;
use namegate_core::rules::ConfigName;
use namegate_core::snapshot::{CompiledPolicy, CompiledTenant, Snapshot};
use namegate_core::time::Time;
use namegate_core::verdict::Question;
use namegate_core::wire::{self, Answer, Record, edns};
use wasmtime::{ResourceLimiter, Result, StoreLimits, StoreLimitsBuilder, Trap, bail, format_err};

use crate::bindings::namegate::policy::host::{self, Host, Listing};
use crate::bindings::namegate::policy::types::{
    self, Address, Edns, EdnsOption, ResourceRecord, Response,
};
use crate::{
    ConfiguredPolicy, FUEL_PER_RECORD, FUEL_PER_REPLY_BYTE, Lists, MAX_REPLY_FUEL, MEMORY_BYTES,
};

/// What a call to the host costs in fuel, beside its bytes. Parsing costs several times as much.
const CALL_FUEL: u64 = 200;
const MAX_LOGS_PER_CALL: usize = 10;
const MAX_WARNINGS: usize = 10;

/// Whether policies change their counters and metrics.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Effects {
    Apply,
    /// The query is only being explained. Policies see their counters as if they had added to them.
    DryRun,
}

/// Cloning the `Arc` itself would write to a count that workers share.
pub(crate) type LocalSnapshot = Rc<Arc<Snapshot>>;

pub(crate) struct HostState {
    /// By slot.
    lists: Vec<Lists>,
    slot: usize,
    limits: Limits,
    /// A module that cannot ask is spared the copy of the replies.
    can_ask: bool,
    /// One that cannot see the client's question is spared the copy of its name.
    can_see_question: bool,
    /// `None` between calls, and during `configure`.
    context: Option<Context>,
    /// The query's OPT data.
    options: Vec<u8>,
    /// The name that the client asked, in wire form.
    client_name: Vec<u8>,
    /// What is left for the host's own work in this call.
    fuel: u64,
    logs: Vec<String>,
    panic: Option<String>,
    /// About the records that `configure` had parsed.
    warnings: Vec<ParseError>,
    /// The time since 1970, if a tool has set it.
    wall_clock: Option<Duration>,
    /// Scratch space for a name to look up.
    wire_name: Vec<u8>,
}

/// The limits on an instance, and the size that its memory has reached.
pub(crate) struct Limits {
    fixed: StoreLimits,
    memory_bytes: usize,
}

impl ResourceLimiter for Limits {
    fn memory_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> Result<bool> {
        let is_allowed = self.fixed.memory_growing(current, desired, maximum)?;
        if is_allowed {
            self.memory_bytes = desired;
        }
        Ok(is_allowed)
    }

    fn memory_grow_failed(&mut self, error: wasmtime::Error) -> Result<()> {
        self.fixed.memory_grow_failed(error)
    }

    fn table_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> Result<bool> {
        self.fixed.table_growing(current, desired, maximum)
    }

    fn table_grow_failed(&mut self, error: wasmtime::Error) -> Result<()> {
        self.fixed.table_grow_failed(error)
    }

    fn instances(&self) -> usize {
        self.fixed.instances()
    }

    fn tables(&self) -> usize {
        self.fixed.tables()
    }

    fn memories(&self) -> usize {
        self.fixed.memories()
    }
}

/// The query at hand. A store cannot borrow, so this is an owned [`PolicyCall`].
struct Context {
    snapshot: LocalSnapshot,
    tenant: TenantSlot,
    step: usize,
    client: Client,
    pool: Option<PoolSlot>,
    /// `None` if the query has no OPT.
    udp_size: Option<u16>,
    dnssec_ok: bool,
    now: Time,
    effects: Effects,
    is_signed: bool,
    client_qtype: u16,
    is_follow_up: bool,
    /// To the questions that policies have asked about this query.
    replies: Vec<(Question, Answer)>,
    /// The first question of this call that has no reply yet.
    unanswered: Option<Question>,
}

impl Context {
    fn tenant(&self) -> &CompiledTenant {
        &self.snapshot.tenants[self.tenant]
    }

    fn policy(&self) -> &CompiledPolicy {
        &self.tenant().chain[self.step]
    }
}

impl HostState {
    pub fn new(policy: &ConfiguredPolicy) -> Self {
        let limits = StoreLimitsBuilder::new()
            .memory_size(MEMORY_BYTES)
            .memories(1)
            .table_elements(20_000)
            .tables(4)
            .instances(8)
            .trap_on_grow_failure(true);
        Self {
            lists: Vec::new(),
            slot: 0,
            limits: Limits {
                fixed: limits.build(),
                memory_bytes: 0,
            },
            can_ask: policy.module.interfaces.can_ask,
            can_see_question: policy.module.interfaces.can_see_question,
            context: None,
            options: Vec::new(),
            client_name: Vec::new(),
            fuel: 0,
            logs: Vec::new(),
            panic: None,
            warnings: Vec::new(),
            wall_clock: None,
            wire_name: Vec::new(),
        }
    }

    pub fn limits(&mut self) -> &mut Limits {
        &mut self.limits
    }

    pub fn memory_bytes(&self) -> usize {
        self.limits.memory_bytes
    }

    pub fn slot(&self) -> usize {
        self.slot
    }

    pub fn select(&mut self, slot: usize) {
        self.slot = slot;
    }

    pub fn set_lists(&mut self, slot: usize, lists: Lists) {
        if self.lists.len() <= slot {
            self.lists.resize(slot + 1, Lists::default());
        }
        self.lists[slot] = lists;
    }

    /// None before `configure`.
    fn own_lists(&self) -> &[(ConfigName, Arc<List>)] {
        self.lists.get(self.slot).map_or(&[], |lists| lists)
    }

    pub fn fuel(&self) -> u64 {
        self.fuel
    }

    pub fn set_fuel(&mut self, fuel: u64) {
        self.fuel = fuel;
    }

    pub fn set_wall_clock(&mut self, time: Option<Duration>) {
        self.wall_clock = time;
    }

    pub fn take_warnings(&mut self) -> Vec<ParseError> {
        std::mem::take(&mut self.warnings)
    }

    pub fn take_panic(&mut self) -> Option<String> {
        self.panic.take()
    }

    #[inline]
    pub fn begin_call(
        &mut self,
        snapshot: &LocalSnapshot,
        call: &PolicyCall<'_>,
        effects: Effects,
    ) {
        self.options.clear();
        if !call.query.options().is_empty() {
            self.options.extend_from_slice(call.query.options());
        }
        let mut client_name = call.query.name();
        let mut client_qtype = call.query.qtype();
        let mut replies = Vec::new();
        if let Some(history) = call.history {
            let (name, qtype) = history.client_question();
            client_name = name.wire();
            client_qtype = qtype;
            if self.can_ask {
                replies = history.replies().to_vec();
            }
        }
        self.client_name.clear();
        if self.can_see_question {
            self.client_name.extend_from_slice(client_name);
        }
        self.context = Some(Context {
            snapshot: snapshot.clone(),
            tenant: call.tenant.slot,
            step: call.step,
            client: *call.client,
            pool: call.pool,
            udp_size: call.query.udp_size(),
            dnssec_ok: call.query.edns_flags() & edns::DNSSEC_OK != 0,
            now: call.now,
            effects,
            is_signed: call.query.layout.signed,
            client_qtype,
            is_follow_up: call.history.is_some_and(History::is_policy_follow_up),
            replies,
            unanswered: None,
        });
    }

    /// The fuel that this call earns for the records that `ask` can give it.
    #[inline]
    pub fn reply_fuel(&self) -> u64 {
        let replies = self.context.iter().flat_map(|context| &context.replies);
        let records = replies.flat_map(|(_, reply)| &reply.records);
        let earned =
            |record: &Record| FUEL_PER_RECORD + FUEL_PER_REPLY_BYTE * record.data.len() as u64;
        records.map(earned).sum::<u64>().min(MAX_REPLY_FUEL)
    }

    #[inline]
    pub fn take_question(&mut self) -> Option<Question> {
        self.context.as_mut()?.unanswered.take()
    }

    /// Gives what the policy logged.
    #[inline]
    pub fn end_call(&mut self) -> Vec<String> {
        self.context = None;
        self.panic = None;
        std::mem::take(&mut self.logs)
    }

    /// Charges one call, and `extra` fuel.
    fn spend(&mut self, extra: usize) -> Result<()> {
        let Some(left) = self.fuel.checked_sub(CALL_FUEL + extra as u64) else {
            self.fuel = 0;
            return Err(Trap::OutOfFuel.into());
        };
        self.fuel = left;
        Ok(())
    }

    fn context(&self) -> Result<&Context> {
        self.context.as_ref().ok_or_else(no_query)
    }

    fn list(&self, index: u32) -> Result<&List> {
        let Some((_, list)) = self.own_lists().get(index as usize) else {
            bail!("it has no list {index}")
        };
        Ok(list)
    }
}

fn no_query() -> wasmtime::Error {
    format_err!("it asked about a query while it was being configured")
}

/// The fuel for parsing a name. One that is not ASCII goes through IDNA, which is far slower.
fn name_fuel(text: &str, per_ascii_byte: usize) -> usize {
    text.len() * if text.is_ascii() { per_ascii_byte } else { 200 }
}

impl types::Host for HostState {}

impl Host for HostState {
    fn tenant(&mut self) -> Result<String> {
        self.spend(0)?;
        Ok(self.context()?.tenant().name.to_string())
    }

    fn label(&mut self, key: String) -> Result<Option<String>> {
        self.spend(key.len())?;
        let labels = &self.context()?.tenant().config.labels;
        let found = labels.binary_search_by(|(known, _)| (**known).cmp(&key));
        let value = found.ok().map(|at| labels[at].1.to_string());
        self.spend(value.as_ref().map_or(0, String::len))?;
        Ok(value)
    }

    fn client(&mut self) -> Result<Address> {
        self.spend(0)?;
        Ok(self.context()?.client.source.ip().into())
    }

    fn asked(&mut self) -> Result<Address> {
        self.spend(0)?;
        Ok(self.context()?.client.destination.ip().into())
    }

    fn default_pool(&mut self) -> Result<Option<String>> {
        self.spend(0)?;
        let context = self.context()?;
        Ok(context
            .pool
            .map(|slot| context.snapshot.pools[slot].name.to_string()))
    }

    fn query_edns(&mut self) -> Result<Option<Edns>> {
        self.spend(self.options.len())?;
        let context = self.context()?;
        let options = edns::options(&self.options)
            .filter(|(code, _)| !context.snapshot.tenant_option_codes.contains(code))
            .map(|(code, data)| EdnsOption {
                code,
                data: data.into(),
            })
            .collect();
        Ok(context.udp_size.map(|udp_size| Edns {
            udp_size,
            dnssec_ok: context.dnssec_ok,
            options,
        }))
    }

    fn is_signed(&mut self) -> Result<bool> {
        self.spend(0)?;
        Ok(self.context()?.is_signed)
    }

    fn client_question(&mut self) -> Result<host::Question> {
        self.spend(self.client_name.len() * 8)?;
        Ok(host::Question {
            qtype: self.context()?.client_qtype,
            name: name::to_text(&self.client_name),
        })
    }

    fn is_follow_up(&mut self) -> Result<bool> {
        self.spend(0)?;
        Ok(self.context()?.is_follow_up)
    }

    fn ask(&mut self, name: String, qtype: u16, pool: Option<String>) -> Result<Option<Response>> {
        self.spend(name_fuel(&name, 20) + pool.as_ref().map_or(0, String::len))?;
        let name = match name.parse() {
            Ok(name) => name,
            Err(error) => bail!("it asked for {name:?}, which {error}"),
        };
        let question = Question { name, qtype, pool };
        let context = self.context.as_mut().ok_or_else(no_query)?;
        let Some((_, reply)) = context.replies.iter().find(|(known, _)| *known == question) else {
            context.unanswered.get_or_insert(question);
            return Ok(None);
        };
        let response = Response::from(reply);
        let copy_fuel = |record: &ResourceRecord| 200 + record.name.len() + record.data.len();
        self.spend(response.records.iter().map(copy_fuel).sum())?;
        Ok(Some(response))
    }

    fn counter_add(&mut self, key: String, amount: u64, window_ms: u32) -> Result<u64> {
        self.spend(200 + key.len())?;
        let context = self.context()?;
        let policy = context.policy();
        let window = Duration::from_millis(window_ms.into());
        let key = (&policy.config.name, key);
        let counters = &context.tenant().state.counters[usize::from(policy.owner.is_some())];
        Ok(match context.effects {
            Effects::Apply => counters.add(key, amount, window, context.now),
            Effects::DryRun => counters
                .add(key, 0, window, context.now)
                .saturating_add(amount),
        })
    }

    fn metric_add(&mut self, name: String, amount: u64) -> Result<()> {
        self.spend(name.len())?;
        let context = self.context()?;
        if context.effects == Effects::Apply {
            context.policy().stats.add_own(&name, amount);
        }
        Ok(())
    }

    fn log(&mut self, message: String) -> Result<()> {
        self.spend(message.len() * 8)?;
        if self.logs.len() < MAX_LOGS_PER_CALL {
            self.logs.push(printable(&message));
        }
        Ok(())
    }

    fn now_ms(&mut self) -> Result<u64> {
        self.spend(0)?;
        let real = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Ok(self.wall_clock.unwrap_or_else(real).as_millis() as u64)
    }

    fn random(&mut self) -> Result<u64> {
        self.spend(0)?;
        // All of a worker's tenants draw from this generator. Its output does not reveal its state.
        Ok(rand::random())
    }

    fn report_panic(&mut self, message: String) -> Result<()> {
        self.panic = Some(printable(&message));
        self.spend(message.len() * 8)
    }

    fn lists(&mut self) -> Result<Vec<String>> {
        self.spend(self.own_lists().len() * 200)?;
        Ok(self
            .own_lists()
            .iter()
            .map(|(name, _)| name.to_string())
            .collect())
    }

    fn lookup_name(&mut self, index: u32, name: String) -> Result<Listing> {
        self.spend(name_fuel(&name, 8))?;
        if name::parse_into(&name, &mut self.wire_name).is_err() {
            return Ok(Listing::Absent);
        }
        Ok(self.list(index)?.lookup(&self.wire_name).into())
    }

    fn lookup_address(&mut self, index: u32, address: Address) -> Result<bool> {
        self.spend(200)?;
        Ok(self.list(index)?.has_address(address.into()))
    }

    fn parse_name(&mut self, text: String) -> Result<Result<String, String>> {
        self.spend(name_fuel(&text, 20))?;
        Ok(match text.parse::<Name>() {
            Ok(name) => Ok(name.to_string()),
            Err(error) => Err(format!("{text:?} {error}")),
        })
    }

    fn parse_type(&mut self, text: String) -> Result<Option<u16>> {
        self.spend(200 + text.len())?;
        Ok(wire::parse_type(&text))
    }

    fn parse_record(&mut self, text: String) -> Result<Result<ResourceRecord, String>> {
        self.spend(2000 + text.len() * 100)?;
        let (record, warning) = match Record::read(&text) {
            Ok(read) => read,
            Err(error) => return Ok(Err(format!("{text:?} {error}"))),
        };
        if let Some(ParseError { cause, fix }) = warning
            && self.context.is_none()
            && self.warnings.len() < MAX_WARNINGS
        {
            let cause = printable(&format!("its record {text:?} {cause}"));
            self.warnings.push(ParseError { cause, fix });
        }
        Ok(Ok(record.into()))
    }
}
