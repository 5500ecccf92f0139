//! Turns a value into JSON as it streams. It may be written in JSON, in Python, or with bare keys and marked strings.

use crate::reply::pattern::{is_space, is_stand_in};
use serde_json::Value;
use std::mem;

#[derive(Clone, Default)]
pub(super) struct Literal {
    /// Stands around strings that have no escapes, if the format has those.
    mark: Option<String>,
    /// The brackets that are open. An outermost `(` holds keyword arguments.
    open: Vec<char>,
    /// What ends the string that is open.
    quote: Option<String>,
    /// A bare key, number or constant that has not ended.
    word: String,
    expects_key: bool,
    pub(super) is_done: bool,
}

impl Literal {
    pub(super) fn new(mark: Option<String>) -> Self {
        Self { mark, ..Self::default() }
    }

    /// The value, if that is all that a text holds.
    pub(super) fn parse(text: &str) -> Option<Value> {
        let (mut literal, mut json, text) = (Self::default(), String::new(), format!("{text} "));
        let is_all = literal.read(&text, &mut json).trim().is_empty();
        serde_json::from_str(&json).ok().filter(|_| is_all)
    }

    pub(super) fn is_in_string(&self) -> bool {
        self.quote.is_some() && !self.open.is_empty()
    }

    /// Reads as far as it can, and gives the rest.
    pub(super) fn read<'a>(&mut self, mut text: &'a str, json: &mut String) -> &'a str {
        while let Some(c) = text.chars().next().filter(|_| !self.is_done) {
            let rest = if self.quote.is_some() { self.within(text, c, json) } else { self.between(text, c, json) };
            let Some(rest) = rest else { break };
            text = rest;
        }
        text
    }

    /// A step in a string. None if more text must come first.
    fn within<'a>(&mut self, text: &'a str, c: char, json: &mut String) -> Option<&'a str> {
        let (quote, after) = (self.quote.as_deref()?, &text[c.len_utf8()..]);
        if let Some(rest) = text.strip_prefix(quote) {
            (self.quote, self.is_done) = (None, self.open.is_empty());
            json.push('"');
            return Some(rest);
        }
        if quote.starts_with(text) {
            return None;
        }
        if c != '\\' || self.quote == self.mark {
            escape(&text[..c.len_utf8()], json);
            return Some(after);
        }
        match after.chars().next()? {
            '\'' => json.push('\''),
            'x' => json.push_str("\\u00"),
            '"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' | 'u' => json.push_str(&text[..2]),
            _ => {
                json.push_str("\\\\");
                return Some(after);
            }
        }
        Some(&text[2..])
    }

    /// A step outside strings.
    fn between<'a>(&mut self, text: &'a str, c: char, json: &mut String) -> Option<&'a str> {
        let (after, assigns) = (&text[c.len_utf8()..], if self.open == ['('] { '=' } else { ':' });
        if !self.word.is_empty() {
            let ends =
                if self.expects_key { c == assigns } else { is_space(c) || is_stand_in(c) || ",]})".contains(c) };
            if ends {
                self.end_word(json);
                return Some(text);
            }
            self.word.push(c);
            return Some(after);
        }
        for quote in self.mark.as_deref().into_iter().chain(["\"", "'"]) {
            if let Some(rest) = text.strip_prefix(quote) {
                (self.quote, self.expects_key) = (Some(quote.into()), false);
                json.push('"');
                return Some(rest);
            }
            if quote.starts_with(text) {
                return None;
            }
        }
        let in_object = self.open == ['('] || self.open.last() == Some(&'{');
        match c {
            '{' | '[' | '(' => {
                self.expects_key = c == '{' || c == '(' && self.open.is_empty();
                self.open.push(c);
                json.push(if self.expects_key { '{' } else { '[' });
            }
            '}' | ']' | ')' => {
                json.extend(self.open.pop().map(|_| if in_object { '}' } else { ']' }));
                (self.expects_key, self.is_done) = (false, self.open.is_empty());
            }
            ',' => {
                self.expects_key = in_object;
                json.push(c);
            }
            _ if c == assigns => json.push(':'),
            _ if is_space(c) => json.extend(self.open.first().map(|_| c)),
            _ if is_stand_in(c) => {}
            _ => self.word.push(c),
        }
        Some(after)
    }

    fn end_word(&mut self, json: &mut String) {
        let (word, is_key) = (mem::take(&mut self.word), mem::take(&mut self.expects_key));
        let is_number = word.starts_with(|c: char| c == '-' || c.is_ascii_digit());
        match &*word {
            "true" | "True" if !is_key => json.push_str("true"),
            "false" | "False" if !is_key => json.push_str("false"),
            "null" | "None" if !is_key => json.push_str("null"),
            _ if is_number && !is_key && serde_json::from_str::<serde::de::IgnoredAny>(&word).is_ok() => *json += &word,
            _ => *json += &Value::from(word.trim_end()).to_string(),
        }
        self.is_done = self.open.is_empty();
    }
}

/// Adds text to a string of JSON.
pub(super) fn escape(text: &str, json: &mut String) {
    let quoted = Value::from(text.replace(is_stand_in, "")).to_string();
    json.push_str(&quoted[1..quoted.len() - 1]);
}
