//! A client's request that takes more than one exchange with a backend.
//!
//! An alias, a route's fallback and a policy's question each cause a **follow-up**: a query that
//! goes through the [`Pipeline`] as if the client had asked it. A [`Request`] decides these one at
//! a time, and says which pool to ask next. Its caller does the asking. A query becomes a
//! `Request` only if it needs a follow-up, if a policy annotates it, or if a hook is to see that
//! its pool failed.
//!
//! A request holds only under the snapshot that it began with. After a swap that affects any of its
//! steps, the caller starts again from the client's query.

mod aliases;
mod join;
mod lookup;

pub use self::aliases::may_need_follow_up;
use self::lookup::{Lookup, Waiting};
use crate::annotations::Annotations;
use crate::client::Client;
use crate::ids::{BackendSerial, PoolSlot};
use crate::name::Name;
use crate::outcome::{Outcome, Reason};
use crate::pipeline::{
    Decision, HookResult, LocalResponse, MatchResult, Pipeline, Start, Suspended,
};
use crate::policy::Policies;
use crate::rules::ConfigName;
use crate::snapshot::Snapshot;
use crate::time::Time;
use crate::wire::{Answer, MessageRef, OwnedMessage, Response, ResponseBuilder, flag, rcode};

/// For one client's query.
pub const MAX_FOLLOW_UPS: usize = 8;

/// What a request is decided with.
pub struct Env<'a, P> {
    pub snapshot: &'a Snapshot,
    pub client: &'a Client,
    pub policies: &'a mut P,
    pub now: Time,
}

pub enum Next {
    /// Ask this pool, or its cache, [`Request::forwarded_query`], and give the result to
    /// [`Request::on_reply`].
    Forward(PoolSlot),
    /// This is the reply to the client's own query. The response hooks have seen it.
    Respond(Reply),
}

/// How a step, or the whole request, ended.
#[derive(Clone)]
pub enum Reply {
    /// It came from a backend or from the cache.
    Relayed(Response, Reason),
    Local(LocalResponse),
}

impl Reply {
    pub fn reason(&self) -> Reason {
        match self {
            Self::Relayed(_, reason) => *reason,
            Self::Local(local) => local.reason,
        }
    }

    pub fn rcode(&self) -> u16 {
        match self {
            Self::Relayed(response, _) => response.rcode,
            Self::Local(local) => local.rcode,
        }
    }

    fn backend(&self) -> Option<BackendSerial> {
        match self {
            Self::Relayed(response, _) => response.backend,
            Self::Local(local) => local.backend,
        }
    }

    /// Without an OPT. A refusal or a failure may have none.
    fn message(&self) -> Option<&[u8]> {
        match self {
            Self::Relayed(response, _) => Some(&response.message),
            Self::Local(local) => local.message.as_deref(),
        }
    }

    /// Gives nothing if its records cannot be read.
    pub fn decode(&self) -> Option<Answer> {
        let records = match self.message() {
            Some(message) => Answer::read(&MessageRef::parse(message).ok()?)?.records,
            None => Vec::new(),
        };
        Some(Answer {
            rcode: self.rcode(),
            records,
        })
    }
}

/// One query that was decided for a request: the client's own, or a follow-up.
#[derive(Clone, Debug)]
pub struct Step {
    pub name: Name,
    pub qtype: u16,
    pub cause: Cause,
    pub matched: MatchResult,
    /// The pool that it was sent to, if any.
    pub pool: Option<PoolSlot>,
    /// The backend that replied, or that was last waited for.
    pub backend: Option<BackendSerial>,
    /// How it ended, and its response code. Absent while it has not.
    pub result: Option<(Reason, u16)>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Cause {
    Client,
    /// The last reply ended in a CNAME to this name.
    Alias,
    /// The route's pool said that there is no such name.
    Fallback,
    /// The policy at this position in the tenant's chain asked.
    Policy(u16),
}

pub struct Request {
    /// The client's lookup, and then one for each policy that waits for a reply. Never empty.
    lookups: Vec<Lookup>,
    /// In the order in which they began.
    steps: Vec<Step>,
}

impl Request {
    /// `matched` and `pool` are what has been decided about the client's query so far. The query
    /// must have a question.
    pub fn new(query: MessageRef<'_>, matched: MatchResult, pool: Option<PoolSlot>) -> Self {
        let step = Step {
            matched,
            pool,
            ..Step::new(query, Cause::Client)
        };
        Self {
            lookups: vec![Lookup::for_client(query)],
            steps: vec![step],
        }
    }

    pub fn client_query(&self) -> MessageRef<'_> {
        self.lookups[0].first_query()
    }

    /// The query of the step that is under way.
    pub fn query(&self) -> MessageRef<'_> {
        self.lookup().query()
    }

    /// [`Request::query`], with the EDNS options that policies have set.
    pub fn forwarded_query(&self) -> OwnedMessage {
        self.lookup().annotations.edit_query(self.query())
    }

    pub fn skips_cache(&self) -> bool {
        self.lookup().annotations.skips_cache()
    }

    /// Takes over what policies attached to the client's query before it became a request.
    pub fn annotate(&mut self, annotations: Annotations) {
        self.lookup_mut().annotations = annotations;
    }

    /// The step that is under way. At the end, the one that gave the client its response code.
    pub fn step(&self) -> &Step {
        &self.steps[self.lookup().step()]
    }

    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// Decides a client's query about which nothing is decided yet. It is charged to no rate limit.
    pub fn start(&mut self, env: &mut Env<'_, impl Policies>) -> Next {
        self.decide(env, Start::default())
    }

    /// Goes on from what the pipeline decided about the current step.
    pub fn on_decision(&mut self, env: &mut Env<'_, impl Policies>, decision: Decision) -> Next {
        match decision {
            Decision::Annotated(annotated) => {
                let (decision, annotations) = *annotated;
                self.annotate(annotations);
                self.on_decision(env, decision)
            }
            // Sent as it is, it would let a client choose what the policy meant to.
            Decision::Forward(_)
                if self.query().layout.signed && self.lookup().annotations.edits_query() =>
            {
                self.end_step(env, Reply::Local(Reason::Signed.into()))
            }
            Decision::Forward(pool) => {
                self.step_mut().pool = Some(pool);
                if self.is_repeat() {
                    return self.abort(Reason::FollowUpLoop.into());
                }
                Next::Forward(pool)
            }
            Decision::Respond(local)
                if local.reason == Reason::PolicyAnswer && self.is_repeat() =>
            {
                self.abort(Reason::FollowUpLoop.into())
            }
            Decision::Respond(local) => self.end_step(env, Reply::Local(local)),
            Decision::Ask(suspended) => self.ask(env, Waiting::QueryHook(*suspended)),
        }
    }

    /// Goes on from the result of a [`Next::Forward`].
    pub fn on_reply(&mut self, env: &mut Env<'_, impl Policies>, reply: Reply) -> Next {
        let Reply::Relayed(mut response, reason) = reply else {
            return self.on_failure(env, reply);
        };
        let annotations = &self.lookup().annotations;
        annotations.remove_echoes(&mut response.options);
        let fallback = aliases::fallback(env.snapshot, self.step(), &response);
        self.lookup_mut().note_fallback(fallback);
        // The pool may have the name by now, and the fallback may have had it all along.
        if reason == Reason::Stale && self.lookup().fallback().is_some() {
            return self.end_step(env, Reply::Local(Reason::BackendFailure.into()));
        }
        // The hooks do not see what is cut off, since the client will not either.
        aliases::cut(env.snapshot, self.step(), self.query(), &mut response);
        self.run_response_hooks(env, response, reason, 0)
    }

    /// Goes on from what the response hooks made of the current step's reply.
    pub fn on_hooks(
        &mut self,
        env: &mut Env<'_, impl Policies>,
        response: Response,
        reason: Reason,
        result: HookResult,
    ) -> Next {
        match result {
            HookResult::Keep | HookResult::Replaced if reason.is_pool_failure() => {
                let reply = match response.rcode {
                    rcode::SERVFAIL => Reply::Local(reason.into()),
                    _ => Reply::Relayed(response, Reason::PolicyAnswer),
                };
                self.end_step(env, reply)
            }
            HookResult::Keep | HookResult::Replaced => {
                self.end_step(env, Reply::Relayed(response, reason))
            }
            HookResult::Respond(local) => self.end_step(env, Reply::Local(local)),
            HookResult::Ask(suspended) => {
                self.ask(env, Waiting::ResponseHook(*suspended, response, reason))
            }
        }
    }

    /// The hooks that asked to see a pool's failure are shown it as a SERVFAIL with no records.
    fn on_failure(&mut self, env: &mut Env<'_, impl Policies>, reply: Reply) -> Next {
        let reason = reply.reason();
        let tenant = self.step().matched.tenant;
        if !reason.is_pool_failure()
            || !tenant.is_some_and(|slot| env.snapshot.tenants[slot].has_hook_for_pool_failures())
        {
            return self.end_step(env, reply);
        }
        let mut response = Response {
            rcode: rcode::SERVFAIL,
            ..Response::default()
        };
        let builder = ResponseBuilder {
            query: self.query(),
            transport: env.client.transport,
        };
        builder.start(&mut response.message, flag::RA);
        self.lookup_mut().note_pool_failure(reason);
        self.run_response_hooks(env, response, reason, 0)
    }

    fn lookup(&self) -> &Lookup {
        self.lookups.last().expect("the client's lookup stays")
    }

    fn lookup_mut(&mut self) -> &mut Lookup {
        self.lookups.last_mut().expect("the client's lookup stays")
    }

    fn step_mut(&mut self) -> &mut Step {
        let index = self.lookup().step();
        &mut self.steps[index]
    }

    /// Whether an earlier step asked the same pool the same question, or had a policy answer it
    /// too.
    fn is_repeat(&self) -> bool {
        let current = self.step();
        self.steps[..self.lookup().step()].iter().any(|earlier| {
            let was_answered =
                earlier.pool.is_some() || matches!(earlier.result, Some((Reason::PolicyAnswer, _)));
            was_answered
                && earlier.pool == current.pool
                && earlier.name == current.name
                && earlier.qtype == current.qtype
        })
    }

    fn decide(&mut self, env: &mut Env<'_, impl Policies>, start: Start) -> Next {
        let mut matched = self.step().matched;
        let mut annotations = std::mem::take(&mut self.lookup_mut().annotations);
        let lookup = self.lookup();
        let pipeline = Pipeline::new(env.snapshot, lookup.query(), env.client, env.now)
            .with_history(lookup.history());
        let decision = pipeline.decide_from(env.policies, start, &mut matched, &mut annotations);
        self.annotate(annotations);
        self.step_mut().matched = matched;
        self.on_decision(env, decision)
    }

    fn run_response_hooks(
        &mut self,
        env: &mut Env<'_, impl Policies>,
        mut response: Response,
        reason: Reason,
        first_policy: usize,
    ) -> Next {
        let mut matched = self.step().matched;
        let start = Start {
            pool: self.step().pool,
            first_policy,
        };
        let mut annotations = std::mem::take(&mut self.lookup_mut().annotations);
        let lookup = self.lookup();
        let pipeline = Pipeline::new(env.snapshot, lookup.query(), env.client, env.now)
            .with_history(lookup.history());
        let result = pipeline.run_response_hooks(
            env.policies,
            start,
            &mut response,
            &mut matched,
            &mut annotations,
        );
        self.annotate(annotations);
        self.step_mut().matched = matched;
        self.on_hooks(env, response, reason, result)
    }

    /// Begins a lookup for a policy's question. The policy is called again when that ends.
    fn ask(&mut self, env: &mut Env<'_, impl Policies>, waiting: Waiting) -> Next {
        let Suspended {
            question,
            pool,
            resume,
        } = waiting.suspended();
        let query = self
            .client_query()
            .with_question(&question.name, question.qtype);
        let cause = Cause::Policy(resume.first_policy as u16);
        let pool = *pool;
        self.lookup_mut().wait(waiting);
        let Some(step) = self.add_step(query.as_ref(), cause) else {
            return self.abort(Reason::FollowUpLimit.into());
        };
        let lookup = Lookup::for_policy(query, step, pool, self.client_query());
        self.lookups.push(lookup);
        self.decide(
            env,
            Start {
                pool,
                first_policy: 0,
            },
        )
    }

    /// Makes the next step of the current lookup: for another name, or with another default pool.
    fn follow(
        &mut self,
        env: &mut Env<'_, impl Policies>,
        cause: Cause,
        name: Option<&Name>,
        pool: Option<PoolSlot>,
    ) -> Next {
        let current = self.query();
        let query = match name {
            Some(name) => current.with_question(name, current.qtype()),
            None => current.to_owned(),
        };
        let Some(step) = self.add_step(query.as_ref(), cause) else {
            return self.abort(Reason::FollowUpLimit.into());
        };
        self.lookup_mut().advance(query, step, pool);
        self.decide(
            env,
            Start {
                pool,
                first_policy: 0,
            },
        )
    }

    /// Gives its index, or nothing if that would be one follow-up too many.
    fn add_step(&mut self, query: MessageRef<'_>, cause: Cause) -> Option<usize> {
        if self.steps.len() > MAX_FOLLOW_UPS {
            return None;
        }
        self.steps.push(Step::new(query, cause));
        Some(self.steps.len() - 1)
    }

    fn end_step(&mut self, env: &mut Env<'_, impl Policies>, mut reply: Reply) -> Next {
        // A policy may pass this error on, from a step that has no pool.
        if let Reply::Local(local) = &mut reply {
            local.pool = local.pool.or(self.step().pool);
        }
        self.step_mut().backend = reply.backend();
        let reply = self.lookup_mut().prefer_follow_up_error(reply);
        self.step_mut().result = Some((reply.reason(), reply.rcode()));
        match reply {
            // No reply, or TC, is what the client would have got had it asked this itself.
            Reply::Local(local)
                if matches!(
                    local.reason.outcome(),
                    Outcome::Dropped | Outcome::Truncated
                ) =>
            {
                return self.abort(local);
            }
            Reply::Local(LocalResponse {
                reason: Reason::NoRoute,
                ..
            }) if self.step().cause == Cause::Alias => {
                let so_far = self.lookup_mut().take_last_alias();
                return self.end_lookup(env, so_far);
            }
            _ => {}
        }
        if let Some(pool) = self.lookup().fallback()
            && matches!(&reply, Reply::Relayed(response, _) if aliases::is_plain_nxdomain(response))
        {
            return self.follow(env, Cause::Fallback, None, Some(pool));
        }
        let pool = self.step().pool;
        self.lookup_mut().note_pool(pool);
        if self.lookup().may_follow()
            && let Some(alias) = aliases::dangling(env.snapshot, self.step(), self.query(), &reply)
        {
            self.lookup_mut().add_alias(reply, alias.records);
            return self.follow(env, Cause::Alias, Some(&alias.target), None);
        }
        self.end_lookup(env, reply)
    }

    /// `last` is the reply of the lookup's last step.
    fn end_lookup(&mut self, env: &mut Env<'_, impl Policies>, last: Reply) -> Next {
        let mut matched = self.step().matched;
        let reply = self.lookup_mut().join(env, last, &mut matched);
        self.step_mut().matched = matched;
        if self.lookups.len() == 1 {
            return self.respond(reply);
        }
        let ended = self.lookups.pop().expect("there are several");
        match self.lookup_mut().resume(ended, reply) {
            Waiting::QueryHook(suspended) => self.decide(env, suspended.resume),
            Waiting::ResponseHook(suspended, response, reason) => {
                self.run_response_hooks(env, response, reason, suspended.resume.first_policy)
            }
        }
    }

    /// Ends the whole request at once. No policy that waits is called again.
    fn abort(&mut self, local: LocalResponse) -> Next {
        self.step_mut()
            .result
            .get_or_insert((local.reason, local.rcode));
        self.lookups.truncate(1);
        self.respond(Reply::Local(local))
    }

    fn respond(&self, mut reply: Reply) -> Next {
        let options = match &mut reply {
            Reply::Relayed(response, _) => &mut response.options,
            Reply::Local(local) => &mut local.options,
        };
        self.lookup().annotations.edit_reply(options);
        Next::Respond(reply)
    }
}

impl Step {
    /// Its route's fallback, which applies only if it was sent to that route's own pool.
    pub fn fallback<'a>(&self, snapshot: &'a Snapshot) -> Option<&'a ConfigName> {
        let tenant = &snapshot.tenants[self.matched.tenant?];
        let (pool, fallback) = aliases::fallback_of(tenant, &self.matched)?;
        (*pool == snapshot.pools[self.pool?].name).then_some(fallback)
    }

    /// Why it was asked, as `explain` and `tail` say it.
    pub fn cause_text(&self, snapshot: &Snapshot) -> String {
        match self.cause {
            Cause::Client => "client".into(),
            Cause::Alias => "alias".into(),
            Cause::Fallback => "fallback".into(),
            Cause::Policy(position) => {
                let tenant = self.matched.tenant.map(|slot| &snapshot.tenants[slot]);
                let policy = tenant.and_then(|it| it.chain.get(usize::from(position)));
                format!("policy {}", policy.map_or("", |it| &it.config.name))
            }
        }
    }

    fn new(query: MessageRef<'_>, cause: Cause) -> Self {
        Self {
            name: query.canonical_name(),
            qtype: query.qtype(),
            cause,
            matched: MatchResult::default(),
            pool: None,
            backend: None,
            result: None,
        }
    }
}
