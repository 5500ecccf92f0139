//! `tensorite_dtype` and `tensorite_type`, and converting values between types on the host.

use crate::arguments::{Items, Out, Room, required};
use crate::status::{Status, give, status};
use tensorite::{DType, Error, MAX_RANK, Result, TensorType, ensure};

/// `TENSORITE_UNKNOWN_DTYPE`.
const UNKNOWN: i32 = -1;

pub(crate) fn dtype(id: i32) -> Result<DType> {
    let found = u32::try_from(id).ok().and_then(DType::from_id);
    found.ok_or_else(|| Error::invalid(format!("this version does not know the dtype {id}")))
}

/// `tensorite_type`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Type {
    dtype: i32,
    rank: u32,
    shape: [usize; 8],
}

const _: () = assert!(MAX_RANK == 8, "the header's struct cannot grow");

impl Type {
    pub(crate) fn new(dtype: Option<DType>, lengths: &[usize]) -> Self {
        let mut shape = [0; MAX_RANK];
        shape[..lengths.len()].copy_from_slice(lengths);
        Self { dtype: dtype.map_or(UNKNOWN, |dtype| dtype.id() as i32), rank: lengths.len() as u32, shape }
    }

    pub(crate) fn get(&self) -> Result<TensorType> {
        let rank = self.rank as usize;
        ensure!(rank <= MAX_RANK, "a tensor has {rank} axes, and the limit is {MAX_RANK}");
        TensorType::new(dtype(self.dtype)?, &self.shape[..rank])
    }
}

impl From<TensorType> for Type {
    fn from(ty: TensorType) -> Self {
        Self::new(Some(ty.dtype), &ty.shape)
    }
}

/// Checked before a pointer is followed, so that a wrong size reads and writes nothing.
pub(crate) fn check_size(ty: TensorType, bytes: usize) -> Result<()> {
    let own = ty.bytes()?;
    ensure!(bytes == own, "a tensor {ty} takes {own} bytes, not {bytes}");
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_type_bytes(ty: Option<&Type>, bytes: Out<usize>) -> Status {
    give(bytes, "bytes", || required(ty, "type")?.get()?.bytes())
}

/// Checks that `count` values of a float or quantized type take `bytes`.
fn coded(id: i32, count: usize, bytes: usize) -> Result<DType> {
    let dtype = dtype(id)?;
    ensure!(!dtype.is_integer(), "{dtype} is neither a float nor a quantized type");
    check_size(TensorType::new(dtype, &[count])?, bytes).map(|()| dtype)
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_quantize(id: i32, values: Items<f32>, count: usize, data: Room<u8>, bytes: usize) -> Status {
    status(|| {
        let dtype = coded(id, count, bytes)?;
        tensorite_quant::quantize(dtype, values.take(count, "values")?, data.take(bytes, "data")?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_dequantize(id: i32, data: Items<u8>, bytes: usize, values: Room<f32>, count: usize) -> Status {
    status(|| {
        let dtype = coded(id, count, bytes)?;
        tensorite_quant::dequantize(dtype, data.take(bytes, "data")?, values.take(count, "values")?)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_has_every_type() {
        let header = include_str!("../../../include/tensorite.h");
        for dtype in DType::ALL {
            let line = format!("TENSORITE_{} = {},", dtype.name().to_uppercase(), dtype.id());
            assert!(header.contains(&line), "{line}");
        }
    }
}
