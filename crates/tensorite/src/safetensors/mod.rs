//! Reads and writes safetensors files.

mod write;

use crate::{Array, DType, Element, Error, Result, ensure};
use memmap2::Mmap;
use safetensors::{Dtype, SafeTensorError, SafeTensors, tensor::Metadata};
use std::fs::{self, File};
use std::{fmt, path::Path, path::PathBuf};

/// The types that both sides have.
const TYPES: [(Dtype, DType); 6] = [
    (Dtype::F32, DType::F32),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F8_E4M3, DType::F8_E4M3),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
];

/// A safetensors file, mapped into memory. It must not change while it is open. It needs the feature `safetensors`.
///
/// ```
/// use tensorite::{Array, Safetensors};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.safetensors");
/// let bias = Array::from_slice(&[2], &[0.5f32, -1.0])?;
/// Array::save_safetensors(&path, &[("format", "pt")], [("bias", &bias)])?;
///
/// let file = Safetensors::open(&path)?;
/// assert_eq!(file.names().collect::<Vec<_>>(), ["bias"]);
/// assert_eq!(Array::from_safetensors(&file, "bias")?, bias);
/// # Ok::<(), tensorite::Error>(())
/// ```
pub struct Safetensors {
    path: PathBuf,
    map: Mmap,
    header: Metadata,
    names: Vec<String>,
}

impl Safetensors {
    /// Opens a file and checks its header. Errors start with the path.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::map(path).map_err(|error| error.context(path.display()))
    }

    fn map(path: &Path) -> Result<Self> {
        // Opening a pipe would wait for a writer.
        ensure!(fs::metadata(path)?.is_file(), "this is not a regular file");
        let file = File::open(path)?;
        #[allow(unsafe_code)]
        // SAFETY: the map is only read. That the file does not change is a documented condition, which
        // `save_safetensors` keeps by replacing files.
        let map = unsafe { Mmap::map(&file) }?;
        let (_, header) = SafeTensors::read_metadata(&map).map_err(|error| explain(&map, &error))?;
        Ok(Self { path: path.to_owned(), map, names: header.offset_keys(), header })
    }

    /// The tensors' names, in the order of their bytes.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }

    /// The shape of the tensor with this name, if there is one.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.header.info(name).map(|info| &info.shape[..])
    }

    /// The keys and values of the file's `__metadata__`, in no order.
    pub fn metadata(&self) -> impl Iterator<Item = (&str, &str)> {
        self.header.metadata().iter().flatten().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    fn array(&self, name: &str) -> Result<Array> {
        let info = self.header.info(name).ok_or_else(|| Error::invalid("the file has no such tensor"))?;
        // The header was checked: the tensors fill the rest of the file.
        let data = &self.map[self.map.len() - self.header.data_len()..];
        let (shape, bytes) = (&info.shape, &data[info.data_offsets.0..info.data_offsets.1]);
        if let Some(&(_, dtype)) = TYPES.iter().find(|(theirs, _)| *theirs == info.dtype) {
            return Array::from_bytes(dtype, shape, bytes);
        }
        match info.dtype {
            Dtype::F64 => convert(shape, bytes, |value| f64::from_le_bytes(value) as f32),
            Dtype::BOOL | Dtype::U8 => convert(shape, bytes, |[value]| i32::from(value)),
            Dtype::I8 => convert(shape, bytes, |value| i32::from(i8::from_le_bytes(value))),
            Dtype::I16 => convert(shape, bytes, |value| i32::from(i16::from_le_bytes(value))),
            Dtype::U16 => convert(shape, bytes, |value| i32::from(u16::from_le_bytes(value))),
            Dtype::U32 => convert(shape, bytes, |value| i64::from(u32::from_le_bytes(value))),
            other => Err(Error::unsupported(format!("its type is {other}, which cannot be read"))),
        }
    }
}

impl Array {
    /// A copy of the file's tensor with this name. It needs the feature `safetensors`.
    ///
    /// `f64` is rounded to `f32`. Booleans and integers of 8 or 16 bits become `i32`, and `u32` becomes `i64`.
    pub fn from_safetensors(file: &Safetensors, name: &str) -> Result<Self> {
        file.array(name).map_err(|error| error.context(format_args!("{}: {name:?}", file.path.display())))
    }
}

impl fmt::Debug for Safetensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Safetensors({:?}, {} tensors)", self.path, self.names.len())
    }
}

fn convert<const N: usize, T: Element>(shape: &[usize], bytes: &[u8], value: fn([u8; N]) -> T) -> Result<Array> {
    Array::collect(shape, bytes.as_chunks().0.iter().copied().map(value))
}

/// Says what a file is, when it is not sound.
fn explain(file: &[u8], error: &SafeTensorError) -> Error {
    use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
    Error::malformed(match error {
        _ if file.starts_with(b"version https://git-lfs") => "this is a Git LFS pointer; run `git lfs pull`".into(),
        _ if file.starts_with(b"GGUF") => "this is a GGUF file, not safetensors".into(),
        _ if file.starts_with(b"PK\x03\x04") => "this is a zip archive or a PyTorch checkpoint, not safetensors".into(),
        _ if file.get(8).is_some_and(|&first| first != b'{') => "this is not a safetensors file".into(),
        HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer => {
            format!("the file is cut short or damaged: its header does not agree with its {} bytes", file.len())
        }
        _ => format!("the file is damaged: {error}"),
    })
}
