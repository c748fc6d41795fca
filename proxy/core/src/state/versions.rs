//! The order of rule sets: which may follow the active one, and what version it gets.

use serde::{Deserialize, Serialize};

use super::gates::GateTable;
use super::report::{ApplyOutcome, Options};
use crate::diagnostic::Diagnostic;
use crate::digest::Digest;
use crate::rules::ParsedRules;

/// Stored in one file with the rules, so that a crash cannot part them.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(super) struct Versions {
    #[serde(rename = "version")]
    pub active: u64,
    /// The last version that an apply stated, above the one then active. It lifts the gates below
    /// it.
    #[serde(rename = "granted")]
    pub last_explicit: u64,
    /// The highest version of a gate that was carried out. With the gate gone, only this keeps
    /// earlier sets out.
    #[serde(rename = "floor")]
    pub minimum: u64,
}

/// The digests of the active rule set and of the one that is offered. The first is absent until a
/// set is installed, and the second if the offered set has errors.
#[derive(Clone, Copy)]
pub(super) struct Digests {
    pub active: Option<Digest>,
    pub offered: Option<Digest>,
}

impl Digests {
    pub fn are_equal(self) -> bool {
        self.active == self.offered
    }
}

impl Versions {
    /// Checks the caller's preconditions, and that `parsed` is not older than what serves.
    pub fn check_order(
        self,
        parsed: &ParsedRules,
        digests: Digests,
        gates: &GateTable,
        options: Options,
    ) -> Result<(), (ApplyOutcome, Diagnostic)> {
        use ApplyOutcome::{Conflict, Rejected, Stale};
        let refuse = |outcome, cause: &str, fix: &str| {
            Err((outcome, Diagnostic::new(&parsed.file, 0, cause, fix)))
        };
        let active = self.active;

        let redo = "read the rules again, and redo the change on them";
        if let Some(expected) = options.if_version
            && !options.is_retry
            && expected != active
        {
            let cause = format!("the active version is {active}, not {expected}");
            return refuse(Conflict, &cause, redo);
        }
        if options.reset_version {
            if options.if_version.is_none() {
                let fix = format!("add --if-version {active}");
                return refuse(Rejected, "a version reset needs the active version", &fix);
            }
            return Ok(());
        }

        let Some(version) = parsed.version else {
            return Ok(());
        };
        // A retry was in order at its first try. Only changes to single tenants have come since,
        // and their gates and removals must not cancel it.
        let (gated, minimum) = if options.is_retry {
            (0, 0)
        } else {
            (gates.highest_version().max(self.minimum), self.minimum)
        };
        let fix = format!(
            "use a version above {}, or `apply --reset-version --if-version {active}`",
            active.max(gated)
        );
        if version < active {
            let cause = format!("version {version} is below the active {active}");
            return refuse(Stale, &cause, &fix);
        }
        if version < gated {
            let cause = format!("version {version} is below the gated {gated}");
            return refuse(Stale, &cause, &fix);
        }
        if version == minimum && version > active {
            let cause = format!("version {version} was gated, and its gate was carried out since");
            return refuse(Stale, &cause, &fix);
        }
        if version == active && digests.active.is_some() && !digests.are_equal() {
            let cause = format!("version {version} is active, with other content");
            return refuse(Conflict, &cause, &fix);
        }
        Ok(())
    }

    /// The version of the gates that `parsed` leaves if it fails.
    pub fn for_gates(self, parsed: &ParsedRules, options: Options) -> u64 {
        match parsed.version {
            Some(version) => version.max(self.active),
            None if options.keep_version => self.active.max(options.least_gate_version),
            None => self.active + 1,
        }
    }

    /// The lowest version that is above the active one and every gate's, past or present.
    pub fn above_all(self, gates: &GateTable) -> u64 {
        self.active.max(self.minimum).max(gates.highest_version()) + 1
    }

    /// The line that stands before the rules in their file.
    pub fn to_line(self) -> Vec<u8> {
        let mut line = serde_json::to_vec(&self).expect("numbers are plain JSON");
        line.push(b'\n');
        line
    }

    /// The versions once `parsed` serves.
    pub fn next(
        self,
        parsed: &ParsedRules,
        digests: Digests,
        gates: &GateTable,
        options: Options,
    ) -> Self {
        let minimum = self.minimum.max(gates.highest_carried_out(&parsed.rules));
        match parsed.version {
            Some(version) if options.reset_version => Self {
                active: version,
                last_explicit: 0,
                minimum: 0,
            },
            Some(version) if version > self.active => Self {
                active: version,
                last_explicit: version,
                minimum,
            },
            None if !digests.are_equal() && !options.keep_version => Self {
                active: (self.active + 1).max(minimum),
                last_explicit: self.last_explicit,
                minimum,
            },
            _ => Self { minimum, ..self },
        }
    }
}
