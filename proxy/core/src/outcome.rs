//! How a query ended. Each yields exactly one [`Reason`]; its reply, metrics and logs all derive
//! from it.

use crate::wire::rcode::{BADVERS, FORMERR, NOERROR, NOTIMP, REFUSED, SERVFAIL};

crate::keywords! {
    pub enum Outcome {
        Answered = "answered",
        Truncated = "truncated",
        Refused = "refused",
        Failed = "failed",
        Dropped = "dropped",
    }
}

crate::keywords! {
    pub enum Reason {
        Backend = "backend",
        Cache = "cache",
        Stale = "stale",
        PolicyAnswer = "policy_answer",
        PolicyTruncate = "policy_truncate",
        RateLimitTruncate = "rate_limit_truncate",
        Malformed = "malformed",
        Opcode = "opcode",
        EdnsVersion = "edns_version",
        Transfer = "transfer",
        Signed = "signed",
        UnknownTenant = "unknown_tenant",
        ClientDenied = "client_denied",
        NoRoute = "no_route",
        RouteAction = "route_action",
        PolicyRefuse = "policy_refuse",
        RateLimit = "rate_limit",
        Gated = "gated",
        PoolNotReady = "pool_not_ready",
        PolicyFailure = "policy_failure",
        InFlightLimit = "in_flight_limit",
        NoBackend = "no_backend",
        Timeout = "timeout",
        BackendFailure = "backend_failure",
        FollowUpLimit = "follow_up_limit",
        FollowUpLoop = "follow_up_loop",
        UnusableAlias = "unusable_alias",
        ForwardingLoop = "forwarding_loop",
        NotAQuery = "not_a_query",
        PolicyDrop = "policy_drop",
        ClientGone = "client_gone",
    }
}

impl Reason {
    pub fn outcome(self) -> Outcome {
        use Reason::*;
        match self {
            Backend | Cache | Stale | PolicyAnswer => Outcome::Answered,
            PolicyTruncate | RateLimitTruncate => Outcome::Truncated,
            Malformed | Opcode | EdnsVersion | Transfer | Signed | UnknownTenant | ClientDenied
            | NoRoute | RouteAction | PolicyRefuse | RateLimit => Outcome::Refused,
            Gated | PoolNotReady | PolicyFailure | InFlightLimit | NoBackend | Timeout
            | BackendFailure | FollowUpLimit | FollowUpLoop | UnusableAlias | ForwardingLoop => {
                Outcome::Failed
            }
            NotAQuery | PolicyDrop | ClientGone => Outcome::Dropped,
        }
    }

    /// Whether a pool was asked, and gave nothing that can be relayed.
    pub fn is_pool_failure(self) -> bool {
        matches!(self, Self::NoBackend | Self::Timeout | Self::BackendFailure)
    }

    /// The code of the reply that the proxy makes for this reason, unless a rule chose another.
    pub fn rcode(self) -> u16 {
        match (self, self.outcome()) {
            (Self::Malformed, _) => FORMERR,
            (Self::Opcode, _) => NOTIMP,
            (Self::EdnsVersion, _) => BADVERS,
            (_, Outcome::Refused) => REFUSED,
            (_, Outcome::Failed) => SERVFAIL,
            _ => NOERROR,
        }
    }

    /// The Extended DNS Error of that reply. An unknown address and a denied client read alike, so
    /// that nobody can map which addresses are in use.
    pub fn extended_error(self) -> Option<(u16, &'static str)> {
        Some(match self {
            Self::Transfer => (21, "this client is not in the tenant's allow list"),
            Self::Signed => (21, "a signed query cannot take this route"),
            Self::UnknownTenant | Self::ClientDenied => (18, "not served at this address"),
            Self::NoRoute => (20, "no route for this name"),
            Self::RouteAction => (15, "blocked by a route"),
            Self::PolicyRefuse => (15, "blocked by a policy"),
            Self::RateLimit | Self::RateLimitTruncate => (0, "over the rate limit"),
            Self::Gated => (14, "gated"),
            Self::PoolNotReady => (14, "the pool is not ready"),
            Self::PolicyFailure => (0, "a policy failed"),
            Self::InFlightLimit => (0, "too many queries in flight"),
            Self::NoBackend => (23, "no backend is reachable"),
            Self::Timeout => (22, "no backend answered in time"),
            Self::BackendFailure => (13, "the backend failed on this name just now"),
            Self::FollowUpLimit => (0, "it needs more than 8 follow-up queries"),
            Self::FollowUpLoop => (0, "its aliases or follow-up queries form a loop"),
            Self::UnusableAlias => (24, "the reply for an alias's target is malformed"),
            Self::ForwardingLoop => (0, "the backend sends this query back: a forwarding loop"),
            _ => return None,
        })
    }
}
