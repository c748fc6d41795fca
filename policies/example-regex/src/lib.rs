//! A policy that brings a library of its own: it refuses the names that match any of its
//! `patterns`, and says which part matched. The SDK's `Pattern` is cheaper, but only says whether
//! one did.

use namegate_policy::{Policy, Query, Verdict, export_policy, rcode};
use regex::Regex;
use serde::Deserialize;

#[derive(Deserialize)]
struct Patterns {
    patterns: Vec<Compiled>,
}

/// It is compiled as the settings are read, which has far more fuel than a query.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Compiled(Regex);

impl TryFrom<String> for Compiled {
    type Error = regex::Error;

    fn try_from(text: String) -> Result<Self, regex::Error> {
        Regex::new(&text).map(Self)
    }
}

impl Policy for Patterns {
    type Settings = Self;

    fn new(settings: Self) -> Result<Self, String> {
        Ok(settings)
    }

    fn on_query(&mut self, query: &Query) -> Verdict {
        let mut patterns = self.patterns.iter();
        match patterns.find_map(|Compiled(regex)| regex.find(&query.name)) {
            Some(found) => {
                Verdict::refuse(rcode::NXDOMAIN, &format!("{} is blocked", found.as_str()))
            }
            None => Verdict::Pass,
        }
    }
}

export_policy!(Patterns);
