//! One cached answer: what may be kept and for how long, and how it is given out again.

use std::cell::Cell;
use std::time::Duration;

use super::Hit;
use crate::time::Time;
use crate::wire::{MessageRef, RawRecord, Section, class, flag, get_u16, get_u32, rcode, rtype};

const MAX_TTL: u32 = 86_400;
const MAX_NEGATIVE_TTL: u32 = 3600;
/// RFC 8767 §4.
const STALE_TTL: u32 = 30;

/// A reply without its OPT.
pub struct Stored {
    message: Box<[u8]>,
    ttl_offsets: Box<[u16]>,
    /// Where each address of the answer starts, if it has several.
    addresses: Box<[u16]>,
    /// How often it has been written. The addresses are rotated by that, since many clients use
    /// only the first.
    hits: Cell<u16>,
    subnet_scope: u8,
    stored_at: Time,
    /// The lowest of its records', so ageing takes none of them below 0.
    ttl: u32,
}

impl Stored {
    /// `bytes` is the reply without its OPT. Gives nothing for what may not be cached.
    pub fn new(bytes: &[u8], subnet_scope: u8, now: Time) -> Option<Self> {
        let reply = MessageRef::parse(bytes).ok()?;
        if reply.flags() & flag::TC != 0 {
            return None;
        }
        let mut stored = Self {
            message: bytes.into(),
            ttl_offsets: Box::default(),
            addresses: address_offsets(&reply),
            hits: Cell::new(0),
            subnet_scope,
            stored_at: now,
            ttl: MAX_TTL,
        };
        let mut ttl_offsets = Vec::new();
        let mut has_soa = false;
        let mut has_data = false;
        let mut has_alias = false;
        for (section, record) in reply.records_by_section() {
            let mut ttl = reply.ttl(&record).min(MAX_TTL);
            if section == Section::Answer
                && (record.rtype == reply.qtype() || reply.qtype() == rtype::ANY)
            {
                has_data = true;
            }
            has_alias |= section == Section::Answer && record.rtype == rtype::CNAME;
            if section == Section::Authority
                && let Some(negative_ttl) = reply.negative_ttl(&record)
            {
                has_soa = true;
                ttl = negative_ttl.min(MAX_NEGATIVE_TTL);
            }
            stored.message[record.ttl_at()..][..4].copy_from_slice(&ttl.to_be_bytes());
            stored.ttl = stored.ttl.min(ttl);
            ttl_offsets.push(record.ttl_at() as u16);
        }
        stored.ttl_offsets = ttl_offsets.into();
        // An alias with no SOA after it denies nothing: its target is for another server to answer.
        let is_negative = reply.rcode() == rcode::NXDOMAIN || !(has_data || has_alias);
        (stored.ttl > 0 && (has_soa || !is_negative)).then_some(stored)
    }

    /// The memory that it points to.
    pub(super) fn size(&self) -> usize {
        self.message.len() + 2 * (self.ttl_offsets.len() + self.addresses.len())
    }

    pub(super) fn rcode(&self) -> u16 {
        get_u16(&self.message, 2) & flag::RCODE
    }

    pub(super) fn expires(&self) -> Time {
        self.stored_at + Duration::from_secs(self.ttl.into())
    }

    /// Whether it is in the last tenth of its life, or past it.
    pub(super) fn needs_refresh(&self, now: Time) -> bool {
        (self.expires() - now) * 10 <= Duration::from_secs(self.ttl.into())
    }

    pub(super) fn write(&self, out: &mut Vec<u8>, now: Time) -> Hit {
        let age = (now - self.stored_at).as_secs() as u32;
        let is_stale = now >= self.expires();
        out.clear();
        out.extend_from_slice(&self.message);
        for at in self.ttl_offsets.iter().map(|at| usize::from(*at)) {
            let ttl = if is_stale {
                STALE_TTL
            } else {
                get_u32(out, at) - age
            };
            out[at..at + 4].copy_from_slice(&ttl.to_be_bytes());
        }
        if !self.addresses.is_empty() {
            self.rotate_addresses(out);
        }
        Hit {
            is_stale,
            refresh: None,
            subnet_scope: self.subnet_scope,
        }
    }

    fn rotate_addresses(&self, out: &mut [u8]) {
        self.hits.set(self.hits.get().wrapping_add(1));
        let (earlier, later) = self
            .addresses
            .split_at(usize::from(self.hits.get()) % self.addresses.len());
        let length = usize::from(get_u16(out, usize::from(self.addresses[0]) - 2));
        for (to, from) in self.addresses.iter().zip(later.iter().chain(earlier)) {
            out[usize::from(*to)..][..length]
                .copy_from_slice(&self.message[usize::from(*from)..][..length]);
        }
    }
}

/// Empty unless the answer has several addresses, all of one name. No name can point into an
/// address, so they can change places.
fn address_offsets(reply: &MessageRef<'_>) -> Box<[u16]> {
    let length = match (reply.qtype(), reply.qclass()) {
        (rtype::A, class::IN) => 4,
        (rtype::AAAA, class::IN) => 16,
        _ => return Box::default(),
    };
    let answers = reply.records().take(reply.counts()[0].into());
    let addresses: Vec<RawRecord> = answers
        .filter(|record| record.rtype == reply.qtype())
        .collect();
    let owner = |record: &RawRecord| {
        let mut name = Vec::new();
        reply.write_name(record.start, &mut name);
        name.to_ascii_lowercase()
    };
    let is_alike = |record: &RawRecord| {
        record.end - record.data_at() == length && owner(record) == owner(&addresses[0])
    };
    if addresses.len() < 2 || !addresses.iter().all(is_alike) {
        return Box::default();
    }
    addresses
        .iter()
        .map(|record| record.data_at() as u16)
        .collect()
}
