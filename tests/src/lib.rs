//! What the end-to-end tests stand on: the real binary, a mock backend, DNS clients and real peers.

mod backend;
mod dns;
mod load;
mod namespace;
mod process;
mod proxy;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use backend::{Act, Backend, Seen};
pub use dns::{Client, Query, Reply, Stream};
pub use load::Load;
pub use namegate_core::client::Transport;
pub use namegate_core::wire::rcode::*;
pub use namespace::Namespace;
pub use process::{Process, Ran, free_port, run};
pub use proxy::{Proxy, binary, namegate, path_with_binary};
pub use rustix::process::Signal;
pub use serde_json::{Value, json};

pub const ACME: &str = "127.0.1.1";
pub const GLOBEX: &str = "127.0.1.2";
/// A local address that no tenant has.
pub const NOBODY: &str = "127.0.1.99";
pub const TRANSPORTS: [Transport; 5] = [
    Transport::Udp,
    Transport::Tcp,
    Transport::Doq,
    Transport::Dot,
    Transport::Doh,
];

/// Only a test that is about to fail waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Two tenants, whose every name goes to the pool `main`.
pub fn two_tenants(backend: &Backend) -> Value {
    json!({
        "pools": { "main": { "backends": [backend.address] } },
        "tenants": {
            "acme": { "addresses": [ACME], "routes": { ".": "main" } },
            "globex": { "addresses": [GLOBEX], "routes": { ".": "main" } },
        },
    })
}

/// `base` with `patch` merged in, as RFC 7396 does: null removes a key.
pub fn patched(base: &Value, patch: Value) -> Value {
    let Value::Object(changes) = patch else {
        return patch;
    };
    let mut merged = base.as_object().cloned().unwrap_or_default();
    for (key, change) in changes {
        let old = merged.remove(&key).unwrap_or_default();
        merged.extend((!change.is_null()).then(|| (key, patched(&old, change))));
    }
    merged.into()
}

/// A path in the repository.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .unwrap()
        .join(path)
}

pub fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(&path)
        .unwrap_or_else(|error| panic!("{}: {error}", path.as_ref().display()))
}

/// A variable that `tests/run` sets.
pub fn provided(name: &str) -> String {
    std::env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set; run the tests with tests/run"))
}

/// A policy named `name`, made from policies/misbehaving.
pub fn misbehaving(name: &str) -> Value {
    json!({ "name": name, "module": provided("NAMEGATE_MISBEHAVING") })
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
        tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .enable_all()
            .build()
            .unwrap()
    });
    RUNTIME.block_on(async {
        tokio::time::timeout(PATIENCE, work)
            .await
            .expect("it never finished")
    })
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(
            started.elapsed() < PATIENCE,
            "it never came true that {what}"
        );
        pause(10);
    }
}

pub fn pause(millis: u64) {
    std::thread::sleep(Duration::from_millis(millis));
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
