//! Reads a scenario into steps: `DIRECTIVE ARGUMENTS [=> ARGUMENTS]`, and the indented lines below.

use std::collections::VecDeque;
use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

pub type Result<T = ()> = std::result::Result<T, String>;

pub struct Step {
    /// How many steps come before it.
    pub index: usize,
    pub line: usize,
    /// Its first word is the directive.
    pub left: Arguments,
    /// What follows `=>`.
    pub right: Arguments,
    pub body: Vec<String>,
}

impl Step {
    /// Fails if the directive left any part of the step unread.
    pub fn finish(&self) -> Result {
        self.left.finish()?;
        self.right.finish()?;
        match self.body.first() {
            Some(line) => Err(format!("the indented line {line:?} has no meaning here")),
            None => Ok(()),
        }
    }

    pub fn take_body(&mut self) -> Vec<String> {
        std::mem::take(&mut self.body)
    }
}

/// Fails with the number of the line that is wrong.
pub fn steps(text: &str) -> std::result::Result<Vec<Step>, (usize, String)> {
    let mut steps: Vec<Step> = Vec::new();
    for (line, text) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
        let content = text.trim();
        if content.is_empty() || content.starts_with('#') {
            continue;
        }
        if !text.starts_with(char::is_whitespace) {
            steps.push(step(steps.len(), line, content).map_err(|why| (line, why))?);
        } else if let Some(step) = steps.last_mut() {
            step.body.push(content.into());
        } else {
            return Err((line, "an indented line needs a directive above it".into()));
        }
    }
    Ok(steps)
}

fn step(index: usize, line: usize, text: &str) -> Result<Step> {
    let (left, right) = match text.split_once("=>") {
        Some((_, "")) => return Err("nothing follows =>".into()),
        Some(sides) => sides,
        None => (text, ""),
    };
    Ok(Step {
        index,
        line,
        left: left.parse()?,
        right: right.parse()?,
        body: Vec::new(),
    })
}

/// Plain words, and `KEY=VALUE` pairs. Reading one takes it out, so what is left was not
/// understood.
pub struct Arguments {
    words: VecDeque<String>,
    pairs: Vec<(String, String)>,
}

impl FromStr for Arguments {
    type Err = String;

    fn from_str(text: &str) -> Result<Self> {
        if text.matches('"').count() % 2 == 1 {
            return Err("a quotation mark is not closed".into());
        }
        let mut is_quoted = false;
        let tokens = text.split(|character: char| {
            is_quoted ^= character == '"';
            character.is_whitespace() && !is_quoted
        });
        let mut arguments = Self {
            words: VecDeque::new(),
            pairs: Vec::new(),
        };
        for token in tokens.filter(|token| !token.is_empty()) {
            match token.split_once('=') {
                Some((key, value)) => arguments.pairs.push((key.into(), value.replace('"', ""))),
                None => arguments.words.push_back(token.into()),
            }
        }
        Ok(arguments)
    }
}

impl Arguments {
    pub fn is_empty(&self) -> bool {
        self.words.is_empty() && self.pairs.is_empty()
    }

    pub fn optional_word(&mut self) -> Option<String> {
        self.words.pop_front()
    }

    pub fn word(&mut self, what: &str) -> Result<String> {
        self.optional_word()
            .ok_or_else(|| format!("{what} is missing"))
    }

    pub fn text(&mut self, key: &str) -> Option<String> {
        let at = self.pairs.iter().position(|(known, _)| known == key)?;
        Some(self.pairs.remove(at).1)
    }

    pub fn read<T>(&mut self, key: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
        self.text(key).map(|text| parse(&text)).transpose()
    }

    pub fn value<T: FromStr<Err: Display>>(&mut self, key: &str) -> Result<Option<T>> {
        self.read(key, parse)
    }

    /// Whether `KEY=yes` is there.
    pub fn is_yes(&mut self, key: &str) -> Result<bool> {
        let answer = self.read(key, |text| choice(text, &[("yes", true), ("no", false)]))?;
        Ok(answer.unwrap_or(false))
    }

    /// The items of `KEY=A,B,C`. The value `none` is an empty list.
    pub fn list(&mut self, key: &str) -> Option<Vec<String>> {
        let text = self.text(key)?;
        let items = text.split(',').filter(|item| *item != "none");
        Some(items.map(String::from).collect())
    }

    pub fn take_pairs(&mut self) -> Vec<(String, String)> {
        std::mem::take(&mut self.pairs)
    }

    fn finish(&self) -> Result {
        let key = self.pairs.first().map(|(key, _)| key);
        match self.words.front().or(key) {
            Some(unread) => Err(format!("{unread:?} has no meaning here")),
            None => Ok(()),
        }
    }
}

pub fn parse<T: FromStr<Err: Display>>(text: &str) -> Result<T> {
    text.parse().map_err(|error| format!("{text:?}: {error}"))
}

pub fn choice<T: Clone>(word: &str, choices: &[(&str, T)]) -> Result<T> {
    match choices.iter().find(|(known, _)| *known == word) {
        Some((_, value)) => Ok(value.clone()),
        None => Err(unknown(word, choices.iter().map(|(known, _)| *known))),
    }
}

pub fn unknown<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let hint = namegate_core::diagnostic::suggest(word, known);
    format!("{word:?} is not known here; {hint}")
}

/// A whole number of `ms`, `s`, `m` or `h`.
pub fn duration(text: &str) -> Result<Duration> {
    for (unit, millis) in [("ms", 1), ("s", 1000), ("m", 60_000), ("h", 3_600_000)] {
        if let Some(Ok(count)) = text.strip_suffix(unit).map(str::parse::<u64>) {
            return Ok(Duration::from_millis(count * millis));
        }
    }
    Err(format!(
        "{text:?} is not a span of time; write it like 900ms, 5s, 2m or 1h"
    ))
}

pub fn bytes(text: &str) -> Result<Vec<u8>> {
    hex::decode(text.replace(' ', "")).map_err(|error| format!("{text:?} is not hex: {error}"))
}
