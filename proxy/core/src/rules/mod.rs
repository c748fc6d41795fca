//! Rule sets: their canonical form, how they are read, and how two of them differ.
//!
//! The JSON of the canonical form, with defaults left out, is what the digest covers and the disk
//! keeps. So a new key needs a default that serialises to nothing, and no key may change its place.

mod allow;
mod diff;
mod egress;
mod endpoint;
mod http_path;
mod list;
mod policy;
mod pool;
mod read;
pub(crate) mod reverse;
mod route;
mod router;
mod set;
mod settings_lines;
mod tenant;
#[cfg(test)]
mod tests;

pub use allow::{Allow, ZoneOperation};
pub use diff::{Access, Change, Withdrawal, changes, given_back, withdrawals};
pub use egress::{Egress, InterfaceName, SourceAddress};
pub use endpoint::Endpoint;
pub use http_path::HttpPath;
pub use list::{ListSource, ListTable};
pub use policy::{Builtin, Mode, Module, OnFailure, Policy, Settings};
pub use pool::{
    BackendConfig, BackendTls, BackendTransport, Balance, Ecs, Health, Identity, MAX_BACKENDS,
    Pool, TenantOption, WeightedEndpoint,
};
pub use read::{
    FileError, Files, MAX_RULES_BYTES, MAX_VERSION, Names, NoFiles, ParsedRules, Patch, Unparsed,
    UnparsedFields,
};
pub use reverse::probe_zone;
pub use route::{Action, Route};
pub use set::{ConfigName, Labels, Line, RuleSet, compare_names, is_config_name, is_default};
pub use settings_lines::SettingsLines;
pub use tenant::{FollowCnames, Limits, Tenant, default_clients};
