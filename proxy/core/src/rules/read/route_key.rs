//! Recognises route keys that are valid names but cannot have been meant as zones.

use std::net::{IpAddr, SocketAddr};

use crate::diagnostic::ParseError;
use crate::name::Name;
use crate::net::Prefix;
use crate::rules::reverse::key_as_prefix;

const PREFIX_FIX: &str = "write a whole address and a length, like 10.20.0.0/16 or fd00::/48";

/// What `key` seems to be, if it is neither a zone nor a prefix.
pub fn why_not_a_zone(key: &Name) -> Option<ParseError> {
    let text = key.to_string();
    let is_plain = text
        .chars()
        .all(|it| it.is_ascii_alphanumeric() || "-_.\\".contains(it));
    if key.is_root() || (is_plain && !is_numeric(&text)) || key_as_prefix(key).is_some() {
        return None;
    }
    if is_classless_zone(&text) {
        return None;
    }
    Some(
        as_several_names(&text)
            .or_else(|| as_address(&text))
            .unwrap_or_else(|| as_locator(&text)),
    )
}

/// Whether it holds only what people write in IPv4 addresses and ranges, as `10.20.x.x` does.
fn is_numeric(text: &str) -> bool {
    let is_number = |part: &str| !part.is_empty() && part.bytes().all(|it| it.is_ascii_digit());
    text.starts_with(|it: char| it.is_ascii_digit())
        && text
            .split(['.', '-', '/'])
            .all(|part| is_number(part) || part == "x")
}

/// RFC 2317 puts a slash in a label, as in `0/26.2.0.192.in-addr.arpa`, and lets such a zone lie
/// under any other.
fn is_classless_zone(text: &str) -> bool {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || "-_./".contains(it);
    let has_range_label = text
        .split('.')
        .any(|label| label.contains('/') && is_numeric(label));
    let is_reverse = text.ends_with(".in-addr.arpa") || text.ends_with(".ip6.arpa");
    let last_label = text.rsplit('.').next().unwrap_or_default();
    let has_top_label = last_label.starts_with(char::is_alphabetic) && !last_label.contains('/');
    text.chars().all(is_allowed)
        && !is_numeric(text)
        && (is_reverse || (has_range_label && has_top_label))
}

fn as_several_names(text: &str) -> Option<ParseError> {
    if text.contains("://") {
        return None;
    }
    if text.contains(['*', '?', '{', '(', '^', '$']) || (text.contains('[') && !text.contains(':'))
    {
        let fix = "write a zone, which covers every name below it, or a prefix like 10.20.0.0/16";
        return Some(ParseError::new("is a pattern, not a zone", fix));
    }
    if text.contains([',', ';', '|']) {
        let fix = "give each zone a route of its own";
        return Some(ParseError::new("is a list, not a zone", fix));
    }
    None
}

fn as_address(text: &str) -> Option<ParseError> {
    let is_address = |text: &str| text.parse::<IpAddr>().is_ok();
    if let Ok(address) = text.parse::<SocketAddr>() {
        let fix = format!(
            "write \"{}\" for its reverse name; a server belongs in a pool's `backends`",
            address.ip()
        );
        return Some(ParseError::new(
            "is an address with a port, not a zone",
            fix,
        ));
    }
    if text
        .split_once('-')
        .is_some_and(|(first, _)| is_address(first))
    {
        let fix = "write it as one or more prefixes, like 10.20.0.0/16, each with its own route";
        return Some(ParseError::new("is a range of addresses, not a zone", fix));
    }
    if let Some((address, length)) = text.split_once('/')
        && let Ok(address) = address.parse::<IpAddr>()
    {
        let longest = if address.is_ipv4() { 32 } else { 128 };
        if length.parse::<u8>().is_ok_and(|length| length <= longest) {
            return text.parse::<Prefix>().err();
        }
        let fix = format!("write a number from 0 to {longest} after the slash");
        return Some(ParseError::new("has no valid prefix length", fix));
    }
    let is_hex = text
        .chars()
        .all(|it| it.is_ascii_hexdigit() || ":/".contains(it));
    let seems_ipv6 = (is_hex && text.contains(':') && text.contains('/'))
        || (text.matches(':').count() > 1 && !text.contains("://"));
    (is_numeric(text) || seems_ipv6).then(|| ParseError::new("is not a valid prefix", PREFIX_FIX))
}

/// Text that holds a host name, such as a URL, or else anything that is left.
fn as_locator(text: &str) -> ParseError {
    let after_scheme = text.split_once("://").map_or(text, |(_, rest)| rest);
    let authority = after_scheme
        .split(['/', '?', '#'])
        .next()
        .unwrap_or_default();
    let host_and_port = authority.rsplit('@').next().unwrap_or_default();
    let host = host_and_port.split(':').next().unwrap_or_default();
    let cause = if text.contains('/') {
        "is a URL, not a zone"
    } else if text.contains('@') {
        "is an e-mail address, not a zone"
    } else if text.contains(':') {
        "is a host with a port, not a zone"
    } else {
        let fix = "write a zone of letters, digits, hyphens and underscores, like acme.internal";
        return ParseError::new("has a mark that zones do not have", fix);
    };
    match host.parse::<Name>() {
        Ok(_) if !host.starts_with('[') => {
            ParseError::new(cause, format!("write only the zone: {host:?}"))
        }
        _ => ParseError::new(cause, "write only the zone, like acme.internal"),
    }
}
