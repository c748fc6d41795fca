//! Reading files that users name.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use namegate_core::diagnostic::Diagnostic;
use namegate_core::reconcile::{self, FileStamp, FileSystem};

/// Reads a whole file, but refuses one over `limit` bytes without reading it all.
pub fn read_limited(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let too_large = || io::Error::other(format!("it is over {} KiB", limit >> 10));
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    if size > limit as u64 {
        return Err(too_large());
    }
    // A pipe, or a file that is growing, holds more than its size says.
    let mut bytes = Vec::with_capacity(size as usize + 1);
    file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit {
        return Err(too_large());
    }
    Ok(bytes)
}

/// The text of a file that a user wrote.
pub fn read_text(path: &Path) -> Result<String, Vec<Diagnostic>> {
    reconcile::read_text(&LocalFiles, path)
}

/// This machine's file system.
pub struct LocalFiles;

impl FileSystem for LocalFiles {
    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        read_limited(path, limit)
    }

    fn stamp(&self, path: &Path) -> Option<FileStamp> {
        let metadata = std::fs::metadata(path).ok()?;
        Some(FileStamp {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.size(),
            changed_at: (metadata.ctime(), metadata.ctime_nsec()),
        })
    }
}
