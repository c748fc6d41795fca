//! One policy, set in a rule set of one tenant and loaded as the proxy would load it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use namegate_core::client::Transport;
use namegate_core::diagnostic::Diagnostic;
use namegate_core::document::Document;
use namegate_core::name::Name;
use namegate_core::wire::Answer;
use serde_json::{Value, json};

use super::ASKED;
use crate::cli::output::Failure;
use crate::control::{MAX_FILE_BYTES, Offline, Source};
use crate::explain::{Explainer, Question};
use crate::fs::read_limited;
use namegate_sandbox::compile::Compiler;
use namegate_sandbox::{LoadError, Step, builtin_bytes};

pub const DEFAULT_MODULE: &str = "policy.wasm";

/// What surrounds the policy.
#[derive(Clone, PartialEq)]
pub struct Scene {
    /// Where it was described, which is where its paths start, and what errors name.
    pub origin: (PathBuf, u32),
    pub module: String,
    pub settings: Value,
    pub lists: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    /// The first is the default.
    pub pools: Vec<String>,
    pub tenant: String,
}

impl Default for Scene {
    fn default() -> Self {
        let (lists, labels) = Default::default();
        let (module, tenant) = (DEFAULT_MODULE.into(), "acme".into());
        Self {
            origin: Default::default(),
            module,
            settings: json!({}),
            lists,
            labels,
            pools: vec!["default".into()],
            tenant,
        }
    }
}

pub struct Rig {
    pub explainer: Explainer,
}

pub fn loader() -> anyhow::Result<Offline> {
    Offline::new(Compiler::new(crate::sys::own_program(), None), None)
}

impl Rig {
    pub fn new(loader: &mut Offline, scene: &Scene) -> Result<Self, Failure> {
        let Scene {
            origin: (file, line),
            module,
            settings,
            lists,
            labels,
            pools,
            tenant,
        } = scene;
        let defined: Value = pools
            .iter()
            .map(|name| (name.clone(), json!({ "backends": ["192.0.2.1"] })))
            .collect();
        let routes: Value = pools
            .first()
            .map(|pool| (".", pool.clone()))
            .into_iter()
            .collect();
        let policy =
            json!({ "name": "under-test", "module": module, "settings": settings, "lists": lists });
        let table = json!({ "addresses": [ASKED], "clients": ["0.0.0.0/0", "::/0"], "labels": labels, "pools": pools, "routes": routes, "policies": [policy] });
        let source = Source::from_text(
            file,
            json!({ "pools": defined, "tenants": { tenant: table } }).to_string(),
        );
        let checked = loader.load(source).map_err(|diagnostics| {
            // The rule set is the kit's own invention, so errors point at what the author wrote instead.
            let place = if *line == 0 {
                module.clone()
            } else {
                file.display().to_string()
            };
            let reword = |Diagnostic { cause, fix, .. }| {
                let cause = cause
                    .strip_prefix("policy \"under-test\"")
                    .and_then(|rest| rest.split_once(": "))
                    .map_or(&*cause, |it| it.1);
                let fix = match () {
                    () if cause.contains("which is not defined") => {
                        "grant it with `pools = [...]` in the cases, or with --pool"
                    }
                    () if cause.starts_with(&format!("{DEFAULT_MODULE:?} cannot be read")) => {
                        "run `namegate policy build` first, or give --module"
                    }
                    () => &fix,
                };
                Diagnostic::new(&place, *line, cause, fix)
            };
            Failure::Diagnostics(diagnostics.into_iter().map(reword).collect())
        })?;
        Ok(Self {
            explainer: Explainer::new(checked.snapshot, false),
        })
    }

    pub fn question(
        &self,
        name: Name,
        qtype: u16,
        from: Option<IpAddr>,
        transport: Transport,
    ) -> Question {
        Question::new(
            &self.explainer.snapshot,
            name,
            qtype,
            ASKED,
            from,
            transport,
        )
    }

    /// The query hook's step, then the response hook's if it was shown the reply.
    pub fn ask(
        &mut self,
        question: &Question,
        reply: Option<&Answer>,
    ) -> Result<Vec<Step>, Failure> {
        if reply.is_some()
            && !self
                .explainer
                .snapshot
                .tenants
                .iter()
                .any(|tenant| tenant.has_response_hook)
        {
            let fix = "export one with `export_policy!(MyPolicy, responses)`, and see that its `interests` ask for something";
            return Err(Failure::bad_input(
                "there is a reply, but the policy has no response hook to show it to",
                fix,
            ));
        }
        Ok(self
            .explainer
            .explain(question, reply)
            .map_err(|why| Failure::bad_input(why, "correct the reply"))?
            .policies)
    }
}

pub fn parse_settings(text: &str) -> Result<Value, Failure> {
    let parse =
        |text: &str| Document::parse("--settings", text).map(|document| document.root.to_json());
    let inline = || parse(&format!("settings = {text}")).map(|mut table| table["settings"].take());
    parse(text)
        .or_else(|problem| {
            if text.trim_start().starts_with('{') {
                inline()
            } else {
                Err(problem)
            }
        })
        .map_err(|problem| Failure::Diagnostics(vec![problem]))
}

pub fn module_bytes(module: &str) -> Result<Vec<u8>, Failure> {
    match module.strip_prefix("builtin:") {
        Some(name) => name.parse().map(|name| builtin_bytes(name).into()).map_err(
            |mistake: namegate_core::diagnostic::ParseError| {
                Failure::bad_input(format!("{module} {}", mistake.cause), mistake.fix)
            },
        ),
        None => read_limited(Path::new(module), MAX_FILE_BYTES).map_err(|error| {
            Failure::bad_input(
                format!("{module} cannot be read: {error}"),
                "check the path, or run `namegate policy build`",
            )
        }),
    }
}

pub fn unloadable(module: &str, error: LoadError) -> Failure {
    match error {
        LoadError::Invalid(mistake) | LoadError::Transient(mistake) => {
            Failure::bad_input(format!("{module} {}", mistake.cause), mistake.fix)
        }
        LoadError::Interrupted => anyhow::anyhow!("compiling was interrupted").into(),
    }
}
