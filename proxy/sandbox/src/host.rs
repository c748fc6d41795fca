//! The functions that a policy may call, and the contract's types as the core's.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use namegate_core::client::Client;
use namegate_core::diagnostic::printable;
use namegate_core::ids::{PoolSlot, TenantSlot};
use namegate_core::list::{List, Listing};
use namegate_core::name::{self, Name};
use namegate_core::snapshot::{CompiledPolicy, CompiledTenant, Snapshot};
use namegate_core::time::Time;
use namegate_core::verdict::Verdict;
use namegate_core::wire::{self, Answer, Record, edns};
use wasmtime::{Result, StoreLimits, bail, format_err};

use crate::bindings::namegate::policy::host::{self, Host};
use crate::bindings::namegate::policy::types::{
    self, Address, Edns, EdnsOption, ResourceRecord, Response, Section,
};
use crate::{ConfiguredPolicy, query_hook, response_hook};

/// What a call to the host costs in fuel, beside its bytes. Parsing costs several times as much.
const CALL_FUEL: u64 = 200;
const MAX_LOGS_PER_CALL: usize = 10;

pub(crate) struct HostState {
    pub blueprint: Arc<ConfiguredPolicy>,
    pub limits: StoreLimits,
    /// `None` during `configure`.
    pub context: Option<Context>,
    /// The query's OPT data.
    pub options: Vec<u8>,
    /// Fuel left for the host's own work in this call.
    pub host_fuel: u64,
    pub logs: Vec<String>,
    pub panic: Option<String>,
    pub wire_name: Vec<u8>,
}

/// The query at hand.
pub(crate) struct Context {
    #[expect(
        clippy::redundant_allocation,
        reason = "cloning the `Arc` would write to a count that workers share"
    )]
    pub snapshot: Rc<Arc<Snapshot>>,
    pub tenant: TenantSlot,
    pub step: usize,
    pub client: Client,
    pub pool: Option<PoolSlot>,
    pub edns: Option<(u16, bool)>,
    pub now: Time,
    /// The query is only being explained, so it must change no counter.
    pub is_dry: bool,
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
    fn spend(&mut self, extra: usize) -> Result<()> {
        let left = self.host_fuel.checked_sub(CALL_FUEL + extra as u64);
        self.host_fuel = left.unwrap_or(0);
        left.map(|_| ())
            .ok_or_else(|| wasmtime::Trap::OutOfFuel.into())
    }

    fn context(&mut self, extra: usize) -> Result<&Context> {
        self.spend(extra)?;
        self.context
            .as_ref()
            .ok_or_else(|| format_err!("it asked about a query while it was being configured"))
    }

    fn list(&self, index: u32) -> Result<&List> {
        let Some((_, list)) = self.blueprint.lists.get(index as usize) else {
            bail!("it has no list {index}")
        };
        Ok(list)
    }
}

impl types::Host for HostState {}

impl Host for HostState {
    fn tenant(&mut self) -> Result<String> {
        Ok(self.context(0)?.tenant().name.to_string())
    }

    fn label(&mut self, key: String) -> Result<Option<String>> {
        let labels = &self.context(key.len())?.tenant().config.labels;
        let value = labels
            .binary_search_by(|(known, _)| (**known).cmp(&key))
            .ok()
            .map(|at| labels[at].1.to_string());
        self.spend(value.as_ref().map_or(0, String::len))
            .map(|()| value)
    }

    fn client(&mut self) -> Result<Address> {
        Ok(self.context(0)?.client.source.ip().into())
    }

    fn asked(&mut self) -> Result<Address> {
        Ok(self.context(0)?.client.destination.ip().into())
    }

    fn default_pool(&mut self) -> Result<Option<String>> {
        let context = self.context(0)?;
        Ok(context
            .pool
            .map(|slot| context.snapshot.pools[slot].name.to_string()))
    }

    fn query_edns(&mut self) -> Result<Option<Edns>> {
        let context = self.context(self.options.len())?;
        let (edns, snapshot) = (context.edns, context.snapshot.clone());
        let shown = edns::options(&self.options)
            .filter(|(code, _)| !snapshot.tenant_option_codes.contains(code));
        let options = shown
            .map(|(code, data)| EdnsOption {
                code,
                data: data.into(),
            })
            .collect();
        Ok(edns.map(|(udp_size, dnssec_ok)| Edns {
            udp_size,
            dnssec_ok,
            options,
        }))
    }

    fn counter_add(&mut self, key: String, amount: u64, window_ms: u32) -> Result<u64> {
        let context = self.context(200 + key.len())?;
        let (policy, window) = (context.policy(), Duration::from_millis(window_ms.into()));
        let key = (&policy.config.name, key);
        let (kept, imagined) = if context.is_dry {
            (0, amount)
        } else {
            (amount, 0)
        };
        let counters = &context.tenant().state.counters[usize::from(policy.owner.is_some())];
        Ok(counters
            .add(key, kept, window, context.now)
            .saturating_add(imagined))
    }

    fn metric_add(&mut self, name: String, amount: u64) -> Result<()> {
        let context = self.context(name.len())?;
        if !context.is_dry {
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
        Ok(SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_millis() as u64)
    }

    fn random(&mut self) -> Result<u64> {
        // A generator whose output reveals nothing of its state, since all of a worker's tenants draw from it.
        self.spend(0).map(|()| rand::random())
    }

    fn report_panic(&mut self, message: String) -> Result<()> {
        self.panic = Some(printable(&message));
        self.spend(message.len() * 8)
    }

    fn lists(&mut self) -> Result<Vec<String>> {
        self.spend(self.blueprint.lists.len() * 200)?;
        Ok(self
            .blueprint
            .lists
            .iter()
            .map(|(name, _)| name.to_string())
            .collect())
    }

    fn lookup_name(&mut self, index: u32, name: String) -> Result<host::Listing> {
        self.spend(name.len() * if name.is_ascii() { 8 } else { 200 })?;
        let is_name = name::parse_into(&name, &mut self.wire_name).is_ok();
        Ok(
            match if is_name {
                self.list(index)?.lookup(&self.wire_name)
            } else {
                Listing::Absent
            } {
                Listing::Absent => host::Listing::Absent,
                Listing::Listed => host::Listing::Listed,
                Listing::Excepted => host::Listing::Excepted,
            },
        )
    }

    fn lookup_address(&mut self, index: u32, address: Address) -> Result<bool> {
        self.spend(200)?;
        Ok(self.list(index)?.has_address(match address {
            Address::V4(bits) => Ipv4Addr::from_bits(bits).into(),
            Address::V6((high, low)) => {
                Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low)).into()
            }
        }))
    }

    fn parse_name(&mut self, text: String) -> Result<Result<String, String>> {
        self.spend(text.len() * if text.is_ascii() { 20 } else { 200 })?;
        Ok(text
            .parse::<Name>()
            .map(|name| name.to_string())
            .map_err(|mistake| format!("{text:?} {mistake}")))
    }

    fn parse_type(&mut self, text: String) -> Result<Option<u16>> {
        self.spend(200 + text.len())
            .map(|()| wire::parse_type(&text))
    }

    fn parse_record(&mut self, text: String) -> Result<Result<ResourceRecord, String>> {
        self.spend(2000 + text.len() * 100)?;
        Ok(text
            .parse::<Record>()
            .map(|record| (&record).into())
            .map_err(|mistake| format!("{text:?} {mistake}")))
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(v4) => Self::V4(v4.to_bits()),
            IpAddr::V6(v6) => Self::V6(((v6.to_bits() >> 64) as u64, v6.to_bits() as u64)),
        }
    }
}

impl From<&Record> for ResourceRecord {
    fn from(record: &Record) -> Self {
        let section = match record.section {
            wire::Section::Answer => Section::Answer,
            wire::Section::Authority => Section::Authority,
            wire::Section::Additional => Section::Additional,
        };
        let Record {
            name,
            rtype,
            class,
            ttl,
            data,
            ..
        } = record.clone();
        Self {
            section,
            name,
            rtype,
            class,
            ttl,
            data,
        }
    }
}

impl From<Response> for Verdict {
    fn from(response: Response) -> Self {
        let records = response.records.into_iter().map(
            |ResourceRecord {
                 section,
                 name,
                 rtype,
                 class,
                 ttl,
                 data,
             }| {
                let section = match section {
                    Section::Answer => wire::Section::Answer,
                    Section::Authority => wire::Section::Authority,
                    Section::Additional => wire::Section::Additional,
                };
                Record {
                    section,
                    name,
                    rtype,
                    class,
                    ttl,
                    data,
                }
            },
        );
        Self::Answer(Answer {
            rcode: response.rcode,
            records: records.collect(),
        })
    }
}

impl From<query_hook::Verdict> for Verdict {
    fn from(verdict: query_hook::Verdict) -> Self {
        match verdict {
            query_hook::Verdict::Pass => Self::Pass,
            query_hook::Verdict::Pool(pool) => Self::Pool(pool),
            query_hook::Verdict::Refuse(types::Refusal { rcode, reason }) => {
                Self::Refuse { rcode, reason }
            }
            query_hook::Verdict::Drop => Self::Drop,
            query_hook::Verdict::Truncate => Self::Truncate,
            query_hook::Verdict::Answer(response) => response.into(),
        }
    }
}

impl From<response_hook::ResponseVerdict> for Verdict {
    fn from(verdict: response_hook::ResponseVerdict) -> Self {
        match verdict {
            response_hook::ResponseVerdict::Keep => Self::Pass,
            response_hook::ResponseVerdict::Replace(response) => response.into(),
            response_hook::ResponseVerdict::Refuse(types::Refusal { rcode, reason }) => {
                Self::Refuse { rcode, reason }
            }
            response_hook::ResponseVerdict::Drop => Self::Drop,
        }
    }
}
