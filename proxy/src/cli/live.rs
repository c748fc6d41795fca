//! `namegate tail` and `namegate top`.

use std::cmp::Reverse;
use std::io::IsTerminal;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::Method;
use namegate_core::rules::{ConfigName, ZoneOperation};
use serde_json::json;

use super::Outcome;
use super::arguments::{Tail, Top};
use super::output::{self, Exit};
use super::remote::{Proxy, refusal};
use super::status::pool_lines;
use crate::admin::client::with_query;
use crate::api::{Status, TailLine, TailStep, TopReport};

const TABLE_ROWS: usize = 8;
const POOL_ROWS: usize = 24;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

pub async fn tail(proxy: &Proxy, arguments: Tail) -> Outcome {
    let parameters = [
        ("tenant", arguments.tenant),
        ("suffix", arguments.name.map(|it| it.to_string())),
        ("outcome", arguments.outcome.map(|it| it.to_string())),
        ("reason", arguments.reason.map(|it| it.to_string())),
        ("rcode", arguments.rcode.map(|it| it.0.to_string())),
        ("client", arguments.client.map(|it| it.to_string())),
        ("pool", arguments.pool),
        ("backend", arguments.backend.map(|it| it.to_string())),
        (
            "slower_than",
            arguments.slower_than.map(|it| it.to_string()),
        ),
    ];
    let path = with_query("/v1/tail", &parameters);
    let mut response = proxy.client.open(Method::GET, &path, Bytes::new()).await?;
    let status = response.status();
    if !status.is_success() {
        return Err(refusal(status, &response.collect().await?.to_bytes()));
    }
    output::print_error("waiting for queries; Ctrl-C stops");
    let mut unread = Vec::new();
    let mut left = arguments.count.map_or(u64::MAX, u64::from);
    while let Some(Ok(frame)) = response.frame().await {
        unread.extend_from_slice(&frame.into_data().unwrap_or_default());
        let end = unread.iter().rposition(|byte| *byte == b'\n').unwrap_or(0);
        let whole_lines: Vec<u8> = unread.drain(..end).collect();
        for line in serde_json::Deserializer::from_slice(&whole_lines).into_iter::<TailLine>() {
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

pub async fn top(proxy: &Proxy, Top { interval, once }: Top) -> Outcome {
    let is_screen = !once && !proxy.output.json && std::io::stdout().is_terminal();
    loop {
        let report: TopReport = proxy.get(&format!("/v1/top?seconds={interval}")).await?;
        let status: Status = proxy.get("/v1/status").await?;
        let mut value = json!(report);
        value["pools"] = json!(status.pools);
        proxy.output.show(&value, || {
            let mut lines = top_lines(&report, &status);
            if is_screen {
                lines[0].insert_str(0, CLEAR_SCREEN);
            }
            lines
        });
        if !is_screen {
            return Ok(Exit::Done);
        }
    }
}

fn tail_lines(line: &TailLine) -> Vec<String> {
    let mut lines = Vec::new();
    if line.missed > 0 {
        let missed = line.missed;
        lines.push(format!("... {missed} left out: this reader is too slow"));
    }
    let time = line.at.split_once('T').map_or(&*line.at, |(_, time)| time);
    let tenant = line.tenant.as_deref().unwrap_or("-");
    let sender = format!("{tenant} {} {}", line.client, line.transport);
    // By its type, an UPDATE or a NOTIFY would look like a query for the zone's SOA.
    let kind = match line.operation {
        Some(ZoneOperation::Update) => "UPDATE",
        Some(ZoneOperation::Notify) => "NOTIFY",
        Some(ZoneOperation::Transfer) | None => line.qtype.as_str(),
    };
    let question = format!("{} {kind}", line.name);
    let rcode = line.rcode.as_deref().unwrap_or("no reply");
    let millis = line.micros as f64 / 1000.0;
    let result = format!("{rcode} ({}) {millis:.2} ms", line.reason);
    let text = format!("{time} {sender} {question} -> {result}");
    lines.push(with_path(text, &line.rule, &line.pool, &line.backend));
    lines.extend(line.steps.iter().map(step_line));
    lines
}

fn step_line(step: &TailStep) -> String {
    let result = match (&step.rcode, step.reason) {
        (Some(rcode), Some(reason)) => format!("{rcode} ({reason})"),
        _ => "unfinished".into(),
    };
    let text = format!(
        "    {}: {} {} -> {result}",
        step.cause, step.name, step.qtype
    );
    with_path(text, &step.rule, &step.pool, &step.backend)
}

fn with_path(
    text: String,
    rule: &Option<String>,
    pool: &Option<ConfigName>,
    backend: &Option<String>,
) -> String {
    let pool = pool.as_ref().map(|pool| format!("pool {pool}"));
    let backend = backend.as_ref().map(|name| format!("backend {name}"));
    let path: Vec<String> = rule.iter().cloned().chain(pool).chain(backend).collect();
    format!("{text}  {}", path.join(", ")).trim_end().into()
}

fn top_lines(report: &TopReport, status: &Status) -> Vec<String> {
    let rate = report.queries as f64 / report.seconds;
    let ready = if status.ready { "ready" } else { "NOT READY" };
    let version = status.version;
    let mut lines = vec![format!(
        "{rate:.0} queries a second, {ready}, rules version {version}"
    )];
    for (title, rows) in [
        ("TENANT", &report.tenants),
        ("NAME", &report.names),
        ("CLIENT", &report.clients),
        ("RESPONSE CODE", &report.rcodes),
        ("NOT ANSWERED", &report.failures),
    ] {
        lines.push(format!("\n{:>10} {:>6}  {title}", "A SECOND", "SHARE"));
        for row in rows.iter().take(TABLE_ROWS) {
            let rate = row.queries as f64 / report.seconds;
            let share = 100.0 * row.queries as f64 / report.queries as f64;
            lines.push(format!("{rate:>10.1} {share:>5.1}%  {}", row.key));
        }
    }
    lines.push(String::new());
    // Not all may fit, so those in trouble come first, and then the busiest.
    let mut pools: Vec<_> = status.pools.iter().collect();
    pools.sort_by_key(|pool| {
        let queries: u64 = pool.backends.iter().map(|it| it.traffic.queries).sum();
        (!pool.degraded && pool.state.is_ready(), Reverse(queries))
    });
    lines.extend(pools.into_iter().flat_map(pool_lines).take(POOL_ROWS));
    lines
}
