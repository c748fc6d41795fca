//! What the proxy offers a policy. `wit/policy.wit` gives each function's limits.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::Response;
use crate::glue::queries::namegate::policy::host as raw;
pub use crate::glue::queries::namegate::policy::host::{
    Listing, Question, client_question, counter_add, default_pool, is_follow_up, is_signed, label,
    log, metric_add, now_ms, parse_name, parse_record, parse_type, query_edns, random, tenant,
};
use crate::glue::queries::namegate::policy::types::Address;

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

/// One of the files in the policy's `lists`. The proxy holds it, so its size costs nothing.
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
        let address = match address {
            IpAddr::V4(v4) => Address::V4(v4.to_bits()),
            IpAddr::V6(v6) => Address::V6(((v6.to_bits() >> 64) as u64, v6.to_bits() as u64)),
        };
        raw::lookup_address(self.index, address)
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
