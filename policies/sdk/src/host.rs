//! What the proxy offers a policy. `wit/policy.wit` gives each function's limits.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::Deserialize;

use crate::glue::cut;
pub(crate) use crate::glue::queries::namegate::policy::host as raw;
pub use crate::glue::queries::namegate::policy::host::{
    ListEntry, Listing, Question, RpzAction, block, block_reason, client_question, counter_add,
    counter_clear, default_pool, is_follow_up, is_signed, label, metric_add, now_ms, parse_name,
    parse_record, parse_type, pool_failure, pool_is_down, query_edns, random, set_query_option,
    set_reply_option, set_tag, skip_cache, tag, take_token, tenant,
};
use crate::glue::queries::namegate::policy::types::Address;
use crate::{ResourceRecord, Response};

/// Writes a line to the proxy's log. A long one is cut.
pub fn log(message: &str) {
    raw::log(cut(message));
}

/// Says why this call decides as it does, for `explain` and for a shadow's log.
pub fn note_reason(reason: &str) {
    raw::note_reason(cut(reason));
}

/// Gives the reply this Extended DNS Error (RFC 8914). False if that is not allowed.
pub fn set_extended_error(code: u16, text: &str) -> bool {
    raw::set_extended_error(code, cut(text))
}

/// The reply to another question, which is resolved as if the client had asked it.
///
/// At first this gives `None`. Return any verdict then: the proxy ignores it, gets the reply, and
/// calls the hook again. So ask before you count or log.
///
/// ```ignore
/// let Some(reply) = host::ask("status.example", rtype::TXT) else {
///     return Verdict::Pass;
/// };
/// ```
///
/// The question passes this policy too, where [`is_follow_up`] tells it from a client's.
pub fn ask(name: &str, qtype: u16) -> Option<Response> {
    raw::ask(name, qtype, None)
}

/// Like [`ask`], with a pool that the tenant was granted in place of the name's route.
pub fn ask_pool(name: &str, qtype: u16, pool: &str) -> Option<Response> {
    raw::ask(name, qtype, Some(pool))
}

pub fn client() -> IpAddr {
    from_contract(raw::client())
}

/// The address that the client asked.
pub fn asked() -> IpAddr {
    from_contract(raw::asked())
}

/// One of the files in the policy's `lists`. The proxy holds it, so its size costs nothing. In the
/// settings, it is written by its name.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct List {
    pub name: String,
    index: u32,
}

impl List {
    pub fn all() -> Vec<List> {
        raw::lists()
            .into_iter()
            .zip(0..)
            .map(|(name, index)| List { name, index })
            .collect()
    }

    pub fn named(name: &str) -> Result<List, String> {
        let found = Self::all().into_iter().find(|list| list.name == name);
        found.ok_or_else(|| {
            format!("there is no list `{name}`; add lists = {{ {name} = \"FILE\" }} to the policy")
        })
    }

    pub fn lookup(&self, name: &str) -> Listing {
        raw::lookup_name(self.index, name)
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        raw::lookup_address(self.index, to_contract(address))
    }

    /// The most specific entry that covers the name, with its value and its RPZ action.
    pub fn find(&self, name: &str) -> Option<ListEntry> {
        raw::find_name(self.index, name)
    }

    /// The entry of the longest prefix that holds the address.
    pub fn find_address(&self, address: IpAddr) -> Option<ListEntry> {
        raw::find_address(self.index, to_contract(address))
    }

    /// The answer that an RPZ's own records give to this question.
    pub fn local_data(&self, name: &str, qtype: u16) -> Vec<ResourceRecord> {
        raw::local_data(self.index, name, qtype)
    }
}

impl TryFrom<String> for List {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        Self::named(&name)
    }
}

fn to_contract(address: IpAddr) -> Address {
    match address {
        IpAddr::V4(v4) => Address::V4(v4.to_bits()),
        IpAddr::V6(v6) => Address::V6(((v6.to_bits() >> 64) as u64, v6.to_bits() as u64)),
    }
}

fn from_contract(address: Address) -> IpAddr {
    match address {
        Address::V4(bits) => Ipv4Addr::from_bits(bits).into(),
        Address::V6((high, low)) => {
            Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low)).into()
        }
    }
}
