//! A plain model of the rules and gates, which says what each query should get.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use fastrand::Rng;
use namegate_core::outcome::Reason;
use namegate_core::verdict::{FailureKind, PolicyFailure, Verdict};
use namegate_core::wire::Answer;
use namegate_model::{KEY, KEYED_CODE, NXDOMAIN, ScriptedPolicies, Value, json, pick};

const POOLS: [&str; 2] = ["one", "two"];

/// The first labels of the names that are asked. Each is one letter, which `expect` gives a
/// meaning.
pub const LABELS: [u8; 10] = *b"aaabbcprfh";

#[derive(Clone)]
pub struct Config {
    pools: BTreeMap<&'static str, Value>,
    /// By the last byte of their address.
    tenants: BTreeMap<u8, Tenant>,
}

#[derive(Clone)]
struct Tenant {
    id: u64,
    default_pool: &'static str,
    /// Whether the zone `b` has its own route, to the pool `two`.
    has_route: bool,
    has_policy: bool,
    is_gated_by_hand: bool,
    is_withdrawn: bool,
    is_route_withdrawn: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Expected {
    /// The proxy answers by itself, with this response code and Extended DNS Error.
    Local(Reason, u16, u16),
    /// An answer from this pool, fetched for the tenant with this id.
    Answer {
        pool: &'static str,
        tenant: u64,
        is_replaced: bool,
    },
}

/// An edit of the rules.
pub struct Change {
    pub if_applied: Config,
    /// The old rules, with a gate for what the edit takes away.
    pub if_failed: Config,
    pub withdraws: bool,
}

impl Config {
    pub fn random(random: &mut Rng) -> Self {
        Self {
            pools: POOLS.map(|name| (name, random_pool(random))).into(),
            tenants: (1..=3).map(|host| (host, Tenant::random(random))).collect(),
        }
    }

    pub fn rules(&self) -> Value {
        let mut rules = json!({ "pools": self.pools, "tenants": {} });
        for (host, tenant) in &self.tenants {
            let mut config = json!({
                "id": tenant.id.to_string(),
                "addresses": [address(*host)],
                "routes": { ".": tenant.default_pool },
                "pools": POOLS,
            });
            if tenant.has_route {
                config["routes"]["b.simulation"] = "two".into();
            }
            if tenant.has_policy {
                config["policies"] = json!([{ "name": "own", "module": "builtin:split" }]);
            }
            rules["tenants"][tenant_name(*host)] = config;
        }
        rules
    }

    /// Changes a pool or a tenant, or gives an address to a new tenant or to nobody.
    pub fn random_change(&self, random: &mut Rng) -> Change {
        let host = random.u8(1..=4);
        let mut if_applied = self.clone();
        let mut if_failed = self.clone();
        let mut withdraws = false;
        match (
            random.u8(..8),
            if_applied.tenants.get_mut(&host),
            if_failed.tenants.get_mut(&host),
        ) {
            (0 | 1, ..) => {
                if_applied
                    .pools
                    .insert(pick(random, &POOLS), random_pool(random));
            }
            (2, Some(tenant), _) => tenant.has_policy = !tenant.has_policy,
            (3 | 4, Some(tenant), Some(gated)) if tenant.has_route => {
                tenant.has_route = false;
                tenant.is_route_withdrawn = false;
                gated.is_route_withdrawn = true;
                withdraws = true;
            }
            (choice, _, gated) => {
                if let Some(gated) = gated {
                    gated.is_withdrawn = true;
                    withdraws = true;
                }
                if choice == 5 {
                    if_applied.tenants.remove(&host);
                } else {
                    if_applied.tenants.insert(host, Tenant::random(random));
                }
            }
        }
        Change {
            if_applied,
            if_failed,
            withdraws,
        }
    }

    /// Lifts all of a tenant's gates if it has any, and else gates it. Gives whether it is gated
    /// now.
    pub fn toggle_gate(&mut self, host: u8) -> Option<bool> {
        let tenant = self.tenants.get_mut(&host)?;
        let was_gated = tenant.is_gated_by_hand || tenant.is_withdrawn || tenant.is_route_withdrawn;
        tenant.is_gated_by_hand = !was_gated;
        tenant.is_withdrawn = false;
        tenant.is_route_withdrawn = false;
        Some(!was_gated)
    }

    pub fn expect(&self, destination: IpAddr, label: u8) -> Expected {
        let local = |reason: Reason, ede| Expected::Local(reason, reason.rcode(), ede);
        let Some(tenant) = self.tenant_at(destination) else {
            return local(Reason::UnknownTenant, 18);
        };
        let is_routed = label == b'b' && tenant.has_route;
        if tenant.is_gated_by_hand || tenant.is_withdrawn || is_routed && tenant.is_route_withdrawn
        {
            return local(Reason::Gated, 14);
        }
        let pool = match (label, tenant.has_policy) {
            (b'r', true) => return Expected::Local(Reason::PolicyRefuse, NXDOMAIN, 15),
            (b'f', true) => return local(Reason::PolicyFailure, 0),
            (b'p', true) => "one",
            _ if is_routed => "two",
            _ => tenant.default_pool,
        };
        Expected::Answer {
            pool,
            tenant: tenant.id,
            is_replaced: label == b'h' && tenant.has_policy,
        }
    }

    pub fn tenant_id(&self, destination: IpAddr) -> Option<u64> {
        self.tenant_at(destination).map(|tenant| tenant.id)
    }

    pub fn has_backend(&self, pool: &str, backend: IpAddr) -> bool {
        let backends = self.pools[pool]["backends"].as_array().unwrap();
        backends.contains(&json!(backend))
    }

    pub fn caches(&self, pool: &str) -> bool {
        self.pools[pool]["cache"] == true
    }

    /// Whether queries may have to wait for a connection to this backend.
    pub fn has_few_connections(&self, backend: IpAddr) -> bool {
        let is_small = |pool: &str| self.pools[pool]["max_connections"] != 128;
        POOLS
            .iter()
            .any(|pool| self.has_backend(pool, backend) && is_small(pool))
    }

    fn tenant_at(&self, destination: IpAddr) -> Option<&Tenant> {
        let mut tenants = self.tenants.iter();
        tenants
            .find(|(host, _)| address(**host) == destination)
            .map(|(_, tenant)| tenant)
    }
}

impl Tenant {
    fn random(random: &mut Rng) -> Self {
        Self {
            id: random.u64(..),
            default_pool: pick(random, &POOLS),
            has_route: true,
            has_policy: random.bool(),
            is_gated_by_hand: false,
            is_withdrawn: false,
            is_route_withdrawn: false,
        }
    }
}

pub fn address(host: u8) -> IpAddr {
    Ipv4Addr::new(10, 0, 0, host).into()
}

pub fn tenant_name(host: u8) -> String {
    format!("t{host}")
}

/// The policy that [`Config::expect`] assumes. Its response hook makes the answer's TTL 1234.
pub fn add_policy(policies: &ScriptedPolicies) {
    policies.add(|call, response| match (call.query.name()[1], response) {
        (b'p', None) => Some(Ok(Verdict::Pool("one".into()))),
        (b'r', None) => Some(Ok(Verdict::Refuse {
            rcode: NXDOMAIN,
            reason: String::new(),
        })),
        (b'f', None) => Some(Err(PolicyFailure::new(FailureKind::Trap, "it traps"))),
        (b'h', Some(response)) => {
            let mut replaced: Answer = response.clone();
            replaced.records[0].ttl = REPLACED_TTL;
            Some(Ok(Verdict::Answer(replaced)))
        }
        _ => None,
    });
}

pub const REPLACED_TTL: u32 = 1234;

fn random_pool(random: &mut Rng) -> Value {
    let identity = pick(
        random,
        &[
            "proxy-tenant",
            "proxy-client",
            "proxy-exact",
            "edns",
            "edns",
        ],
    );
    let backends: Vec<String> = (0..random.usize(1..=3))
        .map(|_| format!("192.0.2.{}", random.u8(1..4)))
        .collect();
    json!({
        "backends": backends,
        "identity": identity,
        "edns": (identity == "edns").then(|| json!({ "code": KEYED_CODE, "key": KEY })),
        "transport": if random.u8(..3) == 0 { "udp" } else { "tcp" },
        "balance": pick(random, &["least-outstanding", "round-robin", "failover", "hash"]),
        "max_connections": pick(random, &[1, 2, 3, 128, 128]),
        "cache": random.bool(),
    })
}
