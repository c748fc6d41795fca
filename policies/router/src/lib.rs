//! `builtin:router`: the first rule that matches a query picks its pool, or stops it. Rules on the
//! way may annotate it.

mod conditions;
mod effects;
mod written;

use namegate_policy::{Action, IndexedVerdict, Policy, Query, Verdict, export_policy, host};
use serde::Deserialize;

use self::conditions::Conditions;
use self::effects::Effect;
use self::written::Written;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Router {
    #[serde(default)]
    rules: Vec<Rule>,
    /// Those that the rules choose, and then those that they ask about.
    #[serde(skip)]
    pools: Vec<String>,
}

#[derive(Deserialize)]
#[serde(try_from = "Written")]
struct Rule {
    conditions: Conditions,
    effects: Vec<Effect>,
    then: Then,
}

enum Then {
    /// With its place in the router's pools.
    Pool(String, usize),
    /// With the reason that the client sees, and the one that the operator does.
    Stop(Action, String, String),
    Pass,
    NextRule,
}

impl Policy for Router {
    type Settings = Self;

    fn new(mut router: Self) -> Result<Self, String> {
        for (index, rule) in router.rules.iter_mut().enumerate() {
            match &mut rule.then {
                Then::Pool(pool, place) => {
                    *place = router.pools.len();
                    router.pools.push(pool.clone());
                }
                Then::Stop(_, _, why) => *why = format!("rules[{index}] matches"),
                Then::Pass | Then::NextRule => {}
            }
        }
        for rule in &router.rules {
            rule.conditions.add_pools(&mut router.pools);
        }
        Ok(router)
    }

    fn pools(&self) -> Vec<String> {
        self.pools.clone()
    }

    fn on_query(&mut self, query: &Query) -> Verdict {
        match self.on_query_by_index(query) {
            IndexedVerdict::Pool(place) => Verdict::Pool(self.pools[place].clone()),
            IndexedVerdict::Other(verdict) => verdict,
        }
    }

    #[inline(always)]
    fn on_query_by_index(&mut self, query: &Query) -> IndexedVerdict {
        for rule in &self.rules {
            if !rule.conditions.hold_for(query) {
                continue;
            }
            for effect in &rule.effects {
                effect.apply();
            }
            match &rule.then {
                Then::Pool(_, place) => return IndexedVerdict::Pool(*place),
                Then::Stop(action, reason, why) => {
                    host::note_reason(why);
                    return IndexedVerdict::Other(action.verdict(reason));
                }
                Then::Pass => break,
                Then::NextRule => {}
            }
        }
        IndexedVerdict::Other(Verdict::Pass)
    }
}

export_policy!(Router);
