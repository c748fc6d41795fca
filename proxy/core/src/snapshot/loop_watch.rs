//! What the search for forwarding loops shares with the workers, for one pool.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::ids::TenantSerial;
use crate::name::{self, MAX_NAME, Name};
use crate::rules::ConfigName;

/// How a loop probe's name starts, in wire form. 16 hexadecimal digits complete the label.
const LABEL_START: &[u8] = b"\x1enamegate-loop-";
const LABEL_LENGTH: usize = LABEL_START.len() + 16;

#[derive(Default)]
pub struct LoopWatch {
    /// Whether `looping` has any entry. Until then, an ordinary query takes no lock.
    has_loop: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The first label of the one probe that is under way.
    expected: Option<Vec<u8>>,
    returned_as: Option<ConfigName>,
    /// The tenants as which queries are known to come back.
    looping: Vec<TenantSerial>,
}

impl LoopWatch {
    /// False for nearly every query, and then nothing else here applies to it.
    #[inline]
    pub(crate) fn may_concern(&self, name: &[u8]) -> bool {
        self.has_loop.load(Relaxed) || is_probe_name(name)
    }

    /// Gives whether `name`, on its way to this pool, is the probe that is under way.
    pub(crate) fn note_return(&self, name: &[u8], tenant: &ConfigName) -> bool {
        if !is_probe_name(name) {
            return false;
        }
        let mut state = self.state.lock();
        let expected = state.expected.as_ref();
        // A forwarder may change the letter case.
        let is_ours = expected.is_some_and(|it| it.eq_ignore_ascii_case(&name[..LABEL_LENGTH]));
        if is_ours {
            state.returned_as = Some(tenant.clone());
        }
        is_ours
    }

    pub(crate) fn is_looping(&self, tenant: TenantSerial) -> bool {
        self.has_loop.load(Relaxed) && self.state.lock().looping.contains(&tenant)
    }

    /// Starts a probe. Gives its name, which lies in `zone`, or as near to that as fits.
    pub(crate) fn expect(&self, zone: &Name, nonce: u64) -> Vec<u8> {
        let label = [LABEL_START, format!("{nonce:016x}").as_bytes()].concat();
        let parent = name::suffixes(zone.wire()).find(|it| LABEL_LENGTH + it.len() <= MAX_NAME);
        let name = [&label, parent.unwrap_or(&[0])].concat();
        let mut state = self.state.lock();
        state.expected = Some(label);
        state.returned_as = None;
        name
    }

    /// Ends the probe. Gives the tenant as which it came back, if it did.
    pub(crate) fn take_return(&self) -> Option<ConfigName> {
        let mut state = self.state.lock();
        state.expected = None;
        state.returned_as.take()
    }

    pub(crate) fn set_looping(&self, tenants: Vec<TenantSerial>) {
        self.has_loop.store(!tenants.is_empty(), Relaxed);
        self.state.lock().looping = tenants;
    }
}

#[inline]
fn is_probe_name(name: &[u8]) -> bool {
    name.first() == LABEL_START.first()
        && name.len() > LABEL_LENGTH
        && name[..LABEL_START.len()].eq_ignore_ascii_case(LABEL_START)
}
