//! The parser's place among the tokens, and its limit on nesting.

use super::lexer::Token;
use crate::{Error, Result};

/// How deep statements and brackets may nest. Python's own limits stop Jinja earlier.
const DEEPEST_NESTING: usize = 100;

pub(super) struct Parser<'s> {
    pub(super) tokens: Vec<(Token<'s>, usize)>,
    pub(super) at: usize,
    pub(super) depth: usize,
    /// Whether `break` and `continue` have a loop to act on.
    pub(super) is_in_loop: bool,
}

impl<'s> Parser<'s> {
    pub(super) fn ahead(&self, count: usize) -> &Token<'s> {
        self.tokens.get(self.at + count).map_or(&Token::End, |(token, _)| token)
    }

    pub(super) fn line(&self) -> usize {
        self.tokens[self.at.min(self.tokens.len() - 1)].1
    }

    /// The spelling of the next token, if it is a symbol or a name.
    pub(super) fn word(&self) -> &'s str {
        match *self.ahead(0) {
            Token::Symbol(word) => word,
            Token::Name(word) => word,
            _ => "",
        }
    }

    pub(super) fn eat(&mut self, word: &str) -> bool {
        let is_there = self.word() == word;
        self.at += usize::from(is_there);
        is_there
    }

    pub(super) fn expect(&mut self, word: &str) -> Result<()> {
        if self.eat(word) { Ok(()) } else { Err(self.expected(&format!("`{word}`"))) }
    }

    pub(super) fn name(&mut self) -> Result<String> {
        let Token::Name(name) = *self.ahead(0) else { return Err(self.expected("a name")) };
        self.at += 1;
        Ok(name.into())
    }

    pub(super) fn expected(&self, what: &str) -> Error {
        let found = match self.ahead(0) {
            Token::Symbol(_) | Token::Name(_) => &format!("`{}`", self.word()),
            Token::Text(_) | Token::Str(_) => "text",
            Token::Int(_) | Token::Float(_) => "a number",
            Token::End => "the end",
        };
        Error::new(format!("syntax error: expected {what}, and found {found}"))
    }

    /// Items between commas, and the closing word. A comma may follow the last.
    pub(super) fn list<T>(&mut self, closing: &str, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(closing) {
            items.push(item(self)?);
            if !self.eat(",") {
                self.expect(closing)?;
                break;
            }
        }
        items.shrink_to_fit();
        Ok(items)
    }

    pub(super) fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == DEEPEST_NESTING {
            fail!("it nests deeper than the limit of {DEEPEST_NESTING} levels");
        }
        self.depth += 1;
        let parsed = parse(self);
        self.depth -= 1;
        parsed
    }
}
