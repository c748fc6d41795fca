//! The data of each type of record.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::words::{parse_seconds, unescape, write_name};
use super::{not_a_record, read_with_hickory, service};
use crate::diagnostic::ParseError;
use crate::name::{MAX_NAME, Name};
use crate::wire::{rtype, type_text};

#[derive(Clone, Copy)]
enum Field {
    U8,
    U16,
    U32,
    Seconds,
    V4,
    V6,
    Domain,
    /// A string, after its length.
    Text,
    /// A string that runs to the end of the data.
    LastText,
    // These take all the words that are left.
    Texts,
    Hex,
    Base64,
    ServiceParameters,
}

use Field::*;

const SSHFP: u16 = 44;
const DS: u16 = 43;
const CDS: u16 = 59;
const CAA: u16 = 257;
const CSYNC: u16 = 62;
/// hickory drops any other flag without a word.
const CSYNC_FLAGS: u16 = 0b11;
/// CERT, CSYNC and ANAME.
const READ_BY_HICKORY: [u16; 3] = [37, CSYNC, 65_305];

const TYPES: &[(&str, u16, &[Field])] = &[
    ("A", 1, &[V4]),
    ("NS", 2, &[Domain]),
    ("CNAME", 5, &[Domain]),
    (
        "SOA",
        6,
        &[Domain, Domain, U32, Seconds, Seconds, Seconds, Seconds],
    ),
    ("PTR", 12, &[Domain]),
    ("HINFO", 13, &[Text, Text]),
    ("MX", 15, &[U16, Domain]),
    ("TXT", 16, &[Texts]),
    ("RP", 17, &[Domain, Domain]),
    ("AFSDB", 18, &[U16, Domain]),
    ("AAAA", 28, &[V6]),
    ("SRV", 33, &[U16, U16, U16, Domain]),
    ("NAPTR", 35, &[U16, U16, Text, Text, Text, Domain]),
    ("KX", 36, &[U16, Domain]),
    ("DNAME", 39, &[Domain]),
    ("DS", DS, &[U16, U8, U8, Hex]),
    ("SSHFP", SSHFP, &[U8, U8, Hex]),
    ("DNSKEY", 48, &[U16, U8, U8, Base64]),
    ("DHCID", 49, &[Base64]),
    ("TLSA", 52, &[U8, U8, U8, Hex]),
    ("SMIMEA", 53, &[U8, U8, U8, Hex]),
    ("CDS", CDS, &[U16, U8, U8, Hex]),
    ("CDNSKEY", 60, &[U16, U8, U8, Base64]),
    ("OPENPGPKEY", 61, &[Base64]),
    ("SVCB", 64, &[U16, Domain, ServiceParameters]),
    ("HTTPS", 65, &[U16, Domain, ServiceParameters]),
    ("SPF", 99, &[Texts]),
    ("URI", 256, &[U16, U16, LastText]),
    ("CAA", CAA, &[U8, Text, LastText]),
];

pub(in crate::wire) fn type_named(text: &str) -> Option<u16> {
    let found = TYPES.iter().find(|it| it.0.eq_ignore_ascii_case(text));
    found.map(|(_, code, _)| *code)
}

/// Gives the wire form, with names in lower case and not compressed.
pub(super) fn read(
    code: u16,
    words: &[&str],
    origin: Option<&[u8]>,
) -> Result<Vec<u8>, ParseError> {
    if matches!(code, 0 | rtype::OPT | 128..=255) {
        let name = type_text(code);
        return Err(not_a_record(format_args!("no zone holds the type {name}")));
    }
    let fields = TYPES.iter().find(|it| it.1 == code).map(|it| it.2);
    let data = match (words, fields) {
        (["\\#", rest @ ..], _) => read_generic(rest)?,
        (_, Some(fields)) => read_fields(fields, words, origin)?,
        ([_, flags, ..], _) if code == CSYNC && number::<u16>(flags)? > CSYNC_FLAGS => {
            return Err(is_not(flags, "a sum of the flags 1 and 2"));
        }
        _ if READ_BY_HICKORY.contains(&code) => read_with_hickory(code, &words.join(" "))?,
        _ => {
            return Err(ParseError::new(
                format!(
                    "has the type {}, whose own syntax is not known",
                    type_text(code)
                ),
                "write its data as \\# LENGTH HEX, which `named-rrchecker -u` prints",
            ));
        }
    };
    if fields.is_some_and(|fields| !has_fields(&data, fields)) || !is_consistent(code, &data) {
        let name = type_text(code);
        return Err(not_a_record(format_args!("its data does not suit {name}")));
    }
    Ok(data)
}

/// `LENGTH HEX`, as in RFC 3597.
fn read_generic(words: &[&str]) -> Result<Vec<u8>, ParseError> {
    let [length, digits @ ..] = words else {
        return Err(too_short());
    };
    let length: u16 = number(length)?;
    let data = hex(digits)?;
    if data.len() != usize::from(length) {
        let why = format!("it has {} bytes of data, and says {length}", data.len());
        return Err(not_a_record(why));
    }
    Ok(data)
}

fn read_fields(
    fields: &[Field],
    mut words: &[&str],
    origin: Option<&[u8]>,
) -> Result<Vec<u8>, ParseError> {
    let mut data = Vec::new();
    for &field in fields {
        if words.is_empty() && !matches!(field, ServiceParameters) {
            return Err(too_short());
        }
        let count = match field {
            Texts | Hex | Base64 | ServiceParameters => words.len(),
            _ => 1,
        };
        let (own, rest) = words.split_at(count);
        write_field(field, own, origin, &mut data)?;
        words = rest;
    }
    match words.first() {
        None => Ok(data),
        Some(extra) => Err(ParseError::new(
            format!("has {extra:?} after the end of its data"),
            "remove that, or put ; before a comment",
        )),
    }
}

fn write_field(
    field: Field,
    words: &[&str],
    origin: Option<&[u8]>,
    data: &mut Vec<u8>,
) -> Result<(), ParseError> {
    let word = words.first().copied().unwrap_or_default();
    match field {
        U8 => data.push(number(word)?),
        U16 => data.extend(number::<u16>(word)?.to_be_bytes()),
        U32 => data.extend(number::<u32>(word)?.to_be_bytes()),
        Seconds => {
            let seconds = parse_seconds(word).ok_or_else(|| is_not(word, "a time"))?;
            data.extend(seconds.to_be_bytes());
        }
        V4 => data.extend(ipv4(word)?),
        V6 => data.extend(ipv6(word)?),
        Domain => {
            let mut name = Vec::new();
            write_name(word, origin, &mut name)?;
            data.extend(name);
        }
        Text | Texts => {
            for word in words {
                write_string(&unescape(word)?, data)?;
            }
        }
        LastText => data.extend(unescape(word)?),
        Hex => data.extend(hex(words)?),
        Base64 => data.extend(base64(&words.concat())?),
        ServiceParameters => service::write_parameters(words, data)?,
    }
    Ok(())
}

/// Whether `data` is these fields, and no more.
fn has_fields(mut data: &[u8], fields: &[Field]) -> bool {
    for &field in fields {
        let Some(rest) = field_length(field, data).and_then(|length| data.get(length..)) else {
            return false;
        };
        data = rest;
    }
    data.is_empty()
}

fn field_length(field: Field, data: &[u8]) -> Option<usize> {
    Some(match field {
        U8 => 1,
        U16 => 2,
        U32 | Seconds | V4 => 4,
        V6 => 16,
        Domain => {
            let is_name = |length: &usize| Name::from_wire(&data[..*length]).is_some();
            (1..=data.len().min(MAX_NAME)).find(is_name)?
        }
        Text => 1 + usize::from(*data.first()?),
        Texts => {
            let mut length = field_length(Text, data)?;
            while length < data.len() {
                length += field_length(Text, &data[length..])?;
            }
            length
        }
        Hex | Base64 => data.len().max(1),
        LastText | ServiceParameters => data.len(),
    })
}

/// What one field demands of another.
fn is_consistent(code: u16, data: &[u8]) -> bool {
    match (code, data) {
        (DS | CDS, [_, _, _, 1, digest @ ..]) | (SSHFP, [_, 1, digest @ ..]) => digest.len() == 20,
        (DS | CDS, [_, _, _, 2, digest @ ..]) | (SSHFP, [_, 2, digest @ ..]) => digest.len() == 32,
        (DS | CDS, [_, _, _, 4, digest @ ..]) => digest.len() == 48,
        (CAA, [_, length, rest @ ..]) => {
            let mut tag = rest.iter().take(usize::from(*length));
            *length > 0 && tag.all(u8::is_ascii_alphanumeric)
        }
        _ => true,
    }
}

pub(super) fn write_string(bytes: &[u8], data: &mut Vec<u8>) -> Result<(), ParseError> {
    let length = u8::try_from(bytes.len()).map_err(|_| {
        ParseError::new(
            "has a string of over 255 bytes",
            "split it into several, each in its own quotes",
        )
    })?;
    data.push(length);
    data.extend_from_slice(bytes);
    Ok(())
}

pub(super) fn number<T: FromStr>(word: &str) -> Result<T, ParseError> {
    let parsed = word.parse().ok().filter(|_| !word.starts_with('+'));
    parsed.ok_or_else(|| is_not(word, &format!("a number of {} bits", 8 * size_of::<T>())))
}

pub(super) fn ipv4(word: &str) -> Result<[u8; 4], ParseError> {
    let address = word.parse().map_err(|_| is_not(word, "an IPv4 address"))?;
    Ok(Ipv4Addr::octets(&address))
}

pub(super) fn ipv6(word: &str) -> Result<[u8; 16], ParseError> {
    let address = word.parse().map_err(|_| is_not(word, "an IPv6 address"))?;
    Ok(Ipv6Addr::octets(&address))
}

pub(super) fn base64(text: &str) -> Result<Vec<u8>, ParseError> {
    BASE64_STANDARD
        .decode(text)
        .map_err(|_| is_not(text, "Base64"))
}

fn hex(words: &[&str]) -> Result<Vec<u8>, ParseError> {
    let digits = words.concat();
    hex::decode(&digits).map_err(|_| is_not(&digits, "pairs of hexadecimal digits"))
}

pub(super) fn is_not(word: &str, what: &str) -> ParseError {
    not_a_record(format_args!("{word:?} is not {what}"))
}

fn too_short() -> ParseError {
    not_a_record("its data ends too early")
}
