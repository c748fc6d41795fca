//! Servers whose zones are full of aliases. Each pool has a view of its own for each tenant.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use fastrand::Rng;
use namegate_core::name;
use namegate_core::wire::{Answer, Record, Section, get_u16, rtype, set_u16};
use namegate_model::*;

const ZONES: [&str; 3] = ["pub.test", "corp.test", "lab.test"];
const LABELS: [&str; 4] = ["n0", "n1", "n2", "n3"];

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Pool {
    /// Resolvers, which follow every alias. The others follow only those within a zone.
    Public,
    Private,
    Spare,
}

impl Pool {
    pub const ALL: [Self; 3] = [Self::Public, Self::Private, Self::Spare];

    pub fn name(self) -> &'static str {
        ["public", "private", "spare"][self as usize]
    }

    pub fn backends(self) -> [IpAddr; 2] {
        [1, 2].map(|host| Ipv4Addr::new(192, 0, self as u8, host).into())
    }

    pub fn of(backend: IpAddr) -> Self {
        let mut pools = Self::ALL.into_iter();
        pools.find(|it| it.backends().contains(&backend)).unwrap()
    }
}

/// What a reply says after its aliases.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum End {
    /// The data of this pool, for this name.
    Data(Pool, String),
    Denied,
    Nothing,
    Error,
}

enum Node {
    Data,
    Alias(String),
}

/// By the last byte of the tenant's address, the pool and the name.
pub struct Zones(BTreeMap<(u8, Pool, String), Node>);

impl Zones {
    pub fn random(random: &mut Rng) -> Self {
        let mut nodes = BTreeMap::new();
        for (host, pool) in Pool::ALL.into_iter().flat_map(|it| [(1, it), (2, it)]) {
            for zone in ZONES {
                for label in LABELS {
                    let node = match random.u8(..10) {
                        0..2 => continue,
                        2..4 => Node::Data,
                        _ => Node::Alias(random_name(random)),
                    };
                    nodes.insert((host, pool, format!("{label}.{zone}")), node);
                }
            }
        }
        Self(nodes)
    }

    /// The target of each alias that the pool's reply has, and what follows them.
    pub fn look_up(&self, host: u8, pool: Pool, asked: &str) -> (Vec<String>, End) {
        let mut aliases: Vec<String> = Vec::new();
        loop {
            let name = aliases.last().map_or(asked, String::as_str).to_string();
            if pool != Pool::Public && name[2..] != asked[2..] {
                return (aliases, End::Nothing);
            }
            match self.0.get(&(host, pool, name.clone())) {
                None => return (aliases, End::Denied),
                Some(Node::Data) => return (aliases, End::Data(pool, name)),
                Some(Node::Alias(target)) if target == asked || aliases.contains(target) => {
                    return (Vec::new(), End::Error);
                }
                Some(Node::Alias(target)) => aliases.push(target.clone()),
            }
        }
    }
}

pub fn random_name(random: &mut Rng) -> String {
    format!("{}.{}", pick(random, &LABELS), pick(random, &ZONES))
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Health {
    Good,
    /// The first backend of each pool gives an error for everything. No client may notice.
    OneBad,
    /// Any backend may give an error, lose a query or close a connection.
    Erratic,
}

pub struct Servers {
    pub zones: Zones,
    pub health: Health,
    random: Rng,
}

impl Servers {
    pub fn new(zones: Zones, health: Health, random: Rng) -> Self {
        Self {
            zones,
            health,
            random,
        }
    }

    fn answer(&self, send: &BackendQuery, pool: Pool) -> Answer {
        let Some(IpAddr::V4(told)) = send.told() else {
            panic!("a query came with no tenant");
        };
        let mut owner = name::to_text(send.view().name());
        let (aliases, end) = self.zones.look_up(told.octets()[3], pool, &owner);
        let mut records = Vec::new();
        for target in aliases {
            records.push(record(&format!("{owner} 5 CNAME {target}.")));
            owner = target;
        }
        let rcode = match end {
            End::Data(..) => {
                let text = format!("{}/{owner}/{}", pool as usize, send.index);
                records.push(record(&format!("{owner} 5 TXT {text}")));
                NOERROR
            }
            End::Denied => {
                records.push(Record {
                    section: Section::Authority,
                    ..record("test 5 SOA ns.test. admin.test. 1 2 3 4 5")
                });
                NXDOMAIN
            }
            End::Nothing => NOERROR,
            End::Error => SERVFAIL,
        };
        Answer { rcode, records }
    }
}

impl Backends for Servers {
    fn connect(&mut self, _: &Connection) -> Option<(Duration, Delivery)> {
        Some((Duration::ZERO, Delivery::Connected))
    }

    fn serve(&mut self, send: &BackendQuery) -> Vec<(Duration, Delivery)> {
        let backend = send.connection.backend.ip();
        let pool = Pool::of(backend);
        let after = Duration::from_micros(self.random.u64(500..4000));
        let gives_error = match (self.health, self.random.u8(..20)) {
            (Health::Erratic, 0) => return Vec::new(),
            (Health::Erratic, 1) => return vec![(after, Delivery::Closed)],
            (Health::Erratic, 2..5) => true,
            (Health::OneBad, _) => backend == pool.backends()[0],
            _ => false,
        };
        let mut answer = self.answer(send, pool);
        if gives_error {
            answer.rcode = pick(&mut self.random, &[SERVFAIL, REFUSED]);
            answer.records.clear();
        }
        let mut reply = answer.encode_as_relayed(&send.view()).unwrap();
        let flags = get_u16(&reply, 2) | answer.rcode;
        set_u16(&mut reply, 0, send.view().id());
        set_u16(&mut reply, 2, flags);
        vec![(after, Delivery::Message(reply))]
    }
}

/// How a client's reply ends, and which send its data answered.
pub fn read_end(reply: &Reply) -> (End, Option<usize>) {
    let answer = Answer::read(&reply.view()).unwrap();
    let data = answer.records.iter().find(|it| it.rtype == rtype::TXT);
    match (answer.rcode, data) {
        (NOERROR, Some(data)) => {
            let fields: Vec<_> = str::from_utf8(&data.data[1..])
                .unwrap()
                .split('/')
                .collect();
            let pool = Pool::ALL[fields[0].parse::<usize>().unwrap()];
            (End::Data(pool, fields[1].into()), fields[2].parse().ok())
        }
        (NOERROR, None) => (End::Nothing, None),
        (NXDOMAIN, None) => (End::Denied, None),
        (SERVFAIL | REFUSED, None) => (End::Error, None),
        _ => panic!("{answer:?}"),
    }
}

fn record(line: &str) -> Record {
    line.parse().unwrap()
}
