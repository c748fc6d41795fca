//! The engine and the controller, under random queries, applies and faults.

mod config;
mod faults;
mod judge;
mod outage;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use namegate_core::client::Client;
use namegate_core::snapshot::Snapshot;
use namegate_core::state::{ApplyOutcome, Options};
use namegate_model::{Compile, Query, TRANSPORTS, World, for_seeds, pick, valid_rules};

use self::config::{Config, LABELS};
use self::faults::{Faults, FaultyBackends};
use self::judge::Judge;

const WORKERS: usize = 2;

#[test]
fn every_query_ends_once_with_its_own_tenants_answer_and_nothing_leaks() {
    for_seeds(1000, |random| {
        let mut run = Run::new(random);
        for _ in 0..150 {
            match random.u8(..100) {
                0..18 => run.step_rules(random),
                18..36 => {
                    let millis = pick(random, &[1, 1, 1, 10, 300, 6000]);
                    run.world.wait(Duration::from_millis(millis));
                }
                _ => run.send_query(random),
            }
        }
        while run.install_next() {}
        run.world.wait(Duration::from_secs(30));

        run.world.assert_nothing_is_left();
        let judge = Judge {
            world: &run.world,
            configs: &run.configs,
        };
        for query in run.world.queries() {
            judge.check(query);
        }
    });
}

struct Run {
    world: World<FaultyBackends>,
    /// One for each snapshot that the controller has published. The last is the active one.
    configs: Vec<Config>,
    /// As in the binary, all workers install one snapshot before any gets the next.
    installs: VecDeque<(usize, Arc<Snapshot>)>,
}

impl Run {
    fn new(random: &mut Rng) -> Self {
        let faults = if random.u8(..4) == 0 {
            Faults::default()
        } else {
            Faults::random(random)
        };
        let backends = FaultyBackends::new(faults, random.fork());
        let world = World::new(backends, WORKERS, 16 << 10, random.fork());
        config::add_policy(&world.policies);
        let config = Config::random(random);
        let mut run = Self {
            world,
            configs: vec![config.clone()],
            installs: VecDeque::new(),
        };
        assert_eq!(run.apply(&config, Compile::Quick), ApplyOutcome::Applied);
        run.world.install_published();
        run
    }

    /// Has one worker install a snapshot. Only when none is waiting does the controller act again.
    fn step_rules(&mut self, random: &mut Rng) {
        if self.install_next() {
            return;
        }
        let known = self.configs.len();
        if random.u8(..6) == 0 {
            self.toggle_gate(random.u8(1..=4));
        } else {
            self.change_rules(random);
        }
        let published = std::mem::take(&mut self.world.controller.runtime_mut().published);
        assert_eq!(published.len(), self.configs.len() - known);
        for snapshot in published {
            let mut workers: Vec<usize> = (0..WORKERS).collect();
            random.shuffle(&mut workers);
            for worker in workers {
                self.installs.push_back((worker, snapshot.clone()));
            }
        }
    }

    fn install_next(&mut self) -> bool {
        let Some((worker, snapshot)) = self.installs.pop_front() else {
            return false;
        };
        self.world.install(worker, snapshot);
        true
    }

    fn toggle_gate(&mut self, host: u8) {
        let mut config = self.configs.last().unwrap().clone();
        let name = config::tenant_name(host);
        match config.toggle_gate(host) {
            Some(true) => self.world.controller.gate(&name).unwrap(),
            Some(false) => self.world.controller.ungate(&name).unwrap(),
            None => return,
        }
        self.configs.push(config);
    }

    fn change_rules(&mut self, random: &mut Rng) {
        use Compile::{Fails, Interrupted, Quick, Slow};
        let change = self.configs.last().unwrap().random_change(random);
        let compile = pick(random, &[Quick, Quick, Quick, Slow, Interrupted, Fails]);
        let outcome = self.apply(&change.if_applied, compile);
        // A withdrawal does not wait for the compiler: its gates serve in the meantime.
        if change.withdraws && [Slow, Interrupted].contains(&compile) {
            self.configs.push(change.if_failed.clone());
        }
        if [Quick, Slow].contains(&compile) {
            assert!(outcome.is_success(), "{outcome}");
            self.configs.push(change.if_applied);
        } else {
            assert!(!outcome.is_success());
            assert_eq!(outcome == ApplyOutcome::Gated, change.withdraws);
            self.configs.push(change.if_failed);
        }
    }

    fn apply(&mut self, config: &Config, compile: Compile) -> ApplyOutcome {
        let controller = &mut self.world.controller;
        controller.runtime_mut().compile = compile;
        let rules = valid_rules(&config.rules().to_string());
        controller
            .apply(Ok(rules), &|_| None, Options::default())
            .outcome
    }

    fn send_query(&mut self, random: &mut Rng) {
        let source = ([10, 9, 0, random.u8(1..3)], random.u16(1..4)).into();
        let destination = (config::address(random.u8(1..=4)), 53).into();
        let client = Client::new(pick(random, &TRANSPORTS), source, destination);
        let name = spelling(pick(random, &LABELS), self.world.queries().len());
        let query = Query::from(name).id(random.u16(..3));
        self.world
            .send(random.usize(..WORKERS), client, query.bytes());
    }
}

/// `LABEL.simulation`, with the bits of `index` in its letter case, so that its sends can be found.
fn spelling(label: u8, index: usize) -> String {
    let mut name = format!("{}.", char::from(label));
    for (bit, letter) in "simulation".chars().enumerate() {
        let is_set = index >> bit & 1 == 1;
        name.push(if is_set {
            letter.to_ascii_uppercase()
        } else {
            letter
        });
    }
    name
}
