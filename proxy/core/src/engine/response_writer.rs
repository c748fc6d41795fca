//! Builds replies in buffers that are used again and again, so that a reply allocates nothing.

use crate::client::Transport;
use crate::outcome::{Outcome, Reason};
use crate::pipeline::LocalResponse;
use crate::wire::edns::Subnet;
use crate::wire::{Ede, MessageRef, Outbound, ResponseBuilder, flag, rcode, set_u16};

/// The Extended DNS Errors of a stale answer (RFC 8914 §4.4, §4.20).
const STALE_ANSWER: u16 = 3;
const STALE_NXDOMAIN: u16 = 19;

/// A backend's or the cache's reply, before it is fitted to the client.
#[derive(Default)]
pub(super) struct Response {
    /// Without an OPT.
    pub message: Vec<u8>,
    /// The EDNS options that the client should get.
    options: Vec<u8>,
    /// All twelve bits.
    pub rcode: u16,
}

impl Response {
    /// Takes a backend's reply. Fails if its OPT cannot be taken out.
    #[inline]
    pub fn read(
        &mut self,
        reply: &MessageRef<'_>,
        builder: ResponseBuilder<'_>,
        edits: &Outbound<'_>,
    ) -> Option<()> {
        self.rcode = reply.rcode();
        edits.write_reply_options(&mut self.options, reply.options());
        if reply.question().is_empty() {
            builder.start(&mut self.message, reply.flags() & (flag::RA | flag::TC));
            return Some(());
        }
        reply.write_without_opt(&mut self.message)
    }

    /// Makes the client's own subnet the only option.
    pub fn echo_subnet(&mut self, subnet: Subnet, scope: u8) {
        self.options.clear();
        subnet.write(&mut self.options, scope);
    }
}

#[derive(Default)]
pub(super) struct ResponseWriter {
    /// The last reply, whose buffers the next one gets.
    spare: Response,
    /// Alternates, to give every other UDP query over a rate limit TC.
    slip: bool,
}

impl ResponseWriter {
    /// An empty response. Its buffers come back when it is finished or recycled.
    #[inline]
    pub fn blank(&mut self) -> Response {
        let mut response = std::mem::take(&mut self.spare);
        response.message.clear();
        response.options.clear();
        response
    }

    #[inline]
    pub fn recycle(&mut self, response: Response) {
        self.spare = response;
    }

    /// The bytes that the client gets.
    #[inline]
    pub fn finish(
        &mut self,
        response: Response,
        reason: Reason,
        builder: ResponseBuilder<'_>,
    ) -> &[u8] {
        self.spare = response;
        let Response {
            message,
            options,
            rcode,
        } = &mut self.spare;
        let ede = (reason == Reason::Stale).then(|| Ede {
            code: if *rcode == rcode::NXDOMAIN {
                STALE_NXDOMAIN
            } else {
                STALE_ANSWER
            },
            text: "",
        });
        builder.finish(message, *rcode, options, ede);
        message
    }

    /// A signed reply as it came, but for the ID, which its signature does not cover.
    pub fn finish_signed(&mut self, signed: &[u8], builder: ResponseBuilder<'_>) -> &[u8] {
        let message = &mut self.spare.message;
        signed.clone_into(message);
        set_u16(message, 0, builder.query.id());
        message
    }

    /// TC lets a real client that is over its limit in over TCP, while a forged source gains nothing.
    pub fn slip(&mut self, local: LocalResponse, transport: Transport) -> LocalResponse {
        if local.reason != Reason::RateLimit || transport != Transport::Udp {
            return local;
        }
        self.slip = !self.slip;
        if self.slip {
            Reason::RateLimitTruncate.into()
        } else {
            local
        }
    }

    /// The bytes of a reply that the proxy makes itself.
    pub fn finish_local(&mut self, local: LocalResponse, builder: ResponseBuilder<'_>) -> &[u8] {
        let out = &mut self.spare.message;
        match (local.message, local.reason.outcome()) {
            (Some(message), _) => *out = message,
            (None, Outcome::Truncated) => builder.start(out, flag::RA | flag::TC),
            (None, Outcome::Refused) if !rcode::is_answer(local.rcode) => builder.start(out, 0),
            (None, _) => builder.start(out, flag::RA),
        }
        let ede = local.reason.extended_error().map(|(code, text)| Ede {
            code,
            text: local.text.as_deref().unwrap_or(text),
        });
        builder.finish(out, local.rcode, &[], ede);
        out
    }
}
