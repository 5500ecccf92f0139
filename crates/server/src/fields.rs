//! A JSON object of a request, whose errors name the field at fault. Null counts as absent.

use crate::error::{Refusal, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use std::{fmt::Display, mem, ops::RangeInclusive};
use tensorite_files::decode_text;
use tensorite_text::content_text;

#[derive(Default)]
pub(crate) struct Fields {
    /// Leads from the body to here, such as `messages[2].`.
    path: String,
    map: Map<String, Value>,
}

/// A message's content, or another field that is a text or a list of objects.
pub(crate) enum Content {
    Text(String),
    Parts(Vec<Fields>),
}

impl Fields {
    /// The parser refuses more than 128 levels.
    pub(crate) fn parse(body: &[u8]) -> Result<Self> {
        let wrong =
            |error: &dyn Display| Refusal::invalid(format!("the body is no JSON object: {:.200}", error.to_string()));
        let map =
            serde_json::from_str(&decode_text(body).map_err(|error| wrong(&error))?).map_err(|error| wrong(&error))?;
        Ok(Self { path: String::new(), map })
    }

    pub(crate) fn error(&self, name: &str, problem: impl Display) -> Refusal {
        Refusal::of_field(&format!("{}{name}", self.path), problem)
    }

    pub(crate) fn peek(&self, name: &str) -> &Value {
        self.map.get(name).unwrap_or(&Value::Null)
    }

    pub(crate) fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.map.get_mut(name).map(Value::take).unwrap_or_default();
        serde_json::from_value(value).map_err(|error| self.error(name, format!("is wrong: {:.200}", error.to_string())))
    }

    pub(crate) fn need<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| self.error(name, "is required"))
    }

    pub(crate) fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    pub(crate) fn within<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        match self.take(name)? {
            Some(value) if !range.contains(&value) => {
                Err(self.error(name, format!("must be from {} to {}, not {value}", range.start(), range.end())))
            }
            value => Ok(value),
        }
    }

    /// An absent object has no fields.
    pub(crate) fn object(&mut self, name: &str) -> Result<Self> {
        Ok(Self { map: self.take(name)?.unwrap_or_default(), path: format!("{}{name}.", self.path) })
    }

    /// An absent list is empty.
    pub(crate) fn list(&mut self, name: &str) -> Result<Vec<Self>> {
        let maps: Vec<_> = self.take(name)?.unwrap_or_default();
        let path = |index| format!("{}{name}[{index}].", self.path);
        Ok(maps.into_iter().enumerate().map(|(index, map)| Self { path: path(index), map }).collect())
    }

    pub(crate) fn content(&mut self, name: &str) -> Result<Content> {
        if self.peek(name).is_string() {
            self.need(name).map(Content::Text)
        } else {
            self.list(name).map(Content::Parts)
        }
    }

    /// Turns a content's parts of these types into parts of text.
    pub(crate) fn map_parts(&mut self, name: &str, kinds: &[&str], text: fn(Self) -> Result<String>) -> Result<()> {
        let parts = self.map.get_mut(name).and_then(Value::as_array_mut).into_iter().flatten().enumerate();
        for (index, part) in parts.filter(|(_, part)| kinds.iter().any(|kind| part["type"] == *kind)) {
            let (path, map) = (format!("{}{name}[{index}].", self.path), part.as_object_mut().map(mem::take));
            *part = json!({"text": text(Self { path, map: map.unwrap_or_default() })?});
        }
        Ok(())
    }

    /// A content that may only have text.
    pub(crate) fn text(&mut self, name: &str) -> Result<String> {
        let path = format!("{}{name}", self.path);
        content_text(&path, &self.take(name)?.unwrap_or_default()).map_err(|error| Refusal::from(error).at(&path))
    }

    pub(crate) fn unknown(&self, name: &str, found: &str, known: &str) -> Refusal {
        self.error(name, format!("is \"{found:.80}\", and this server takes only {known}"))
    }

    /// Fails for a field that would change the reply. Each comes with the JSON of a value that would not.
    pub(crate) fn refuse(&self, unsupported: &[(&str, &str)]) -> Result<()> {
        for &(name, neutral) in unsupported.iter().filter(|(name, _)| !self.peek(name).is_null()) {
            let (value, usual) = (self.peek(name), serde_json::from_str::<Value>(neutral).unwrap_or_default());
            if *value != usual && value.as_f64().is_none_or(|number| Some(number) != usual.as_f64()) {
                return Err(self.error(name, format!("is not supported: leave it out, or make it {neutral}")));
            }
        }
        Ok(())
    }

    /// The fields that were not taken.
    pub(crate) fn into_value(mut self) -> Value {
        self.map.retain(|_, value| !value.is_null());
        self.map.into()
    }
}

/// A text, or its tokens.
#[derive(Clone)]
pub(crate) enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

impl Input {
    /// Reads one, or a list of up to `most`.
    pub(crate) fn list(fields: &mut Fields, name: &str, most: usize) -> Result<Vec<Self>> {
        let value = fields.peek(name);
        let inputs = match value.get(0) {
            _ if value.is_string() => vec![Self::Text(fields.need(name)?)],
            Some(Value::String(_)) => fields.need::<Vec<_>>(name)?.into_iter().map(Self::Text).collect(),
            Some(Value::Array(_)) => fields.need::<Vec<_>>(name)?.into_iter().map(Self::Tokens).collect(),
            Some(_) => vec![Self::Tokens(fields.need(name)?)],
            None => return Err(fields.error(name, "must be a text, a list of token ids, or a list of either")),
        };
        if inputs.len() > most {
            return Err(fields.error(name, format!("has {} entries; the limit is {most}", inputs.len())));
        }
        Ok(inputs)
    }
}
