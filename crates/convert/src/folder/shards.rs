//! Finds the tensors in a folder's safetensors files.
//!
//! The files are read, not mapped, so that converting a model does not make it resident.

use crate::json::{self, Object};
use safetensors::{Dtype, tensor::Metadata};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use tensorite_base::{DType, Error, Result, Source, ensure};

const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";
/// The key of an index that gives each tensor's file.
const MAP: &str = "weight_map";
/// The bytes that are compared at a time.
const PIECE: usize = 1 << 18;

/// A tensor in a shard, or one that is computed from such.
#[derive(Clone)]
pub(super) struct Stored {
    source: Arc<dyn Source + Send>,
    start: usize,
    dtype: Dtype,
    pub(super) shape: Vec<usize>,
}

struct Shard {
    name: String,
    file: Mutex<File>,
}

impl Stored {
    /// `source` gives `f32` values.
    pub(super) fn computed(shape: Vec<usize>, source: impl Source + Send + 'static) -> Self {
        Self { source: Arc::new(source), start: 0, dtype: Dtype::F32, shape }
    }

    pub(super) fn dtype(&self) -> Result<DType> {
        match self.dtype {
            Dtype::F32 => Ok(DType::F32),
            Dtype::F16 => Ok(DType::F16),
            Dtype::BF16 => Ok(DType::BF16),
            other => Err(Error::unsupported(format!("its type is {other:?}; only F32, F16 and BF16 can be converted"))),
        }
    }

    /// Whether two tensors have the same type, shape and bytes.
    pub(super) fn equals(&self, other: &Self) -> Result<bool> {
        if (self.dtype, &self.shape) != (other.dtype, &other.shape) {
            return Ok(false);
        }
        let (len, mut pieces) = (self.bytes(), [vec![0; PIECE], vec![0; PIECE]]);
        for start in (0..len).step_by(PIECE) {
            let [own, others] = pieces.each_mut().map(|piece| &mut piece[..PIECE.min(len - start)]);
            self.read_at(start, own)?;
            other.read_at(start, others)?;
            if own != others {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether a small tensor holds only zeros.
    pub(super) fn is_zero(&self) -> Result<bool> {
        let mut bytes = vec![0; self.bytes()];
        self.read_at(0, &mut bytes).map(|()| bytes.iter().all(|&byte| byte == 0))
    }

    pub(super) fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }

    /// The same tensor, without its first bytes.
    pub(super) fn skip(&self, bytes: usize) -> Self {
        Self { start: self.start + bytes, ..self.clone() }
    }

    /// The values of a short vector of `i64`, none of which may be negative.
    pub(super) fn counts(&self, len: usize) -> Result<Vec<u64>> {
        let (dtype, shape) = (self.dtype, &self.shape);
        ensure!(
            dtype == Dtype::I64 && *shape == [len],
            "it is {dtype:?} {shape:?}, and config.json implies I64 [{len}]"
        );
        let mut words = vec![[0; 8]; len];
        self.read_at(0, words.as_flattened_mut())?;
        let counts = words.into_iter().map(|word| u64::try_from(i64::from_le_bytes(word)));
        counts.collect::<Result<_, _>>().map_err(|_| Error::malformed("it has a negative value"))
    }

    pub(super) fn is_bytes(&self) -> bool {
        self.dtype == Dtype::U8
    }

    pub(super) fn is_fp8(&self) -> bool {
        self.dtype == Dtype::F8_E4M3
    }
}

impl Source for Stored {
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.source.read_at(self.start + offset, into)
    }
}

impl Source for Shard {
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let read = file.seek(SeekFrom::Start(offset as u64)).and_then(|_| file.read_exact(into));
        read.map_err(|error| Error::from(error).context(&self.name))
    }
}

/// Every tensor, by its name without the `model.` that a model saved with its head has before most.
pub(super) fn read(folder: &Path) -> Result<BTreeMap<String, Stored>> {
    let (files, mut tensors) = (file_names(folder)?, BTreeMap::new());
    for file in &files {
        for (name, stored) in read_shard(folder, file).map_err(|error| error.context(file))? {
            let short = name.strip_prefix("model.").unwrap_or(&name).to_owned();
            if let Some((other, _)) = tensors.insert(short, (file, stored)) {
                return Err(Error::malformed(format!("both {other} and {file} hold {name:?}")));
            }
        }
    }
    Ok(tensors.into_iter().map(|(name, (_, stored))| (name, stored)).collect())
}

/// The file of weights, or their index, that `config.json` names in place of the usual ones.
fn own_name(config: &Object) -> Result<Option<&str>> {
    let key = "transformers_weights";
    let is_known = |name: &str| name.strip_suffix(".index.json").unwrap_or(name).ends_with(".safetensors");
    match config.optional(key)? {
        Some(name) if !(is_beside(name) && is_known(name)) => {
            Err(config.unsupported(key, "it must name safetensors, or their index, in this folder"))
        }
        name => Ok(name),
    }
}

/// That name, if it is an index's.
pub(super) fn own_index(config: &Object) -> Option<String> {
    own_name(config).ok()?.filter(|name| name.ends_with(".json")).map(String::from)
}

fn is_beside(file: &str) -> bool {
    Path::new(file).file_name().is_some_and(|name| name == file)
}

/// The files of weights that Transformers would read, if any. They need not be there yet: `has_single` tells whether the
/// model has a `model.safetensors`.
pub fn named_weights(folder: &Path, has_single: bool) -> Result<Option<BTreeSet<String>>> {
    let config = Object::read(folder, "config.json")?;
    let own = own_name(&config)?;
    let name = own.unwrap_or(if has_single { SINGLE } else { INDEX });
    if !name.ends_with(".json") {
        return Ok(Some([name.to_owned()].into()));
    }
    let index = Object::read(folder, name)?;
    if own.is_none() && !index.has(MAP) {
        return Ok(None);
    }
    let files: BTreeSet<_> = index.require::<BTreeMap<String, String>>(MAP)?.into_values().collect();
    match files.iter().find(|file| !is_beside(file)) {
        Some(file) => Err(index.fault(MAP, format_args!("names {file:?}, which is not a file in this folder"))),
        None if files.is_empty() => Err(index.fault(MAP, "names no file")),
        None => Ok(Some(files)),
    }
}

/// Repositories often hold a second copy of the weights under other names, so the usual names come first.
pub(crate) fn file_names(folder: &Path) -> Result<BTreeSet<String>> {
    if let Some(names) = named_weights(folder, folder.join(SINGLE).exists())? {
        return Ok(names);
    }
    let mut names = BTreeSet::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name().into_string().ok();
        names.extend(name.filter(|name| name.ends_with(".safetensors") && !name.starts_with('.')));
    }
    ensure!(!names.is_empty(), "this folder has no .safetensors file; PyTorch's .bin files cannot be converted");
    Ok(names)
}

/// A file is the length of its header as a `u64`, the header in JSON, and the tensors' bytes.
fn read_shard(folder: &Path, name: &str) -> Result<Vec<(String, Stored)>> {
    let about = fs::metadata(folder.join(name))?;
    ensure!(about.is_file(), "this is not a regular file");
    let (mut file, len) = (File::open(folder.join(name))?, about.len());
    let cut_short = |needed: u64| {
        Error::malformed(format!("the file is cut short or damaged: it has {len} bytes, and claims {needed}"))
    };

    let mut start = Vec::new();
    file.by_ref().take(32).read_to_end(&mut start)?;
    json::refuse_pointer(&start)?;
    let header_bytes = start.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
    let data = header_bytes.saturating_add(8);
    if data > len {
        return Err(cut_short(data));
    }
    ensure!(header_bytes <= json::MAX_BYTES, "its header has {header_bytes} bytes; the limit is {}", json::MAX_BYTES);
    let mut header = vec![0; header_bytes as usize];
    file.seek(SeekFrom::Start(8))?;
    file.read_exact(&mut header)?;
    // Parsing checks that the tensors follow each other, and that each has the size of its shape.
    let header: Metadata = json::parse("its header", &header)?;
    let end = data.saturating_add(header.data_len() as u64);
    if end > len {
        return Err(cut_short(end));
    }

    let shard = Arc::new(Shard { name: name.to_owned(), file: Mutex::new(file) });
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let start = data as usize + info.data_offsets.0;
        (name, Stored { source: shard.clone(), start, dtype: info.dtype, shape: info.shape.clone() })
    });
    Ok(tensors.collect())
}
