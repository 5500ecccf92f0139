//! Recurrences, for `kernels/recurrence.cu` and for the tasks of a sequence.

use super::chain::{WARP_VALUES, granule};
use super::encoder::{Block, Encoder};
use super::layout::{layout_of_axes, merge_axes};
use super::{narrow, no_kernel, sequence};
use crate::args::{
    self, ConvolutionArgs, Matrices, RecurrenceArgs, STATE_WARPS, Sequences, TASK_CONVOLVE, TASK_REMEMBER,
};
use crate::kernels::{Function, Launch};
use bytemuck::Zeroable;
use tensorite_base::{DType, Recurrence, Result, View};
use tensorite_plan::Recurrent;

/// The threads that hold a block's state, each with two rows of 16 columns.
const HOLDERS: usize = STATE_WARPS as usize * 32;
/// Up to so many tokens for each sequence, reading them as they come beats staging them.
const FEW_TOKENS: usize = 2;
const MOST_CHUNK: usize = 32;
/// The tokens of a convolution that one warp takes at a time.
const RUN: usize = 16;

/// `heads` are the axes that number the matrices. With no axis for its columns, a matrix has one.
fn matrices(
    encoder: &mut Encoder,
    view: &View,
    heads: std::ops::Range<usize>,
    row: usize,
    column: Option<usize>,
) -> Matrices {
    let axes: Vec<_> = heads.map(|axis| (view.shape[axis], view.strides[axis])).collect();
    let (columns, column_stride) = column.map_or((1, 0), |axis| (view.shape[axis], view.strides[axis]));
    let outer = (0..view.rank()).filter(|&axis| Some(axis) != column && view.shape[axis] > 1);
    let is_aligned = outer.map(|axis| view.strides[axis]).chain([view.offset]).all(|bytes| bytes.is_multiple_of(16));
    Matrices {
        heads: layout_of_axes(encoder.address(view), view.dtype, &merge_axes(&axes)),
        row_stride: view.strides[row] as u64,
        column_stride: column_stride as u64,
        is_plain: (view.dtype == DType::F32 && column_stride == 4 && columns.is_multiple_of(4) && is_aligned).into(),
    }
}

/// How many neighbouring results the chain needs at once, if a warp can hold them and they divide a state's rows.
fn results_granule(own: &Recurrent, rows: usize) -> Result<usize> {
    let mut stages = own.results.iter().flat_map(|chain| &chain.stages);
    let needed = stages.try_fold(1, |most, stage| Some(granule(stage)?.max(most)));
    needed.filter(|&needed| rows.is_multiple_of(needed)).ok_or_else(|| no_kernel("these stages after a recurrence"))
}

pub(super) fn encode(encoder: &mut Encoder, own: &Recurrent) -> Result<()> {
    let (states, last) = (&own.states, own.states.rank() - 1);
    let sequences = Sequences {
        starts: encoder.layout(&own.starts, 1),
        from: encoder.ids(&own.from, states.shape[0]),
        to: encoder.ids(&own.to, states.shape[0]),
        states: matrices(encoder, states, 1..last - 1, last - 1, Some(last)),
        slot_stride: states.strides[0] as u64,
        count: narrow(own.starts.shape[0], "sequences")?,
        tokens: narrow(own.inputs[0].shape[0], "tokens")?,
        has_results: own.results.is_some().into(),
        stores_states: own.stores_states.into(),
        chain: match &own.results {
            Some(chain) => encoder.chain(&[], chain, states.shape[last - 1])?,
            None => args::Chain::zeroed(),
        },
    };
    match own.recurrence {
        Recurrence::Convolution => convolution(encoder, own, sequences),
        Recurrence::Linear { scale } => remember(encoder, own, sequences, scale, false),
        Recurrence::Delta { scale } => remember(encoder, own, sequences, scale, true),
        other => Err(no_kernel(format_args!("{other:?}"))),
    }
}

fn convolution(encoder: &mut Encoder, own: &Recurrent, sequences: Sequences) -> Result<()> {
    let ([x, weights], states) = ([&own.inputs[0], &own.inputs[1]], &own.states);
    let (channels, width, count) = (weights.shape[0], weights.shape[1], sequences.count as usize);
    results_granule(own, channels)?;
    let run = RUN.max(width);
    let sharers = (sequences.tokens as usize).div_ceil(count.max(1) * run).max(1);
    let args = ConvolutionArgs {
        sequences,
        x: matrices(encoder, x, 0..0, 0, Some(1)),
        weights: matrices(encoder, weights, 0..0, 0, Some(1)),
        channels: narrow(channels, "channels")?,
        width: narrow(width, "weights for a channel")?,
        run: run as u32,
        sharers: sharers as u32,
    };
    let has_dense_states = states.strides[1..] == [12, 4]
        && [states.offset, states.strides[0]].iter().all(|bytes| bytes.is_multiple_of(16));
    let is_usual = width == 4 && has_dense_states && args.x.is_plain & args.weights.is_plain == 1;
    let warps = narrow((count * sharers).saturating_mul(channels.div_ceil(WARP_VALUES)), "runs of tokens")? as usize;
    // Each warp reads a few kilobytes, so a multiprocessor gets few.
    let parts = warps.div_ceil(4).min(encoder.hardware.multiprocessors).max(warps.div_ceil(sequence::THREADS / 32));
    let early = [own.starts, own.from, own.to, own.states, *weights];
    let name = match (is_usual, sequences.tokens as usize <= FEW_TOKENS * count) {
        (true, true) if encoder.join_early(TASK_CONVOLVE, parts, 0, &args, &early) => return Ok(()),
        (true, true) => c"convolution_of_few",
        (true, false) => c"convolution_by_four",
        (false, _) => c"convolution",
    };
    encoder.launch(Block(Function("recurrence", name), 128, 0), warps.div_ceil(4), args)
}

fn remember(encoder: &mut Encoder, own: &Recurrent, sequences: Sequences, scale: f32, is_delta: bool) -> Result<()> {
    let (shape, last) = (own.states.shape, own.states.rank() - 1);
    let (heads, rows, columns) = (shape[1..last - 1].iter().product::<usize>(), shape[last - 1], shape[last]);
    let [queries, keys, log_decays, values, rates] = std::array::from_fn(|index| {
        matrices(encoder, &own.inputs[index], 1..last - 1, 0, (index < 4).then_some(last - 1))
    });
    let mut args = RecurrenceArgs {
        sequences,
        queries,
        keys,
        log_decays,
        values,
        rates,
        heads: narrow(heads, "heads")?,
        rows: narrow(rows, "values in a head")?,
        columns: narrow(columns, "values in a key")?,
        is_delta: is_delta.into(),
        scale,
        ..RecurrenceArgs::zeroed()
    };
    let (count, granule) = (sequences.count as usize, results_granule(own, rows)?);
    let blocks = |block_rows: usize| count.saturating_mul(heads).saturating_mul(rows.div_ceil(block_rows));
    let by_column = log_decays.column_stride != 0;
    let are_plain = keys.is_plain & queries.is_plain & sequences.states.is_plain == 1
        && own.inputs.iter().all(|input| input.dtype == DType::F32);
    if sequences.tokens as usize <= FEW_TOKENS * count && (1..=128).contains(&columns) && are_plain && !by_column {
        let fits = |&own: &usize| own >= granule && blocks(own) <= encoder.hardware.multiprocessors;
        let (block_rows, shared) = (
            [32, 64].into_iter().find(fits).unwrap_or(WARP_VALUES),
            2 * WARP_VALUES * size_of::<f32>() + 6 * size_of::<u64>(),
        );
        args.block_rows = block_rows as u32;
        let early = [own.starts, own.from, own.to, own.states];
        if encoder.join_early(TASK_REMEMBER, blocks(block_rows), shared, &args, &early) {
            return Ok(());
        }
        args.results = encoder.scratch(&[sequences.tokens as usize, heads, rows.next_multiple_of(4), size_of::<f32>()]);
        let block = Block(Function("recurrence", c"remember_in_passes"), HOLDERS as u32, shared);
        return encoder.launch(block, blocks(block_rows), args);
    }

    let (name, sharers) = match columns {
        ..=32 => (c"remember_32", 2),
        33..=128 => (c"remember_128", 8),
        129..=512 => (c"remember_512", 32),
        _ => return Err(no_kernel(format_args!("a recurrence with keys of {columns} values; the limit is 512"))),
    };
    let block_rows = 2 * HOLDERS / sharers;
    if granule > block_rows {
        return Err(no_kernel("a stage that needs more of a recurrence's results than a block has"));
    }
    // Two chunks, each with a token's vectors, values, terms of results and scalars.
    let floats = (2 + usize::from(by_column)) * 16 * sharers + block_rows + sharers * (block_rows + 4) + 4;
    let token_bytes = 2 * floats * size_of::<f32>();
    let room = encoder.hardware.shared_per_block - Launch::args_bytes::<RecurrenceArgs>();
    let chunk = (room / token_bytes).clamp(1, MOST_CHUNK);
    (args.block_rows, args.chunk) = (block_rows as u32, chunk as u32);
    encoder.launch(
        Block(Function("recurrence", name), 3 * HOLDERS as u32, chunk * token_bytes),
        blocks(block_rows),
        args,
    )
}
