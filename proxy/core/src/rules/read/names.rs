//! Reads the names of tenants, pools and policies, and labels.

use super::{RulesContext, RulesReader};
use crate::diagnostic::ParseError;
use crate::document::{FromNode, Key, Node};
use crate::keyword::Keyword;
use crate::rules::{Action, ConfigName, Labels, is_config_name};

impl FromNode<RulesContext<'_>> for ConfigName {
    fn from_node<'d>(reader: &mut RulesReader<'d, '_>, node: &'d Node<'d>) -> Option<Self> {
        let text = reader.text(node)?;
        config_name(reader, node, text)
    }
}

/// `text`, which stands at `node`, as the name of a tenant, pool, policy or list.
pub fn config_name(
    reader: &mut RulesReader<'_, '_>,
    node: &Node<'_>,
    text: &str,
) -> Option<ConfigName> {
    if is_config_name(text) {
        return Some(text.into());
    }
    let fix = "use 1 to 128 ASCII letters, digits and the marks - _ . : @";
    reader.check(node, text, Err(ParseError::new("cannot be a name", fix)))
}

/// The name of a pool that is defined.
pub fn pool_name<'d>(reader: &mut RulesReader<'d, '_>, node: &'d Node<'d>) -> Option<ConfigName> {
    let name = reader.text(node)?;
    if let Some(found) = reader.context.pools.get(name) {
        return Some(found.clone());
    }
    let known = reader.context.pools.iter().map(|pool| &**pool);
    let nearest = reader.suggest(name, known);
    let key = if !is_config_name(name) {
        "NAME".to_owned()
    } else if name.contains(['.', ':', '@']) {
        format!("{name:?}")
    } else {
        name.to_owned()
    };
    let fix = if Action::ALL.iter().any(|action| action.as_str() == name) {
        format!("write {{ action = {name:?} }}")
    } else if reader.context.pools.is_empty() || nearest.is_empty() {
        format!("add a [pools.{key}] table")
    } else {
        format!("{nearest} (or add a [pools.{key}] table)")
    };
    reader.problem(node, format!("pool {name:?} is not defined"), fix);
    None
}

pub fn labels<'d>(reader: &mut RulesReader<'d, '_>, key: Key<'d>) -> Option<Labels> {
    let mut labels = Labels::new();
    for entry in reader.entries_of(key) {
        if let Some(value) = reader.text(entry) {
            labels.push(((&*entry.key).into(), value.into()));
        }
    }
    labels.sort_unstable();
    labels.shrink_to_fit();
    Some(labels)
}
