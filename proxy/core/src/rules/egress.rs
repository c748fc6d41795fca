//! Where a pool's packets leave from.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::diagnostic::ParseError;
use crate::document::read_by_parsing;

/// Linux's limit.
const MAX_INTERFACE_BYTES: usize = 15;

/// A pool's `source`, `interface` and `mark`. With none of them, the system chooses the route.
#[derive(Clone, Debug, Default, Deserialize, Eq, Hash, JsonSchema, PartialEq, Serialize)]
pub struct Egress {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interface: Option<InterfaceName>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mark: Option<u32>,
}

impl Egress {
    /// A source address reaches only its own family.
    pub fn can_reach(&self, address: IpAddr) -> bool {
        self.source
            .is_none_or(|source| source.is_ipv4() == address.is_ipv4())
    }

    /// `subject`, and then each key that is set, like `192.0.2.1:53 interface=acme0 mark=7`.
    pub fn describe(&self, subject: impl fmt::Display) -> String {
        let mut text = subject.to_string();
        if let Some(source) = self.source {
            text += &format!(" source={source}");
        }
        if let Some(interface) = &self.interface {
            text += &format!(" interface={interface}");
        }
        if let Some(mark) = self.mark {
            text += &format!(" mark={mark}");
        }
        text
    }
}

/// An address that a packet may come from.
#[derive(Clone, Copy, Eq, PartialEq)]
pub struct SourceAddress(pub(super) IpAddr);

impl FromStr for SourceAddress {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let is_unicast = |ip: &IpAddr| {
            !ip.is_unspecified() && !ip.is_multicast() && *ip != IpAddr::from([255; 4])
        };
        let address = text.parse().ok().map(|ip: IpAddr| ip.to_canonical());
        address.filter(is_unicast).map(Self).ok_or_else(|| {
            let fix = "write one of this host's addresses with no port, like \"192.0.2.7\"";
            ParseError::new("is not an address to send from", fix)
        })
    }
}

impl fmt::Display for SourceAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

crate::as_text!(SourceAddress, "An address of this host, with no port.");

read_by_parsing!(SourceAddress);

/// It is safe to print, and to use in a metric's label.
#[derive(Clone, Eq, Hash, PartialEq)]
pub struct InterfaceName(String);

impl InterfaceName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for InterfaceName {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.+@".contains(&byte);
        if (1..=MAX_INTERFACE_BYTES).contains(&text.len()) && text.bytes().all(is_allowed) {
            return Ok(Self(text.into()));
        }
        let fix = "use 1 to 15 ASCII letters, digits and the marks - _ . + @";
        Err(ParseError::new("is not the name of an interface", fix))
    }
}

impl fmt::Display for InterfaceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

crate::as_text!(InterfaceName, "The name of a network interface.");

read_by_parsing!(InterfaceName);

#[cfg(test)]
mod tests {
    use crate::rules::{NoFiles, ParsedRules};

    fn read(pools: &str) -> ParsedRules {
        let text = format!("[pools]\n{pools}\n[tenants]\n[end]");
        ParsedRules::read("rules.toml", &text, &mut NoFiles).unwrap()
    }

    fn pool(name: &str, keys: &str) -> String {
        format!("{name} = {{ backends = ['192.0.2.1'], {keys} }}\n")
    }

    #[test]
    fn a_bad_value_is_one_error_on_its_line() {
        for (keys, cause) in [
            ("source = 'fd00::1'", "cannot reach 192.0.2.1:53"),
            ("source = '0.0.0.0'", "not an address to send from"),
            ("source = '224.0.0.1'", "not an address to send from"),
            ("source = '10.0.0.1:53'", "not an address to send from"),
            ("interface = ''", "not the name of an interface"),
            (
                "interface = 'sixteen-bytes-xx'",
                "not the name of an interface",
            ),
            ("interface = 'a mark=1'", "not the name of an interface"),
            ("mark = -1", "mark"),
            ("mark = 4294967296", "mark"),
        ] {
            let errors = read(&pool("a", keys)).diagnostics;
            assert_eq!(errors.len(), 1, "{keys}: {errors:?}");
            assert_eq!(errors[0].line, 2);
            assert!(errors[0].cause.contains(cause), "{errors:?}");
        }
    }

    #[test]
    fn a_link_local_backend_must_suit_the_source_and_the_interface() {
        for (key, errors) in [
            ("interface = 'a0'", 0),
            ("interface = 'b0'", 1),
            ("source = '10.0.0.1'", 1),
        ] {
            let pools = format!("a = {{ backends = ['[fe80::1%a0]:53'], {key} }}");
            assert_eq!(read(&pools).diagnostics.len(), errors, "{key}");
        }
    }

    #[test]
    fn only_what_is_set_is_in_the_digest_and_it_reads_back() {
        let json = |keys| read(&pool("a", keys)).rules.canonical_json();
        assert_eq!(json("mark = 0"), json("cache = false"));
        let all = json("source = '::ffff:10.0.0.1', interface = 'a0', mark = 7");
        let text = String::from_utf8(all.clone()).unwrap();
        assert!(text.contains(r#""source":"10.0.0.1","interface":"a0","mark":7"#));
        let again = ParsedRules::read("rules", &text, &mut NoFiles).unwrap();
        assert_eq!(again.rules.canonical_json(), all);
    }
}
