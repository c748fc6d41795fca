use namegate_core::snapshot::Liveness::{self, Alive, Dead, Failing};
use namegate_core::wire::{MessageRef, flag};

use super::*;

fn rules(patch: Value) -> Value {
    let base = json!({
        "pools": { "main": { "backends": ["127.0.0.1:1"] } },
        "tenants": { "acme": { "addresses": ["127.0.1.1"], "routes": { "acme.test": "main" } } },
    });
    patched(&base, patch)
}

/// Its listeners and its first backend have passed a probe, and its pools have had none.
fn serving(rules: &Value) -> Node {
    let mut node = Node::new();
    node.install(rules, &[]);
    for index in 0..LISTENERS {
        node.probe_listener(index, Ok(NOERROR));
    }
    node.probe_backend(1, Ok(NOERROR));
    node
}

fn ready() -> Node {
    let mut node = serving(&rules(json!({})));
    node.probe_pool("main", |_| NOERROR);
    assert!(node.readiness.is_ready());
    node
}

fn tenants(count: usize) -> Value {
    let tenant = |n| {
        let config = json!({ "addresses": [format!("127.0.2.{n}")], "routes": { ".": "main" } });
        (format!("t{n:02}"), config)
    };
    (0..count).map(tenant).collect()
}

/// The liveness after each of `replies`: `+` is an answer, `s` SERVFAIL and `-` silence.
fn liveness_after(rules: &Value, replies: &str) -> Vec<Liveness> {
    let mut node = Node::new();
    node.install(rules, &[]);
    let mut states = Vec::new();
    for reply in replies.chars() {
        let reply = match reply {
            '+' => Ok(REFUSED),
            's' => Ok(SERVFAIL),
            _ => silence(),
        };
        node.probe_backend(1, reply);
        states.push(node.backend(1).liveness());
    }
    states
}

#[test]
fn a_backend_falls_after_three_failures_and_rises_after_two_successes() {
    let rules = rules(json!({}));
    assert_eq!(
        liveness_after(&rules, "+-s-++"),
        [Alive, Alive, Alive, Dead, Dead, Alive]
    );
    assert_eq!(liveness_after(&rules, "+--+--"), [Alive; 6]);
    assert_eq!(liveness_after(&rules, "s-+"), [Failing, Dead, Alive]);
}

#[test]
fn pools_that_share_a_backend_give_it_their_lowest_thresholds() {
    let other = json!({ "backends": ["127.0.0.1:1"], "health": { "rise": 9, "fall": 1 } });
    let rules = rules(json!({ "pools": { "other": other } }));
    assert_eq!(liveness_after(&rules, "+-++"), [Alive, Dead, Dead, Alive]);
}

#[test]
fn a_listener_falls_after_three_failures_and_rises_at_once() {
    let mut node = ready();
    node.probe_listener(1, silence());
    node.probe_listener(1, silence());
    assert!(node.readiness.is_serving());
    node.probe_listener(1, Ok(NXDOMAIN));
    let reason = "the udp listener on 127.0.0.1:54 fails its probe: it answers NXDOMAIN";
    assert_eq!(node.readiness.why_not_serving(), [reason]);
    assert_eq!(node.readiness.why_not_ready(), [reason]);
    node.probe_listener(1, Ok(NOERROR));
    assert!(node.readiness.is_ready());
}

#[test]
fn a_verified_pool_falls_after_two_failures_and_rises_at_once() {
    let mut node = ready();
    node.probe_pool("main", |_| REFUSED);
    assert!(node.readiness.is_ready());
    node.probe_pool("main", |_| REFUSED);
    assert_eq!(
        node.readiness.why_not_ready(),
        ["pool main is not verified: acme.test SOA, asked as acme, got REFUSED"]
    );
    node.probe_pool("main", |_| NXDOMAIN);
    assert!(node.readiness.is_ready());
}

#[test]
fn a_new_pool_leaves_a_ready_node_ready_for_half_a_second() {
    let mut node = ready();
    let new = json!({ "pools": { "new": { "backends": ["127.0.0.1:2"] } } });
    node.install(&rules(new), &[]);
    node.wait(499);
    assert!(node.readiness.is_ready());
    assert!(!node.readiness.are_first_probes_done(node.now));
    node.wait(1);
    assert_eq!(
        node.readiness.why_not_ready(),
        ["pool new is not verified: it has not answered a probe yet"]
    );
    assert!(node.readiness.are_first_probes_done(node.now));
}

#[test]
fn it_starts_unready_and_an_unknown_tenant_is_never_ready() {
    let mut node = Node::new();
    assert_eq!(node.readiness.why_not_serving(), ["it is starting"]);
    assert_eq!(node.readiness.why_not_ready(), ["it is starting"]);
    node.readiness.on_time(node.now);
    assert_eq!(node.readiness.why_not_ready(), ["no rule set is installed"]);
    assert_eq!(
        ready().readiness.why_tenant_not_ready("nobody", node.now),
        ["there is no such tenant"]
    );
}

#[test]
fn a_pool_is_asked_at_most_eight_questions_and_gated_tenants_come_last() {
    let rules = rules(json!({ "tenants": tenants(12) }));
    let mut node = serving(&rules);
    node.install(&rules, &[("acme", Gate::ByHand), ("t01", Gate::ByApply)]);
    let expected = [0, 2, 3, 4, 5, 6, 7, 8].map(|n| format!(". SOA, asked as t{n:02}"));
    assert_eq!(node.probe_pool("main", |_| REFUSED), expected);
}

#[test]
fn a_full_pool_does_not_end_the_search_for_the_questions_of_another() {
    let zones: Value = (0..10).map(|n| (format!("z{n}.test"), "main")).collect();
    let mut node = serving(&rules(json!({
        "pools": { "other": { "backends": ["127.0.0.1:1"] } },
        "tenants": {
            "acme": { "routes": zones },
            "last": { "addresses": ["127.0.1.2"], "routes": { ".": "other" } },
        },
    })));
    assert_eq!(node.probe_pool("main", |_| REFUSED).len(), 8);
    let asked = node.probe_pool("other", |_| REFUSED);
    assert_eq!(asked, [". SOA, asked as last"]);
}

#[test]
fn the_question_that_was_answered_is_asked_first_next_time() {
    let mut node = serving(&rules(json!({ "tenants": tenants(3) })));
    let only = |tenant| {
        move |it: &ProbeQuestion| {
            if &*it.tenant == tenant {
                NOERROR
            } else {
                REFUSED
            }
        }
    };
    assert_eq!(node.probe_pool("main", only("t01")).len(), 3);
    assert_eq!(node.probe_pool("main", only("t01")).len(), 1);
    assert_eq!(node.probe_pool("main", only("t00")).len(), 4);
    assert_eq!(node.probe_pool("main", only("t00")).len(), 1);
}

#[test]
fn health_name_and_health_tenant_choose_the_question() {
    let asked = |health: Value| {
        let patch = json!({ "pools": { "main": { "health": health } }, "tenants": tenants(1) });
        serving(&rules(patch)).probe_pool("main", |_| REFUSED)
    };
    assert_eq!(
        asked(json!({ "name": "up.test" })),
        ["up.test A, asked as acme", "up.test A, asked as t00"]
    );
    assert_eq!(asked(json!({ "tenant": "t00" })), [". SOA, asked as t00"]);
    assert_eq!(
        asked(json!({ "name": "up.test", "tenant": "acme" })),
        ["up.test A, asked as acme"]
    );
}

#[test]
fn a_probe_asks_for_recursion() {
    ready().probe_pool("main", |question| {
        let query = question.to_wire(7);
        let query = MessageRef::parse(&query).unwrap();
        assert_eq!(query.flags(), flag::RD);
        assert_eq!(query.name(), b"\x04acme\x04test\0");
        NOERROR
    });
}

#[test]
fn a_pool_with_no_live_backend_is_asked_once_and_says_so() {
    for (backend, code) in [(None, SERVFAIL), (Some(silence()), REFUSED)] {
        let mut node = Node::new();
        node.install(&rules(json!({ "tenants": tenants(3) })), &[]);
        if let Some(reply) = backend {
            node.probe_backend(1, reply);
        }
        assert_eq!(node.probe_pool("main", |_| code).len(), 1);
        let why = node.readiness.pool("main").unwrap().why();
        assert!(why.starts_with("no backend is alive"), "{why}");
    }
}

#[test]
fn at_most_twenty_reasons_are_given() {
    let names: Vec<String> = (0..30).map(|n| format!("t{n:02}")).collect();
    let gates: Vec<_> = names.iter().map(|it| (&**it, Gate::ByApply)).collect();
    let mut node = ready();
    node.install(&rules(json!({ "tenants": tenants(30) })), &gates);
    assert_eq!(node.readiness.why_not_ready().len(), 20);
    assert!(node.readiness.why_not_ready().is_sorted());
}

#[test]
fn probes_come_once_a_second_and_at_most_five_hundred_a_second_of_a_kind() {
    let millis_to_next = |node: &Node| {
        let backend = Subject::Backend(node.backend(1).serial);
        let pool = Subject::Pool(node.probe_id("main"));
        let ended = node.now + Duration::from_millis(300);
        [backend, pool, Subject::Listener(0)].map(|subject| {
            (node.readiness.next_probe(subject, node.now, ended) - node.now).as_millis()
        })
    };
    assert_eq!(millis_to_next(&ready()), [1000, 1300, 1300]);
    let pool = |n: u16| {
        let backends = [2 * n, 2 * n + 1].map(|port| format!("127.0.0.1:{port}"));
        (format!("p{n}"), json!({ "backends": backends }))
    };
    let many = rules(json!({ "pools": (1..600).map(pool).collect::<Value>() }));
    assert_eq!(millis_to_next(&serving(&many)), [2398, 1500, 1300]);
}
