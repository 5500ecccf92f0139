//! The quantizers behind the C signature of `ggml_quantize_chunk`, so that `bench/quantizers.py` times both alike.

use std::slice;
use tensorite_base::DType;
use tensorite_quant::{quantize, quantize_with_importance};

/// Encodes `rows` rows of `columns` values, and returns the bytes written: none on failure. `start` must be zero.
///
/// # Safety
///
/// `values` and `bytes` have room for the rows, and `importance` is null or has `columns` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn quantize_chunk(
    id: u32,
    values: *const f32,
    bytes: *mut u8,
    start: usize,
    rows: usize,
    columns: usize,
    importance: *const f32,
) -> usize {
    let Some(dtype) = DType::from_id(id).filter(|_| start == 0) else { return 0 };
    let Ok(size) = dtype.row_bytes(rows * columns) else { return 0 };
    // SAFETY: the caller vouches for the three lengths.
    let done = unsafe {
        let (values, bytes) = (slice::from_raw_parts(values, rows * columns), slice::from_raw_parts_mut(bytes, size));
        if importance.is_null() {
            quantize(dtype, values, bytes)
        } else {
            quantize_with_importance(dtype, values, slice::from_raw_parts(importance, columns), bytes)
        }
    };
    done.map_or(0, |()| size)
}
