//! What the project aims for. A missed target is reported, and fails nothing: figures depend on the
//! machine.

use serde::Serialize;

use super::Results;

#[derive(Serialize)]
pub struct Judged {
    pub what: String,
    pub target: String,
    /// The median of the rounds.
    pub measured: f64,
    /// Sorted.
    pub rounds: Vec<f64>,
    /// In every round.
    pub is_met: bool,
    /// The median meets it, and some round does not.
    pub is_undecided: bool,
}

enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

/// Leaves out the targets whose cases did not run.
pub fn judge(results: &Results) -> Vec<Judged> {
    use Bound::{AtLeast, AtMost};
    // Each figure has a value for each round.
    let get = |id: &str, column| results.rounds(id, column);
    let worst = |id: &str, column| Some(vec![get(id, column)?.into_iter().reduce(f64::max)?]);
    let by_round = |[first, second]: [Option<Vec<f64>>; 2], join: fn(f64, f64) -> f64| {
        Some(
            first?
                .into_iter()
                .zip(second?)
                .map(|(a, b)| join(a, b))
                .collect::<Vec<f64>>(),
        )
    };
    let ratio =
        |top, bottom, column| by_round([get(top, column), get(bottom, column)], |a, b| a / b);
    let cost = |top, bottom| ratio(top, bottom, "CPU µs");
    let added =
        |step, column| by_round([get(step, column), get("step-route", column)], |a, b| a - b);
    let mut all: Vec<(String, _, _)> = [
        (
            "stub clients, PROXY over UDP at the peak, times dnsdist's same",
            AtLeast(1.7),
            cost("stub-udp-dnsdist", "stub-udp"),
        ),
        (
            "the same at 5,000 a second",
            AtLeast(1.1),
            cost("stub-udp-dnsdist-5000", "stub-udp-5000"),
        ),
        (
            "the same, median latency over dnsdist's",
            AtMost(1.0),
            ratio("stub-udp-5000", "stub-udp-dnsdist-5000", "p50 µs"),
        ),
        (
            "PROXY over TCP with a raised cap, times dnsdist over UDP",
            AtLeast(1.3),
            cost("stub-udp-dnsdist", "stub-tcp"),
        ),
        (
            "the same, cost over the bare relay's",
            AtMost(1.2),
            cost("stub-tcp", "stub-tcp-relay"),
        ),
        (
            "PROXY over TCP at the default cap, times dnsdist over TCP",
            AtLeast(3.0),
            cost("stub-tcp-dnsdist", "stub-tcp-capped"),
        ),
        (
            "a cache hit, times dnsdist",
            AtLeast(1.25),
            cost("stub-cache-dnsdist", "stub-cache"),
        ),
        (
            "10,000 tenants with their own settings, cost over shared ones",
            AtMost(1.25),
            cost("settings-own-10000", "settings-shared-10000"),
        ),
        (
            "the same, MiB",
            AtMost(120.0),
            worst("settings-own-10000", "MiB"),
        ),
        (
            "100,000 of them, MiB",
            AtMost(600.0),
            worst("settings-own-100000", "MiB"),
        ),
        (
            "one call of `builtin:router`, instructions",
            AtMost(3200.0),
            added("step-policy", "instructions"),
        ),
        (
            "one tenant, UDP to PROXY TCP (`proxy-tenant`), times dnsdist",
            AtLeast(10.0),
            cost("udp-dnsdist", "udp"),
        ),
        (
            "the same, times dnsdist's UDP to UDP",
            AtLeast(1.7),
            cost("plain-dnsdist", "udp"),
        ),
        (
            "the same, cost over the bare relay's",
            AtMost(1.5),
            cost("udp", "udp-relay"),
        ),
        (
            "the same, if the relay uses GSO too",
            AtMost(1.5),
            cost("udp", "udp-relay-gso"),
        ),
        ("the same, MiB", AtMost(48.0), worst("udp", "peak MiB")),
        (
            "the same from 512 sockets, times dnsdist",
            AtLeast(10.0),
            cost("spread-dnsdist", "spread"),
        ),
        (
            "the same from 512 sockets, cost over the bare relay's",
            AtMost(1.5),
            cost("spread", "spread-relay"),
        ),
        (
            "`proxy-client`, 100 clients, times dnsdist",
            AtLeast(5.0),
            cost("clients-dnsdist", "clients"),
        ),
        (
            "`proxy-exact`, a new port each, times dnsdist",
            AtLeast(1.0),
            cost("exact-dnsdist", "exact"),
        ),
        (
            "1,000 tenants (`proxy-tenant`), times dnsdist",
            AtLeast(4.0),
            cost("tenants-1000-dnsdist", "tenants-1000"),
        ),
        (
            "the same, MiB",
            AtMost(64.0),
            worst("tenants-1000", "peak MiB"),
        ),
        (
            "1,000 tenants, default cap, times dnsdist",
            AtLeast(1.0),
            cost("tenants-1000-dnsdist", "tenants-1000-capped"),
        ),
        (
            "the same, queries unanswered",
            AtMost(0.0),
            worst("tenants-1000-capped", "unanswered"),
        ),
        (
            "10,000 tenants with `edns`, cost over one's",
            AtMost(1.3),
            cost("edns-10000", "edns-1"),
        ),
        (
            "the same, MiB",
            AtMost(96.0),
            worst("edns-10000", "peak MiB"),
        ),
        (
            "TCP, times dnsdist",
            AtLeast(3.0),
            cost("tcp-dnsdist", "tcp"),
        ),
        (
            "cache hit, times dnsdist",
            AtLeast(1.5),
            cost("cache-dnsdist", "cache"),
        ),
        (
            "the same from 512 sockets",
            AtLeast(1.5),
            cost("cache-spread-dnsdist", "cache-spread"),
        ),
        (
            "DoT, times dnsdist",
            AtLeast(1.5),
            cost("dot-dnsdist", "dot"),
        ),
        (
            "DoH, times dnsdist",
            AtLeast(1.5),
            cost("doh-dnsdist", "doh"),
        ),
        (
            "DoQ, cost over a quinn echo's",
            AtMost(1.3),
            cost("doq", "doq-echo"),
        ),
        (
            "added p99 at 10,000 a second, µs",
            AtMost(300.0),
            get("latency-10000", "added p99 µs"),
        ),
        (
            "p99 at that rate, over dnsdist's",
            AtMost(1.0),
            ratio("latency-10000", "latency-dnsdist-10000", "p99 µs"),
        ),
        (
            "queries unanswered at that rate",
            AtMost(0.0),
            worst("latency-10000", "unanswered"),
        ),
        (
            "offered twice its peak, share of peak kept",
            AtLeast(0.9),
            get("overload", "answered, of peak"),
        ),
        (
            "the same, times its peak really offered",
            AtLeast(1.95),
            get("overload", "offered, of peak"),
        ),
        (
            "the same, drops not counted",
            AtMost(0.0),
            worst("overload", "uncounted"),
        ),
        (
            "with 1,000 tenants, share of peak kept",
            AtLeast(0.9),
            get("overload-1000", "answered, of peak"),
        ),
        (
            "idle with 1,000 tenants, % of a core",
            AtMost(1.0),
            get("idle", "% of a core"),
        ),
        (
            "change one of 1,000 tenants on 100 nodes, ms",
            AtMost(3000.0),
            get("fleet-100-one", "slowest ms"),
        ),
        (
            "apply 10,000 tenants, ms",
            AtMost(500.0),
            get("apply-10000", "apply ms"),
        ),
        (
            "restore them, ms",
            AtMost(1000.0),
            get("apply-10000", "restore ms"),
        ),
        (
            "change one of them, ms",
            AtMost(50.0),
            get("apply-10000", "one tenant ms"),
        ),
        (
            "change one of 100,000, share of a whole apply",
            AtMost(0.1),
            by_round(
                ["first tenant ms", "apply ms"].map(|it| get("apply-100000", it)),
                |one, whole| one / whole,
            ),
        ),
        (
            "a gate during an apply of 100,000, ms",
            AtMost(1000.0),
            get("apply-100000", "slowest gate during an apply ms"),
        ),
        (
            "apply 100,000, cost over 10,000",
            AtMost(12.0),
            ratio("apply-100000", "apply-10000", "apply ms"),
        ),
        (
            "restore 100,000, cost over 10,000",
            AtMost(12.0),
            ratio("apply-100000", "apply-10000", "restore ms"),
        ),
        (
            "a routing policy adds, ns",
            AtMost(500.0),
            added("step-policy", "ns"),
        ),
        (
            "a million-name blocklist adds, ns",
            AtMost(1000.0),
            added("step-blocklist", "ns"),
        ),
        (
            "it loads in, ms",
            AtMost(2000.0),
            get("blocklist", "apply ms"),
        ),
        ("it takes, MiB", AtMost(64.0), get("blocklist", "MiB")),
        (
            "10,000 tenants with their own modules, MiB",
            AtMost(512.0),
            worst("own-10000", "MiB"),
        ),
        (
            "the same, memory mappings",
            AtMost(65_530.0),
            worst("own-10000", "mappings"),
        ),
        (
            "restart with 1,000 modules, ms",
            AtMost(2000.0),
            get("modules-1000", "restart ms"),
        ),
    ]
    .map(|(what, bound, measured)| (what.into(), bound, measured))
    .into();
    // Three sends that each lose 5% leave one query in 8,000 unanswered, with no neighbour at all.
    let is_lossless = |id: &&String| id.starts_with("neighbour-") && *id != "neighbour-retries";
    let neighbours = results.rows.keys().filter(is_lossless);
    let unanswered = neighbours
        .filter_map(|id| worst(id, "unanswered"))
        .flatten()
        .reduce(f64::max);
    all.push((
        "queries unanswered beside a bad neighbour".into(),
        AtMost(0.0),
        unanswered.map(|most| vec![most]),
    ));
    let percent = by_round(
        [
            get("neighbour-retries", "unanswered"),
            get("neighbour-retries", "asked"),
        ],
        |a, b| 100.0 * a / b,
    );
    all.push((
        "the same on a backend that loses 5%, in percent".into(),
        AtMost(0.1),
        percent,
    ));
    let judged = all
        .into_iter()
        .filter_map(|(what, bound, rounds)| Some(bound.judge(what, &rounds?)));
    judged.collect()
}

impl Bound {
    fn judge(self, what: String, rounds: &[f64]) -> Judged {
        let (target, range) = match self {
            Self::AtLeast(least) => (format!("at least {least}"), least..=f64::INFINITY),
            Self::AtMost(most) => (format!("at most {most}"), f64::NEG_INFINITY..=most),
        };
        let sorted = super::sorted(rounds);
        let measured = sorted[sorted.len() / 2];
        let is_met = sorted.iter().all(|value| range.contains(value));
        Judged {
            what,
            target,
            measured,
            is_met,
            is_undecided: !is_met && range.contains(&measured),
            rounds: sorted,
        }
    }
}
