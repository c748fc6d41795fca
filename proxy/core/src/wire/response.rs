//! The last step of every reply, whoever made it: the client's ID and spelling, an OPT, the size
//! limit and padding.

use super::edns::{self, DNSSEC_OK, OPT_SIZE};
use super::{
    Answer, HEADER, MAX_MESSAGE, MessageRef, RawRecord, Section, UDP_LIMIT, flag, get_u16, rcode,
    rtype, set_u16,
};
use crate::client::Transport;
use crate::ids::BackendSerial;

/// RFC 8467 §4.1.
const PADDING_BLOCK: usize = 468;

/// How long a client may cache a negative answer that the proxy makes itself.
pub(super) const OWN_SOA_TTL: u32 = 60;
/// `namegate.invalid. nobody.invalid. 1 3600 1200 604800 60`
pub(super) const OWN_SOA_DATA: &[u8] = b"\x08namegate\x07invalid\0\x06nobody\x07invalid\0\
    \0\0\0\x01\0\0\x0e\x10\0\0\x04\xb0\0\x09\x3a\x80\0\0\0\x3c";

/// A backend's or the cache's reply, before it is fitted to the client.
#[derive(Clone, Default)]
pub struct Response {
    /// With the query's question, and without an OPT.
    pub message: Vec<u8>,
    /// The EDNS options that the client should get.
    pub options: Vec<u8>,
    /// All twelve bits.
    pub rcode: u16,
    /// The reply as it came, for a client that checks its signature.
    pub signed: Option<Box<[u8]>>,
    /// Who gave it, unless the cache did.
    pub backend: Option<BackendSerial>,
}

impl Response {
    /// Gives nothing if its records cannot be read.
    pub fn decode(&self) -> Option<Answer> {
        let answer = Answer::read(&MessageRef::parse(&self.message).ok()?)?;
        Some(Answer {
            rcode: self.rcode,
            ..answer
        })
    }

    pub fn replace(&mut self, message: Vec<u8>, rcode: u16) {
        self.message = message;
        self.rcode = rcode;
        self.signed = None;
    }
}

/// An Extended DNS Error (RFC 8914).
#[derive(Clone, Copy, Debug)]
pub struct Ede<'a> {
    pub code: u16,
    pub text: &'a str,
}

impl Ede<'_> {
    /// Appends it as an option.
    pub fn write(&self, out: &mut Vec<u8>) {
        edns::write_option(
            out,
            edns::EXTENDED_ERROR,
            &[&self.code.to_be_bytes(), self.text.as_bytes()],
        );
    }
}

/// A query, as the thing that a reply must fit.
#[derive(Clone, Copy)]
pub struct ResponseBuilder<'a> {
    pub query: MessageRef<'a>,
    pub transport: Transport,
}

impl ResponseBuilder<'_> {
    pub fn size_limit(&self) -> usize {
        match self.transport {
            Transport::Udp => self
                .query
                .udp_size()
                .unwrap_or(0)
                .clamp(512, UDP_LIMIT)
                .into(),
            _ => MAX_MESSAGE,
        }
    }

    /// Replaces `out` with a header and the question: the start of a reply that the proxy makes
    /// itself.
    pub fn start(&self, out: &mut Vec<u8>, extra_flags: u16) {
        let flags =
            flag::QR | extra_flags | self.query.flags() & (flag::OPCODE | flag::RD | flag::CD);
        out.clear();
        out.extend_from_slice(&[0; HEADER]);
        set_u16(out, 2, flags);
        set_u16(out, 4, (!self.query.question().is_empty()).into());
        out.extend_from_slice(self.query.question());
    }

    /// NXDOMAIN or NODATA with an SOA, so that the client can cache it. The SOA's owner is the last
    /// `zone_length` bytes of the name that was asked.
    pub fn negative(&self, zone_length: usize) -> Vec<u8> {
        let mut out = Vec::with_capacity(HEADER + self.query.question().len() + 128);
        self.start(&mut out, flag::RA);
        set_u16(&mut out, 8, 1);
        let owner = 0xc000 | (HEADER + self.query.name().len() - zone_length) as u16;
        for field in [owner, rtype::SOA, self.query.qclass()] {
            out.extend_from_slice(&field.to_be_bytes());
        }
        out.extend_from_slice(&OWN_SOA_TTL.to_be_bytes());
        out.extend_from_slice(&(OWN_SOA_DATA.len() as u16).to_be_bytes());
        out.extend_from_slice(OWN_SOA_DATA);
        out
    }

    /// Finishes `out`, a message with this query's question and no OPT.
    pub fn finish(&self, out: &mut Vec<u8>, code: u16, options: &[u8], ede: Option<Ede<'_>>) {
        let question = self.query.question();
        let has_opt = self.query.has_opt();
        let code = if code > flag::RCODE && !has_opt {
            rcode::SERVFAIL
        } else {
            code
        };
        let flags = get_u16(out, 2) & !flag::RCODE | code & flag::RCODE;
        set_u16(out, 0, self.query.id());
        set_u16(out, 2, flags);
        out[HEADER..HEADER + question.len()].copy_from_slice(question);

        let ede_size = ede.map_or(0, |ede| 6 + ede.text.len());
        let opt_size = if has_opt {
            OPT_SIZE + options.len() + ede_size
        } else {
            0
        };
        let room = self.size_limit().saturating_sub(opt_size);
        let fits = out.len() <= room || drop_optional_records(out, room);
        if !fits {
            out.truncate(HEADER + question.len());
            out[6..HEADER].fill(0);
            set_u16(out, 2, flags | flag::TC);
        }
        if !has_opt {
            return;
        }
        let additional = get_u16(out, 10) + 1;
        set_u16(out, 10, additional);
        let edns_flags = self.query.edns_flags() & DNSSEC_OK;
        edns::write_opt(out, UDP_LIMIT, code, edns_flags, |out| {
            if fits {
                out.extend_from_slice(options);
                if let Some(ede) = ede {
                    ede.write(out);
                }
            }
            self.pad(out);
        });
    }

    fn pad(&self, out: &mut Vec<u8>) {
        let wanted = match self.transport {
            // RFC 9250 §5.4.
            Transport::Doq => true,
            Transport::Dot | Transport::Doh => {
                edns::find(self.query.options(), edns::PADDING).is_some()
            }
            Transport::Udp | Transport::Tcp => false,
        };
        let padded = (out.len() + 4).next_multiple_of(PADDING_BLOCK);
        if wanted && padded <= MAX_MESSAGE {
            edns::write_option(
                out,
                edns::PADDING,
                &[&[0; PADDING_BLOCK][..padded - out.len() - 4]],
            );
        }
    }
}

/// Makes `out` fit in `room` without the records that a client can do without, which needs no TC
/// (RFC 2181 §9). Gives false, and leaves it alone, if that is not enough.
#[cold]
fn drop_optional_records(out: &mut Vec<u8>, room: usize) -> bool {
    let Ok(reply) = MessageRef::parse(out) else {
        return false;
    };
    let in_section = |wanted| {
        reply
            .records_by_section()
            .filter(move |(section, _)| *section == wanted)
            .map(|(_, record)| record)
    };
    let is_name_server = |record: RawRecord| reply.type_covered(&record) == rtype::NS;
    let has_data = in_section(Section::Answer)
        .any(|record| record.rtype == reply.qtype() || reply.qtype() == rtype::ANY);
    // A signature covers every record, and a referral needs its glue (RFC 9471 §3).
    let is_referral = !has_data
        && in_section(Section::Authority).any(is_name_server)
        && !in_section(Section::Authority).any(|record| record.rtype == rtype::SOA);
    if reply.layout.signed || is_referral {
        return false;
    }
    let additional_at = in_section(Section::Additional)
        .next()
        .map_or(out.len(), |record| record.start);
    let authority_at = in_section(Section::Authority)
        .next()
        .map_or(additional_at, |record| record.start);
    // Beside data, the zone's name servers are extra. An SOA or a DNSSEC proof is not.
    let is_authority_optional = has_data && in_section(Section::Authority).all(is_name_server);
    if additional_at <= room {
        out.truncate(additional_at);
    } else if is_authority_optional && authority_at <= room {
        out.truncate(authority_at);
        set_u16(out, 8, 0);
    } else {
        return false;
    }
    set_u16(out, 10, 0);
    true
}
