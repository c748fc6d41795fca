//! Starts the programs under test, each on its own core, and reads what they cost.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use namegate::admin::client::AdminClient;
use namegate::client::Target;
use namegate_core::client::Transport;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::load::{Pace, Plan, Server, read_queries};
use crate::machine::{self, Cores};
use crate::servers::backend::{Backend, Faults, KEY, KEYED_CODE};

pub struct Harness {
    pub namegate: PathBuf,
    /// The root that holds dnsdist, if there is one and it may be entered.
    pub dnsdist_root: Option<PathBuf>,
    pub cores: Cores,
    /// How long one measurement lasts.
    pub duration: Duration,
}

/// A program that is serving. It is killed when dropped.
pub struct Subject {
    child: Option<Child>,
    directory: TempDir,
    pub port: u16,
    pub transport: Transport,
    /// What `ulimit` is given before namegate starts.
    pub ulimit: Option<String>,
}

pub fn tenant_address(index: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(127, 1, 0, 1).to_bits() + index as u32)
}

/// Below the range that clients' ports come from, and never the same twice, so no run meets
/// another's TIME_WAIT.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(10_000);
    let is_free = |port: &u16| {
        UdpSocket::bind(("0.0.0.0", *port)).is_ok() && TcpListener::bind(("0.0.0.0", *port)).is_ok()
    };
    std::iter::repeat_with(|| NEXT.fetch_add(2, Relaxed))
        .find(is_free)
        .expect("the iterator has no end")
}

pub fn query_lines(first_label: &str) -> String {
    (0..1000)
        .map(|number| format!("{first_label}.h{number:04}.bench.test A\n"))
        .collect()
}

pub fn queries(first_label: &str) -> Vec<Vec<u8>> {
    read_queries("", &query_lines(first_label)).expect("these are names")
}

/// No route leads to the pool, so every answer shows that the WASM policy chose it. `pool` holds
/// more of its keys.
pub fn rules(backend: SocketAddr, tenants: usize, mut pool: Value) -> Value {
    pool["backends"] = json!([backend]);
    if pool["identity"] == "edns" {
        pool["edns"] = json!({ "code": KEYED_CODE, "key": "backends" });
    }
    let steer = json!({ "rules": [{ "qtypes": ["ANY"], "action": "refuse" }, { "suffix": "bench.test", "pool": "main" }] });
    let tenant = |index| {
        (
            format!("t{index}"),
            json!({ "addresses": [tenant_address(index)], "pools": ["main"] }),
        )
    };
    json!({
        "pools": { "main": pool },
        "policies": [{ "name": "steer", "module": "builtin:router", "settings": steer }],
        "tenants": (0..tenants).map(tenant).collect::<Value>(),
    })
}

impl Harness {
    pub fn backend(&self) -> anyhow::Result<Backend> {
        Backend::start((Ipv4Addr::LOCALHOST, free_port()).into(), Faults::default())
    }

    /// 512 queries in flight from 32 sockets, spread evenly over the tenants.
    pub fn plan(&self, subject: &Subject, tenants: usize) -> Plan {
        let server = |ip: Ipv4Addr| Server {
            address: (ip, subject.port).into(),
            answer: Some(ip.into()),
        };
        Plan {
            transport: subject.transport,
            servers: (0..tenants).map(tenant_address).map(server).collect(),
            queries: queries("www"),
            sources: Vec::new(),
            connections: 32,
            pace: Pace::Closed { in_flight: 512 },
            duration: self.duration,
            timeout: Duration::from_millis(2500),
            is_fresh: false,
            is_stub: false,
        }
    }

    /// Writes namegate's files, and starts nothing.
    pub fn prepare_namegate(
        &self,
        transport: Transport,
        workers: usize,
        rules: &Value,
    ) -> anyhow::Result<Subject> {
        let subject = Subject::new(&std::env::temp_dir(), transport)?;
        let settings = json!({
            "rules": "rules.json",
            "workers": workers,
            "listen": [{ "address": format!("0.0.0.0:{}", subject.port), "protocols": [transport] }],
            "tls": { "certificate": "cert.pem", "key": "key.pem" },
            "metrics": { "address": "127.0.0.1:0" },
            "keys": { "backends": "edns.key" },
            "limits": { "connections_per_client": 2500 },
        });
        subject.write("namegate.json", settings.to_string())?;
        subject.write("edns.key", KEY)?;
        subject.write("rules.json", rules.to_string())?;
        Ok(subject)
    }

    pub fn namegate_command(&self, subject: &Subject, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.namegate);
        if let Some(limit) = &subject.ulimit {
            command = Command::new("sh");
            command
                .args(["-ec", &format!("ulimit {limit}; exec \"$0\" \"$@\"")])
                .arg(&self.namegate);
        }
        command
            .args(arguments)
            .env("NAMEGATE_CONFIG", "namegate.json")
            .current_dir(subject.path(""));
        command
    }

    pub fn namegate(
        &self,
        transport: Transport,
        workers: usize,
        rules: &Value,
    ) -> anyhow::Result<Subject> {
        let mut subject = self.prepare_namegate(transport, workers, rules)?;
        self.start_namegate(&mut subject, workers)?;
        Ok(subject)
    }

    /// Kills the process that was there. Gives the time from the start to the first reply.
    pub fn start_namegate(&self, subject: &mut Subject, cores: usize) -> anyhow::Result<Duration> {
        let command = self.namegate_command(subject, &["run"]);
        self.start(
            subject,
            command,
            &[self.cores.subject, self.cores.load][..cores],
        )
    }

    /// `words` are as bench/peers/dnsdist.lua reads them. Gives nothing if dnsdist is not
    /// installed.
    pub fn dnsdist(
        &self,
        transport: Transport,
        backend: SocketAddr,
        words: &str,
    ) -> anyhow::Result<Option<Subject>> {
        let Some(root) = &self.dnsdist_root else {
            return Ok(None);
        };
        let mut subject = Subject::new(&root.join("tmp"), transport)?;
        subject.write("dnsdist.lua", include_str!("../peers/dnsdist.lua"))?;
        let inside = Path::new("/").join(subject.directory.path().strip_prefix(root)?);
        let mut command = Command::new("chroot");
        command
            .arg(root)
            .args(["dnsdist", "--supervised", "--disable-syslog", "-C"])
            .arg(inside.join("dnsdist.lua"));
        command
            .env("PORT", subject.port.to_string())
            .env("TRANSPORT", transport.to_string());
        command
            .env("BACKEND", backend.to_string())
            .env("WORDS", words)
            .env("FILES", inside);
        self.start(&mut subject, command, &[self.cores.subject])
            .map(|_| Some(subject))
    }

    /// One of this program's own servers. Its port comes after `name`.
    pub fn helper(
        &self,
        transport: Transport,
        name: &str,
        rest: &[String],
    ) -> anyhow::Result<Subject> {
        let mut subject = Subject::new(&std::env::temp_dir(), transport)?;
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["helper", name, &subject.port.to_string()])
            .args(rest);
        self.start(&mut subject, command, &[self.cores.subject])
            .map(|_| subject)
    }

    /// It shares the load's core, as the built-in backend does. Gives nothing if Unbound is not
    /// installed.
    pub fn unbound(&self) -> anyhow::Result<Option<Subject>> {
        if Command::new("unbound").arg("-V").output().is_err() {
            return Ok(None);
        }
        let mut subject = Subject::new(&std::env::temp_dir(), Transport::Tcp)?;
        subject.write(
            "unbound.conf",
            include_str!("../peers/unbound.conf").replace("PORT", &subject.port.to_string()),
        )?;
        subject.spawn(Command::new("unbound").args(["-d", "-c", "unbound.conf"]))?;
        let port = subject.port;
        subject.wait_until(|| std::net::TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok())?;
        Ok(Some(subject))
    }

    /// One server of a cluster, whose servers meet at the ports `routes`. It may use both cores.
    pub fn nats(&self, program: &Path, routes: &[u16], index: usize) -> anyhow::Result<Subject> {
        let mut subject = Subject::new(&std::env::temp_dir(), Transport::Tcp)?;
        let route = |port: &u16| format!("nats://127.0.0.1:{port}");
        let config = json!({
            "server_name": format!("nats-{index}"),
            "listen": format!("127.0.0.1:{}", subject.port),
            "jetstream": { "store_dir": "store", "sync_interval": "always" },
            "cluster": {
                "name": "bench",
                "listen": format!("127.0.0.1:{}", routes[index]),
                "routes": routes.iter().map(route).collect::<Vec<_>>(),
            },
        });
        subject.write("nats.conf", format!("{config:#}"))?;
        machine::pin(&[self.cores.subject, self.cores.load])
            .and_then(|()| subject.spawn(Command::new(program).args(["-c", "nats.conf"])))
            .and(machine::pin(&[self.cores.load]))?;
        let port = subject.port;
        subject.wait_until(|| std::net::TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok())?;
        Ok(subject)
    }

    fn start(
        &self,
        subject: &mut Subject,
        mut command: Command,
        cores: &[usize],
    ) -> anyhow::Result<Duration> {
        subject.kill();
        let started = Instant::now();
        machine::pin(cores)
            .and_then(|()| subject.spawn(&mut command))
            .and(machine::pin(&[self.cores.load]))?;
        let target = Target::new(subject.transport, (tenant_address(0), subject.port).into());
        let query = &queries("www")[0];
        let ask = || async { target.connect().await?.ask(query).await };
        subject.wait_until(|| {
            crate::block_on(async {
                tokio::time::timeout(Duration::from_millis(100), ask()).await?
            })
            .is_ok()
        })?;
        Ok(started.elapsed())
    }
}

impl Subject {
    fn new(parent: &Path, transport: Transport) -> anyhow::Result<Self> {
        let subject = Self {
            child: None,
            directory: tempfile::tempdir_in(parent)?,
            port: free_port(),
            transport,
            ulimit: None,
        };
        let (certificate, key) = namegate::tls::self_signed(&["localhost"])?;
        subject
            .write("cert.pem", certificate)
            .and(subject.write("key.pem", key))?;
        Ok(subject)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> anyhow::Result<()> {
        Ok(std::fs::write(self.path(name), contents)?)
    }

    /// Has namegate listen for `transport` too, on the next port.
    pub fn add_listener(&self, transport: Transport) -> anyhow::Result<()> {
        let mut settings: Value =
            serde_json::from_slice(&std::fs::read(self.path("namegate.json"))?)?;
        let other =
            json!({ "address": format!("0.0.0.0:{}", self.port + 1), "protocols": [transport] });
        settings["listen"] = json!([settings["listen"][0], other]);
        self.write("namegate.json", settings.to_string())
    }

    pub fn metrics_address(&self) -> anyhow::Result<SocketAddr> {
        let status: Value =
            serde_json::from_str(&self.call("GET", "/v1/status", String::new())?)?;
        Ok(serde_json::from_value(status["metrics"].clone())?)
    }

    fn spawn(&mut self, command: &mut Command) -> anyhow::Result<()> {
        let log = std::fs::File::create(self.path("log"))?;
        command
            .current_dir(self.path(""))
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log);
        self.child = Some(command.spawn().with_context(|| format!("{command:?}"))?);
        Ok(())
    }

    fn wait_until(&mut self, mut is_serving: impl FnMut() -> bool) -> anyhow::Result<()> {
        let started = Instant::now();
        while !is_serving() {
            let has_ended = self
                .child
                .as_mut()
                .is_none_or(|child| !matches!(child.try_wait(), Ok(None)));
            if has_ended || started.elapsed() > Duration::from_secs(900) {
                bail!(
                    "it did not start:\n{}",
                    std::fs::read_to_string(self.path("log"))?
                );
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }

    pub fn id(&self) -> u32 {
        self.child.as_ref().map_or(0, Child::id)
    }

    pub fn cpu_seconds(&self) -> anyhow::Result<f64> {
        machine::cpu_seconds(self.id())
    }

    pub fn peak_mib(&self) -> anyhow::Result<f64> {
        Ok(machine::status(self.id(), "VmHWM")? / 1024.0)
    }

    pub fn resident_mib(&self) -> anyhow::Result<f64> {
        Ok(machine::status(self.id(), "VmRSS")? / 1024.0)
    }

    /// A request to namegate's admin socket, which must succeed.
    pub fn call(&self, method: &str, path: &str, body: String) -> anyhow::Result<String> {
        let client = AdminClient::new(&self.path("state/admin.sock"));
        let (status, reply) = crate::block_on(client.call(method.parse()?, path, body.into()))?;
        let reply = String::from_utf8_lossy(&reply).into_owned();
        ensure!(status.is_success(), "{method} {path}: {reply}");
        Ok(reply)
    }

    /// The sum of all series of these metrics.
    pub fn total(&self, names: &[&str]) -> anyhow::Result<f64> {
        let text = self.call("GET", "/metrics", String::new())?;
        let series = text
            .lines()
            .filter(|line| names.contains(&line.split(['{', ' ']).next().unwrap_or_default()));
        Ok(series
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
            .sum())
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        self.kill();
    }
}
