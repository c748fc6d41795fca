//! A plain model of two tenants' rules, which says how each name resolves.

use std::net::{IpAddr, Ipv4Addr};

use fastrand::Rng;
use namegate_core::follow_up::MAX_FOLLOW_UPS;
use namegate_core::name;
use namegate_core::verdict::{Question, Verdict};
use namegate_core::wire::rtype;
use namegate_model::{ScriptedPolicies, Value, json, pick};

use super::zones::{End, Pool, Zones};

/// A policy answers each name in this zone with what it gets for its namesake in `corp.test`.
pub const REWRITTEN: &str = "old.test";

#[derive(Clone)]
pub struct Tenants {
    tenants: [Tenant; 2],
    has_cache: bool,
}

#[derive(Clone)]
pub struct Tenant {
    /// The last byte of its address.
    host: u8,
    pub id: u64,
    follow_cnames: &'static str,
    /// The route of `corp.test`. Without one, its names go to the public pool.
    pub corp: Option<Pool>,
    /// That of `lab.test`, whose own pool is the private one.
    fallback: Option<Pool>,
    pub is_gated: bool,
    pub is_corp_gated: bool,
}

pub struct Resolution {
    pub end: End,
    pub follow_ups: usize,
    pub is_loop: bool,
}

impl Tenants {
    pub fn random(random: &mut Rng) -> Self {
        Self {
            tenants: [1, 2].map(|host| Tenant::random(host, random)),
            has_cache: random.bool(),
        }
    }

    pub fn at(&self, destination: IpAddr) -> &Tenant {
        let mut tenants = self.tenants.iter();
        tenants.find(|it| address(it.host) == destination).unwrap()
    }

    pub fn get_mut(&mut self, host: u8) -> &mut Tenant {
        &mut self.tenants[usize::from(host) - 1]
    }

    pub fn rules(&self) -> Value {
        let mut rules = json!({ "pools": {}, "tenants": {} });
        for pool in Pool::ALL {
            rules["pools"][pool.name()] = json!({
                "backends": pool.backends(),
                "identity": "proxy-tenant",
                "balance": "round-robin",
                "cache": self.has_cache,
            });
        }
        for tenant in &self.tenants {
            rules["tenants"][tenant.name()] = tenant.rules();
        }
        rules
    }
}

impl Tenant {
    pub fn random(host: u8, random: &mut Rng) -> Self {
        let private = Some(Pool::Private);
        let spare = Some(Pool::Spare);
        Self {
            host,
            id: random.u64(..),
            follow_cnames: pick(random, &["dangling", "always", "always", "never"]),
            corp: pick(random, &[private, private, spare, None]),
            fallback: pick(random, &[Some(Pool::Public), spare, None]),
            is_gated: false,
            is_corp_gated: false,
        }
    }

    pub fn name(&self) -> String {
        format!("t{}", self.host)
    }

    pub fn has_gate(&self) -> bool {
        self.is_gated || self.is_corp_gated
    }

    pub fn lift_gates(&mut self) {
        self.is_gated = false;
        self.is_corp_gated = false;
    }

    pub fn may_ask(&self, pool: Pool, name: &str) -> bool {
        let (routed, fallback) = self.route(name);
        let is_named = pool == routed || Some(pool) == fallback;
        is_named && !self.is_behind_gate(name) && !name.ends_with(REWRITTEN)
    }

    pub fn resolve(&self, zones: &Zones, name: &str) -> Resolution {
        let mut name = name.to_string();
        let mut follow_ups = 0;
        if let Some(label) = name.strip_suffix(REWRITTEN) {
            name = format!("{label}corp.test");
            follow_ups += 1;
        }
        let mut asked = Vec::new();
        let mut fallback_pool = None;
        let mut is_loop = false;
        let end = loop {
            let (routed, fallback) = self.route(&name);
            let is_fallback = fallback_pool.is_some();
            let pool = fallback_pool.take().unwrap_or(routed);
            is_loop |= asked.contains(&(pool, name.clone()));
            if is_loop || follow_ups > MAX_FOLLOW_UPS || self.is_behind_gate(&name) {
                break End::Error;
            }
            asked.push((pool, name.clone()));

            let (aliases, end) = zones.look_up(self.host, pool, &name);
            let routed_elsewhere = aliases
                .iter()
                .find(|it| self.route(it).0 != pool || self.is_behind_gate(it));
            if end == End::Denied && aliases.is_empty() && !is_fallback && fallback.is_some() {
                fallback_pool = fallback;
            } else if let Some(cut) = routed_elsewhere
                && self.follow_cnames == "always"
                && end != End::Error
            {
                name = cut.clone();
            } else if end == End::Nothing && self.follow_cnames != "never" {
                name = aliases.last().unwrap().clone();
            } else {
                break end;
            }
            follow_ups += 1;
        };
        Resolution {
            end,
            follow_ups,
            is_loop,
        }
    }

    /// The pool and the fallback.
    fn route(&self, name: &str) -> (Pool, Option<Pool>) {
        match self.corp {
            Some(pool) if name.ends_with("corp.test") => (pool, None),
            _ if name.ends_with("lab.test") => (Pool::Private, self.fallback),
            _ => (Pool::Public, None),
        }
    }

    fn is_behind_gate(&self, name: &str) -> bool {
        self.is_gated || self.is_corp_gated && name.ends_with("corp.test")
    }

    fn rules(&self) -> Value {
        let mut routes = json!({ ".": "public", "lab.test": "private" });
        if let Some(pool) = self.corp {
            routes["corp.test"] = pool.name().into();
        }
        if let Some(pool) = self.fallback {
            routes["lab.test"] = json!({ "pool": "private", "fallback": pool.name() });
        }
        json!({
            "id": self.id.to_string(),
            "addresses": [address(self.host)],
            "follow_cnames": self.follow_cnames,
            "routes": routes,
            "pools": Pool::ALL.map(Pool::name),
            "policies": [{ "name": "own", "module": "builtin:split" }],
        })
    }
}

pub fn address(host: u8) -> IpAddr {
    Ipv4Addr::new(10, 0, 0, host).into()
}

/// The policy that [`REWRITTEN`] describes.
pub fn add_policy(policies: &ScriptedPolicies) {
    policies.add(|call, response| {
        if response.is_some() {
            return None;
        }
        let asked = name::to_text(call.query.name());
        let label = asked.strip_suffix(REWRITTEN)?;
        let question = Question {
            name: format!("{label}corp.test").parse().unwrap(),
            qtype: rtype::TXT,
            pool: None,
        };
        let Some(reply) = call.history.and_then(|it| it.reply_to(&question)) else {
            return Some(Ok(Verdict::Ask(question)));
        };
        let mut answer = reply.clone();
        answer.records.retain(|record| record.rtype == rtype::TXT);
        for record in &mut answer.records {
            record.name = asked.clone();
        }
        Some(Ok(Verdict::Answer(answer)))
    });
}
