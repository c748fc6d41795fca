//! Reading files that users name.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Reads a whole file, but refuses one over `limit` bytes without reading it all.
pub fn read_limited(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let too_large = || io::Error::other(format!("it is over {} KiB", limit >> 10));
    let size = usize::try_from(file.metadata()?.len())
        .ok()
        .filter(|size| *size <= limit)
        .ok_or_else(too_large)?;
    let mut bytes = Vec::with_capacity(size + 1);
    file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit {
        Err(too_large())
    } else {
        Ok(bytes)
    }
}
