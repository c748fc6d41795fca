//! EDNS options (RFC 6891).

use std::net::IpAddr;

use super::{get_u16, rtype, set_u16};

pub const NSID: u16 = 3;
pub const SUBNET: u16 = 8;
pub const COOKIE: u16 = 10;
pub const KEEPALIVE: u16 = 11;
pub const PADDING: u16 = 12;
pub const EXTENDED_ERROR: u16 = 15;

/// The size of an OPT record without options.
pub const OPT_SIZE: usize = 11;
pub const DNSSEC_OK: u16 = 0x8000;

/// Each whole option in an OPT's data, as code and payload.
pub fn options(mut data: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let (head, rest) = data.split_at_checked(4)?;
        let (payload, rest) = rest.split_at_checked(usize::from(get_u16(head, 2)))?;
        data = rest;
        Some((get_u16(head, 0), payload))
    })
}

pub fn find(data: &[u8], wanted: u16) -> Option<&[u8]> {
    options(data)
        .find(|(code, _)| *code == wanted)
        .map(|(_, payload)| payload)
}

pub fn write_option(out: &mut Vec<u8>, code: u16, parts: &[&[u8]]) {
    let length: usize = parts.iter().map(|part| part.len()).sum();
    out.extend_from_slice(&code.to_be_bytes());
    out.extend_from_slice(&(length as u16).to_be_bytes());
    for part in parts {
        out.extend_from_slice(part);
    }
}

/// Appends an OPT record whose options `fill` writes. The caller counts it in the header.
pub fn write_opt(
    out: &mut Vec<u8>,
    size: u16,
    rcode: u16,
    flags: u16,
    fill: impl FnOnce(&mut Vec<u8>),
) {
    // The owner is the root. The EDNS version, and for now the data's length, are 0.
    let mut head = [0; OPT_SIZE];
    set_u16(&mut head, 1, rtype::OPT);
    set_u16(&mut head, 3, size);
    head[5] = (rcode >> 4) as u8;
    set_u16(&mut head, 7, flags);
    out.extend_from_slice(&head);
    let data_at = out.len();
    fill(out);
    let length = (out.len() - data_at) as u16;
    set_u16(out, data_at - 2, length);
}

/// Whether a query's options have the shapes that their RFCs demand.
pub fn valid_in_query(data: &[u8]) -> bool {
    let mut subnets = 0;
    options(data).all(|(code, payload)| match code {
        COOKIE => matches!(payload.len(), 8 | 16..=40),
        SUBNET => {
            subnets += 1;
            subnets == 1 && Subnet::parse(payload).is_some()
        }
        _ => true,
    })
}

/// A client subnet (RFC 7871), without its scope.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Subnet {
    family: u8,
    length: u8,
    address: [u8; 16],
}

impl Subnet {
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let (&[0, family, length, _scope], sent) = payload.split_first_chunk::<4>()? else {
            return None;
        };
        let longest = match family {
            // Family 0 is how some clients write "no address at all".
            0 => 0,
            1 => 32,
            2 => 128,
            _ => return None,
        };
        if length > longest || sent.len() != usize::from(length.div_ceil(8)) {
            return None;
        }
        let subnet = Self::masked(family, length, sent);
        (subnet.address() == sent).then_some(subnet)
    }

    /// The client's /24 or /56, which RFC 7871 §11.1 recommends for privacy, or as much less as the
    /// subnet that the client sent allows (§7.1.1).
    pub fn of(client: IpAddr, sent: Option<Subnet>) -> Self {
        let allowed = sent.map_or(u8::MAX, |sent| sent.length);
        match client {
            IpAddr::V4(v4) => Self::masked(1, allowed.min(24), &v4.octets()),
            IpAddr::V6(v6) => Self::masked(2, allowed.min(56), &v6.octets()),
        }
    }

    fn masked(family: u8, length: u8, bytes: &[u8]) -> Self {
        let mut address = [0; 16];
        address[..bytes.len()].copy_from_slice(bytes);
        let mask = !u128::MAX.checked_shr(length.into()).unwrap_or(0);
        Self {
            family,
            length,
            address: (u128::from_be_bytes(address) & mask).to_be_bytes(),
        }
    }

    pub fn opts_out(&self) -> bool {
        self.length == 0
    }

    fn address(&self) -> &[u8] {
        &self.address[..usize::from(self.length.div_ceil(8))]
    }

    pub fn write(&self, out: &mut Vec<u8>, scope: u8) {
        write_option(
            out,
            SUBNET,
            &[&[0, self.family, self.length, scope], self.address()],
        );
    }
}
