//! Values from JSON, and to it as Python's `json.dumps` writes them.

use super::{Dict, Kind, Seq, Str, Text, Value, print::shortest, sorted};
use crate::{Result, budget::Budget};
use serde_json::Value as Json;

impl<'a> Value<'a> {
    pub(crate) fn from_json(budget: &'a Budget, json: &'a Json) -> Result<Self> {
        budget.nested(|| {
            Ok(match json {
                Json::Null => Self::None,
                Json::Bool(bool) => Self::Bool(*bool),
                Json::Number(number) => match number.as_i128() {
                    Some(int) => Self::Int(int),
                    None => Self::Float(number.as_f64().unwrap_or(f64::NAN)),
                },
                Json::String(text) => Self::Str(Str::input(text)),
                Json::Array(items) => {
                    Self::Seq(Seq::collect(budget, Kind::List, items.iter().map(|item| Self::from_json(budget, item)))?)
                }
                Json::Object(entries) => {
                    let mut dict = Dict::new(budget)?;
                    for (key, value) in entries {
                        dict.insert(Self::Str(Str::input(key)), Self::from_json(budget, value)?)?;
                    }
                    Self::Dict(dict.into())
                }
            })
        })
    }
}

pub(crate) struct JsonStyle<'a> {
    pub(crate) is_ascii: bool,
    /// Without one, everything is on one line.
    pub(crate) indent: Option<Str<'a>>,
    pub(crate) comma: Str<'a>,
    pub(crate) colon: Str<'a>,
    pub(crate) sorts_keys: bool,
}

impl<'a> JsonStyle<'a> {
    pub(crate) fn write(&self, text: &mut Text<'a>, value: &Value<'a>, level: usize) -> Result<()> {
        let budget = text.budget();
        match value {
            Value::Str(string) => self.string(text, string),
            Value::Seq(seq) if matches!(seq.kind, Kind::List | Kind::Tuple | Kind::Group) => {
                self.list(text, ["[", "]"], seq.len(), level, |text, at| self.write(text, &seq[at], level + 1))
            }
            Value::Dict(dict) => {
                let (keys, entries) = (value.items(budget)?, Vec::from_iter(dict.iter()));
                let order = if self.sorts_keys { sorted(budget, &keys, false)? } else { Vec::from_iter(0..keys.len()) };
                self.list(text, ["{", "}"], order.len(), level, |text, at| {
                    let (key, value) = entries[order[at]];
                    match key {
                        Value::Str(key) => self.string(text, key)?,
                        _ => text.put(&format!("\"{}\"", scalar(key)?))?,
                    }
                    text.add(&self.colon)?;
                    self.write(text, value, level + 1)
                })
            }
            _ => text.number(&scalar(value)?),
        }
    }

    fn list(
        &self,
        text: &mut Text<'a>,
        [opening, closing]: [&str; 2],
        len: usize,
        level: usize,
        item: impl Fn(&mut Text<'a>, usize) -> Result<()>,
    ) -> Result<()> {
        let new_line = |text: &mut Text<'a>, level| match &self.indent {
            Some(indent) if len > 0 => text.put("\n").and_then(|()| text.repeat(indent, level)),
            _ => Ok(()),
        };
        text.put(opening)?;
        for at in 0..len {
            text.repeat(&self.comma, at.min(1))?;
            new_line(text, level + 1)?;
            item(text, at)?;
        }
        new_line(text, level)?;
        text.put(closing)
    }

    fn string(&self, text: &mut Text<'a>, string: &Str<'a>) -> Result<()> {
        text.put("\"")?;
        text.add_mapped(string, |_, c, out| match c {
            '"' | '\\' | '\n' | '\r' | '\t' => out.extend(c.escape_default()),
            '\x08' => *out += "\\b",
            '\x0C' => *out += "\\f",
            _ if c < ' ' || self.is_ascii && c > '~' => {
                out.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            }
            _ => out.push(c),
        })?;
        text.put("\"")
    }
}

fn scalar(value: &Value) -> Result<String> {
    Ok(match *value {
        Value::None => "null".into(),
        Value::Bool(bool) => bool.to_string(),
        Value::Int(int) => int.to_string(),
        Value::Float(float) => shortest(float).replace("nan", "NaN").replace("inf", "Infinity"),
        _ => return Err(value.is_not("a value that JSON can hold")),
    })
}
