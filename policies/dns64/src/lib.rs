//! `builtin:dns64`: gives a name that has only IPv4 addresses the IPv6 addresses by which a NAT64
//! reaches them. Section numbers are those of RFC 6147.

mod prefix;

use std::net::{IpAddr, Ipv4Addr};

use namegate_policy::{
    Policy, Prefix, Query, ResourceRecord, Response, ResponsePolicy, ResponseVerdict, Section,
    Verdict, export_policy, host, name, rcode, rtype,
};
use serde::Deserialize;

use self::prefix::Nat64Prefix;

const CLASS_IN: u16 = 1;
/// The longest TTL, if no SOA says how long the name lacks AAAA records (§5.1.7).
const TTL_WITHOUT_SOA: u32 = 600;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Dns64 {
    prefix: Nat64Prefix,
    /// Addresses of either family that count as absent, beside ::ffff:0:0/96.
    exclude: Vec<Prefix>,
    /// Leave out IPv4 addresses that are not global.
    global_only: bool,
}

impl Policy for Dns64 {
    type Settings = Self;

    fn new(settings: Self) -> Result<Self, String> {
        Ok(settings)
    }

    /// Answers a reverse name within the prefix by an alias to the IPv4 address's (§5.3.1).
    fn on_query(&mut self, query: &Query) -> Verdict {
        if !applies_to(query, rtype::PTR) {
            return Verdict::Pass;
        }
        let address = prefix::from_reverse_name(&query.name)
            .and_then(|address| self.prefix.extract(address))
            .filter(|address| self.is_translated(*address));
        let Some(address) = address else {
            return Verdict::Pass;
        };
        let ipv4_query = Query {
            name: prefix::to_reverse_name(address),
            ..query.clone()
        };
        match host::ask(&ipv4_query.name, rtype::PTR) {
            Some(reply) => Verdict::Answer(alias_to(query, &ipv4_query, reply)),
            None => Verdict::Pass,
        }
    }
}

impl ResponsePolicy for Dns64 {
    fn on_response(&mut self, query: &Query, mut reply: Response) -> ResponseVerdict {
        // Any other error counts as an empty answer (§5.1.2).
        if !applies_to(query, rtype::AAAA) || reply.rcode == rcode::NXDOMAIN {
            return ResponseVerdict::Keep;
        }
        // The proxy follows such an alias, and this hook then sees the target's reply.
        if reply.ends_in_alias(query) {
            return ResponseVerdict::Keep;
        }
        let count = reply.records.len();
        reply
            .records
            .retain(|record| !self.is_excluded_aaaa(record));
        let has_excluded = reply.records.len() < count;

        let has_aaaa = reply.rcode == rcode::NOERROR && reply.answers(rtype::AAAA).next().is_some();
        if !has_aaaa {
            let Some(ipv4_reply) = host::ask(&query.name, rtype::A) else {
                return ResponseVerdict::Keep;
            };
            // The client must not cache the lack of an address that may exist (§5.1.6).
            if !ipv4_reply.is_answer() && reply.is_answer() {
                return ResponseVerdict::Replace(ipv4_reply.without_records());
            }
            let longest_ttl = reply.negative_ttl().unwrap_or(TTL_WITHOUT_SOA);
            if let Some(synthesised) = self.synthesise(ipv4_reply, longest_ttl) {
                host::metric_add("synthesised", 1);
                return ResponseVerdict::Replace(synthesised);
            }
        }
        if !has_excluded {
            return ResponseVerdict::Keep;
        }
        reply
            .records
            .retain(|record| !signs_answer(record, rtype::AAAA));
        ResponseVerdict::Replace(reply)
    }
}

impl Dns64 {
    /// Turns the A records of the answer section into AAAA records, and keeps the aliases and the
    /// other sections (§5.1.5, §5.4). `None` if that gives no address.
    fn synthesise(&self, mut reply: Response, longest_ttl: u32) -> Option<Response> {
        reply.records.retain_mut(|record| match record.address() {
            Some(IpAddr::V4(address)) if record.section == Section::Answer => {
                record.rtype = rtype::AAAA;
                record.ttl = record.ttl.min(longest_ttl);
                record.data = self.prefix.embed(address).octets().into();
                self.is_translated(address)
            }
            _ => !signs_answer(record, rtype::A),
        });
        let has_address =
            reply.rcode == rcode::NOERROR && reply.answers(rtype::AAAA).next().is_some();
        has_address.then_some(reply)
    }

    fn is_translated(&self, address: Ipv4Addr) -> bool {
        !self.is_excluded(address.into()) && (!self.global_only || prefix::is_global(address))
    }

    /// §5.1.4.
    fn is_excluded_aaaa(&self, record: &ResourceRecord) -> bool {
        match record.address() {
            Some(IpAddr::V6(address)) if record.section == Section::Answer => {
                address.to_ipv4_mapped().is_some() || self.is_excluded(address.into())
            }
            _ => false,
        }
    }

    fn is_excluded(&self, address: IpAddr) -> bool {
        self.exclude.iter().any(|prefix| prefix.contains(address))
    }
}

/// A client that validates for itself would reject made-up records (§5.5), and so would one that
/// checks the reply's TSIG.
fn applies_to(query: &Query, qtype: u16) -> bool {
    if query.qtype != qtype || query.qclass != CLASS_IN {
        return false;
    }
    let validates =
        query.disables_checking() && host::query_edns().is_some_and(|edns| edns.dnssec_ok);
    !validates && !host::is_signed()
}

fn signs_answer(record: &ResourceRecord, signed_type: u16) -> bool {
    record.section == Section::Answer
        && record.rtype == rtype::RRSIG
        && record.type_covered() == signed_type
}

/// The answer to `query`, given the reply to `ipv4_query`. Its CNAME must lead straight to data, so
/// it skips any alias under in-addr.arpa, and there is none if there is no data (§5.3.1).
fn alias_to(query: &Query, ipv4_query: &Query, reply: Response) -> Response {
    let target = reply.last_name(ipv4_query);
    let mut records: Vec<ResourceRecord> = reply.answers(rtype::PTR).cloned().collect();
    let has_target = !records.is_empty() || reply.ends_in_alias(ipv4_query);
    let Some(data) = name::to_wire(&target).filter(|_| has_target) else {
        return reply.without_records();
    };
    let ttls = reply
        .answers(rtype::CNAME)
        .chain(&records)
        .map(|record| record.ttl);
    let alias = ResourceRecord {
        section: Section::Answer,
        name: query.name.clone(),
        rtype: rtype::CNAME,
        class: CLASS_IN,
        ttl: ttls.min().unwrap_or(0),
        data,
    };
    records.insert(0, alias);
    Response {
        rcode: rcode::NOERROR,
        records,
    }
}

export_policy!(Dns64, responses);
