//! Fleets of real processes, on a real nats-server.

mod canaries;
mod commands;
mod faults;
mod security;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

use async_nats::jetstream::{self, kv};
use futures_util::TryStreamExt;
use namegate_tests::*;

const RULES: &str = "namegate-edge-rules";
const INITECH: &str = "127.0.1.3";

struct Fleet {
    nodes: Vec<Proxy>,
    servers: Vec<Nats>,
    backend: Backend,
    /// The publisher's directory.
    home: tempfile::TempDir,
}

impl Fleet {
    /// `nodes` nodes that serve [`Fleet::rules`] as version 1.
    fn serving(nodes: usize) -> Self {
        Self::with_servers(1).and_serving(nodes)
    }

    /// It has its key and its buckets, and no node.
    fn with_servers(count: usize) -> Self {
        let fleet = Self::uninitialised(tempfile::tempdir().unwrap(), count, &[]);
        fleet.configure("namegate.toml", &fleet.table(""));
        fleet
            .cli(&format!("init --key publisher.key --replicas {count}"))
            .ok();
        fleet
    }

    fn uninitialised(home: tempfile::TempDir, servers: usize, arguments: &[&str]) -> Self {
        Self {
            nodes: Vec::new(),
            servers: Nats::start(home.path(), servers, arguments),
            backend: Backend::start("main"),
            home,
        }
    }

    fn and_serving(mut self, count: usize) -> Self {
        while self.nodes.len() < count {
            self.add_node(&self.table(""));
        }
        self.wait_until("every node has reported", |it| states(it).len() == count);
        self.publish_everywhere(&self.rules(json!({})));
        self
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// The keys of a `[fleet]` table, with `more` lines.
    fn table(&self, more: &str) -> String {
        let urls: Vec<String> = self.servers.iter().map(Nats::url).collect();
        self.table_for(&urls, more)
    }

    fn table_for(&self, urls: &[String], more: &str) -> String {
        let trust = self.path("publisher.key.pub");
        format!("servers = {urls:?}\nname = 'edge'\ntrust = [{trust:?}]\n{more}\n")
    }

    fn configure(&self, file: &str, table: &str) {
        std::fs::write(self.path(file), format!("[fleet]\n{table}")).unwrap();
    }

    /// The nodes are n0, n1 and so on, and have their number as the label `zone`.
    fn add_node(&mut self, table: &str) {
        let number = self.nodes.len();
        let heartbeat = if table.contains("heartbeat") {
            ""
        } else {
            "heartbeat_seconds = 2"
        };
        let settings = format!(
            "# rules\nworkers = 1\nlisten = [{{ address = '[::]:{}' }}]\nlimits.withdrawals = 0\n\
             [fleet]\nnode = 'n{number}'\nlabels.zone = '{number}'\n{heartbeat}\n{table}",
            free_port()
        );
        self.nodes.push(Proxy::start_with(&settings, &json!({})));
    }

    /// Two tenants with ids, and `patch`.
    fn rules(&self, patch: Value) -> Value {
        let ids = json!({ "tenants": { "acme": { "id": "a" }, "globex": { "id": "g" } } });
        patched(&patched(&two_tenants(&self.backend), ids), patch)
    }

    /// The usual rules, with a mark that makes their digest another.
    fn marked(&self, mark: impl ToString) -> Value {
        self.rules(json!({ "tenants": { "acme": { "labels": { "mark": mark.to_string() } } } }))
    }

    fn without_globex(&self) -> Value {
        self.rules(json!({ "tenants": { "globex": null } }))
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(binary());
        command.arg("fleet").args(arguments.split_whitespace());
        command.current_dir(self.home.path());
        command
    }

    fn cli(&self, arguments: &str) -> Ran {
        run(&mut self.command(arguments))
    }

    fn publish_command(&self, rules: &Value, flags: &str) -> Command {
        let file = format!("rules-{}.json", fastrand::u64(..));
        std::fs::write(self.path(&file), format!("{rules:#}")).unwrap();
        let key = if flags.contains("--key") {
            ""
        } else {
            "--key publisher.key"
        };
        self.command(&format!("publish {file} {key} --json {flags}"))
    }

    #[track_caller]
    fn publish(&self, rules: &Value, flags: &str, exit: i32) -> Value {
        run(&mut self.publish_command(rules, flags))
            .exits(exit)
            .json()
    }

    fn start_publish(&self, rules: &Value, flags: &str) -> Process {
        let log = self.path(&format!("log-{}", fastrand::u64(..)));
        Process::spawn(&mut self.publish_command(rules, flags), log)
    }

    /// Once the wait has ended well, each node must serve the rules, by its own word.
    #[track_caller]
    fn publish_everywhere(&self, rules: &Value) -> Value {
        let report = self.publish(rules, "--wait 30", 0);
        assert_eq!(states(&report), vec!["serving"; self.nodes.len()]);
        self.assert_nodes_serve(&report);
        report
    }

    #[track_caller]
    fn assert_nodes_serve(&self, report: &Value) {
        for node in &self.nodes {
            assert_eq!(served(&node.get("/v1/status")), served(report));
        }
    }

    fn status(&self) -> Value {
        self.cli("status --json").exits(0).json()
    }

    #[track_caller]
    fn wait_until(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let mut status = Value::Null;
        eventually(what, || {
            pause(50);
            status = self.status();
            holds(&status)
        });
        status
    }

    #[track_caller]
    fn wait_for_states(&self, wanted: &[&str]) -> Value {
        self.wait_until(&format!("the nodes are {wanted:?}"), |it| {
            states(it) == wanted
        })
    }

    /// All come to serve the same rules, and none has ever gone back to an older version.
    #[track_caller]
    fn converge(&self) -> Value {
        let status = self.wait_for_states(&vec!["serving"; self.nodes.len()]);
        self.assert_nodes_serve(&status);
        for node in &self.nodes {
            let history = node.get("/v1/history");
            let changes = history["changes"].as_array().unwrap().iter().rev();
            assert!(
                changes.map(|it| it["version"].as_u64()).is_sorted(),
                "{history:#}"
            );
        }
        status
    }

    /// Asks acme's address on these nodes.
    fn load(&self, nodes: &[usize]) -> Load {
        let target = |node: &usize| self.nodes[*node].target(Transport::Udp, ACME);
        Load::start(nodes.iter().map(target), "www.test")
    }

    /// The response code that each node gives at `address`.
    fn codes(&self, address: &str) -> Vec<u16> {
        let ask = |node: &Proxy| node.ask(address, "www.test").rcode();
        self.nodes.iter().map(ask).collect()
    }

    fn bucket(&self, name: &str) -> Bucket {
        Bucket(block_on(async {
            let client = async_nats::connect(self.servers[0].url()).await.unwrap();
            jetstream::new(client).get_key_value(name).await.unwrap()
        }))
    }
}

/// One of the broker's buckets, as any NATS client sees it.
struct Bucket(kv::Store);

impl Bucket {
    fn get(&self, key: &str) -> Vec<u8> {
        block_on(self.0.get(key)).unwrap().unwrap().into()
    }

    fn put(&self, key: &str, value: &[u8]) {
        block_on(self.0.put(key, value.to_vec().into())).unwrap();
    }

    fn chunks(&self) -> BTreeSet<String> {
        let keys = block_on(async { self.0.keys().await.unwrap().try_collect().await });
        let mut keys: BTreeSet<String> = keys.unwrap();
        keys.remove("head");
        keys
    }
}

fn states(status: &Value) -> Vec<&str> {
    let nodes = status["nodes"].as_array().unwrap().iter();
    nodes.map(|node| node["state"].as_str().unwrap()).collect()
}

fn served(status: &Value) -> [&Value; 2] {
    [&status["version"], &status["digest"]]
}

/// A patch that gives acme a blocklist.
fn blocking(list: &str) -> Value {
    let policy = json!({ "name": "ads", "module": "builtin:blocklist", "lists": { "ads": list } });
    json!({ "tenants": { "acme": { "policies": [policy] } } })
}

#[track_caller]
fn assert_no_query_failed(load: Load) {
    assert_eq!(load.results(), [format!("{ACME}: main {ACME} {ACME}")]);
}
