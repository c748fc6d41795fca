//! What a quiet tenant loses beside a bad one. The proxy has two workers and its default settings,
//! and the backend is across a veth. Queries are counted, since latency is noisy.

mod clients;

use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::Context;
use namegate_core::client::Transport::{self, Doh, Doq, Tcp, Udp};
use serde_json::{Value, json};

use super::{Suite, checked};
use crate::harness::{self, Harness, Subject};
use crate::load::{self, LoadStats, Pace, Plan, Server};
use crate::network::{self, FarNetwork};
use crate::servers::backend::{Backend, Faults};

const QUIET_RATE: f64 = 500.0;
/// The bad tenant's prefix starts here.
const BAD: Ipv4Addr = Ipv4Addr::new(127, 2, 0, 1);

/// Gives the queries that must all have been answered.
type Case = fn(&mut Trial<'_>) -> anyhow::Result<LoadStats>;

const CASES: [(&str, &str, Case); 14] = [
    (
        "ports",
        "1,000 tenants take turns at a 55 ms backend",
        ports,
    ),
    (
        "unread-tcp",
        "64 TCP connections read no 64 KB answer",
        |it| unread(it, Tcp),
    ),
    ("unread-doh", "the same over DoH", |it| unread(it, Doh)),
    ("unread-doq", "the same over DoQ", |it| unread(it, Doq)),
    ("arp", "100 clients answer no ARP", silent_clients),
    ("hang", "names that time out, to 2,000 addresses", |it| {
        hanging(it, json!({}), 0)
    }),
    (
        "retries",
        "the same, on a UDP backend that loses 5%",
        |it| hanging(it, json!({ "transport": "udp" }), 5),
    ),
    (
        "pipelines",
        "2,400 TCP connections, with `qps = 100`",
        pipelines,
    ),
    ("flood", "a UDP flood of 200,000 a second", flood),
    (
        "cache",
        "500 cached names beside 5,000 idle tenants",
        idle_tenants,
    ),
    (
        "descriptors",
        "1,024 descriptors, 10 backends, 1,000 tenants",
        few_descriptors,
    ),
    (
        "restarts",
        "it makes a platform policy with an 8 MB start panic",
        restarts,
    ),
    (
        "policy",
        "its own policy loops, burns fuel, eats memory and logs",
        own_policy,
    ),
    (
        "addresses",
        "2 GiB of address space, 500 tenants with policies",
        small_address_space,
    ),
];

/// One case's network and programs.
struct Trial<'a> {
    harness: &'a Harness,
    misbehaving: Value,
    subject: Option<Subject>,
    backends: Vec<Backend>,
    network: FarNetwork,
    figures: Vec<(&'static str, f64)>,
}

pub fn run(suite: &mut Suite<'_>) -> anyhow::Result<()> {
    for (id, title, case) in CASES {
        let id = format!("neighbour-{id}");
        if !suite.options.wants("neighbours") && !suite.options.wants(&id) {
            continue;
        }
        let (true, Some(module)) = (network::is_private(), &suite.options.misbehaving) else {
            suite.results.leave_out("the neighbours");
            return Ok(());
        };
        let mut trial = Trial {
            harness: &suite.harness,
            misbehaving: json!({ "name": "bad", "module": std::path::absolute(module)? }),
            subject: None,
            backends: Vec::new(),
            network: FarNetwork::new()?,
            figures: Vec::new(),
        };
        let stats = case(&mut trial)
            .and_then(checked)
            .with_context(|| id.clone())?;
        let mut row = suite
            .results
            .row("Beside a bad neighbour", &id, title.into());
        row.add("asked", stats.sent as f64)
            .add("unanswered", (stats.lost + stats.errors) as f64)
            .add("peak MiB", trial.subject().peak_mib()?);
        for (column, value) in &trial.figures {
            row.add(column, *value);
        }
    }
    Ok(())
}

impl Trial<'_> {
    fn backend(&mut self, faults: Faults) -> anyhow::Result<SocketAddr> {
        let address = (self.network.far(), harness::free_port()).into();
        self.backends
            .push(self.network.inside(|| Backend::start(address, faults))?);
        Ok(address)
    }

    /// The quiet tenant is `t0`, and the other is `bad`.
    fn two_tenants(&mut self, pool: Value, faults: Faults) -> anyhow::Result<Value> {
        let mut rules = harness::rules(self.backend(faults)?, 1, pool);
        rules["tenants"]["bad"] =
            json!({ "addresses": ["127.2.0.0/16", self.network.near()], "pools": ["main"] });
        Ok(rules)
    }

    /// It listens for UDP, and for `transport` too. `ulimit` is what that command is given.
    fn start(
        &mut self,
        rules: &Value,
        transport: Transport,
        ulimit: Option<&str>,
    ) -> anyhow::Result<()> {
        let mut subject = self.harness.prepare_namegate(Udp, 2, rules)?;
        subject.ulimit = ulimit.map(Into::into);
        if transport != Udp {
            subject.add_listener(transport)?;
        }
        self.harness.start_namegate(&mut subject, 2)?;
        self.subject = Some(subject);
        Ok(())
    }

    fn subject(&self) -> &Subject {
        self.subject.as_ref().expect("each case starts one")
    }

    /// Spread over the first `tenants`. It lasts long enough for the neighbour's queries to time out.
    fn quiet(&self, tenants: usize, rate: f64) -> Plan {
        Plan {
            pace: Pace::Open { rate },
            duration: self.harness.duration * 3,
            ..self.harness.plan(self.subject(), tenants)
        }
    }

    fn bad(&self, label: &str, addresses: u32, rate: f64) -> Plan {
        let server = |index| Server {
            address: (
                Ipv4Addr::from_bits(BAD.to_bits() + index),
                self.subject().port,
            )
                .into(),
            answer: None,
        };
        Plan {
            servers: (0..addresses).map(server).collect(),
            queries: harness::queries(label),
            timeout: Duration::from_millis(100),
            ..self.quiet(1, rate)
        }
    }

    fn quiet_beside(&self, bad: &Plan) -> anyhow::Result<LoadStats> {
        Ok(load::run_together(&[&self.quiet(1, QUIET_RATE), bad])?.remove(0))
    }

    /// `bad` runs on a thread of its own, and what it gives is kept to the end.
    fn quiet_during<T: Send>(
        &self,
        bad: impl FnOnce() -> anyhow::Result<T> + Send,
    ) -> anyhow::Result<LoadStats> {
        let quiet = self.quiet(1, QUIET_RATE);
        std::thread::scope(|scope| {
            let bad = scope.spawn(bad);
            let stats = quiet.run();
            bad.join().expect("it does not panic").and(stats)
        })
    }

    fn other_listener(&self) -> SocketAddr {
        (BAD, self.subject().port + 1).into()
    }
}

fn ports(trial: &mut Trial<'_>) -> anyhow::Result<LoadStats> {
    let backend = trial.backend(Faults {
        delay: Duration::from_millis(55),
        ..Faults::default()
    })?;
    trial.start(&harness::rules(backend, 1000, json!({})), Udp, None)?;
    let stats = Plan {
        duration: trial.harness.duration * 10,
        ..trial.quiet(1000, 3000.0)
    }
    .run()?;
    trial
        .figures
        .push(("ports in TIME_WAIT", trial.network.waiting_ports()? as f64));
    Ok(stats)
}

fn unread(trial: &mut Trial<'_>, transport: Transport) -> anyhow::Result<LoadStats> {
    let rules = trial.two_tenants(
        json!({}),
        Faults {
            delay: Duration::from_millis(30),
            ..Faults::default()
        },
    )?;
    trial.start(&rules, transport, None)?;
    let address = trial.other_listener();
    let pace = trial.harness.duration / 32;
    trial.quiet_during(|| clients::ask_and_never_read(transport, address, 64, pace))
}

fn silent_clients(trial: &mut Trial<'_>) -> anyhow::Result<LoadStats> {
    let rules = trial.two_tenants(json!({}), Faults::default())?;
    trial.start(&rules, Udp, None)?;
    let network = &trial.network;
    let mut bad = trial.bad("www", 1, 10_000.0);
    bad.servers[0].address.set_ip(network.near().into());
    bad.sources = (0..100).map(|index| network.silent(index).into()).collect();
    bad.connections = 100;
    trial.quiet_during(|| network.inside(|| bad.run()))
}

fn hanging(trial: &mut Trial<'_>, pool: Value, loss_percent: u8) -> anyhow::Result<LoadStats> {
    let rules = trial.two_tenants(
        pool,
        Faults {
            loss_percent,
            ..Faults::default()
        },
    )?;
    trial.start(&rules, Udp, None)?;
    trial.quiet_beside(&trial.bad("hang", 2000, 1000.0))
}

fn pipelines(trial: &mut Trial<'_>) -> anyhow::Result<LoadStats> {
    let mut rules = trial.two_tenants(json!({}), Faults::default())?;
    rules["tenants"]["bad"]["limits"] = json!({ "qps": 100 });
    trial.start(&rules, Tcp, None)?;
    let address = trial.other_listener();
    let duration = trial.quiet(1, QUIET_RATE).duration;
    trial.quiet_during(|| clients::pipeline(address, 2400, duration))
}

fn flood(trial: &mut Trial<'_>) -> anyhow::Result<LoadStats> {
    let mut rules = trial.two_tenants(json!({}), Faults::default())?;
    rules["tenants"]["bad"]["limits"] = json!({ "qps": 100 });
    trial.start(&rules, Udp, None)?;
    let address = (BAD, trial.subject().port).into();
    let duration = trial.quiet(1, QUIET_RATE).duration;
    let stats = trial.quiet_during(|| clients::flood(address, 200_000.0, duration))?;
    let shed = trial.subject().total(&["namegate_clients_shed_total"])?;
    trial.figures.push(("datagrams shed", shed));
    Ok(stats)
}

fn idle_tenants(trial: &mut Trial<'_>) -> anyhow::Result<LoadStats> {
    let backend = trial.backend(Faults::default())?;
    trial.start(
        &harness::rules(backend, 5001, json!({ "cache": true })),
        Udp,
        None,
    )?;
    let mut plan = trial.quiet(1, 2000.0);
    plan.queries.truncate(500);
    let stats = plan.run()?;
    let misses = trial.subject().total(&["namegate_backend_queries_total"])?;
    trial.figures.push(("sent to the backend", misses));
    Ok(stats)
}

/// The metrics port is also full of idle connections.
fn few_descriptors(trial: &mut Trial<'_>) -> anyhow::Result<LoadStats> {
    let backends = (0..10)
        .map(|_| trial.backend(Faults::default()))
        .collect::<anyhow::Result<Vec<_>>>()?;
    let mut rules = harness::rules(backends[0], 1000, json!({}));
    rules["pools"]["main"]["backends"] = json!(backends);
    trial.start(&rules, Udp, Some("-n 1024"))?;
    let metrics = trial.subject().metrics_address()?;
    let _idle = (0..256)
        .map(|_| TcpStream::connect(metrics))
        .collect::<Result<Vec<_>, _>>()?;
    let stats = trial.quiet(1000, 3000.0).run()?;
    let failed = (0..10).filter(|_| !clients::is_healthy(metrics)).count();
    trial.figures.push(("failed health checks", failed as f64));
    Ok(stats)
}

fn restarts(trial: &mut Trial<'_>) -> anyhow::Result<LoadStats> {
    let mut rules = trial.two_tenants(json!({}), Faults::default())?;
    let mut policy = trial.misbehaving.clone();
    policy["settings"] = json!({ "start_mb": 8 });
    rules["policies"] = json!([policy, rules["policies"][0]]);
    trial.start(&rules, Udp, None)?;
    trial.quiet_beside(&trial.bad("panic", 1, 10.0))
}

fn own_policy(trial: &mut Trial<'_>) -> anyhow::Result<LoadStats> {
    let mut rules = trial.two_tenants(json!({}), Faults::default())?;
    rules["tenants"]["bad"]["policies"] = json!([trial.misbehaving]);
    trial.start(&rules, Udp, None)?;
    let mut bad = trial.bad("loop", 1, 4000.0);
    bad.queries = ["loop", "burn", "eat", "log"]
        .map(|label| harness::queries(label).remove(0))
        .into();
    trial.quiet_beside(&bad)
}

fn small_address_space(trial: &mut Trial<'_>) -> anyhow::Result<LoadStats> {
    let mut rules = harness::rules(
        trial.backend(Faults::default())?,
        500,
        json!({ "transport": "udp" }),
    );
    for index in 0..500 {
        rules["tenants"][format!("t{index}")]["policies"] = json!([trial.misbehaving]);
    }
    trial.start(&rules, Udp, Some("-v 2097152"))?;
    trial.quiet(500, QUIET_RATE).run()
}
