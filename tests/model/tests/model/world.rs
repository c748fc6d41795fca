//! Two workers and their backends, joined by a network that the seed controls. Time jumps from event to event.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use namegate_core::client::{Client, Transport};
use namegate_core::digest::Digest;
use namegate_core::engine::{
    CloseMode, ConnectParams, ConnectionId, Engine, Event, Io, WorkerIndex,
};
use namegate_core::policy::{Policies, PolicyCall};
use namegate_core::snapshot::{Gated, Resources, Snapshot};
use namegate_core::stats::Stats;
use namegate_core::time::Time;
use namegate_core::verdict::{PolicyFailure, Verdict};
use namegate_core::wire::proxy::{self, Origin};
use namegate_core::wire::{Answer, MessageRef, edns, flag, frames, rtype, set_u16, write_frame};
use namegate_model::{Query, Reply, Seen, Value, valid_rules};

const KEY: &[u8] = b"key";

/// How likely each fault is, in percent.
#[derive(Clone, Copy, Default)]
pub struct Faults {
    pub refuse: u8,
    pub close: u8,
    pub lose: u8,
    pub delay: u8,
    pub duplicate: u8,
    pub garble: u8,
}

pub struct Asked {
    pub client: Client,
    pub query: Query,
    pub at: Time,
    pub ended: Option<Ended>,
}

pub struct Ended {
    pub at: Time,
    pub reply: Reply,
    /// Whose the address was at that moment, if that tenant could be served.
    pub owner: Option<String>,
}

#[derive(Default)]
struct Wires {
    links: BTreeMap<ConnectionId, Link>,
    opened: Vec<ConnectionId>,
    replies: Vec<(usize, Vec<u8>)>,
}

struct Link {
    dial: ConnectParams,
    is_connected: bool,
}

enum News {
    Connected,
    Closed,
    Message(Vec<u8>),
}

pub struct World {
    pub faults: Faults,
    pub now: Time,
    pub asked: Vec<Asked>,
    pub snapshot: Arc<Snapshot>,
    pub backend_queries: usize,
    random: Rng,
    workers: Vec<(Engine<Wires, NoPolicies>, Arc<Stats>)>,
    news: BTreeMap<(Time, u64), (usize, ConnectionId, News)>,
}

impl World {
    pub fn new(mut random: Rng) -> Self {
        let mut worker = |index| {
            let (stats, seat) = (Arc::<Stats>::default(), WorkerIndex { index, workers: 2 });
            (
                Engine::new(
                    Wires::default(),
                    NoPolicies,
                    seat,
                    stats.clone(),
                    [random.u8(..); 32],
                ),
                stats,
            )
        };
        let (workers, (faults, asked, snapshot, news)) =
            (vec![worker(0), worker(1)], Default::default());
        Self {
            faults,
            now: Time(1 << 42),
            asked,
            snapshot,
            backend_queries: 0,
            random,
            workers,
            news,
        }
    }

    pub fn install(&mut self, rules: &Value, gated: Option<&str>) {
        let resources = Resources {
            keys: [("key".into(), KEY.into())].into(),
            ..Resources::default()
        };
        let rules = valid_rules(&rules.to_string()).rules.into();
        let mut next = self
            .snapshot
            .next(0, Digest::default(), rules, &resources, 16 << 10);
        let slot = gated.and_then(|name| Some(next.tenants.named(name)?.slot));
        next.gates.extend(slot.map(|slot| {
            (
                slot,
                Gated {
                    by_hand: true,
                    withdrawn: Vec::new(),
                },
            )
        }));
        self.snapshot = Arc::new(next);
        self.workers
            .iter_mut()
            .for_each(|(engine, _)| engine.install(self.snapshot.clone(), self.now));
        self.carry();
    }

    /// Gives its place in `asked`.
    pub fn ask(
        &mut self,
        transport: Transport,
        source: SocketAddr,
        to: IpAddr,
        query: Query,
    ) -> usize {
        let client = Client::new(transport, source, (to, 53).into());
        self.workers[self.random.usize(..2)].0.on_query(
            &query.bytes(),
            &client,
            self.asked.len(),
            self.now,
        );
        self.asked.push(Asked {
            client,
            query,
            at: self.now,
            ended: None,
        });
        self.carry();
        self.asked.len() - 1
    }

    pub fn pass(&mut self, millis: u64) {
        let until = self.now + Duration::from_millis(millis);
        loop {
            let timer = self
                .workers
                .iter()
                .map(|(engine, _)| engine.next_deadline())
                .min()
                .unwrap();
            let arrival = self.news.keys().next().map_or(Time::NEVER, |(at, _)| *at);
            self.now = self.now.max(timer.min(arrival).min(until));
            if timer.min(arrival) > until {
                return;
            } else if arrival <= timer {
                let (_, (worker, link, news)) = self.news.pop_first().unwrap();
                self.deliver(worker, link, news);
            } else {
                self.workers
                    .iter_mut()
                    .for_each(|(engine, _)| engine.on_time(self.now));
            }
            self.carry();
        }
    }

    pub fn assert_nothing_is_left(&self) {
        assert!(
            self.workers
                .iter()
                .all(|(engine, _)| engine.is_empty() && engine.io().links.is_empty())
        );
        assert!(
            self.snapshot
                .backends
                .iter()
                .all(|plan| plan.backend.open_connections() == 0)
        );
        let counted = self
            .workers
            .iter()
            .flat_map(|(_, stats)| stats.queries.iter().flatten())
            .map(|count| count.get());
        assert_eq!(
            counted.sum::<u64>(),
            self.asked.len() as u64,
            "each query is counted once"
        );
    }

    fn owner(&self, address: IpAddr) -> Option<String> {
        let tenant = self
            .snapshot
            .tenant_at(address)
            .filter(|it| !self.snapshot.gates.contains_key(&it.slot))?;
        Some(format!(
            "{}#{}",
            tenant.name,
            tenant.config.id.as_deref().unwrap_or("")
        ))
    }

    fn happens(&mut self, percent: u8) -> bool {
        self.random.u8(..100) < percent
    }

    fn schedule(&mut self, worker: usize, link: ConnectionId, news: News) {
        let longest = if self.happens(self.faults.delay) {
            3_000_000
        } else {
            2000
        };
        let at = self.now + Duration::from_micros(self.random.u64(100..longest));
        self.news
            .insert((at, self.random.u64(..)), (worker, link, news));
    }

    fn deliver(&mut self, worker: usize, id: ConnectionId, news: News) {
        let engine = &mut self.workers[worker].0;
        let Some(link) = engine.io_mut().links.get_mut(&id) else {
            return;
        };
        match news {
            News::Connected => {
                link.is_connected = true;
                engine.on_connected(id);
            }
            News::Closed => engine.on_closed(id, self.now),
            News::Message(message) if link.dial.datagram => engine.on_reply(id, &message, self.now),
            News::Message(message) => {
                let mut frame = Vec::new();
                write_frame(&mut frame, &message);
                for piece in frame.chunks(self.random.usize(1..=2 * frame.len())) {
                    engine.on_data(id, piece, self.now);
                }
            }
        }
    }

    /// Takes all that the workers have written, to clients and to backends.
    fn carry(&mut self) {
        for worker in 0..self.workers.len() {
            self.workers[worker].0.process_pending(self.now);
            for (token, reply) in std::mem::take(&mut self.workers[worker].0.io_mut().replies) {
                let owner = self.owner(self.asked[token].client.destination.ip());
                let ended = Ended {
                    at: self.now,
                    reply: Reply::new(reply),
                    owner,
                };
                assert!(
                    self.asked[token].ended.replace(ended).is_none(),
                    "a query ended twice"
                );
            }
            for link in std::mem::take(&mut self.workers[worker].0.io_mut().opened) {
                let news = if self.happens(self.faults.refuse) {
                    News::Closed
                } else {
                    News::Connected
                };
                self.schedule(worker, link, news);
            }
            let connected = self.workers[worker]
                .0
                .io()
                .links
                .iter()
                .filter(|(_, link)| link.is_connected);
            for (link, header) in connected
                .map(|(id, link)| (*id, link.dial.header.clone()))
                .collect::<Vec<_>>()
            {
                let written = self.workers[worker].0.output(link).to_vec();
                self.workers[worker].0.consume_output(link, written.len());
                frames(&written).for_each(|query| self.serve(worker, link, &header, query));
            }
        }
    }

    /// The answer is `NAME OWNER`: whose the address was that the backend was told of.
    fn serve(&mut self, worker: usize, link: ConnectionId, header: &[u8], query: &[u8]) {
        self.backend_queries += 1;
        let query = MessageRef::parse(query).unwrap();
        let told = match (proxy::parse(header), edns::find(query.options(), 65431)) {
            (Some(Origin::Client { destination, .. }), _) => destination.ip(),
            (_, keyed) => str::from_utf8(&keyed.unwrap()[KEY.len()..])
                .unwrap()
                .parse()
                .unwrap(),
        };
        let text = format!(
            "{} {}",
            namegate_core::name::to_text(query.name()),
            self.owner(told).unwrap_or_default()
        );
        let mut reply = [&query.bytes[..12], query.question()].concat();
        reply.extend(Seen::record(
            rtype::TXT,
            5,
            &[&[text.len() as u8], text.as_bytes()].concat(),
        ));
        [(2, query.flags() | flag::QR), (6, 1), (10, 0)]
            .into_iter()
            .for_each(|(at, word)| set_u16(&mut reply, at, word));

        if self.happens(self.faults.garble) {
            match self.random.u8(..5) {
                0 => reply[0] ^= 0x80,
                1 => reply[13] ^= 1,
                2 => reply.truncate(self.random.usize(..reply.len())),
                3 => reply[2] &= 0x7f,
                _ => reply.push(0),
            }
        }
        if self.happens(self.faults.duplicate) {
            self.schedule(worker, link, News::Message(reply.clone()));
        }
        if self.happens(self.faults.close) {
            self.schedule(worker, link, News::Closed);
        } else if !self.happens(self.faults.lose) {
            self.schedule(worker, link, News::Message(reply));
        }
    }
}

impl Io for Wires {
    type ReplyTarget = usize;

    fn reply(&mut self, to: usize, message: Option<&[u8]>) -> bool {
        self.replies
            .push((to, message.expect("nothing here is dropped").into()));
        true
    }

    fn open(&mut self, link: ConnectionId, dial: ConnectParams) {
        self.links.insert(
            link,
            Link {
                dial,
                is_connected: false,
            },
        );
        self.opened.push(link);
    }

    fn wake(&mut self, _: ConnectionId) {}

    fn close(&mut self, link: ConnectionId, _: CloseMode) {
        self.links.remove(&link).expect("a link closes once");
    }

    fn is_observed(&self) -> bool {
        false
    }

    fn observe(&mut self, _: &Event<'_>) {}
}

struct NoPolicies;

impl Policies for NoPolicies {
    fn on_query(&mut self, _: &PolicyCall<'_>) -> Result<Verdict, PolicyFailure> {
        Ok(Verdict::Pass)
    }

    fn on_response(&mut self, _: &PolicyCall<'_>, _: &Answer) -> Result<Verdict, PolicyFailure> {
        Ok(Verdict::Pass)
    }

    fn report(&mut self, _: &PolicyCall<'_>, _: Result<&Verdict, &PolicyFailure>) {}

    fn install(&mut self, _: &Arc<Snapshot>) {}
}
