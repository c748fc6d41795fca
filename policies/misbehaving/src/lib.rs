//! A policy for the tests and the benchmark. The first label of a query's name says what it does,
//! mostly wrong.

use std::hint::black_box;

use namegate_policy::{
    Pattern, Policy, Query, ResourceRecord, Response, ResponsePolicy, ResponseVerdict, Verdict,
    export_policy, host, rcode, rtype,
};
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Misbehaving {
    hang_at_start: bool,
    /// Start well when the rules are checked, and hang on every start after this time.
    hang_after_ms: Option<u64>,
    /// Write to this much memory at the start.
    start_mb: usize,
    /// Ask to see every reply, and cap its TTLs at this.
    max_ttl: Option<u32>,
    /// Refuse the names that match one of these, and overlook those that do not compile.
    patterns: Vec<String>,
    #[serde(skip)]
    compiled: Vec<Pattern>,
    #[serde(skip)]
    calls: u64,
    #[serde(skip)]
    allocations: Vec<Vec<u8>>,
}

fn spin(rounds: u64) {
    for round in 0..rounds {
        black_box(round);
    }
}

fn recurse(depth: u64) -> u64 {
    if black_box(depth) == u64::MAX {
        0
    } else {
        black_box(recurse(depth + 1)) + 1
    }
}

fn text(query: &Query, text: &str) -> ResourceRecord {
    host::parse_record(&format!("{} 0 TXT \"{text}\"", query.name)).expect("a short text")
}

/// All that the host says about the query, as one line.
fn describe_context(query: &Query) -> String {
    let options = host::query_edns().map_or(Vec::new(), |edns| edns.options);
    let codes: Vec<u16> = options.iter().map(|option| option.code).collect();
    format!(
        "{} {} {} {} {} {} {codes:?}",
        host::tenant(),
        host::label("tier").unwrap_or_default(),
        host::client(),
        host::asked(),
        host::default_pool().unwrap_or_default(),
        query.transport
    )
}

impl Misbehaving {
    /// It writes to each page, which costs little fuel and much time.
    fn hold_a_megabyte(&mut self) {
        let mut memory = Vec::with_capacity(1 << 20);
        for page in memory.spare_capacity_mut().chunks_mut(4096) {
            page[0].write(1);
        }
        self.allocations.push(black_box(memory));
    }
}

impl Policy for Misbehaving {
    type Settings = Self;

    fn new(mut policy: Self) -> Result<Self, String> {
        let patterns = policy.patterns.iter();
        policy.compiled = patterns.flat_map(|text| Pattern::new(text)).collect();
        for _ in 0..policy.start_mb {
            policy.hold_a_megabyte();
        }
        if policy.hang_at_start
            || policy
                .hang_after_ms
                .is_some_and(|after| host::now_ms() > after)
        {
            spin(u64::MAX);
        }
        Ok(policy)
    }

    fn on_query(&mut self, query: &Query) -> Verdict {
        self.calls += 1;
        let mut labels = query.name.split('.');
        match labels.next().unwrap_or_default() {
            "loop" => spin(u64::MAX),
            "burn" => spin(11_000),
            "recurse" => {
                recurse(0);
            }
            "eat" => {
                for _ in 0..64 {
                    self.allocations
                        .push(black_box(Vec::with_capacity(1 << 20)));
                }
            }
            "hold" => self.hold_a_megabyte(),
            "panic" => panic!("asked to, for {}", query.name),
            "log" => {
                for _ in 0..20 {
                    host::log("flood \x1b[31m\nforged line");
                }
            }
            "metrics" => {
                for index in 0..40 {
                    host::metric_add(&format!("m{index}"), 1);
                }
            }
            "huge" => return Verdict::Pool("x".repeat(150_000)),
            "reason" => {
                host::log(&"x".repeat(30_000));
                return Verdict::refuse(rcode::REFUSED, &format!("x{}", "é".repeat(200)));
            }
            "rcode" => return Verdict::refuse(4000, ""),
            "malformed" => {
                return Verdict::answer(vec![ResourceRecord {
                    rtype: rtype::A,
                    ..text(query, "no address")
                }]);
            }
            "opt" => {
                return Verdict::answer(vec![ResourceRecord {
                    rtype: 41,
                    ..text(query, "")
                }]);
            }
            "pool" => return Verdict::Pool(labels.next().unwrap_or_default().into()),
            "ask-pool" if !host::is_follow_up() => {
                let pool = labels.next().unwrap_or_default();
                return host::ask_pool(&query.name, query.qtype, pool)
                    .map_or(Verdict::Drop, Verdict::Answer);
            }
            "ask-itself" => {
                host::ask(&query.name, query.qtype);
            }
            "ask-nonsense" => {
                host::ask("no..name", query.qtype);
            }
            "ask-origin" if host::is_follow_up() => {
                let host::Question { name, qtype } = host::client_question();
                return Verdict::answer(vec![text(query, &format!("{name} {qtype}"))]);
            }
            "ask-origin" => {
                let reply = host::ask("ask-origin.elsewhere", rtype::TXT);
                let records = reply.map_or(Vec::new(), |reply| reply.records);
                let own = |record| ResourceRecord {
                    name: query.name.clone(),
                    ..record
                };
                return Verdict::answer(records.into_iter().map(own).collect());
            }
            "calls" => return Verdict::answer(vec![text(query, &self.calls.to_string())]),
            "counter" => {
                return Verdict::answer(vec![text(
                    query,
                    &host::counter_add("k", 1, 600_000).to_string(),
                )]);
            }
            "context" => return Verdict::answer(vec![text(query, &describe_context(query))]),
            _ if self.compiled.iter().any(|it| it.is_match(&query.name)) => {
                return Verdict::refuse(rcode::NXDOMAIN, "");
            }
            _ => {}
        }
        Verdict::Pass
    }
}

impl ResponsePolicy for Misbehaving {
    fn interests(&self) -> namegate_policy::Interests {
        namegate_policy::Interests {
            always: self.max_ttl.is_some(),
            rtypes: Vec::new(),
            rcodes: Vec::new(),
        }
    }

    fn on_response(&mut self, query: &Query, mut response: Response) -> ResponseVerdict {
        assert!(!query.name.starts_with("late."), "asked to");
        for record in &mut response.records {
            record.ttl = record.ttl.min(self.max_ttl.unwrap_or(u32::MAX));
        }
        ResponseVerdict::Replace(response)
    }
}

export_policy!(Misbehaving, responses);
