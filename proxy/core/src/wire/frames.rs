//! The two-byte length prefix that streams put before each message.

use super::{get_u16, set_u16};

pub fn write_frame(out: &mut Vec<u8>, message: &[u8]) {
    out.extend_from_slice(&(message.len() as u16).to_be_bytes());
    out.extend_from_slice(message);
}

/// Appends a frame of what `write` appends.
#[inline]
pub fn write_frame_with(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend_from_slice(&[0, 0]);
    write(out);
    let length = (out.len() - start - 2) as u16;
    set_u16(out, start, length);
}

/// The whole messages at the start of `bytes`.
pub fn frames(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (frame, rest) = bytes.split_at_checked(frame_size(bytes)?)?;
        bytes = rest;
        Some(&frame[2..])
    })
}

fn frame_size(bytes: &[u8]) -> Option<usize> {
    (bytes.len() >= 2).then(|| 2 + usize::from(get_u16(bytes, 0)))
}

/// Cuts a stream into messages. It holds memory only while some bytes wait, so idle connections
/// cost nothing.
#[derive(Default)]
pub struct Deframer {
    held: Vec<u8>,
}

impl Deframer {
    /// Offers each whole message to `take`. One that it declines is held, with all that follows,
    /// for the next call.
    pub fn feed(&mut self, bytes: &[u8], take: impl FnMut(&[u8]) -> bool) {
        if self.held.is_empty() {
            let used = offer(bytes, take);
            self.held = bytes[used..].to_vec();
            return;
        }
        self.held.extend_from_slice(bytes);
        let used = offer(&self.held, take);
        if used > 0 {
            self.held = self.held[used..].to_vec();
        }
    }

    pub fn holds_message(&self) -> bool {
        frames(&self.held).next().is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }
}

/// Offers messages until `take` declines one, and gives how many bytes it took.
fn offer(bytes: &[u8], mut take: impl FnMut(&[u8]) -> bool) -> usize {
    let mut used = 0;
    for message in frames(bytes) {
        if !take(message) {
            break;
        }
        used += 2 + message.len();
    }
    used
}
