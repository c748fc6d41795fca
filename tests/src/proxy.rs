//! The real binary, in a directory of its own.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use http_body_util::BodyExt;
use namegate::admin::client::AdminClient;
use namegate::client::Target;
use serde_json::Value;
use tempfile::TempDir;

use crate::{Client, Process, Query, Ran, Reply, Transport, block_on, eventually, run};

/// Every transport, on a wildcard address and ports that the system picks.
const LISTENERS: &str = r#"
listen = [
    { address = "[::]:0" },
    { address = "[::]:0", protocols = ["doq", "dot"] },
    { address = "[::]:0", protocols = ["doh"] },
]"#;

pub fn binary() -> PathBuf {
    let beside_tests = || {
        std::env::current_exe()
            .unwrap()
            .parent()
            .unwrap()
            .with_file_name("namegate")
    };
    std::env::var_os("NAMEGATE_BINARY").map_or_else(beside_tests, PathBuf::from)
}

/// A `PATH` that finds the binary under test, and a Rust that builds for WebAssembly.
pub fn path_with_binary() -> String {
    format!(
        "{}:{}",
        binary().parent().unwrap().display(),
        crate::provided("NAMEGATE_WASM_PATH")
    )
}

pub fn namegate(directory: &Path, arguments: &[&str]) -> Ran {
    run(Command::new(binary())
        .args(arguments)
        .current_dir(directory))
}

pub struct Proxy {
    process: Option<Process>,
    directory: TempDir,
    /// As it was when the process started.
    status: Value,
    starts: u32,
}

impl Proxy {
    pub fn start(rules: &Value) -> Self {
        Self::start_with("", rules)
    }

    pub fn start_with(settings: &str, rules: &Value) -> Self {
        Self::prepare(settings, rules).started()
    }

    /// Writes the files, and starts nothing. `settings` are top-level lines, which replace the
    /// defaults for their keys.
    pub fn prepare(settings: &str, rules: &Value) -> Self {
        let proxy = Self {
            process: None,
            directory: tempfile::tempdir().unwrap(),
            status: Value::Null,
            starts: 0,
        };
        let (certificate, key) = namegate::tls::self_signed(&["localhost"]).unwrap();
        proxy.write("cert.pem", certificate);
        proxy.write("key.pem", key);
        proxy.write("rules.json", rules.to_string());
        proxy.configure(settings);
        proxy
    }

    pub fn configure(&self, settings: &str) {
        let tls = r#"tls = { certificate = "cert.pem", key = "key.pem" }"#;
        let defaults = [
            LISTENERS.trim(),
            tls,
            "workers = 2",
            "rules = 'rules.json'",
            "metrics = { address = '127.0.0.1:0' }",
        ];
        let is_set = |line: &str| {
            settings.lines().any(|own| {
                own.trim_start_matches([' ', '#']).split(' ').next() == line.split(' ').next()
            })
        };
        let kept: Vec<&str> = defaults.into_iter().filter(|line| !is_set(line)).collect();
        self.write(
            "namegate.toml",
            format!("{}\n{settings}\n", kept.join("\n")),
        );
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path("partial"), contents).unwrap();
        std::fs::rename(self.path("partial"), self.path(name)).unwrap();
    }

    pub fn started(mut self) -> Self {
        self.restart();
        self
    }

    /// Kills the running process, if there is one, and starts another.
    pub fn restart(&mut self) {
        self.kill();
        self.launch(Command::new(binary()).arg("run"));
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn spawn(&mut self, command: &mut Command) -> Process {
        self.starts += 1;
        Process::spawn(
            command.current_dir(self.directory.path()),
            self.path(&format!("log-{}", self.starts)),
        )
    }

    /// Waits until `command` answers on the admin socket. Gives the process that was there before.
    pub fn launch(&mut self, command: &mut Command) -> Option<Process> {
        let mut process = self.spawn(command);
        eventually("the proxy starts", || {
            assert_eq!(process.exit_code(), None, "it ended");
            self.status = self
                .try_http("GET", "/v1/status", &[], "")
                .map_or(Value::Null, |(_, body)| body);
            self.status["pid"] == process.id()
        });
        self.process.replace(process)
    }

    pub fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("the proxy runs")
    }

    pub fn log(&self) -> String {
        self.process.as_ref().map(Process::log).unwrap_or_default()
    }

    pub fn port(&self, transport: Transport) -> u16 {
        let mut listeners = self.status["listeners"].as_array().unwrap().iter();
        let listener = listeners
            .find(|it| it["protocol"] == transport.to_string())
            .expect("such a listener");
        listener["address"]
            .as_str()
            .unwrap()
            .parse::<SocketAddr>()
            .unwrap()
            .port()
    }

    pub fn metrics_address(&self) -> &str {
        self.status["metrics"].as_str().unwrap()
    }

    pub fn target(&self, transport: Transport, address: &str) -> Target {
        Target::new(
            transport,
            SocketAddr::new(address.parse().unwrap(), self.port(transport)),
        )
    }

    pub fn client(&self, transport: Transport, address: &str) -> Client {
        Client::connect(&self.target(transport, address))
    }

    pub fn client_from(&self, source: &str, transport: Transport, address: &str) -> Client {
        Client::connect(&Target {
            source: source.parse().ok(),
            ..self.target(transport, address)
        })
    }

    /// Over UDP.
    #[track_caller]
    pub fn ask(&self, address: &str, query: impl Into<Query>) -> Reply {
        self.client(Transport::Udp, address).ask(query)
    }

    pub fn cli(&self, arguments: &str) -> Ran {
        namegate(
            self.directory.path(),
            &arguments.split(' ').collect::<Vec<_>>(),
        )
    }

    /// Gives the report of `namegate apply`, whose outcome and exit status must be as expected.
    #[track_caller]
    pub fn apply(&self, rules: &Value, outcome: &str) -> Value {
        self.write("pushed.json", serde_json::to_string_pretty(rules).unwrap());
        let ran = self.cli("apply pushed.json --json");
        let report = ran.json();
        assert_eq!(report["outcome"], outcome, "{report:#}");
        ran.exits(match outcome {
            "applied" | "unchanged" => 0,
            "gated" => 4,
            "stale" => 5,
            _ => 2,
        });
        report
    }

    /// A body that is not JSON comes as a string.
    pub fn try_http(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl AsRef<[u8]>,
    ) -> Option<(u16, Value)> {
        let request = hyper::Request::builder().method(method).uri(path);
        let request = headers.iter().fold(request, |request, (name, value)| {
            request.header(*name, *value)
        });
        block_on(async {
            let response = AdminClient::new(&self.path("state/admin.sock"))
                .send(request, body.as_ref().to_vec().into())
                .await
                .ok()?;
            let status = response.status().as_u16();
            let body = response.collect().await.ok()?.to_bytes();
            Some((
                status,
                serde_json::from_slice(&body)
                    .unwrap_or_else(|_| String::from_utf8_lossy(&body).into()),
            ))
        })
    }

    pub fn http(&self, method: &str, path: &str, body: impl AsRef<[u8]>) -> (u16, Value) {
        self.try_http(method, path, &[], body)
            .expect("the admin socket answers")
    }

    pub fn get(&self, path: &str) -> Value {
        self.http("GET", path, "").1
    }

    pub fn is_ok(&self, path: &str) -> bool {
        self.http("GET", path, "").0 == 200
    }

    pub fn metrics(&self) -> String {
        self.get("/metrics").as_str().unwrap().into()
    }

    /// The sum of the series of `namegate_NAME` that have a label with this value, or of all if it
    /// is empty.
    pub fn metric(&self, name: &str, value: &str) -> u64 {
        let text = self.metrics();
        let name = format!("namegate_{name}");
        let label = format!("=\"{value}\"");
        let series = text
            .lines()
            .filter(|line| line.split(['{', ' ']).next() == Some(&name));
        let chosen = series.filter(|line| value.is_empty() || line.contains(&label));
        chosen
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as u64)
            .sum()
    }
}
