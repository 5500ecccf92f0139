//! The small files of a model's folder, with errors that name the file and the key.

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Number, Value};
use std::{fmt::Display, fs, path::Path};
use tensorite_base::{Error, Result};

/// The most that a file other than the weights may hold. The largest real tokenizers are an eighth of this.
pub const MAX_BYTES: u64 = 256 << 20;

/// A file's bytes, if it exists.
pub fn read_bytes(folder: &Path, name: &str) -> Result<Option<Vec<u8>>> {
    let path = folder.join(name);
    let read = || {
        let about = fs::metadata(&path)?;
        if !about.is_file() || about.len() > MAX_BYTES {
            return Err(Error::unsupported(format!("this should be a file of at most {MAX_BYTES} bytes")));
        }
        let bytes = fs::read(&path)?;
        refuse_pointer(&bytes).map(|()| bytes)
    };
    // A dangling link is a file that failed to download, not one that the model lacks.
    path.symlink_metadata().is_ok().then(read).transpose().map_err(|error: Error| error.context(name))
}

/// A file's text, if it exists.
pub fn read_text(folder: &Path, name: &str) -> Result<Option<String>> {
    let decode = |bytes: Vec<u8>| tensorite_files::decode_text(&bytes).map_err(|error| error.context(name));
    read_bytes(folder, name)?.map(decode).transpose()
}

pub fn refuse_pointer(start: &[u8]) -> Result<()> {
    if start.starts_with(b"version https://git-lfs") {
        return Err(Error::malformed("this is a Git LFS pointer, not the file itself; fetch it with `git lfs pull`"));
    }
    Ok(())
}

pub fn parse<T: DeserializeOwned>(name: &str, bytes: &[u8]) -> Result<T> {
    let text = tensorite_files::decode_text(bytes).map_err(|error| error.context(name))?;
    serde_json::from_str(&quote_non_finite(&text)).map_err(|error| {
        let problem = if error.is_data() { "" } else { " is not valid JSON" };
        Error::malformed(format!("{name}{problem}: {error}"))
    })
}

/// Python reads and writes these numbers, which JSON lacks. As strings they are an error only in a key that is used.
fn quote_non_finite(text: &str) -> String {
    let (mut quoted, mut copied, mut bytes) = (String::new(), 0, text.bytes().enumerate());
    let mut is_in_string = false;
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => drop(bytes.next()),
            b'N' | b'I' | b'-' if !is_in_string && at >= copied => {
                if let Some(word) = ["NaN", "Infinity", "-Infinity"].into_iter().find(|it| text[at..].starts_with(it)) {
                    quoted.extend([&text[copied..at], "\"", word, "\""]);
                    copied = at + word.len();
                }
            }
            _ => {}
        }
    }
    quoted + &text[copied..]
}

/// A JSON object. A key whose value is `null` counts as missing.
#[derive(Clone)]
pub struct Object {
    name: String,
    fields: Map<String, Value>,
}

impl Object {
    /// A file that does not exist has no keys.
    pub fn read(folder: &Path, name: &str) -> Result<Self> {
        let fields = read_bytes(folder, name)?.map(|bytes| parse(name, &bytes)).transpose()?;
        Ok(Self { name: name.to_owned(), fields: fields.unwrap_or_default() })
    }

    /// An object that is in no file.
    pub fn new(name: &str, fields: Map<String, Value>) -> Self {
        Self { name: name.to_owned(), fields }
    }

    pub fn optional<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let value = self.fields.get(key).filter(|value| !value.is_null());
        value.map(T::deserialize).transpose().map_err(|error| self.fault(key, format_args!("is wrong: {error}")))
    }

    pub fn require<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| self.fault(key, "is missing"))
    }

    /// Whether the key is there, even as `null`. That is not always the same as its default.
    pub fn has(&self, key: &str) -> bool {
        self.fields.contains_key(key)
    }

    /// Whether a key that is there turns something on, as Python sees it: `null`, zero and what is empty do not.
    pub fn switch(&self, key: &str) -> Option<bool> {
        self.fields.get(key).map(|value| match value {
            Value::Null => false,
            Value::Bool(on) => *on,
            Value::Number(number) => number.as_f64() != Some(0.0),
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            Value::Object(fields) => !fields.is_empty(),
        })
    }

    pub fn is_on(&self, key: &str) -> bool {
        self.switch(key) == Some(true)
    }

    /// Fails if one of these keys is on. Each comes with its advice.
    pub fn refuse(&self, keys: &[(&str, &str)]) -> Result<()> {
        keys.iter().find(|(key, _)| self.is_on(key)).map_or(Ok(()), |(key, advice)| Err(self.unsupported(key, advice)))
    }

    pub fn number(&self, key: &str) -> Result<Option<f64>> {
        Ok(self.optional::<Number>(key)?.and_then(|number| number.as_f64()))
    }

    /// A whole number that is not negative, however it is written: `8192.0` is one.
    pub fn count(&self, key: &str) -> Result<Option<u32>> {
        match self.number(key)? {
            Some(value) if f64::from(value as u32) != value => {
                Err(self.fault(key, format_args!("is {value}, and must be a whole number from 0 to {}", u32::MAX)))
            }
            value => Ok(value.map(|value| value as u32)),
        }
    }

    /// A count of at least one.
    pub fn size(&self, key: &str, default: Option<u32>) -> Result<u32> {
        match self.count(key)?.or(default) {
            None => Err(self.fault(key, "is missing")),
            Some(0) => Err(self.fault(key, "is 0")),
            Some(size) => Ok(size),
        }
    }

    /// A finite number above zero.
    pub fn positive(&self, key: &str) -> Result<Option<f32>> {
        match self.number(key)?.map(|value| value as f32) {
            Some(value) if !(value > 0.0 && value.is_finite()) => {
                Err(self.fault(key, format_args!("is {value}, and must be finite and above 0")))
            }
            value => Ok(value),
        }
    }

    /// The same, or zero.
    pub fn non_negative(&self, key: &str) -> Result<Option<f32>> {
        if self.number(key)? == Some(0.0) { Ok(Some(0.0)) } else { self.positive(key) }
    }

    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        Ok(self.optional(key)?.map(|fields| Self { name: format!("{}: {key}", self.name), fields }))
    }

    pub(crate) fn object_or_empty(&self, key: &str) -> Result<Self> {
        Ok(Self { name: format!("{}: {key}", self.name), fields: self.optional(key)?.unwrap_or_default() })
    }

    /// Gives each key that is missing its value in `defaults`, which is an object.
    pub(crate) fn complete(&mut self, defaults: Value) {
        let Value::Object(defaults) = defaults else { return };
        defaults.into_iter().for_each(|(key, value)| _ = self.fields.entry(key).or_insert(value));
    }

    /// Takes these keys from another object, where it has them.
    pub(crate) fn overrule<'k>(&mut self, other: &Self, keys: impl IntoIterator<Item = &'k str>) {
        let given = keys.into_iter().filter_map(|key| other.fields.get_key_value(key));
        self.fields.extend(given.map(|(key, value)| (key.clone(), value.clone())));
    }

    pub(crate) fn replace(&mut self, key: &str, value: impl Into<Value>) {
        self.fields.insert(key.into(), value.into());
    }

    /// Lets an older name of a key overrule it.
    pub(crate) fn rename(&mut self, old: &str, new: &str) {
        self.fields.remove(old).into_iter().for_each(|value| self.replace(new, value));
    }

    pub(crate) fn remove(&mut self, key: &str) {
        self.fields.remove(key);
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.fields.keys().map(String::as_str)
    }

    pub fn fault(&self, key: &str, problem: impl Display) -> Error {
        Error::malformed(format!("{}: {key} {problem}", self.name))
    }

    pub fn unsupported(&self, key: &str, advice: &str) -> Error {
        let value = self.fields.get(key).unwrap_or(&Value::Null).to_string();
        Error::unsupported(format!("{}: cannot convert a model whose {key} is {value:.80}; {advice}", self.name))
    }
}
