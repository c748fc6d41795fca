//! `namegate tail` and `namegate top`.

use std::io::IsTerminal;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::Method;
use serde_json::json;

use super::Outcome;
use super::arguments::{Tail, Top};
use super::output::{self, Exit};
use super::remote::{Proxy, pool_lines, refusal};
use crate::admin::client::with_query;
use crate::admin::status::Status;
use crate::telemetry::live::{TailLine, TopReport};

const ROWS: usize = 8;

pub async fn tail(
    proxy: &Proxy,
    Tail {
        tenant,
        name,
        outcome,
        reason,
        count,
    }: Tail,
) -> Outcome {
    let (suffix, outcome, reason) = (
        name.map(|it| it.to_string()),
        outcome.map(|it| it.to_string()),
        reason.map(|it| it.to_string()),
    );
    let path = with_query(
        "/v1/tail",
        &[
            ("tenant", tenant),
            ("suffix", suffix),
            ("outcome", outcome),
            ("reason", reason),
        ],
    );
    let mut response = proxy.client.open(Method::GET, &path, Bytes::new()).await?;
    if !response.status().is_success() {
        return Err(refusal(
            response.status(),
            &response.collect().await?.to_bytes(),
        ));
    }
    output::complain("waiting for queries; Ctrl-C stops");
    let (mut unread, mut left) = (Vec::new(), count.map_or(u64::MAX, u64::from));
    while let Some(Ok(frame)) = response.frame().await {
        unread.extend_from_slice(&frame.into_data().unwrap_or_default());
        let whole: Vec<u8> = unread
            .drain(..unread.iter().rposition(|byte| *byte == b'\n').unwrap_or(0))
            .collect();
        for line in serde_json::Deserializer::from_slice(&whole).into_iter::<TailLine>() {
            let line = line?;
            proxy.output.show(&line, || tail_lines(&line));
            left -= 1;
            if left == 0 {
                return Ok(Exit::Done);
            }
        }
    }
    Err(anyhow::anyhow!("the proxy has gone").into())
}

fn tail_lines(line: &TailLine) -> Vec<String> {
    let TailLine {
        at,
        client,
        transport,
        name,
        qtype,
        reason,
        micros,
        missed,
        ..
    } = line;
    let (tenant, rcode) = (
        line.tenant.as_deref().unwrap_or("-"),
        line.rcode.as_deref().unwrap_or("no reply"),
    );
    let way: Vec<String> = line
        .rule
        .iter()
        .cloned()
        .chain(line.pool.iter().map(|pool| format!("pool {pool}")))
        .collect();
    let (time, millis) = (
        at.split_once('T').map_or(&**at, |(_, time)| time),
        *micros as f64 / 1000.0,
    );
    let text = format!(
        "{time} {tenant} {client} {transport} {name} {qtype} -> {rcode} ({reason}) {millis:.2} ms  {}",
        way.join(", ")
    );
    (*missed > 0)
        .then(|| format!("... {missed} left out: this reader is too slow"))
        .into_iter()
        .chain([text.trim_end().into()])
        .collect()
}

pub async fn top(proxy: &Proxy, Top { interval, once }: Top) -> Outcome {
    let is_screen = !once && !proxy.output.json && std::io::stdout().is_terminal();
    loop {
        let report: TopReport = proxy
            .ask(
                Method::GET,
                &format!("/v1/top?seconds={interval}"),
                Bytes::new(),
            )
            .await?;
        let status: Status = proxy.ask(Method::GET, "/v1/status", Bytes::new()).await?;
        let mut value = json!(report);
        value["pools"] = json!(status.pools);
        proxy.output.show(&value, || {
            let clear = if is_screen { "\x1b[H\x1b[2J" } else { "" };
            let (rate, ready) = (
                report.queries as f64 / report.seconds,
                if status.ready { "ready" } else { "NOT READY" },
            );
            let mut lines = vec![format!(
                "{clear}{rate:.0} queries a second, {ready}, rules version {}",
                status.version
            )];
            for (title, rows) in [
                ("TENANT", &report.tenants),
                ("NAME", &report.names),
                ("CLIENT", &report.clients),
                ("NOT ANSWERED", &report.failures),
            ] {
                lines.push(format!("\n{:>10} {:>6}  {title}", "A SECOND", "SHARE"));
                lines.extend(rows.iter().take(ROWS).map(|row| {
                    let (rate, share) = (
                        row.queries as f64 / report.seconds,
                        100.0 * row.queries as f64 / report.queries as f64,
                    );
                    format!("{rate:>10.1} {share:>5.1}%  {}", row.key)
                }));
            }
            lines
                .into_iter()
                .chain([String::new()])
                .chain(pool_lines(&status).into_iter().take(3 * ROWS))
                .collect()
        });
        if !is_screen {
            return Ok(Exit::Done);
        }
    }
}
