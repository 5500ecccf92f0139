//! The codebooks of the IQ formats, which shaders read from memory: a table in the code is slow on some drivers.

use crate::memory::{Allocation, Purpose};
use crate::transfer::Transfers;
use tensorite_base::{DType, Result};
use tensorite_quant::codebooks::{IQ1, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS};

fn books() -> [(&'static [DType], &'static [u8]); 6] {
    [
        (&[DType::IQ1_S, DType::IQ1_M], bytemuck::cast_slice(IQ1.as_flattened())),
        (&[DType::IQ2_XXS], IQ2_XXS.as_flattened()),
        (&[DType::IQ2_XS], IQ2_XS.as_flattened()),
        (&[DType::IQ2_S], IQ2_S.as_flattened()),
        (&[DType::IQ3_XXS], IQ3_XXS.as_flattened()),
        (&[DType::IQ3_S], IQ3_S.as_flattened()),
    ]
}

/// Puts them on the device, one after another.
pub(crate) fn upload(transfers: &Transfers) -> Result<Allocation> {
    let bytes = books().map(|book| book.1).concat();
    let memory = Allocation::new(&transfers.gpu, bytes.len(), Purpose::Tensor)?;
    transfers.write(&memory, 0, &bytes).map(|()| memory)
}

/// Where a format's book starts, if it has one.
pub(crate) fn offset(dtype: DType) -> Option<u64> {
    let index = books().iter().position(|book| book.0.contains(&dtype))?;
    Some(books()[..index].iter().map(|book| book.1.len() as u64).sum())
}
