//! A query as a mock backend sees it, and the replies that the backend can make.

use std::net::SocketAddr;

use namegate_core::wire::rcode::{NXDOMAIN, SERVFAIL};
use namegate_core::wire::{MessageRef, edns, flag, rtype, set_u16};

/// The option that tests give to `identity = "edns"`.
pub const KEYED_CODE: u16 = 65431;

/// A query as the backend got it.
#[derive(Clone, Debug)]
pub struct Seen {
    pub bytes: Vec<u8>,
    pub name: String,
    /// The PROXY header of its datagram or its connection. Empty if there is none.
    pub header: Vec<u8>,
    /// The proxy's end, which tells connections apart.
    pub peer: SocketAddr,
    pub is_udp: bool,
    pub backend: &'static str,
}

pub enum Act {
    Reply(Vec<u8>),
    /// Several replies, after this many milliseconds. Later queries do not wait.
    Later(u64, Vec<Vec<u8>>),
    Ignore,
    Close,
}

impl Seen {
    pub fn view(&self) -> MessageRef<'_> {
        MessageRef::parse(&self.bytes).expect("the proxy relays only well-formed queries")
    }

    pub fn option(&self, code: u16) -> Option<&[u8]> {
        edns::find(self.view().options(), code)
    }

    pub fn addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        crate::history::addresses_in(&self.header)
    }

    /// A reply with these answer and authority records, and with `options` if the query had an OPT.
    pub fn reply(&self, code: u16, records: [&[Vec<u8>]; 2], options: &[u8]) -> Vec<u8> {
        let query = self.view();
        let flags = flag::QR | flag::RA | query.flags() | code & flag::RCODE;
        let header = [
            query.id(),
            flags,
            1,
            records[0].len() as u16,
            records[1].len() as u16,
            query.has_opt().into(),
        ];
        let mut reply: Vec<u8> = header.into_iter().flat_map(u16::to_be_bytes).collect();
        reply.extend([query.question(), &records[0].concat(), &records[1].concat()].concat());
        if query.has_opt() {
            edns::write_opt(&mut reply, 4096, code, query.edns_flags(), |out| {
                out.extend(options)
            });
        }
        reply
    }

    pub fn code(&self, code: u16) -> Act {
        Act::Reply(self.reply(code, [&[], &[]], &[]))
    }

    /// A record of the name that was asked.
    pub fn record(rtype: u16, ttl: u32, data: &[u8]) -> Vec<u8> {
        [
            &[0xc0, 12][..],
            &rtype.to_be_bytes(),
            &[0, 1],
            &ttl.to_be_bytes(),
            &(data.len() as u16).to_be_bytes(),
            data,
        ]
        .concat()
    }

    pub fn txt(ttl: u32, text: &str) -> Vec<u8> {
        Self::record(
            rtype::TXT,
            ttl,
            &[&[text.len() as u8], text.as_bytes()].concat(),
        )
    }

    pub fn soa(ttl: u32, minimum: u32) -> Vec<u8> {
        Self::record(
            rtype::SOA,
            ttl,
            &[&[0; 18][..], &minimum.to_be_bytes()].concat(),
        )
    }

    /// `BACKEND SOURCE TENANT`, with `-` for what it was not told.
    fn told(&self, ttl: u32) -> Vec<u8> {
        let keyed = self.option(KEYED_CODE).map_or("-".into(), |data| {
            String::from_utf8_lossy(data).into_owned()
        });
        let told = self
            .addresses()
            .map_or(format!("- {keyed}"), |(source, asked)| {
                format!("{} {}", source.ip(), asked.ip())
            });
        Self::txt(ttl, &format!("{} {told}", self.backend))
    }

    /// The usual answer. It echoes the query's options, so that tests see which of them the proxy
    /// removes.
    pub fn answer(&self) -> Vec<u8> {
        self.reply(0, [&[self.told(300)], &[]], self.view().options())
    }

    /// What the name's first label asks for: `slow-MS`, `ttl-SECONDS`, `big-RECORDS`, `nx`, `fail`,
    /// `silent` or `close`.
    pub fn as_named(&self) -> Act {
        let label = self.name.split('.').next().unwrap();
        let (word, number) = label.split_once('-').map_or((label, 0), |(word, number)| {
            (word, number.parse().unwrap_or(0))
        });
        match word {
            "slow" => Act::Later(number.into(), vec![self.answer()]),
            "ttl" => Act::Reply(self.reply(0, [&[self.told(number)], &[]], &[])),
            "big" => {
                let filler = Self::record(rtype::TXT, 300, &[87; 88]);
                let records = [vec![self.told(300)], vec![filler; number as usize]].concat();
                let mut reply = self.reply(0, [&records, &[]], self.view().options());
                if self.is_udp && reply.len() > 1232 {
                    reply.truncate(600);
                    set_u16(&mut reply, 2, flag::QR | flag::TC);
                }
                Act::Reply(reply)
            }
            "nx" => Act::Reply(self.reply(NXDOMAIN, [&[], &[Self::soa(300, 60)]], &[])),
            "fail" => self.code(SERVFAIL),
            "silent" => Act::Ignore,
            "close" => Act::Close,
            _ => Act::Reply(self.answer()),
        }
    }
}
