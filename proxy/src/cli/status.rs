//! The proxy's status, as text.

use namegate_core::outliers::Fault;

use super::output::{counted, row};
use crate::api::{
    BackendStatus, BackendTraffic, FleetMember, LastApply, PoolStatus, SetAside, Status,
};

pub const HOW_TO_UNGATE: &str =
    "What is gated gets SERVFAIL. If that is not meant, `namegate ungate TENANT` lifts it.";
pub const NOT_ON_DISK: &str =
    "NOT ON DISK: the gates hold in memory only, and a crash would lift them. Writing is retried.";

pub fn status_lines(status: &Status) -> Vec<String> {
    let ready = if status.ready { "yes" } else { "NO" };
    let mut lines = vec![row("ready", format!("{ready} since {}", status.since))];
    for reason in &status.reasons {
        lines.push(row("", reason));
    }
    let tenants = counted(status.tenants, "tenant");
    let rules = match status.digest {
        Some(digest) => format!("version {}, {tenants}, {digest}", status.version),
        None => "none".into(),
    };
    lines.push(row("rules", rules));
    lines.extend(status.fleet.iter().flat_map(fleet_lines));
    lines.extend(gate_lines(status));
    lines.extend(last_apply_lines(status));
    lines.extend(status.pools.iter().flat_map(pool_lines));
    for listener in &status.listeners {
        let text = format!("{} {}", listener.protocol, listener.address);
        lines.push(row("listener", text));
    }
    lines
}

pub fn pool_lines(pool: &PoolStatus) -> Vec<String> {
    health_lines("pool", pool)
}

pub fn health_lines(label: &str, pool: &PoolStatus) -> Vec<String> {
    let mut text = format!("{}: {}", pool.name, pool.state);
    if let Some(reason) = &pool.reason {
        text += &format!(": {reason}");
    } else if pool.degraded {
        text += ", but DEGRADED";
    }
    if !pool.required {
        text += " (not required)";
    }
    let mut lines = vec![row(label, text)];
    lines.extend(pool.backends.iter().flat_map(backend_lines));
    lines
}

fn backend_lines(backend: &BackendStatus) -> Vec<String> {
    let connections = counted(backend.connections as usize, "connection");
    let name = backend.egress.describe(backend.address);
    let traffic = traffic_text(&backend.traffic);
    let text = format!("  {name}  {}, {connections}, {traffic}", backend.state);
    let mut lines = vec![row("", text)];
    if let Some(set_aside) = &backend.set_aside {
        lines[0] += &set_aside_text(set_aside);
    }
    for found in &backend.loops {
        lines.push(row("", format!("    {found}")));
    }
    lines
}

fn traffic_text(traffic: &BackendTraffic) -> String {
    if traffic.queries == 0 {
        return "no queries".into();
    }
    let rate = traffic.queries as f64 / traffic.seconds;
    let failed = 100.0 * traffic.failures as f64 / traffic.queries as f64;
    let latency = match traffic.mean_micros {
        Some(micros) => format!("{:.1} ms", micros as f64 / 1000.0),
        None => "no replies".into(),
    };
    format!("{rate:.1}/s, {failed:.1}% failed, {latency}")
}

fn set_aside_text(set_aside: &SetAside) -> String {
    let tenants = if set_aside.all_tenants {
        "all tenants".into()
    } else {
        counted(set_aside.tenants, "tenant")
    };
    let why = match set_aside.reason {
        Fault::Errors => "it fails queries that another backend answers",
        Fault::Slow => "it is much slower than another backend",
    };
    format!("; SET ASIDE for {tenants}: {why}")
}

fn fleet_lines(member: &FleetMember) -> Vec<String> {
    let mut text = format!("{}, as node {}", member.name, member.node);
    if member.canary {
        text += ", a canary";
    }
    if !member.connected {
        text += "; NOT CONNECTED";
    }
    if let Some(version) = member.version.filter(|_| member.behind) {
        text += &format!("; BEHIND version {version}");
    }
    let mut lines = vec![row("fleet", text)];
    for error in &member.errors {
        lines.extend(error.to_string().lines().map(|line| row("", line)));
    }
    lines
}

fn gate_lines(status: &Status) -> Vec<String> {
    let mut lines = Vec::new();
    for gate in &status.gates {
        let by = match gate.version {
            Some(version) => format!("by the failed apply of version {version}"),
            None => "by hand".into(),
        };
        let withdrawal = &gate.withdrawal;
        let text = format!("{}: {}, {by}", withdrawal.tenant, withdrawal.access);
        lines.push(row("gate", text));
    }
    if !status.gates.is_empty() {
        lines.push(row("", HOW_TO_UNGATE));
    }
    if !status.durable {
        lines.push(NOT_ON_DISK.into());
    }
    lines
}

fn last_apply_lines(status: &Status) -> Vec<String> {
    let Some(last) = &status.last_apply else {
        return Vec::new();
    };
    let mut lines = apply_lines("last apply", last);
    if status.retrying {
        lines[0] += "; retrying";
    }
    if let Some(failed) = &status.failed_rule_set
        && (&failed.at, &failed.source) != (&last.at, &last.source)
    {
        lines.extend(apply_lines("whole set", failed));
    }
    lines
}

fn apply_lines(label: &str, apply: &LastApply) -> Vec<String> {
    let text = format!("{} at {}, from {}", apply.outcome, apply.at, apply.source);
    let mut lines = vec![row(label, text)];
    for error in &apply.errors {
        lines.extend(error.to_string().lines().map(|line| row("", line)));
    }
    lines
}
