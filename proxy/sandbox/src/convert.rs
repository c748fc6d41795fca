//! Between the contract's types and the core's.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use namegate_core::list::{Action, Entry, Listing};
use namegate_core::verdict::Verdict;
use namegate_core::wire::{self, Answer, Record};

use crate::bindings::namegate::policy::host;
use crate::bindings::namegate::policy::types::{
    Address, Refusal, ResourceRecord, Response, Section,
};
use crate::{alias_hook, query_hook, response_hook};

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(v4) => Self::V4(v4.to_bits()),
            IpAddr::V6(v6) => Self::V6(((v6.to_bits() >> 64) as u64, v6.to_bits() as u64)),
        }
    }
}

impl From<Address> for IpAddr {
    fn from(address: Address) -> Self {
        match address {
            Address::V4(bits) => Ipv4Addr::from_bits(bits).into(),
            Address::V6((high, low)) => {
                Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low)).into()
            }
        }
    }
}

impl From<Listing> for host::Listing {
    fn from(listing: Listing) -> Self {
        match listing {
            Listing::Absent => Self::Absent,
            Listing::Listed => Self::Listed,
            Listing::Excepted => Self::Excepted,
        }
    }
}

impl From<&Entry> for host::ListEntry {
    fn from(entry: &Entry) -> Self {
        Self {
            listing: entry.listing().into(),
            value: entry.value.as_deref().map(String::from),
            action: entry.action.as_ref().map(|action| match action {
                Action::Nxdomain => host::RpzAction::Nxdomain,
                Action::Nodata => host::RpzAction::Nodata,
                Action::Passthru => host::RpzAction::Passthru,
                Action::Drop => host::RpzAction::Drop,
                Action::TcpOnly => host::RpzAction::TcpOnly,
                Action::LocalData(_) => host::RpzAction::LocalData,
            }),
        }
    }
}

impl From<Record> for ResourceRecord {
    fn from(record: Record) -> Self {
        Self {
            section: match record.section {
                wire::Section::Answer => Section::Answer,
                wire::Section::Authority => Section::Authority,
                wire::Section::Additional => Section::Additional,
            },
            name: record.name,
            rtype: record.rtype,
            class: record.class,
            ttl: record.ttl,
            data: record.data,
        }
    }
}

impl From<ResourceRecord> for Record {
    fn from(record: ResourceRecord) -> Self {
        Self {
            section: match record.section {
                Section::Answer => wire::Section::Answer,
                Section::Authority => wire::Section::Authority,
                Section::Additional => wire::Section::Additional,
            },
            name: record.name,
            rtype: record.rtype,
            class: record.class,
            ttl: record.ttl,
            data: record.data,
        }
    }
}

impl From<&Answer> for Response {
    fn from(answer: &Answer) -> Self {
        Self {
            rcode: answer.rcode,
            records: answer.records.iter().cloned().map(Into::into).collect(),
        }
    }
}

impl From<Response> for Verdict {
    fn from(response: Response) -> Self {
        Self::Answer(Answer {
            rcode: response.rcode,
            records: response.records.into_iter().map(Into::into).collect(),
        })
    }
}

impl From<Refusal> for Verdict {
    fn from(Refusal { rcode, reason }: Refusal) -> Self {
        Self::Refuse { rcode, reason }
    }
}

impl From<query_hook::Verdict> for Verdict {
    fn from(verdict: query_hook::Verdict) -> Self {
        match verdict {
            query_hook::Verdict::Pass => Self::Pass,
            query_hook::Verdict::Pool(pool) => Self::Pool(pool.into()),
            query_hook::Verdict::Refuse(refusal) => refusal.into(),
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
            response_hook::ResponseVerdict::Refuse(refusal) => refusal.into(),
            response_hook::ResponseVerdict::Drop => Self::Drop,
        }
    }
}

impl From<alias_hook::JoinedVerdict> for Verdict {
    fn from(verdict: alias_hook::JoinedVerdict) -> Self {
        match verdict {
            alias_hook::JoinedVerdict::Keep => Self::Pass,
            alias_hook::JoinedVerdict::Replace(response) => response.into(),
            alias_hook::JoinedVerdict::Refuse(refusal) => refusal.into(),
            alias_hook::JoinedVerdict::Drop => Self::Drop,
        }
    }
}
