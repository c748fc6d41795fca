//! What a policy may say, and how it may fail.

use std::fmt;
use std::sync::Arc;

use crate::diagnostic::printable;
use crate::name::Name;
use crate::wire::{Answer, rcode_text, type_text};

const MAX_REASON_BYTES: usize = 128;

/// A policy's text, as a client may be shown it.
pub fn reason_text(reason: &str) -> String {
    reason[..reason.floor_char_boundary(MAX_REASON_BYTES)].replace(char::is_control, " ")
}

/// Which responses a hook wants. Others are relayed without being decoded.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interests {
    pub always: bool,
    pub rtypes: Vec<u16>,
    pub rcodes: Vec<u16>,
}

impl Interests {
    /// No reply has this code. A hook that lists it is also shown the failures of pools.
    pub const POOL_FAILED: u16 = u16::MAX;

    pub fn wants_pool_failures(&self) -> bool {
        self.rcodes.contains(&Self::POOL_FAILED)
    }

    pub fn matches(&self, rcode: u16, mut rtypes: impl Iterator<Item = u16>) -> bool {
        self.always
            || self.rcodes.contains(&rcode)
            || rtypes.any(|rtype| self.rtypes.contains(&rtype))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Pass,
    Pool(Arc<str>),
    Refuse {
        rcode: u16,
        reason: String,
    },
    Drop,
    Truncate,
    Answer(Answer),
    /// The hook is to be called again once the reply to this is known.
    Ask(Question),
}

/// What a policy wants to know.
#[derive(Clone, Debug, PartialEq)]
pub struct Question {
    pub name: Name,
    pub qtype: u16,
    /// The default pool, in place of the name's route.
    pub pool: Option<String>,
}

impl fmt::Display for Question {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name, type_text(self.qtype))?;
        match &self.pool {
            Some(pool) => write!(f, " pool {}", printable(pool)),
            None => Ok(()),
        }
    }
}

crate::keywords! {
    pub enum VerdictKind {
        Pass = "pass",
        Pool = "pool",
        Refuse = "refuse",
        Drop = "drop",
        Truncate = "truncate",
        Answer = "answer",
        Ask = "ask",
    }
}

impl Verdict {
    pub fn kind(&self) -> VerdictKind {
        match self {
            Self::Pass => VerdictKind::Pass,
            Self::Pool(_) => VerdictKind::Pool,
            Self::Refuse { .. } => VerdictKind::Refuse,
            Self::Drop => VerdictKind::Drop,
            Self::Truncate => VerdictKind::Truncate,
            Self::Answer(_) => VerdictKind::Answer,
            Self::Ask(_) => VerdictKind::Ask,
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind().fmt(f)?;
        match self {
            Self::Pool(pool) => write!(f, " {}", printable(pool)),
            Self::Refuse { rcode, .. } | Self::Answer(Answer { rcode, .. }) => {
                write!(f, " {}", rcode_text(*rcode))
            }
            Self::Ask(question) => write!(f, " {question}"),
            _ => Ok(()),
        }
    }
}

crate::keywords! {
    pub enum FailureKind {
        Trap = "trap",
        Fuel = "fuel",
        Verdict = "verdict",
        Start = "start",
        /// Not run: the tenant's fuel for this second is spent.
        Budget = "budget",
        /// Not run: it kept failing for this tenant.
        BackOff = "back_off",
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{detail}")]
pub struct PolicyFailure {
    pub kind: FailureKind,
    pub detail: std::borrow::Cow<'static, str>,
}

impl PolicyFailure {
    pub fn new(kind: FailureKind, detail: impl Into<std::borrow::Cow<'static, str>>) -> Self {
        Self {
            kind,
            detail: detail.into(),
        }
    }
}
