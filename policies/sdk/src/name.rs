//! Names as the contract writes them: lower case, with no final dot, and the root as ".".

const MAX_LABEL_BYTES: usize = 63;
const MAX_NAME_BYTES: usize = 255;

/// Whether `name` is `zone` or lies below it.
#[inline(always)]
pub fn is_within(name: &str, zone: &str) -> bool {
    let zone = zone.as_bytes();
    if matches!(zone, [b'.']) {
        return true;
    }
    let Some(at) = name.len().checked_sub(zone.len()) else {
        return false;
    };
    let (below, tail) = name.as_bytes().split_at(at);
    matches!(below, [] | [.., b'.']) && is_same(tail, zone)
}

/// The name at the start of a record's data, and the bytes after it.
pub fn read(data: &[u8]) -> Option<(String, &[u8])> {
    let mut text = Vec::with_capacity(data.len().min(MAX_NAME_BYTES));
    let mut rest = data;
    loop {
        let (&length, after) = rest.split_first()?;
        let (label, after) = after.split_at_checked(length.into())?;
        rest = after;
        if label.is_empty() {
            break;
        }
        if !text.is_empty() {
            text.push(b'.');
        }
        write_label(label, &mut text);
    }
    if text.is_empty() {
        text.push(b'.');
    }
    Some((String::from_utf8(text).ok()?, rest))
}

/// The form that a name has in a record's data. `None` if it is not a name, or is over 255 bytes.
pub fn to_wire(name: &str) -> Option<Vec<u8>> {
    let mut wire = Vec::with_capacity(name.len() + 2);
    if name != "." {
        for label in name.as_bytes().split(|byte| *byte == b'.') {
            let start = wire.len();
            wire.push(0);
            unescape(label, &mut wire)?;
            let length = wire.len() - start - 1;
            if !(1..=MAX_LABEL_BYTES).contains(&length) {
                return None;
            }
            wire[start] = length as u8;
        }
    }
    wire.push(0);
    (wire.len() <= MAX_NAME_BYTES).then_some(wire)
}

fn write_label(label: &[u8], text: &mut Vec<u8>) {
    // Nearly every label can be copied whole, which costs far less fuel.
    if label
        .iter()
        .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    {
        text.extend_from_slice(label);
        return;
    }
    for &byte in label {
        if byte.is_ascii_graphic() && byte != b'.' && byte != b'\\' {
            text.push(byte.to_ascii_lowercase());
        } else {
            text.extend_from_slice(format!("\\{byte:03}").as_bytes());
        }
    }
}

fn unescape(mut label: &[u8], wire: &mut Vec<u8>) -> Option<()> {
    while let Some(at) = label.iter().position(|byte| *byte == b'\\') {
        let digits = label.get(at + 1..at + 4)?;
        wire.extend_from_slice(&label[..at]);
        wire.push(str::from_utf8(digits).ok()?.parse().ok()?);
        label = &label[at + 4..];
    }
    wire.extend_from_slice(label);
    Some(())
}

/// For texts of one length. WebAssembly's `memcmp` takes a byte at a time, and each costs fuel.
#[inline]
fn is_same(a: &[u8], b: &[u8]) -> bool {
    let word = |bytes: &[u8; 8]| u64::from_ne_bytes(*bytes);
    match (a.last_chunk(), b.last_chunk()) {
        (Some(end_a), Some(end_b)) => {
            word(end_a) == word(end_b)
                && a.as_chunks()
                    .0
                    .iter()
                    .zip(b.as_chunks().0)
                    .all(|(a, b)| word(a) == word(b))
        }
        _ => a == b,
    }
}
