//! Says whether a query ended as it should have, given all that happened to it.

use std::net::IpAddr;
use std::time::Duration;

use namegate_core::name;
use namegate_core::outcome::Reason;
use namegate_core::time::Time;
use namegate_core::wire::MessageRef;
use namegate_model::{
    BackendQuery, ClientQuery, Connection, Ending, Reply, SERVFAIL, START, World,
};

use super::config::{Config, Expected, REPLACED_TTL};
use super::faults::{FaultyBackends, PROMPT};

/// The pools' timeout, and the engine's time to notice it.
const LONGEST_QUERY: Duration = Duration::from_millis(2010);
/// How long the cache remembers a failure, when it has no stale answer to give.
const FAILURE_MEMORY: Duration = Duration::from_secs(4);

pub struct Judge<'a> {
    pub world: &'a World<FaultyBackends>,
    /// What a worker serves once it has installed one, two, ... snapshots.
    pub configs: &'a [Config],
}

impl Judge<'_> {
    /// A query is judged by the rules that its own worker had installed when it ended.
    pub fn check(&self, query: &ClientQuery) {
        let ending = ending(query);
        let reply = Reply::new(ending.reply.clone().expect("nothing here is dropped"));
        let decision = ending.decision.as_ref().expect("it was observed");
        assert_eq!(reply.view().id(), view(query).id());
        assert_eq!(reply.view().question(), view(query).question());
        assert!(
            ending.at - query.at <= LONGEST_QUERY,
            "it took {:?}",
            ending.at - query.at
        );

        match self.expected(query, ending.generation) {
            Expected::Local(reason, rcode, ede) => {
                assert_eq!((decision.reason, reply.why()), (reason, (rcode, Some(ede))));
            }
            Expected::Answer {
                pool,
                tenant,
                is_replaced,
            } => {
                assert_eq!(decision.pool.as_deref(), Some(pool), "{}", decision.reason);
                if reply.rcode() == SERVFAIL {
                    assert!(reply.why().1.is_some());
                    return self.check_failure(query, pool, decision.reason);
                }
                let text = reply.text();
                let (name, index) = text.split_once(' ').expect("a backend's answer");
                assert_eq!(name, name::to_text(view(query).name()));
                assert_eq!(reply.ttl() == REPLACED_TTL, is_replaced);
                let send = &self.world.sends()[index.parse::<usize>().unwrap()];
                let when_sent = self.config(send.generation);
                assert_eq!(when_sent.tenant_id(send.told().unwrap()), Some(tenant));
                assert!(when_sent.has_backend(pool, send.connection.backend.ip()));
            }
        }
    }

    fn check_failure(&self, query: &ClientQuery, pool: &str, reason: Reason) {
        assert!(
            [Reason::Timeout, Reason::NoBackend].contains(&reason),
            "{reason}"
        );
        let ending = ending(query);
        if query.generation == ending.generation {
            for send in self.sends_of(query) {
                let given_up_at = ending.at.min(send.connection.closed_at.get());
                let reply_time = self.world.backends.reply_time(send);
                assert!(
                    reply_time >= given_up_at,
                    "it failed, though a reply had come: {}",
                    self.history(query, pool)
                );
            }
        }
        assert!(
            self.met_a_fault(query, ending.at) || self.shared_a_failed_fetch(query, pool),
            "nothing explains its {reason}: {}",
            self.history(query, pool)
        );
    }

    /// A query's sends, and the connections that were open meanwhile, for a failure's message.
    fn history(&self, query: &ClientQuery, pool: &str) -> String {
        let ending = ending(query);
        let time = |at: Time| (at != Time::NEVER).then(|| at - START);
        let mut lines = vec![
            format!("{:?} on worker {}", query.client, query.worker),
            format!("from {:?} to {:?}", time(query.at), time(ending.at)),
            format!("under snapshots {:?}", self.generations(query)),
            self.config(ending.generation).rules()["pools"][pool].to_string(),
        ];
        for send in self.sends_of(query) {
            let reply = time(self.world.backends.reply_time(send));
            let index = send.connection.index;
            lines.push(format!(
                "sent {:?} on {index}, reply {reply:?}",
                time(send.at)
            ));
        }
        for it in self.world.connections() {
            if it.opened_at <= ending.at && it.closed_at.get() >= query.at {
                let times = [
                    it.opened_at,
                    self.world.backends.connect_time(it),
                    it.closed_at.get(),
                ];
                lines.push(format!(
                    "connection {} of worker {} to {} for {:?}: open, up, closed {:?}",
                    it.index,
                    it.worker,
                    it.backend,
                    it.addresses(),
                    times.map(time)
                ));
            }
        }
        lines.join("\n")
    }

    /// Whether, before `until`, something went wrong with its sends or a connection that it needed.
    fn met_a_fault(&self, query: &ClientQuery, until: Time) -> bool {
        if self.sends_of(query).any(|send| self.is_faulty(send)) {
            return true;
        }
        let mut connections = self.world.connections().iter();
        connections.any(|connection| {
            let is_open_meanwhile =
                connection.opened_at <= until && connection.closed_at.get() >= query.at;
            is_open_meanwhile && self.held_up(query, connection)
        })
    }

    /// A reply that is lost, garbled, late or cut off by the backend's close.
    fn is_faulty(&self, send: &BackendQuery) -> bool {
        let backends = &self.world.backends;
        let reply_time = backends.reply_time(send);
        let is_cut_off =
            backends.has_closed(&send.connection) && send.connection.closed_at.get() <= reply_time;
        reply_time - send.at > PROMPT || is_cut_off
    }

    fn held_up(&self, query: &ClientQuery, connection: &Connection) -> bool {
        let backend = connection.backend.ip();
        if !self.may_use(query, backend) {
            return false;
        }
        let backends = &self.world.backends;
        let connect_time = backends.connect_time(connection);
        let did_not_connect =
            connect_time - connection.opened_at > PROMPT && connect_time > query.at;
        let is_for_its_tenant = connection
            .addresses()
            .is_none_or(|(_, told)| told.ip() == query.client.destination.ip());
        if connection.worker == query.worker && is_for_its_tenant && did_not_connect {
            return true;
        }
        // Under a low cap, it may have waited for a connection that others' faults kept busy.
        let has_low_cap = self
            .generations(query)
            .any(|it| self.config(it).has_few_connections(backend));
        let mut its_sends = self
            .world
            .sends()
            .iter()
            .filter(|it| it.connection.index == connection.index);
        // Another worker keeps its connections while its own snapshot has a higher cap.
        let other_generations =
            [query.at, ending(query).at].map(|at| self.world.generation_at(connection.worker, at));
        let is_under_other_cap =
            connection.worker != query.worker && other_generations != [ending(query).generation; 2];
        has_low_cap
            && !connection.is_udp
            && (did_not_connect || is_under_other_cap || its_sends.any(|send| self.is_faulty(send)))
    }

    /// Whether it waited for another query's fetch that met a fault, or got its remembered failure.
    fn shared_a_failed_fetch(&self, query: &ClientQuery, pool: &str) -> bool {
        let ending = ending(query);
        let is_same_entry = |other: &ClientQuery| {
            other.client.destination == query.client.destination
                && view(other).name().eq_ignore_ascii_case(view(query).name())
        };
        // A hit's refresh goes on after the hit has ended, so each is given the longest time.
        self.config(ending.generation).caches(pool)
            && self.world.queries().iter().any(|other| {
                let fetch_end = other.at + LONGEST_QUERY;
                other.at <= ending.at
                    && query.at <= fetch_end + FAILURE_MEMORY
                    && is_same_entry(other)
                    && self.met_a_fault(other, fetch_end.min(ending.at))
            })
    }

    fn may_use(&self, query: &ClientQuery, backend: IpAddr) -> bool {
        self.generations(query)
            .any(|generation| match self.expected(query, generation) {
                Expected::Answer { pool, .. } => self.config(generation).has_backend(pool, backend),
                Expected::Local(..) => false,
            })
    }

    /// No two queries spell their name alike, and the proxy keeps the spelling.
    fn sends_of<'s>(&'s self, query: &'s ClientQuery) -> impl Iterator<Item = &'s BackendQuery> {
        let name = view(query).name();
        self.world
            .sends()
            .iter()
            .filter(move |send| send.view().name() == name)
    }

    fn generations(&self, query: &ClientQuery) -> std::ops::RangeInclusive<usize> {
        query.generation..=ending(query).generation
    }

    fn expected(&self, query: &ClientQuery, generation: usize) -> Expected {
        self.config(generation)
            .expect(query.client.destination.ip(), view(query).name()[1])
    }

    fn config(&self, generation: usize) -> &Config {
        &self.configs[generation - 1]
    }
}

fn ending(query: &ClientQuery) -> &Ending {
    query.ending.as_ref().expect("it ended")
}

fn view(query: &ClientQuery) -> MessageRef<'_> {
    MessageRef::parse(&query.bytes).unwrap()
}
