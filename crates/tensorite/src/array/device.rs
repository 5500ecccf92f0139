//! To a device and back.

use crate::{Array, DType, Device, Element, Result, Session, Tensor, bf16, f16};

impl Array {
    /// A copy on a device. For the weights of products, [`upload_weight`](Self::upload_weight) gives faster runs.
    pub fn upload(&self, device: &Device) -> Result<Tensor> {
        fn plain<T: Element>(array: &Array, device: &Device) -> Result<Tensor> {
            Tensor::from_slice(device, &array.shape(), array.as_slice::<T>()?)
        }
        match self.dtype() {
            DType::F32 => plain::<f32>(self, device),
            DType::F16 => plain::<f16>(self, device),
            DType::BF16 => plain::<bf16>(self, device),
            DType::I32 => plain::<i32>(self, device),
            DType::I64 => plain::<i64>(self, device),
            _ => self.upload_weight(device),
        }
    }

    /// A copy that the device may pack for its kernels, as with [`Tensor::weight`].
    pub fn upload_weight(&self, device: &Device) -> Result<Tensor> {
        Tensor::weight(device, self.ty(), &self.as_bytes())
    }

    /// A copy of a tensor, after the session's runs have ended. A quantized one stays quantized.
    pub fn download(session: &mut Session, tensor: &Tensor) -> Result<Self> {
        let mut array = Self::zeros(tensor.dtype(), &tensor.shape())?;
        session.read_bytes(tensor, array.as_bytes_mut()).map(|()| array)
    }
}
