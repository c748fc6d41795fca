//! The functions that a policy may call.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use namegate_core::annotations::{Annotation, Annotations, Author};
use namegate_core::client::Client;
use namegate_core::diagnostic::{ParseError, printable};
use namegate_core::history::History;
use namegate_core::ids::{PoolSlot, TenantSlot};
use namegate_core::limits::Counters;
use namegate_core::list::{Entry, List};
use namegate_core::name::{self, Name};
use namegate_core::outcome::Reason;
use namegate_core::policy::PolicyCall;
use namegate_core::rules::ConfigName;
use namegate_core::snapshot::{CompiledPolicy, CompiledTenant, Snapshot};
use namegate_core::time::Time;
use namegate_core::verdict::{Question, reason_text};
use namegate_core::wire::{self, Answer, Record, edns};
use wasmtime::{Result, Trap, bail, format_err};

use crate::bindings::namegate::policy::host::{self, Host, ListEntry, Listing};
use crate::bindings::namegate::policy::types::{
    self, Address, Edns, EdnsOption, ResourceRecord, Response,
};
use crate::instance::Hook;
use crate::limits::Limiter;
use crate::patterns::{MAX_PATTERN_BYTES, Pattern, PatternError, Patterns};
use crate::wasi::Output;
use crate::{
    ConfiguredPolicy, FUEL_PER_RECORD, FUEL_PER_REPLY_BYTE, FUEL_PER_SETTINGS_KIB, Lists,
    MAX_REPLY_FUEL,
};

/// What a call to the host costs in fuel, beside its bytes. Parsing costs several times as much.
const CALL_FUEL: u64 = 200;
const MAX_LOGS_PER_CALL: usize = 10;
const MAX_WARNINGS: usize = 10;
/// More would cost a policy more fuel to pass on than a call has.
const MAX_LOCAL_DATA: usize = 64;
/// More would not fit in a reply.
const MAX_LOCAL_DATA_BYTES: usize = 60 << 10;
const FUEL_PER_AUTOMATON_BYTE: usize = 20;

/// Whether policies change their counters and metrics.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Effects {
    Apply,
    /// The query is only being explained. Policies see their counters as if they had added to them.
    DryRun,
}

/// Cloning the `Arc` itself would write to a count that workers share.
pub(crate) type LocalSnapshot = Rc<Arc<Snapshot>>;

/// What a call gave beside its verdict. Most give nothing.
#[derive(Default)]
pub(crate) struct Remarks {
    pub logs: Vec<String>,
    pub reason: Option<String>,
    /// All of the query's, if the call changed any.
    pub annotations: Option<Annotations>,
}

/// What the host holds for one set of settings.
#[derive(Clone)]
struct Resources {
    lists: Lists,
    patterns: Patterns,
}

pub(crate) struct HostState {
    /// By slot.
    resources: Vec<Option<Resources>>,
    /// Those of a `configure` that is under way, if it is its policy's first.
    new_patterns: Vec<Pattern>,
    slot: usize,
    limits: Limiter,
    pub output: Output,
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
    remarks: Option<Box<Remarks>>,
    /// The query's, as the call found them. Empty between calls.
    annotations: Annotations,
    panic: Option<String>,
    /// About the records that `configure` had parsed.
    warnings: Vec<ParseError>,
    /// The time since 1970, if a tool has set it.
    wall_clock: Option<Duration>,
    /// How far the tool has moved that clock forward.
    time_passed: Duration,
    /// Scratch space for a name to look up.
    wire_name: Vec<u8>,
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
    pool_failure: Option<Reason>,
    settings_bytes: usize,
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

    fn author(&self) -> Author {
        match self.policy().owner {
            Some(_) => Author::Tenant,
            None => Author::Platform,
        }
    }

    /// The counters that hold the policy's `key`, and what it is known by there.
    fn counter(&self, key: String) -> (&Counters, (&ConfigName, String)) {
        let policy = self.policy();
        let counters = &self.tenant().state.counters[usize::from(policy.owner.is_some())];
        (counters, (&policy.config.name, key))
    }
}

impl HostState {
    pub fn new(policy: &ConfiguredPolicy) -> Self {
        Self {
            resources: Vec::new(),
            new_patterns: Vec::new(),
            slot: 0,
            limits: policy.module.limiter(),
            output: Output::default(),
            can_ask: policy.module.interfaces.can_ask,
            can_see_question: policy.module.interfaces.can_see_question,
            context: None,
            options: Vec::new(),
            client_name: Vec::new(),
            fuel: 0,
            remarks: None,
            annotations: Annotations::default(),
            panic: None,
            warnings: Vec::new(),
            wall_clock: None,
            time_passed: Duration::ZERO,
            wire_name: Vec::new(),
        }
    }

    pub fn limits(&mut self) -> &mut Limiter {
        &mut self.limits
    }

    pub fn memory_bytes(&self) -> usize {
        self.limits.memory_bytes()
    }

    pub fn slot(&self) -> usize {
        self.slot
    }

    pub fn select(&mut self, slot: usize) {
        self.slot = slot;
    }

    pub fn begin_configure(&mut self, slot: usize, policy: &ConfiguredPolicy) {
        if self.resources.len() <= slot {
            self.resources.resize(slot + 1, None);
        }
        self.resources[slot] = Some(Resources {
            lists: policy.lists.clone(),
            patterns: policy.patterns.clone(),
        });
        self.new_patterns.clear();
    }

    /// For a `configure` that succeeded.
    pub fn end_configure(&mut self, policy: &ConfiguredPolicy) {
        policy
            .patterns
            .get_or_init(|| std::mem::take(&mut self.new_patterns));
    }

    pub fn release(&mut self, slot: usize) {
        self.resources[slot] = None;
    }

    /// None before `configure`.
    fn own(&self) -> Option<&Resources> {
        self.resources.get(self.slot)?.as_ref()
    }

    fn own_lists(&self) -> &[(ConfigName, Arc<List>)] {
        self.own().map_or(&[], |own| &own.lists)
    }

    fn own_patterns(&self) -> &[Pattern] {
        let kept = self.own().and_then(|own| own.patterns.get());
        kept.unwrap_or(&self.new_patterns)
    }

    pub fn fuel(&self) -> u64 {
        self.fuel
    }

    pub fn set_fuel(&mut self, fuel: u64) {
        self.fuel = fuel;
    }

    pub fn set_wall_clock(&mut self, time: Option<Duration>) {
        if let (Some(before), Some(time)) = (self.wall_clock, time) {
            self.time_passed += time.saturating_sub(before);
        }
        self.wall_clock = time;
    }

    /// What stands in for the monotonic clock, if a tool has set the time.
    pub fn time_passed(&self) -> Option<Duration> {
        self.wall_clock.map(|_| self.time_passed)
    }

    pub fn take_warnings(&mut self) -> Vec<ParseError> {
        std::mem::take(&mut self.warnings)
    }

    /// Moves what the policy printed to its log.
    #[cold]
    pub fn log_output(&mut self) {
        let logs = &mut self.remarks.get_or_insert_default().logs;
        let room = MAX_LOGS_PER_CALL.saturating_sub(logs.len());
        logs.extend(self.output.take_lines(room));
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
        if !call.annotations.is_empty() {
            self.annotations.clone_from(call.annotations);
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
            pool_failure: call.history.and_then(History::pool_failure),
            settings_bytes: call.policy().config.settings.json().len(),
            replies,
            unanswered: None,
        });
    }

    /// The fuel that this call earns for its settings, and for the records that `ask` can give it.
    #[inline]
    pub fn extra_fuel(&self) -> u64 {
        let Some(context) = &self.context else {
            return 0;
        };
        let records = context.replies.iter().flat_map(|(_, reply)| &reply.records);
        let earned =
            |record: &Record| FUEL_PER_RECORD + FUEL_PER_REPLY_BYTE * record.data.len() as u64;
        let for_replies = records.map(earned).sum::<u64>().min(MAX_REPLY_FUEL);
        for_replies + FUEL_PER_SETTINGS_KIB * (context.settings_bytes >> 10) as u64
    }

    /// How much it takes to give back all the records that this call can see.
    #[inline]
    pub fn bytes_seen(&self, hook: Hook<'_>) -> usize {
        let size = |reply: &Answer| -> usize {
            let size = |it: &Record| size_of::<ResourceRecord>() + it.name.len() + it.data.len();
            reply.records.iter().map(size).sum()
        };
        let mut bytes = match hook {
            Hook::Query => 0,
            Hook::Response(shown) | Hook::Joined(shown, _) => size(shown),
        };
        if let Some(context) = &self.context {
            for (_, reply) in &context.replies {
                bytes += size(reply);
            }
        }
        bytes
    }

    #[inline]
    pub fn take_question(&mut self) -> Option<Question> {
        self.context.as_mut()?.unanswered.take()
    }

    #[inline]
    pub fn end_call(&mut self) -> Option<Box<Remarks>> {
        self.context = None;
        self.panic = None;
        if !self.annotations.is_empty() {
            self.annotations = Annotations::default();
        }
        self.remarks.take()
    }

    fn annotate(&mut self, annotation: Annotation, bytes: usize) -> Result<bool> {
        self.spend(1000 + bytes)?;
        let context = self.context()?;
        if let Annotation::QueryOption(code, _) | Annotation::ReplyOption(code, _) = &annotation
            && context.snapshot.tenant_option_codes.contains(code)
        {
            return Ok(false);
        }
        let author = context.author();
        let changed = &mut self.remarks.get_or_insert_default().annotations;
        let changed = changed.get_or_insert_with(|| self.annotations.clone());
        Ok(changed.set(author, annotation))
    }

    /// Leaves the name in `wire_name`. False if it is not a name.
    fn read_name(&mut self, name: &str) -> Result<bool> {
        self.spend(name_fuel(name, 8))?;
        Ok(name::parse_into(name, &mut self.wire_name).is_ok())
    }

    fn entry_for(&mut self, index: u32, name: &str) -> Result<Option<&Entry>> {
        if !self.read_name(name)? {
            return Ok(None);
        }
        Ok(self.list(index)?.find(&self.wire_name))
    }

    fn pay_for_entry(&mut self, entry: Option<ListEntry>) -> Result<Option<ListEntry>> {
        let value = entry.as_ref().and_then(|entry| entry.value.as_ref());
        self.spend(value.map_or(0, String::len))?;
        Ok(entry)
    }

    /// Only the part that is kept costs fuel, so a long line fails no query.
    fn pay_for_text(&mut self, text: &str) -> Result<String> {
        let kept = printable(text);
        self.spend(kept.len() * 8 + text.len() / 8)?;
        Ok(kept)
    }

    /// Charges one call, and `extra` fuel.
    pub fn spend(&mut self, extra: usize) -> Result<()> {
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

    fn pool_is_down(&mut self, name: String) -> Result<bool> {
        self.spend(200 + name.len())?;
        let context = self.context()?;
        Ok(context.snapshot.pools.named(&name).is_some_and(|pool| {
            context.tenant().grants.contains(&pool.slot)
                && (pool.waiting_for.is_some() || pool.is_down())
        }))
    }

    fn pool_failure(&mut self) -> Result<Option<String>> {
        self.spend(0)?;
        Ok(self.context()?.pool_failure.map(|it| it.to_string()))
    }

    fn tag(&mut self, key: String) -> Result<Option<String>> {
        let changed = self.remarks.as_ref().and_then(|it| it.annotations.as_ref());
        let annotations = changed.unwrap_or(&self.annotations);
        let value = annotations.tag(self.context()?.author(), &key);
        let value = value.map(String::from);
        self.spend(key.len() + value.as_ref().map_or(0, String::len))?;
        Ok(value)
    }

    fn set_tag(&mut self, key: String, value: String) -> Result<bool> {
        let bytes = key.len() + value.len();
        self.annotate(Annotation::Tag { key, value }, bytes)
    }

    fn set_query_option(&mut self, code: u16, data: Option<Vec<u8>>) -> Result<bool> {
        let bytes = data.as_ref().map_or(0, Vec::len);
        self.annotate(Annotation::QueryOption(code, data), bytes)
    }

    fn set_reply_option(&mut self, code: u16, data: Option<Vec<u8>>) -> Result<bool> {
        let bytes = data.as_ref().map_or(0, Vec::len);
        self.annotate(Annotation::ReplyOption(code, data), bytes)
    }

    fn set_extended_error(&mut self, code: u16, text: String) -> Result<bool> {
        let data = [&code.to_be_bytes(), reason_text(&text).as_bytes()].concat();
        let annotation = Annotation::ReplyOption(edns::EXTENDED_ERROR, Some(data));
        self.annotate(annotation, text.len())
    }

    fn skip_cache(&mut self) -> Result<()> {
        self.annotate(Annotation::SkipCache, 0).map(drop)
    }

    fn note_reason(&mut self, reason: String) -> Result<()> {
        self.spend(reason.len() / 8)?;
        self.remarks.get_or_insert_default().reason = Some(reason);
        Ok(())
    }

    fn block(&mut self, key: String, duration_ms: u32, reason: String) -> Result<bool> {
        self.spend(2000 + key.len() + reason.len())?;
        let context = self.context()?;
        let policy = context.policy();
        let ends = context.now + Duration::from_millis(duration_ms.into());
        let blocks = context.tenant().blocks(policy);
        Ok(context.effects == Effects::DryRun
            || blocks.add(&policy.config.name, &key, &reason, ends, context.now))
    }

    fn block_reason(&mut self, key: String) -> Result<Option<String>> {
        self.spend(200 + key.len())?;
        let context = self.context()?;
        let policy = context.policy();
        let blocks = context.tenant().blocks(policy);
        Ok(blocks.reason(&policy.config.name, &key, context.now))
    }

    fn counter_add(&mut self, key: String, amount: u64, window_ms: u32) -> Result<u64> {
        self.spend(200 + key.len())?;
        let context = self.context()?;
        let window = Duration::from_millis(window_ms.into());
        let (counters, key) = context.counter(key);
        Ok(match context.effects {
            Effects::Apply => counters.add(key, amount, window, context.now),
            Effects::DryRun => counters
                .add(key, 0, window, context.now)
                .saturating_add(amount),
        })
    }

    fn take_token(&mut self, key: String, tokens: u64, window_ms: u32, burst: u64) -> Result<bool> {
        self.spend(200 + key.len())?;
        let context = self.context()?;
        let Some(nanos) = (u64::from(window_ms) * 1_000_000).checked_div(tokens) else {
            return Ok(false);
        };
        let (counters, key) = context.counter(key);
        let taken = u64::from(context.effects == Effects::Apply);
        Ok(counters.take(key, taken, Duration::from_nanos(nanos), burst, context.now))
    }

    fn counter_clear(&mut self, key: String) -> Result<()> {
        self.spend(200 + key.len())?;
        let context = self.context()?;
        if context.effects == Effects::Apply {
            let (counters, key) = context.counter(key);
            counters.clear(key);
        }
        Ok(())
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
        let line = self.pay_for_text(&message)?;
        let logs = &mut self.remarks.get_or_insert_default().logs;
        if logs.len() < MAX_LOGS_PER_CALL {
            logs.push(line);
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
        self.panic = Some(self.pay_for_text(&message)?);
        Ok(())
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
        let entry = self.entry_for(index, &name)?;
        Ok(entry.map_or(Listing::Absent, |entry| entry.listing().into()))
    }

    fn lookup_address(&mut self, index: u32, address: Address) -> Result<bool> {
        self.spend(200)?;
        Ok(self.list(index)?.has_address(address.into()))
    }

    fn find_name(&mut self, index: u32, name: String) -> Result<Option<ListEntry>> {
        let entry = self.entry_for(index, &name)?.map(Into::into);
        self.pay_for_entry(entry)
    }

    fn find_address(&mut self, index: u32, address: Address) -> Result<Option<ListEntry>> {
        self.spend(200)?;
        let entry = self.list(index)?.find_address(address.into());
        self.pay_for_entry(entry.map(Into::into))
    }

    fn local_data(&mut self, index: u32, name: String, qtype: u16) -> Result<Vec<ResourceRecord>> {
        let mut records = Vec::new();
        let mut bytes = 0;
        if self.read_name(&name)?
            && let Some(entry) = self.list(index)?.find(&self.wire_name)
            && let Some(action) = &entry.action
        {
            for record in action.answer(&self.wire_name, qtype).take(MAX_LOCAL_DATA) {
                bytes += record.data.len();
                if bytes > MAX_LOCAL_DATA_BYTES {
                    break;
                }
                records.push(record.into());
            }
        }
        self.spend(1000 + records.len() * (400 + name.len()) + bytes / 8)?;
        Ok(records)
    }

    fn compile_pattern(&mut self, text: String) -> Result<Result<u32, String>> {
        self.spend(text.len() + 20 * self.own_patterns().len())?;
        if text.len() > MAX_PATTERN_BYTES {
            return Ok(Err(PatternError::TooComplex.describe(&text)));
        }
        let known = self.own_patterns().iter().position(|it| it.text == text);
        let index = known.unwrap_or(self.own_patterns().len());
        if known.is_none() {
            if self.own().is_none_or(|own| own.patterns.get().is_some()) {
                bail!("it compiled a pattern that its first `configure` did not")
            }
            let pattern = Pattern::compile(&text);
            self.spend(10_000 + FUEL_PER_AUTOMATON_BYTE * pattern.bytes_built())?;
            self.new_patterns.push(pattern);
        }
        Ok(match self.own_patterns()[index].error() {
            Some(error) => Err(error.describe(&text)),
            None => Ok(index as u32),
        })
    }

    fn matches_pattern(&mut self, index: u32, text: String) -> Result<bool> {
        self.spend(2 * text.len())?;
        let pattern = self.own_patterns().get(index as usize);
        let is_match = pattern.and_then(|pattern| pattern.is_match(&text));
        is_match.ok_or_else(|| format_err!("it has no pattern {index}"))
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
