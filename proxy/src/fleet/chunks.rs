//! Data as chunks that are named by their SHA-256.
//!
//! The content decides where a chunk ends, so an edit changes only the chunks around it. The list of
//! the chunks' names is cut up in the same way, until one chunk is left.

use bytes::Bytes;
use fastcdc::v2020::FastCDC;
use hashbrown::HashMap;
use namegate_core::digest::Digest;
use serde::{Deserialize, Serialize};

/// Small chunks make a change cheap, and large ones keep their number down.
const SMALL_CHUNK_BYTES: usize = 8 << 10;
const LARGE_CHUNK_BYTES: usize = 64 << 10;
const LARGE_DATA_BYTES: usize = 4 << 20;
pub const MAX_CHUNK_BYTES: usize = 4 * LARGE_CHUNK_BYTES;

/// Leads to some data, and fixes every byte of it.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub struct Blob {
    pub root: Digest,
    /// How many lists of names stand between the root and the data.
    pub depth: u8,
}

#[derive(Clone, Default)]
pub struct Chunks(pub HashMap<Digest, Bytes>);

impl Chunks {
    pub fn add(&mut self, mut data: Bytes) -> Blob {
        let mut depth = 0;
        loop {
            let mut names = Vec::new();
            for chunk in cut(&data) {
                let name = Digest::of(&chunk);
                self.0.insert(name, chunk);
                names.push(name);
            }
            if let [root] = names[..] {
                return Blob { root, depth };
            }
            data = names.iter().flat_map(|name| name.0).collect();
            depth += 1;
        }
    }

    pub fn add_json(&mut self, value: &impl Serialize) -> Blob {
        self.add(serde_json::to_vec(value).expect("plain JSON").into())
    }

    /// Gives nothing if one is absent, or they come to over `limit` bytes.
    pub fn join(&self, names: &[Digest], limit: usize) -> Option<Vec<u8>> {
        let mut data = Vec::new();
        for name in names {
            data.extend_from_slice(self.0.get(name)?);
            if data.len() > limit {
                return None;
            }
        }
        Some(data)
    }
}

pub fn names_in(list: &[u8]) -> Vec<Digest> {
    list.as_chunks().0.iter().copied().map(Digest).collect()
}

fn cut(data: &Bytes) -> Vec<Bytes> {
    if data.len() <= SMALL_CHUNK_BYTES {
        return vec![data.clone()];
    }
    let average = if data.len() < LARGE_DATA_BYTES {
        SMALL_CHUNK_BYTES
    } else {
        LARGE_CHUNK_BYTES
    };
    FastCDC::new(data, average / 4, average, average * 4)
        .map(|chunk| data.slice(chunk.offset..chunk.offset + chunk.length))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(count: usize) -> String {
        let line = |number| format!("host-{number}.example {}\n", number * 7919 % 1000);
        (0..count).map(line).collect()
    }

    fn read(chunks: &Chunks, blob: Blob) -> Vec<u8> {
        let mut data = chunks.0[&blob.root].to_vec();
        for _ in 0..blob.depth {
            data = chunks.join(&names_in(&data), usize::MAX).unwrap();
        }
        data
    }

    #[test]
    fn data_of_any_size_comes_back_whole_from_chunks_within_the_limit() {
        for (data, depth) in [
            (String::new(), 0),
            (lines(10), 0),
            (lines(10_000), 1),
            ("\0".repeat(5 << 20), 1),
        ] {
            let mut chunks = Chunks::default();
            let blob = chunks.add(data.clone().into());
            assert_eq!(blob.depth, depth);
            assert!(read(&chunks, blob) == data.as_bytes());
            assert!(chunks.0.values().all(|it| it.len() <= MAX_CHUNK_BYTES));
        }
    }

    #[test]
    fn an_insertion_changes_only_the_chunks_around_it() {
        let before = lines(150_000);
        let after = before.replace("host-500.", "another\nhost-500.");
        let mut chunks = Chunks::default();
        chunks.add(before.into());
        let size = |chunks: &Chunks| chunks.0.values().map(Bytes::len).sum::<usize>();
        let size_before = size(&chunks);
        let blob = chunks.add(after.clone().into());
        assert!(read(&chunks, blob) == after.as_bytes());
        assert!(size(&chunks) - size_before < size_before / 50);
    }

    #[test]
    fn joining_stops_at_the_limit() {
        let mut chunks = Chunks::default();
        let name = chunks.add("four".into()).root;
        assert_eq!(chunks.join(&[name; 2], 8).unwrap(), b"fourfour");
        assert_eq!(chunks.join(&[name; 3], 8), None);
    }
}
