//! Load as workloads make it. No two replies go to one socket together, so none leave as a GSO
//! batch.

use namegate_core::name::Name;
use namegate_core::wire::{HEADER, build_query, class, edns, flag, rtype, set_u16};

use super::{Pace, Plan};

const PORTS: usize = 4096;
const IN_FLIGHT: usize = 256;
const NAME_LENGTHS: usize = 40;
/// How many queries there are before the order of tenants repeats.
const SEQUENCE_LENGTH: f64 = 16_384.0;

impl Plan {
    /// Each query from another port, with names of many lengths, and half with EDNS.
    pub fn with_stub_clients(self) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let query = |number| {
            let label = "w".repeat(random.usize(1..=NAME_LENGTHS));
            let name: Name = format!("{label}.h{number:04}.bench.test")
                .parse()
                .expect("a name");
            let mut query = build_query(0, flag::RD, name.wire(), rtype::A, class::IN);
            if number % 2 == 1 {
                query.truncate(query.len() - edns::OPT_SIZE);
                set_u16(&mut query, HEADER - 2, 0);
            }
            query
        };
        Self {
            queries: (0..1000).map(query).collect(),
            connections: PORTS,
            pace: Pace::Closed {
                in_flight: IN_FLIGHT,
            },
            is_stub: true,
            ..self
        }
    }

    /// The server of rank N is asked 1/N as often as the first, in a random order.
    pub fn by_zipf(self) -> Self {
        let sum: f64 = (1..=self.servers.len()).map(|rank| 1.0 / rank as f64).sum();
        let mut servers = Vec::new();
        for (server, rank) in self.servers.iter().zip(1..) {
            let count = (SEQUENCE_LENGTH / sum / f64::from(rank)).round();
            servers.extend(std::iter::repeat_n(*server, count as usize));
        }
        fastrand::Rng::with_seed(1).shuffle(&mut servers);
        Self { servers, ..self }
    }
}
