//! Builds replies in buffers that are used again and again, so that a reply allocates nothing.

use crate::client::Transport;
use crate::outcome::{Outcome, Reason};
use crate::pipeline::LocalResponse;
use crate::wire::{Ede, MessageRef, Outbound, Response, ResponseBuilder, flag, rcode, set_u16};

/// The Extended DNS Errors of a stale answer (RFC 8914 §4.4, §4.20).
const STALE_ANSWER: u16 = 3;
const STALE_NXDOMAIN: u16 = 19;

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
        response.signed = None;
        response.backend = None;
        response
    }

    #[inline]
    pub fn recycle(&mut self, response: Response) {
        self.spare = response;
    }

    /// Undoes in a backend's reply the edits that were made to the query. Fails if its OPT cannot
    /// be taken out.
    #[inline]
    pub fn read(
        &mut self,
        reply: &MessageRef<'_>,
        builder: ResponseBuilder<'_>,
        edits: &Outbound<'_>,
    ) -> Option<Response> {
        let mut response = self.blank();
        response.rcode = reply.rcode();
        edits.write_reply_options(&mut response.options, reply.options());
        if reply.question().is_empty() {
            builder.start(&mut response.message, reply.flags() & (flag::RA | flag::TC));
        } else {
            reply.write_without_opt(&mut response.message)?;
        }
        if builder.query.layout.signed {
            response.signed = Some(reply.bytes.into());
        }
        Some(response)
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
            signed,
            ..
        } = &mut self.spare;
        if let Some(signed) = signed
            && signed.len() <= builder.size_limit()
        {
            // The signature does not cover the ID.
            set_u16(signed, 0, builder.query.id());
            return signed;
        }
        let ede = (reason == Reason::Stale).then_some(Ede {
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

    /// TC lets a real client that is over its limit in over TCP, while a forged source gains
    /// nothing.
    pub fn truncate_every_other(
        &mut self,
        local: LocalResponse,
        transport: Transport,
    ) -> LocalResponse {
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
    pub fn finish_local(&mut self, local: &LocalResponse, builder: ResponseBuilder<'_>) -> &[u8] {
        let out = &mut self.spare.message;
        match (&local.message, local.reason.outcome()) {
            (Some(message), _) => out.clone_from(message),
            (None, Outcome::Truncated) => builder.start(out, flag::RA | flag::TC),
            (None, Outcome::Refused) => builder.start(out, 0),
            (None, _) => builder.start(out, flag::RA),
        }
        builder.finish(out, local.rcode, &local.options, local.extended_error());
        out
    }
}
