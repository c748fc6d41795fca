//! The search for loops, with a real engine for its probes to come back to.

use namegate_core::client::Client;
use namegate_core::engine::{
    CloseMode, ConnectParams, ConnectionId, Engine, Event, Io, WorkerIndex,
};
use namegate_core::outcome::Reason;
use namegate_core::wire::proxy::{self, Origin};

use super::*;

/// The last byte of each tenant's address.
const ACME: u8 = 1;
const GLOBEX: u8 = 2;
/// Its queries go to another pool.
const OTHER: u8 = 3;

/// No backend ever answers, so a query that is not stopped stays in flight.
#[derive(Default)]
struct Silent {
    stopped: usize,
}

impl Io for Silent {
    type ReplyTarget = ();

    fn reply(&mut self, (): (), _: Option<&[u8]>) -> bool {
        true
    }

    fn open(&mut self, _: ConnectionId, _: ConnectParams) {}

    fn wake(&mut self, _: ConnectionId) {}

    fn close(&mut self, _: ConnectionId, _: CloseMode) {}

    fn is_observed(&self) -> bool {
        true
    }

    fn observe(&mut self, event: &Event<'_>) {
        self.stopped += usize::from(event.reason == Reason::ForwardingLoop);
    }
}

/// Its pool `main` is failing.
struct Proxy {
    node: Node,
    engine: Engine<Silent, ScriptedPolicies>,
    nonce: u64,
}

impl Proxy {
    fn new(identity: &str) -> Self {
        let tenant = |number: u8, pool: &str| json!({ "addresses": [format!("127.0.1.{number}")], "routes": { ".": pool } });
        let mut node = Node::new();
        let rules = json!({
            "pools": {
                "main": {
                    "backends": ["127.0.0.1:1"],
                    "identity": identity,
                    "health": { "tenant": "acme" },
                },
                "public": { "backends": ["127.0.0.1:2"], "required": false },
            },
            "tenants": {
                "acme": tenant(ACME, "main"),
                "globex": tenant(GLOBEX, "main"),
                "other": tenant(OTHER, "public"),
            },
        });
        node.install(&rules, &[]);
        node.probe_pool("main", |_| SERVFAIL);
        let worker = WorkerIndex {
            index: 0,
            workers: 1,
        };
        let policies = ScriptedPolicies::default();
        let mut engine = Engine::new(Silent::default(), policies, worker, Arc::default(), [0; 32]);
        engine.install(node.snapshot.clone(), node.now);
        Self {
            node,
            engine,
            nonce: 1,
        }
    }

    /// Gives whether the query was stopped.
    fn ask(&mut self, tenant: u8, query: &[u8]) -> bool {
        let source = ([127, 0, 0, 1], 4000).into();
        let client = Client::new(Transport::Udp, source, ([127, 0, 1, tenant], 53).into());
        let before = self.engine.io().stopped;
        self.engine.on_query(query, &client, (), self.node.now);
        self.engine.io().stopped > before
    }

    /// `backend` is shown each probe and its tenant, and gives the response code.
    fn search(&mut self, mut backend: impl FnMut(&mut Self, u8, Vec<u8>) -> u16) {
        let id = self.node.probe_id("main");
        for mut search in self.node.readiness.loop_searches(id, self.node.now) {
            while let Some(query) = search.next_query(self.nonce) {
                self.nonce += 1;
                let tenant = match proxy::parse(&query.header) {
                    Some(Origin::Client { destination, .. }) => last_byte(destination.ip()),
                    _ => 0,
                };
                let code = backend(self, tenant, query.message);
                search.on_reply(Ok(code));
            }
            self.node
                .readiness
                .on_loop_search(id, search, self.node.now);
        }
    }

    /// The backend sends each tenant's probes back as the tenant that `onward` gives, if any.
    fn search_with(&mut self, onward: impl Fn(u8) -> Option<u8>) {
        self.search(|proxy, tenant, query| {
            if let Some(to) = onward(tenant) {
                proxy.ask(to, &query);
            }
            SERVFAIL
        });
    }

    /// The tenants that the reason for being unready names, if that is a loop.
    fn named(&self) -> Option<&str> {
        let start = "pool main is not verified: forwarding loop: 127.0.0.1:1 sends names in \".\" \
                     back to this proxy, as tenant ";
        let mut reasons = self.node.readiness.why_not_ready().iter();
        reasons.find_map(|reason| reason.strip_prefix(start))
    }
}

fn last_byte(address: std::net::IpAddr) -> u8 {
    namegate_core::net::address_bits(address) as u8
}

#[test]
fn a_probe_that_comes_back_is_a_loop_only_if_it_would_go_round_again() {
    let named = |identity, onward: fn(u8) -> Option<u8>| {
        let mut proxy = Proxy::new(identity);
        proxy.search_with(onward);
        proxy.named().map(String::from).unwrap_or_default()
    };
    assert_eq!(named("none", |_| None), "");
    assert_eq!(named("none", |_| Some(OTHER)), "");
    assert_eq!(named("none", |_| Some(GLOBEX)), "globex");
    assert_eq!(named("proxy-tenant", Some), "acme");
    assert_eq!(
        named("proxy-tenant", |it| (it == ACME).then_some(GLOBEX)),
        ""
    );
    assert_eq!(named("proxy-tenant", |_| Some(GLOBEX)), "globex");
    let swap = |it| Some(ACME + GLOBEX - it);
    assert_eq!(named("proxy-tenant", swap), "acme and globex");
}

#[test]
fn a_replayed_or_guessed_name_is_no_loop() {
    let mut proxy = Proxy::new("none");
    let mut earlier = Query::from("namegate-loop-0000000000000000").bytes();
    for _ in 0..2 {
        proxy.search(|proxy, _, query| {
            assert!(!proxy.ask(ACME, &earlier));
            earlier = query;
            SERVFAIL
        });
        assert!(!proxy.ask(ACME, &earlier));
        assert_eq!(proxy.named(), None);
    }
}

#[test]
fn a_known_loop_limits_the_copies_of_a_query_for_its_tenant_alone() {
    let mut proxy = Proxy::new("none");
    let stops = |proxy: &mut Proxy, tenant, name: &str| {
        let query = Query::from(name).bytes();
        (0..6).filter(|_| proxy.ask(tenant, &query)).count()
    };
    assert_eq!(stops(&mut proxy, ACME, "before.test"), 0);
    proxy.search_with(|_| Some(ACME));
    assert_eq!(stops(&mut proxy, ACME, "a.test"), 2);
    assert_eq!(stops(&mut proxy, ACME, "A.TEST"), 6);
    assert_eq!(stops(&mut proxy, ACME, "b.test"), 2);
    assert_eq!(stops(&mut proxy, GLOBEX, "a.test"), 0);

    // Copies that have ended no longer count.
    proxy.node.wait(10_000);
    proxy.engine.on_time(proxy.node.now);
    assert_eq!(stops(&mut proxy, ACME, "a.test"), 2);
    proxy.search(|_, _, _| NXDOMAIN);
    assert_eq!(stops(&mut proxy, ACME, "a.test"), 0);
}

#[test]
fn a_loop_is_forgotten_after_five_probes_in_a_row_stay_away() {
    let mut proxy = Proxy::new("none");
    for _ in 0..2 {
        proxy.search_with(|_| Some(ACME));
        for _ in 0..4 {
            proxy.search_with(|_| None);
        }
        assert_eq!(proxy.named(), Some("acme"));
    }
    proxy.search_with(|_| None);
    assert_eq!(proxy.named(), None);
}
