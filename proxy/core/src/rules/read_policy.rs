//! Reads a chain of policies.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::model::{Builtin, Line, Module, Policy, Settings};
use super::read::RulesReader;
use super::router;
use crate::digest::Digest;
use crate::document::{Fields, Node};

const KEYS: [&str; 8] = [
    "name",
    "module",
    "sha256",
    "settings",
    "lists",
    "on_failure",
    "mode",
    "select",
];
const MAX_TENANT_POLICIES: usize = 16;
const MAX_PLATFORM_POLICIES: usize = 256;
/// Leaves room for the tables around them, so that settings which load alone also load in a whole rule set.
const MAX_SETTINGS_DEPTH: usize = 16;
const MAX_SETTINGS_BYTES: usize = 64 << 10;

impl<'d> RulesReader<'d, '_> {
    pub(super) fn policies(&mut self, node: &'d Node<'d>, is_platform: bool) -> Vec<Arc<Policy>> {
        let items = self.array(node).unwrap_or_default();
        let most = if is_platform {
            MAX_PLATFORM_POLICIES
        } else {
            MAX_TENANT_POLICIES
        };
        if let Some(excess) = items.get(most) {
            self.problem(
                excess,
                format!("there are more than {most} policies here"),
                "merge some of them",
            );
            return Vec::new();
        }
        let mut policies: Vec<Arc<Policy>> = Vec::with_capacity(items.len());
        for item in items {
            let Some(policy) = self.policy(item, is_platform) else {
                continue;
            };
            if policies.iter().any(|known| known.name == policy.name) {
                self.problem(
                    item,
                    format!("two policies are named {:?}", policy.name),
                    "rename one of them",
                );
            }
            policies.push(Arc::new(policy));
        }
        policies
    }

    fn policy(&mut self, node: &'d Node<'d>, is_platform: bool) -> Option<Policy> {
        let before = self.mistakes();
        let keys = if is_platform {
            &KEYS[..]
        } else {
            &KEYS[..KEYS.len() - 1]
        };
        let fields = self.table(node, "a policy", keys)?;
        let name = self
            .required(&fields, "name", "\"my-policy\"")
            .and_then(|node| self.label(node));
        let module = self.module(&fields);
        let settings = fields
            .get("settings")
            .and_then(|node| self.settings(node, module))
            .unwrap_or_default();
        let mut lists = BTreeMap::new();
        for entry in fields
            .get("lists")
            .and_then(|node| self.entries(node))
            .unwrap_or_default()
        {
            lists.extend(self.key(entry).zip(self.file(entry)));
        }
        let select = fields
            .get("select")
            .map(|node| self.labels(node))
            .unwrap_or_default();
        let (on_failure, mode) = (
            self.choice(&fields, "on_failure"),
            self.choice(&fields, "mode"),
        );
        // A policy that is only half read would add mistakes of its own when it checks its settings.
        let (name, module) = name.zip(module).filter(|_| self.mistakes() == before)?;
        let fingerprint =
            Digest::of(&serde_json::to_vec(&(module, &settings, &lists)).expect("plain JSON"));
        let line = Line(
            self.line(
                fields
                    .get("settings")
                    .or(fields.get("module"))
                    .unwrap_or(node),
            ),
        );
        Some(Policy {
            name,
            module,
            select,
            settings,
            lists,
            on_failure,
            mode,
            fingerprint,
            line,
        })
    }

    fn module(&mut self, fields: &Fields<'d>) -> Option<Module> {
        let node = self.required(fields, "module", "\"builtin:router\"")?;
        let text = self.text(node)?;
        let module = match text.split_once(':') {
            Some((scheme, name)) if scheme.eq_ignore_ascii_case("builtin") => {
                Module::Builtin(self.check(node, name, name.parse())?)
            }
            _ => Module::Stored(self.file(node)?),
        };
        let Some(pin_node) = fields.get("sha256") else {
            return Some(module);
        };
        match (module, self.parsed::<Digest>(pin_node)?) {
            (Module::Stored(actual), pin) if actual == pin => return Some(module),
            (Module::Stored(actual), _) => {
                let cause = format!(
                    "{text:?} does not match its pin: its digest is {}",
                    actual.hex()
                );
                self.problem(
                    pin_node,
                    cause,
                    "restore the pinned file, or pin the new one if you trust it",
                );
            }
            (Module::Builtin(_), _) => self.problem(
                pin_node,
                "a built-in module cannot be pinned",
                "remove `sha256`",
            ),
        }
        None
    }

    fn settings(&mut self, node: &'d Node<'d>, module: Option<Module>) -> Option<Settings> {
        self.entries(node)?;
        if node.depth() > MAX_SETTINGS_DEPTH {
            self.problem(
                node,
                format!("these settings nest more than {MAX_SETTINGS_DEPTH} deep"),
                "flatten them",
            );
        }
        let mut json = node.to_json();
        if module == Some(Module::Builtin(Builtin::Router)) {
            router::canonicalise(&mut json);
        }
        let settings = Settings::new(&json);
        if settings.json().len() > MAX_SETTINGS_BYTES {
            self.problem(
                node,
                "these settings are over 64 KiB",
                "move long sets of names or addresses into `lists`",
            );
        }
        Some(settings)
    }
}
