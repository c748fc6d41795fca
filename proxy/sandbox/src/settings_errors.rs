//! Reads what a policy's `configure` says is wrong with its settings.

use namegate_core::diagnostic::{ParseError, printable};

const MAX_MISTAKES: usize = 200;

#[derive(Clone, Debug)]
pub struct SettingsMistake {
    /// Like `settings.rules[2].pool`. Just `settings` if the policy named no place.
    pub path: String,
    pub error: ParseError,
}

/// By the contract, that is "CAUSE; FIX", only a cause, or several lines that each have a place
/// before that.
pub(crate) fn parse(message: &str) -> Vec<SettingsMistake> {
    let lines = message.lines().take(MAX_MISTAKES);
    match lines.map(with_place).collect::<Option<Vec<_>>>() {
        Some(mistakes) if !mistakes.is_empty() => mistakes,
        _ => vec![SettingsMistake {
            path: "settings".into(),
            error: split("it refuses its settings", message),
        }],
    }
}

fn with_place(line: &str) -> Option<SettingsMistake> {
    let (path, message) = line.split_once(": ")?;
    let rest = path.strip_prefix("settings")?;
    (rest.is_empty() || rest.starts_with('.')).then(|| SettingsMistake {
        path: path.into(),
        error: split(path, message),
    })
}

/// A cause may quote the user's text, and so hold "; " too. The last one starts the fix.
fn split(subject: &str, message: &str) -> ParseError {
    let (cause, fix) = message
        .rsplit_once("; ")
        .unwrap_or((message, "correct its `settings`"));
    ParseError::new(printable(&format!("{subject}: {cause}")), printable(fix))
}
