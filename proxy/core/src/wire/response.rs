//! The last step of every reply, whoever made it: the asker's ID and spelling, an OPT, the size limit and padding.

use super::edns::{self, DNSSEC_OK, OPT_SIZE};
use super::{HEADER, MAX_MESSAGE, MessageRef, UDP_LIMIT, flag, get_u16, rcode, set_u16};
use crate::client::Transport;

/// RFC 8467 §4.1.
const PADDING_BLOCK: usize = 468;

/// An Extended DNS Error (RFC 8914).
#[derive(Clone, Copy, Debug)]
pub struct Ede<'a> {
    pub code: u16,
    pub text: &'a str,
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

    /// Replaces `out` with a header and the question: the start of a reply that the proxy makes itself.
    pub fn start(&self, out: &mut Vec<u8>, extra_flags: u16) {
        let flags =
            flag::QR | extra_flags | self.query.flags() & (flag::OPCODE | flag::RD | flag::CD);
        out.clear();
        out.extend_from_slice(&[0; HEADER]);
        set_u16(out, 2, flags);
        set_u16(out, 4, (!self.query.question().is_empty()).into());
        out.extend_from_slice(self.query.question());
    }

    /// Finishes `out`, a message with this query's question and no OPT.
    pub fn finish(&self, out: &mut Vec<u8>, code: u16, options: &[u8], ede: Option<Ede<'_>>) {
        let question = self.query.question();
        let code = if code > flag::RCODE && !self.query.has_opt() {
            rcode::SERVFAIL
        } else {
            code
        };
        let flags = get_u16(out, 2) & !flag::RCODE | code & flag::RCODE;
        set_u16(out, 0, self.query.id());
        set_u16(out, 2, flags);
        out[HEADER..HEADER + question.len()].copy_from_slice(question);

        let opt_size = OPT_SIZE + options.len() + ede.map_or(0, |ede| 6 + ede.text.len());
        let fits = out.len() + if self.query.has_opt() { opt_size } else { 0 } <= self.size_limit();
        if !fits {
            out.truncate(HEADER + question.len());
            out[6..HEADER].fill(0);
            set_u16(out, 2, flags | flag::TC);
        }
        if !self.query.has_opt() {
            return;
        }
        let additional = get_u16(out, 10) + 1;
        set_u16(out, 10, additional);
        edns::write_opt(
            out,
            UDP_LIMIT,
            code,
            self.query.edns_flags() & DNSSEC_OK,
            |out| {
                if fits {
                    out.extend_from_slice(options);
                    if let Some(ede) = ede {
                        edns::write_option(
                            out,
                            edns::EXTENDED_ERROR,
                            &[&ede.code.to_be_bytes(), ede.text.as_bytes()],
                        );
                    }
                } else if let Some(cookie) =
                    edns::find(options, edns::COOKIE).filter(|cookie| cookie.len() <= 40)
                {
                    // A client that expects its cookie would discard even a truncated reply without it.
                    edns::write_option(out, edns::COOKIE, &[cookie]);
                }
                self.pad(out);
            },
        );
    }

    fn pad(&self, out: &mut Vec<u8>) {
        let wanted = self.transport.is_encrypted()
            && edns::find(self.query.options(), edns::PADDING).is_some();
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
