//! A disk that fails on demand, and knows what a power cut would leave of it.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use namegate_core::state::{Disk, HISTORY, MODULES};

/// Clones are the same disk.
#[derive(Clone, Default)]
pub struct SimulatedDisk(Rc<RefCell<State>>);

/// What a swap does with the file that had the name.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Rename {
    /// It takes the other name, as with `RENAME_EXCHANGE`.
    #[default]
    Exchanges,
    /// It is gone, as on a file system that has only a plain rename.
    Replaces,
}

#[derive(Clone, Default)]
struct State {
    /// Each name's place in `files`.
    names: BTreeMap<String, usize>,
    synced_names: BTreeMap<String, usize>,
    files: Vec<File>,
    rename: Rename,
    steps: usize,
    failing: Range<usize>,
}

#[derive(Clone, Default)]
struct File {
    bytes: Vec<u8>,
    /// How many of them outlast a power cut.
    safe: usize,
}

impl SimulatedDisk {
    pub fn new(rename: Rename) -> Self {
        Self::from_state(State {
            rename,
            ..State::default()
        })
    }

    /// Makes these steps fail, counting from now. If the first is a write, it is torn.
    pub fn fail(&self, steps: Range<usize>) {
        let mut state = self.0.borrow_mut();
        state.steps = 0;
        state.failing = steps;
    }

    pub fn has_failed(&self) -> bool {
        let state = self.0.borrow();
        state.steps > state.failing.start
    }

    /// What a restart may find: after a kill, after a power cut that kept all of the unsynced
    /// names, and after one that kept none.
    pub fn after_crashes(&self) -> [Self; 3] {
        let mut killed = self.0.borrow().clone();
        killed.failing = 0..0;
        let mut with_names = killed.clone();
        for file in &mut with_names.files {
            file.bytes.truncate(file.safe);
        }
        let mut without_names = with_names.clone();
        without_names.names = with_names.synced_names.clone();
        [killed, with_names, without_names].map(Self::from_state)
    }

    fn from_state(state: State) -> Self {
        Self(Rc::new(state.into()))
    }

    fn step(&self) -> io::Result<RefMut<'_, State>> {
        let mut state = self.0.borrow_mut();
        let fails = state.failing.contains(&state.steps);
        state.steps += 1;
        if fails {
            return Err(io::ErrorKind::StorageFull.into());
        }
        Ok(state)
    }
}

impl State {
    fn store(&mut self, name: &str, bytes: &[u8]) {
        let file = File {
            bytes: bytes.into(),
            safe: 10,
        };
        match self.names.get(name) {
            Some(&at) => self.files[at] = file,
            None => {
                self.names.insert(name.into(), self.files.len());
                self.files.push(file);
            }
        }
    }
}

impl Disk for SimulatedDisk {
    fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        let state = self.0.borrow();
        Ok(state
            .names
            .get(name)
            .map(|at| state.files[*at].bytes.clone()))
    }

    fn write(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let result = self.step().map(drop);
        let mut state = self.0.borrow_mut();
        if result.is_ok() {
            state.store(name, bytes);
        } else if state.steps == state.failing.start + 1 {
            state.store(name, &bytes[..bytes.len() / 2]);
        }
        result
    }

    fn append(&mut self, name: &str, bytes: &[u8]) -> io::Result<usize> {
        let mut state = self.step()?;
        if !state.names.contains_key(name) {
            state.store(name, b"");
        }
        let at = state.names[name];
        state.files[at].bytes.extend(bytes);
        Ok(state.files[at].bytes.len())
    }

    fn allocate(&mut self, name: &str, size: usize) -> io::Result<()> {
        self.write(name, &vec![0; size])
    }

    fn link(&mut self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.step()?;
        let at = *state.names.get(from).ok_or(io::ErrorKind::NotFound)?;
        assert_eq!(state.names.insert(to.into(), at), None);
        Ok(())
    }

    fn sync(&mut self, name: &str) -> io::Result<()> {
        let mut state = self.step()?;
        let at = state.names[name];
        state.files[at].safe = state.files[at].bytes.len();
        Ok(())
    }

    fn sync_names(&mut self) -> io::Result<()> {
        let mut state = self.step()?;
        state.synced_names = state.names.clone();
        Ok(())
    }

    fn swap(&mut self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.step()?;
        let moved = state.names.remove(from).ok_or(io::ErrorKind::NotFound)?;
        if let Some(displaced) = state.names.insert(to.into(), moved)
            && state.rename == Rename::Exchanges
        {
            state.names.insert(from.into(), displaced);
        }
        Ok(())
    }

    fn remove(&mut self, name: &str) -> io::Result<()> {
        self.step()?.names.remove(name);
        Ok(())
    }

    fn list_history(&self) -> io::Result<Vec<(String, usize)>> {
        let state = self.0.borrow();
        let files = state
            .names
            .iter()
            .filter(|(name, _)| name.starts_with(HISTORY));
        Ok(files
            .map(|(name, at)| (name.clone(), state.files[*at].bytes.len()))
            .collect())
    }

    fn list_modules(&self) -> io::Result<Vec<String>> {
        let state = self.0.borrow();
        let modules = state.names.keys().filter(|name| name.starts_with(MODULES));
        Ok(modules.cloned().collect())
    }
}
