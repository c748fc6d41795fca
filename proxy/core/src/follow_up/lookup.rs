//! One question, the client's or a policy's, followed through its aliases and its fallback.

use super::join::{Part, join};
use super::{Env, Reply};
use crate::alias::Chain;
use crate::annotations::Annotations;
use crate::history::History;
use crate::ids::PoolSlot;
use crate::outcome::Reason;
use crate::pipeline::{HookResult, LocalResponse, MatchResult, Pipeline, Suspended};
use crate::policy::Policies;
use crate::wire::{Answer, MessageRef, OwnedMessage, Record, Response, get_u16, rcode};

/// A hook that has asked a question, and is called again once the reply is known.
pub(super) enum Waiting {
    QueryHook(Suspended),
    /// With the reply that it was shown.
    ResponseHook(Suspended, Response, Reason),
}

impl Waiting {
    pub fn suspended(&self) -> &Suspended {
        let (Self::QueryHook(suspended) | Self::ResponseHook(suspended, ..)) = self;
        suspended
    }
}

pub(super) struct Lookup {
    pub annotations: Annotations,
    first_query: OwnedMessage,
    /// The replies that ended in an alias.
    parts: Vec<Part>,
    /// Every pool that gave records to those or to the last reply, be it through a policy's
    /// question.
    pools: Vec<PoolSlot>,
    current: CurrentStep,
}

struct CurrentStep {
    query: OwnedMessage,
    /// Its place in the request's steps.
    index: usize,
    /// A fallback or a policy chose its default pool, so its route's fallback does not apply.
    has_own_pool: bool,
    /// Where it goes next if the hooks leave its NXDOMAIN as it is.
    fallback: Option<PoolSlot>,
    history: History,
    waiting: Option<Waiting>,
    /// A policy was given a chain that was not followed, and may pass it on.
    saw_dangling: bool,
    /// The proxy's own error, if that is how a policy's last question ended.
    follow_up_error: Option<LocalResponse>,
}

impl CurrentStep {
    fn new(query: OwnedMessage, index: usize, pool: Option<PoolSlot>, history: History) -> Self {
        Self {
            query,
            index,
            has_own_pool: pool.is_some(),
            fallback: None,
            history,
            waiting: None,
            saw_dangling: false,
            follow_up_error: None,
        }
    }
}

impl Lookup {
    pub fn for_client(query: MessageRef<'_>) -> Self {
        Self::new(CurrentStep::new(
            query.to_owned(),
            0,
            None,
            History::for_client(query),
        ))
    }

    pub fn for_policy(
        query: OwnedMessage,
        step: usize,
        pool: Option<PoolSlot>,
        client_query: MessageRef<'_>,
    ) -> Self {
        Self::new(CurrentStep::new(
            query,
            step,
            pool,
            History::for_policy(client_query),
        ))
    }

    fn new(current: CurrentStep) -> Self {
        Self {
            annotations: Annotations::default(),
            first_query: current.query.clone(),
            parts: Vec::new(),
            pools: Vec::new(),
            current,
        }
    }

    pub fn first_query(&self) -> MessageRef<'_> {
        self.first_query.as_ref()
    }

    pub fn query(&self) -> MessageRef<'_> {
        self.current.query.as_ref()
    }

    /// The current step's place in the request's steps.
    pub fn step(&self) -> usize {
        self.current.index
    }

    pub fn history(&self) -> &History {
        &self.current.history
    }

    pub fn fallback(&self) -> Option<PoolSlot> {
        self.current.fallback
    }

    /// A chain that was not followed for a policy is not followed for its answer either.
    pub fn may_follow(&self) -> bool {
        !self.current.saw_dangling
    }

    pub fn note_fallback(&mut self, fallback: Option<PoolSlot>) {
        if !self.current.has_own_pool {
            self.current.fallback = fallback;
        }
    }

    pub fn note_pool_failure(&mut self, reason: Reason) {
        self.current.history.set_pool_failure(reason);
    }

    pub fn note_pool(&mut self, pool: Option<PoolSlot>) {
        if let Some(pool) = pool
            && !self.pools.contains(&pool)
        {
            self.pools.push(pool);
        }
    }

    pub fn advance(&mut self, query: OwnedMessage, step: usize, pool: Option<PoolSlot>) {
        self.annotations.end_step();
        self.current = CurrentStep::new(query, step, pool, self.current.history.without_replies());
    }

    /// `records` are those of `reply` that lead to the next step's name.
    pub fn add_alias(&mut self, reply: Reply, records: Vec<Record>) {
        self.parts.push(Part {
            reply,
            records,
            step: self.current.index,
        });
    }

    /// Goes back to the step that ended in the last alias, whose target nothing routes.
    pub fn take_last_alias(&mut self) -> Reply {
        let part = self.parts.pop().expect("an alias led here");
        self.current.index = part.step;
        part.reply
    }

    pub fn wait(&mut self, waiting: Waiting) {
        self.current.waiting = Some(waiting);
    }

    /// Takes the reply to a policy's question. Gives the hook that is to be called again.
    pub fn resume(&mut self, ended: Lookup, reply: Reply) -> Waiting {
        let waiting = self
            .current
            .waiting
            .take()
            .expect("a policy asked for this lookup");
        let question = waiting.suspended().question.clone();
        let answer = reply.decode().unwrap_or(Answer {
            rcode: rcode::SERVFAIL,
            records: Vec::new(),
        });
        for pool in ended.pools {
            self.note_pool(Some(pool));
        }
        let current = &mut self.current;
        current.saw_dangling |=
            Chain::of(&answer, question.name.clone(), question.qtype).is_dangling();
        current.history.add_reply(question, answer);
        current.follow_up_error = match reply {
            Reply::Local(local) if !rcode::is_answer(local.rcode) => Some(local),
            _ => None,
        };
        waiting
    }

    /// A policy that only passes on the error of its follow-up has answered nothing. The client and
    /// the metrics get that error, with its reason.
    pub fn prefer_follow_up_error(&mut self, reply: Reply) -> Reply {
        let has_no_answers = reply
            .message()
            .is_some_and(|message| get_u16(message, 6) == 0);
        match self.current.follow_up_error.take() {
            Some(error)
                if reply.reason() == Reason::PolicyAnswer
                    && reply.rcode() == error.rcode
                    && has_no_answers =>
            {
                Reply::Local(error)
            }
            _ => reply,
        }
    }

    /// The reply to the first query, given that of the last step.
    pub fn join(
        &mut self,
        env: &mut Env<'_, impl Policies>,
        last: Reply,
        matched: &mut MatchResult,
    ) -> Reply {
        if self.parts.is_empty() {
            return last;
        }
        let query = self.first_query.as_ref();
        let (mut response, reason) = match join(query, &self.parts, last) {
            Ok(joined) => joined,
            Err(local) => return Reply::Local(local),
        };
        let pipeline = Pipeline::new(env.snapshot, query, env.client, env.now)
            .with_history(&self.current.history);
        match pipeline.run_joined_hooks(
            env.policies,
            &self.pools,
            &mut response,
            matched,
            &mut self.annotations,
        ) {
            HookResult::Respond(local) => Reply::Local(local),
            _ => Reply::Relayed(response, reason),
        }
    }
}
