//! Test helpers that need only the core: messages, a simulated proxy, and seeds.

mod disk;
mod history;
mod messages;
mod policies;
mod runtime;
mod seen;
mod world;

use std::panic::{RefUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use fastrand::Rng;
use namegate_core::rules::{NoFiles, ParsedRules};

pub use disk::{Rename, SimulatedDisk};
pub use history::{BackendQuery, ClientQuery, Connection, Decision, Ending};
pub use messages::{Query, Reply};
pub use namegate_core::client::Transport;
pub use namegate_core::wire::rcode::*;
pub use policies::{PolicyResult, ScriptedPolicies};
pub use runtime::{Compile, KEY, SimulatedRuntime};
pub use seen::{Act, KEYED_CODE, Seen};
pub use serde_json::{Value, json};
pub use world::{Backends, Delivery, START, World};

pub const TRANSPORTS: [Transport; 5] = [
    Transport::Udp,
    Transport::Tcp,
    Transport::Doq,
    Transport::Dot,
    Transport::Doh,
];

/// Runs `check` with each of the first `count` seeds, or only with `NAMEGATE_SEED` if that is set.
pub fn for_seeds(count: u64, check: impl Fn(&mut Rng) + RefUnwindSafe) {
    let seeds = match std::env::var("NAMEGATE_SEED") {
        Ok(text) => {
            let seed: u64 = text.parse().expect("NAMEGATE_SEED is a number");
            seed..seed + 1
        }
        Err(_) => 0..count,
    };
    for seed in seeds {
        let result = catch_unwind(|| check(&mut Rng::with_seed(seed)));
        assert!(result.is_ok(), "replay it with NAMEGATE_SEED={seed}");
    }
}

pub fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

/// `bytes`, which must not be empty, with a few small changes.
pub fn mutated(mut bytes: Vec<u8>, random: &mut Rng) -> Vec<u8> {
    for _ in 0..random.usize(1..4) {
        let at = random.usize(..bytes.len());
        match random.u8(..8) {
            0 => bytes.truncate(at + 1),
            1 => bytes.insert(at, random.u8(..)),
            2 | 3 => bytes[at] = pick(random, &[0, 1, 12, 41, 0xc0, 250]),
            _ => bytes[at] ^= 1 << random.u8(..8),
        }
    }
    bytes
}

/// Parses rules that must have no error and no warning.
#[track_caller]
pub fn valid_rules(text: &str) -> ParsedRules {
    let parsed = ParsedRules::read("rules", text, &mut NoFiles)
        .unwrap_or_else(|diagnostics| panic!("{diagnostics:?}\n{text}"));
    assert_eq!(parsed.diagnostics, [], "{text}");
    parsed
}

/// `base` with `patch` merged in, as RFC 7396 does: null removes a key.
pub fn patched(base: &Value, patch: Value) -> Value {
    let Value::Object(changes) = patch else {
        return patch;
    };
    let mut merged = base.as_object().cloned().unwrap_or_default();
    for (key, change) in changes {
        let old = merged.remove(&key).unwrap_or_default();
        if !change.is_null() {
            merged.insert(key, patched(&old, change));
        }
    }
    merged.into()
}

/// A path in the repository.
pub fn repository(path: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2);
    root.expect("this package is in tests/model").join(path)
}

pub fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(&path)
        .unwrap_or_else(|error| panic!("{}: {error}", path.as_ref().display()))
}
