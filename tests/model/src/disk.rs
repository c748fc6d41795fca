//! A disk that fails on demand, and knows what a power cut would leave of it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use namegate_core::state::{Disk, MODULES};

#[derive(Clone, Default)]
pub struct SimulatedDisk(Rc<RefCell<State>>);

#[derive(Clone, Default)]
struct State {
    names: BTreeMap<String, usize>,
    synced_names: BTreeMap<String, usize>,
    /// What each file holds, and whether that is synced.
    files: Vec<(Vec<u8>, bool)>,
    steps: usize,
    failing: Range<usize>,
}

impl SimulatedDisk {
    /// Makes these steps fail, counting from now. A write that fails is torn.
    pub fn fail(&self, steps: Range<usize>) {
        let mut state = self.0.borrow_mut();
        (state.steps, state.failing) = (0, steps);
    }

    pub fn has_failed(&self) -> bool {
        self.0.borrow().steps > self.0.borrow().failing.start
    }

    /// What a restart may find: after a kill, and after a power cut that kept all of the unsynced names, or none.
    pub fn after_crashes(&self) -> [Self; 3] {
        let killed = State {
            failing: 0..0,
            ..self.0.borrow().clone()
        };
        let mut cut = killed.clone();
        cut.files
            .iter_mut()
            .filter(|(_, is_synced)| !is_synced)
            .for_each(|(bytes, _)| bytes.truncate(10));
        let forgetful = State {
            names: cut.synced_names.clone(),
            ..cut.clone()
        };
        [killed, cut, forgetful].map(|state| Self(Rc::new(state.into())))
    }

    fn step(&self) -> io::Result<std::cell::RefMut<'_, State>> {
        let mut state = self.0.borrow_mut();
        state.steps += 1;
        if state.failing.contains(&(state.steps - 1)) {
            Err(io::ErrorKind::StorageFull.into())
        } else {
            Ok(state)
        }
    }
}

impl Disk for SimulatedDisk {
    fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        let state = self.0.borrow();
        Ok(state
            .names
            .get(name)
            .map(|file| state.files[*file].0.clone()))
    }

    fn write(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let result = self.step().map(drop);
        let State {
            names,
            files,
            steps,
            failing,
            ..
        } = &mut *self.0.borrow_mut();
        if result.is_ok() || *steps == failing.start + 1 {
            let file = *names.entry(name.into()).or_insert(files.len());
            files.resize(files.len().max(file + 1), Default::default());
            files[file] = (
                bytes[..if result.is_ok() {
                    bytes.len()
                } else {
                    bytes.len() / 2
                }]
                    .into(),
                false,
            );
        }
        result
    }

    fn sync(&mut self, name: &str) -> io::Result<()> {
        let State { names, files, .. } = &mut *self.step()?;
        files[names[name]].1 = true;
        Ok(())
    }

    fn sync_names(&mut self) -> io::Result<()> {
        self.step()
            .map(|mut state| state.synced_names = state.names.clone())
    }

    fn swap(&mut self, from: &str, to: &str) -> io::Result<()> {
        let names = &mut self.step()?.names;
        let moved = names.remove(from).ok_or(io::ErrorKind::NotFound)?;
        names
            .insert(to.into(), moved)
            .map(|displaced| names.insert(from.into(), displaced));
        Ok(())
    }

    fn remove(&mut self, name: &str) -> io::Result<()> {
        self.step().map(|mut state| _ = state.names.remove(name))
    }

    fn list_modules(&self) -> io::Result<Vec<String>> {
        Ok(self
            .0
            .borrow()
            .names
            .keys()
            .filter(|name| name.starts_with(MODULES))
            .cloned()
            .collect())
    }
}
