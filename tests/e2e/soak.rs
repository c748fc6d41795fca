//! Twenty minutes of everything at once. Run it with `tests/run soak`.

use std::time::{Duration, Instant};

use namegate_tests::*;

#[test]
#[ignore = "takes twenty minutes"]
fn no_answer_is_wrong_and_nothing_grows() {
    let mut a = Backend::start("a");
    let b = Backend::start("b");
    let backends = json!([a.address, b.address]);
    let change = json!({
        "pools": { "main": { "backends": backends }, "cached": { "backends": backends, "cache": true } },
        "tenants": {
            "acme": { "routes": { "cached.test": "cached" } },
            "globex": { "policies": [misbehaving("own")], "routes": { "cached.test": "cached" } },
            "failing": { "addresses": [NOBODY], "policies": [misbehaving("own")], "routes": { ".": "main" } },
        },
    });
    let rules = patched(&two_tenants(&a), change);
    let mut proxy = Proxy::start(&rules);
    let everyone = || {
        TRANSPORTS
            .iter()
            .flat_map(|transport| [ACME, GLOBEX].map(|tenant| proxy.target(*transport, tenant)))
    };
    let loads = ["a.test", "ttl-2.cached.test"].map(|name| Load::start(everyone(), name));
    let failing = Load::start([proxy.target(Transport::Udp, NOBODY)], "panic.test");

    let started = Instant::now();
    let mut minutes = Vec::new();
    let mut swaps = 0;
    while minutes.len() < 20 {
        swaps += 1;
        let steer = json!({ "name": "steer", "module": "builtin:router", "settings": { "rules": [{ "suffix": format!("s{swaps}"), "action": "drop" }] } });
        proxy.apply(
            &patched(&rules, json!({ "policies": [steer], "tenants": { "failing": { "id": swaps.to_string() } } })),
            "applied",
        );
        // Each of these opens and closes a connection.
        for transport in TRANSPORTS {
            assert_eq!(proxy.client(transport, ACME).ask("b.test").tenant(), ACME);
        }
        if swaps % 10 == 0 {
            a.stop();
            pause(3000);
            a = Backend::start_at("a", a.address);
        }
        pause(500);
        if started.elapsed() > Duration::from_secs(60) * (minutes.len() as u32 + 1) {
            minutes.push([
                proxy.metric("resident_memory_bytes", "") >> 10,
                proxy.process().descriptors() as u64,
            ]);
            println!(
                "minute {}: {:?} KiB and descriptors",
                minutes.len(),
                minutes.last().unwrap()
            );
        }
    }

    println!(
        "{swaps} swaps, {} queries",
        proxy.metric("queries_total", "")
    );
    assert_eq!(failing.results(), [format!("{NOBODY}: SERVFAIL")]);
    for results in loads.map(Load::finish) {
        assert!(
            results
                .keys()
                .all(|result| result.split(": ").next() == result.rsplit(' ').next()),
            "{results:?}"
        );
    }
    for (index, slack) in [(0, 4096), (1, 20)] {
        let highest =
            |minutes: &[[u64; 2]]| minutes.iter().map(|sample| sample[index]).max().unwrap();
        assert!(
            highest(&minutes[15..]) <= highest(&minutes[2..7]) + slack,
            "{minutes:?}"
        );
    }
}
