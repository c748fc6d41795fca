//! What the reconciler needs from the process around it.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use super::request::Author;
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::state::Report;

/// Differs whenever the file at a path was changed or replaced.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct FileStamp {
    pub device: u64,
    pub inode: u64,
    pub size: u64,
    /// Seconds and nanoseconds.
    pub changed_at: (i64, i64),
}

/// The files that users write.
pub trait FileSystem {
    /// Fails if the file is over `limit` bytes.
    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>>;
    /// Gives nothing if there is no such file.
    fn stamp(&self, path: &Path) -> Option<FileStamp>;
}

pub trait Environment {
    fn files(&self) -> &dyn FileSystem;
    /// A file that was uploaded ahead of an apply.
    fn upload(&self, digest: &Digest) -> Option<Arc<[u8]>>;
    /// The state directory holds this file now.
    fn forget_upload(&mut self, digest: &Digest);
    /// Only for showing when something happened. No decision depends on it.
    fn wall_time(&self) -> SystemTime;
    /// The same, as RFC 3339 in UTC.
    fn timestamp(&self) -> String;
    fn log(&mut self, event: Event<'_>);
}

/// Something that an operator should hear of.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// A change was tried. Dry runs are left out.
    Attempted {
        source: &'a str,
        author: &'a Author,
        is_retry: bool,
        report: &'a Report,
    },
    /// The rule file names this path, which is gone. The retained copy serves.
    NamedFileMissing(&'a str),
    /// The rules in service lack a key, an address or a policy.
    ResourceMissing(&'a Diagnostic),
}
