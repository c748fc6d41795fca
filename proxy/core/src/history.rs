//! What a policy may know of the request that a query is a step of.

use crate::name::Name;
use crate::outcome::Reason;
use crate::verdict::Question;
use crate::wire::{Answer, MessageRef};

pub struct History {
    client_name: Name,
    client_qtype: u16,
    is_policy_follow_up: bool,
    /// To the questions that policies have asked during this step.
    replies: Vec<(Question, Answer)>,
    /// How this step's pool failed, if it did.
    pool_failure: Option<Reason>,
}

impl History {
    pub fn for_client(client_query: MessageRef<'_>) -> Self {
        Self {
            client_name: client_query.canonical_name(),
            client_qtype: client_query.qtype(),
            is_policy_follow_up: false,
            replies: Vec::new(),
            pool_failure: None,
        }
    }

    pub fn for_policy(client_query: MessageRef<'_>) -> Self {
        Self {
            is_policy_follow_up: true,
            ..Self::for_client(client_query)
        }
    }

    /// For the next step of the same lookup.
    pub fn without_replies(&self) -> Self {
        Self {
            client_name: self.client_name.clone(),
            replies: Vec::new(),
            pool_failure: None,
            ..*self
        }
    }

    /// The name and the type that the client asked.
    pub fn client_question(&self) -> (&Name, u16) {
        (&self.client_name, self.client_qtype)
    }

    /// Whether the query is a policy's question, or follows from one by an alias or a fallback.
    pub fn is_policy_follow_up(&self) -> bool {
        self.is_policy_follow_up
    }

    pub fn pool_failure(&self) -> Option<Reason> {
        self.pool_failure
    }

    pub fn set_pool_failure(&mut self, reason: Reason) {
        self.pool_failure = Some(reason);
    }

    pub fn replies(&self) -> &[(Question, Answer)] {
        &self.replies
    }

    pub fn reply_to(&self, question: &Question) -> Option<&Answer> {
        let known = self.replies.iter().find(|(asked, _)| asked == question);
        known.map(|(_, reply)| reply)
    }

    pub fn add_reply(&mut self, question: Question, reply: Answer) {
        self.replies.push((question, reply));
    }
}
