//! Whether one tenant is ready, and what finding out may cost.

use super::*;

fn rules(tenants: usize) -> Value {
    let tenant = |n: usize| {
        let address = format!("127.1.{}.{}", n / 256, n % 256);
        (
            format!("t{n}"),
            json!({ "addresses": [address], "routes": { "own.test": "main" } }),
        )
    };
    json!({
        "pools": { "main": { "backends": ["127.0.0.1:1"] } },
        "tenants": (0..tenants).map(tenant).collect::<Value>(),
    })
}

fn ready(rules: &Value) -> Node {
    let mut node = Node::new();
    node.install(rules, &[]);
    for index in 0..LISTENERS {
        node.probe_listener(index, Ok(NOERROR));
    }
    node.probe_backend(1, Ok(NOERROR));
    node.probe_pool("main", |_| NOERROR);
    node
}

/// Gives the questions that were asked, all of which get `code`, and the reasons.
fn ask(node: &mut Node, tenant: &str, code: u16) -> (Vec<String>, Vec<String>) {
    let mut asked = Vec::new();
    loop {
        let (check, pools) = match node.readiness.ask_tenant(tenant, node.now) {
            TenantStep::Done(reasons) => return (asked, reasons),
            TenantStep::Probe(check, pools) => (check, pools),
            TenantStep::Wait => panic!("nothing else is running"),
        };
        let run = |mut pool: PoolCheck| loop {
            match pool.step() {
                CheckStep::Ask(question) => asked.push(question.to_string()),
                CheckStep::Wait => panic!("it has questions"),
                CheckStep::Done(result) => break result,
            }
            pool.on_reply(code);
        };
        let results = pools.into_iter().map(run).collect();
        node.readiness.on_tenant_probe(check, results, node.now);
    }
}

#[test]
fn a_result_holds_for_a_second_unless_the_tenant_changes() {
    let mut node = ready(&rules(20));
    let refused =
        vec!["pool main is not verified: own.test SOA, asked as t9, got REFUSED".to_owned()];
    assert_eq!(ask(&mut node, "t9", REFUSED).1, refused);
    assert!(node.readiness.is_ready());
    node.wait(999);
    node.install(&rules(21), &[]);
    assert_eq!(ask(&mut node, "t9", NOERROR), (Vec::new(), refused));
    node.wait(1);
    assert!(ask(&mut node, "t9", NOERROR).1.is_empty());

    let moved = json!({ "tenants": { "t9": { "addresses": ["127.2.0.1"] } } });
    node.install(&patched(&rules(21), moved), &[]);
    assert_eq!(ask(&mut node, "t9", REFUSED).1.len(), 1);
}

#[test]
fn health_name_comes_first_and_optional_pools_are_not_asked() {
    let mut node = ready(&patched(
        &rules(2),
        json!({
            "pools": {
                "main": { "health": { "name": "up.test", "tenant": "t0" } },
                "spare": { "backends": ["127.0.0.1:1"], "required": false },
            },
            "tenants": { "t1": { "routes": { ".": "spare" } } },
        }),
    ));
    assert_eq!(
        ask(&mut node, "t1", REFUSED).0,
        ["up.test A, asked as t1", "own.test SOA, asked as t1"]
    );
}

#[test]
fn probes_are_bounded_in_number_and_in_pace() {
    let mut node = ready(&rules(300));
    let mut starts = |n: usize| {
        let step = node.readiness.ask_tenant(&format!("t{n}"), node.now);
        matches!(step, TenantStep::Probe(..))
    };
    assert_eq!([0, 0].map(&mut starts), [true, false]);
    assert_eq!((1..300).filter(|n| starts(*n)).count(), 255);
    let times: Vec<_> = (0..=200)
        .map(|_| node.readiness.tenant_query_time(node.now))
        .collect();
    assert_eq!(
        (times[0], times[200]),
        (node.now, node.now + Duration::from_secs(1))
    );
}

/// The simulation loads no policy.
#[test]
fn a_policy_that_did_not_load_makes_its_tenants_unready() {
    let policy = json!({ "name": "block", "module": "builtin:blocklist" });
    let own = json!({ "tenants": { "t0": { "policies": [policy] } } });
    let mut node = ready(&patched(&rules(2), own));
    let reasons = ["policy block of tenant t0 did not load, and the log says why"];
    assert_eq!(node.readiness.why_not_ready(), reasons);
    assert_eq!(ask(&mut node, "t0", NOERROR).1, reasons);
    assert!(ask(&mut node, "t1", NOERROR).1.is_empty() && node.readiness.is_serving());

    for (keys, is_serving) in [
        (json!({}), false),
        (json!({ "on_failure": "pass" }), true),
        (json!({ "mode": "shadow" }), true),
    ] {
        let node = ready(&patched(
            &rules(2),
            json!({ "policies": [patched(&policy, keys)] }),
        ));
        assert_eq!(
            (node.readiness.is_serving(), node.readiness.is_ready()),
            (is_serving, false)
        );
    }
}

#[test]
fn a_failing_pool_among_very_many_is_probed_each_second() {
    let pool = |n| (format!("p{n}"), json!({ "backends": ["127.0.0.1:1"] }));
    let mut node = ready(&patched(
        &rules(1),
        json!({ "pools": (1..1000).map(pool).collect::<Value>() }),
    ));
    for n in 1..1000 {
        node.probe_pool(&format!("p{n}"), |_| NOERROR);
    }
    for _ in 0..2 {
        node.probe_pool("main", |_| REFUSED);
    }
    let seconds_to_next = ["main", "p1"].map(|pool| {
        let subject = Subject::Pool(node.probe_id(pool));
        (node.readiness.next_probe(subject, node.now, node.now) - node.now).as_secs()
    });
    assert_eq!(seconds_to_next, [1, 2]);
}
