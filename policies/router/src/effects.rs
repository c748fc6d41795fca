//! What a rule may attach to a query.

use namegate_policy::{Tags, host};
use serde::Deserialize;

/// Cookies, keepalive and padding (RFC 7873, 7828, 7830).
const HOP_BY_HOP: std::ops::RangeInclusive<u16> = 10..=12;
pub const CLIENT_SUBNET: u16 = 8;

pub enum Effect {
    SkipCache,
    SetTags(Tags),
    QueryOption(OptionEdit),
    ReplyOption(OptionEdit),
    ExtendedError(ExtendedError),
}

impl Effect {
    #[inline(never)]
    pub fn apply(&self) {
        let is_set = match self {
            Self::SkipCache => return host::skip_cache(),
            Self::SetTags(tags) => tags.set(),
            Self::QueryOption(edit) => host::set_query_option(edit.code, edit.data.as_deref()),
            Self::ReplyOption(edit) => host::set_reply_option(edit.code, edit.data.as_deref()),
            Self::ExtendedError(error) => host::set_extended_error(error.code, &error.text),
        };
        if !is_set {
            host::metric_add("not_set", 1);
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExtendedError {
    code: u16,
    #[serde(default)]
    text: String,
}

#[derive(Deserialize)]
#[serde(try_from = "WrittenOption")]
pub struct OptionEdit {
    pub code: u16,
    /// `None` removes the option.
    data: Option<Vec<u8>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenOption {
    code: u16,
    text: Option<String>,
    hex: Option<String>,
    #[serde(default)]
    remove: bool,
}

impl TryFrom<WrittenOption> for OptionEdit {
    type Error = &'static str;

    fn try_from(written: WrittenOption) -> Result<Self, Self::Error> {
        if HOP_BY_HOP.contains(&written.code) {
            return Err("cookies, keepalive and padding stop at the proxy; remove this option");
        }
        let data = match (written.text, written.hex, written.remove) {
            (Some(text), None, false) => Some(text.into_bytes()),
            (None, Some(hex), false) => {
                Some(from_hex(&hex).ok_or("`hex` is not pairs of digits; write it like \"00ff\"")?)
            }
            (None, None, true) => None,
            _ => return Err("it does not say what to do; give one of `text`, `hex` and `remove`"),
        };
        Ok(Self {
            code: written.code,
            data,
        })
    }
}

fn from_hex(text: &str) -> Option<Vec<u8>> {
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let (pairs, []) = text.as_bytes().as_chunks() else {
        return None;
    };
    let byte = |&[high, low]: &[u8; 2]| Some((digit(high)? << 4 | digit(low)?) as u8);
    pairs.iter().map(byte).collect()
}
