//! Which of a tenant's clients may manage its zones.

use schemars::JsonSchema;
use serde::Serialize;

use super::read::{self, RulesContext};
use crate::net::Prefix;
use crate::wire::{MessageRef, opcode, rtype};

crate::keywords! {
    /// What a client may be allowed to do with a zone. A transfer is an AXFR or an IXFR.
    pub enum ZoneOperation { Update = "update", Transfer = "transfer", Notify = "notify" }
}

impl ZoneOperation {
    /// Gives nothing for an ordinary query.
    pub fn of(message: &MessageRef<'_>) -> Option<Self> {
        match (message.opcode(), message.qtype()) {
            (opcode::UPDATE, _) => Some(Self::Update),
            (opcode::NOTIFY, _) => Some(Self::Notify),
            (opcode::QUERY, rtype::AXFR | rtype::IXFR) => Some(Self::Transfer),
            _ => None,
        }
    }
}

crate::table! {
    /// Who may manage the tenant's zones. They must be in its `clients` too. Default: nobody.
    #[derive(Clone, Debug, Default, JsonSchema, PartialEq, Serialize)]
    #[serde(deny_unknown_fields)]
    pub struct Allow as "allow" in RulesContext<'_> {
        /// Who may send an UPDATE.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub update: Vec<Prefix> => read::allowed_clients,
        /// Who may ask for an AXFR or an IXFR.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub transfer: Vec<Prefix> => read::allowed_clients,
        /// Who may send a NOTIFY.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub notify: Vec<Prefix> => read::allowed_clients,
    }
}

impl Allow {
    /// They went through [`crate::net::aggregate`].
    pub fn clients(&self, operation: ZoneOperation) -> &[Prefix] {
        match operation {
            ZoneOperation::Update => &self.update,
            ZoneOperation::Transfer => &self.transfer,
            ZoneOperation::Notify => &self.notify,
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::rules::{NoFiles, ParsedRules, withdrawals};

    fn read(keys: &str) -> ParsedRules {
        let text = format!("[tenants.acme]\naddresses = ['10.53.0.1']\n{keys}\n[end]");
        ParsedRules::read("rules.toml", &text, &mut NoFiles).unwrap()
    }

    #[test]
    fn only_what_is_allowed_is_in_the_digest() {
        let json = |keys| read(keys).rules.canonical_json();
        let defaults = "allow = { notify = [] }\nlimits = { transfers = 10, updates = 32 }";
        assert_eq!(json(defaults), json(""));
        assert_eq!(
            json("allow.update = ['10.2.0.0/16', '10.1.0.7', '10.2.0.1']"),
            json("allow.update = ['10.1.0.7/32', '10.2.0.0/16']"),
        );
        assert_ne!(json("allow.update = ['10.1.0.7']"), json(""));
    }

    #[test]
    fn a_range_that_is_taken_out_is_withdrawn_but_a_misspelt_one_is_not() {
        let before = read("allow = { update = ['10.1.0.0/24'], transfer = ['10.1.0.7'] }");
        let update = "updates from 10.1.0.0/24";
        let transfer = "transfers to 10.1.0.7";
        for (keys, expected) in [
            ("", vec![update, transfer]),
            ("allow.notify = ['10.0.0.0/8']", vec![update, transfer]),
            ("allow.update = ['10.0.0.0/8']", vec![transfer]),
            (
                "allow = { update = ['10.1.0.0/25'], transfer = ['10.1.0.0/24'] }",
                vec!["updates from 10.1.0.128/25"],
            ),
            ("alow.update = []", vec![]),
            ("allow = 'all'", vec![]),
            ("allow = { update = [], transfers = [] }", vec![update]),
            ("allow = { update = ['10.1.0/24'] }", vec![transfer]),
        ] {
            let after = read(keys);
            let lost = withdrawals(&before.rules, &after.rules, &after.unparsed);
            let lost: Vec<String> = lost.iter().map(|it| it.access.to_string()).collect();
            assert_eq!(lost, expected, "{keys}");
        }
    }

    #[test]
    fn a_range_outside_clients_gets_a_warning() {
        assert!(read("allow.transfer = ['10.1.0.7']").warnings.is_empty());
        let warnings = read("allow.transfer = ['192.0.2.7']").warnings;
        assert!(warnings[0].starts_with("rules.toml:3: allow.transfer has 192.0.2.7"));
    }
}
