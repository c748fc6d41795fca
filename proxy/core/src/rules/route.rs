//! Where a tenant's routes send the names of a zone.

use std::fmt;

use schemars::JsonSchema;
use serde::Serialize;

use super::ConfigName;

#[derive(Clone, Debug, JsonSchema, PartialEq, Serialize)]
#[serde(untagged, deny_unknown_fields)]
pub enum Route {
    Pool(ConfigName),
    /// `fallback` is asked when `pool` says that the name does not exist.
    // Written without a fallback, it is read as `Pool`.
    WithFallback {
        pool: ConfigName,
        #[schemars(with = "Option<ConfigName>")]
        fallback: ConfigName,
    },
    Action {
        action: Action,
    },
}

impl Route {
    /// The pool that is asked first.
    pub fn pool(&self) -> Option<&ConfigName> {
        match self {
            Self::Pool(pool) | Self::WithFallback { pool, .. } => Some(pool),
            Self::Action { .. } => None,
        }
    }

    /// Never the same as [`Route::pool`].
    pub fn fallback(&self) -> Option<&ConfigName> {
        match self {
            Self::WithFallback { fallback, .. } => Some(fallback),
            Self::Pool(_) | Self::Action { .. } => None,
        }
    }

    /// The pools that it grants.
    pub fn pools(&self) -> impl Iterator<Item = &ConfigName> {
        self.pool().into_iter().chain(self.fallback())
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pool(pool) => write!(f, "pool {pool}"),
            Self::WithFallback { pool, fallback } => write!(f, "pool {pool}, fallback {fallback}"),
            Self::Action { action } => action.fmt(f),
        }
    }
}

crate::keywords! {
    pub enum Action { Refuse = "refuse", Nxdomain = "nxdomain", Servfail = "servfail" }
}
