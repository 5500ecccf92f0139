//! `tensorite_tensor`, and its values on their way to and from the host.

use crate::arguments::{Items, Out, Room, required};
use crate::device::DeviceHandle;
use crate::status::{Status, create, free, give, status};
use crate::types::{Type, check_size};
use std::borrow::Cow;
use tensorite::{DType, Element, Result, Session, Tensor, TensorType, bf16, f16};

/// The bytes of a whole tensor.
pub(crate) fn contents(ty: TensorType, data: Items<'_, u8>, bytes: usize) -> Result<&[u8]> {
    check_size(ty, bytes).and_then(|()| data.take(bytes, "data"))
}

/// A `void *` need not be aligned, and is then copied.
pub(crate) fn values<T: Element>(bytes: &[u8]) -> Cow<'_, [T]> {
    let copied = |_| bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned::<T>).collect();
    bytemuck::try_cast_slice(bytes).map_or_else(copied, Cow::Borrowed)
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_tensor_zeros(
    device: Option<&DeviceHandle>,
    ty: Option<&Type>,
    out: Out<Box<Tensor>>,
) -> Status {
    create(out, "tensor", || {
        let (device, ty) = (&required(device, "device")?.device, required(ty, "type")?.get()?);
        Tensor::zeros(device, ty.dtype, &ty.shape)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_tensor_new(
    device: Option<&DeviceHandle>,
    ty: Option<&Type>,
    data: Items<u8>,
    bytes: usize,
    out: Out<Box<Tensor>>,
) -> Status {
    fn plain<T: Element>(device: &tensorite::Device, shape: &[usize], data: &[u8]) -> Result<Tensor> {
        Tensor::from_slice(device, shape, &values::<T>(data))
    }
    create(out, "tensor", || {
        let (device, ty) = (&required(device, "device")?.device, required(ty, "type")?.get()?);
        let data = contents(ty, data, bytes)?;
        match ty.dtype {
            DType::F32 => plain::<f32>(device, &ty.shape, data),
            DType::F16 => plain::<f16>(device, &ty.shape, data),
            DType::BF16 => plain::<bf16>(device, &ty.shape, data),
            DType::I32 => plain::<i32>(device, &ty.shape, data),
            DType::I64 => plain::<i64>(device, &ty.shape, data),
            _ => Tensor::weight(device, ty, &data),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_tensor_weight(
    device: Option<&DeviceHandle>,
    ty: Option<&Type>,
    data: Items<u8>,
    bytes: usize,
    out: Out<Box<Tensor>>,
) -> Status {
    create(out, "tensor", || {
        let (device, ty) = (&required(device, "device")?.device, required(ty, "type")?.get()?);
        Tensor::weight(device, ty, &contents(ty, data, bytes)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_tensor_first(tensor: Option<&Tensor>, length: usize, out: Out<Box<Tensor>>) -> Status {
    create(out, "part", || required(tensor, "tensor")?.first(length))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_tensor_free(tensor: Option<Box<Tensor>>) {
    free(tensor);
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_tensor_type(tensor: Option<&Tensor>, ty: Out<Type>) -> Status {
    give(ty, "type", || Ok(required(tensor, "tensor")?.ty().into()))
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_session_write(
    session: Option<&mut Session>,
    tensor: Option<&Tensor>,
    data: Items<u8>,
    bytes: usize,
) -> Status {
    status(|| {
        let (session, tensor) = (required(session, "session")?, required(tensor, "tensor")?);
        session.write_bytes(tensor, contents(tensor.ty(), data, bytes)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_session_read(
    session: Option<&mut Session>,
    tensor: Option<&Tensor>,
    data: Room<u8>,
    bytes: usize,
) -> Status {
    status(|| {
        let (session, tensor) = (required(session, "session")?, required(tensor, "tensor")?);
        check_size(tensor.ty(), bytes)?;
        // A run that failed must leave the caller's memory as it was.
        session.synchronize()?;
        session.read_bytes(tensor, data.take(bytes, "data")?)
    })
}
