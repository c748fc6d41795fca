//! Joins the generated bindings to the traits that authors implement.

use std::any::Any;
use std::cell::RefCell;
use std::marker::PhantomData;

use self::aliases::exports::namegate::policy::alias_hook::{self, JoinedVerdict};
use crate::{
    AliasPolicy, Interests, Policy, Query, Response, ResponsePolicy, ResponseVerdict, Verdict,
};

pub mod queries {
    wit_bindgen::generate!({
        path: "wit",
        world: "policy",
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

thread_local! {
    static POLICY: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
}

pub struct Export<P>(PhantomData<P>);

fn with_policy<P: Policy, T>(run: impl FnOnce(&mut P) -> T) -> T {
    POLICY.with_borrow_mut(|policy| {
        run(policy
            .as_mut()
            .and_then(|it| it.downcast_mut())
            .expect("configure comes first"))
    })
}

impl<P: Policy> queries::exports::namegate::policy::query_hook::Guest for Export<P> {
    fn configure(json: String) -> Result<Vec<String>, String> {
        std::panic::set_hook(Box::new(|panic| {
            let place = panic
                .location()
                .map(|at| format!(" at {}:{}", at.file(), at.line()))
                .unwrap_or_default();
            let message = panic.payload_as_str().unwrap_or("no message");
            queries::namegate::policy::host::report_panic(&format!("panicked{place}: {message}"));
        }));
        let mut unknown = None;
        let mut reader = serde_json::Deserializer::from_str(&json);
        let settings =
            serde_ignored::deserialize(&mut reader, |path| unknown = Some(path.to_string()));
        if let Some(key) = unknown {
            return Err(format!("unknown setting `{key}`"));
        }
        // The position is in JSON that the operator never saw.
        let without_position = |error: serde_json::Error| {
            error
                .to_string()
                .split(" at line ")
                .take(1)
                .collect::<String>()
        };
        let policy = P::new(settings.map_err(without_position)?)?;
        let pools = policy.pools();
        POLICY.set(Some(Box::new(policy)));
        Ok(pools)
    }

    fn on_query(query: Query) -> Verdict {
        with_policy(|policy: &mut P| policy.on_query(&query))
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
