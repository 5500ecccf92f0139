//! Reads the importance matrices that llama-imatrix saves.
//!
//! For each matrix of a model, such a file has the summed squares of the inputs that each column met; for a stack of
//! experts, one such row for each expert. Only ratios within a row matter, so the counts of inputs are not needed.
//!
//! As GGUF, the sums of `NAME` are the tensor `NAME.in_sum2`. The older `.dat` file is little-endian, with 32-bit numbers:
//!
//! | Part | Fields |
//! |---|---|
//! | Start | The number of entries |
//! | Each entry | The name's length, the name, a count of calls, the number of sums, and the sums as `f32` |
//! | End, if present | The number of chunks of text, the length of the text's name, and that name |

use crate::Weight;
use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use tensorite_base::{DType, Error, Result, Source, ensure};
use tensorite_gguf::{Array, Gguf, Metadata, Value, limits};

const SUFFIX: &str = ".in_sum2";

/// An open file. The sums stay in it until they are needed: those of a large model's experts take gigabytes.
pub(crate) struct Importance {
    path: PathBuf,
    store: Store,
    chunks: Option<u32>,
    dataset: Option<String>,
}

enum Store {
    Gguf(Gguf),
    /// Where each entry's sums start, and how many there are.
    Dat(Mutex<File>, HashMap<String, (u64, usize)>),
}

impl Importance {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let in_file = |error: Error| error.context(path.display());
        if starts_as_gguf(path).map_err(in_file)? {
            Self::of_gguf(path, Gguf::open(path)?).map_err(in_file)
        } else {
            Self::of_dat(path).map_err(in_file)
        }
    }

    fn of_gguf(path: &Path, gguf: Gguf) -> Result<Self> {
        let mut sums = gguf.tensors().filter(|tensor| tensor.name().ends_with(SUFFIX)).peekable();
        ensure!(sums.peek().is_some(), "this GGUF file is not an importance matrix; make one with `tensorite imatrix`");
        for tensor in sums {
            ensure!(tensor.ty()?.dtype == DType::F32, "{:?} is {}, not f32", tensor.name(), tensor.type_name());
        }
        let dataset = match gguf.metadata().get("imatrix.datasets") {
            Some(Value::Array(Array::String(names))) => names.iter().next().map(str::to_owned),
            _ => None,
        };
        let chunks = gguf.metadata().optional("imatrix.chunk_count")?;
        Ok(Self { path: path.to_owned(), store: Store::Gguf(gguf), chunks, dataset })
    }

    fn of_dat(path: &Path) -> Result<Self> {
        let mut dat = Dat { file: File::open(path)?, left: fs::metadata(path)?.len() };
        let (mut entries, count) = (HashMap::new(), dat.number()?);
        if count == 0 || u64::from(count) > limits::TENSORS {
            return Err(damaged());
        }
        for _ in 0..count {
            let (name, _calls, len) = (dat.name()?, dat.number()?, dat.number()?);
            dat.claim(4 * u64::from(len))?;
            entries.insert(name, (dat.file.stream_position()?, len as usize));
            dat.file.seek_relative(4 * i64::from(len))?;
        }
        let chunks = (dat.left > 0).then(|| dat.number()).transpose()?;
        let dataset = (dat.left > 0).then(|| dat.name()).transpose()?;
        Ok(Self { path: path.to_owned(), store: Store::Dat(Mutex::new(dat.file), entries), chunks, dataset })
    }

    /// Refuses a file that is damaged, or was made for another model, before any work is done.
    pub(crate) fn check(&self, weights: &[Weight<'_>]) -> Result<()> {
        let check = || {
            let mut known = weights.iter().filter_map(|weight| Some((weight, self.len(&weight.name)?))).peekable();
            ensure!(known.peek().is_some(), "it names none of the model's tensors: it was made for another model");
            for (Weight { name, ty, .. }, len) in known {
                let needed = ty.shape.row_len() * ty.shape.iter().rev().skip(2).product::<usize>();
                ensure!(len == needed, "it has {len} values for {name:?}, not {needed}: it was made for another model");
                if let Some(sum) = self.read(name, 0, len)?.iter().find(|sum| !(0.0..=f32::MAX).contains(*sum)) {
                    return Err(Error::malformed(format!("it holds {sum} for {name:?}: it is damaged")));
                }
            }
            Ok(())
        };
        check().map_err(|error| error.context(self.path.display()))
    }

    /// Says in a model's metadata what it was quantized with, under llama-quantize's keys.
    pub(crate) fn describe(&self, metadata: &mut Metadata) {
        // Only the files' names: a model is often published, and its maker's folders should not be.
        let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let entries = match &self.store {
            Store::Gguf(gguf) => gguf.tensors().filter(|tensor| tensor.name().ends_with(SUFFIX)).count(),
            Store::Dat(_, entries) => entries.len(),
        };
        metadata.insert("quantize.imatrix.file", name(&self.path));
        if let Some(dataset) = self.dataset.as_ref().filter(|dataset| !dataset.is_empty()) {
            metadata.insert("quantize.imatrix.dataset", name(dataset.as_ref()));
        }
        metadata.insert("quantize.imatrix.entries_count", entries as u32);
        if let Some(chunks) = self.chunks.filter(|&chunks| chunks > 0) {
            metadata.insert("quantize.imatrix.chunks_count", chunks);
        }
    }

    /// How many sums the file has for a tensor, if any.
    pub(crate) fn len(&self, name: &str) -> Option<usize> {
        match &self.store {
            Store::Gguf(gguf) => Some(gguf.tensor(&format!("{name}{SUFFIX}"))?.shape().iter().product()),
            Store::Dat(_, entries) => Some(entries.get(name)?.1),
        }
    }

    /// `len` of a tensor's sums, from `start` on.
    pub(crate) fn read(&self, name: &str, start: usize, len: usize) -> Result<Vec<f32>> {
        let mut bytes = vec![0; 4 * len];
        let absent = || Error::invalid(format!("the importance matrix lacks {name:?}"));
        match &self.store {
            Store::Gguf(gguf) => {
                gguf.tensor(&format!("{name}{SUFFIX}")).ok_or_else(absent)?.read_at(4 * start, &mut bytes)?;
            }
            Store::Dat(file, entries) => {
                let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
                file.seek(SeekFrom::Start(entries.get(name).ok_or_else(absent)?.0 + 4 * start as u64))?;
                file.read_exact(&mut bytes)?;
            }
        }
        Ok(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect())
    }
}

fn starts_as_gguf(path: &Path) -> Result<bool> {
    // Asked before opening, which would wait for ever on a pipe with no writer.
    ensure!(fs::metadata(path)?.is_file(), "an importance matrix must be a plain file");
    let mut start = Vec::new();
    File::open(path)?.take(4).read_to_end(&mut start)?;
    Ok(start == b"GGUF")
}

/// A `.dat` file that is being read, and how much of it remains.
struct Dat {
    file: File,
    left: u64,
}

impl Dat {
    fn claim(&mut self, bytes: u64) -> Result<()> {
        self.left = self.left.checked_sub(bytes).ok_or_else(damaged)?;
        Ok(())
    }

    fn number(&mut self) -> Result<u32> {
        let mut bytes = [0; 4];
        self.claim(4)?;
        self.file.read_exact(&mut bytes)?;
        Ok(u32::from_le_bytes(bytes))
    }

    fn name(&mut self) -> Result<String> {
        let len = u16::try_from(self.number()?).map_err(|_| damaged())?;
        let mut bytes = vec![0; len.into()];
        self.claim(len.into())?;
        self.file.read_exact(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

fn damaged() -> Error {
    Error::malformed("this is not an importance matrix as llama-imatrix saves it, or it was cut short")
}
