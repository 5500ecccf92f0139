//! Metadata values, and their numbers and bytes in a file.

use crate::{header::Input, limits};
use std::{fmt, io::Read};
use tensorite_base::{Error, Result};

const STRING: u32 = 8;
const ARRAY: u32 = 9;

macro_rules! values {
    ($($variant:ident($ty:ty) = $id:literal,)*) => {
        /// A metadata value. Rust's numbers, strings and vectors convert into one.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Value {
            $(#[doc = concat!("One `", stringify!($ty), "`.")] $variant($ty),)*
            /// Text. Bytes that are not UTF-8 are read as U+FFFD.
            String(String),
            /// Values of one type.
            Array(Array),
        }

        /// Metadata values of one type.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Array {
            $(#[doc = concat!("Each a `", stringify!($ty), "`.")] $variant(Vec<$ty>),)*
            /// Texts.
            String(Strings),
            /// Arrays, each of a type of its own.
            Array(Vec<Array>),
        }

        $(
            impl From<$ty> for Value {
                fn from(value: $ty) -> Self {
                    Self::$variant(value)
                }
            }

            impl From<Vec<$ty>> for Value {
                fn from(values: Vec<$ty>) -> Self {
                    Self::Array(Array::$variant(values))
                }
            }

            impl<'a> crate::FromValue<'a> for &'a [$ty] {
                const EXPECTED: &'static str = concat!("an array of ", stringify!($ty));

                fn from_value(value: &'a Value) -> Option<Self> {
                    if let Value::Array(Array::$variant(values)) = value { Some(values) } else { None }
                }
            }
        )*

        impl Value {
            pub(crate) fn read(input: &mut Input<impl Read>) -> Result<Self> {
                Ok(match input.scalar()? {
                    $($id => Self::$variant(input.scalar()?),)*
                    STRING => Self::String(input.text()?.into_owned()),
                    ARRAY => Self::Array(Array::read(input, 1)?),
                    id => return Err(unknown_type(id)),
                })
            }

            pub(crate) fn write(&self, out: &mut Vec<u8>) -> Result<()> {
                match self {
                    $(Self::$variant(value) => value.write(tagged(out, $id)),)*
                    Self::String(text) => write_text(tagged(out, STRING), text),
                    Self::Array(array) => array.write(tagged(out, ARRAY), 1)?,
                }
                Ok(())
            }
        }

        /// One short line: text is quoted, and long texts and arrays are cut.
        impl fmt::Display for Value {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant(value) => write!(f, "{value:?}"),)*
                    Self::String(text) => match text.char_indices().nth(SHOWN_CHARACTERS) {
                        Some((end, _)) => write!(f, "{:?}... ({} bytes)", &text[..end], text.len()),
                        None => write!(f, "{text:?}"),
                    },
                    Self::Array(array) => {
                        let mut shown: Vec<_> = array.iter().take(SHOWN_ITEMS).map(|item| item.to_string()).collect();
                        if array.len() > SHOWN_ITEMS {
                            shown.push(format!("... ({} in all)", array.len()));
                        }
                        write!(f, "[{}]", shown.join(", "))
                    }
                }
            }
        }

        impl Array {
            /// How many items there are.
            pub fn len(&self) -> usize {
                match self {
                    $(Self::$variant(items) => items.len(),)*
                    Self::String(items) => items.len(),
                    Self::Array(items) => items.len(),
                }
            }

            /// A copy of one item.
            pub fn get(&self, index: usize) -> Option<Value> {
                match self {
                    $(Self::$variant(items) => items.get(index).copied().map(Value::$variant),)*
                    Self::String(items) => items.get(index).map(Value::from),
                    Self::Array(items) => items.get(index).cloned().map(Value::Array),
                }
            }

            fn read(input: &mut Input<impl Read>, depth: u64) -> Result<Self> {
                limits::check(depth, limits::NESTING, "levels of arrays")?;
                Ok(match input.scalar()? {
                    $($id => Self::$variant(input.items(size_of::<$ty>() as u64, Input::scalar)?),)*
                    STRING => {
                        let mut strings = Strings::default();
                        for _ in 0..input.count(size_of::<u64>() as u64, "strings")? {
                            let text = input.text()?;
                            strings.push(&text);
                            if matches!(text, std::borrow::Cow::Owned(_)) {
                                strings.not_utf8.insert(strings.len() - 1, input.last_text().into());
                            }
                        }
                        Self::String(strings)
                    }
                    // The least that an array takes is its type and its length.
                    ARRAY => Self::Array(input.items(4 + 8, |input| Self::read(input, depth + 1))?),
                    id => return Err(unknown_type(id)),
                })
            }

            fn write(&self, out: &mut Vec<u8>, depth: u64) -> Result<()> {
                limits::check(depth, limits::NESTING, "levels of arrays")?;
                let id = match self {
                    $(Self::$variant(_) => $id,)*
                    Self::String(_) => STRING,
                    Self::Array(_) => ARRAY,
                };
                (self.len() as u64).write(tagged(out, id));
                match self {
                    $(Self::$variant(items) => items.iter().for_each(|item| item.write(out)),)*
                    Self::String(items) => items.write(out),
                    Self::Array(items) => items.iter().try_for_each(|item| item.write(out, depth + 1))?,
                }
                Ok(())
            }
        }
    };
}

values! {
    U8(u8) = 0,
    I8(i8) = 1,
    U16(u16) = 2,
    I16(i16) = 3,
    U32(u32) = 4,
    I32(i32) = 5,
    F32(f32) = 6,
    Bool(bool) = 7,
    U64(u64) = 10,
    I64(i64) = 11,
    F64(f64) = 12,
}

const SHOWN_CHARACTERS: usize = 72;
const SHOWN_ITEMS: usize = 6;

impl Array {
    /// Whether there are no items.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Copies of the items, whatever their type.
    pub fn iter(&self) -> impl Iterator<Item = Value> {
        (0..).map_while(|index| self.get(index))
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.to_owned())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::String(text)
    }
}

impl From<Strings> for Value {
    fn from(texts: Strings) -> Self {
        Self::Array(Array::String(texts))
    }
}

impl From<Vec<String>> for Value {
    fn from(texts: Vec<String>) -> Self {
        Strings::from_iter(texts).into()
    }
}

impl From<Vec<&str>> for Value {
    fn from(texts: Vec<&str>) -> Self {
        Strings::from_iter(texts).into()
    }
}

/// Many texts in one buffer, so that a vocabulary does not cost an allocation for each token.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Strings {
    joined: String,
    ends: Vec<usize>,
    /// The bytes of those that a file did not have as UTF-8, so that a copy has the same vocabulary.
    not_utf8: std::collections::BTreeMap<usize, Vec<u8>>,
}

impl Strings {
    /// How many texts there are.
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// One text.
    pub fn get(&self, index: usize) -> Option<&str> {
        (index < self.len()).then(|| self.at(index))
    }

    /// The texts, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> + DoubleEndedIterator + Clone {
        (0..self.len()).map(|index| self.at(index))
    }

    /// Appends a text.
    pub fn push(&mut self, text: &str) {
        self.joined.push_str(text);
        self.ends.push(self.joined.len());
    }

    fn write(&self, out: &mut Vec<u8>) {
        for (index, text) in self.iter().enumerate() {
            write_text(out, self.not_utf8.get(&index).map_or(text.as_bytes(), Vec::as_slice));
        }
    }

    fn at(&self, index: usize) -> &str {
        &self.joined[index.checked_sub(1).map_or(0, |previous| self.ends[previous])..self.ends[index]]
    }
}

impl<S: AsRef<str>> FromIterator<S> for Strings {
    fn from_iter<I: IntoIterator<Item = S>>(texts: I) -> Self {
        let mut strings = Self::default();
        texts.into_iter().for_each(|text| strings.push(text.as_ref()));
        strings
    }
}

impl fmt::Debug for Strings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

/// A number or a truth value, little-endian in the file.
pub(crate) trait Scalar: Copy {
    fn read(input: &mut Input<impl Read>) -> Result<Self>;
    fn write(self, out: &mut Vec<u8>);
}

macro_rules! numbers {
    ($($ty:ty)*) => {$(
        impl Scalar for $ty {
            fn read(input: &mut Input<impl Read>) -> Result<Self> {
                input.array().map(Self::from_le_bytes)
            }

            fn write(self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}

numbers!(u8 i8 u16 i16 u32 i32 u64 i64 f32 f64);

impl Scalar for bool {
    fn read(input: &mut Input<impl Read>) -> Result<Self> {
        match u8::read(input)? {
            byte @ (0 | 1) => Ok(byte == 1),
            byte => Err(Error::malformed(format!("a truth value is {byte}, and must be 0 or 1"))),
        }
    }

    fn write(self, out: &mut Vec<u8>) {
        out.push(self.into());
    }
}

pub(crate) fn write_text(out: &mut Vec<u8>, text: impl AsRef<[u8]>) {
    (text.as_ref().len() as u64).write(out);
    out.extend(text.as_ref());
}

fn tagged(out: &mut Vec<u8>, id: u32) -> &mut Vec<u8> {
    id.write(out);
    out
}

fn unknown_type(id: u32) -> Error {
    Error::malformed(format!("GGUF has no value type {id}"))
}
