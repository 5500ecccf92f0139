//! Turns arguments between tags into JSON as they stream. Only the tool's schema tells the string `1` from the number.

use super::literal::{Literal, escape};
use crate::StopStrings;
use crate::reply::{
    formats::around_value,
    pattern::{Controls, Match, Pattern, is_space},
    tools::Tool,
    variants::{Budget, type_of},
};
use serde_json::Value;
use std::mem;

#[derive(Clone)]
pub(super) struct Tagged {
    /// What comes before a string, and before another value. Most formats have one for both.
    heads: [Pattern; 2],
    end: StopStrings,
    is_framed: bool,
    count: usize,
    open: Option<Open>,
    pub(super) is_done: bool,
}

/// An argument that has not ended.
#[derive(Clone)]
struct Open {
    end: StopStrings,
    expects_frame: bool,
    /// None for a string, which streams. Otherwise its types, and its text so far.
    held: Option<(Vec<String>, String)>,
}

impl Tagged {
    pub(super) fn new(patterns: [&str; 2], is_framed: bool, controls: &Controls) -> Self {
        let tail = controls.hide(around_value(patterns[0]).1);
        let ends = is_framed.then(|| format!("\n{tail}")).into_iter().chain([tail]);
        let heads = patterns.map(|pattern| controls.pattern(&[around_value(pattern).0]));
        let end = StopStrings::new(ends).expect("each argument has an end");
        Self { heads, end, is_framed, count: 0, open: None, is_done: false }
    }

    /// Reads as far as it can, and gives the rest.
    pub(super) fn read<'a>(&mut self, mut text: &'a str, tool: Option<&Tool>, json: &mut String) -> &'a str {
        while let Some(c) = text.chars().next().filter(|_| !self.is_done) {
            if self.open.is_some() || is_space(c) {
                self.value(&text[..c.len_utf8()], json);
                text = &text[c.len_utf8()..];
                continue;
            }
            let found = self.heads.each_ref().map(|head| head.find(text));
            let (key, types);
            (key, text, types) = match found {
                [Match::Yes { word, rest }, Match::Yes { .. }] => {
                    (word, rest, tool.map_or(Vec::new(), |tool| tool.types(word)))
                }
                [Match::Yes { word, rest }, _] => (word, rest, vec!["string".into()]),
                [_, Match::Yes { word, rest }] => (word, rest, Vec::new()),
                [Match::Maybe, _] | [_, Match::Maybe] => break,
                [Match::No, Match::No] => {
                    *json += if self.count == 0 { "{}" } else { "}" };
                    self.is_done = true;
                    break;
                }
            };
            let is_string = !types.is_empty() && types.iter().all(|own| own == "string");
            *json += if self.count == 0 { "{" } else { ", " };
            *json += &format!("{}: {}", Value::from(key), if is_string { "\"" } else { "" });
            let held = (!is_string).then_some((types, String::new()));
            (self.open, self.count) =
                (Some(Open { end: self.end.clone(), expects_frame: self.is_framed, held }), self.count + 1);
        }
        text
    }

    fn value(&mut self, letter: &str, json: &mut String) {
        let Some(open) = &mut self.open else { return };
        if mem::take(&mut open.expects_frame) && letter == "\n" {
            return;
        }
        let piece = open.end.push(letter);
        match &mut open.held {
            None => escape(&piece, json),
            Some((_, text)) => *text += &piece,
        }
        let Some(end) = open.end.found() else { return };
        match &mut open.held {
            None => json.push('"'),
            Some((types, text)) if ends_in_string(text, types) => {
                *text += end;
                return open.end = self.end.clone();
            }
            Some((types, text)) => *json += &typed(text, types).to_string(),
        }
        self.open = None;
    }
}

/// The closing tag is only text within a string of an array or an object.
fn ends_in_string(text: &str, types: &[String]) -> bool {
    let mut literal = Literal::default();
    literal.read(text, &mut String::new());
    literal.is_in_string() && (types.is_empty() || types.iter().any(|own| own == "array" || own == "object"))
}

/// Text is a string, unless it spells another value and the schema does not prefer the string.
fn typed(text: &str, types: &[String]) -> Value {
    let allows = |kind: &str| types.iter().any(|own| own == kind || own == "number" && kind == "integer");
    let value =
        Literal::parse(text).filter(|value| !value.is_string() && (allows(type_of(value)) || !allows("string")));
    value.unwrap_or_else(|| text.into())
}

impl Tool {
    /// The types that the schema allows an argument.
    fn types(&self, key: &str) -> Vec<String> {
        let variants = |schema: &Value| self.variants(schema, &mut Budget::default()).unwrap_or_default();
        let of_key = |object: Value| variants(object["properties"].get(key).unwrap_or(&object["additionalProperties"]));
        let all = variants(&self.parameters).into_iter().flat_map(of_key);
        all.filter_map(|variant| variant["type"].as_str().map(String::from)).collect()
    }
}
