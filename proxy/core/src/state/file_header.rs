//! The wrapping of a state file: `namegate-KIND FORMAT LENGTH SHA256`, a newline, then the payload.
//!
//! The header has one spelling and the checksum covers all the rest, so no cut or changed byte goes
//! unnoticed.

use crate::digest::Digest;

pub const FORMAT: u32 = 1;

fn header(kind: &str, payload: &[u8]) -> String {
    header_for(kind, payload.len(), Digest::of(payload))
}

pub(super) fn header_for(kind: &str, length: usize, checksum: Digest) -> String {
    format!("namegate-{kind} {FORMAT} {length:012} {}\n", checksum.hex())
}

pub fn add_header(kind: &str, payload: &[u8]) -> Vec<u8> {
    [header(kind, payload).as_bytes(), payload].concat()
}

/// Fails with what is wrong, in words that follow the file's name.
pub fn check_header<'a>(kind: &str, file: &'a [u8]) -> Result<&'a [u8], String> {
    if file.is_empty() {
        return Err("is empty".into());
    }
    let end = file
        .iter()
        .take(256)
        .position(|byte| *byte == b'\n')
        .ok_or("is cut short, or is not namegate's")?;
    let (written, payload) = file.split_at(end + 1);
    if written == header(kind, payload).as_bytes() {
        return Ok(payload);
    }
    let written = String::from_utf8_lossy(written);
    let number = |position| {
        written
            .split(' ')
            .nth(position)
            .and_then(|word: &str| word.parse::<usize>().ok())
    };
    Err(match (number(1), number(2)) {
        (Some(format), _) if format > FORMAT as usize => {
            format!("has format {format}, from a newer namegate; this one reads format {FORMAT}")
        }
        (_, Some(length)) if length > payload.len() => {
            format!("is cut short: it holds {} of {length} bytes", payload.len())
        }
        _ => "was altered: it does not match its checksum".into(),
    })
}
