//! A tensor in an open file.

use crate::{file::Part, header::Entry, types};
use std::{borrow::Cow, fmt};
use tensorite_base::{Error, Result, Source, TensorType, ensure};

/// A tensor in an open file.
///
/// Its bytes can be had two ways. [`bytes`](Self::bytes) maps them, with no copy. As a [`Source`] it reads them from
/// the file, which leaves no page resident here: the way to load a weight that a device keeps its own copy of.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    pub(crate) part: &'a Part,
    pub(crate) entry: &'a Entry,
}

impl<'a> Tensor<'a> {
    /// The name.
    pub fn name(&self) -> &'a str {
        &self.entry.name
    }

    /// The lengths, outermost first.
    pub fn shape(&self) -> &'a [usize] {
        &self.entry.shape
    }

    /// The type and shape. Fails, naming the tensor and its type, if Tensorite cannot compute with that type.
    pub fn ty(&self) -> Result<TensorType> {
        Ok(TensorType { dtype: types::dtype(self.entry.type_id, self.name())?, shape: self.entry.shape })
    }

    /// The name of the type, whatever it is: `q4_k`, `q8_1`, `unknown(99)`.
    pub fn type_name(&self) -> Cow<'static, str> {
        types::name(self.entry.type_id)
    }

    /// The size in bytes, unless the type is unknown or withdrawn.
    pub fn size(&self) -> Option<usize> {
        self.entry.bytes
    }

    /// The bytes, mapped. Fails if the size is not known.
    pub fn bytes(&self) -> Result<&'a [u8]> {
        let size = self.known_size()?;
        if size == 0 {
            return Ok(&[]);
        }
        let rest = usize::try_from(self.entry.offset).ok().zip(Some(self.part.mapped()?));
        (rest.and_then(|(start, file)| file.get(start..)?.get(..size)))
            .ok_or_else(|| Error::malformed(format!("the file was cut short before the tensor {:?}", self.name())))
    }

    /// A source of the same bytes that outlives the [`Gguf`](crate::Gguf). It keeps the file open.
    #[doc(hidden)]
    pub fn detach(&self) -> Result<impl Source + Send + use<>> {
        Ok(Detached { part: self.part.try_clone()?, entry: self.entry.clone() })
    }

    fn known_size(&self) -> Result<usize> {
        self.size().map_or_else(|| self.ty()?.bytes(), Ok)
    }
}

impl Source for Tensor<'_> {
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let (name, size, wanted) = (self.name(), self.known_size()?, into.len());
        ensure!(
            offset <= size && wanted <= size - offset,
            "no {wanted} bytes at {offset} among the {size} of {name:?}"
        );
        (self.part.read_at(self.entry.offset + offset as u64, into))
            .map_err(|error| Error::from(error).context(format_args!("reading the tensor {name:?}")))
    }
}

struct Detached {
    part: Part,
    entry: Entry,
}

impl Source for Detached {
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        Tensor { part: &self.part, entry: &self.entry }.read_at(offset, into)
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({:?}, {} {:?})", self.name(), self.type_name(), self.shape())
    }
}
