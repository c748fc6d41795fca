//! Results as text or JSON, and exit statuses.

use std::io::Write;

use namegate_core::diagnostic::Diagnostic;
use serde::Serialize;
use serde_json::json;

use crate::explain::Explanation;
use namegate_sandbox::Step;

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Exit {
    Done = 0,
    Failed = 1,
    BadInput = 2,
    Incomplete = 3,
    Gated = 4,
    Stale = 5,
}

pub enum Failure {
    /// Mistakes in a file.
    Diagnostics(Vec<Diagnostic>),
    Other(Exit, String),
}

impl Failure {
    pub fn bad_input(cause: impl std::fmt::Display, fix: impl std::fmt::Display) -> Self {
        Self::Other(Exit::BadInput, format!("{cause}\n  fix: {fix}"))
    }
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Other(Exit::Failed, format!("{:#}", error.into()))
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

pub fn complain(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

impl Output {
    pub fn show(self, value: &impl Serialize, text: impl FnOnce() -> Vec<String>) {
        print(&if self.json {
            serde_json::to_string(value).expect("results are plain JSON")
        } else {
            text().join("\n")
        });
    }

    pub fn fail(self, failure: Failure) -> Exit {
        let (exit, value) = match failure {
            Failure::Diagnostics(diagnostics) => {
                diagnostics.iter().for_each(complain);
                (
                    Exit::BadInput,
                    json!({ "outcome": "rejected", "errors": diagnostics }),
                )
            }
            Failure::Other(exit, message) => {
                complain(format_args!("error: {message}"));
                let (error, fix) = message.split_once("\n  fix: ").unwrap_or((&message, ""));
                (exit, json!({ "error": error, "fix": fix }))
            }
        };
        if self.json {
            print(&value.to_string());
        }
        exit
    }
}

pub fn row(label: &str, value: impl std::fmt::Display) -> String {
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
    lines.extend(step.records.iter().map(|record| row("", record)));
    lines.extend(step.logs.iter().map(|line| row("  log", line)));
    lines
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
    lines.extend(
        it.policies
            .iter()
            .flat_map(|step| step_lines("policy", &format!("{}: ", step.policy), step)),
    );
    if let Some((pool, identity)) = it.pool.as_ref().zip(it.identity) {
        let backends: Vec<String> = it.backends.iter().map(ToString::to_string).collect();
        lines.push(row(
            "pool",
            format_args!("{pool} ({})", backends.join(", ")),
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
    lines.extend(it.reason.map(|reason| {
        row(
            "result",
            format_args!("{} ({reason})", it.rcode.as_deref().unwrap_or("no reply")),
        )
    }));
    lines
}
