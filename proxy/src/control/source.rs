//! A rule set as `namegate apply` sends it.

use std::collections::BTreeMap;

use namegate_core::reconcile::{Found, WrittenRules};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A rule set as it was written, with what its paths came to on the sender's side.
#[derive(Clone, Debug, Deserialize, JsonSchema, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Bundle {
    /// What to call it in errors.
    pub name: String,
    /// TOML or JSON.
    pub text: String,
    #[serde(default)]
    pub files: BTreeMap<String, Found>,
}

impl From<Bundle> for WrittenRules {
    fn from(Bundle { name, text, files }: Bundle) -> Self {
        Self { name, text, files }
    }
}

impl From<WrittenRules> for Bundle {
    fn from(WrittenRules { name, text, files }: WrittenRules) -> Self {
        Self { name, text, files }
    }
}
