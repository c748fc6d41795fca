//! Results as text or JSON, and exit statuses.

use std::fmt::{self, Display};
use std::io::Write;

use namegate_core::diagnostic::Diagnostic;
use namegate_sandbox::{HookKind, Step};
use serde::Serialize;
use serde_json::{Value, json};

use super::status::health_lines;
use crate::error::FixableError;
use crate::explain::{CacheState, CacheView, Explanation, FollowUp};

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Exit {
    Done = 0,
    Failed = 1,
    BadInput = 2,
    Incomplete = 3,
    Gated = 4,
    Stale = 5,
    /// Not every node of a fleet serves what was published.
    NotEverywhere = 6,
}

pub enum Failure {
    /// Mistakes in a file.
    Diagnostics(Vec<Diagnostic>),
    Error {
        exit: Exit,
        cause: String,
        fix: Option<String>,
    },
}

impl Failure {
    pub fn new(exit: Exit, cause: impl Display, fix: impl Display) -> Self {
        Self::Error {
            exit,
            cause: cause.to_string(),
            fix: Some(fix.to_string()),
        }
    }

    pub fn bad_input(cause: impl Display, fix: impl Display) -> Self {
        Self::new(Exit::BadInput, cause, fix)
    }
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        let mut causes = Vec::new();
        let mut fix = None;
        for error in error.into().chain() {
            match error.downcast_ref::<FixableError>() {
                Some(fixable) => {
                    causes.push(fixable.cause.clone());
                    fix = Some(fixable.fix.clone());
                }
                None => causes.push(error.to_string()),
            }
        }
        Self::Error {
            exit: Exit::Failed,
            cause: causes.join(": "),
            fix,
        }
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Diagnostics(diagnostics) => {
                let lines: Vec<String> = diagnostics.iter().map(ToString::to_string).collect();
                f.write_str(&lines.join("\n"))
            }
            Self::Error { cause, fix, .. } => match fix {
                Some(fix) => FixableError::new(cause, fix).fmt(f),
                None => f.write_str(cause),
            },
        }
    }
}

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

/// A reader that has gone, as `head` does, is no error.
pub fn print(text: &str) {
    if writeln!(std::io::stdout(), "{text}").is_err() {
        std::process::exit(Exit::Done as i32);
    }
}

pub fn print_error(text: impl Display) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

pub fn print_warnings(warnings: &[String]) {
    for warning in warnings {
        print_error(format_args!("warning: {warning}"));
    }
}

impl Output {
    pub fn show(self, value: &impl Serialize, lines: impl FnOnce() -> Vec<String>) {
        if self.json {
            print(&serde_json::to_string(value).expect("results are plain JSON"));
        } else {
            print(&lines().join("\n"));
        }
    }

    pub fn fail(self, failure: Failure) -> Exit {
        match &failure {
            Failure::Diagnostics(diagnostics) => {
                print_error(&failure);
                self.show_json(json!({ "outcome": "rejected", "errors": diagnostics }));
                Exit::BadInput
            }
            Failure::Error { exit, cause, fix } => {
                print_error(format_args!("error: {failure}"));
                let fix = fix.as_deref().unwrap_or_default();
                self.show_json(json!({ "error": cause, "fix": fix }));
                *exit
            }
        }
    }

    fn show_json(self, value: Value) {
        if self.json {
            print(&value.to_string());
        }
    }
}

pub fn row(label: &str, value: impl Display) -> String {
    format!("{label:<10} {value}")
}

pub fn counted(count: usize, noun: &str) -> String {
    match (count, noun.strip_suffix('y')) {
        (1, _) => format!("1 {noun}"),
        (_, Some(stem)) => format!("{count} {stem}ies"),
        (_, None) => format!("{count} {noun}s"),
    }
}

/// A policy's verdict, and then all else that it said.
pub fn step_lines(label: &str, subject: &str, step: &Step) -> Vec<String> {
    let detail = step
        .detail
        .as_ref()
        .map(|detail| format!(": {detail}"))
        .unwrap_or_default();
    let shadow = if step.shadow {
        ", shadow: not obeyed"
    } else {
        ""
    };
    let mut lines = vec![row(
        label,
        format_args!(
            "{subject}{}{detail}  ({} fuel{shadow})",
            step.verdict, step.fuel
        ),
    )];
    lines.extend(step.why.iter().map(|why| row("  why", why)));
    lines.extend(step.annotations.iter().map(|it| row("  sets", it)));
    lines.extend(step.records.iter().map(|record| row("", record)));
    lines.extend(step.logs.iter().map(|line| row("  log", line)));
    lines
}

pub fn follow_up_line(follow_up: &FollowUp) -> String {
    let mut text = format!(
        "{} {} ({})",
        follow_up.name, follow_up.qtype, follow_up.cause
    );
    if let Some(route) = &follow_up.route {
        text += &format!(", route {}", route.zone);
    }
    if let Some(pool) = &follow_up.pool {
        text += &format!(", pool {pool}");
    }
    if let Some(reason) = follow_up.reason {
        let rcode = follow_up.rcode.as_deref().unwrap_or("no reply");
        text += &format!(": {rcode} ({reason})");
    }
    row("follow-up", text)
}

fn cache_text(cache: &CacheView) -> String {
    let rcode = cache.rcode.as_deref().unwrap_or_default();
    let seconds = cache.seconds.unwrap_or_default();
    match cache.state {
        CacheState::Fresh => format!("holds {rcode} for {seconds} s more"),
        CacheState::Stale => {
            format!(
                "holds an expired {rcode}, which serves if the pool fails, for {seconds} s more"
            )
        }
        CacheState::Failure => format!("remembers a failure for {seconds} s more"),
        CacheState::Empty => "holds nothing for this question".into(),
        CacheState::Off => "off for this pool".into(),
    }
}

pub fn explanation_lines(it: &Explanation) -> Vec<String> {
    let mut lines = vec![row(
        "query",
        format_args!("{} {} from {}", it.name, it.qtype, it.client),
    )];
    lines.push(row(
        "tenant",
        it.tenant.as_deref().unwrap_or("none has this address"),
    ));
    lines.extend(
        it.route
            .iter()
            .map(|route| row("route", format_args!("{} -> {}", route.zone, route.target))),
    );
    for step in &it.policies {
        let hook = match step.hook {
            HookKind::Query => step.policy.clone(),
            hook => format!("{}, {hook} hook", step.policy),
        };
        let subject = match &step.follow_up {
            Some(asked) => format!("{hook}, for {asked}: "),
            None => format!("{hook}: "),
        };
        lines.extend(step_lines("policy", &subject, step));
    }
    lines.extend(it.follow_ups.iter().map(follow_up_line));
    if let Some((pool, identity)) = it.pool.as_ref().zip(it.identity) {
        let backends: Vec<String> = it.backends.iter().map(ToString::to_string).collect();
        lines.push(row(
            "pool",
            it.egress
                .describe(format_args!("{pool} ({})", backends.join(", "))),
        ));
        lines.push(match &it.proxy_header {
            Some(header) => row(
                "header",
                format_args!(
                    "PROXY v2, source {}, destination {} ({identity})",
                    header.source, header.destination
                ),
            ),
            None => row(
                "header",
                format_args!("none, under identity \"{identity}\""),
            ),
        });
    }
    if let Some(fallback) = &it.fallback {
        lines.push(row(
            "fallback",
            format_args!("{fallback}, if that pool says NXDOMAIN"),
        ));
    }
    if !it.response_hooks.is_empty() {
        let hooks = it.response_hooks.join(", ");
        let text = format!("{hooks} may change the reply; try one with --reply RECORD");
        lines.push(row("hooks", text));
    }
    if let Some(health) = &it.health {
        lines.extend(health_lines("health", health));
    }
    if let Some(cache) = &it.cache {
        lines.push(row("cache", cache_text(cache)));
    }
    lines.extend(it.reason.map(|reason| {
        row(
            "result",
            format_args!("{} ({reason})", it.rcode.as_deref().unwrap_or("no reply")),
        )
    }));
    lines.extend(it.why.iter().map(|why| row("  why", why)));
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cause_and_fix(error: anyhow::Error) -> (String, Option<String>) {
        match error.into() {
            Failure::Error { cause, fix, .. } => (cause, fix),
            Failure::Diagnostics(_) => panic!("it is no mistake in a file"),
        }
    }

    #[test]
    fn a_fix_is_found_by_its_type_and_never_by_its_wording() {
        let fixable = anyhow::Error::new(FixableError::new("it is locked", "wait"));
        assert_eq!(
            cause_and_fix(fixable.context("no start")),
            ("no start: it is locked".into(), Some("wait".into()))
        );
        let text = "no file \"a\n  fix: b\"";
        assert_eq!(cause_and_fix(anyhow::Error::msg(text)), (text.into(), None));
    }
}
