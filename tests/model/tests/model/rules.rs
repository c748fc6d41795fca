//! Digests and withdrawals, against a plain model of a rule set.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv6Addr;

use fastrand::Rng;
use namegate_core::digest::Digest;
use namegate_core::rules::{self, Access};
use namegate_model::{Value, for_seeds, json, pick, valid_rules};

const ZONES: [&[&str]; 3] = [
    &["."],
    &["a.test", "A.Test.", "\\097.test"],
    &["xn--bcher-kva.test", "Bücher.test."],
];
const POOLS: [&str; 3] = ["p0", "p1", "p2"];

#[derive(Clone, Debug, PartialEq)]
struct Set {
    timeout_ms: u32,
    blocked_zone: usize,
    tenants: BTreeMap<u8, Tenant>,
}

#[derive(Clone, Debug, PartialEq)]
struct Tenant {
    id: Option<u8>,
    addresses: BTreeSet<u8>,
    /// The length of a prefix of 10.0.0.0.
    clients: u8,
    pools: BTreeSet<usize>,
    /// A pool, or else an action.
    routes: BTreeMap<usize, Option<usize>>,
    /// By zone. Only a route to a pool has one, and it is another pool.
    fallbacks: BTreeMap<usize, usize>,
}

fn some<T: Ord>(random: &mut Rng, all: impl IntoIterator<Item = T>) -> BTreeSet<T> {
    all.into_iter().filter(|_| random.bool()).collect()
}

impl Tenant {
    fn random(random: &mut Rng) -> Self {
        let routes: BTreeMap<usize, Option<usize>> = some(random, 0..3)
            .into_iter()
            .map(|zone| (zone, pick(random, &[None, Some(0), Some(1), Some(2)])))
            .collect();
        let mut fallbacks = BTreeMap::new();
        for (zone, pool) in &routes {
            if let Some(pool) = pool
                && random.bool()
            {
                fallbacks.insert(*zone, (pool + random.usize(1..3)) % 3);
            }
        }
        let id = pick(random, &[None, Some(1), Some(2)]);
        let clients = random.u8(8..11);
        Self {
            id,
            addresses: some(random, 0..3),
            clients,
            pools: some(random, 0..3),
            routes,
            fallbacks,
        }
    }

    fn granted(&self) -> BTreeSet<usize> {
        self.pools
            .iter()
            .chain(self.routes.values().flatten())
            .chain(self.fallbacks.values())
            .copied()
            .collect()
    }
}

impl Set {
    fn random(random: &mut Rng) -> Self {
        let tenants = some(random, 0..4)
            .into_iter()
            .map(|name| (name, Tenant::random(random)))
            .collect();
        Self {
            timeout_ms: pick(random, &[2000, 500]),
            blocked_zone: random.usize(..3),
            tenants,
        }
    }

    /// One thing is drawn again, and may come out the same.
    fn changed(&self, random: &mut Rng) -> Self {
        let mut next = self.clone();
        let other = Self::random(random);
        let fresh = Tenant::random(random);
        let name = random.u8(..4);
        match (random.u8(..9), next.tenants.get_mut(&name)) {
            (0, _) => next.timeout_ms = other.timeout_ms,
            (1, _) => next.blocked_zone = other.blocked_zone,
            (_, None) => {
                next.tenants.insert(name, fresh);
            }
            (2, _) => {
                next.tenants.remove(&name);
            }
            (3, Some(tenant)) => tenant.id = fresh.id,
            (4, Some(tenant)) => tenant.addresses = fresh.addresses,
            (5, Some(tenant)) => tenant.clients = fresh.clients,
            (6, Some(tenant)) => tenant.pools = fresh.pools,
            (7, Some(tenant)) if random.bool() => tenant.fallbacks.clear(),
            (_, Some(tenant)) => {
                tenant.routes = fresh.routes;
                tenant.fallbacks = fresh.fallbacks;
            }
        }
        next
    }

    fn spelt(&self, random: &mut Rng) -> String {
        let mut tenants = json!({});
        for (name, tenant) in &self.tenants {
            let mut addresses: Vec<String> = tenant
                .addresses
                .iter()
                .map(|last| {
                    pick(
                        random,
                        &[
                            format!("fd53::{name}:{last}"),
                            format!("FD53:0:0:0:0:0:000{name}:{last}/128"),
                        ],
                    )
                })
                .collect();
            let mut pools: Vec<&str> = tenant
                .pools
                .iter()
                .flat_map(|pool| vec![POOLS[*pool]; random.usize(1..3)])
                .collect();
            random.shuffle(&mut addresses);
            random.shuffle(&mut pools);
            let routes = tenant.routes.iter().map(|(zone, pool)| {
                let action = json!({ "action": pick(random, &["refuse", "REFUSE"]) });
                let fallback = tenant.fallbacks.get(zone).map(|pool| POOLS[*pool]);
                let route = match *pool {
                    None => action,
                    Some(pool) if fallback.is_none() && random.bool() => POOLS[pool].into(),
                    Some(pool) => json!({ "pool": POOLS[pool], "fallback": fallback }),
                };
                (pick(random, ZONES[*zone]), route)
            });
            let routes: Value = routes.collect();
            let clients = pick(
                random,
                &[
                    format!("10.0.0.0/{}", tenant.clients),
                    format!("::ffff:10.0.0.0/{}", 96 + tenant.clients),
                ],
            );
            tenants[format!("t{name}")] = json!({
                "id": tenant.id.map(|id| id.to_string()),
                "addresses": addresses,
                "clients": [clients],
                "pools": pools,
                "routes": routes,
                "limits": pick(random, &[json!(null), json!({}), json!({ "in_flight": 1024 })]),
            });
        }
        let backends = [
            json!(["192.0.2.1", "[::1]:53"]),
            json!([{ "address": "0::1", "weight": 1 }, "192.0.2.1:53"]),
        ];
        let mut pool = || {
            json!({
                "backends": pick(random, &backends),
                "timeout_ms": (self.timeout_ms != 2000 || random.bool()).then_some(self.timeout_ms),
                "identity": pick(random, &[None, Some("Proxy-Tenant")]),
            })
        };
        let pools = json!({ "p0": pool(), "p1": pool(), "p2": pool() });
        let qtypes = pick(random, &[json!(["A", "any"]), json!([255, "TYPE1"])]);
        let suffix = pick(random, ZONES[self.blocked_zone]);
        let rule = json!({ "suffix": suffix, "qtypes": qtypes, "action": "drop" });
        let settings = json!({ "rules": [rule] });
        let policy = json!({ "name": "steer", "module": "builtin:router", "settings": settings });
        let all = json!({
            "version": random.u8(..),
            "pools": pools,
            "policies": [policy],
            "tenants": tenants,
        });
        if random.bool() {
            written(&all, ":", random)
        } else {
            entries(&all, "=", random).join("\r\n") + "\n[end]"
        }
    }
}

/// JSON if `sign` is a colon, and otherwise TOML, with keys in any order.
fn written(value: &Value, sign: &str, random: &mut Rng) -> String {
    match value {
        Value::Object(_) => format!("{{{}}}", entries(value, sign, random).join(",")),
        Value::Array(items) => {
            format!(
                "[{}]",
                items
                    .iter()
                    .map(|item| written(item, sign, random))
                    .collect::<Vec<_>>()
                    .join(",")
            )
        }
        _ => value.to_string(),
    }
}

fn entries(table: &Value, sign: &str, random: &mut Rng) -> Vec<String> {
    let present = table
        .as_object()
        .unwrap()
        .iter()
        .filter(|(_, value)| !value.is_null());
    let mut entries: Vec<String> = present
        .map(|(key, value)| format!("{}{sign}{}", json!(key), written(value, sign, random)))
        .collect();
    random.shuffle(&mut entries);
    entries
}

#[test]
fn the_digest_follows_the_meaning_and_not_the_spelling() {
    for_seeds(2000, |random| {
        let set = Set::random(random);
        let other = set.changed(random);
        let [first, again, changed] =
            [&set, &set, &other].map(|set| valid_rules(&set.spelt(random)).rules.canonical_json());
        assert_eq!(Digest::of(&first), Digest::of(&again));
        assert_eq!(Digest::of(&first) == Digest::of(&changed), set == other);
        assert_eq!(
            valid_rules(str::from_utf8(&first).unwrap())
                .rules
                .canonical_json(),
            first
        );
    });
}

/// What a tenant loses, straight from the definition.
fn lost(name: u8, old: &Tenant, new: Option<&Tenant>) -> Vec<Access> {
    let Some(new) = new.filter(|new| old.id.is_none() || new.id == old.id) else {
        return vec![Access::Tenant];
    };
    let address =
        |last: &u8| Ipv6Addr::new(0xfd53, 0, 0, 0, 0, 0, name.into(), (*last).into()).to_string();
    let addresses = old
        .addresses
        .difference(&new.addresses)
        .map(|last| Access::Address(address(last).parse().unwrap()));
    let upper_half = |length: u8| format!("10.{}.0.0/{}", 128 >> (length - 8), length + 1);
    let clients = (old.clients..new.clients)
        .map(|length| Access::Clients(upper_half(length).parse().unwrap()));

    let is_routed =
        |tenant: &Tenant, zone: &usize| tenant.routes.get(zone).is_some_and(Option::is_some);
    let zones: Vec<usize> = (0..3)
        .filter(|zone| is_routed(old, zone) && !is_routed(new, zone))
        .collect();
    let was_dropped_fallback = |pool: &usize| {
        old.fallbacks
            .iter()
            .any(|(zone, fallback)| fallback == pool && !new.fallbacks.contains_key(zone))
    };
    let was_only_repointed = |pool: &usize| {
        !old.pools.contains(pool)
            && !was_dropped_fallback(pool)
            && zones.iter().all(|zone| old.routes[zone] != Some(*pool))
    };
    let pools = (&old.granted() - &new.granted())
        .into_iter()
        .filter(|pool| !was_only_repointed(pool));
    let pools = pools.map(|pool| Access::Pool(POOLS[pool].into()));
    addresses
        .chain(clients)
        .chain(pools)
        .chain(
            zones
                .iter()
                .map(|zone| Access::Zone(ZONES[*zone][0].parse().unwrap())),
        )
        .collect()
}

#[test]
fn withdrawals_agree_with_their_definition() {
    for_seeds(2000, |random| {
        let old = Set::random(random);
        let new = old.changed(random).changed(random).changed(random);
        let expected = old.tenants.iter().flat_map(|(name, tenant)| {
            lost(*name, tenant, new.tenants.get(name))
                .into_iter()
                .map(move |access| (format!("t{name}"), access))
        });
        let [before, after] = [&old, &new].map(|set| valid_rules(&set.spelt(random)));
        let found = rules::withdrawals(&before.rules, &after.rules, &after.unparsed);
        let found: BTreeSet<_> = found
            .into_iter()
            .map(|it| (it.tenant.to_string(), it.access))
            .collect();
        assert_eq!(found, expected.collect());
    });
}
