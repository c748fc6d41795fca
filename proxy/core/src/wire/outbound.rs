//! What happens to EDNS between the client's leg of a query and the backend's.

use std::io::Write as _;
use std::net::IpAddr;

use super::edns::{self, Subnet};
use super::{HEADER, MessageRef, UDP_LIMIT, get_u16, set_u16};

/// The edits that one pool makes to one query, and their undoing in the reply.
pub struct Outbound<'a> {
    pub query: MessageRef<'a>,
    /// Option codes that carry a key somewhere in the rule set. No client may send or see one.
    pub tenant_option_codes: &'a [u16],
    /// The option that names the tenant: its code, the key and the address asked.
    pub tenant_option: Option<(u16, &'a [u8], IpAddr)>,
    /// The client subnet that the backend is told.
    pub subnet: Option<Subnet>,
    /// The subnet is the client's own option, so its reply carries it too.
    pub relays_subnet: bool,
    /// The reply may be shared, so options that belong to one client stay off the backend's leg.
    pub shared: bool,
    /// The backend does not know EDNS, so the query goes without an OPT.
    pub omits_opt: bool,
}

impl Outbound<'_> {
    fn relays(&self, code: u16) -> bool {
        match code {
            // A client that has seen a cookie from this address would discard every reply without
            // one (RFC 7873 §5.3), and neither the cache nor the proxy's own answers have any.
            edns::COOKIE => false,
            edns::SUBNET | edns::KEEPALIVE | edns::PADDING => false,
            edns::NSID => !self.shared,
            _ => !self.tenant_option_codes.contains(&code),
        }
    }

    /// Whether the backend is told something, beside the subnet, that a cache key does not hold.
    pub fn relays_options(&self) -> bool {
        edns::options(self.query.options()).any(|(code, _)| self.relays(code))
    }

    /// Whether passing the query unchanged, as a signed one must be, would misstate who is asking.
    pub fn needs_edit(&self) -> bool {
        let options = self.query.options();
        self.tenant_option.is_some()
            || (!self.relays_subnet
                && (self.subnet.is_some() || edns::find(options, edns::SUBNET).is_some()))
            || edns::options(options).any(|(code, _)| self.tenant_option_codes.contains(&code))
    }

    fn sends_opt(&self) -> bool {
        let wants_opt =
            self.query.has_opt() || self.tenant_option.is_some() || self.subnet.is_some();
        wants_opt && !self.omits_opt
    }

    /// Whether the query has an OPT that it can do without. One that names the tenant must stay.
    pub fn may_omit_opt(&self) -> bool {
        self.sends_opt() && self.tenant_option.is_none() && !self.query.layout.signed
    }

    /// Appends the query for the backend.
    pub fn write(&self, out: &mut Vec<u8>, id: u16) {
        let start = out.len();
        if self.query.layout.signed {
            out.extend_from_slice(self.query.bytes);
        } else {
            self.query
                .write_without_opt(out)
                .expect("validation wrote this query out once already");
            if self.sends_opt() {
                let additional = get_u16(out, start + 10) + 1;
                set_u16(out, start + 10, additional);
                edns::write_opt(out, UDP_LIMIT, 0, self.query.edns_flags(), |out| {
                    self.write_options(out)
                });
            }
        }

        set_u16(out, start, id);
    }

    fn write_options(&self, out: &mut Vec<u8>) {
        for (code, payload) in
            edns::options(self.query.options()).filter(|(code, _)| self.relays(*code))
        {
            edns::write_option(out, code, &[if code == edns::NSID { &[] } else { payload }]);
        }
        if let Some(subnet) = self.subnet {
            subnet.write(out, 0);
        }
        if let Some((code, key, destination)) = self.tenant_option {
            let mut text = [0; 48];
            let mut unwritten = &mut text[..];
            write!(unwritten, "{destination}").expect("an address is at most 45 characters");
            let length = 48 - unwritten.len();
            edns::write_option(out, code, &[key, &text[..length]]);
        }
    }

    /// Whether `reply` is about the subnet that was sent (RFC 7871 §7.3).
    pub fn accepts(&self, reply: &MessageRef<'_>) -> bool {
        self.subnet.is_none()
            || edns::find(reply.options(), edns::SUBNET)
                .is_none_or(|payload| Subnet::parse(payload) == self.subnet)
    }

    /// Replaces `out` with the options of a backend's reply that the client should get.
    pub fn write_reply_options(&self, out: &mut Vec<u8>, reply_options: &[u8]) {
        out.clear();
        for (code, payload) in edns::options(reply_options) {
            let wanted = match code {
                edns::SUBNET => self.relays_subnet,
                edns::NSID => !self.shared && edns::find(self.query.options(), code).is_some(),
                _ => self.relays(code),
            };
            if wanted {
                edns::write_option(out, code, &[payload]);
            }
        }
    }
}

/// A query of the proxy's own, with an empty OPT. `name` is in wire form.
pub fn build_query(id: u16, flags: u16, name: &[u8], qtype: u16, class: u16) -> Vec<u8> {
    let mut out = Vec::with_capacity(HEADER + name.len() + 4 + edns::OPT_SIZE);
    for field in [id, flags, 1, 0, 0, 1] {
        out.extend_from_slice(&field.to_be_bytes());
    }
    out.extend_from_slice(name);
    out.extend_from_slice(&qtype.to_be_bytes());
    out.extend_from_slice(&class.to_be_bytes());
    edns::write_opt(&mut out, UDP_LIMIT, 0, 0, |_| ());
    out
}
