//! Records as zone files write them (RFC 1035 §5, RFC 3597).
//!
//! hickory's own reader misreads `\DDD`, ignores words that are left over, and lacks DNAME, DS and
//! `\#`. It remains for a few rare types, and for lines that only it accepts.

mod data;
mod service;
mod words;

use std::fmt::Display;
use std::net::IpAddr;
use std::str::FromStr;

use hickory_proto::rr::RData;
use hickory_proto::serialize::binary::{BinEncodable, BinEncoder, NameEncoding};

pub(super) use self::data::type_named;
pub use self::words::{Words, parse_ttl, write_name};
use super::{Record, Section, class, parse_type};
use crate::diagnostic::ParseError;
use crate::name::{self, Name};

pub const DEFAULT_TTL: u32 = 60;

/// What follows a record's owner: `[TTL] [IN] TYPE DATA`.
pub struct Body<'a> {
    pub ttl: Option<u32>,
    pub rtype: u16,
    pub data: &'a [&'a str],
}

impl<'a> Body<'a> {
    pub fn read(mut words: &'a [&'a str]) -> Result<Self, ParseError> {
        let mut ttl = None;
        let mut has_class = false;
        while let [word, rest @ ..] = words {
            let is = |wanted: &str| word.eq_ignore_ascii_case(wanted);
            if word.starts_with(|first: char| first.is_ascii_digit()) {
                if ttl.replace(parse_ttl(word)?).is_some() {
                    return Err(not_a_record("it has two TTLs"));
                }
            } else if !has_class && (is("IN") || is("CLASS1")) {
                has_class = true;
            } else {
                let rtype = parse_type(word)
                    .ok_or_else(|| not_a_record(format_args!("{word:?} is not a type")))?;
                return Ok(Self {
                    ttl,
                    rtype,
                    data: rest,
                });
            }
            words = rest;
        }
        Err(not_a_record("it has no type"))
    }

    /// The names in its data that lack a final dot lie under `origin`.
    pub fn to_record(
        &self,
        owner: &[u8],
        origin: Option<&[u8]>,
        default_ttl: u32,
    ) -> Result<Record, ParseError> {
        let record = Record {
            section: Section::Answer,
            name: name::to_text(owner),
            rtype: self.rtype,
            class: class::IN,
            ttl: self.ttl.unwrap_or(default_ttl),
            data: data::read(self.rtype, self.data, origin)?,
        };
        record.decode().map_err(not_a_record)?;
        Ok(record)
    }
}

impl Record {
    /// Reads `NAME [TTL] [IN] TYPE DATA`, which `$ORIGIN` and `$TTL` lines may precede. Without an
    /// origin, every name is absolute.
    ///
    /// A faulty line that an earlier release accepted is read as it was then, with a warning.
    pub fn read(text: &str) -> Result<(Self, Option<ParseError>), ParseError> {
        let error = match read_strictly(text) {
            Ok(record) => {
                let warning = address_as_owner(&record);
                return Ok((record, warning));
            }
            Err(error) => error,
        };
        let has_directive = text.starts_with('$') && text.contains('\n');
        let Some(record) = read_loosely(text).filter(|_| !has_directive) else {
            return Err(error);
        };
        let cause = format!("{}, so it is taken as \"{record}\"", error.cause);
        Ok((record, Some(ParseError::new(cause, error.fix))))
    }
}

/// [`Record::read`], without its warning.
impl FromStr for Record {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        Ok(Self::read(text)?.0)
    }
}

/// As in the hosts line `10.0.0.53 ns ns1`, or in `10.0.0.5 PTR db.lab`.
fn address_as_owner(record: &Record) -> Option<ParseError> {
    record.name.parse::<IpAddr>().is_ok().then(|| {
        ParseError::new(
            format!("has an address for its name, so it is taken as \"{record}\""),
            "in a hosts line, give each name a line of its own; a PTR's name ends in .arpa",
        )
    })
}

fn read_strictly(mut text: &str) -> Result<Record, ParseError> {
    let mut origin: Option<Vec<u8>> = None;
    let mut ttl = DEFAULT_TTL;
    let mut name = Vec::new();
    while let Some((line, rest)) = text.trim_start().split_once('\n')
        && line.starts_with('$')
    {
        match Words::split(line)?.closed()? {
            [directive, value] if directive.eq_ignore_ascii_case("$ORIGIN") => {
                write_name(value, origin.as_deref(), &mut name)?;
                origin = Some(name.clone());
            }
            [directive, value] if directive.eq_ignore_ascii_case("$TTL") => ttl = parse_ttl(value)?,
            _ => {
                return Err(ParseError::new(
                    "has a directive that is not understood",
                    "write \"$ORIGIN lab.example.\" or \"$TTL 1h\"",
                ));
            }
        }
        text = rest;
    }
    let words = Words::split(text)?;
    let [owner, rest @ ..] = words.closed()? else {
        return Err(not_a_record("it is empty"));
    };
    write_name(owner, origin.as_deref(), &mut name)?;
    Body::read(rest)?.to_record(&name, origin.as_deref(), ttl)
}

fn read_loosely(line: &str) -> Option<Record> {
    let mut rest = line.trim();
    let mut next_word = || {
        let (word, after) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        rest = after.trim_start();
        word
    };
    let owner: Name = next_word().parse().ok()?;
    let mut word = next_word();
    let mut ttl = DEFAULT_TTL;
    loop {
        if let Ok(seconds) = word.parse() {
            ttl = seconds;
        } else if !word.eq_ignore_ascii_case("IN") {
            break;
        }
        word = next_word();
    }
    let rtype = parse_type(word)?;
    Some(Record {
        section: Section::Answer,
        name: owner.to_string(),
        rtype,
        class: class::IN,
        ttl,
        data: read_with_hickory(rtype, rest).ok()?,
    })
}

fn read_with_hickory(rtype: u16, text: &str) -> Result<Vec<u8>, ParseError> {
    let parsed = RData::try_from_str(rtype.into(), text).map_err(not_a_record)?;
    let mut data = Vec::new();
    let mut encoder = BinEncoder::new(&mut data);
    encoder.set_name_encoding(NameEncoding::Uncompressed);
    encoder.set_canonical_form(true);
    parsed.emit(&mut encoder).map_err(not_a_record)?;
    Ok(data)
}

fn not_a_record(why: impl Display) -> ParseError {
    ParseError::new(
        format!("is not a record: {why}"),
        "write it like \"www.example 60 A 192.0.2.1\"",
    )
}
