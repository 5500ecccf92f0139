//! Writes a file as a stream.

use crate::value::{Scalar, write_text};
use crate::{MAGIC, Metadata, Value, limits, metadata::ALIGNMENT_KEY};
use std::collections::{HashSet, VecDeque};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use tensorite_base::{Error, Result, TensorType, ensure};
use tensorite_files::Output;

const VERSION: u32 = 3;

/// Writes a GGUF file: first the header, then the tensors' bytes in pieces of any size.
///
/// The file appears at its path, whole, only when [`finish`](Self::finish) succeeds. Until then, what was there stays.
/// A process that is killed leaves at most a hidden draft, which the next writer of that path removes. Links are
/// followed, and a pipe or a device gets the bytes as they come.
#[derive(Debug)]
pub struct Writer {
    path: PathBuf,
    out: Output,
    position: u64,
    alignment: u64,
    /// The bytes still due for each tensor that lacks some.
    due: VecDeque<usize>,
    /// After a failed write, nobody knows what the file holds.
    failed: bool,
}

impl Writer {
    /// Starts a file with these keys, and tensors of these names and types. No key is added.
    ///
    /// `general.alignment` is honoured, and must be a multiple of 8. Other readers expect `general.architecture`, and
    /// [`QUANTIZATION_VERSION`](crate::QUANTIZATION_VERSION) beside quantized tensors.
    pub fn create<N: AsRef<str>>(
        path: impl AsRef<Path>,
        metadata: &Metadata,
        tensors: impl IntoIterator<Item = (N, TensorType)>,
    ) -> Result<Self> {
        let tensors: Vec<_> = tensors.into_iter().collect();
        let tensors: Vec<_> = tensors.iter().map(|(name, ty)| (name.as_ref(), *ty)).collect();
        Self::start(path.as_ref(), metadata, &tensors).map_err(|error| error.context(path.as_ref().display()))
    }

    fn start(path: &Path, metadata: &Metadata, tensors: &[(&str, TensorType)]) -> Result<Self> {
        let alignment = metadata.alignment()?;
        ensure!(alignment.is_multiple_of(8), "the key {ALIGNMENT_KEY} is {alignment}, and must be a multiple of 8");
        let header = encode_header(metadata, tensors, alignment)?;
        let mut due = tensors.iter().map(|(_, ty)| ty.bytes()).collect::<Result<VecDeque<_>>>()?;
        due.retain(|&bytes| bytes > 0);

        let out = Output::create(path)?;
        let mut writer = Self { path: path.to_owned(), out, position: 0, alignment, due, failed: false };
        writer.append(&header, true)?;
        Ok(writer)
    }

    /// Appends the tensors' next bytes. Padding between tensors is added here, so a piece may span several.
    pub fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let Some(due) = self.due.pop_front() else {
                return Err(Error::invalid(format!("{} bytes are left after the last tensor", bytes.len())));
            };
            let piece;
            (piece, bytes) = bytes.split_at(due.min(bytes.len()));
            if piece.len() < due {
                self.due.push_front(due - piece.len());
            }
            let appended = self.append(piece, piece.len() == due);
            self.failed |= appended.is_err();
            appended.map_err(|error| Error::from(error).context(self.path.display()))?;
        }
        Ok(())
    }

    /// Puts the file at its path. Fails if any tensor lacks bytes.
    pub fn finish(self) -> Result<()> {
        let Self { path, out, due, failed, .. } = self;
        ensure!(!failed, "{}: an earlier write failed", path.display());
        ensure!(due.is_empty(), "{}: {} tensors have not been written in full", path.display(), due.len());
        out.finish().map_err(|error| Error::from(error).context(path.display()))
    }

    fn append(&mut self, bytes: &[u8], pad: bool) -> io::Result<()> {
        self.out.write_all(bytes)?;
        self.position += bytes.len() as u64;
        if pad {
            let padding = self.position.next_multiple_of(self.alignment) - self.position;
            self.position += io::copy(&mut io::repeat(0).take(padding), &mut self.out)?;
        }
        Ok(())
    }
}

fn encode_header(metadata: &Metadata, tensors: &[(&str, TensorType)], alignment: u64) -> Result<Vec<u8>> {
    let mut out = MAGIC.to_vec();
    VERSION.write(&mut out);
    for (count, limit, what) in
        [(tensors.len(), limits::TENSORS, "tensors"), (metadata.iter().len(), limits::KEYS, "keys")]
    {
        limits::check(count as u64, limit, what)?;
        (count as u64).write(&mut out);
    }
    for (key, value) in metadata.iter() {
        ensure!(!key.is_empty(), "a key is empty");
        write_name(&mut out, key)?;
        match key {
            // The format allows it no other type, and a bare number in Rust is an `i32`.
            ALIGNMENT_KEY => Value::U32(alignment as u32).write(&mut out)?,
            _ => value.write(&mut out)?,
        }
    }
    let (mut offset, mut names) = (0u64, HashSet::new());
    for (name, ty) in tensors {
        ensure!(names.insert(name), "two tensors are named {name:?}");
        write_name(&mut out, name)?;
        (ty.shape.len() as u32).write(&mut out);
        ty.shape.iter().rev().for_each(|&len| (len as u64).write(&mut out));
        ty.dtype.id().write(&mut out);
        offset.write(&mut out);
        let bytes = ty.bytes().map_err(|error| error.context(format_args!("the tensor {name:?}")))?;
        offset = (offset.checked_add((bytes as u64).next_multiple_of(alignment)))
            .ok_or_else(|| Error::invalid("the tensors are larger than any file"))?;
    }
    limits::check(out.len() as u64, limits::HEADER_BYTES, "bytes of header").map(|()| out)
}

fn write_name(out: &mut Vec<u8>, name: &str) -> Result<()> {
    limits::check(name.len() as u64, limits::NAME_BYTES, "bytes in a name").map(|()| write_text(out, name))
}
