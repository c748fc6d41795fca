//! Follow-up queries, under random aliases, loops, failing backends and withdrawals in mid-chain.

mod tenants;
mod zones;

use std::time::Duration;

use fastrand::Rng;
use namegate_core::client::Client;
use namegate_core::follow_up::MAX_FOLLOW_UPS;
use namegate_core::name;
use namegate_core::state::Options;
use namegate_core::wire::MessageRef;
use namegate_model::*;

use self::tenants::{Resolution, Tenants, address};
use self::zones::{End, Health, Pool, Servers, Zones};

#[test]
fn no_name_reaches_a_pool_that_its_routes_do_not_name() {
    for_seeds(150, |random| {
        let run = Run::complete(random);
        for send in run.world.sends() {
            let name = name::to_text(send.view().name());
            let pool = Pool::of(send.connection.backend.ip());
            let tenant = run.tenants(send.generation).at(send.told().unwrap());
            assert!(tenant.may_ask(pool, &name), "{name} went to {pool:?}");
        }
    });
}

#[test]
fn a_chain_ends_as_the_rules_say_at_the_moment_that_it_ends() {
    for_seeds(150, |random| {
        let run = Run::complete(random);
        for query in run.world.queries() {
            run.check(query);
        }
    });
}

/// Without this, the two tests above might pass because nothing of interest happens in them.
#[test]
fn the_runs_have_long_chains_loops_and_swaps_in_mid_chain() {
    let mut resolutions = Vec::new();
    let mut swaps_in_mid_chain = 0;
    for seed in 0..20 {
        let run = Run::complete(&mut Rng::with_seed(seed));
        for query in run.world.queries() {
            let resolution = run.expected(query);
            let ending = query.ending.as_ref().unwrap();
            if resolution.follow_ups > 0 && ending.generation > query.generation {
                swaps_in_mid_chain += 1;
            }
            resolutions.push(resolution);
        }
    }
    assert!(swaps_in_mid_chain > 20, "{swaps_in_mid_chain}");
    let is_long = |it: &Resolution| it.follow_ups >= 3 && matches!(it.end, End::Data(..));
    assert!(resolutions.iter().any(is_long));
    let is_loop = |it: &Resolution| (2..MAX_FOLLOW_UPS).contains(&it.follow_ups) && it.is_loop;
    assert!(resolutions.iter().any(is_loop));
}

struct Run {
    world: World<Servers>,
    /// What the workers serve once they have installed one, two, ... snapshots.
    history: Vec<Tenants>,
}

impl Run {
    fn complete(random: &mut Rng) -> Self {
        let health = pick(random, &[Health::Good, Health::OneBad, Health::Erratic]);
        let servers = Servers::new(Zones::random(random), health, random.fork());
        let mut run = Self {
            world: World::new(servers, 2, 64 << 10, random.fork()),
            history: Vec::new(),
        };
        tenants::add_policy(&run.world.policies);
        run.apply(Tenants::random(random));
        for _ in 0..80 {
            match random.u8(..100) {
                0..10 => run.change_rules(random),
                10..50 => {
                    let millis = pick(random, &[1, 2, 3, 5, 400, 6000]);
                    run.world.wait(Duration::from_millis(millis));
                }
                _ => run.send_query(random),
            }
        }
        run.world.wait(Duration::from_secs(30));
        run.world.assert_nothing_is_left();
        run
    }

    fn change_rules(&mut self, random: &mut Rng) {
        // What has been written to a new connection leaves under the rules that sent it.
        self.world.wait(Duration::ZERO);
        let host = random.u8(1..=2);
        let mut next = self.history.last().unwrap().clone();
        let tenant = next.get_mut(host);
        if tenant.has_gate() {
            self.world.controller.ungate(&tenant.name()).unwrap();
            tenant.lift_gates();
            return self.install(next);
        }
        match random.u8(..5) {
            0 => {
                self.world.controller.gate(&tenant.name()).unwrap();
                tenant.is_gated = true;
                self.install(next);
            }
            1 if tenant.corp.is_some() => {
                // The route is withdrawn by rules that do not compile, so a gate takes its place.
                tenant.is_corp_gated = true;
                let mut wanted = next.clone();
                wanted.get_mut(host).corp = None;
                self.push(&wanted, Compile::Fails);
                self.install(next);
            }
            choice => {
                let id = tenant.id;
                *tenant = tenants::Tenant::random(host, random);
                if choice != 2 {
                    tenant.id = id;
                }
                self.apply(next);
            }
        }
    }

    fn apply(&mut self, tenants: Tenants) {
        self.push(&tenants, Compile::Quick);
        self.install(tenants);
    }

    fn push(&mut self, tenants: &Tenants, compile: Compile) {
        let controller = &mut self.world.controller;
        controller.runtime_mut().compile = compile;
        let rules = valid_rules(&tenants.rules().to_string());
        let report = controller.apply(Ok(rules), &|_| None, Options::default());
        assert_eq!(report.outcome.is_success(), compile == Compile::Quick);
    }

    fn install(&mut self, tenants: Tenants) {
        assert_eq!(self.world.controller.runtime().published.len(), 1);
        self.history.push(tenants);
        self.world.install_published();
    }

    fn send_query(&mut self, random: &mut Rng) {
        let destination = (address(random.u8(1..=2)), 53).into();
        let client = Client::new(Transport::Tcp, ([10, 9, 0, 1], 1).into(), destination);
        let mut name = zones::random_name(random);
        if random.u8(..6) == 0 {
            name = format!("{}.{}", &name[..2], tenants::REWRITTEN);
        }
        self.world
            .send(random.usize(..2), client, Query::from(name).bytes());
    }

    fn tenants(&self, generation: usize) -> &Tenants {
        &self.history[generation - 1]
    }

    fn expected(&self, query: &ClientQuery) -> Resolution {
        let tenants = self.tenants(query.ending.as_ref().unwrap().generation);
        let name = name::to_text(MessageRef::parse(&query.bytes).unwrap().name());
        let tenant = tenants.at(query.client.destination.ip());
        tenant.resolve(&self.world.backends.zones, &name)
    }

    fn check(&self, query: &ClientQuery) {
        let ending = query.ending.as_ref().expect("it ended");
        assert!(ending.at - query.at <= Duration::from_millis(2010));
        let reply = Reply::new(ending.reply.clone().unwrap());
        let asked = MessageRef::parse(&query.bytes).unwrap();
        assert_eq!(reply.view().question(), asked.question());

        let (end, send) = zones::read_end(&reply);
        if end == End::Error && self.world.backends.health == Health::Erratic {
            return;
        }
        let reason = ending.decision.as_ref().unwrap().reason;
        let name = name::to_text(asked.name());
        assert_eq!(end, self.expected(query).end, "{name} ended by {reason}");
        if let Some(send) = send {
            let send = &self.world.sends()[send];
            let told = self.tenants(send.generation).at(send.told().unwrap());
            let owner = self.tenants(ending.generation);
            assert_eq!(told.id, owner.at(query.client.destination.ip()).id);
        }
    }
}
