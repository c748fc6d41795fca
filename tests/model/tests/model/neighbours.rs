//! A hostile tenant beside a quiet one, which must lose no query.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use fastrand::Rng;
use namegate_core::client::{Client, Transport};
use namegate_core::engine::MAX_IN_FLIGHT;
use namegate_core::outcome::Reason;
use namegate_core::state::Options;
use namegate_core::wire::{flag, get_u16, set_u16};
use namegate_model::{
    BackendQuery, Backends, Connection, Delivery, KEY, KEYED_CODE, Query, Value, World, for_seeds,
    json, pick, valid_rules,
};

const QUIET: Ipv4Addr = Ipv4Addr::new(10, 53, 0, 1);

/// It never answers a name that starts with `hang`, and closes on one that starts with `close`.
struct Backend {
    latency: Duration,
    /// It loses the first datagram for a name that starts with `lost`.
    lost: Vec<Vec<u8>>,
}

impl Backends for Backend {
    fn connect(&mut self, _: &Connection) -> Option<(Duration, Delivery)> {
        Some((Duration::from_micros(200), Delivery::Connected))
    }

    fn serve(&mut self, query: &BackendQuery) -> Vec<(Duration, Delivery)> {
        let name = query.view().name();
        let is_udp = query.connection.is_udp;
        if name[1..].starts_with(b"close") && !is_udp {
            return vec![(self.latency, Delivery::Closed)];
        }
        if name[1..].starts_with(b"lost") && is_udp && !self.lost.iter().any(|it| it == name) {
            self.lost.push(name.into());
            return Vec::new();
        }
        if name[1..].starts_with(b"hang") {
            return Vec::new();
        }
        let mut reply = query.bytes.clone();
        set_u16(&mut reply, 2, get_u16(&query.bytes, 2) | flag::QR);
        vec![(self.latency, Delivery::Message(reply))]
    }
}

fn start(rules: &Value, workers: usize, latency_ms: u64, random: &mut Rng) -> World<Backend> {
    let backend = Backend {
        latency: Duration::from_millis(latency_ms),
        lost: Vec::new(),
    };
    let mut world = World::new(backend, workers, 64 << 10, random.fork());
    let parsed = valid_rules(&rules.to_string());
    let report = world
        .controller
        .apply(Ok(parsed), &|_| None, Options::default());
    assert!(report.outcome.is_success());
    world.install_published();
    world
}

fn send(world: &mut World<Backend>, to: Ipv4Addr, name: String, random: &mut Rng) -> usize {
    let source = SocketAddr::from(([10, 9, random.u8(..), random.u8(..)], random.u16(1..)));
    let client = Client::new(Transport::Udp, source, (to, 53).into());
    world.send(
        random.usize(..world.workers()),
        client,
        Query::from(name).bytes(),
    )
}

fn reason(world: &World<Backend>, query: usize) -> Reason {
    let ending = world.queries()[query].ending.as_ref().expect("it ended");
    ending.decision.as_ref().expect("it was observed").reason
}

/// Whether it has ended with NOERROR.
fn is_answered(world: &World<Backend>, query: usize) -> bool {
    let ending = world.queries()[query].ending.as_ref();
    let reply = ending.and_then(|it| it.reply.as_ref());
    reply.is_some_and(|it| get_u16(it, 2) & 0xf == 0)
}

fn many_tenants(count: u32, pools: Value, pool_of: impl Fn(u32) -> String) -> Value {
    let mut rules = json!({ "pools": pools });
    for number in 0..count {
        let address = Ipv4Addr::from_bits(QUIET.to_bits() + number);
        rules["tenants"][format!("t{number}")] =
            json!({ "addresses": [address], "routes": { ".": pool_of(number) } });
    }
    rules
}

#[test]
fn a_quiet_tenant_loses_no_query_beside_a_hostile_one() {
    for_seeds(60, |random| {
        let identity = pick(
            random,
            &[
                "proxy-tenant",
                "proxy-client",
                "proxy-exact",
                "edns",
                "none",
            ],
        );
        let pool = json!({
            "backends": &["192.0.2.1", "192.0.2.2"][..random.usize(1..=2)],
            "identity": identity,
            "edns": (identity == "edns").then(|| json!({ "code": KEYED_CODE, "key": KEY })),
            "transport": pick(random, &["tcp", "tcp", "udp"]),
            "max_connections": pick(random, &[8, 32, 128]),
            "cache": random.bool(),
        });
        let rules = json!({
            "pools": { "main": pool },
            "tenants": {
                "quiet": { "addresses": [QUIET], "routes": { ".": "main" } },
                "hostile": { "addresses": ["10.54.0.0/16"], "routes": { ".": "main" } },
            },
        });
        let mut world = start(&rules, random.usize(1..=2), pick(random, &[1, 55]), random);
        let sockets = pick(random, &[12, 10_000]);
        world.limit_sockets(sockets);
        let addresses = pick(random, &[1, 2000]);
        let labels = pick(
            random,
            &[["hang", "hang"], ["hang", "fine"], ["hang", "close"]],
        );
        let mut quiet = Vec::new();
        for millis in 0..3000 {
            let to = Ipv4Addr::from_bits(0x0a36_0000 + random.u32(..addresses));
            send(
                &mut world,
                to,
                format!("{}{millis}.test", pick(random, &labels)),
                random,
            );
            if millis % 50 == 0 {
                let label = if random.u8(..20) == 0 { "lost" } else { "fine" };
                quiet.push(send(
                    &mut world,
                    QUIET,
                    format!("{label}{millis}.quiet"),
                    random,
                ));
            }
            world.wait(Duration::from_millis(1));
            assert!(world.open_sockets() <= sockets);
        }
        world.wait(Duration::from_secs(30));
        world.assert_nothing_is_left();
        for query in quiet {
            let context = format!("{pool} {labels:?}, {addresses} addresses, {sockets} sockets");
            assert_eq!(
                reason(&world, query),
                Reason::Backend,
                "query {query}: {context}"
            );
        }
    });
}

#[test]
fn tenants_that_take_turns_at_a_slow_backend_are_all_answered_and_leave_few_ports_waiting() {
    for_seeds(2, |random| {
        let pools = json!({ "main": { "backends": ["192.0.2.1"] } });
        let mut world = start(&many_tenants(1000, pools, |_| "main".into()), 2, 55, random);
        for count in 0..6000 {
            let to = Ipv4Addr::from_bits(QUIET.to_bits() + random.u32(..1000));
            send(&mut world, to, format!("n{count}.test"), random);
            world.wait(Duration::from_micros(333));
        }
        world.wait(Duration::from_secs(30));
        assert!((0..6000).all(|query| reason(&world, query) == Reason::Backend));
        let waiting = world
            .connections()
            .iter()
            .filter(|it| it.keeps_its_port.get());
        assert!(world.connections().len() > 2000 && waiting.count() <= 128);
    });
}

#[test]
fn backends_share_a_workers_sockets() {
    for_seeds(4, |random| {
        let transport = pick(random, &["tcp", "tcp", "udp"]);
        let pool = |number| {
            let backend = format!("192.0.2.{number}");
            (
                format!("p{number}"),
                json!({ "backends": [backend], "transport": transport }),
            )
        };
        let rules = many_tenants(1000, (1..=10).map(pool).collect(), |it| {
            format!("p{}", it % 10 + 1)
        });
        let mut world = start(&rules, 1, 5, random);
        world.limit_sockets(24);
        for count in 0..3000 {
            let to = Ipv4Addr::from_bits(QUIET.to_bits() + random.u32(..1000));
            send(&mut world, to, format!("n{count}.test"), random);
            world.wait(Duration::from_micros(500));
            assert!(world.open_sockets() <= 24);
        }
        world.wait(Duration::from_secs(30));
        world.assert_nothing_is_left();
        assert!((0..3000).all(|query| reason(&world, query) == Reason::Backend));
    });
}

#[test]
fn udp_sockets_that_hung_queries_keep_open_leave_room_for_a_connection() {
    let random = &mut Rng::with_seed(1);
    let pools = json!({ "main": { "backends": ["192.0.2.1"], "transport": "udp" } });
    let mut world = start(&many_tenants(2, pools, |_| "main".into()), 1, 55, random);
    world.limit_sockets(8);
    let hostile = Ipv4Addr::from_bits(QUIET.to_bits() + 1);
    let client = Client::new(
        Transport::Tcp,
        ([10, 9, 0, 1], 1).into(),
        (QUIET, 53).into(),
    );
    let mut quiet = Vec::new();
    for count in 0..20_000 {
        let label = if count % 100 == 0 { "hang" } else { "fine" };
        send(&mut world, hostile, format!("{label}.test"), random);
        if count % 500 == 499 {
            quiet.push(world.send(0, client, Query::from("fine.quiet").bytes()));
        }
        world.wait(Duration::from_micros(100));
    }
    world.wait(Duration::from_secs(30));
    for query in quiet {
        let asked = &world.queries()[query];
        assert_eq!(reason(&world, query), Reason::Backend);
        assert!(asked.ending.as_ref().unwrap().at - asked.at < Duration::from_millis(60));
    }
}

#[test]
fn when_a_worker_is_full_its_largest_holder_gives_way() {
    let random = &mut Rng::with_seed(1);
    let pools = json!({ "main": { "backends": ["192.0.2.1"], "identity": "none" } });
    let mut rules = many_tenants(3, pools, |_| "main".into());
    let hostile = [1, 2].map(|number| Ipv4Addr::from_bits(QUIET.to_bits() + number));
    for name in ["t1", "t2"] {
        rules["tenants"][name]["limits"] = json!({ "in_flight": MAX_IN_FLIGHT / 2 });
    }
    let mut world = start(&rules, 1, 1, random);
    for count in 0..MAX_IN_FLIGHT {
        send(&mut world, hostile[count % 2], "hang.test".into(), random);
    }
    let quiet = send(&mut world, QUIET, "fine.test".into(), random);
    world.wait(Duration::from_millis(100));
    assert_eq!(reason(&world, quiet), Reason::Backend);
    let ended = world.queries().iter().filter(|it| it.ending.is_some());
    assert_eq!(ended.count(), 2);
    // The one that gave way was its holder's oldest.
    assert!(world.queries()[..2].iter().any(|it| it.ending.is_some()));
}

#[test]
fn a_tenant_that_runs_out_of_retries_leaves_the_shared_connections_for_a_while() {
    let random = &mut Rng::with_seed(1);
    let pool = json!({ "backends": ["192.0.2.1"], "identity": "none", "timeout_ms": 2000 });
    let rules = many_tenants(2, json!({ "main": pool }), |_| "main".into());
    let mut world = start(&rules, 1, 1, random);
    let hostile = Ipv4Addr::from_bits(QUIET.to_bits() + 1);
    let share_a_connection = |world: &mut World<Backend>, random: &mut Rng| {
        let [first, second] = [QUIET, hostile].map(|tenant| {
            let query = send(world, tenant, "fine.test".into(), random);
            world.wait(Duration::from_millis(20));
            assert!(is_answered(world, query));
            world.sends().last().unwrap().connection.index
        });
        first == second
    };
    assert!(share_a_connection(&mut world, random));
    for count in 0..2000 {
        let label = ["hang", "fine"][count % 2];
        send(&mut world, hostile, format!("{label}{count}.test"), random);
        world.wait(Duration::from_millis(1));
    }
    world.wait(Duration::from_secs(3));
    assert!(!share_a_connection(&mut world, random));
    world.wait(Duration::from_secs(11));
    assert!(share_a_connection(&mut world, random));
}

#[test]
fn a_probe_is_sent_and_retried_when_its_tenant_is_full_and_the_retries_are_spent() {
    let random = &mut Rng::with_seed(1);
    let pools = json!({ "main": { "backends": ["192.0.2.1"], "transport": "udp" } });
    let mut rules = many_tenants(1, pools, |_| "main".into());
    rules["tenants"]["t0"]["limits"] = json!({ "in_flight": 900 });
    let mut world = start(&rules, 1, 1, random);
    for count in 0..900 {
        send(&mut world, QUIET, format!("hang{count}.test"), random);
    }
    world.wait(Duration::from_millis(1));
    let refused = send(&mut world, QUIET, "fine.test".into(), random);
    assert_eq!(reason(&world, refused), Reason::InFlightLimit);
    let probe = world.probe("t0", "main", Query::from("lost.test").bytes());
    world.wait(Duration::from_secs(30));
    assert_eq!(world.backends.lost.len(), 1);
    assert!(is_answered(&world, probe));
}

#[test]
fn a_probe_gets_the_next_connection_however_many_tenants_wait() {
    let random = &mut Rng::with_seed(1);
    let pools = json!({ "main": { "backends": ["192.0.2.1"], "max_connections": 1 } });
    let mut world = start(&many_tenants(31, pools, |_| "main".into()), 1, 5, random);
    for number in 0..30 {
        let to = Ipv4Addr::from_bits(QUIET.to_bits() + number);
        send(&mut world, to, "fine.test".into(), random);
    }
    let probe = world.probe("t30", "main", Query::from("fine.test").bytes());
    world.wait_for(probe, Duration::from_secs(30));
    assert!(is_answered(&world, probe));
    let ahead = (0..probe).filter(|query| is_answered(&world, *query));
    assert!(ahead.count() <= 2);
}
