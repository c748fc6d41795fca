//! A rule as the operator writes it.

use std::mem::take;

use namegate_policy::{Action, OneOrMany, Pattern, Prefix, RecordType, Tags, Transport, Zones};
use serde::Deserialize;

use crate::conditions::{Class, Condition, Conditions, Flag, Lookup};
use crate::effects::{CLIENT_SUBNET, Effect, ExtendedError, OptionEdit};
use crate::{Rule, Then};

/// A condition that is absent or empty holds for every query.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Written {
    suffix: Zones,
    names: Zones,
    regex: OneOrMany<Pattern>,
    qtypes: Vec<RecordType>,
    qclasses: Vec<Class>,
    flags: Vec<Flag>,
    edns_options: Vec<u16>,
    clients: Vec<Prefix>,
    transports: Vec<Transport>,
    tags: Tags,
    bound_for: OneOrMany<String>,
    pool_down: Option<String>,
    name_in: Option<Lookup>,
    client_in: Option<Lookup>,
    not: OneOrMany<Negated>,

    skip_cache: bool,
    set_tags: Tags,
    query_options: Vec<OptionEdit>,
    reply_options: Vec<OptionEdit>,
    extended_error: Option<ExtendedError>,

    pool: Option<String>,
    action: Option<ActionOrPass>,
    reason: Option<String>,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct ActionOrPass(Option<Action>);

impl TryFrom<String> for ActionOrPass {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("pass") {
            return Ok(Self(None));
        }
        match text.try_into() {
            Ok(action) => Ok(Self(Some(action))),
            Err(error) => Err(error + ", or pass"),
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Written")]
struct Negated(Conditions);

impl TryFrom<Written> for Negated {
    type Error = &'static str;

    fn try_from(mut written: Written) -> Result<Self, Self::Error> {
        let decides = written.pool.is_some() || written.action.is_some();
        if decides || written.reason.is_some() || !written.take_effects().is_empty() {
            return Err("`not` holds only conditions; move what the rule does out of it");
        }
        let conditions = written.into_conditions();
        if conditions.is_empty() {
            return Err("with an empty `not` the rule never matches; give it a condition");
        }
        Ok(Self(conditions))
    }
}

impl TryFrom<Written> for Rule {
    type Error = &'static str;

    fn try_from(mut written: Written) -> Result<Self, Self::Error> {
        if (written.reply_options.iter()).any(|option| option.code == CLIENT_SUBNET) {
            return Err("a reply's subnet is the client's own; set it in `query_options`");
        }
        let effects = written.take_effects();
        let reason = written.reason.take();
        let then = match (written.pool.take(), written.action.take()) {
            (Some(_), Some(_)) => return Err("it has both `pool` and `action`; keep one"),
            (None, Some(ActionOrPass(Some(action)))) => {
                Then::Stop(action, reason.unwrap_or_default(), String::new())
            }
            _ if reason.is_some() => {
                return Err("`reason` is for a refusal; add an `action`, or use `extended_error`");
            }
            (Some(pool), None) => Then::Pool(pool, 0),
            (None, Some(ActionOrPass(None))) => Then::Pass,
            (None, None) if effects.is_empty() => {
                return Err("it does nothing; give it a `pool` or an `action`");
            }
            (None, None) => Then::NextRule,
        };
        Ok(Self {
            conditions: written.into_conditions(),
            effects,
            then,
        })
    }
}

impl Written {
    fn take_effects(&mut self) -> Vec<Effect> {
        let mut effects = Vec::new();
        if self.skip_cache {
            effects.push(Effect::SkipCache);
        }
        if !self.set_tags.is_empty() {
            effects.push(Effect::SetTags(take(&mut self.set_tags)));
        }
        for option in take(&mut self.query_options) {
            effects.push(Effect::QueryOption(option));
        }
        for option in take(&mut self.reply_options) {
            effects.push(Effect::ReplyOption(option));
        }
        if let Some(error) = self.extended_error.take() {
            effects.push(Effect::ExtendedError(error));
        }
        effects
    }

    /// The cheaper ones come first.
    fn into_conditions(self) -> Conditions {
        let mut others = Vec::new();
        if !self.transports.is_empty() {
            others.push(Condition::Transports(self.transports));
        }
        if !self.qclasses.is_empty() {
            others.push(Condition::Classes(self.qclasses));
        }
        if !self.names.is_empty() {
            others.push(Condition::Names(self.names));
        }
        if !self.clients.is_empty() {
            others.push(Condition::Clients(self.clients));
        }
        if !self.flags.is_empty() {
            others.push(Condition::Flags(self.flags));
        }
        if !self.edns_options.is_empty() {
            others.push(Condition::EdnsOptions(self.edns_options));
        }
        if !self.tags.is_empty() {
            others.push(Condition::Tags(self.tags));
        }
        if !self.bound_for.0.is_empty() {
            others.push(Condition::BoundFor(self.bound_for.0));
        }
        if let Some(pool) = self.pool_down {
            others.push(Condition::PoolDown(pool));
        }
        if !self.regex.0.is_empty() {
            others.push(Condition::Regex(self.regex.0));
        }
        if let Some(lookup) = self.name_in {
            others.push(Condition::NameIn(lookup));
        }
        if let Some(lookup) = self.client_in {
            others.push(Condition::ClientIn(lookup));
        }
        for Negated(conditions) in self.not.0 {
            others.push(Condition::Not(conditions));
        }
        others.shrink_to_fit();
        Conditions {
            qtypes: self.qtypes,
            suffix: self.suffix,
            others,
        }
    }
}
