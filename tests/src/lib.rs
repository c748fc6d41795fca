//! What the end-to-end tests stand on: the real binary, a mock backend, DNS clients and real peers.

mod backend;
mod dns;
mod load;
mod namespace;
mod nats;
mod process;
mod proxy;

use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use backend::Backend;
pub use dns::{Client, Stream};
pub use load::Load;
pub use namegate_core::client::Transport;
pub use namegate_core::wire::rcode::*;
pub use namegate_model::{Act, Query, Reply, Seen, TRANSPORTS, patched, read, repository};
pub use namespace::Namespace;
pub use nats::{Nats, Relay, nats_server};
pub use process::{Process, Ran, free_port, run};
pub use proxy::{Proxy, binary, namegate, path_with_binary};
pub use rustix::process::Signal;
pub use serde_json::{Value, json};

pub const ACME: &str = "127.0.1.1";
pub const GLOBEX: &str = "127.0.1.2";
/// A local address that no tenant has.
pub const NOBODY: &str = "127.0.1.99";

/// For settings that need a key to trust, where nothing is published.
pub const UNUSED_PUBLIC_KEY: &str = "-----BEGIN PUBLIC KEY-----
MCowBQYDK2VwAyEAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=
-----END PUBLIC KEY-----
";

/// A setting for tests that are not about the tenant's budget. Slow calls are charged by CPU time,
/// and at the default rate 5 ms of them stop a policy.
pub const AMPLE_BUDGET: &str = "limits.policy.fuel_per_second = 4_000_000_000";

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
