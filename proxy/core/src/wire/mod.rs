//! DNS and PROXY v2 on the wire. Messages are relayed as bytes: a [`MessageRef`] checks one and
//! finds its parts, and edits touch only the ID and the OPT record.

pub mod edns;
mod frames;
mod message;
mod outbound;
pub mod proxy;
mod records;
mod response;
mod transfer;
pub mod zone;

pub use frames::{Deframer, frames, write_frame, write_frame_with};
pub use message::{Layout, Malformed, MessageRef, OwnedMessage, RawRecord, Section};
pub use outbound::{Outbound, build_query};
pub use records::{Answer, Record, parse_rcode, parse_type, rcode_text, type_text};
pub use response::{Ede, Response, ResponseBuilder};
pub use transfer::{TransferProgress, client_serial};

pub const HEADER: usize = 12;
pub const MAX_MESSAGE: usize = 65_535;
/// Larger queries get FORMERR, which bounds the memory that queries in flight can hold.
pub const MAX_QUERY: usize = 4096;
/// The largest UDP reply, chosen so that it is never fragmented.
pub const UDP_LIMIT: u16 = 1232;

/// Bits of the header's second word.
pub mod flag {
    pub const QR: u16 = 0x8000;
    pub const OPCODE: u16 = 0x7800;
    pub const AA: u16 = 0x0400;
    pub const TC: u16 = 0x0200;
    pub const RD: u16 = 0x0100;
    pub const RA: u16 = 0x0080;
    pub const AD: u16 = 0x0020;
    pub const CD: u16 = 0x0010;
    pub const RCODE: u16 = 0x000f;
}

pub mod opcode {
    pub const QUERY: u16 = 0;
    pub const NOTIFY: u16 = 4;
    pub const UPDATE: u16 = 5;
}

pub mod rcode {
    pub const NOERROR: u16 = 0;
    pub const FORMERR: u16 = 1;
    pub const SERVFAIL: u16 = 2;
    pub const NXDOMAIN: u16 = 3;
    pub const NOTIMP: u16 = 4;
    pub const REFUSED: u16 = 5;
    pub const BADVERS: u16 = 16;

    /// Whether the code says something about the name, not about the server.
    pub fn is_answer(code: u16) -> bool {
        code == NOERROR || code == NXDOMAIN
    }
}

pub mod rtype {
    pub const A: u16 = 1;
    pub const NS: u16 = 2;
    pub const CNAME: u16 = 5;
    pub const SOA: u16 = 6;
    pub const PTR: u16 = 12;
    pub const MX: u16 = 15;
    pub const TXT: u16 = 16;
    pub const AAAA: u16 = 28;
    pub const DNAME: u16 = 39;
    pub const OPT: u16 = 41;
    pub const RRSIG: u16 = 46;
    pub const NSEC: u16 = 47;
    pub const NSEC3: u16 = 50;
    pub const TSIG: u16 = 250;
    pub const IXFR: u16 = 251;
    pub const AXFR: u16 = 252;
    pub const ANY: u16 = 255;
}

pub mod class {
    pub const IN: u16 = 1;
    pub const CH: u16 = 3;
}

/// Whether `bytes` has a header, and is no response. Anything else gets no reply at all.
pub fn is_query(bytes: &[u8]) -> bool {
    bytes.len() >= HEADER && get_u16(bytes, 2) & flag::QR == 0
}

pub fn get_u16(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

pub fn set_u16(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

pub fn get_u32(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}
