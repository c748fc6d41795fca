//! `namegate history`, as text.

use namegate_core::diagnostic::printable;
use namegate_core::state::HistoryEntry;

use super::output::{counted, row};
use crate::api::History;

const MAX_SHOWN_CHANGES: usize = 10;

pub fn history_lines(history: &History) -> Vec<String> {
    if history.changes.is_empty() {
        return vec!["no change is recorded".into()];
    }
    let entries = history.changes.iter().map(|entry| {
        let is_kept = entry.digest.is_some_and(|it| history.kept.contains(&it));
        entry_lines(entry, is_kept).join("\n")
    });
    vec![entries.collect::<Vec<_>>().join("\n\n")]
}

fn entry_lines(entry: &HistoryEntry, is_kept: bool) -> Vec<String> {
    let HistoryEntry {
        time,
        outcome,
        source,
        version,
        ..
    } = entry;
    let actor = printable(&entry.actor);
    let mut lines = vec![format!("{time}  {outcome}: {source}, by {actor}")];
    lines.extend((entry.reason.iter()).map(|reason| row("  reason", printable(reason))));
    if let Some(digest) = entry.digest {
        let kept = if is_kept { " (kept)" } else { "" };
        lines.push(row(
            "  served",
            format_args!("version {version}, {digest}{kept}"),
        ));
    }
    lines.extend(
        entry
            .errors
            .iter()
            .map(|error| row("  error", &error.cause)),
    );
    let shown = &entry.changes[..entry.changes.len().min(MAX_SHOWN_CHANGES)];
    lines.extend(shown.iter().map(|change| printable(&change.to_string())));
    let more = entry.changes.len() - shown.len() + entry.more_changes;
    if more > 0 {
        let tenants = counted(entry.withdraws_from, "tenant");
        lines.push(row(
            "",
            format_args!("and {more} more; it withdraws from {tenants}"),
        ));
    }
    lines
}
