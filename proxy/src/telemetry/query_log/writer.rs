//! The thread that writes one log, so that only it waits for a slow disk or reader.

use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

use super::queue::{Batch, Queue, Request};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// Small batches are joined up to this size for one write.
const WRITE_BYTES: usize = 64 << 10;

/// Where a log goes, as its settings say.
pub(super) trait Destination: Send + 'static {
    const NAME: &str;
    /// How much may wait for the writer, which may hold as much again.
    const QUEUE_BYTES: usize;

    fn open(&self) -> io::Result<Stream>;

    /// What ends a stream.
    fn trailer(&self) -> Vec<u8> {
        Vec::new()
    }
}

pub(super) struct Stream {
    pub out: Box<dyn Write>,
    /// Its path, and the file that was there.
    file: Option<(PathBuf, Metadata)>,
}

impl Stream {
    pub fn of_socket(socket: UnixStream) -> Self {
        Self {
            out: Box::new(socket),
            file: None,
        }
    }

    pub fn of_file(path: &Path, options: &OpenOptions) -> io::Result<Self> {
        let file = open_without_waiting(path, options).map_err(|error| {
            io::Error::new(error.kind(), format!("{}: {error}", path.display()))
        })?;
        Ok(Self {
            file: Some((path.into(), file.metadata()?)),
            out: Box::new(file),
        })
    }

    /// Whether its file has been moved or removed.
    fn is_rotated(&self) -> bool {
        let Some((path, opened)) = &self.file else {
            return false;
        };
        let is_same = |now: Metadata| (now.dev(), now.ino()) == (opened.dev(), opened.ino());
        !path.metadata().is_ok_and(is_same)
    }
}

/// Opening a named pipe would wait for its reader, even after the path has been given to another
/// file. This fails instead, and is tried again. Writes still wait.
fn open_without_waiting(path: &Path, options: &OpenOptions) -> io::Result<File> {
    let mut options = options.clone();
    options.custom_flags(OFlags::NONBLOCK.bits() as i32);
    let file = options.open(path)?;
    fcntl_setfl(&file, fcntl_getfl(&file)? - OFlags::NONBLOCK)?;
    Ok(file)
}

pub(super) struct Writer {
    pub queue: Arc<Queue>,
    thread: JoinHandle<()>,
}

impl Writer {
    pub fn start<D: Destination>(destination: D) -> io::Result<Self> {
        let queue = Arc::new(Queue::new(D::NAME, D::QUEUE_BYTES));
        let for_thread = queue.clone();
        let thread = std::thread::Builder::new()
            .name(D::NAME.into())
            .spawn(move || write_until_stopped(&destination, &for_thread))?;
        Ok(Self { queue, thread })
    }

    pub fn has_stopped(&self) -> bool {
        self.thread.is_finished()
    }
}

fn write_until_stopped<D: Destination>(destination: &D, queue: &Queue) {
    let mut warned_at = None;
    loop {
        match write_stream(destination, queue) {
            Ok(Request::Stop) => return,
            Ok(Request::Reopen) => {}
            Err(error) => {
                // One warning is enough until something has been written again.
                let written = Some(queue.written.load(Relaxed));
                if warned_at != written {
                    tracing::warn!(%error, "{} cannot be written; trying again each second", D::NAME);
                    warned_at = written;
                }
                std::thread::sleep(RETRY_INTERVAL);
            }
        }
    }
}

/// Gives the request that ended the stream.
fn write_stream(destination: &impl Destination, queue: &Queue) -> io::Result<Request> {
    let mut stream = destination.open()?;
    loop {
        let (batches, request) = queue.take();
        let written = write_batches(&mut stream, &batches, queue);
        if request == Some(Request::Stop) && written.is_err() {
            return Ok(Request::Stop);
        }
        written?;
        if let Some(request) = request
            && (request == Request::Stop || stream.is_rotated())
        {
            stream.out.write_all(&destination.trailer())?;
            return Ok(request);
        }
    }
}

/// Each write holds whole entries. After an error, all that is left counts as dropped.
fn write_batches(stream: &mut Stream, batches: &[Batch], queue: &Queue) -> io::Result<()> {
    let mut left: u64 = batches.iter().map(|batch| batch.entries).sum();
    let mut joined = Batch::default();
    for batch in batches {
        joined.bytes.extend_from_slice(&batch.bytes);
        joined.entries += batch.entries;
        if joined.bytes.len() < WRITE_BYTES && joined.entries < left {
            continue;
        }
        if let Err(error) = stream.out.write_all(&joined.bytes) {
            queue.dropped.fetch_add(left, Relaxed);
            return Err(error);
        }
        queue.written.fetch_add(joined.entries, Relaxed);
        left -= joined.entries;
        joined = Batch::default();
    }
    Ok(())
}
