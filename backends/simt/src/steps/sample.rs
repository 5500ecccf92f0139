//! Sampling, for `kernels/sample.cu`.

use super::encoder::{Block, Encoder};
use super::{narrow, no_kernel};
use crate::args::SampleArgs;
use crate::kernels::Function;
use tensorite_base::{Result, View, sampling::BLOCK};

/// As in the kernel.
const THREADS: u32 = 1024;

pub(super) fn encode(encoder: &mut Encoder, inputs: &[View], output: &View) -> Result<()> {
    if !inputs.iter().all(View::has_dense_rows) {
        return Err(no_kernel("sampling from rows with gaps"));
    }
    let (rows, width) = (output.shape[0], narrow(inputs[0].shape[1], "logits in a row")?);
    let (views, blocks) = ([&inputs[0], &inputs[1], &inputs[2], output], (width as usize).div_ceil(BLOCK));
    let all_blocks = narrow(rows.saturating_mul(blocks), "blocks of logits")?;
    let args = SampleArgs {
        addresses: views.map(|view| encoder.address(view)),
        strides: views.map(|view| view.strides[0] as u64),
        logits: encoder.scratch(&[rows, blocks, BLOCK, size_of::<f32>()]),
        maxima: encoder.scratch(&[rows, blocks, size_of::<u64>()]),
        width,
        all_blocks,
    };
    encoder.launch_over(Block(Function("sample", c"rank_blocks"), 256, 0), 32 * all_blocks as usize, args)?;
    // A bin for each thread, and room for folds.
    encoder.launch(Block(Function("sample", c"draw_tokens"), THREADS, 4 * THREADS as usize + 512), rows, args)
}
