//! Maps names from the client's zones to the backends', and back.

use std::cmp::Reverse;

use namegate_policy::{Zone, name};
use serde::Deserialize;

/// No name of this many characters can be over 255 bytes in wire form.
const SURELY_SHORT: usize = 253;

#[derive(Deserialize)]
#[serde(try_from = "Written")]
pub struct Rule {
    pub from: Zone,
    pub to: Zone,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    from: Zone,
    to: Zone,
}

impl TryFrom<Written> for Rule {
    type Error = &'static str;

    fn try_from(Written { from, to }: Written) -> Result<Self, Self::Error> {
        if from.as_str() == "." || to.as_str() == "." {
            Err("it names the root; give `from` and `to` at least one label")
        } else if from.as_str() == to.as_str() {
            Err("it has the same `from` and `to`; change one, or remove the rule")
        } else {
            Ok(Self { from, to })
        }
    }
}

/// Sorted with the longest `from` first. No `from` is there twice, and no zone is the root.
pub struct Rules(Vec<Rule>);

impl Rule {
    /// `name` must be within `from`. `None` if the result is too long.
    pub fn forward(&self, name: &str) -> Option<String> {
        replace_zone(name, &self.from, &self.to)
    }
}

impl Rules {
    pub fn new(mut rules: Vec<Rule>) -> Result<Self, String> {
        if rules.is_empty() {
            return Err("it has no rules; add one, like \
                 rules = [{ from = \"old.corp\", to = \"new.corp\" }]"
                .into());
        }
        rules.sort_by_cached_key(|rule| {
            (
                Reverse(rule.from.as_str().len()),
                rule.from.as_str().to_owned(),
            )
        });
        let mut mistakes = Vec::new();
        for pair in rules.windows(2) {
            let from = pair[0].from.as_str();
            if from == pair[1].from.as_str() {
                mistakes.push(format!(
                    "settings.rules: two rules have `from` = \"{from}\"; keep one of them"
                ));
            }
        }
        if !mistakes.is_empty() {
            return Err(mistakes.join("\n"));
        }
        Ok(Self(rules))
    }

    pub fn matching(&self, name: &str) -> Option<&Rule> {
        self.0.iter().find(|rule| rule.from.covers(name))
    }

    /// Whether some rule could have made this name.
    pub fn is_target(&self, name: &str) -> bool {
        self.0.iter().any(|rule| rule.to.covers(name))
    }

    /// A name that the client can ask to reach `name`: by the `preferred` rule, if by any.
    pub fn backward(&self, name: &str, preferred: &Rule) -> Option<String> {
        self.backward_by(name, preferred)
            .or_else(|| self.0.iter().find_map(|rule| self.backward_by(name, rule)))
    }

    fn backward_by(&self, name: &str, rule: &Rule) -> Option<String> {
        if !rule.to.covers(name) {
            return None;
        }
        let own = replace_zone(name, &rule.to, &rule.from)?;
        // A rule with a longer `from` may send that name somewhere else.
        std::ptr::eq(self.matching(&own)?, rule).then_some(own)
    }
}

/// `name` must be within `old`.
fn replace_zone(name: &str, old: &Zone, new: &Zone) -> Option<String> {
    let labels = &name[..name.len() - old.as_str().len()];
    let replaced = [labels, new.as_str()].concat();
    (replaced.len() <= SURELY_SHORT || name::to_wire(&replaced).is_some()).then_some(replaced)
}
