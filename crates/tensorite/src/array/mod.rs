//! Values in the host's memory, on their way to a device or a file, or back from one.

mod device;
mod gguf;
#[cfg(feature = "ndarray")]
mod ndarray;
mod print;
mod transform;

use crate::{DType, Dims, Element, Error, ErrorKind, Result, Source, TensorType, ensure};

/// Values of any [`DType`] in the host's memory, in row-major order.
///
/// It carries values between slices, files and [`Tensor`](crate::Tensor)s. Arithmetic belongs to
/// [`Lazy`](crate::Lazy) arrays, or in a [`Graph`](crate::Graph).
///
/// ```
/// use tensorite::Array;
///
/// let array = Array::from_slice(&[2, 3], &[1.0f32, -2.5, 3.0, 40.0, 5.0, 6.25])?;
/// assert_eq!(array.to_string(), "\
/// [[ 1.00, -2.50,  3.00],
///  [40.00,  5.00,  6.25]]");
/// assert_eq!(array.permute(&[1, 0])?.as_slice::<f32>()?, [1.0, 40.0, -2.5, 5.0, 3.0, 6.25]);
/// # Ok::<(), tensorite::Error>(())
/// ```
///
/// Of more than 1,000 values, only the first and last three on each axis are printed, unless the format is `{:#}`.
/// Floats get up to four decimals, or as many as `{:.N}` asks for. `{:?}` adds the type and shape.
///
/// Arrays are equal if they have the same type, shape and bits.
#[derive(Clone, PartialEq, Eq)]
pub struct Array {
    ty: TensorType,
    /// Words, so that the bytes are aligned for every element type. What follows the last value stays zero.
    words: Vec<u64>,
    bytes: usize,
}

impl Array {
    /// An array whose bytes are all zero.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        let ty = TensorType::new(dtype, shape)?;
        let bytes = ty.bytes()?;
        let (len, mut words) = (bytes.div_ceil(size_of::<u64>()), Vec::new());
        if words.try_reserve_exact(len).is_err() {
            return Err(Error::new(ErrorKind::OutOfMemory, format!("no memory for an array {ty} of {bytes} bytes")));
        }
        words.resize(len, 0);
        Ok(Self { ty, words, bytes })
    }

    /// A copy of these values, which are in row-major order.
    pub fn from_slice<T: Element>(shape: &[usize], values: &[T]) -> Result<Self> {
        let (wanted, given) = (TensorType::new(T::DTYPE, shape)?.shape.elements(), values.len());
        ensure!(wanted == given, "the shape {shape:?} holds {wanted} values, not {given}");
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(values))
    }

    /// A copy of these bytes: little-endian values, or blocks laid out as in a GGUF file.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        let ty = TensorType::new(dtype, shape)?;
        let (wanted, given) = (ty.bytes()?, bytes.len());
        ensure!(wanted == given, "an array {ty} takes {wanted} bytes, not {given}");
        Self::from_source(ty, &bytes)
    }

    fn from_source(ty: TensorType, source: &dyn Source) -> Result<Self> {
        let mut array = Self::zeros(ty.dtype, &ty.shape)?;
        source.read_at(0, array.as_bytes_mut())?;
        Ok(array)
    }

    /// An array of as many values as the caller knows `shape` to hold.
    pub(crate) fn collect<T: Element>(shape: &[usize], values: impl Iterator<Item = T>) -> Result<Self> {
        let mut array = Self::zeros(T::DTYPE, shape)?;
        array.as_mut_slice()?.iter_mut().zip(values).for_each(|(place, value)| *place = value);
        Ok(array)
    }

    /// The type and shape.
    pub fn ty(&self) -> TensorType {
        self.ty
    }

    /// How the values are stored.
    pub fn dtype(&self) -> DType {
        self.ty.dtype
    }

    /// The lengths, outermost first.
    pub fn shape(&self) -> Dims {
        self.ty.shape
    }

    /// The values in row-major order. Fails unless they are stored as `T`; [`to_vec`](Self::to_vec) converts them.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.expect(T::DTYPE).map(|()| bytemuck::cast_slice(self.as_bytes()))
    }

    /// Like [`as_slice`](Self::as_slice), to change them.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.expect(T::DTYPE).map(|()| bytemuck::cast_slice_mut(self.as_bytes_mut()))
    }

    /// The values in row-major order, converted as [`cast`](Self::cast) converts them.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        Ok(self.converted(T::DTYPE)?.as_slice()?.to_vec())
    }

    /// The bytes, as [`from_bytes`](Self::from_bytes) takes them.
    pub fn as_bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.bytes]
    }

    pub(crate) fn as_bytes_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.bytes]
    }

    fn expect(&self, dtype: DType) -> Result<()> {
        ensure!(self.dtype() == dtype, "the array is {}, not {dtype}; cast it first", self.ty);
        Ok(())
    }
}
