//! To a device and back.

use crate::{Array, DType, Device, Element, Error, Result, Session, Tensor, bf16, f16};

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

    /// A copy of a tensor of floats or integers, after the session's runs have ended.
    pub fn download(session: &mut Session, tensor: &Tensor) -> Result<Self> {
        fn plain<T: Element>(session: &mut Session, tensor: &Tensor) -> Result<Array> {
            let mut array = Array::zeros(T::DTYPE, &tensor.shape())?;
            session.read_into(tensor, array.as_mut_slice::<T>()?).map(|()| array)
        }
        match tensor.dtype() {
            DType::F32 => plain::<f32>(session, tensor),
            DType::F16 => plain::<f16>(session, tensor),
            DType::BF16 => plain::<bf16>(session, tensor),
            DType::I32 => plain::<i32>(session, tensor),
            DType::I64 => plain::<i64>(session, tensor),
            _ => Err(Error::unsupported(format!("cannot download {}; cast it to f32 in a graph", tensor.ty()))),
        }
    }
}
