//! Products with `f32` weights: `kernels/dot.cuh` for a few tokens, and `kernels/floats.cu` for more.

use super::encoder::{Block, Encoder};
use super::layout::layout_at;
use super::product::{Groups, input};
use super::{no_kernel, sequence, threads_for};
use crate::args::{DotArgs, TASK_DOT};
use crate::kernels::Function;
use tensorite_base::Result;
use tensorite_plan::{Product, Products};

/// What a block of `dot.cuh` takes.
const ROWS: usize = 4;
const TOKENS: usize = 8;

pub(super) fn encode(encoder: &mut Encoder, all: &Products, groups: &Groups) -> Result<()> {
    let [product @ Product { gate: None, .. }] = &all.products[..] else {
        return Err(no_kernel("several products with f32 weights at once"));
    };
    let job = args(encoder, all, groups, product)?;
    // Its threads share the whole depth, so it is the sooner done as long as all of its blocks run at once.
    let is_small = job.are_plain == 1 && blocks(groups, &job, TOKENS, ROWS) <= 2 * encoder.hardware.multiprocessors;
    if groups.tokens <= TOKENS || is_small { dot(encoder, groups, job) } else { squares(encoder, groups, job) }
}

fn args(encoder: &mut Encoder, all: &Products, groups: &Groups, product: &Product) -> Result<DotArgs> {
    let (weight, outer) = (&product.weight, groups.batches.len());
    let (mut product, _) = groups.args(encoder, all, product, ROWS)?;
    product.matrices[0] = groups.matrices(encoder.address(weight), weight, &weight.strides)?;
    let input = input(encoder, all)?;
    let are_plain = [input.x, layout_at(0, weight, groups.depth)].iter().all(|own| own.has_plain_rows(groups.depth));
    if !all.prologue.is_empty() && !(are_plain && (input.factor.rank == 0 || input.factor.repeats_row(groups.depth))) {
        return Err(no_kernel("these stages before a product with f32 weights"));
    }
    let [row_stride, weight_stride, input_stride] =
        [weight.strides[outer], weight.strides[outer + 1], all.input.strides[all.input.rank() - 1]]
            .map(|bytes| bytes as u64);
    Ok(DotArgs { product, input, row_stride, weight_stride, input_stride, are_plain: are_plain.into() })
}

/// The blocks of a product, if each takes so many tokens and rows.
fn blocks(groups: &Groups, job: &DotArgs, tokens: usize, rows: usize) -> usize {
    (groups.count * groups.tokens.div_ceil(tokens)).saturating_mul((job.product.rows as usize).div_ceil(rows))
}

fn dot(encoder: &mut Encoder, groups: &Groups, job: DotArgs) -> Result<()> {
    const RESIDENT_THREADS: usize = 512;
    let blocks = |tokens| blocks(groups, &job, tokens, ROWS);
    let shared = |threads: usize| threads / 32 * TOKENS * 2 * ROWS * size_of::<f32>();
    if groups.tokens <= TOKENS
        && encoder.join(TASK_DOT, blocks(encoder.sequence_tokens()), shared(sequence::THREADS), &job)
    {
        return Ok(());
    }
    // Each warp must add up its lanes' sums, so a block has no more of them than it takes to fill the device.
    let to_fill = encoder.hardware.multiprocessors * RESIDENT_THREADS / blocks(TOKENS);
    let threads = threads_for(to_fill.min(groups.depth / 8)).min(256);
    encoder.launch(Block(Function("dot", c"dot"), threads, shared(threads as usize)), blocks(TOKENS), job)
}

/// The large square loads less for each product, but needs enough results to fill it and the device.
fn squares(encoder: &mut Encoder, groups: &Groups, job: DotArgs) -> Result<()> {
    const THREADS: usize = 256;
    const CARRIED: usize = 4;
    let blocks = |side| blocks(groups, &job, side, side);
    let is_large =
        groups.tokens.min(job.product.rows as usize) > 32 && blocks(64) >= encoder.hardware.multiprocessors / 2;
    let (side, name) = match (is_large, job.are_plain == 1) {
        (true, true) => (64, c"plain_floats_64"),
        (true, false) => (64, c"floats_64"),
        (false, true) => (16, c"plain_floats_16"),
        (false, false) => (16, c"floats_16"),
    };
    // Each operand's rows' addresses, and a round of its quads. The sums then take the quads' place.
    let shared = 2 * (side * size_of::<u64>() + (CARRIED * THREADS + side) * size_of::<[f32; 4]>());
    encoder.launch(Block(Function("floats", name), THREADS as u32, shared), blocks(side), job)
}
