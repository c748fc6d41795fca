//! The commands that talk to the running proxy.

use std::path::Path;

use bytes::Bytes;
use hyper::{Method, StatusCode};
use namegate_core::diagnostic::printable;
use namegate_core::name::Name;
use namegate_core::state::{ApplyOutcome, Report};
use namegate_core::wire::type_text;
use serde::de::DeserializeOwned;

use super::Outcome;
use super::arguments::{Apply, Explain};
use super::files::Config;
use super::output::{self, Exit, Failure, Output, counted, row};
use crate::admin::client::{AdminClient, with_query};
use crate::admin::status::Status;
use crate::admin::{ErrorBody, Flushed, GateReport, Uploaded};
use crate::control::{Bundle, Found, LocalFiles, Source};

const LIFTING: &str =
    "What is gated gets SERVFAIL. If that is not meant, `namegate ungate TENANT` lifts it.";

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
        Ok(ErrorBody { error, fix }) => Failure::Other(exit, format!("{error}\n  fix: {fix}")),
        Err(_) => Failure::Other(
            Exit::Failed,
            format!(
                "the proxy answered {status}: {}",
                printable(&String::from_utf8_lossy(body))
            ),
        ),
    }
}

impl Proxy {
    pub fn new(config: &Config, socket: Option<&Path>, output: Output) -> Result<Self, Failure> {
        let configured = || {
            config.load().map(|settings| settings.admin.socket).inspect_err(|_| {
                output::complain(
                    "The settings are read only to find the proxy. To do without them, give --socket PATH.",
                );
            })
        };
        Ok(Self {
            client: AdminClient::new(&socket.map_or_else(configured, |socket| Ok(socket.into()))?),
            output,
        })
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

    /// Sends every readable file, mistakes and all: what it withdraws must take effect, and only the proxy can judge.
    pub async fn apply(
        &self,
        Apply {
            rules,
            dry_run,
            if_version,
            reset_version,
        }: Apply,
    ) -> Outcome {
        let Source {
            written, contents, ..
        } = Source::read(&LocalFiles, &rules).map_err(Failure::Diagnostics)?;
        let mut bundle = Bundle::from(written);
        let flag = |is_set: bool| is_set.then(|| "true".into());
        let parameters = [
            ("dry_run", flag(dry_run)),
            ("if_version", if_version.map(|it| it.to_string())),
            ("reset_version", flag(reset_version)),
        ];
        let mut uploaded_to = None;
        let report: Report = loop {
            // Uploads wait in one process's memory, so after a takeover they are sent again.
            let pid = if contents.is_empty() {
                None
            } else {
                Some(
                    self.ask::<Status>(Method::GET, "/v1/status", Bytes::new())
                        .await?
                        .pid,
                )
            };
            if pid == uploaded_to {
                break self
                    .ask(
                        Method::POST,
                        &with_query("/v1/apply", &parameters),
                        serde_json::to_vec(&bundle)?.into(),
                    )
                    .await?;
            }
            for found in bundle.files.values_mut() {
                let Found::Digest(digest) = *found else {
                    continue;
                };
                let (path, bytes) = (
                    format!("/v1/modules/{}", digest.hex()),
                    Bytes::from_owner(contents[&digest].clone()),
                );
                if let Err(Failure::Other(_, why)) =
                    self.ask::<Uploaded>(Method::PUT, &path, bytes).await
                {
                    *found = Found::Error(format!("its upload failed: {why}"));
                }
            }
            uploaded_to = pid;
        };
        report
            .warnings
            .iter()
            .for_each(|warning| output::complain(format_args!("warning: {warning}")));
        report.errors.iter().for_each(output::complain);
        self.output.show(&report, || report_lines(&report));
        Ok(match report.outcome {
            ApplyOutcome::Applied | ApplyOutcome::Unchanged => Exit::Done,
            ApplyOutcome::Rejected | ApplyOutcome::Conflict => Exit::BadInput,
            ApplyOutcome::Gated => Exit::Gated,
            ApplyOutcome::Stale => Exit::Stale,
        })
    }

    pub async fn status(&self) -> Outcome {
        let status: Status = self.ask(Method::GET, "/v1/status", Bytes::new()).await?;
        self.output.show(&status, || status_lines(&status));
        Ok(Exit::Done)
    }

    pub async fn set_gate(&self, tenant: &str, is_gated: bool) -> Outcome {
        let path = format!(
            "/v1/tenants/{}/gate",
            percent_encoding::utf8_percent_encode(tenant, percent_encoding::NON_ALPHANUMERIC)
        );
        let report: GateReport = self
            .ask(
                if is_gated {
                    Method::PUT
                } else {
                    Method::DELETE
                },
                &path,
                Bytes::new(),
            )
            .await?;
        let state = if is_gated {
            "is gated: its queries get SERVFAIL until `namegate ungate`"
        } else {
            "has no gate now"
        };
        self.output.show(&report, || {
            [format!("{} {state}", printable(tenant))]
                .into_iter()
                .chain(unsaved(report.durable))
                .collect()
        });
        Ok(Exit::Done)
    }

    pub async fn explain(&self, Explain { query, to, .. }: Explain) -> Outcome {
        let parameters = [
            ("name", Some(query.name.to_string())),
            ("type", Some(type_text(query.qtype))),
            ("to", Some(to.to_string())),
            ("from", query.from.map(|from| from.to_string())),
            ("transport", Some(query.transport.to_string())),
        ];
        let explanation = self
            .ask(
                Method::GET,
                &with_query("/v1/explain", &parameters),
                Bytes::new(),
            )
            .await?;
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
}

fn unsaved(is_durable: bool) -> Option<String> {
    (!is_durable)
        .then(|| "NOT ON DISK: the gates hold in memory only, and a crash would lift them. Writing is retried.".into())
}

fn report_lines(report: &Report) -> Vec<String> {
    let mut lines: Vec<String> = report.changes.iter().map(ToString::to_string).collect();
    lines.extend(
        (report.more_changes > 0).then(|| format!("{:>9}  and {} more", "", report.more_changes)),
    );
    let serving = report.digest.map_or_else(
        || "no rule set".into(),
        |digest| format!("version {}, {digest}", report.version),
    );
    lines.push(match (report.dry_run, report.outcome.is_success()) {
        (true, _) => format!(
            "dry run: it would be {}, and then serve {serving}",
            report.outcome
        ),
        (false, true) => format!("{}: {serving}", report.outcome),
        (false, false) => format!("{}: still serving {serving}", report.outcome),
    });
    lines.extend(
        (!report.gated.is_empty())
            .then(|| format!("gated tenants: {}\n{LIFTING}", report.gated.join(", "))),
    );
    lines.extend(
        report
            .retrying
            .then(|| "the failure may pass, so the proxy keeps trying".into()),
    );
    lines.extend(unsaved(report.durable));
    lines
}

pub fn pool_lines(status: &Status) -> Vec<String> {
    let mut lines = Vec::new();
    for pool in &status.pools {
        let reason = pool
            .reason
            .as_ref()
            .map(|reason| format!(": {reason}"))
            .unwrap_or_default();
        lines.push(row(
            "pool",
            format_args!(
                "{}: {}{reason}{}",
                pool.name,
                pool.state,
                if pool.required { "" } else { " (not required)" }
            ),
        ));
        let backends = pool.backends.iter();
        lines.extend(backends.map(|it| {
            row(
                "",
                format_args!(
                    "  {}  {}, {}",
                    it.address,
                    it.state,
                    counted(it.connections as usize, "connection")
                ),
            )
        }));
    }
    lines
}

fn status_lines(status: &Status) -> Vec<String> {
    let mut lines = vec![row(
        "ready",
        format_args!(
            "{} since {}",
            if status.ready { "yes" } else { "NO" },
            status.since
        ),
    )];
    lines.extend(status.reasons.iter().map(|reason| row("", reason)));
    lines.push(row(
        "rules",
        status.digest.map_or("none".into(), |digest| {
            format!(
                "version {}, {}, {digest}",
                status.version,
                counted(status.tenants, "tenant")
            )
        }),
    ));
    for gate in &status.gates {
        let by = gate.version.map_or_else(
            || "by hand".into(),
            |version| format!("by the failed apply of version {version}"),
        );
        lines.push(row(
            "gate",
            format_args!(
                "{}: {}, {by}",
                gate.withdrawal.tenant, gate.withdrawal.access
            ),
        ));
    }
    lines.extend(status.gates.first().map(|_| row("", LIFTING)));
    lines.extend(unsaved(status.durable));
    if let Some(last) = &status.last_apply {
        lines.push(row(
            "last apply",
            format_args!(
                "{} at {}, from {}{}",
                last.outcome,
                last.at,
                last.source,
                if status.retrying { "; retrying" } else { "" }
            ),
        ));
        lines.extend(last.errors.iter().flat_map(|error| {
            error
                .to_string()
                .lines()
                .map(|line| row("", line))
                .collect::<Vec<_>>()
        }));
    }
    lines.extend(pool_lines(status));
    lines.extend(status.listeners.iter().map(|listener| {
        row(
            "listener",
            format_args!("{} {}", listener.protocol, listener.address),
        )
    }));
    lines
}
