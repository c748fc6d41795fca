//! What a client of the admin API asks for, and on what condition.

use super::source::WrittenRules;
use crate::diagnostic::ParseError;
use crate::digest::Digest;
use crate::snapshot::Snapshot;
use crate::state::Options;

#[derive(Clone, Debug)]
pub struct Request {
    pub change: Change,
    pub options: Options,
    pub precondition: Precondition,
    pub author: Author,
}

#[derive(Clone, Debug)]
pub enum Change {
    /// A whole rule set.
    Pushed(WrittenRules),
    /// One tenant's table; `None` removes the tenant.
    Tenant { name: String, text: Option<String> },
    /// Some tenants and pools, as [`Patch::read`](crate::rules::Patch::read) takes them.
    Patch(String),
    /// A kept rule set. With `regrant`, it may give back what was withdrawn since.
    Rollback { digest: Digest, regrant: bool },
}

impl Change {
    /// What to call it in logs and errors.
    pub(super) fn name(&self) -> String {
        match self {
            Self::Pushed(written) => written.name.clone(),
            Self::Tenant { name, .. } => format!("tenant {name}"),
            Self::Patch(_) => "patch".into(),
            Self::Rollback { digest, .. } => format!("rollback to {digest}"),
        }
    }

    /// The tenant that it is addressed to.
    pub(super) fn tenant(&self) -> Option<&str> {
        match self {
            Self::Tenant { name, .. } => Some(name),
            _ => None,
        }
    }
}

/// Who asks for a change, and why.
#[derive(Clone, Debug, Default)]
pub struct Author {
    pub actor: String,
    pub reason: Option<String>,
}

impl Author {
    pub(super) fn rule_file() -> Self {
        Self {
            actor: "rule file".into(),
            reason: None,
        }
    }
}

/// A request's `If-Match` and `If-None-Match`.
#[derive(Clone, Debug, Default)]
pub struct Precondition {
    pub if_match: Option<Tags>,
    pub if_none_match: Option<Tags>,
}

#[derive(Clone, Debug)]
pub enum Tags {
    /// `*`: the tenant or the rule set is there.
    Any,
    Digests(Vec<Digest>),
}

impl Precondition {
    pub(super) fn is_set(&self) -> bool {
        self.if_match.is_some() || self.if_none_match.is_some()
    }

    /// A request to one `tenant` may name that tenant's digest as well as the whole set's.
    pub(super) fn check(&self, active: &Snapshot, tenant: Option<&str>) -> Result<(), ParseError> {
        if !self.is_set() {
            return Ok(());
        }
        let (subject, own_digest) = match tenant {
            Some(name) => (format!("tenant {name:?}"), tenant_digest(active, name)),
            None => ("a rule set".into(), active.digest),
        };
        let holds = |tags: &Tags| match tags {
            Tags::Any => own_digest.is_some(),
            Tags::Digests(digests) => [own_digest, active.digest]
                .iter()
                .flatten()
                .any(|digest| digests.contains(digest)),
        };
        let redo = "read the rules again, and redo the change on them";
        let cause = match self.if_match.as_ref().filter(|tags| !holds(tags)) {
            Some(Tags::Any) => format!("If-Match: * only replaces, and {subject} is not there"),
            Some(_) if tenant.is_some() => {
                format!("If-Match holds neither the digest of {subject} nor the active one")
            }
            Some(_) => "the active digest is not the one in If-Match".into(),
            None if own_digest.is_some() && self.if_none_match.as_ref().is_some_and(holds) => {
                format!("{subject} is there already, and If-None-Match rules that out")
            }
            None => return Ok(()),
        };
        Err(ParseError::new(cause, redo))
    }

    /// Whether a change to another tenant could alter what [`Self::check`] says.
    pub(super) fn names_whole_set(&self, active: &Snapshot) -> bool {
        let mut lists = self.if_match.iter().chain(&self.if_none_match);
        lists.any(|tags| match (tags, active.digest) {
            (Tags::Digests(digests), Some(digest)) => digests.contains(&digest),
            _ => false,
        })
    }
}

/// A tenant as it was when a precondition held. A retry needs it to be so still, whatever happened
/// to other tenants.
pub(super) struct TenantLock {
    tenant: String,
    digest: Option<Digest>,
}

impl TenantLock {
    pub fn new(active: &Snapshot, tenant: &str) -> Self {
        Self {
            tenant: tenant.into(),
            digest: tenant_digest(active, tenant),
        }
    }

    pub fn holds(&self, active: &Snapshot) -> bool {
        tenant_digest(active, &self.tenant) == self.digest
    }
}

pub(super) fn tenant_digest(active: &Snapshot, name: &str) -> Option<Digest> {
    Some(active.rules.tenants.get(name)?.digest())
}
