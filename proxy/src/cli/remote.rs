//! The commands that talk to the running proxy.

use std::path::{Path, PathBuf};

use anyhow::anyhow;
use bytes::Bytes;
use hyper::{Method, StatusCode};
use namegate_core::diagnostic::printable;
use namegate_core::name::Name;
use namegate_core::reconcile::{Contents, GateAction};
use namegate_core::state::{ApplyOutcome, Report};
use namegate_core::wire::type_text;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;

use super::Outcome;
use super::arguments::{Apply, ChangeArguments, Explain, Rollback, Why};
use super::files::Config;
use super::history::history_lines;
use super::output::{self, Exit, Failure, Output, counted};
use super::status::{HOW_TO_UNGATE, NOT_ON_DISK, status_lines};
use crate::admin::client::{AdminClient, with_query};
use crate::api::{ErrorBody, Flushed, GateReport, History, Status, Uploaded};
use crate::control::{Bundle, Found, LocalFiles, Source};

pub struct Proxy {
    pub client: AdminClient,
    pub output: Output,
}

/// What the proxy said, when it was not the expected result.
pub fn refusal(status: StatusCode, body: &[u8]) -> Failure {
    let exit = if status.is_client_error() {
        Exit::BadInput
    } else {
        Exit::Failed
    };
    match serde_json::from_slice(body) {
        Ok(ErrorBody { error, fix }) => Failure::new(exit, error, fix),
        Err(_) => {
            let body = printable(&String::from_utf8_lossy(body));
            anyhow!("the proxy answered {status}: {body}").into()
        }
    }
}

impl Proxy {
    pub fn new(config: &Config, socket: Option<&Path>, output: Output) -> Result<Self, Failure> {
        let client = match socket {
            Some(socket) => AdminClient::new(socket),
            None => AdminClient::new(&configured_socket(config)?),
        };
        Ok(Self { client, output })
    }

    /// Its changes carry this reason.
    pub fn because(self, why: &Why) -> Self {
        Self {
            client: self.client.with_reason(why.reason.as_deref()),
            ..self
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Failure> {
        self.ask(Method::GET, path, Bytes::new()).await
    }

    pub async fn ask<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Bytes,
    ) -> Result<T, Failure> {
        let (status, body) = self.client.call(method, path, body).await?;
        serde_json::from_slice(&body).map_err(|_| refusal(status, &body))
    }

    /// Sends every readable file, mistakes and all: what it withdraws must take effect, and only
    /// the proxy can judge.
    pub async fn apply(&self, arguments: Apply) -> Outcome {
        let source = Source::read(&LocalFiles, &arguments.rules).map_err(Failure::Diagnostics)?;
        let mut bundle = Bundle::from(source.written);
        if !source.contents.is_empty() {
            self.upload_files(&mut bundle, &source.contents).await?;
        }
        let mut parameters = change_parameters(&arguments.change);
        parameters.push(("reset_version", flag(arguments.reset_version)));
        let path = with_query("/v1/apply", &parameters);
        self.send_change(&path, serde_json::to_vec(&bundle)?.into())
            .await
    }

    pub async fn rollback(&self, arguments: Rollback) -> Outcome {
        let mut parameters = change_parameters(&arguments.change);
        parameters.push(("digest", Some(arguments.digest.to_string())));
        parameters.push(("regrant", flag(arguments.regrant)));
        self.send_change(&with_query("/v1/rollback", &parameters), Bytes::new())
            .await
    }

    pub async fn history(&self, tenant: Option<String>, limit: Option<u64>) -> Outcome {
        let parameters = [
            ("tenant", tenant),
            ("limit", limit.map(|it| it.to_string())),
        ];
        let history: History = self.get(&with_query("/v1/history", &parameters)).await?;
        self.output.show(&history, || history_lines(&history));
        Ok(Exit::Done)
    }

    async fn send_change(&self, path: &str, body: Bytes) -> Outcome {
        let report: Report = self.ask(Method::POST, path, body).await?;
        output::print_warnings(&report.warnings);
        for error in &report.errors {
            output::print_error(error);
        }
        self.output.show(&report, || report_lines(&report));
        Ok(match report.outcome {
            ApplyOutcome::Applied | ApplyOutcome::Unchanged => Exit::Done,
            ApplyOutcome::Rejected | ApplyOutcome::Conflict => Exit::BadInput,
            ApplyOutcome::Gated => Exit::Gated,
            ApplyOutcome::Stale => Exit::Stale,
        })
    }

    pub async fn status(&self) -> Outcome {
        let status: Status = self.get("/v1/status").await?;
        self.output.show(&status, || status_lines(&status));
        Ok(Exit::Done)
    }

    pub async fn set_gate(&self, tenant: &str, action: GateAction) -> Outcome {
        let method = match action {
            GateAction::Gate => Method::PUT,
            GateAction::Ungate | GateAction::UngateFailed => Method::DELETE,
        };
        let segment = utf8_percent_encode(tenant, NON_ALPHANUMERIC);
        let parameters = [("failed_only", flag(action == GateAction::UngateFailed))];
        let path = with_query(&format!("/v1/tenants/{segment}/gate"), &parameters);
        let report: GateReport = self.ask(method, &path, Bytes::new()).await?;
        self.output.show(&report, || {
            let state = match action {
                GateAction::Gate => "is gated: its queries get SERVFAIL until `namegate ungate`",
                _ if report.gated.contains(&tenant.into()) => "is still gated by hand",
                _ => "has no gate now",
            };
            let mut lines = vec![format!("{} {state}", printable(tenant))];
            if !report.durable {
                lines.push(NOT_ON_DISK.into());
            }
            lines
        });
        Ok(Exit::Done)
    }

    pub async fn explain(
        &self,
        Explain {
            query,
            to,
            tenant,
            reply,
            ..
        }: Explain,
    ) -> Outcome {
        let parameters = [
            ("name", Some(query.name.to_string())),
            ("type", Some(type_text(query.qtype))),
            ("to", to.map(|to| to.to_string())),
            ("tenant", tenant),
            ("from", query.from.map(|from| from.to_string())),
            ("transport", Some(query.transport.to_string())),
            ("reply", reply.records()),
            ("reply_rcode", reply.reply_rcode),
        ];
        let explanation = self.get(&with_query("/v1/explain", &parameters)).await?;
        self.output
            .show(&explanation, || output::explanation_lines(&explanation));
        Ok(Exit::Done)
    }

    pub async fn flush(&self, tenant: Option<String>, suffix: Option<Name>) -> Outcome {
        let path = with_query(
            "/v1/cache",
            &[
                ("tenant", tenant),
                ("suffix", suffix.map(|zone| zone.to_string())),
            ],
        );
        let result: Flushed = self.ask(Method::DELETE, &path, Bytes::new()).await?;
        self.output.show(&result, || {
            vec![format!("forgot {}", counted(result.flushed, "answer"))]
        });
        Ok(Exit::Done)
    }

    /// Uploads wait in one process's memory, so after a takeover they are sent again.
    async fn upload_files(&self, bundle: &mut Bundle, contents: &Contents) -> Result<(), Failure> {
        let mut uploaded_to = None;
        loop {
            let pid = self.get::<Status>("/v1/status").await?.pid;
            if uploaded_to == Some(pid) {
                return Ok(());
            }
            for found in bundle.files.values_mut() {
                let Found::Digest(digest) = *found else {
                    continue;
                };
                let path = format!("/v1/modules/{}", digest.hex());
                let bytes = Bytes::from_owner(contents[&digest].clone());
                if let Err(why) = self.ask::<Uploaded>(Method::PUT, &path, bytes).await {
                    *found = Found::Error(format!("its upload failed: {why}"));
                }
            }
            uploaded_to = Some(pid);
        }
    }
}

fn flag(is_set: bool) -> Option<String> {
    is_set.then(|| "true".into())
}

fn change_parameters(arguments: &ChangeArguments) -> Vec<(&'static str, Option<String>)> {
    let number = |value: Option<u64>| value.map(|it| it.to_string());
    vec![
        ("dry_run", flag(arguments.dry_run)),
        ("if_version", number(arguments.if_version)),
        ("max_withdrawals", number(arguments.max_withdrawals)),
    ]
}

fn configured_socket(config: &Config) -> Result<PathBuf, Failure> {
    let settings = config.load();
    if settings.is_err() {
        output::print_error(
            "The settings are read only to find the proxy. To do without them, give --socket PATH.",
        );
    }
    Ok(settings?.admin.socket)
}

fn report_lines(report: &Report) -> Vec<String> {
    let mut lines: Vec<String> = report.changes.iter().map(ToString::to_string).collect();
    if report.more_changes > 0 {
        lines.push(format!("{:>9}  and {} more", "", report.more_changes));
    }
    let serving = match report.digest {
        Some(digest) => format!("version {}, {digest}", report.version),
        None => "no rule set".into(),
    };
    let outcome = report.outcome;
    lines.push(if report.dry_run {
        format!("dry run: it would be {outcome}, and then serve {serving}")
    } else if outcome.is_success() {
        format!("{outcome}: {serving}")
    } else {
        format!("{outcome}: still serving {serving}")
    });
    if !report.gated.is_empty() {
        lines.push(format!("gated tenants: {}", report.gated.join(", ")));
        lines.push(HOW_TO_UNGATE.into());
    }
    if report.retrying {
        lines.push("the failure may pass, so the proxy keeps trying".into());
    }
    if !report.durable {
        lines.push(NOT_ON_DISK.into());
    }
    lines
}
