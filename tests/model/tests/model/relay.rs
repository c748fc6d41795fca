//! The engine, in a simulated world.

use std::time::Duration;

use fastrand::Rng;
use namegate_core::snapshot::Liveness;
use namegate_model::*;

use crate::world::{Asked, Ended, Faults, World};

fn random_pool(random: &mut Rng) -> Value {
    let identity = pick(
        random,
        &[
            "proxy-tenant",
            "proxy-client",
            "proxy-exact",
            "edns",
            "edns",
        ],
    );
    let backends: Vec<String> = (0..random.usize(1..=3))
        .map(|_| format!("192.0.2.{}", random.u8(1..4)))
        .collect();
    json!({
        "backends": backends,
        "identity": identity,
        "edns": (identity == "edns").then(|| json!({ "code": 65431, "key": "key" })),
        "transport": if identity == "edns" && random.bool() { "udp" } else { "tcp" },
        "balance": pick(random, &["least-outstanding", "round-robin", "failover", "hash"]),
        "max_connections": pick(random, &[1, 2, 3, 128]),
        "cache": random.bool(),
    })
}

/// Changes a pool, or gives an address to a new tenant or to nobody.
fn change(rules: &mut Value, random: &mut Rng) {
    let (address, id) = (random.u8(1..=4), random.u64(..).to_string());
    match random.u8(..5) {
        0 | 1 => rules["pools"][pick(random, &["one", "two"])] = random_pool(random),
        2 => {
            _ = rules["tenants"]
                .as_object_mut()
                .unwrap()
                .remove(&format!("t{address}"))
        }
        _ => {
            let routes = json!({ ".": pick(random, &["one", "two"]), "b.test": "two" });
            rules["tenants"][format!("t{address}")] =
                json!({ "id": id, "addresses": [format!("10.0.0.{address}")], "routes": routes });
        }
    }
}

#[test]
fn every_query_ends_once_with_its_own_tenants_answer_and_nothing_leaks() {
    for_seeds(4000, |random| {
        let mut world = World::new(random.fork());
        let is_calm = random.u8(..4) == 0;
        let mut rate = || {
            if is_calm {
                0
            } else {
                pick(random, &[0, 0, 5, 30])
            }
        };
        world.faults = Faults {
            refuse: rate(),
            close: rate(),
            lose: rate(),
            delay: rate(),
            duplicate: rate(),
            garble: rate(),
        };
        let mut rules = json!({ "pools": { "one": random_pool(random), "two": random_pool(random) }, "tenants": {} });
        (0..8).for_each(|_| change(&mut rules, random));
        world.install(&rules, None);

        for _ in 0..150 {
            match random.u8(..100) {
                0..5 => {
                    change(&mut rules, random);
                    world.install(&rules, pick(random, &[None, None, Some("t1")]));
                }
                5..25 => world.pass(pick(random, &[1, 1, 1, 10, 300, 6000])),
                _ => {
                    let source = ([10, 9, 0, random.u8(1..3)], random.u16(1..4)).into();
                    let query =
                        Query::from(pick(random, &["a.test", "A.test", "b.test", "c.test"]))
                            .id(random.u16(..3));
                    world.ask(
                        pick(random, &TRANSPORTS),
                        source,
                        [10, 0, 0, random.u8(1..=4)].into(),
                        query,
                    );
                }
            }
        }
        world.pass(30_000);

        world.assert_nothing_is_left();
        for Asked {
            query, at, ended, ..
        } in &world.asked
        {
            let (
                Ended {
                    at: ended_at,
                    reply,
                    owner,
                },
                bytes,
            ) = (ended.as_ref().expect("it ended"), query.bytes());
            let question = reply.view().question();
            assert!(reply.view().id() == query.id && bytes[12..].starts_with(question));
            assert!(
                *ended_at - *at <= Duration::from_millis(2010),
                "it took {:?}",
                *ended_at - *at
            );
            let name = namegate_core::name::to_text(reply.view().name());
            match owner {
                Some(_) if !is_calm && reply.rcode() == SERVFAIL => {
                    assert!(reply.why().1.is_some())
                }
                Some(owner) => {
                    assert_eq!(reply.text(), format!("{name} {owner}"), "{:?}", reply.why())
                }
                None => assert!([(REFUSED, Some(18)), (SERVFAIL, Some(14))].contains(&reply.why())),
            }
        }
    });
}

fn caching_world(random: &mut Rng) -> World {
    let pool = json!({ "backends": ["192.0.2.1", "192.0.2.2"], "cache": true });
    let mut world = World::new(random.fork());
    world.install(&json!({ "pools": { "one": pool }, "tenants": { "acme": { "addresses": ["10.0.0.1"], "routes": { ".": "one" } } } }), None);
    world
}

fn ask(world: &mut World, name: &str) -> usize {
    world.ask(
        Transport::Udp,
        ([10, 9, 0, 1], 1).into(),
        [10, 0, 0, 1].into(),
        name.into(),
    )
}

#[test]
fn through_a_minutes_outage_cached_names_resolve_and_the_rest_fail_promptly() {
    for_seeds(20, |random| {
        let (mut world, is_frozen) = (caching_world(random), random.bool());
        ask(&mut world, "known.test");
        world.pass(100);
        world.faults = if is_frozen {
            Faults {
                lose: 100,
                ..Faults::default()
            }
        } else {
            Faults {
                refuse: 100,
                close: 100,
                ..Faults::default()
            }
        };
        let mut seconds = Vec::new();
        for second in 0..60 {
            if second == 3 {
                world
                    .snapshot
                    .backends
                    .iter()
                    .for_each(|plan| plan.backend.set_liveness(Liveness::Dead));
            }
            seconds.push([
                ask(&mut world, "known.test"),
                ask(&mut world, &format!("new{second}.test")),
            ]);
            world.pass(1000);
        }
        world.pass(1000);
        for (second, places) in seconds.into_iter().enumerate() {
            let [known, new] = places.map(|place| world.asked[place].ended.as_ref().unwrap());
            assert_eq!(
                (known.reply.text(), known.reply.why().1),
                ("known.test acme#".into(), (second >= 5).then_some(3))
            );
            assert_eq!(
                new.reply.why(),
                (SERVFAIL, Some(if is_frozen { 22 } else { 23 }))
            );
            assert!(
                new.at - world.asked[places[1]].at
                    <= Duration::from_millis(if second < 3 { 2010 } else { 510 })
            );
        }

        world.faults = Faults::default();
        let recovered = ask(&mut world, "after.test");
        world.pass(3_600_000);
        assert_eq!(
            world.asked[recovered].ended.as_ref().unwrap().reply.rcode(),
            NOERROR
        );
        world.faults.refuse = 100;
        let too_old = ask(&mut world, "known.test");
        world.pass(1000);
        assert_eq!(
            world.asked[too_old].ended.as_ref().unwrap().reply.rcode(),
            SERVFAIL,
            "stale lasts an hour"
        );
    });
}

#[test]
fn a_busy_name_ages_and_is_refreshed_before_it_expires() {
    let mut world = caching_world(&mut Rng::with_seed(1));
    for _ in 0..140 {
        ask(&mut world, "busy.test");
        world.pass(100);
    }
    let hits = world.asked[1..]
        .iter()
        .map(|asked| (asked.at, asked.ended.as_ref().unwrap()));
    let mut ttls: Vec<u32> = hits
        .inspect(|(at, ended)| assert_eq!(*at, ended.at, "it waited"))
        .map(|(_, it)| it.reply.ttl())
        .collect();
    ttls.dedup();
    assert_eq!(
        (&ttls[..6], world.backend_queries),
        (&[5, 4, 3, 2, 1, 5][..], 4)
    );
}
