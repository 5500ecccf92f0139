//! Parses one file's header, and checks it against the file's length.
//!
//! ```text
//! "GGUF"  version: u32  tensors: u64  keys: u64
//! each key:     name  type: u32  value
//! each tensor:  name  axes: u32  lengths: u64, innermost first  type: u32  offset: u64
//! zeros up to the alignment, then the tensors' bytes; offsets count from here
//! ```
//!
//! A string is its length, a `u64`, and its bytes. No count is believed until the rest of the file could hold it.

use crate::value::Scalar;
use crate::{MAGIC, Metadata, Value, limits, sniff, types};
use std::{borrow::Cow, io::Read};
use tensorite_base::{Dims, Error, MAX_RANK, Result};

pub(crate) struct Header {
    pub(crate) version: u32,
    pub(crate) metadata: Metadata,
    pub(crate) tensors: Vec<Entry>,
}

/// A row of the tensor table.
#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) name: String,
    pub(crate) shape: Dims,
    pub(crate) type_id: u32,
    /// From the start of the file, once the header has been read.
    pub(crate) offset: u64,
    /// Unknown if the type is.
    pub(crate) bytes: Option<usize>,
}

/// The least that a key takes: an empty name, a type and one byte.
const KEY_BYTES: u64 = 8 + 4 + 1;
/// The least that a tensor's row takes: an empty name, no axes, a type and an offset.
const ENTRY_BYTES: u64 = 8 + 4 + 4 + 8;

pub(crate) fn read(mut reader: impl Read, len: u64) -> Result<Header> {
    let mut start = Vec::new();
    reader.by_ref().take(sniff::BYTES).read_to_end(&mut start)?;
    if !start.starts_with(&MAGIC) {
        return Err(sniff::explain(&start));
    }
    let mut input = Input { reader: start.as_slice().chain(reader), position: 0, len, scratch: Vec::new() };
    input.array::<4>()?;
    let version = check_version(input.scalar()?)?;
    let tensor_count = input.count(ENTRY_BYTES, "tensors")?;
    limits::check(tensor_count, limits::TENSORS, "tensors")?;
    let key_count = input.count(KEY_BYTES, "keys")?;
    limits::check(key_count, limits::KEYS, "keys")?;

    let mut metadata = Metadata::new();
    for _ in 0..key_count {
        let key = input.name()?;
        let value = Value::read(&mut input).map_err(|error| error.context(format_args!("the key {key:?}")))?;
        if metadata.insert(&key, value).is_some() {
            return Err(Error::malformed(format!("the key {key:?} appears twice")));
        }
    }
    let mut tensors = (0..tensor_count).map(|_| read_entry(&mut input)).collect::<Result<Vec<_>>>()?;
    locate(&mut tensors, input.position, metadata.alignment()?, len)?;
    Ok(Header { version, metadata, tensors })
}

fn check_version(version: u32) -> Result<u32> {
    let problem = match version {
        2 | 3 => return Ok(version),
        _ if matches!(version.swap_bytes(), 1..=3) => "this GGUF file is big-endian; get a little-endian copy".into(),
        _ => format!("this is GGUF version {version}, and only versions 2 and 3 can be read"),
    };
    Err(Error::unsupported(problem))
}

fn read_entry(input: &mut Input<impl Read>) -> Result<Entry> {
    let name = input.name()?;
    let mut rest = || {
        let rank: u32 = input.scalar()?;
        limits::check(rank.into(), MAX_RANK as u64, "axes")?;
        let mut shape = Dims::new(&[0; MAX_RANK][..rank as usize])?;
        for len in shape.iter_mut().rev() {
            *len = usize::try_from(input.scalar::<u64>()?).unwrap_or(usize::MAX);
        }
        let type_id = input.scalar()?;
        Ok((shape, type_id, input.scalar()?, types::tensor_bytes(type_id, &shape)?))
    };
    let (shape, type_id, offset, bytes) =
        rest().map_err(|error: Error| error.context(format_args!("the tensor {name:?}")))?;
    Ok(Entry { name, shape, type_id, offset, bytes })
}

/// Makes offsets count from the start of the file, and proves that each tensor has bytes of its own inside it.
fn locate(tensors: &mut [Entry], header_bytes: u64, alignment: u64, len: u64) -> Result<()> {
    let data = header_bytes.next_multiple_of(alignment);
    let mut spans = Vec::new();
    for Entry { name, offset, bytes, .. } in tensors {
        if !offset.is_multiple_of(alignment) {
            return Err(Error::malformed(format!("the tensor {name:?} is at {offset}, not a multiple of {alignment}")));
        }
        *offset = offset.saturating_add(data);
        if let Some(bytes @ 1..) = *bytes {
            spans.push((*offset, offset.saturating_add(bytes as u64), name));
        }
    }
    spans.sort_unstable();
    if let Some([(.., a), (.., b)]) = spans.windows(2).find(|pair| pair[0].1 > pair[1].0) {
        return Err(Error::malformed(format!("the tensors {a:?} and {b:?} overlap")));
    }
    match spans.last() {
        Some(&(_, end, _)) if end > len => Err(Error::malformed(format!(
            "the file is cut short: it has {len} bytes, and its tensors need {end}; download it again"
        ))),
        _ => Ok(()),
    }
}

/// A reader that knows how much is left.
pub(crate) struct Input<R> {
    reader: R,
    position: u64,
    len: u64,
    scratch: Vec<u8>,
}

impl<R: Read> Input<R> {
    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.expect(N as u64, 1, "more bytes")?;
        let mut bytes = [0; N];
        self.reader.read_exact(&mut bytes)?;
        self.position += N as u64;
        Ok(bytes)
    }

    pub(crate) fn scalar<T: Scalar>(&mut self) -> Result<T> {
        T::read(self)
    }

    /// A count of things that follow, each at least `each` bytes long.
    pub(crate) fn count(&mut self, each: u64, what: &str) -> Result<u64> {
        let count = self.scalar()?;
        self.expect(count, each, what).map(|()| count)
    }

    /// A count, and that many items.
    pub(crate) fn items<T>(&mut self, each: u64, read: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        (0..self.count(each, "items")?).map(|_| read(self)).collect()
    }

    pub(crate) fn text(&mut self) -> Result<Cow<'_, str>> {
        let len = self.count(1, "bytes of text")?;
        self.text_of(len)
    }

    /// The bytes of the last text, as the file has them.
    pub(crate) fn last_text(&self) -> &[u8] {
        &self.scratch
    }

    fn name(&mut self) -> Result<String> {
        let len = self.count(1, "bytes in a name")?;
        limits::check(len, limits::NAME_BYTES, "bytes in a name")?;
        self.text_of(len).map(Cow::into_owned)
    }

    fn text_of(&mut self, len: u64) -> Result<Cow<'_, str>> {
        self.scratch.resize(len as usize, 0);
        self.reader.read_exact(&mut self.scratch)?;
        self.position += len;
        Ok(String::from_utf8_lossy(&self.scratch))
    }

    fn expect(&self, count: u64, each: u64, what: &str) -> Result<()> {
        let end = self.position.saturating_add(count.saturating_mul(each));
        if end > self.len {
            return Err(Error::malformed(format!(
                "the header claims {count} {what} after byte {} of {}: the file is cut short or damaged",
                self.position, self.len
            )));
        }
        limits::check(end, limits::HEADER_BYTES, "bytes of header")
    }
}
