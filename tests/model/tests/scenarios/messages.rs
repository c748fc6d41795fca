//! The parts of messages, as a scenario writes them.

use std::net::{IpAddr, SocketAddr};

use namegate_core::diagnostic::ParseError;
use namegate_core::wire::{
    Answer, MessageRef, Record, Section, edns, flag, parse_rcode, parse_type,
};
use namegate_model::Query;

use crate::syntax::{self, Arguments, Result};

pub const FLAGS: [(&str, u16); 8] = [
    ("qr", flag::QR),
    ("aa", 0x0400),
    ("tc", flag::TC),
    ("rd", flag::RD),
    ("ra", flag::RA),
    ("z", 0x0040),
    ("ad", flag::AD),
    ("cd", flag::CD),
];

const SECTIONS: [(&str, Section); 3] = [
    ("answer", Section::Answer),
    ("authority", Section::Authority),
    ("additional", Section::Additional),
];

/// The queries of one `ask` or `send`, which differ only in the `{n}` of their names.
pub struct QueryTemplate {
    name: String,
    qtype: String,
    class: u8,
    id: Option<u16>,
    flags: u16,
    opt: Option<(u16, u16)>,
    options: Vec<(u16, Vec<u8>)>,
    appended: Option<Vec<u8>>,
}

impl QueryTemplate {
    pub fn read(arguments: &mut Arguments) -> Result<Self> {
        let name = arguments.word("the name")?;
        let qtype = arguments.optional_word().unwrap_or("TXT".into());
        if parse_type(&qtype).is_none() {
            return Err(format!("{qtype:?} is not a type"));
        }
        let opcode: u16 = arguments.value("opcode")?.unwrap_or(0);
        let edns_flags = if arguments.is_yes("do")? {
            edns::DNSSEC_OK
        } else {
            0
        };
        let size = match arguments.text("edns").as_deref() {
            None => Some(1232),
            Some("none") => None,
            Some(size) => Some(syntax::parse(size)?),
        };
        Ok(Self {
            name,
            qtype,
            class: arguments.value("class")?.unwrap_or(1),
            id: arguments.value("id")?,
            flags: flags(arguments)?.unwrap_or(flag::RD) | opcode << 11,
            opt: size.map(|size| (size, edns_flags)),
            options: options(arguments)?.unwrap_or_default(),
            appended: arguments.read("append", syntax::bytes)?,
        })
    }

    /// The query that is number `n`, from 1.
    pub fn bytes(&self, n: usize) -> Vec<u8> {
        let name = self.name.replace("{n}", &n.to_string());
        let mut query = Query::from(format!("{name} {}", self.qtype))
            .class(self.class)
            .id(self.id.unwrap_or(n as u16))
            .flags(self.flags)
            .opt(self.opt);
        for (code, data) in &self.options {
            query = query.option(*code, data);
        }
        if let Some(record) = &self.appended {
            query = query.record(record);
        }
        query.bytes()
    }
}

/// `flags=rd,cd`
pub fn flags(arguments: &mut Arguments) -> Result<Option<u16>> {
    let Some(names) = arguments.list("flags") else {
        return Ok(None);
    };
    let mut bits = 0;
    for name in names {
        bits |= syntax::choice(&name, &FLAGS)?;
    }
    Ok(Some(bits))
}

/// Its code and its payload.
type EdnsOption = (u16, Vec<u8>);

/// `options=CODE:HEX,CODE:HEX`
pub fn options(arguments: &mut Arguments) -> Result<Option<Vec<EdnsOption>>> {
    let Some(items) = arguments.list("options") else {
        return Ok(None);
    };
    let mut options = Vec::new();
    for item in items {
        let (code, data) = item
            .split_once(':')
            .ok_or("an option is written CODE:HEX")?;
        options.push((syntax::parse(code)?, syntax::bytes(data)?));
    }
    Ok(Some(options))
}

/// `rcode=NXDOMAIN`, or `rcode=RCODE23`
pub fn rcode(arguments: &mut Arguments) -> Result<Option<u16>> {
    arguments.read("rcode", |text| match parse_rcode(text) {
        Some(code) => Ok(code),
        None => syntax::parse(text.trim_start_matches("RCODE")),
    })
}

/// Lines of `SECTION NAME [TTL] TYPE DATA`, with the sections in their order.
pub fn records(lines: &[String]) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    for line in lines {
        let (section, rest) = line.split_once(' ').unwrap_or((line, ""));
        let section = syntax::choice(section, &SECTIONS)?;
        let record = rest
            .parse()
            .map_err(|error: ParseError| format!("{rest:?} {}", error.cause))?;
        records.push(Record { section, ..record });
    }
    if !records.is_sorted_by_key(|record| record.section as usize) {
        return Err("write the answers first, then authority records, then additional ones".into());
    }
    Ok(records)
}

/// Fails unless the message has exactly these records, in this order.
pub fn check_records(expected: &[Record], message: Option<MessageRef<'_>>) -> Result {
    let answer = message.and_then(|message| Answer::read(&message));
    let got = answer.map(|answer| answer.records).unwrap_or_default();
    if got == expected {
        return Ok(());
    }
    Err(format!(
        "expected the records:\n{}got:\n{}",
        lines(expected),
        lines(&got)
    ))
}

fn lines(records: &[Record]) -> String {
    let line = |record: &Record| format!("    {} {record}\n", SECTIONS[record.section as usize].0);
    records.iter().map(line).collect()
}

/// An address, with port 53 unless it has one.
pub fn address(text: &str) -> Result<SocketAddr> {
    match text.parse::<IpAddr>() {
        Ok(ip) => Ok((ip, 53).into()),
        Err(_) => syntax::parse(text),
    }
}

pub fn address_text(address: SocketAddr) -> String {
    match address.port() {
        53 => address.ip().to_string(),
        _ => address.to_string(),
    }
}
