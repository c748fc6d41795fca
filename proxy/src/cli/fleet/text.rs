//! A fleet's state, as text. Nodes write their own reports, so all of it is made printable.

use namegate_core::diagnostic::printable;
use namegate_core::keyword::Keyword;

use super::super::output::counted;
use crate::fleet::{FleetStatus, NodeState, NodeStatus, Published};

const HEADINGS: [&str; 7] = [
    "NODE", "STATE", "VERSION", "DIGEST", "READY", "SEEN", "NOTE",
];

pub fn status_lines(status: &FleetStatus) -> Vec<String> {
    let mut lines = vec![format!("fleet {}: {}", status.fleet, rules_text(status))];
    if let Some(canary) = &status.canary {
        let nodes = printable(&canary.nodes.join(", "));
        lines.push(format!(
            "canary on {nodes}: version {}, {}",
            canary.version, canary.digest
        ));
    }
    lines.extend(table(status.nodes.iter().collect()));
    lines.push(tally(&status.nodes));
    lines
}

pub fn published_lines(report: &Published, has_waited: bool) -> Vec<String> {
    let mut lines: Vec<String> = report.changes.iter().map(ToString::to_string).collect();
    if report.more_changes > 0 {
        lines.push(format!("{:>9}  and {} more", "", report.more_changes));
    }
    let outcome = report.outcome;
    let rules = rules_text(&report.status);
    lines.push(if report.dry_run {
        format!("dry run: it would be {outcome}, and the fleet would have {rules}")
    } else if outcome.is_success() {
        format!("{outcome}: {rules}")
    } else {
        format!("{outcome}: the fleet has {rules}")
    });
    let was_published = report.is_incomplete || (outcome.is_success() && !report.dry_run);
    if was_published && has_waited {
        let nodes = &report.status.nodes;
        let others = nodes.iter().filter(|it| it.state != NodeState::Serving);
        lines.extend(table(others.collect()));
        lines.push(tally(nodes));
    } else if was_published && outcome.is_success() {
        lines.push("no node was waited for; see `namegate fleet status`".into());
    }
    lines
}

fn rules_text(status: &FleetStatus) -> String {
    match status.digest {
        Some(digest) => format!("version {}, {digest}", status.version),
        None => "no rule set".into(),
    }
}

fn tally(nodes: &[NodeStatus]) -> String {
    if nodes.is_empty() {
        return "no node has reported".into();
    }
    let mut parts = Vec::new();
    for state in NodeState::ALL.iter().rev() {
        let count = nodes.iter().filter(|it| it.state == *state).count();
        if count > 0 {
            parts.push(format!("{count} {state}"));
        }
    }
    format!("{}: {}", counted(nodes.len(), "node"), parts.join(", "))
}

/// The nodes that need a look come first, with their state in capitals.
fn table(mut nodes: Vec<&NodeStatus>) -> Vec<String> {
    if nodes.is_empty() {
        return Vec::new();
    }
    nodes.sort_by_key(|it| (it.state, it.errors.is_empty(), &it.node));
    let mut rows = vec![HEADINGS.map(String::from)];
    rows.extend(nodes.into_iter().map(cells));
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..HEADINGS.len()).map(width).collect();
    let line = |row: &[String; 7]| {
        let padded = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell:width$}  "));
        padded.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

fn cells(node: &NodeStatus) -> [String; 7] {
    let state = match node.state {
        NodeState::Serving => node.state.to_string(),
        other => other.as_str().to_uppercase(),
    };
    let error = node
        .errors
        .first()
        .map(|it| format!("{}: {}", it.file, it.cause));
    let canary = node.canary.then(|| "canary".to_owned());
    let why = error.or_else(|| node.reasons.first().cloned());
    let notes: Vec<String> = canary.into_iter().chain(why).collect();
    [
        printable(&node.node),
        state,
        node.version.to_string(),
        node.digest.map_or("-".into(), |it| it.hex()[..12].into()),
        if node.ready { "yes" } else { "NO" }.into(),
        format!("{} s", node.age_seconds),
        printable(&notes.join("; ")),
    ]
}
