//! Swaps, gates, probes, time and draining in any order. After each step, every state and reason
//! must be what the history of results calls for.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use namegate_core::snapshot::Liveness;

use super::*;

const POOLS: [&str; 3] = ["a", "b", "c"];
const TENANTS: [&str; 3] = ["t0", "t1", "t2"];

#[test]
fn verdicts_follow_from_the_history_of_probes() {
    for_seeds(100, |random| {
        let mut run = Run::new();
        for _ in 0..250 {
            run.step(random);
            run.check();
        }
    });
}

/// Results, oldest first, and whether they leave their subject up.
#[derive(Default)]
struct History {
    results: Vec<bool>,
    is_up: bool,
}

impl History {
    fn push(&mut self, passes: bool, rise: usize, fall: usize) {
        let has_passed = self.results.contains(&true);
        self.results.push(passes);
        let latest = self.results.iter().rev();
        let in_a_row = latest.take_while(|it| **it == passes).count();
        if !has_passed || in_a_row >= if passes { rise } else { fall } {
            self.is_up = passes;
        }
    }
}

/// One series of probes of a pool.
struct Series {
    id: PoolProbeId,
    config: Value,
    /// The tenants that route a zone to it, in the order that they ask.
    askers: Vec<&'static str>,
    started: Time,
    history: History,
}

impl Series {
    fn verification(&self) -> Verification {
        if self.history.results.is_empty() {
            Verification::Pending
        } else if !self.history.is_up {
            Verification::Failing
        } else if self.askers.is_empty() {
            Verification::Unverified
        } else {
            Verification::Verified
        }
    }

    fn is_in_grace(&self, now: Time) -> bool {
        self.history.results.is_empty() && now - self.started < Duration::from_millis(500)
    }

    /// No key is ever given.
    fn lacks_key(&self) -> bool {
        !self.config["edns"].is_null()
    }

    fn ports(&self) -> Vec<u16> {
        let backends = self.config["backends"].as_array().unwrap().iter();
        let port = |it: &Value| it.as_str().unwrap()["127.0.0.1:".len()..].parse().unwrap();
        backends.map(port).collect()
    }
}

struct Run {
    node: Node,
    pools: BTreeMap<&'static str, Series>,
    /// The pool that each tenant's one zone goes to.
    routes: BTreeMap<&'static str, &'static str>,
    gates: Vec<(&'static str, Gate)>,
    backends: BTreeMap<u16, History>,
    listeners: [History; LISTENERS],
    /// Results that are still on their way, perhaps from a series that has ended.
    late: Vec<(PoolProbeId, PoolResult)>,
    is_draining: bool,
    was_ready: bool,
}

impl Run {
    fn new() -> Self {
        let mut node = Node::new();
        node.readiness.on_time(node.now);
        Self {
            node,
            pools: BTreeMap::new(),
            routes: BTreeMap::new(),
            gates: Vec::new(),
            backends: BTreeMap::new(),
            listeners: Default::default(),
            late: Vec::new(),
            is_draining: false,
            was_ready: false,
        }
    }

    fn step(&mut self, random: &mut Rng) {
        match random.u32(..100) {
            0..8 => self.swap(random),
            8..22 => self.node.wait(pick(random, &[1, 100, 250, 499, 500])),
            22..37 => {
                let index = random.usize(..LISTENERS);
                let reply = pick(random, &[Ok(NOERROR), Ok(NOERROR), Ok(REFUSED), silence()]);
                self.listeners[index].push(reply == Ok(NOERROR), 1, 3);
                self.node.probe_listener(index, reply);
            }
            37 if random.u8(..8) == 0 => {
                self.is_draining = true;
                self.node.readiness.drain(self.node.now);
            }
            _ if self.pools.is_empty() => {}
            37..65 => self.probe_backend(random),
            65..95 => self.probe_pool(random),
            _ => {
                if let Some((id, result)) = self.late.pop() {
                    self.report(id, result);
                }
            }
        }
    }

    /// Most of the rules stay, as in life.
    fn swap(&mut self, random: &mut Rng) {
        let mut configs = BTreeMap::new();
        for name in POOLS {
            match self.pools.get(name) {
                Some(series) if random.u8(..5) > 0 => configs.insert(name, series.config.clone()),
                _ if name != "a" && random.bool() => None,
                _ => configs.insert(name, random_pool(random)),
            };
        }
        let names: Vec<&str> = configs.keys().copied().collect();
        self.gates.clear();
        for tenant in TENANTS {
            let stays = self.routes.get(tenant).is_some_and(|it| names.contains(it));
            if !stays || random.u8(..5) == 0 {
                self.routes.insert(tenant, pick(random, &names));
            }
            if random.u8(..8) == 0 {
                let gate = pick(random, &[Gate::ByHand, Gate::ByApply]);
                self.gates.push((tenant, gate));
            }
        }
        let mut rules = json!({ "pools": configs });
        for (index, (tenant, pool)) in self.routes.iter().enumerate() {
            let address = format!("127.0.1.{index}");
            rules["tenants"][tenant] = json!({ "addresses": [address], "routes": { ".": pool } });
        }
        self.node.install(&rules, &self.gates);

        let mut earlier = std::mem::take(&mut self.pools);
        for (name, config) in configs {
            let series = self.next_series(name, config, earlier.remove(name));
            self.pools.insert(name, series);
        }
        let ports: BTreeSet<u16> = self.pools.values().flat_map(Series::ports).collect();
        self.backends.retain(|port, _| ports.contains(port));
        for port in ports {
            self.backends.entry(port).or_default();
        }
    }

    fn next_series(&self, pool: &str, config: Value, earlier: Option<Series>) -> Series {
        let mut askers = TENANTS.to_vec();
        askers.retain(|tenant| self.routes[tenant] == pool);
        askers.sort_by_key(|tenant| self.gates.iter().any(|(gated, _)| gated == tenant));
        let id = self.node.probe_id(pool);
        if let Some(earlier) = earlier {
            let stays_verified =
                earlier.verification() == Verification::Verified && !askers.is_empty();
            let goes_on = earlier.config == config && (earlier.askers == askers || stays_verified);
            assert_eq!(id == earlier.id, goes_on, "pool {pool} keeps its probes");
            if goes_on {
                return Series { askers, ..earlier };
            }
        }
        Series {
            id,
            config,
            askers,
            started: self.node.now,
            history: History::default(),
        }
    }

    fn probe_backend(&mut self, random: &mut Rng) {
        let port = *random.choice(self.backends.keys()).unwrap();
        let (reply, seen) = match random.u8(..5) {
            0 => (silence(), Liveness::Dead),
            1 => (Ok(SERVFAIL), Liveness::Failing),
            _ => (Ok(pick(random, &[NOERROR, REFUSED])), Liveness::Alive),
        };
        let lowest = |key: &str| {
            let users = self.pools.values().filter(|it| it.ports().contains(&port));
            let values = users.map(|it| it.config["health"][key].as_u64().unwrap() as usize);
            values.min().unwrap()
        };
        let history = self.backends.get_mut(&port).unwrap();
        history.push(seen == Liveness::Alive, lowest("rise"), lowest("fall"));

        let before = self.node.backend(port).liveness();
        let change = self.node.probe_backend(port, reply);
        let counts = history.is_up == (seen == Liveness::Alive);
        let after = self.node.backend(port).liveness();
        assert_eq!(after, if counts { seen } else { before });
        let has_changed = before == Liveness::Unknown || before.is_down() != after.is_down();
        assert_eq!(change.map(|it| it.liveness), has_changed.then_some(after));
    }

    fn probe_pool(&mut self, random: &mut Rng) {
        let (name, series) = random.choice(&self.pools).unwrap();
        let codes = [NOERROR, NXDOMAIN, REFUSED, SERVFAIL, REFUSED];
        let mut asked = BTreeSet::new();
        let mut is_answered = false;
        let result = self.node.check_pool(name, |question| {
            assert!(!is_answered, "one answer is enough");
            assert!(series.askers.contains(&&*question.tenant));
            assert!(asked.insert(question.tenant.clone()), "it was asked twice");
            let code = pick(random, &codes);
            is_answered = code == NOERROR || code == NXDOMAIN;
            code
        });

        let ports = series.ports();
        let is_any_alive = ports.iter().any(|port| self.backends[port].is_up);
        let is_any_unknown = ports.iter().any(|it| self.backends[it].results.is_empty());
        let expected = if series.lacks_key() {
            assert!(asked.is_empty());
            Some(false)
        } else if series.askers.is_empty() {
            (is_any_alive || !is_any_unknown).then_some(is_any_alive)
        } else {
            assert!(!asked.is_empty());
            assert!(is_answered || !is_any_alive || asked.len() == series.askers.len());
            Some(is_answered)
        };
        assert_eq!(result.as_ref().map(Result::is_ok), expected);
        match result {
            Some(result) if random.u8(..5) == 0 => self.late.push((series.id, result)),
            Some(result) => self.report(series.id, result),
            None => {}
        }
    }

    fn report(&mut self, id: PoolProbeId, result: PoolResult) {
        let series = self.pools.values_mut().find(|series| series.id == id);
        let readiness = &mut self.node.readiness;
        assert_eq!(readiness.start_pool_check(id).is_some(), series.is_some());
        if let Some(series) = series {
            let fall = if series.askers.is_empty() { 1 } else { 2 };
            series.history.push(result.is_ok(), 1, fall);
        }
        readiness.on_pool_probe(id, result, self.node.now);
    }

    fn check(&mut self) {
        let Node { readiness, now, .. } = &self.node;
        for (name, series) in &self.pools {
            let verification = series.verification();
            assert_eq!(self.node.verification(name), verification, "pool {name}");
            let why = readiness.pool(name).unwrap().why();
            assert_eq!(why.is_empty(), series.history.is_up, "{why}");
        }
        assert_eq!(readiness.pool_probes().count(), self.pools.len());

        let not_serving = self.not_serving();
        assert_reasons(readiness.why_not_serving(), not_serving.clone());
        assert_eq!(readiness.is_serving(), not_serving.is_empty());
        let is_any_in_grace = self.pools.values().any(|it| it.is_in_grace(*now));
        assert_eq!(
            readiness.are_first_probes_done(*now),
            !is_any_in_grace && (not_serving.is_empty() || self.pools.is_empty())
        );

        // Grace keeps a node ready only while nothing else is wrong.
        self.was_ready = self.not_ready(None).is_empty();
        assert_eq!(readiness.is_ready(), self.was_ready);
        let mut reasons = readiness.why_not_ready().to_vec();
        let mut expected = self.not_ready(None);
        // The step that ends readiness need not list the pools that were in grace until then.
        for (name, _) in self.pools.iter().filter(|(_, it)| it.is_in_grace(*now)) {
            let start = format!("pool {name} ");
            reasons.retain(|it| !it.starts_with(&start));
            expected.retain(|it| !it.starts_with(&start));
        }
        assert_reasons(&reasons, expected);
        for tenant in self.routes.keys() {
            let reasons = readiness.why_tenant_not_ready(tenant, *now);
            assert_reasons(&reasons, self.not_ready(Some(tenant)));
        }
    }

    fn not_serving(&self) -> Vec<String> {
        if self.is_draining {
            return vec!["it is draining".into()];
        }
        if self.pools.is_empty() {
            return vec!["no rule set is installed".into()];
        }
        let mut reasons = Vec::new();
        for (port, history) in (53..).zip(&self.listeners) {
            if history.results.is_empty() {
                reasons.push("a listener has not been probed yet".into());
            } else if !history.is_up {
                reasons.push(format!("the udp listener on 127.0.0.1:{port} fails"));
            }
        }
        reasons
    }

    fn not_ready(&self, tenant: Option<&str>) -> Vec<String> {
        let mut reasons = self.not_serving();
        for (gated, gate) in &self.gates {
            if tenant == Some(gated) || (tenant.is_none() && *gate == Gate::ByApply) {
                reasons.push(format!("tenant {gated} is gated"));
            }
        }
        for (name, series) in &self.pools {
            let is_needed = series.config["required"] == true || series.lacks_key();
            let is_used = tenant.is_none_or(|tenant| self.routes[tenant] == *name);
            let is_excused = self.was_ready && series.is_in_grace(self.node.now);
            if is_needed && is_used && !series.history.is_up && !is_excused {
                reasons.push(format!("pool {name} is not verified: "));
            }
        }
        reasons
    }
}

fn random_pool(random: &mut Rng) -> Value {
    let ports = pick(random, &[&[1][..], &[2], &[1, 2], &[2, 3]]);
    let backends: Vec<String> = ports.iter().map(|it| format!("127.0.0.1:{it}")).collect();
    let mut pool = json!({
        "backends": backends,
        "identity": "none",
        "required": random.u8(..3) > 0,
        "health": { "rise": random.u8(1..4), "fall": random.u8(1..4) },
    });
    if random.u8(..12) == 0 {
        pool["identity"] = "edns".into();
        pool["edns"] = json!({ "code": KEYED_CODE, "key": "absent" });
    }
    pool
}

/// Each of `expected` is how one reason starts.
#[track_caller]
fn assert_reasons(reasons: &[String], mut expected: Vec<String>) {
    let mut reasons = reasons.to_vec();
    reasons.sort();
    expected.sort();
    let starts = |(reason, start): (&String, &String)| reason.starts_with(start);
    let agrees = reasons.len() == expected.len() && reasons.iter().zip(&expected).all(starts);
    assert!(agrees, "{reasons:?} should be {expected:?}");
}
