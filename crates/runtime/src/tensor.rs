//! Tensors in a device's memory.

use crate::Device;
use std::{fmt, sync::Arc};
use tensorite_base::{Binding, Buffer, DType, Dims, Result, Source, TensorType, ensure};

mod sealed {
    /// Keeps `bytemuck` out of the API, and keeps out types whose size is not that of their `DTYPE`.
    pub trait Sealed: bytemuck::Pod {}
}

/// A Rust type that is one value of a tensor. Other crates cannot implement it.
pub trait Element: Copy + Send + Sync + 'static + sealed::Sealed {
    /// The tensors that hold it.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {
        $(impl sealed::Sealed for $rust {})*
        $(impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        })*
    };
}

elements!(f32 => F32, half::f16 => F16, half::bf16 => BF16, i32 => I32, i64 => I64);

/// A contiguous tensor on a device. Clones share its memory.
///
/// Once it exists, the host reads and writes it through a [`Session`](crate::Session), which first waits for its work.
#[derive(Clone)]
pub struct Tensor {
    device: Device,
    buffer: Arc<dyn Buffer>,
    /// Where it starts in the buffer.
    offset: usize,
    ty: TensorType,
}

impl Tensor {
    /// A tensor of zeros.
    pub fn zeros(device: &Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        let ty = TensorType::new(dtype, shape)?;
        let buffer = device.raw().allocate(ty.bytes()?).map_err(|error| device.blame(error))?;
        Ok(Self { device: device.clone(), buffer, offset: 0, ty })
    }

    /// A copy of these values, which are in row-major order.
    pub fn from_slice<T: Element>(device: &Device, shape: &[usize], values: &[T]) -> Result<Self> {
        check_values::<T>(TensorType::new(T::DTYPE, shape)?, values.len())?;
        let tensor = Self::zeros(device, T::DTYPE, shape)?;
        tensor.write(values)?;
        Ok(tensor)
    }

    pub(crate) fn from_bytes(device: &Device, ty: TensorType, bytes: &[u8]) -> Result<Self> {
        let tensor = Self::zeros(device, ty.dtype, &ty.shape)?;
        tensor.write_bytes(bytes)?;
        Ok(tensor)
    }

    /// A weight of any type, from bytes in the standard layout. The device may pack it for its kernels, and fetches
    /// it piece by piece. A GGUF tensor is a [`Source`], and so is a `&[u8]`.
    pub fn weight(device: &Device, ty: TensorType, source: &dyn Source) -> Result<Self> {
        let tensor = Self::zeros(device, ty.dtype, &ty.shape)?;
        tensor.buffer.load_weight(0, ty, source).map_err(|error| device.blame(error))?;
        Ok(tensor)
    }

    /// The first `len` entries of the outermost axis, in the same memory. So one tensor serves graphs of many sizes.
    pub fn first(&self, len: usize) -> Result<Self> {
        let mut shape = self.ty.shape;
        ensure!(shape.first().is_some_and(|&own| len <= own), "cannot take the first {len} entries of {}", self.ty);
        shape[0] = len;
        Ok(Self { ty: TensorType::new(self.ty.dtype, &shape)?, ..self.clone() })
    }

    /// The values from the `start`th on, in row-major order, that fill `shape`, in the same memory. They must start at a
    /// multiple of 16 bytes. So many small tensors can be one that a single op updates.
    pub fn part(&self, start: usize, shape: &[usize]) -> Result<Self> {
        let (own, ty) = (self.ty, TensorType::new(self.ty.dtype, shape)?);
        let fits = start.saturating_add(ty.shape.elements()) <= own.shape.elements();
        ensure!(fits, "{own} has no part {shape:?} from value {start} on");
        let skipped = start / own.dtype.block_len() * own.dtype.block_bytes();
        let is_aligned = start.is_multiple_of(own.dtype.block_len()) && skipped.is_multiple_of(Binding::ALIGNMENT);
        ensure!(is_aligned, "value {start} of {own} does not lie at a multiple of {} bytes", Binding::ALIGNMENT);
        Ok(Self { offset: self.offset + skipped, ty, ..self.clone() })
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.device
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

    pub(crate) fn binding(&self) -> Binding {
        Binding { buffer: Arc::clone(&self.buffer), offset: self.offset }
    }

    pub(crate) fn write<T: Element>(&self, values: &[T]) -> Result<()> {
        check_values::<T>(self.ty, values.len())?;
        self.write_bytes(bytemuck::cast_slice(values))
    }

    pub(crate) fn read<T: Element>(&self, values: &mut [T]) -> Result<()> {
        check_values::<T>(self.ty, values.len())?;
        self.read_bytes(bytemuck::cast_slice_mut(values))
    }

    pub(crate) fn write_bytes(&self, bytes: &[u8]) -> Result<()> {
        self.check_bytes(bytes.len())?;
        self.write_bytes_at(0, bytes)
    }

    /// Writes without waiting for a session. No run in flight may use any part of its buffer.
    #[doc(hidden)]
    pub fn write_bytes_at(&self, start: usize, bytes: &[u8]) -> Result<()> {
        self.buffer.write(self.place(start, bytes.len())?, bytes).map_err(|error| self.device.blame(error))
    }

    pub(crate) fn read_bytes(&self, bytes: &mut [u8]) -> Result<()> {
        self.check_bytes(bytes.len())?;
        self.read_bytes_at(0, bytes)
    }

    /// Reads without waiting, likewise.
    #[doc(hidden)]
    pub fn read_bytes_at(&self, start: usize, bytes: &mut [u8]) -> Result<()> {
        self.buffer.read(self.place(start, bytes.len())?, bytes).map_err(|error| self.device.blame(error))
    }

    /// Where some of its bytes start in the buffer.
    fn place(&self, start: usize, len: usize) -> Result<usize> {
        ensure!(start.saturating_add(len) <= self.ty.bytes()?, "a tensor {} has no {len} bytes at {start}", self.ty);
        Ok(self.offset + start)
    }

    fn check_bytes(&self, given: usize) -> Result<()> {
        let own = self.ty.bytes()?;
        ensure!(given == own, "a tensor {} takes {own} bytes, not {given}", self.ty);
        Ok(())
    }
}

fn check_values<T: Element>(ty: TensorType, len: usize) -> Result<()> {
    ensure!(ty.dtype == T::DTYPE && ty.shape.elements() == len, "a tensor {ty} is not {len} values of {}", T::DTYPE);
    Ok(())
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} on {})", self.ty, self.device.name())
    }
}
