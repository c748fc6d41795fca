//! Where a backend is, as the rules write it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use crate::diagnostic::ParseError;
use crate::name::Name;

#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
pub enum Endpoint {
    Address(SocketAddr),
    Host(String, u16),
}

impl Endpoint {
    pub fn parse(text: &str, default_port: u16) -> Result<Self, ParseError> {
        let endpoint = match parse_address(text, default_port) {
            Some(address) if address.port() == 0 || address.ip().is_unspecified() => None,
            Some(address) => Some(Self::Address(address)),
            None => parse_host(text, default_port),
        };
        let fix = "write it like 192.0.2.1:53, [fd00::1]:53 or dns.example:53";
        endpoint.ok_or_else(|| ParseError::new("is not a backend", fix))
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
        }
    }
}

crate::as_text!(
    Endpoint,
    "An address or a host name, with a port unless it is 53 (853 for TLS)."
);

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
