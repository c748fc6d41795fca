//! Clients that keep asking in the background while a test does something to the proxy.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::JoinHandle;

use namegate::client::Target;

use crate::{Client, PATIENCE, Query, Transport, eventually, pause};

type Tally = BTreeMap<String, u64>;

pub struct Load {
    is_stopped: Arc<AtomicBool>,
    clients: Vec<(Arc<AtomicU64>, JoinHandle<Tally>)>,
}

impl Load {
    /// One client for each target. Each asks again a millisecond after its reply.
    pub fn start(targets: impl IntoIterator<Item = Target>, name: &str) -> Self {
        let is_stopped = Arc::<AtomicBool>::default();
        let mut clients = Vec::new();
        for target in targets {
            let asked = Arc::<AtomicU64>::default();
            let counter = asked.clone();
            let is_stopped = is_stopped.clone();
            let query = Query::from(name).bytes();
            let thread =
                std::thread::spawn(move || keep_asking(&target, &query, &counter, &is_stopped));
            clients.push((asked, thread));
        }
        let load = Self {
            is_stopped,
            clients,
        };
        load.wait_for(5);
        load
    }

    /// Waits until every client has asked this many more queries.
    pub fn wait_for(&self, more: u64) {
        let goals: Vec<_> = self
            .clients
            .iter()
            .map(|(asked, _)| (asked, asked.load(Relaxed) + more))
            .collect();
        eventually("the load makes progress", || {
            goals
                .iter()
                .all(|(asked, goal)| asked.load(Relaxed) >= *goal)
        });
    }

    /// How often each result came: `ADDRESS: TEXT`, `lost TRANSPORT` or `reconnected TRANSPORT`.
    pub fn finish(mut self) -> Tally {
        self.wait_for(5);
        self.is_stopped.store(true, Relaxed);
        let mut all = Tally::new();
        for (result, count) in self
            .clients
            .drain(..)
            .flat_map(|(_, client)| client.join().unwrap())
        {
            *all.entry(result).or_default() += count;
        }
        all
    }

    pub fn results(self) -> Vec<String> {
        self.finish().into_keys().collect()
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.is_stopped.store(true, Relaxed);
    }
}

fn keep_asking(target: &Target, query: &[u8], asked: &AtomicU64, is_stopped: &AtomicBool) -> Tally {
    let mut tally = Tally::new();
    let mut client = Client::try_connect(target);
    let ask = |client: &mut Option<Client>| client.as_mut()?.send(query, PATIENCE / 5);
    while !is_stopped.load(Relaxed) {
        let mut reply = ask(&mut client);
        if reply.is_none() && target.transport != Transport::Udp {
            *tally
                .entry(format!("reconnected {}", target.transport))
                .or_default() += 1;
            client = Client::try_connect(target);
            reply = ask(&mut client);
        }
        let result = reply.map_or(format!("lost {}", target.transport), |reply| {
            format!("{}: {}", target.address.ip(), reply.text())
        });
        *tally.entry(result).or_default() += 1;
        asked.fetch_add(1, Relaxed);
        pause(1);
    }
    tally
}
