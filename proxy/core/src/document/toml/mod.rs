//! Parses TOML into the document tree, a token at a time.
//!
//! The `toml` crate first collects every token and event, which takes up to 100 times the size of
//! the text, even if its first line is wrong. This uses that crate's lexer and decoders, and a test
//! holds the two to the same results.

mod tables;

use std::borrow::Cow;

use toml_parser::decoder::ScalarKind;
use toml_parser::lexer::{Lexer, Token, TokenKind};
use toml_parser::{Raw, Source, Span};

use self::tables::{Key, OpenTable};
use super::budget::{Budget, TooLarge};
use super::{MAX_NESTING, Node, Value};

/// What is wrong, and its offset in the text.
pub(super) struct Mistake {
    pub at: u32,
    pub kind: MistakeKind,
}

pub(super) enum MistakeKind {
    Syntax(String),
    DuplicateKey,
    TooDeep,
    NumberOutOfRange,
    TooLarge(TooLarge),
}

impl MistakeKind {
    fn at(self, at: u32) -> Mistake {
        Mistake { at, kind: self }
    }
}

pub(super) fn parse<'a>(text: &'a str, budget: &Budget) -> Result<Node<'a>, Mistake> {
    let mut lexer = Source::new(text).lex();
    let mut parser = Parser {
        text,
        token: lexer.next().expect("every text has an end"),
        lexer,
        budget,
    };
    Ok(Node {
        key: "".into(),
        at: 0,
        value: parser.document()?,
    })
}

struct Parser<'a, 'b> {
    text: &'a str,
    lexer: Lexer<'a>,
    /// The first one that has not been taken.
    token: Token,
    budget: &'b Budget,
}

impl<'a> Parser<'a, '_> {
    fn document(&mut self) -> Result<Value<'a>, Mistake> {
        let mut root = OpenTable::new(0);
        let mut section = Vec::new();
        loop {
            self.skip_lines()?;
            let at = self.offset();
            if self.token.kind() == TokenKind::Eof {
                return Ok(root.close());
            } else if self.take(TokenKind::LeftSquareBracket) {
                let is_array = self.take(TokenKind::LeftSquareBracket);
                let key = self.key()?;
                self.expect(TokenKind::RightSquareBracket, "`]`")?;
                if is_array {
                    self.expect(TokenKind::RightSquareBracket, "`]]`")?;
                }
                section = root.open_section(key, at, is_array, self.budget)?;
            } else {
                let key = self.key()?;
                self.expect(TokenKind::Equals, "`=`")?;
                self.take(TokenKind::Whitespace);
                self.entry(root.section(&section), key)?;
            }
            self.take(TokenKind::Whitespace);
            let ends = [TokenKind::Comment, TokenKind::Newline, TokenKind::Eof];
            if !ends.contains(&self.token.kind()) {
                return Err(self.expected("the end of the line"));
            }
        }
    }

    /// Reads the value of `key` into `table`.
    fn entry(&mut self, table: &mut OpenTable<'a>, key: Key<'a>) -> Result<(), Mistake> {
        let (table, name) = table.place_for(key, self.budget)?;
        let node = self.value(name, table.depth() + 1)?;
        table.push(node, self.budget)
    }

    /// Takes the spaces around it too.
    fn key(&mut self) -> Result<Key<'a>, Mistake> {
        let mut parents = Vec::new();
        loop {
            self.take(TokenKind::Whitespace);
            let at = self.offset();
            if self.token.kind() != TokenKind::Atom && self.token.kind().encoding().is_none() {
                return Err(self.expected("a key"));
            }
            let mut name = Cow::Borrowed("");
            let raw = self.take_raw();
            decoded(at, |error| raw.decode_key(&mut name, error))?;
            self.take(TokenKind::Whitespace);
            if !self.take(TokenKind::Dot) {
                return Ok(Key { parents, name, at });
            } else if parents.len() == MAX_NESTING {
                return Err(MistakeKind::TooDeep.at(at));
            }
            parents.push((name, at));
        }
    }

    fn value(&mut self, key: Cow<'a, str>, depth: usize) -> Result<Node<'a>, Mistake> {
        let at = self.offset();
        let value = if depth > MAX_NESTING {
            return Err(MistakeKind::TooDeep.at(at));
        } else if self.take(TokenKind::LeftSquareBracket) {
            let mut items = Vec::new();
            self.list(TokenKind::RightSquareBracket, "`,` or `]`", |parser| {
                let item = parser.value(key.clone(), depth + 1)?;
                let pushed = parser.budget.push_item(&mut items, item);
                pushed.map_err(|why| MistakeKind::TooLarge(why).at(at))
            })?;
            items.shrink_to_fit();
            Value::Array(items)
        } else if self.take(TokenKind::LeftCurlyBracket) {
            let mut table = OpenTable::new(depth);
            self.list(TokenKind::RightCurlyBracket, "`,` or `}`", |parser| {
                let key = parser.key()?;
                parser.skip_lines()?;
                parser.expect(TokenKind::Equals, "`=`")?;
                parser.skip_lines()?;
                parser.entry(&mut table, key)
            })?;
            table.close()
        } else {
            self.scalar()?
        };
        Ok(Node { key, at, value })
    }

    /// Items with commas between them, up to and with `close`.
    fn list(
        &mut self,
        close: TokenKind,
        after_item: &str,
        mut item: impl FnMut(&mut Self) -> Result<(), Mistake>,
    ) -> Result<(), Mistake> {
        loop {
            self.skip_lines()?;
            if self.take(close) {
                return Ok(());
            }
            item(self)?;
            self.skip_lines()?;
            if !self.take(TokenKind::Comma) {
                return self.expect(close, after_item);
            }
        }
    }

    fn scalar(&mut self) -> Result<Value<'a>, Mistake> {
        let at = self.offset();
        let raw = match self.token.kind() {
            TokenKind::Atom | TokenKind::Dot => self.take_unquoted(),
            kind if kind.encoding().is_some() => self.take_raw(),
            _ => return Err(self.expected("a value")),
        };
        let mut text = Cow::Borrowed("");
        let out_of_range = || MistakeKind::NumberOutOfRange.at(at);
        let value = match decoded(at, |error| raw.decode_scalar(&mut text, error))? {
            ScalarKind::String => Value::Text(text),
            ScalarKind::Boolean(value) => Value::Bool(value),
            ScalarKind::DateTime => match text.parse::<::toml::value::Datetime>() {
                Ok(moment) => Value::Text(moment.to_string().into()),
                Err(error) => return Err(MistakeKind::Syntax(error.to_string()).at(at)),
            },
            ScalarKind::Integer(radix) => {
                let number = i64::from_str_radix(&text, radix.value());
                Value::Integer(number.map_err(|_| out_of_range())?.into())
            }
            ScalarKind::Float => match text.parse::<f64>() {
                Ok(number) if number.is_finite() => Value::Float(number),
                _ => return Err(out_of_range()),
            },
        };
        Ok(value)
    }

    /// A fraction has a dot in it, and a date may have a space.
    fn take_unquoted(&mut self) -> Raw<'a> {
        let mut span = self.token.span();
        loop {
            let next = self.token.span();
            if self.take(TokenKind::Atom) || self.take(TokenKind::Dot) {
                span = span.append(next);
            } else if !self.take(TokenKind::Whitespace) || self.token.kind() != TokenKind::Atom {
                return Raw::new_unchecked(self.text_of(span), None, span);
            }
        }
    }

    /// Skips spaces, comments and line ends.
    fn skip_lines(&mut self) -> Result<(), Mistake> {
        loop {
            let at = self.offset();
            match self.token.kind() {
                TokenKind::Whitespace => self.advance(),
                TokenKind::Comment => decoded(at, |error| self.take_raw().decode_comment(error))?,
                TokenKind::Newline => decoded(at, |error| self.take_raw().decode_newline(error))?,
                _ => return Ok(()),
            }
        }
    }

    fn take_raw(&mut self) -> Raw<'a> {
        let token = self.token;
        self.advance();
        let span = token.span();
        Raw::new_unchecked(self.text_of(span), token.kind().encoding(), span)
    }

    /// Takes the next token if it is of this kind.
    fn take(&mut self, kind: TokenKind) -> bool {
        let is_next = self.token.kind() == kind;
        if is_next {
            self.advance();
        }
        is_next
    }

    fn expect(&mut self, kind: TokenKind, what: &str) -> Result<(), Mistake> {
        if self.take(kind) {
            Ok(())
        } else {
            Err(self.expected(what))
        }
    }

    fn expected(&self, what: &str) -> Mistake {
        // The end of the text counts as its last line.
        let at = self.offset().min(self.text.len().saturating_sub(1) as u32);
        MistakeKind::Syntax(format!("expected {what}")).at(at)
    }

    fn advance(&mut self) {
        if let Some(next) = self.lexer.next() {
            self.token = next;
        }
    }

    fn offset(&self) -> u32 {
        self.token.span().start() as u32
    }

    fn text_of(&self, span: Span) -> &'a str {
        &self.text[span.start()..span.end()]
    }
}

/// Runs one of the decoders on the token at `at`.
fn decoded<T>(
    at: u32,
    decode: impl FnOnce(&mut Option<toml_parser::ParseError>) -> T,
) -> Result<T, Mistake> {
    let mut error = None;
    let result = decode(&mut error);
    match error {
        None => Ok(result),
        Some(error) => {
            let at = error.unexpected().map_or(at, |span| span.start() as u32);
            Err(MistakeKind::Syntax(error.description().into()).at(at))
        }
    }
}
