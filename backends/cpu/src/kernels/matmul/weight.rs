//! A product's weights, and the kernel for their format.

use super::activations::Form;
use super::panel::SLAB_BYTES;
use super::strip::{PANELS, Strip, Sums, Tokens};
use super::{float, integer, nibbles, slab};
use crate::kernels::Context;
use crate::region::Scratch;
use crate::simd::{Simd, Token};
use std::ops::Range;
use tensorite_base::{DType, Dims, Error, Result, View};

/// The most scratch that any kernel takes: a slab of `f32` for each panel, packed on the fly.
pub(super) const SCRATCH_BYTES: usize = PANELS * SLAB_BYTES;

type Kernel = Box<dyn Fn(&Strip, Tokens, &mut [Sums], Scratch) + Send + Sync>;

pub(super) struct Weight {
    pub view: View,
    /// The rows of one matrix.
    pub rows: usize,
    pub form: Form,
    /// The lengths of the input's batch axes, each a multiple of the view's.
    batches: Dims,
    kernel: Kernel,
}

fn bind<T: Copy + Send + Sync + 'static>(token: T, kernel: fn(T, &Strip, Tokens, &mut [Sums], Scratch)) -> Kernel {
    Box::new(move |strip, tokens, tile, scratch| kernel(token, strip, tokens, tile, scratch))
}

fn select<S: Simd>(s: S, dtype: DType, tokens: usize) -> Option<(Form, Kernel)> {
    if let Some((form, kernel)) = nibbles::select(dtype).filter(|_| tokens <= 1) {
        return Some((form, bind(s, kernel)));
    }
    with_format!(
        dtype,
        |F| (Form::Floats, bind(s, float::run::<S, F>)),
        (slab::form::<S, F>(), bind(s, integer::run::<S, F>))
    )
}

/// The kernel of an extension that only multiplies matrices, if it is the faster for so many tokens on average.
#[cfg(target_arch = "x86_64")]
fn select_extension(token: Token, dtype: DType, tokens: usize) -> Option<(Form, Kernel)> {
    use super::{bf16, tiles};
    let in_bf16 = dtype == DType::BF16 && tokens > bf16::FEW_TOKENS;
    match token {
        Token::Avx512Bf16(token) if in_bf16 => Some((Form::Bf16, bind(token, bf16::run))),
        Token::Amx(amx) if in_bf16 => Some((Form::Bf16, bind(amx, bf16::run_on_tiles))),
        Token::Amx(amx) => {
            with_format!(dtype, |F| None, Some((slab::form::<crate::simd::Avx512, F>(), bind(amx, tiles::run::<F>))))?
        }
        _ => None,
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn select_extension(_: Token, _: DType, _: usize) -> Option<(Form, Kernel)> {
    None
}

impl Weight {
    /// Each of its matrices meets `tokens` rows of the input, on average.
    pub(super) fn new(view: &View, batches: &[usize], tokens: usize, token: Token) -> Result<Self> {
        let found = select_extension(token, view.dtype, tokens)
            .or_else(|| with_simd!(token, |s| select(s, view.dtype, tokens)));
        let (form, kernel) = found.ok_or_else(|| {
            Error::unsupported(format!("the CPU back end has no product with {} weights", view.dtype))
        })?;
        Ok(Self { view: *view, rows: view.shape[view.rank() - 2], form, batches: Dims::new(batches)?, kernel })
    }

    /// Adds to a tile the tokens' products with some `rows` of the matrix that their batch meets.
    pub(super) fn multiply(
        &self,
        context: Context,
        mut batch: usize,
        rows: Range<usize>,
        tokens: Tokens,
        tile: &mut [Sums],
        scratch: Scratch,
    ) {
        let view = &self.view;
        let mut offset = view.offset + rows.start * view.strides[self.batches.len()];
        for (axis, &len) in self.batches.iter().enumerate().rev() {
            offset += batch % len / (len / view.shape[axis]) * view.strides[axis];
            batch /= len;
        }
        (self.kernel)(&Strip { memory: context.memory, view, offset, rows: rows.len() }, tokens, tile, scratch);
    }
}
