//! Metadata under one prefix, checked for range as it is read.

use std::fmt::Display;
use tensorite::gguf::{FromValue, Metadata, Value};
use tensorite::{Error, Result};

/// The largest size of anything in a model, since token ids and positions are `i32`.
pub(crate) const MAX_SIZE: usize = i32::MAX as usize;

const TOO_LARGE: usize = MAX_SIZE + 1;

/// Present when a rotation is folded into the weights, which then need their inputs rotated too.
const HADAMARD: &str = "prism.hadamard.";

pub(crate) struct Keys<'a> {
    metadata: &'a Metadata,
    prefix: &'a str,
}

impl<'a> Keys<'a> {
    pub(crate) fn new(metadata: &'a Metadata, prefix: &'a str) -> Self {
        Self { metadata, prefix }
    }

    pub(crate) fn fault(&self, key: &str, problem: impl Display) -> Error {
        Error::malformed(format!("the key {}.{key} {problem}", self.prefix))
    }

    pub(crate) fn unsupported(&self, key: &str, advice: &str) -> Error {
        let value = self.value(key).map_or("missing".into(), Value::to_string);
        Error::unsupported(format!("cannot run a model whose {}.{key} is {value}: {advice}", self.prefix))
    }

    /// Reads a key that must be there, with one of the methods below.
    pub(crate) fn required<T>(&self, key: &str, read: fn(&Self, &str) -> Result<Option<T>>) -> Result<T> {
        read(self, key)?.ok_or_else(|| self.fault(key, "is missing"))
    }

    pub(crate) fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.optional(&format!("{}.{key}", self.prefix))
    }

    pub(crate) fn value(&self, key: &str) -> Option<&'a Value> {
        self.metadata.get(&format!("{}.{key}", self.prefix))
    }

    /// A file may give a size once for each layer. They must then be equal.
    pub(crate) fn size(&self, key: &str) -> Result<Option<usize>> {
        let size = match self.value(key) {
            Some(Value::Array(sizes)) => {
                let first = sizes.get(0).filter(|first| sizes.iter().all(|size| size == *first));
                let size = first.and_then(|first| usize::from_value(&first));
                Some(size.ok_or_else(|| self.unsupported(key, "all layers must have one size"))?)
            }
            _ => self.get(key)?,
        };
        match size {
            Some(size @ (0 | TOO_LARGE..)) => {
                Err(self.fault(key, format_args!("is {size}, and must be from 1 to {MAX_SIZE}")))
            }
            size => Ok(size),
        }
    }

    /// Reads a key with one of these methods, unless it is 0, which writers use for a setting that is off.
    pub(crate) fn unless_zero<T>(&self, key: &str, read: fn(&Self, &str) -> Result<Option<T>>) -> Result<Option<T>> {
        if self.value(key).and_then(f64::from_value) == Some(0.0) { Ok(None) } else { read(self, key) }
    }

    pub(crate) fn positive(&self, key: &str) -> Result<Option<f32>> {
        self.checked(key, "finite and positive", |value: &f32| value.is_normal() && *value > 0.0)
    }

    pub(crate) fn non_negative(&self, key: &str) -> Result<Option<f32>> {
        self.checked(key, "finite and positive, or 0", |value: &f32| *value == 0.0 || value.is_normal() && *value > 0.0)
    }

    /// Fails if the file turns on what llama.cpp does for every family, and we do not.
    pub(crate) fn refuse_variants(&self) -> Result<()> {
        let is_on = |value: &Value| f64::from_value(value) != Some(0.0) && *value != Value::Bool(false);
        if let Some((key, _)) = self.metadata.iter().find(|(key, value)| key.starts_with(HADAMARD) && is_on(value)) {
            let problem = "a Hadamard rotation is folded into its weights";
            return Err(Error::unsupported(format!("cannot run a model that has the key {key}: {problem}")));
        }
        let key = "nextn_predict_layers";
        match self.unless_zero(key, Self::size)? {
            Some(_) => Err(self.unsupported(key, "layers that draft further tokens are not supported")),
            None => Ok(()),
        }
    }

    fn checked<T>(&self, key: &str, wanted: impl Display, holds: impl Fn(&T) -> bool) -> Result<Option<T>>
    where
        T: FromValue<'a> + Display,
    {
        match self.get(key)? {
            Some(value) if !holds(&value) => Err(self.fault(key, format_args!("is {value}, and must be {wanted}"))),
            value => Ok(value),
        }
    }
}
