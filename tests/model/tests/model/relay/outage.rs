//! The cache over long spans of time.

use std::time::Duration;

use fastrand::Rng;
use namegate_core::client::Client;
use namegate_core::snapshot::Liveness;
use namegate_core::state::Options;
use namegate_model::*;

use super::faults::{Faults, FaultyBackends};

const SECOND: Duration = Duration::from_secs(1);

struct Proxy {
    world: World<FaultyBackends>,
    random: Rng,
}

impl Proxy {
    fn start(random: &mut Rng) -> Self {
        let rules = json!({
            "pools": { "one": { "backends": ["192.0.2.1", "192.0.2.2"], "cache": true } },
            "tenants": { "acme": { "addresses": ["10.0.0.1"], "routes": { ".": "one" } } },
        });
        let backends = FaultyBackends::new(Faults::default(), random.fork());
        let mut world = World::new(backends, 2, 16 << 10, random.fork());
        let rules = valid_rules(&rules.to_string());
        world
            .controller
            .apply(Ok(rules), &|_| None, Options::default());
        world.install_published();
        Self {
            world,
            random: random.fork(),
        }
    }

    fn send(&mut self, name: &str) -> usize {
        let source = ([10, 9, 0, 1], 1).into();
        let client = Client::new(Transport::Udp, source, ([10, 0, 0, 1], 53).into());
        self.world
            .send(self.random.usize(..2), client, Query::from(name).bytes())
    }

    fn reply(&self, query: usize) -> Reply {
        let ending = self.world.queries()[query].ending.as_ref().unwrap();
        Reply::new(ending.reply.clone().unwrap())
    }

    fn took(&self, query: usize) -> Duration {
        let query = &self.world.queries()[query];
        query.ending.as_ref().unwrap().at - query.at
    }
}

#[test]
fn through_a_minutes_outage_cached_names_resolve_and_the_rest_fail_promptly() {
    for_seeds(20, |random| {
        let mut proxy = Proxy::start(random);
        proxy.send("known.test");
        proxy.world.wait(SECOND / 10);
        let is_frozen = random.bool();
        let faults = &mut proxy.world.backends.faults;
        if is_frozen {
            faults.lose = 100;
        } else {
            faults.refuse = 100;
            faults.close = 100;
        }
        let mut seconds = Vec::new();
        for second in 0..60 {
            if second == 3 {
                for compiled in &proxy.world.controller.snapshot().backends {
                    compiled.backend.set_liveness(Liveness::Dead);
                }
            }
            seconds.push([
                proxy.send("known.test"),
                proxy.send(&format!("new{second}.test")),
            ]);
            proxy.world.wait(SECOND);
        }
        proxy.world.wait(SECOND);
        for (second, [known, new]) in seconds.into_iter().enumerate() {
            assert_eq!(
                proxy.reply(known).text(),
                "known.test 0",
                "it is the first answer"
            );
            assert_eq!(proxy.reply(known).why().1, (second >= 5).then_some(3));
            assert_eq!(
                proxy.reply(new).why(),
                (SERVFAIL, Some(if is_frozen { 22 } else { 23 }))
            );
            assert!(proxy.took(new) <= Duration::from_millis(if second < 3 { 2010 } else { 510 }));
        }

        proxy.world.backends.faults = Faults::default();
        let recovered = proxy.send("after.test");
        proxy.world.wait(3600 * SECOND);
        assert_eq!(proxy.reply(recovered).rcode(), NOERROR);
        proxy.world.backends.faults.refuse = 100;
        let too_old = proxy.send("known.test");
        proxy.world.wait(SECOND);
        assert_eq!(
            proxy.reply(too_old).rcode(),
            SERVFAIL,
            "stale lasts an hour"
        );
    });
}

#[test]
fn a_busy_name_ages_and_is_refreshed_before_it_expires() {
    let mut proxy = Proxy::start(&mut Rng::with_seed(1));
    for _ in 0..140 {
        proxy.send("busy.test");
        proxy.world.wait(SECOND / 10);
    }
    let mut ttls = Vec::new();
    for hit in 1..140 {
        assert_eq!(proxy.took(hit), Duration::ZERO, "it waited");
        ttls.push(proxy.reply(hit).ttl());
    }
    ttls.dedup();
    assert_eq!(ttls[..6], [5, 4, 3, 2, 1, 5]);
    assert_eq!(proxy.world.sends().len(), 4);
}
