//! Where a tenant's routes send the names of a zone.

use std::fmt;

use schemars::JsonSchema;
use serde::Serialize;

use super::ConfigName;

#[derive(Clone, Debug, JsonSchema, PartialEq, Serialize)]
#[serde(untagged, deny_unknown_fields)]
pub enum Route {
    Pool(ConfigName),
    Action { action: Action },
}

impl Route {
    pub fn pool(&self) -> Option<&ConfigName> {
        if let Self::Pool(pool) = self {
            Some(pool)
        } else {
            None
        }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pool(pool) => write!(f, "pool {pool}"),
            Self::Action { action } => action.fmt(f),
        }
    }
}

crate::keywords! {
    pub enum Action { Refuse = "refuse", Nxdomain = "nxdomain", Servfail = "servfail" }
}
