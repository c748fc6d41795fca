//! Collects the figures of all rounds, and writes them as Markdown, JSON and charts.

mod charts;
mod targets;

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::Path;

use anyhow::ensure;
use indexmap::IndexMap;
use serde::Serialize;
use serde_json::json;

#[derive(Serialize)]
pub struct Results {
    method: String,
    /// What was not installed.
    left_out: BTreeSet<&'static str>,
    rows: IndexMap<String, Row>,
}

#[derive(Serialize)]
struct Row {
    section: &'static str,
    title: String,
    /// One value for each round.
    figures: IndexMap<&'static str, Vec<f64>>,
    words: IndexMap<&'static str, Vec<&'static str>>,
}

/// One round's additions to a row. They show as progress when it is dropped.
pub struct Entry<'a> {
    row: &'a mut Row,
    progress: String,
}

impl Entry<'_> {
    pub fn add(&mut self, column: &'static str, value: f64) -> &mut Self {
        self.row.figures.entry(column).or_default().push(value);
        self.progress += &format!("  {} {column}", number(value));
        self
    }

    pub fn say(&mut self, column: &'static str, word: &'static str) -> &mut Self {
        self.row.words.entry(column).or_default().push(word);
        self.progress += &format!("  {column}: {word}");
        self
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        eprintln!("{}", self.progress);
    }
}

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    values
}

/// About three significant digits.
fn number(value: f64) -> String {
    let decimals = if value.fract() == 0.0 || value.abs() >= 100.0 {
        0
    } else {
        1 + usize::from(value.abs() < 10.0)
    };
    format!("{value:.decimals$}")
}

/// The median, with the lowest and highest where they differ.
fn spread(values: &[f64]) -> String {
    let values = sorted(values);
    let [low, median, high] = [0, values.len() / 2, values.len() - 1].map(|at| number(values[at]));
    if low == high {
        median
    } else {
        format!("{median} ({low} to {high})")
    }
}

impl Row {
    /// For words, the most frequent.
    fn cell(&self, column: &str) -> String {
        if let Some(words) = self.words.get(column) {
            let frequency = |word: &&&str| words.iter().filter(|other| other == word).count();
            return words
                .iter()
                .max_by_key(frequency)
                .copied()
                .unwrap_or_default()
                .into();
        }
        self.figures
            .get(column)
            .map(|values| spread(values))
            .unwrap_or_default()
    }
}

impl Results {
    pub fn new(method: String) -> Self {
        Self {
            method,
            left_out: BTreeSet::new(),
            rows: IndexMap::new(),
        }
    }

    pub fn leave_out(&mut self, what: &'static str) {
        self.left_out.insert(what);
    }

    pub fn row(&mut self, section: &'static str, id: &str, title: String) -> Entry<'_> {
        let new = Row {
            section,
            title,
            figures: IndexMap::new(),
            words: IndexMap::new(),
        };
        Entry {
            row: self.rows.entry(id.into()).or_insert(new),
            progress: format!("  {id:<28}"),
        }
    }

    fn rounds(&self, id: &str, column: &str) -> Option<Vec<f64>> {
        self.rows.get(id)?.figures.get(column).cloned()
    }

    fn median(&self, id: &str, column: &str) -> Option<f64> {
        self.rounds(id, column)
            .map(|values| sorted(&values)[values.len() / 2])
    }

    pub fn write(&self, directory: &Path) -> anyhow::Result<()> {
        ensure!(
            !self.rows.is_empty(),
            "nothing was measured; see the names that --only takes in docs/performance.md"
        );
        let targets = targets::judge(self);
        let mut text = String::new();
        writeln!(
            text,
            "# Benchmark results\n\nWritten by `bench/run`. {}.",
            self.method
        )?;
        writeln!(
            text,
            "Each figure is the median of the rounds, with the lowest and the highest. A target is \
             met only if every round meets it, and undecided if only the median does."
        )?;
        for what in &self.left_out {
            writeln!(
                text,
                "\n**Left out**, since it is not installed or needs root: {what}."
            )?;
        }
        writeln!(
            text,
            "\n## Targets\n\n| what | target | measured | |\n|---|---:|---:|---|"
        )?;
        for judged in &targets {
            let verdict = match (judged.is_met, judged.is_undecided) {
                (true, _) => "met",
                (_, true) => "undecided",
                _ => "**missed**",
            };
            let targets::Judged {
                what,
                target,
                rounds,
                ..
            } = judged;
            writeln!(
                text,
                "| {what} | {target} | {} | {verdict} |",
                spread(rounds)
            )?;
        }
        for section in self
            .rows
            .values()
            .map(|row| row.section)
            .collect::<indexmap::IndexSet<_>>()
        {
            let rows = || self.rows.iter().filter(|(_, row)| row.section == section);
            let columns =
                rows().flat_map(|(_, row)| row.figures.keys().chain(row.words.keys()).copied());
            let columns = Vec::from_iter(columns.collect::<indexmap::IndexSet<_>>());
            writeln!(
                text,
                "\n## {section}\n\n| case | {} |\n|---|{}",
                columns.join(" | "),
                "---:|".repeat(columns.len())
            )?;
            for (id, row) in rows() {
                let cells: Vec<String> = columns.iter().map(|column| row.cell(column)).collect();
                writeln!(text, "| {} (`{id}`) | {} |", row.title, cells.join(" | "))?;
            }
        }
        std::fs::create_dir_all(directory)?;
        std::fs::write(directory.join("results.md"), &text)?;
        let mut all = json!(self);
        all["targets"] = json!(targets);
        std::fs::write(directory.join("results.json"), format!("{all:#}\n"))?;
        charts::draw(self, directory)?;
        println!(
            "{text}\nThese tables, the JSON and the charts are in {}",
            directory.display()
        );
        Ok(())
    }
}
