//! Where on its server a DoH backend takes queries.

use std::fmt;
use std::str::FromStr;

use crate::diagnostic::ParseError;
use crate::document::read_by_parsing;

const MAX_BYTES: usize = 256;

/// It is valid in a URL as it stands.
#[derive(Clone, Eq, Hash, PartialEq)]
pub struct HttpPath(Box<str>);

impl Default for HttpPath {
    fn default() -> Self {
        Self("/dns-query".into())
    }
}

impl FromStr for HttpPath {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let is_allowed =
            |byte: u8| byte.is_ascii_alphanumeric() || b"/-._~%!$&'()*+,;=:@?".contains(&byte);
        if text.starts_with('/') && text.len() <= MAX_BYTES && text.bytes().all(is_allowed) {
            return Ok(Self(text.into()));
        }
        let fix = "write it like \"/dns-query\", in at most 256 bytes and without {?dns}";
        Err(ParseError::new("is not the path of a URL", fix))
    }
}

impl fmt::Display for HttpPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

crate::as_text!(HttpPath, "The path of a URL, such as /dns-query.");

read_by_parsing!(HttpPath);

#[cfg(test)]
mod tests {
    use crate::rules::{NoFiles, ParsedRules};

    fn read(keys: &str) -> ParsedRules {
        let text = format!("[pools]\na = {{ {keys} }}\n[tenants]\n[end]");
        ParsedRules::read("rules.toml", &text, &mut NoFiles).unwrap()
    }

    #[test]
    fn the_default_port_and_path_may_be_written_or_not() {
        let json = |keys| read(keys).rules.canonical_json();
        assert_eq!(
            json("transport = 'https', backends = ['dns.test']"),
            json("transport = 'https', backends = ['dns.test:443'], path = '/dns-query'"),
        );
    }

    #[test]
    fn a_url_in_the_wrong_place_is_one_error_with_a_fix() {
        let https = "transport = 'https', backends = ['dns.test']";
        for (keys, fix) in [
            ("backends = ['https://dns.test/q']", "transport = \"https\""),
            (
                "backends = ['dns.test'], path = '/q'",
                "transport = \"https\"",
            ),
            (&format!("{https}, path = 'dns-query'"), "/dns-query"),
            (&format!("{https}, path = '/q{{?dns}}'"), "without {?dns}"),
        ] {
            let errors = read(keys).diagnostics;
            assert_eq!(errors.len(), 1, "{keys}: {errors:?}");
            assert!(errors[0].fix.contains(fix), "{errors:?}");
        }
    }
}
