//! Chains of stages, for `kernels/stages.cuh`, and the kernels of `kernels/map.cu` that run one alone.

use super::encoder::{Block, Encoder};
use super::rope::RopeTable;
use super::sequence::{self, FEW_PARTS};
use super::{no_kernel, periodic, threads_for};
use crate::args::{self, MapArgs, SweepArgs};
use crate::kernels::Function;
use bytemuck::Zeroable;
use tensorite_base::{DType, Result, Rope, RopeLayout, UnaryOp};
use tensorite_plan::{Chain, Pass, STAGE_ROPE, Stage};

/// The values that a warp holds.
pub(super) const WARP_VALUES: usize = 128;
/// The values that a thread holds of a row that is wider than that.
const HELD: usize = 8;
/// Far above any model's, and it bounds the table of frequencies.
const MOST_ROPE_DIMS: usize = 1 << 16;
/// Passes over fewer values stay in the cache anyway, and are quicker as tasks of a sequence.
const LEAST_SWEPT: usize = 1 << 14;

/// How many neighbouring values a warp must hold, from a multiple of that, to apply a stage. It is a power of two.
pub(super) fn granule(stage: &Stage) -> Option<usize> {
    let by_shuffles = |width: usize| (width.is_power_of_two() && (4..=WARP_VALUES).contains(&width)).then_some(width);
    match *stage {
        Stage::Unary(_) | Stage::Binary { .. } => Some(1),
        Stage::Rope { rope: Rope { layout: RopeLayout::Interleaved, .. }, width, .. } => {
            width.is_multiple_of(4).then_some(4)
        }
        Stage::Rope { rope, width, .. } => by_shuffles(rope.dims.next_power_of_two())
            .filter(|&turning| width.is_multiple_of(turning) && rope.dims.is_multiple_of(8)),
        Stage::RmsNorm { width, .. } | Stage::Softmax { width } => by_shuffles(width),
    }
}

impl args::Stage {
    pub(super) fn is_rope(&self) -> bool {
        self.kind == STAGE_ROPE as u32
    }
}

impl Encoder<'_> {
    /// A chain, after the stages of its gate, for a kernel that cuts its values into runs of `run`.
    pub(super) fn chain(&mut self, gate: &[Stage], chain: &Chain, run: usize) -> Result<args::Chain> {
        let mut encoded = args::Chain::zeroed();
        let count = gate.len() + chain.stages.len();
        if count > encoded.stages.len() || !chain.sink.view.dtype.is_float() {
            return Err(no_kernel(format_args!("{count} stages that end in {}", chain.sink.view.dtype)));
        }
        for (slot, stage) in encoded.stages.iter_mut().zip(gate.iter().chain(&chain.stages)) {
            *slot = self.stage(stage, run)?;
        }
        for (index, stage) in encoded.stages[..count].iter().enumerate() {
            let is_whole = stage.operand.quads != args::QUADS_SCATTERED && stage.operand.dtype == DType::F32.id();
            let (first, quads) = (encoded.ahead_count as usize, if stage.is_rope() { 2 } else { is_whole.into() });
            if let Some(slots @ [_, ..]) = encoded.ahead.get_mut(first..first + quads) {
                slots.fill(index as u32);
                encoded.ahead_set |= 1 << index;
                encoded.ahead_count += quads as u32;
            }
        }
        (encoded.gate_stages, encoded.count) = (gate.len() as u32, count as u32);
        encoded.sink = self.table((&chain.sink.view, chain.sink.rows.as_ref()), run);
        Ok(encoded)
    }

    fn stage(&mut self, stage: &Stage, run: usize) -> Result<args::Stage> {
        let mut own = args::Stage { kind: stage.code() as u32, width: stage.width() as u64, ..args::Stage::zeroed() };
        match *stage {
            Stage::Unary(UnaryOp::Affine { scale: a, bias: b } | UnaryOp::Clamp { min: a, max: b }) => {
                (own.a, own.b) = (a, b)
            }
            Stage::RmsNorm { eps, .. } => own.a = eps,
            Stage::Binary { operand, swapped, .. } => {
                own.variant = swapped.into();
                own.operand = operand.map_or(own.operand, |operand| self.layout(&operand, run));
            }
            Stage::Rope { rope, heads, width, positions, factors } => {
                let is_known =
                    matches!(rope.layout, RopeLayout::Interleaved | RopeLayout::Halves | RopeLayout::Sectioned);
                if !is_known || rope.dims > MOST_ROPE_DIMS {
                    return Err(no_kernel(format_args!("{stage:?}")));
                }
                own.table = self.rope_table(RopeTable { rope, positions, factors })?;
                (own.variant, own.tokens) =
                    ((rope.layout != RopeLayout::Interleaved).into(), positions.shape[0].into());
                (own.dims, own.head_length, own.token_length) =
                    (rope.dims as u64, width.into(), (heads * width).into());
            }
            Stage::Unary(_) | Stage::Softmax { .. } => {}
        }
        Ok(own)
    }
}

/// The runs into which a chain alone cuts its values: its rows, if one stage's are too wide for a warp.
pub(super) fn run_of(chain: &Chain, length: usize) -> usize {
    chain.stages.iter().find(|stage| granule(stage).is_none()).map_or(length, Stage::width)
}

/// Runs a chain over `length` floats.
pub(super) fn map(encoder: &mut Encoder, source: args::Table, length: usize, chain: &Chain) -> Result<()> {
    let (wide, run) = (chain.stages.iter().position(|stage| granule(stage).is_none()), run_of(chain, length));
    let holders = run.div_ceil(HELD).next_power_of_two().max(32);
    let (wide_stage, encoded) = (wide.unwrap_or(0) as u32, encoder.chain(&[], chain, run)?);
    let args = MapArgs {
        source,
        length: length as u64,
        wide_stage,
        holders: holders as u32,
        chain: encoded,
        ..MapArgs::zeroed()
    };
    if let Some((args, blocks)) = periodic::arrange(&args) {
        let threads = args.pass.holders * args.pass.block_rows;
        let shared = (threads * args::PERIODS) as usize * size_of::<[f32; 4]>();
        return encoder.launch(Block(Function("periodic", c"map_periods"), threads, shared), blocks, args);
    }
    let is_held = |stage: &Stage| match stage {
        Stage::RmsNorm { width, .. } if *width == run => true,
        Stage::Rope { rope, width, .. } if *width == run => rope.dims.is_multiple_of(8) && run.is_multiple_of(4),
        _ => stage.width() != run && granule(stage).is_some_and(|own| run.is_multiple_of(own)),
    };
    if wide.is_some() && holders <= sequence::THREADS && chain.stages.iter().all(is_held) {
        return held_rows(encoder, args, length / run);
    }
    let others_are_elementwise = chain.stages.iter().filter(|stage| granule(stage) != Some(1)).count() == 1;
    match wide.map(|wide| &chain.stages[wide]) {
        None if encoder.join(args::TASK_MAP, sequence::parts_for(length.div_ceil(4)), 0, &args) => Ok(()),
        None => encoder.launch_over(Block(Function("map", c"map"), 256, 0), length.div_ceil(4), args),
        Some(Stage::RmsNorm { .. } | Stage::Softmax { .. }) if others_are_elementwise => {
            let block = Block(Function("map", c"map_rows"), threads_for(run.div_ceil(4)), 32 * size_of::<f32>());
            if encoder.join(args::TASK_MAP_ROWS, length / run, block.2, &args) {
                return Ok(());
            }
            encoder.launch(block, (length / run).min(1 << 16), args)
        }
        Some(Stage::Rope { .. }) if chain.stages.len() == 1 => {
            encoder.launch_over(Block(Function("map", c"rotate_pairs"), 256, 0), length, args)
        }
        Some(_) => Err(no_kernel("a chain that needs whole rows more than once")),
    }
}

fn held_rows(encoder: &mut Encoder, args: MapArgs, rows: usize) -> Result<()> {
    let holders = args.holders as usize;
    let with_rows = |block_rows: usize| MapArgs { block_rows: block_rows as u32, ..args };
    // A value from each warp, and the rows.
    let shared = |threads: usize| (32 + threads * HELD) * size_of::<f32>();
    // Up to four warps of a block run without taking turns.
    let few = (128 / holders).max(rows.div_ceil(FEW_PARTS)).min(sequence::THREADS / holders);
    if encoder.join(args::TASK_HELD_ROWS, rows.div_ceil(few), shared(sequence::THREADS), &with_rows(few)) {
        return Ok(());
    }
    let threads = holders.max(128);
    let blocks = rows.div_ceil(threads / holders).min(encoder.hardware.multiprocessors * 1024 / threads);
    let block = Block(Function("map", c"map_held"), threads as u32, shared(threads));
    encoder.launch(block, blocks, with_rows(threads / holders))
}

pub(super) fn sweep(encoder: &mut Encoder, passes: &[Pass]) -> Result<()> {
    let length = passes[0].length();
    let mut args = SweepArgs { count: passes.len() as u64, ..SweepArgs::zeroed() };
    if length < LEAST_SWEPT || passes.len() > args.passes.len() {
        return Err(no_kernel(format_args!("{} passes over {length} values", passes.len())));
    }
    for (own, Pass { input, chain, .. }) in args.passes.iter_mut().zip(passes) {
        (own.source, own.length) = (encoder.table((input, None), length), length as u64);
        own.chain = encoder.chain(&[], chain, length)?;
    }
    // Each block copies the large arguments, so there are no more than the device holds at once.
    let resident = (encoder.hardware.shared_per_multiprocessor / size_of::<SweepArgs>()).clamp(1, 4);
    let blocks = length.div_ceil(4 * 256).min(resident * encoder.hardware.multiprocessors);
    encoder.launch(Block(Function("map", c"sweep"), 256, 0), blocks, args)
}
