//! What the project aims for. A missed target is reported, and fails nothing: figures depend on the
//! machine.

use serde::Serialize;

use super::Results;

#[derive(Serialize)]
pub struct Judged {
    pub what: String,
    pub target: String,
    pub measured: f64,
    pub is_met: bool,
}

enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

/// Leaves out the targets whose cases did not run.
pub fn judge(results: &Results) -> Vec<Judged> {
    use Bound::{AtLeast, AtMost};
    let get = |id: &str, column| results.median(id, column);
    let worst = |id: &str, column| results.values(id, column)?.last().copied();
    let ratio = |top, bottom, column| Some(get(top, column)? / get(bottom, column)?);
    let cost = |top, bottom| ratio(top, bottom, "CPU µs");
    let added = |step| Some(get(step, "ns")? - get("step-route", "ns")?);
    let mut all: Vec<(String, _, _)> = [
        (
            "UDP to PROXY TCP (`proxy-tenant`, which tells less), times dnsdist",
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
            added("step-policy"),
        ),
        (
            "a million-name blocklist adds, ns",
            AtMost(1000.0),
            added("step-blocklist"),
        ),
        (
            "it loads in, ms",
            AtMost(2000.0),
            get("blocklist", "apply ms"),
        ),
        ("it takes, MiB", AtMost(64.0), get("blocklist", "MiB")),
        (
            "10,000 tenants with own policies, MiB",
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
    for (id, row) in results
        .rows
        .iter()
        .filter(|(id, _)| id.starts_with("neighbour-"))
    {
        let growth = get(id, "p99 µs beside")
            .zip(get(id, "p99 µs alone"))
            .map(|(beside, alone)| beside / alone);
        all.push((
            format!("p99 grows by, when another tenant {}", row.title),
            AtMost(2.0),
            growth,
        ));
    }
    let neighbours = results
        .rows
        .keys()
        .filter(|id| id.starts_with("neighbour-"));
    let unanswered = neighbours
        .filter_map(|id| worst(id, "unanswered"))
        .reduce(f64::max);
    all.push((
        "queries unanswered beside any of those".into(),
        AtMost(0.0),
        unanswered,
    ));
    let judged = all.into_iter().filter_map(|(what, bound, measured)| {
        let (target, is_met) = match bound {
            AtLeast(least) => (format!("at least {least}"), measured? >= least),
            AtMost(most) => (format!("at most {most}"), measured? <= most),
        };
        Some(Judged {
            what,
            target,
            measured: measured?,
            is_met,
        })
    });
    judged.collect()
}
