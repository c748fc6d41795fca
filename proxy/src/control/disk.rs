//! The state directory, on a real file system.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use namegate_core::state::{Disk, MODULES};
use rustix::fs::{CWD, FlockOperation, RenameFlags, flock, renameat_with};
use rustix::io::Errno;

use crate::error::FixableError;

/// Compiled code. It is only a cache, and may be deleted at any time.
const COMPILED: &str = "compiled";

#[derive(Clone)]
pub struct StateDir(PathBuf);

impl StateDir {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub(super) fn compiled_code(&self) -> PathBuf {
        self.0.join(COMPILED)
    }

    /// If it fails, policies are compiled at each start.
    pub(super) fn create_compiled_code(&self) {
        let _ = private_directory(&self.compiled_code());
    }

    /// Creates the directory if need be, and locks it. The lock lasts while any copy of the
    /// descriptor is open.
    pub fn lock(&self) -> anyhow::Result<File> {
        let path = self.0.display();
        private_directory(&self.0)
            .with_context(|| format!("cannot create the state directory {path}"))?;
        let directory = File::open(&self.0)
            .with_context(|| format!("cannot open the state directory {path}"))?;
        match flock(&directory, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => bail!(FixableError::new(
                format!("another namegate uses the state directory {path}"),
                "stop it first; only `namegate run --takeover` can start beside it",
            )),
            locked => locked
                .map(|()| directory)
                .with_context(|| format!("cannot lock the state directory {path}")),
        }
    }
}

fn private_directory(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
}

fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

impl Disk for StateDir {
    fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        unless_absent(fs::read(self.0.join(name)))
    }

    fn write(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        if name.starts_with(MODULES) {
            private_directory(&self.0.join(MODULES))?;
        }
        let mut file = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(self.0.join(name))?;
        file.write_all(bytes)?;
        file.set_len(bytes.len() as u64)
    }

    fn sync(&mut self, name: &str) -> io::Result<()> {
        File::open(self.0.join(name))?.sync_all()
    }

    fn sync_names(&mut self) -> io::Result<()> {
        unless_absent(self.sync(MODULES))?;
        self.sync(".")
    }

    fn swap(&mut self, from: &str, to: &str) -> io::Result<()> {
        let from = self.0.join(from);
        let to = self.0.join(to);
        match renameat_with(CWD, &from, CWD, &to, RenameFlags::EXCHANGE) {
            Err(Errno::NOENT | Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => fs::rename(from, to),
            exchanged => Ok(exchanged?),
        }
    }

    fn remove(&mut self, name: &str) -> io::Result<()> {
        unless_absent(fs::remove_file(self.0.join(name))).map(|_| ())
    }

    fn list_modules(&self) -> io::Result<Vec<String>> {
        let entries = unless_absent(fs::read_dir(self.0.join(MODULES)))?
            .into_iter()
            .flatten();
        entries
            .map(|entry| Ok(format!("{MODULES}/{}", entry?.file_name().display())))
            .collect()
    }
}
