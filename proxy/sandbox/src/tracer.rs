//! Policies as the tools run them: each call is written down, and none is budgeted or logged.

use std::sync::Arc;
use std::time::Duration;

use namegate_core::annotations::Annotations;
use namegate_core::diagnostic::printable;
use namegate_core::history::History;
use namegate_core::ids::PoolSlot;
use namegate_core::policy::{Policies, PolicyCall, Usage};
use namegate_core::rules::Mode;
use namegate_core::snapshot::Snapshot;
use namegate_core::verdict::{PolicyFailure, Verdict, reason_text};
use namegate_core::wire::{Answer, Record, rcode_text, type_text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::host::{Effects, Remarks};
use crate::instance::{Hook, HookKind};
use crate::instances::{Instances, pool_names};
use crate::{ConfiguredPolicy, InstanceLimits};

pub struct Tracer {
    instances: Instances,
    steps: Vec<Step>,
    /// As the last call changed them.
    annotations: Option<Annotations>,
}

/// What one call of a policy did.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, Serialize)]
pub struct Step {
    pub policy: String,
    /// `query`, `response` or `alias`.
    #[schemars(with = "String")]
    pub hook: HookKind,
    /// The name and type of the follow-up that it was called for. Absent for the client's query.
    pub follow_up: Option<String>,
    pub shadow: bool,
    /// Like `pass`, `pool private` or `refuse NXDOMAIN`; `failure` if it gave none that counts.
    pub verdict: String,
    /// A refusal's reason, or what went wrong.
    pub detail: Option<String>,
    /// Why it decided so, if it said.
    #[serde(default)]
    pub why: Option<String>,
    /// What it attached to the query, like `tag plan = free` or `skip the cache`.
    #[serde(default)]
    pub annotations: Vec<String>,
    pub records: Vec<String>,
    pub fuel: u64,
    pub logs: Vec<String>,
    #[serde(skip)]
    pub has_failed: bool,
    /// What `records` shows.
    #[serde(skip)]
    pub given_records: Vec<Record>,
}

impl Tracer {
    pub fn new(effects: Effects) -> Self {
        Self {
            instances: Instances::new(InstanceLimits::default(), || Duration::ZERO, effects),
            steps: Vec::new(),
            annotations: None,
        }
    }

    /// Policies are told this time since 1970, in place of the real one.
    pub fn set_wall_clock(&mut self, time: Duration) {
        self.instances.wall_clock = Some(time);
    }

    /// The calls since the last time, in order.
    pub fn take_steps(&mut self) -> Vec<Step> {
        std::mem::take(&mut self.steps)
    }

    fn run(&mut self, call: &PolicyCall<'_>, hook: Hook<'_>) -> Result<Verdict, PolicyFailure> {
        let policy = call.policy();
        let mut step = Step::new(call, hook.kind());
        let result = ConfiguredPolicy::of(policy).and_then(|configured| {
            let place = self
                .instances
                .place(configured, call, &mut Usage::default())?;
            let time = self.instances.wall_clock;
            self.instances.host(place).set_wall_clock(time);
            let run = self.instances.call(place, call, hook);
            step.fuel = run.fuel;
            if let Some(remarks) = run.remarks {
                step.set_remarks(call, &remarks);
                self.annotations = remarks.annotations;
            }
            run.result
        });
        self.steps.push(step);
        result
    }
}

impl Policies for Tracer {
    fn on_query(&mut self, call: &PolicyCall<'_>) -> Result<Verdict, PolicyFailure> {
        self.run(call, Hook::Query)
    }

    fn on_response(
        &mut self,
        call: &PolicyCall<'_>,
        response: &Answer,
    ) -> Result<Verdict, PolicyFailure> {
        self.run(call, Hook::Response(response))
    }

    fn on_joined(
        &mut self,
        call: &PolicyCall<'_>,
        response: &Answer,
        pools: &[PoolSlot],
    ) -> Result<Verdict, PolicyFailure> {
        self.run(call, Hook::Joined(response, &pool_names(call, pools)))
    }

    /// The pipeline reports each call before it makes the next, so this is about the last step.
    fn report(&mut self, _: &PolicyCall<'_>, result: Result<&Verdict, &PolicyFailure>) {
        let Some(step) = self.steps.last_mut() else {
            return;
        };
        match result {
            Ok(verdict) => step.set_verdict(verdict),
            Err(failure) => {
                step.verdict = "failure".into();
                step.detail = Some(failure.to_string());
                step.has_failed = true;
            }
        }
    }

    fn take_annotations(&mut self) -> Option<Annotations> {
        self.annotations.take()
    }

    fn install(&mut self, snapshot: &Arc<Snapshot>) {
        self.instances.install(snapshot);
    }
}

impl Step {
    pub(crate) fn new(call: &PolicyCall<'_>, hook: HookKind) -> Self {
        let config = &call.policy().config;
        Self {
            policy: config.name.to_string(),
            hook,
            follow_up: follow_up_of(call),
            shadow: config.mode == Mode::Shadow,
            ..Self::default()
        }
    }

    pub(crate) fn set_remarks(&mut self, call: &PolicyCall<'_>, remarks: &Remarks) {
        self.logs.clone_from(&remarks.logs);
        self.why = remarks.reason.as_deref().map(printable);
        if let Some(annotations) = &remarks.annotations {
            self.annotations = annotations.changes_since(call.annotations);
        }
    }

    pub(crate) fn set_verdict(&mut self, verdict: &Verdict) {
        // The contract has other words for what a hook does with a reply.
        let is_about_reply = self.hook != HookKind::Query;
        self.verdict = match verdict {
            Verdict::Pass if is_about_reply => "keep".into(),
            Verdict::Answer(answer) if is_about_reply => {
                format!("replace {}", rcode_text(answer.rcode))
            }
            _ => verdict.to_string(),
        };
        match verdict {
            Verdict::Refuse { reason, .. } if !reason.is_empty() => {
                self.detail = Some(printable(&reason_text(reason)));
            }
            Verdict::Answer(answer) => {
                self.records = answer.records.iter().map(ToString::to_string).collect();
                self.given_records.clone_from(&answer.records);
            }
            _ => {}
        }
    }
}

fn follow_up_of(call: &PolicyCall<'_>) -> Option<String> {
    let name = call.query.canonical_name();
    let qtype = call.query.qtype();
    let is_follow_up = |history: &History| {
        history.is_policy_follow_up() || history.client_question() != (&name, qtype)
    };
    call.history
        .is_some_and(is_follow_up)
        .then(|| format!("{name} {}", type_text(qtype)))
}
