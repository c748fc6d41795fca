//! Where a backend is, as the rules write it.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::str::FromStr;

use crate::diagnostic::ParseError;
use crate::name::Name;

#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
pub enum Endpoint {
    Address(SocketAddr),
    Host(String, u16),
    /// An interface's index differs between hosts and over time, so the rules keep its name.
    LinkLocal {
        ip: Ipv6Addr,
        interface: String,
        port: u16,
    },
}

impl Endpoint {
    pub fn parse(text: &str, default_port: u16) -> Result<Self, ParseError> {
        let endpoint = match parse_address(text, default_port) {
            Some(address) if address.port() == 0 || address.ip().is_unspecified() => None,
            Some(address) => Some(Self::Address(address)),
            None if text.starts_with("https://") => {
                let fix = "write only the host and port, and set transport = \"https\" and `path`";
                return Err(ParseError::new("is a URL, not a backend", fix));
            }
            None if text.contains('%') => return parse_with_zone(text, default_port),
            None => parse_host(text, default_port),
        };
        endpoint.ok_or_else(not_a_backend)
    }
}

impl FromStr for Endpoint {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        Self::parse(text, 53)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Host(host, port) => write!(f, "{host}:{port}"),
            Self::LinkLocal {
                ip,
                interface,
                port,
            } => write!(f, "[{ip}%{interface}]:{port}"),
        }
    }
}

crate::as_text!(
    Endpoint,
    "An address or a host name, with a port unless it is 53 (853 for TLS, 443 for HTTPS)."
);

fn not_a_backend() -> ParseError {
    let fix = "write it like 192.0.2.1:53, [fd00::1]:53 or dns.example:53";
    ParseError::new("is not a backend", fix)
}

fn parse_address(text: &str, default_port: u16) -> Option<SocketAddr> {
    let mut address = match text.parse() {
        Ok(address) => address,
        Err(_) => {
            let ip: IpAddr = text
                .trim_start_matches('[')
                .trim_end_matches(']')
                .parse()
                .ok()?;
            SocketAddr::new(ip, default_port)
        }
    };
    address.set_ip(address.ip().to_canonical());
    Some(address)
}

/// An IPv6 address with a zone (RFC 4007 §11), which is an interface's name or index.
fn parse_with_zone(text: &str, default_port: u16) -> Result<Endpoint, ParseError> {
    let (address, port) = split_port(text, default_port).ok_or_else(not_a_backend)?;
    let (ip, zone) = address.split_once('%').ok_or_else(not_a_backend)?;
    let ip: Ipv6Addr = ip.parse().map_err(|_| not_a_backend())?;
    if !ip.is_unicast_link_local() {
        let cause = "names an interface, which only a link-local address (fe80::/10) can";
        return Err(ParseError::new(cause, format!("remove %{zone}")));
    }
    if let Ok(index) = zone.parse() {
        return Ok(Endpoint::Address(
            SocketAddrV6::new(ip, port, 0, index).into(),
        ));
    }
    // Linux allows 15 bytes, and neither a slash nor a colon.
    let is_allowed = |byte: u8| byte.is_ascii_graphic() && !b"/:%[]".contains(&byte);
    if !(1..=15).contains(&zone.len()) || !zone.bytes().all(is_allowed) {
        let fix = "write it like [fe80::53%eth0]:53, with a name that `ip link` shows";
        return Err(ParseError::new("has no valid interface after the %", fix));
    }
    Ok(Endpoint::LinkLocal {
        ip,
        interface: zone.into(),
        port,
    })
}

/// Splits `[ADDRESS]:PORT`, `[ADDRESS]` or `ADDRESS`.
fn split_port(text: &str, default_port: u16) -> Option<(&str, u16)> {
    let Some(rest) = text.strip_prefix('[') else {
        return Some((text, default_port));
    };
    match rest.split_once(']')? {
        (address, "") => Some((address, default_port)),
        (address, port) => Some((address, parse_port(port.strip_prefix(':')?)?)),
    }
}

fn parse_host(text: &str, default_port: u16) -> Option<Endpoint> {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) => (host, parse_port(port)?),
        None => (text, default_port),
    };
    let host = host.parse::<Name>().ok()?.to_string();
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    let is_host =
        host.bytes().all(is_allowed) && host.bytes().any(|byte| byte.is_ascii_alphabetic());
    is_host.then_some(Endpoint::Host(host, port))
}

fn parse_port(text: &str) -> Option<u16> {
    text.parse().ok().filter(|port| *port != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_local_backend_keeps_its_zone() {
        for (text, stored) in [
            ("[fe80::53%eth0]:5301", "[fe80::53%eth0]:5301"),
            ("[FE80:0::53%Eth0.7]", "[fe80::53%Eth0.7]:853"),
            ("fe80::53%eth0", "[fe80::53%eth0]:853"),
            ("[fe80::53%2]:53", "[fe80::53%2]:53"),
            ("fe80::53%2", "[fe80::53%2]:853"),
            ("[fd00::53%2]:53", "[fd00::53%2]:53"),
        ] {
            let endpoint = Endpoint::parse(text, 853).unwrap();
            assert_eq!(endpoint.to_string(), stored);
            assert_eq!(stored.parse(), Ok(endpoint));
        }
    }

    #[test]
    fn a_zone_that_cannot_work_is_refused() {
        for (text, cause) in [
            ("fe80::53%", "no valid interface"),
            ("fe80::53%eth0:53", "no valid interface"),
            ("fe80::53%sixteen-bytes-xx", "no valid interface"),
            ("[fe80::53%eth0]:0", "not a backend"),
            ("[fe80::53%eth0", "not a backend"),
            ("192.0.2.1%eth0", "not a backend"),
            ("[fd00::53%eth0]:53", "only a link-local"),
        ] {
            let error = Endpoint::parse(text, 53).unwrap_err();
            assert!(error.cause.contains(cause), "{text}: {error}");
        }
    }
}
