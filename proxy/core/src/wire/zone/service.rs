//! The parameters of SVCB and HTTPS records (RFC 9460).

use std::collections::{BTreeMap, BTreeSet};

use super::data::{base64, ipv4, ipv6, is_not, number, write_string};
use super::not_a_record;
use super::words::unescape;
use crate::diagnostic::ParseError;
use crate::wire::edns::write_option;

/// Each at the place of its number.
const KEYS: [&str; 8] = [
    "mandatory",
    "alpn",
    "no-default-alpn",
    "port",
    "ipv4hint",
    "ech",
    "ipv6hint",
    "dohpath",
];
const MANDATORY: u16 = 0;
const ALPN: u16 = 1;
const NO_DEFAULT_ALPN: u16 = 2;

pub(super) fn write_parameters(words: &[&str], data: &mut Vec<u8>) -> Result<(), ParseError> {
    let mut parameters = BTreeMap::new();
    for word in words {
        let (key, value) = word.split_once('=').unwrap_or((word, ""));
        let value = read_value(key, unescape(value)?)?;
        if u16::try_from(value.len()).is_err() {
            return Err(not_a_record(format_args!("{key} is too long")));
        }
        if parameters.insert(key_number(key)?, value).is_some() {
            return Err(not_a_record(format_args!("it has {key} twice")));
        }
    }
    let mandatory = parameters.get(&MANDATORY).map_or(&[][..], Vec::as_slice);
    let mandatory = mandatory.as_chunks().0.iter().copied();
    let implied = parameters.contains_key(&NO_DEFAULT_ALPN).then_some(ALPN);
    let mut needed = mandatory.map(u16::from_be_bytes).chain(implied);
    if needed.any(|key| !parameters.contains_key(&key)) {
        return Err(not_a_record("it lacks a key that another one calls for"));
    }
    for (key, value) in &parameters {
        // A parameter has the form of an EDNS option.
        write_option(data, *key, &[value]);
    }
    Ok(())
}

fn key_number(key: &str) -> Result<u16, ParseError> {
    let named = KEYS.iter().position(|known| *known == key);
    let numbered = || number(key.strip_prefix("key")?).ok();
    named
        .map(|place| place as u16)
        .or_else(numbered)
        .ok_or_else(|| is_not(key, "the key of a service parameter"))
}

fn read_value(key: &str, bytes: Vec<u8>) -> Result<Vec<u8>, ParseError> {
    let text = String::from_utf8_lossy(&bytes);
    let mut value = Vec::new();
    match key {
        "mandatory" => {
            let mut keys = BTreeSet::new();
            for item in text.split(',') {
                let number = key_number(item)?;
                if number == MANDATORY || !keys.insert(number) {
                    return Err(is_not(&text, "a set of other keys"));
                }
            }
            value.extend(keys.into_iter().flat_map(u16::to_be_bytes));
        }
        "alpn" => {
            for protocol in split_list(&bytes) {
                if protocol.is_empty() {
                    return Err(is_not(&text, "a list of protocols"));
                }
                write_string(&protocol, &mut value)?;
            }
        }
        "no-default-alpn" if !text.is_empty() => {
            return Err(not_a_record("no-default-alpn takes no value"));
        }
        "port" => value.extend(number::<u16>(&text)?.to_be_bytes()),
        "ipv4hint" => {
            for item in text.split(',') {
                value.extend(ipv4(item)?);
            }
        }
        "ipv6hint" => {
            for item in text.split(',') {
                value.extend(ipv6(item)?);
            }
        }
        "ech" => value = base64(&text)?,
        _ => value = bytes,
    }
    Ok(value)
}

/// At each comma that no backslash precedes.
fn split_list(bytes: &[u8]) -> Vec<Vec<u8>> {
    let mut items = Vec::new();
    let mut item = Vec::new();
    let mut bytes = bytes.iter().copied();
    while let Some(byte) = bytes.next() {
        match byte {
            b',' => items.push(std::mem::take(&mut item)),
            b'\\' => item.extend(bytes.next()),
            _ => item.push(byte),
        }
    }
    items.push(item);
    items
}
