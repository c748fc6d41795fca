//! Staged incidents: each fires its alerts in a real Prometheus, and the commands of
//! docs/troubleshooting.md then show what that page says they do.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use namegate_tests::*;

use crate::manual::blocks_in;
use crate::monitoring::Prometheus;

/// The node that the guide describes. The first three backends are `private`, and the last is
/// `public`.
fn start_node(backends: &[Backend; 4], change: Value) -> Proxy {
    let [a, b, c, public] = backends.each_ref().map(|it| it.address);
    let rules = json!({
        "pools": { "private": { "backends": [a, b, c] }, "public": { "backends": [public] } },
        "tenants": {
            "acme": { "addresses": [ACME], "routes": { "internal": "private", ".": "public" } },
            "globex": { "addresses": [GLOBEX], "routes": { "internal": "private" }, "limits": { "qps": 5 } },
        },
    });
    Proxy::start_with("workers = 1", &patched(&rules, change))
}

/// The guide's backends are on ports 5301 to 5304.
fn in_guide(position: usize) -> String {
    format!("127.0.0.1:{}", 5301 + position)
}

/// The words of `text`, without what differs from run to run: numbers, and so plurals. Backends stay
/// apart.
fn shape(text: &str) -> String {
    let mut text = text.to_owned();
    for (position, name) in ["first", "second", "third", "fourth"].iter().enumerate() {
        text = text.replace(&in_guide(position), name);
    }
    text.retain(|it| !it.is_ascii_digit());
    let words = text.split([' ', ',']).filter(|word| !word.is_empty());
    words
        .map(|word| format!(" {} ", word.trim_end_matches('s')))
        .collect()
}

/// Runs the commands under one heading. Each line that the guide shows must be in their output, in
/// that order.
fn follow_guide(heading: &str, node: &Proxy, backends: &[Backend; 4]) {
    let guide = read(repository("docs/troubleshooting.md"));
    let mut sections = guide.split("\n## ");
    let section = sections.find(|it| it.starts_with(heading)).unwrap();
    let blocks = blocks_in(section);
    assert!(!blocks.is_empty());
    for pair in blocks.chunks(2) {
        let (script, shown) = (&pair[0].1, &pair[1].1);
        assert_eq!([&pair[0].0, &pair[1].0], ["sh", "text"]);
        let script = script.replace("-p 5353", &format!("-p {}", node.port(Transport::Udp)));
        eventually(&format!("{script} shows\n{shown}"), || {
            let mut bash = Command::new("timeout");
            bash.args(["20", "bash", "-ec", &script])
                .current_dir(node.path(""));
            let mut output = run(bash.env("PATH", path_with_binary())).ok();
            for (position, backend) in backends.iter().enumerate() {
                output = output.replace(&backend.address.to_string(), &in_guide(position));
            }
            let mut lines = output.lines().map(shape);
            let mut wanted = shown.lines().map(|it| shape(it.trim_end_matches("...")));
            let is_shown = wanted.all(|wanted| lines.any(|line| line.starts_with(&wanted)));
            if !is_shown {
                eprintln!("{output}");
                pause(500);
            }
            is_shown
        });
    }
}

/// The names of a node's alerts, each with its backend if it has one.
fn firing(prometheus: &Prometheus, node: &Proxy) -> BTreeSet<String> {
    // These nodes differ in their rules on purpose.
    let query = format!(
        "ALERTS{{instance='{}', alertname!='NamegateDigestDiffers'}}",
        node.metrics_address()
    );
    let describe = |alert: &Value| {
        let [name, backend] =
            ["alertname", "backend"].map(|it| alert["metric"][it].as_str().unwrap_or_default());
        format!("{} {backend}", &name["Namegate".len()..])
            .trim()
            .to_owned()
    };
    prometheus.query(&query).iter().map(describe).collect()
}

/// Ends the clients' threads even if the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn each_incident_fires_its_alerts_and_the_guide_leads_to_the_cause() {
    let backends = [(); 5].map(|()| ["a", "b", "c", "public"].map(Backend::start));
    let [well, slow, lost, flooded, optional] = [0, 1, 2, 3, 4];
    for backend in &backends[well] {
        backend.behave(|seen| match &*seen.name {
            "new.internal" => Act::Reply(seen.reply(NXDOMAIN, [&[], &[Seen::soa(600, 600)]], &[])),
            _ => seen.as_named(),
        });
    }
    backends[slow][1].behave(|seen| Act::Later(300, vec![seen.answer()]));
    backends[lost][3].behave(|seen| match &*seen.name {
        "." => seen.as_named(),
        _ => seen.code(SERVFAIL),
    });
    backends[optional][3].stop();
    let mut changes = [(); 5].map(|()| json!({}));
    changes[well] = json!({ "pools": { "private": { "cache": true } } });
    changes[optional] = json!({ "pools": { "public": { "required": false } } });
    let nodes = backends.iter().zip(changes);
    let nodes: Vec<Proxy> = nodes.map(|(it, change)| start_node(it, change)).collect();
    assert_ne!(nodes[well].http("PUT", "/v1/tenants/extra", "{").0, 200);
    let prometheus = Prometheus::scraping(&nodes);

    let is_stopped = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = Stop(&is_stopped);
        let keep_asking = |node: &Proxy, tenant: &str, name: &str, millis: u64| {
            let mut client = node.client(Transport::Udp, tenant);
            let query = Query::from(format!("{name} A")).bytes();
            let is_stopped = &is_stopped;
            scope.spawn(move || {
                while !is_stopped.load(Relaxed) {
                    client.send(&query, PATIENCE / 5);
                    pause(millis);
                }
            });
        };
        for node in &nodes {
            keep_asking(node, ACME, "db.internal", 40);
            keep_asking(node, ACME, "www.example.com", 40);
        }
        keep_asking(&nodes[flooded], GLOBEX, "retry.internal", 2);

        let about = |alert: &str, node: usize, position: usize| {
            format!("{alert} {}", backends[node][position].address)
        };
        let expected: [Vec<String>; 5] = [
            vec![],
            vec![
                about("BackendSlow", slow, 1),
                about("BackendSetAside", slow, 1),
            ],
            vec![about("BackendFailing", lost, 3), "Servfail".into()],
            vec!["TenantOverLimit".into()],
            // None of these is critical.
            vec![
                "OptionalPoolNotReady".into(),
                "BackendDown".into(),
                about("BackendFailing", optional, 3),
                "Servfail".into(),
            ],
        ];
        // The node that is well comes last, when Prometheus has had time to find fault with it.
        for (node, expected) in nodes.iter().zip(expected).rev() {
            let expected = BTreeSet::from_iter(expected);
            eventually(&format!("just {expected:?} fire"), || {
                let firing = firing(&prometheus, node);
                if firing != expected {
                    eprintln!("{firing:?}");
                    pause(500);
                }
                firing == expected
            });
        }
        let status = nodes[slow].get("/v1/status");
        let traffic = &status["pools"][0]["backends"][1]["traffic"];
        assert!(traffic["mean_micros"].as_u64().unwrap() >= 300_000);

        for (heading, node) in [
            ("A name does not resolve", well),
            ("A backend is slow", slow),
            ("A resolver has lost its upstream", lost),
            ("A tenant floods the node", flooded),
        ] {
            follow_guide(heading, &nodes[node], &backends[node]);
        }
    });
}
