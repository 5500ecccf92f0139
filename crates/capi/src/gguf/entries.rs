//! `tensorite_gguf_entry`. One struct serves both directions, so what is read from a file can be written to another.

use crate::arguments::{Items, required, utf8};
use std::ffi::{CStr, c_char, c_void};
use std::{any::Any, ptr::NonNull};
use tensorite::gguf::{Array, Metadata, Value, limits};
use tensorite::{Error, Result, ensure};

const BOOL: i32 = 7;
const STRING: i32 = 8;
const ARRAY: i32 = 9;

/// Made by the caller, who promises that its pointers are valid, or by a [`Store`] that outlives it.
#[repr(C)]
pub(super) struct Entry {
    key: *const c_char,
    kind: i32,
    is_array: u32,
    count: usize,
    data: *const c_void,
}

/// `tensorite_string`.
#[repr(C)]
pub(super) struct Span {
    pub(super) data: *const c_char,
    length: usize,
}

/// Owns what entries point to.
#[derive(Default)]
pub(super) struct Store(Vec<Box<dyn Any>>);

impl Store {
    fn keep<T: 'static>(&mut self, items: Vec<T>) -> *const c_void {
        // Moving a vector leaves its items where they are.
        let start = items.as_ptr();
        self.0.push(Box::new(items));
        start.cast()
    }

    /// Texts in one block, each with a zero after it.
    fn texts<'a>(&mut self, texts: impl Iterator<Item = &'a str> + Clone) -> Vec<Span> {
        let mut next = self.keep(texts.clone().flat_map(|text| text.bytes().chain([0])).collect()).cast::<c_char>();
        let span = |text: &str| {
            let span = Span { data: next, length: text.len() };
            next = next.wrapping_add(text.len() + 1);
            span
        };
        texts.map(span).collect()
    }

    pub(super) fn text(&mut self, text: &str) -> Span {
        self.texts([text].into_iter()).remove(0)
    }

    fn listed<T: 'static>(&mut self, kind: i32, items: Vec<T>) -> Entry {
        Entry { key: c"".as_ptr(), kind, is_array: 1, count: items.len(), data: self.keep(items) }
    }
}

macro_rules! kinds {
    ($($variant:ident = $kind:literal),*) => {
        impl Store {
            pub(super) fn entry(&mut self, key: &str, value: &Value) -> Entry {
                let items = match value {
                    $(&Value::$variant(number) => self.listed($kind, vec![number]),)*
                    &Value::Bool(truth) => self.listed(BOOL, vec![truth]),
                    Value::String(text) => self.array(&Array::String([text].into_iter().collect())),
                    Value::Array(array) => self.array(array),
                    _ => unreachable!("GGUF has no other kind of value"),
                };
                Entry { key: self.text(key).data, is_array: matches!(value, Value::Array(_)).into(), ..items }
            }

            fn array(&mut self, array: &Array) -> Entry {
                match array {
                    $(Array::$variant(numbers) => self.listed($kind, numbers.clone()),)*
                    Array::Bool(truths) => self.listed(BOOL, truths.clone()),
                    Array::String(texts) => {
                        let spans = self.texts(texts.iter());
                        self.listed(STRING, spans)
                    }
                    Array::Array(arrays) => {
                        let entries = arrays.iter().map(|array| self.array(array)).collect();
                        self.listed::<Entry>(ARRAY, entries)
                    }
                    _ => unreachable!("GGUF has no other kind of array"),
                }
            }
        }

        impl Entry {
            fn array(&self, depth: u64) -> Result<Array> {
                // This also ends an array that holds itself.
                ensure!(depth <= limits::NESTING, "arrays nest more than {} deep", limits::NESTING);
                Ok(match self.kind {
                    $($kind => Array::$variant(self.items()?.to_vec()),)*
                    BOOL => Array::Bool(self.items::<u8>()?.iter().map(|&byte| byte != 0).collect()),
                    STRING => Array::String(self.items()?.iter().map(Span::str).collect::<Result<_>>()?),
                    ARRAY => {
                        Array::Array(self.items::<Self>()?.iter().map(|it| it.array(depth + 1)).collect::<Result<_>>()?)
                    }
                    kind => return Err(Error::invalid(format!("GGUF has no kind of value {kind}"))),
                })
            }
        }
    };
}

kinds!(U8 = 0, I8 = 1, U16 = 2, I16 = 3, U32 = 4, I32 = 5, F32 = 6, U64 = 10, I64 = 11, F64 = 12);

/// Refuses at once what could never fit in a header, before it is copied.
fn items<'a, T>(start: *const T, count: usize) -> Result<&'a [T]> {
    let limit = limits::HEADER_BYTES;
    ensure!(count as u64 <= limit, "{count} items do not fit in a header, whose limit is {limit} bytes");
    // SAFETY: whoever made the entry promises these items for as long as it is in use.
    unsafe { Items::new(start) }.take(count, "data")
}

impl Entry {
    /// `T` is the type that `kind` names.
    pub(super) fn items<T>(&self) -> Result<&[T]> {
        items(self.data.cast(), self.count)
    }

    fn value(&self) -> Result<Value> {
        if self.is_array != 0 {
            return self.array(1).map(Value::Array);
        }
        ensure!(self.count == 1, "it is no array, so its count is 1, not {}", self.count);
        Ok(self.array(1)?.get(0).expect("the count is 1"))
    }
}

impl Span {
    fn str(&self) -> Result<&str> {
        utf8(items(self.data.cast(), self.length)?)
    }
}

/// A key that comes twice keeps its first place and takes its last value, so a copy can override some keys.
pub(super) fn metadata(entries: &[Entry]) -> Result<Metadata> {
    let pair = |entry: &Entry| {
        let key = required(NonNull::new(entry.key.cast_mut()), "key")?;
        // SAFETY: the caller passes a string that ends in a zero and outlives the call.
        let key = utf8(unsafe { CStr::from_ptr(key.as_ptr()) }.to_bytes())?;
        Ok((key.to_owned(), entry.value().map_err(|error| error.context(format_args!("the key {key}")))?))
    };
    entries.iter().map(pair).collect()
}
