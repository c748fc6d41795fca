//! Lets a compile go on after its caller has stopped waiting. Otherwise a module that takes longer
//! than the gaps between other changes would never be done.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, thread};

use hashbrown::{HashMap, HashSet};
use namegate_core::digest::Digest;

use crate::LoadError;

/// How many may run with nobody waiting for them. Each may take 2 GiB.
const MAX_UNATTENDED: usize = 2;
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

type Code = Result<Vec<u8>, LoadError>;

/// The compiles that were left running, by module.
#[derive(Default)]
pub(crate) struct Background(Mutex<HashMap<Digest, Running>>);

/// Dropping it ends the compile.
struct Running {
    result: mpsc::Receiver<Code>,
    thread: thread::JoinHandle<()>,
    is_wanted: Arc<AtomicBool>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.is_wanted.store(false, Relaxed);
    }
}

impl Background {
    /// Waits for `compile` while `keep_going` says so. If this module was left running before, it
    /// waits for that instead. Fails if there is no thread to be had.
    pub fn run(
        &self,
        module: Digest,
        compile: impl FnOnce(&dyn Fn() -> bool) -> Code + Send + 'static,
        keep_going: &dyn Fn() -> bool,
    ) -> io::Result<Code> {
        let earlier = self.lock().remove(&module);
        let running = match earlier {
            Some(running) => running,
            None => Running::start(compile)?,
        };
        loop {
            match running.result.recv_timeout(CHECK_INTERVAL) {
                Ok(code) => return Ok(code),
                Err(RecvTimeoutError::Disconnected) => return Err(io::ErrorKind::BrokenPipe.into()),
                Err(RecvTimeoutError::Timeout) if keep_going() => {}
                Err(RecvTimeoutError::Timeout) => break,
            }
        }
        let mut left = self.lock();
        if left.values().filter(|it| !it.thread.is_finished()).count() < MAX_UNATTENDED {
            left.insert(module, running);
        }
        Ok(Err(LoadError::Interrupted))
    }

    pub fn keep_only(&self, modules: &HashSet<Digest>) {
        self.lock().retain(|module, _| modules.contains(module));
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Digest, Running>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Running {
    fn start(compile: impl FnOnce(&dyn Fn() -> bool) -> Code + Send + 'static) -> io::Result<Self> {
        let (sender, result) = mpsc::channel();
        let is_wanted = Arc::new(AtomicBool::new(true));
        let seen = is_wanted.clone();
        let thread = thread::Builder::new().spawn(move || {
            let _ = sender.send(compile(&|| seen.load(Relaxed)));
        })?;
        Ok(Self {
            result,
            thread,
            is_wanted,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interrupted_compile_is_taken_up_again_until_it_is_no_longer_wanted() {
        let background = Background::default();
        let module = Digest::of(b"slow");
        let (finish, finished) = mpsc::channel();
        let slow = move |_: &dyn Fn() -> bool| Ok(finished.recv().unwrap());
        let first = background.run(module, slow, &|| false).unwrap();
        assert!(matches!(first, Err(LoadError::Interrupted)));
        finish.send(b"first".to_vec()).unwrap();
        let second = background.run(module, |_| Ok(b"second".into()), &|| true);
        assert_eq!(second.unwrap().unwrap(), b"first");

        let (end, ended) = mpsc::channel();
        let endless = move |is_wanted: &dyn Fn() -> bool| {
            while is_wanted() {
                thread::yield_now();
            }
            end.send(()).unwrap();
            Err(LoadError::Interrupted)
        };
        background.run(module, endless, &|| false).unwrap().ok();
        assert!(ended.try_recv().is_err());
        background.keep_only(&HashSet::new());
        ended.recv_timeout(Duration::from_secs(30)).unwrap();
    }
}
