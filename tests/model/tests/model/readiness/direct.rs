//! The probes that go straight to one backend: `health.name`, and the search for loops.

use namegate_core::name;
use namegate_core::snapshot::Liveness;
use namegate_core::wire::proxy::{self, Origin};
use namegate_core::wire::{MessageRef, edns, flag};

use super::*;

fn node(pools: Value, tenants: Value) -> Node {
    let mut node = Node::new();
    node.install(&json!({ "pools": pools, "tenants": tenants }), &[]);
    node
}

fn tenant(number: u8, pool: &str) -> Value {
    json!({ "addresses": [format!("127.0.1.{number}")], "routes": { ".": pool } })
}

fn pool(name: &str, patch: Value) -> Value {
    let base = json!({ "backends": ["127.0.0.1:1"], "health": { "name": name } });
    patched(&base, patch)
}

/// The name, and who the backend is told is asking.
fn describe(query: &DirectQuery) -> String {
    let message = MessageRef::parse(&query.message).unwrap();
    assert_eq!(message.flags(), flag::RD);
    let asker = match proxy::parse(&query.header) {
        Some(Origin::Client { destination, .. }) => destination.ip().to_string(),
        Some(_) => "LOCAL".into(),
        None if edns::find(message.options(), KEYED_CODE).is_some() => "an option".into(),
        None => "nobody".into(),
    };
    format!("{} as {asker}", name::to_text(message.name()))
}

fn name_queries(node: &Node) -> Vec<String> {
    let queries = node.readiness.name_queries(node.backend(1).serial);
    queries.iter().map(describe).collect()
}

#[test]
fn health_name_is_asked_under_the_pools_identity() {
    let option = json!({ "code": KEYED_CODE, "key": "key" });
    for (identity, asker) in [
        (json!({ "identity": "proxy-tenant" }), "127.0.1.1"),
        (json!({ "identity": "proxy-client" }), "127.0.1.1"),
        (json!({ "identity": "edns", "edns": option }), "an option"),
        (json!({ "identity": "none" }), "nobody"),
    ] {
        let pools = json!({ "main": pool("up.test", identity) });
        let node = node(pools, json!({ "acme": tenant(1, "main") }));
        assert_eq!(name_queries(&node), [format!("up.test as {asker}")]);
    }
    let unused = node(json!({ "main": pool("up.test", json!({})) }), json!({}));
    assert_eq!(name_queries(&unused), ["up.test as LOCAL"]);
    let unnamed = json!({ "main": { "backends": ["127.0.0.1:1"] } });
    let unnamed = node(unnamed, json!({ "acme": tenant(1, "main") }));
    assert_eq!(name_queries(&unnamed), [""; 0]);
}

#[test]
fn each_pool_that_shares_a_backend_has_a_turn_and_silent_names_move_to_the_back() {
    let pools = json!({ "a": pool("a.test", json!({})), "b": pool("b.test", json!({})) });
    let mut tenants: Value = (1..10).map(|n| (format!("t{n}"), tenant(n, "a"))).collect();
    tenants["last"] = tenant(99, "b");
    let mut node = node(pools, tenants);
    let queries = name_queries(&node);
    assert_eq!(queries.len(), 8);
    assert_eq!(
        queries[..2],
        ["a.test as 127.0.1.1", "b.test as 127.0.1.99"]
    );

    let result = BackendResult {
        unanswered: 1,
        reply: BackendReply::NameAnswered,
    };
    let backend = node.backend(1);
    node.readiness.on_backend_probe(backend.serial, result);
    assert_eq!(backend.liveness(), Liveness::Alive);
    assert_eq!(name_queries(&node)[0], "b.test as 127.0.1.99");
}

#[test]
fn only_backends_that_seem_unwell_are_searched_for_loops() {
    let main = json!({ "backends": ["127.0.0.1:1", "127.0.0.1:2"], "identity": "none" });
    let tenants = json!({ "acme": tenant(1, "main"), "globex": tenant(2, "main") });
    let mut node = node(json!({ "main": main }), tenants);
    let searched = |node: &Node| -> Vec<u16> {
        let searches = node
            .readiness
            .loop_searches(node.probe_id("main"), node.now);
        let ports = searches.iter().map(|it| it.backend().key.address.port());
        ports.collect()
    };
    node.probe_backend(1, Ok(NOERROR));
    node.probe_pool("main", |_| NOERROR);
    assert_eq!(searched(&node), [0; 0]);
    node.probe_backend(2, silence());
    assert_eq!(searched(&node), [2]);
    node.probe_pool("main", |_| SERVFAIL);
    node.probe_pool("main", |_| SERVFAIL);
    assert_eq!(searched(&node), [1, 2]);
}

#[test]
fn a_loop_probe_fits_below_the_longest_name() {
    let label = "a".repeat(61);
    let longest = [&*label; 4].join(".");
    let pools = json!({ "main": pool(&longest, json!({})) });
    let mut node = node(pools, json!({ "acme": tenant(1, "main") }));
    node.probe_backend(1, silence());
    let id = node.probe_id("main");
    let mut search = node.readiness.loop_searches(id, node.now).remove(0);
    let query = search.next_query(0xabc).unwrap();
    let parent = [&*label; 3].join(".");
    assert_eq!(
        describe(&query),
        format!("namegate-loop-0000000000000abc.{parent} as 127.0.1.1")
    );
    search.on_reply(Ok(SERVFAIL));
    assert_eq!(search.next_query(1), None);
    assert!(
        node.readiness
            .on_loop_search(id, search, node.now)
            .is_none()
    );
}
