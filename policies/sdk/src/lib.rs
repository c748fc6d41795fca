//! Write a namegate policy: implement [`Policy`], and name your type in [`export_policy!`].
//!
//! The contract itself, with its limits, is in `wit/policy.wit`.

mod dns;
#[doc(hidden)]
pub mod glue;
pub mod host;
pub mod name;
mod reader;
mod settings;

pub use dns::{Transport, rcode, rtype};
pub use glue::queries::exports::namegate::policy::query_hook::Verdict;
pub use glue::queries::namegate::policy::types::{
    Edns, EdnsOption, Query, Refusal, ResourceRecord, Response, Section,
};
pub use glue::responses::exports::namegate::policy::response_hook::{Interests, ResponseVerdict};
pub use settings::{Action, OneOrMany, Pattern, Prefix, RecordType, Tags, Zone, Zones};

pub trait Policy: Sized + 'static {
    /// The policy's `settings` table. A key that this type does not know rejects the apply. Every
    /// mistake is reported with its place, and so is the error of a `#[serde(try_from)]`.
    type Settings: serde::de::DeserializeOwned;

    /// An error rejects the apply, and the operator reads it. Write it as "CAUSE; FIX".
    fn new(settings: Self::Settings) -> Result<Self, String>;

    /// The pools that the settings name. The proxy checks that they exist.
    fn pools(&self) -> Vec<String> {
        Vec::new()
    }

    fn on_query(&mut self, query: &Query) -> Verdict;

    /// The proxy calls this in place of [`Policy::on_query`] where it can, so both must decide
    /// alike. Implement it only to save the copy of a pool's name, as `policies/router` does.
    #[inline]
    fn on_query_by_index(&mut self, query: &Query) -> IndexedVerdict {
        IndexedVerdict::Other(self.on_query(query))
    }
}

pub enum IndexedVerdict {
    /// The pool at this place in [`Policy::pools`].
    Pool(usize),
    Other(Verdict),
}

/// For a policy that also sees replies. Export it with `export_policy!(MyPolicy, responses)`.
pub trait ResponsePolicy: Policy {
    /// The fewer replies a policy asks for, the less it costs.
    fn interests(&self) -> Interests {
        Interests {
            always: true,
            rtypes: Vec::new(),
            rcodes: Vec::new(),
        }
    }

    fn on_response(&mut self, query: &Query, response: Response) -> ResponseVerdict;
}

/// For a policy that also sees where a chain of aliases led. Export it with
/// `export_policy!(MyPolicy, aliases)`, or `export_policy!(MyPolicy, responses, aliases)`.
pub trait AliasPolicy: Policy {
    /// `response` was joined from the replies of `pools`, and answers `query`.
    fn on_joined(&mut self, query: &Query, response: Response, pools: &[String])
    -> ResponseVerdict;
}

/// Makes a [`Policy`] the one that this component exports.
#[macro_export]
macro_rules! export_policy {
    ($policy:ty) => {
        type NamegateExport = $crate::glue::Export<$policy>;
        $crate::glue::queries::export_queries!(NamegateExport with_types_in $crate::glue::queries);
    };
    ($policy:ty, responses) => {
        $crate::export_policy!($policy);
        $crate::glue::responses::export_responses!(NamegateExport with_types_in $crate::glue::responses);
    };
    ($policy:ty, aliases) => {
        $crate::export_policy!($policy);
        $crate::glue::aliases::export_aliases!(NamegateExport with_types_in $crate::glue::aliases);
    };
    ($policy:ty, responses, aliases) => {
        $crate::export_policy!($policy, responses);
        $crate::glue::aliases::export_aliases!(NamegateExport with_types_in $crate::glue::aliases);
    };
}
