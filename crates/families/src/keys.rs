//! Metadata under one prefix, checked for range as it is read.

use std::fmt::Display;
use tensorite_base::{Error, Result};
use tensorite_gguf::{FromValue, Metadata, Value};

/// The largest size of anything in a model, since token ids and positions are `i32`.
pub const MAX_SIZE: usize = i32::MAX as usize;

/// The most layers, heads, or values in a head. It is far above any real model's, and small enough that tables of this
/// length can be made, and such counts multiplied, before a tensor has vouched for them.
pub const MAX_COUNT: usize = 1 << 16;
/// Every layer is described before any tensor is looked for, so this bounds what a damaged file can cost.
pub(crate) const MAX_LAYERS: usize = 1 << 12;

/// How many of the last layers are for multi-token prediction.
pub(crate) const DRAFT_LAYERS: &str = "nextn_predict_layers";

/// Our own key, for a model that was saved without its output matrix. A file that only lacks one uses its embedding.
pub const HEADLESS: &str = "headless";

/// Present when a rotation is folded into the weights, which then need their inputs rotated too.
const HADAMARD: &str = "prism.hadamard.";

#[derive(Clone, Copy)]
pub struct Keys<'a> {
    metadata: &'a Metadata,
    prefix: &'a str,
}

impl<'a> Keys<'a> {
    pub fn new(metadata: &'a Metadata, prefix: &'a str) -> Self {
        Self { metadata, prefix }
    }

    pub fn prefix(&self) -> &'a str {
        self.prefix
    }

    pub fn fault(&self, key: &str, problem: impl Display) -> Error {
        Error::malformed(format!("the key {}.{key} {problem}", self.prefix))
    }

    pub fn unsupported(&self, key: &str, advice: &str) -> Error {
        let value = self.value(key).map_or("missing".into(), Value::to_string);
        Error::unsupported(format!("cannot run a model whose {}.{key} is {value}: {advice}", self.prefix))
    }

    /// Reads a key that must be there, with one of the methods below.
    pub fn required<T>(&self, key: &str, read: fn(&Self, &str) -> Result<Option<T>>) -> Result<T> {
        read(self, key)?.ok_or_else(|| self.fault(key, "is missing"))
    }

    pub fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.optional(&format!("{}.{key}", self.prefix))
    }

    pub fn value(&self, key: &str) -> Option<&'a Value> {
        self.metadata.get(&format!("{}.{key}", self.prefix))
    }

    /// A file may give a size once for each layer. They must then be equal.
    pub fn size(&self, key: &str) -> Result<Option<usize>> {
        let size = match self.value(key) {
            Some(Value::Array(sizes)) => {
                let first = sizes.get(0).filter(|first| sizes.iter().all(|size| size == *first));
                let size = first.and_then(|first| usize::from_value(&first));
                Some(size.ok_or_else(|| self.unsupported(key, "all layers must have one size"))?)
            }
            _ => self.get(key)?,
        };
        size.map(|size| self.within(key, size, 1, MAX_SIZE)).transpose()
    }

    /// A size of at most [`MAX_COUNT`].
    pub fn count(&self, key: &str) -> Result<Option<usize>> {
        self.size(key)?.map(|count| self.within(key, count, 1, MAX_COUNT)).transpose()
    }

    /// One layer's size, of a key that has one for each layer or one for all. It is 0 if the layer lacks the block.
    pub fn of_layer(&self, key: &str, layer: usize, most: usize) -> Result<Option<usize>> {
        let size = match self.value(key) {
            Some(Value::Array(sizes)) => {
                let size = sizes.get(layer).and_then(|size| usize::from_value(&size));
                Some(size.ok_or_else(|| self.fault(key, format_args!("has no size for layer {layer}")))?)
            }
            _ => self.get(key)?,
        };
        size.map(|size| self.within(key, size, 0, most)).transpose()
    }

    /// A flag for each of so many layers, if the key is a list.
    pub fn flags(&self, key: &str, layers: usize) -> Result<Option<Vec<bool>>> {
        let Some(Value::Array(flags)) = self.value(key) else { return Ok(None) };
        let flag = |flag| bool::from_value(&flag).or_else(|| Some(u64::from_value(&flag)? != 0));
        let flags = flags.iter().map(flag).collect::<Option<Vec<_>>>().filter(|flags| flags.len() == layers);
        flags.map(Some).ok_or_else(|| self.fault(key, format_args!("must have {layers} flags")))
    }

    /// A list of integers of any type, none of which is negative.
    pub fn numbers(&self, key: &str) -> Result<Option<Vec<u64>>> {
        let Some(value) = self.value(key) else { return Ok(None) };
        let numbers = match value {
            Value::Array(items) => items.iter().map(|item| u64::from_value(&item)).collect(),
            _ => None,
        };
        numbers.map(Some).ok_or_else(|| self.fault(key, "must be a list of whole numbers, none of them negative"))
    }

    /// Fails unless a key's value divides a count of something.
    pub fn check_divisor(&self, key: &str, divisor: usize, count: usize, of: &str) -> Result<()> {
        match divisor > 0 && count.is_multiple_of(divisor) {
            true => Ok(()),
            false => Err(self.fault(key, format_args!("is {divisor}, no divisor of {count} {of}"))),
        }
    }

    pub(crate) fn within(&self, key: &str, size: usize, least: usize, most: usize) -> Result<usize> {
        match (least..=most).contains(&size) {
            true => Ok(size),
            false => Err(self.fault(key, format_args!("is {size}, and must be from {least} to {most}"))),
        }
    }

    /// Reads a key with one of these methods, unless it is 0, which writers use for a setting that is off.
    pub fn unless_zero<T>(&self, key: &str, read: fn(&Self, &str) -> Result<Option<T>>) -> Result<Option<T>> {
        if self.value(key).and_then(f64::from_value) == Some(0.0) { Ok(None) } else { read(self, key) }
    }

    pub fn positive(&self, key: &str) -> Result<Option<f32>> {
        self.checked(key, "finite and positive", |value: &f32| value.is_normal() && *value > 0.0)
    }

    pub fn non_negative(&self, key: &str) -> Result<Option<f32>> {
        self.checked(key, "finite and positive, or 0", |value: &f32| *value == 0.0 || value.is_normal() && *value > 0.0)
    }

    /// Fails if the file turns on what llama.cpp does for every family, and we do not.
    pub fn refuse_variants(&self) -> Result<()> {
        self.refuse_rotation()?;
        match self.unless_zero(DRAFT_LAYERS, Self::size)? {
            Some(_) => Err(self.unsupported(DRAFT_LAYERS, "this family has no layers that draft further tokens")),
            None => Ok(()),
        }
    }

    pub(crate) fn refuse_rotation(&self) -> Result<()> {
        let is_on = |value: &Value| f64::from_value(value) != Some(0.0) && *value != Value::Bool(false);
        if let Some((key, _)) = self.metadata.iter().find(|(key, value)| key.starts_with(HADAMARD) && is_on(value)) {
            let problem = "a Hadamard rotation is folded into its weights";
            return Err(Error::unsupported(format!("cannot run a model that has the key {key}: {problem}")));
        }
        Ok(())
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
