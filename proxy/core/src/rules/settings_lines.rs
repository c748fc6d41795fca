//! Where each of a policy's settings was written, so that a mistake in one can be shown there.

use crate::document::{Node, Value};

/// Holds only the values that are not on the line of what holds them, each by the hash of its path.
/// Like a [`Line`](super::Line), it is no part of what was written, so all are equal.
#[derive(Clone, Debug, Default)]
pub struct SettingsLines(Box<[(u64, u32)]>);

impl SettingsLines {
    pub(super) fn of(settings: &Node<'_>, line_of: &dyn Fn(&Node<'_>) -> u32) -> Self {
        let mut lines = Vec::new();
        let path = extend(0, "settings");
        gather(settings, path, line_of(settings), line_of, &mut lines);
        Self(lines.into())
    }

    /// `path` is like `settings.rules[2].suffix`. Gives nothing for the line of `settings` itself.
    pub fn find(&self, path: &str) -> Option<u32> {
        let ends = path.rmatch_indices(['.', '[']).map(|(at, _)| at);
        [path.len()].into_iter().chain(ends).find_map(|end| {
            let wanted = extend(0, &path[..end]);
            let found = self.0.iter().find(|(path, _)| *path == wanted);
            found.map(|(_, line)| *line)
        })
    }
}

impl PartialEq for SettingsLines {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

fn gather(
    node: &Node<'_>,
    path: u64,
    line: u32,
    line_of: &dyn Fn(&Node<'_>) -> u32,
    lines: &mut Vec<(u64, u32)>,
) {
    let (Value::Array(children) | Value::Table(children)) = &node.value else {
        return;
    };
    for (index, child) in children.iter().enumerate() {
        let own_path = match node.value {
            Value::Array(_) => extend(path, &format!("[{index}]")),
            _ => extend(extend(path, "."), &child.key),
        };
        let own_line = line_of(child);
        if own_line != line {
            lines.push((own_path, own_line));
        }
        gather(child, own_path, own_line, line_of, lines);
    }
}

/// A step of FNV-1a for each byte.
fn extend(hash: u64, text: &str) -> u64 {
    text.bytes().fold(hash, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}
