//! The state directory, on a real file system.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use namegate_core::state::{Disk, HISTORY, MODULES};
use rustix::fs::{
    CWD, FallocateFlags, FlockOperation, RenameFlags, fallocate, flock, renameat_with,
};
use rustix::io::Errno;

use crate::error::FixableError;

/// Compiled code. It is only a cache, and may be deleted at any time.
const COMPILED: &str = "compiled";
const SYNC_THREADS: usize = 16;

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

    /// The path of a file that is about to be made, whose folder may not be there yet.
    fn new_path(&self, name: &str) -> io::Result<PathBuf> {
        if let Some((folder, _)) = name.split_once('/') {
            private_directory(&self.0.join(folder))?;
        }
        Ok(self.0.join(name))
    }

    fn open(&self, name: &str, options: &mut OpenOptions) -> io::Result<File> {
        options.create(true).mode(0o600).open(self.new_path(name)?)
    }

    /// Creates the directory if need be, and locks it. The lock lasts while any copy of the
    /// descriptor is open.
    pub fn lock(&self) -> anyhow::Result<File> {
        let path = self.0.display();
        private_directory(&self.0)
            .with_context(|| format!("cannot create the state directory {path}"))?;
        let directory = File::open(&self.0)
            .with_context(|| format!("cannot open the state directory {path}"))?;
        let try_lock = || flock(&directory, FlockOperation::NonBlockingLockExclusive);
        // If the last process was killed as it started a compiler, that child has the lock until
        // its `exec`.
        let deadline = Instant::now() + Duration::from_secs(1);
        while try_lock() == Err(Errno::WOULDBLOCK) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
        match try_lock() {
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

    fn has(&self, name: &str) -> bool {
        self.0.join(name).exists()
    }

    fn write(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let mut file = self.open(name, OpenOptions::new().write(true))?;
        file.write_all(bytes)?;
        file.set_len(bytes.len() as u64)
    }

    fn append(&mut self, name: &str, bytes: &[u8]) -> io::Result<usize> {
        let mut file = self.open(name, OpenOptions::new().append(true))?;
        let size = file.metadata()?.len();
        if let Err(error) = file.write_all(bytes) {
            // A part would only take space that is short.
            let _ = file.set_len(size);
            return Err(error);
        }
        Ok(size as usize + bytes.len())
    }

    fn allocate(&mut self, name: &str, size: usize) -> io::Result<()> {
        let mut file = self.open(name, OpenOptions::new().append(true))?;
        match fallocate(&file, FallocateFlags::empty(), 0, size as u64) {
            Err(Errno::NOSYS | Errno::NOTSUP) => {
                let missing = (size as u64).saturating_sub(file.metadata()?.len());
                io::copy(&mut io::repeat(b' ').take(missing), &mut file)?;
            }
            allocated => allocated?,
        }
        file.sync_all()
    }

    fn link(&mut self, from: &str, to: &str) -> io::Result<()> {
        let (source, target) = (self.0.join(from), self.new_path(to)?);
        match fs::hard_link(&source, &target) {
            // Some file systems have no links.
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                fs::copy(source, target)?;
                self.sync(to)
            }
            linked => linked,
        }
    }

    fn sync(&mut self, name: &str) -> io::Result<()> {
        File::open(self.0.join(name))?.sync_all()
    }

    /// A file system commits the syncs that wait together in one go.
    fn sync_each(&mut self, names: &[String]) -> io::Result<()> {
        let sync = |names: &[String]| {
            let mut directory = self.clone();
            names.iter().try_for_each(|name| directory.sync(name))
        };
        if names.len() < SYNC_THREADS {
            return sync(names);
        }
        std::thread::scope(|scope| {
            let mut threads = Vec::new();
            for share in names.chunks(names.len().div_ceil(SYNC_THREADS)) {
                threads.push(std::thread::Builder::new().spawn_scoped(scope, || sync(share))?);
            }
            let mut results = threads.into_iter().map(|thread| thread.join());
            results.try_for_each(|result| result.expect("a panic ends the process"))
        })
    }

    fn sync_names(&mut self) -> io::Result<()> {
        unless_absent(self.sync(MODULES))?;
        unless_absent(self.sync(HISTORY))?;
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

    fn list_history(&self) -> io::Result<Vec<(String, usize)>> {
        let mut files = Vec::new();
        for entry in unless_absent(fs::read_dir(self.0.join(HISTORY)))?
            .into_iter()
            .flatten()
        {
            let entry = entry?;
            let name = format!("{HISTORY}/{}", entry.file_name().display());
            files.push((name, entry.metadata()?.len() as usize));
        }
        Ok(files)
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
