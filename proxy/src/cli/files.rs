//! The commands that work on files, with no running proxy.

use std::path::{Path, PathBuf};

use anyhow::Context;
use namegate_core::state::Store;
use serde_json::json;

use super::Outcome;
use super::arguments::Explain;
use super::output::{self, Exit, Failure, Output, counted};
use crate::control::{Checked, Offline, StateDir};
use crate::explain::{Explainer, Question, address_asked, parse_reply};
use crate::fleet::Trust;
use crate::settings::Settings;
use crate::tls::Certificates;
use namegate_sandbox::compile::Compiler;

pub const DEFAULT_CONFIG: &str = "namegate.toml";
const STARTERS: [(&str, &str); 2] = [
    (
        DEFAULT_CONFIG,
        include_str!("../../assets/starter/namegate.toml"),
    ),
    (
        "rules.toml",
        include_str!("../../assets/starter/rules.toml"),
    ),
];

/// The `--config` flag.
pub struct Config(pub Option<PathBuf>);

impl Config {
    pub fn load(&self) -> Result<Settings, Failure> {
        Settings::load(self.0.as_deref().unwrap_or(Path::new(DEFAULT_CONFIG)))
            .map_err(Failure::Diagnostics)
    }

    /// For commands that can do without settings, and use them only when they are named.
    fn load_if_named(&self) -> Result<Option<Settings>, Failure> {
        self.0.as_ref().map(|_| self.load()).transpose()
    }
}

/// Writes all of `files` under `directory`, or none if any is there already.
pub fn write_new(directory: &Path, files: &[(&str, &str)]) -> Result<Vec<PathBuf>, Failure> {
    let paths: Vec<PathBuf> = files.iter().map(|(name, _)| directory.join(name)).collect();
    if let Some(taken) = paths.iter().find(|path| path.symlink_metadata().is_ok()) {
        return Err(Failure::bad_input(
            format!(
                "{} exists already, and nothing was written",
                taken.display()
            ),
            "name another directory",
        ));
    }
    for (path, (_, text)) in paths.iter().zip(files) {
        let written = std::fs::create_dir_all(path.parent().unwrap_or(directory))
            .and_then(|()| std::fs::write(path, text));
        written.with_context(|| format!("{} cannot be written", path.display()))?;
    }
    Ok(paths)
}

pub fn init(directory: &Path, output: Output) -> Outcome {
    let paths = write_new(directory, &STARTERS)?;
    output.show(&json!({ "written": paths }), || {
        let config = if directory == Path::new(".") {
            String::new()
        } else {
            format!(" --config {}", paths[0].display())
        };
        let next = format!(
            "Name your backends in {}, then: namegate run{config}",
            paths[1].display()
        );
        paths
            .iter()
            .map(|path| format!("wrote {}", path.display()))
            .chain([next])
            .collect()
    });
    Ok(Exit::Done)
}

fn load_rules(path: &Path, settings: Option<Settings>) -> Result<Checked, Failure> {
    Offline::new(Compiler::new(crate::sys::own_program(), None), settings)?
        .load_file(path)
        .map_err(Failure::Diagnostics)
}

pub fn check(rules: Option<PathBuf>, config: &Config, output: Output) -> Outcome {
    let settings = if rules.is_some() {
        config.load_if_named()?
    } else {
        Some(config.load()?)
    };
    if rules.is_none()
        && let Some(settings) = &settings
        && let Some(tls) = &settings.tls
    {
        let certificates = Certificates::load(tls).map_err(|error| {
            Failure::bad_input(format!("{error:#}"), "correct the files under [tls]")
        })?;
        if let Some((file, why)) = certificates.out_of_date().first() {
            let cause = format!("{} {why}", file.display());
            return Err(Failure::bad_input(
                cause,
                "renew it, or correct this host's clock",
            ));
        }
    }
    if rules.is_none()
        && let Some(fleet) = settings.as_ref().and_then(|it| it.fleet.as_ref())
    {
        Trust::load(&fleet.trust).map_err(|error| Failure::Diagnostics(vec![error]))?;
    }
    let Some(path) = rules.or_else(|| settings.as_ref()?.rules.clone()) else {
        output.show(&json!({ "errors": [], "warnings": [] }), || {
            vec!["ok: the settings are sound, and name no rule set".into()]
        });
        return Ok(Exit::Done);
    };
    let Checked {
        snapshot,
        version,
        warnings,
    } = load_rules(&path, settings)?;
    let digest = snapshot.digest.unwrap_or_default();
    let tenants = snapshot.rules.tenants.len();
    let pools = snapshot.rules.pools.len();
    let policies = snapshot.rules.all_policies().count();
    output::print_warnings(&warnings);
    let result = json!({
        "digest": digest,
        "version": version,
        "tenants": tenants,
        "pools": pools,
        "policies": policies,
        "errors": [],
        "warnings": warnings,
    });
    output.show(&result, || {
        vec![
            format!(
                "ok: {}, {}, {}",
                counted(tenants, "tenant"),
                counted(pools, "pool"),
                counted(policies, "policy")
            ),
            format!("digest {digest}"),
        ]
    });
    Ok(Exit::Done)
}

pub fn explain(
    Explain {
        query,
        to,
        tenant,
        rules,
        reply,
    }: Explain,
    config: &Config,
    output: Output,
) -> Outcome {
    let snapshot = load_rules(&rules.unwrap_or_default(), config.load_if_named()?)?.snapshot;
    let to = address_asked(&snapshot, to, tenant.as_deref())
        .map_err(|error| Failure::bad_input(error.cause, error.fix))?;
    let question = Question::new(
        &snapshot,
        query.name,
        query.qtype,
        to,
        query.from,
        query.transport,
    );
    let reply = parse_reply(reply.records().as_deref(), reply.reply_rcode.as_deref())
        .map_err(|error| Failure::bad_input(error.cause, error.fix))?;
    let explanation = Explainer::new(snapshot, namegate_sandbox::Effects::DryRun)
        .explain(&question, reply.as_ref())
        .map_err(anyhow::Error::msg)?;
    output.show(&explanation, || output::explanation_lines(&explanation));
    Ok(Exit::Done)
}

pub fn reset_state(settings: &Settings, output: Output) -> Outcome {
    let directory = StateDir::new(settings.state_dir.clone());
    let _lock = directory.lock()?;
    let suffix = crate::clock::timestamp().replace(':', "");
    let reset = Store::new(directory)
        .reset(&suffix)
        .context("the state directory could not be reset")?;
    let moved: Vec<PathBuf> = reset
        .moved
        .iter()
        .map(|name| settings.state_dir.join(name))
        .collect();
    let gates: Vec<_> = reset.gates.gates().collect();
    let mut warnings = Vec::new();
    if let Some(rules) = settings.rules.as_ref().filter(|_| reset.was_damaged) {
        warnings.push(format!(
            "the next start will apply the rule file {}. It lacks every change that was pushed \
             since it was written, so tenants that were removed may serve again. Bring it up to \
             date first, or take `rules` out of the settings.",
            rules.display()
        ));
    }
    if reset.may_have_lost_gates {
        warnings.push(
            "some gates may be lost, and tenants that they stopped will serve again once rules \
             grant them. Leave those tenants out of the first rules that you apply."
                .to_owned(),
        );
    }
    output::print_warnings(&warnings);
    output.show(
        &json!({ "moved": moved, "gates": gates, "warnings": warnings }),
        || {
            if !reset.was_damaged {
                return vec!["nothing is damaged, and nothing was changed".into()];
            }
            let mut lines = Vec::new();
            for path in &moved {
                lines.push(format!("moved aside as {}", path.display()));
            }
            let kept = counted(gates.len(), "gate");
            lines.push(format!(
                "kept {kept}. Start the proxy, and apply the current rules."
            ));
            lines
        },
    );
    Ok(Exit::Done)
}
