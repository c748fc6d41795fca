//! A real nats-server, and a relay in front of it that can hold traffic back.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use crate::{Process, eventually, free_port, pause, provided};

pub struct Nats {
    pub name: String,
    pub port: u16,
    directory: PathBuf,
    arguments: Vec<String>,
    process: Option<Process>,
}

pub fn nats_server() -> PathBuf {
    Path::new(&provided("NAMEGATE_TRIXIE")).join("usr/sbin/nats-server")
}

impl Nats {
    /// `count` servers on loopback, which form a cluster if they are several. They run in
    /// `directory`, with `arguments`.
    pub fn start(directory: &Path, count: usize, arguments: &[&str]) -> Vec<Self> {
        let route = |_| format!("nats://127.0.0.1:{}", free_port());
        let routes: Vec<String> = (0..count).map(route).collect();
        let mut servers = Vec::new();
        for (index, route) in routes.iter().enumerate() {
            let mut arguments: Vec<String> = arguments.iter().map(|it| it.to_string()).collect();
            if count > 1 {
                let all = routes.join(",");
                let cluster = [
                    "--cluster_name",
                    "namegate",
                    "--cluster",
                    route,
                    "--routes",
                    &all,
                ];
                arguments.extend(cluster.map(String::from));
            }
            let mut server = Self {
                name: format!("nats-{index}"),
                port: free_port(),
                directory: directory.into(),
                arguments,
                process: None,
            };
            server.restart();
            servers.push(server);
        }
        servers
    }

    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn restart(&mut self) {
        self.kill();
        let mut command = Command::new(nats_server());
        command
            .args(["--addr", "127.0.0.1", "--port", &self.port.to_string()])
            .args(["--name", &self.name])
            .args(&self.arguments);
        // A configuration file names a store of its own, in the working directory.
        let home = self.directory.join(&self.name);
        std::fs::create_dir_all(&home).unwrap();
        if !self.arguments.iter().any(|it| it == "-c") {
            command.args(["--jetstream", "--store_dir", "store"]);
        }
        let mut process = Process::spawn(command.current_dir(&home), home.join("log"));
        eventually("nats-server is ready", || {
            assert_eq!(process.exit_code(), None, "it ended");
            process.log().contains("Server is ready")
        });
        self.process = Some(process);
    }

    /// It comes back with an empty store.
    pub fn wipe(&mut self) {
        self.kill();
        std::fs::remove_dir_all(self.directory.join(&self.name).join("store")).unwrap();
        self.restart();
    }
}

/// Stands between clients and one server.
pub struct Relay {
    port: u16,
    state: Arc<RelayState>,
}

#[derive(Default)]
struct RelayState {
    is_holding: AtomicBool,
    is_closed: AtomicBool,
    /// Which of the clients' messages it counts, by their first line.
    counted: parking_lot::Mutex<Vec<&'static str>>,
    /// How many of those still pass before it holds everything.
    allowance: AtomicUsize,
}

impl Relay {
    pub fn to(server: &Nats) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self {
            port: listener.local_addr().unwrap().port(),
            state: Arc::default(),
        };
        let (state, port) = (relay.state.clone(), server.port);
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                if state.is_closed.load(SeqCst) {
                    return;
                }
                let Ok(server) = TcpStream::connect(("127.0.0.1", port)) else {
                    continue;
                };
                let back = [&server, &client].map(|it| it.try_clone().unwrap());
                for [from, to] in [back, [client, server]] {
                    let state = state.clone();
                    std::thread::spawn(move || {
                        state.forward(&from, &to);
                        let _ = to.shutdown(Shutdown::Both);
                    });
                }
            }
        });
        relay
    }

    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }

    /// As a partition does: nothing passes, and nothing is closed.
    pub fn hold(&self) {
        self.state.is_holding.store(true, SeqCst);
    }

    /// Lets `count` messages pass whose first line has one of `parts`, and holds from the next.
    pub fn hold_after(&self, count: usize, parts: &[&'static str]) {
        self.state.allowance.store(count, SeqCst);
        *self.state.counted.lock() = parts.into();
    }

    pub fn is_holding(&self) -> bool {
        self.state.is_holding.load(SeqCst)
    }

    pub fn release(&self) {
        self.state.counted.lock().clear();
        self.state.is_holding.store(false, SeqCst);
    }
}

/// What it holds is lost.
impl Drop for Relay {
    fn drop(&mut self) {
        self.state.is_closed.store(true, SeqCst);
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

impl RelayState {
    fn forward(&self, from: &TcpStream, mut to: &TcpStream) -> Option<()> {
        to.set_nodelay(true).ok()?;
        let mut from = BufReader::new(from);
        loop {
            let mut line = String::new();
            from.read_line(&mut line).ok().filter(|read| *read > 0)?;
            let mut message = line.clone().into_bytes();
            let words: Vec<&str> = line.split_whitespace().collect();
            if ["PUB", "HPUB", "MSG", "HMSG"].contains(words.first()?) {
                let length = words.last()?.parse::<u64>().ok()? + 2;
                from.by_ref().take(length).read_to_end(&mut message).ok()?;
            }
            if self.counted.lock().iter().any(|part| line.contains(part)) {
                let spend = |left: usize| left.checked_sub(1);
                if self.allowance.fetch_update(SeqCst, SeqCst, spend).is_err() {
                    self.is_holding.store(true, SeqCst);
                }
            }
            while self.is_holding.load(SeqCst) {
                if self.is_closed.load(SeqCst) {
                    return None;
                }
                pause(5);
            }
            to.write_all(&message).ok()?;
        }
    }
}
