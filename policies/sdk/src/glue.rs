//! Joins the generated bindings to the traits that authors implement.

use std::any::Any;
use std::cell::RefCell;
use std::marker::PhantomData;

use self::aliases::exports::namegate::policy::alias_hook::{self, JoinedVerdict};
use self::queries::exports::namegate::policy::compact_calls;
use crate::{
    AliasPolicy, IndexedVerdict, Interests, Policy, Query, Response, ResponsePolicy,
    ResponseVerdict, Verdict,
};

pub mod queries {
    wit_bindgen::generate!({
        path: "wit",
        world: "compact-policy",
        pub_export_macro: true,
        export_macro_name: "export_queries",
    });
}

pub mod responses {
    wit_bindgen::generate!({
        path: "wit",
        world: "responses",
        pub_export_macro: true,
        export_macro_name: "export_responses",
        with: { "namegate:policy/types@1.1.0": crate::glue::queries::namegate::policy::types },
    });
}

pub mod aliases {
    wit_bindgen::generate!({
        path: "wit",
        world: "aliases",
        pub_export_macro: true,
        export_macro_name: "export_aliases",
        with: { "namegate:policy/types@1.1.0": crate::glue::queries::namegate::policy::types },
    });
}

struct State {
    slots: Vec<Option<Slot>>,
    selected: usize,
    /// Kept between calls, so that its name is allocated once.
    query: Query,
    last_verdict: Verdict,
}

/// A policy that was made from one set of settings.
struct Slot {
    policy: Box<dyn Any>,
    pools: Vec<String>,
}

thread_local! {
    static STATE: RefCell<State> = const {
        RefCell::new(State {
            slots: Vec::new(),
            selected: 0,
            query: Query {
                name: String::new(),
                qtype: 0,
                qclass: 0,
                header_flags: 0,
                transport: 0,
            },
            last_verdict: Verdict::Pass,
        })
    };
}

/// The proxy shortens texts further, but it takes only so much from one call.
pub(crate) fn cut(text: &str) -> &str {
    const MAX_BYTES: usize = 1024;
    let mut end = text.len().min(MAX_BYTES);
    while !text.is_char_boundary(end) {
        end -= 1;
    }
    &text[..end]
}

pub struct Export<P>(PhantomData<P>);

impl Slot {
    #[inline(always)]
    fn policy<P: Policy>(&mut self) -> &mut P {
        self.policy
            .downcast_mut()
            .expect("a component has one policy")
    }
}

#[inline(always)]
fn configured(slots: &mut [Option<Slot>], selected: usize) -> &mut Slot {
    slots
        .get_mut(selected)
        .and_then(Option::as_mut)
        .expect("configure comes first")
}

fn with_policy<P: Policy, T>(run: impl FnOnce(&mut P) -> T) -> T {
    STATE.with_borrow_mut(|state| run(configured(&mut state.slots, state.selected).policy()))
}

impl<P: Policy> queries::exports::namegate::policy::query_hook::Guest for Export<P> {
    fn configure(json: String) -> Result<Vec<String>, String> {
        std::panic::set_hook(Box::new(|panic| {
            let place = panic
                .location()
                .map(|at| format!(" at {}:{}", at.file(), at.line()))
                .unwrap_or_default();
            let message = cut(panic.payload_as_str().unwrap_or("no message"));
            queries::namegate::policy::host::report_panic(&format!("panicked{place}: {message}"));
        }));
        let policy = P::new(crate::reader::read(&json)?)?;
        let pools = policy.pools();
        STATE.with_borrow_mut(|state| {
            if state.slots.len() <= state.selected {
                state.slots.resize_with(state.selected + 1, || None);
            }
            state.slots[state.selected] = Some(Slot {
                policy: Box::new(policy),
                pools: pools.clone(),
            });
        });
        Ok(pools)
    }

    fn on_query(query: Query) -> Verdict {
        with_policy(|policy: &mut P| policy.on_query(&query))
    }
}

impl<P: Policy> compact_calls::Guest for Export<P> {
    fn select(slot: u32) {
        STATE.with_borrow_mut(|state| state.selected = slot as usize);
    }

    fn on_query(
        slot: u32,
        head: u64,
        n0: u64,
        n1: u64,
        n2: u64,
        n3: u64,
        n4: u64,
        n5: u64,
        n6: u64,
        n7: u64,
        n8: u64,
        n9: u64,
    ) -> u32 {
        STATE.with_borrow_mut(|state| {
            state.selected = slot as usize;
            unpack(
                head,
                [n0, n1, n2, n3, n4, n5, n6, n7, n8, n9],
                &mut state.query,
            );
            let slot = configured(&mut state.slots, state.selected);
            let verdict = match slot.policy::<P>().on_query_by_index(&state.query) {
                IndexedVerdict::Pool(place) => return 2 + place as u32,
                IndexedVerdict::Other(Verdict::Pass) => return 0,
                IndexedVerdict::Other(verdict) => verdict,
            };
            if let Verdict::Pool(pool) = &verdict
                && let Some(place) = slot.pools.iter().position(|known| known == pool)
            {
                return 2 + place as u32;
            }

            state.last_verdict = verdict;
            1
        })
    }

    fn last_verdict() -> Verdict {
        STATE.with_borrow_mut(|state| std::mem::replace(&mut state.last_verdict, Verdict::Pass))
    }
}

#[inline(always)]
fn unpack(head: u64, name: [u64; 10], query: &mut Query) {
    const ASCII: u64 = u64::from_ne_bytes([0x7f; 8]);
    query.qtype = head as u16;
    query.qclass = (head >> 16) as u16;
    query.header_flags = (head >> 32) as u16;
    query.transport = (head >> 48) as u8;
    query.name.clear();
    query.name.reserve(size_of_val(&name));
    // SAFETY: it has room for all the words, its length is at most theirs, and every byte is ASCII.
    // A checked copy would burn more fuel than most policies do.
    unsafe {
        let text = query.name.as_mut_vec();
        let words = text.as_mut_ptr().cast::<u64>();
        let copy = |at: usize| words.add(at).write_unaligned((name[at] & ASCII).to_le());
        // A build for size would not unroll a loop.
        copy(0);
        copy(1);
        copy(2);
        copy(3);
        copy(4);
        copy(5);
        copy(6);
        copy(7);
        copy(8);
        copy(9);
        text.set_len(size_of_val(&name).min((head >> 56) as usize));
    }
}

impl<P: ResponsePolicy> responses::exports::namegate::policy::response_hook::Guest for Export<P> {
    fn wanted() -> Interests {
        with_policy(|policy: &mut P| policy.interests())
    }

    fn on_response(query: Query, response: Response) -> ResponseVerdict {
        with_policy(|policy: &mut P| policy.on_response(&query, response))
    }
}

impl<P: AliasPolicy> alias_hook::Guest for Export<P> {
    fn on_joined(query: Query, response: Response, pools: Vec<String>) -> JoinedVerdict {
        match with_policy(|policy: &mut P| policy.on_joined(&query, response, &pools)) {
            ResponseVerdict::Keep => JoinedVerdict::Keep,
            ResponseVerdict::Replace(response) => JoinedVerdict::Replace(response),
            ResponseVerdict::Refuse(refusal) => JoinedVerdict::Refuse(refusal),
            ResponseVerdict::Drop => JoinedVerdict::Drop,
        }
    }
}
