//! Tiles a product with many tokens, for `kernels/prepare.cu` and `kernels/gemm.cuh`.

use super::encoder::{Block, Encoder};
use super::product::{Groups, Job};
use super::{narrow, no_kernel, threads_for};
use crate::args::{
    Batch, CHUNK, GEMM_WARPS as WARPS, GemmArgs, Ids, Input, PANEL, PrepareArgs, Prepared, RING_HEAD_BYTES, RingShape,
    RouteArgs,
};
use crate::hardware::Hardware;
use crate::kernels::{Function, Launch};
use bytemuck::Zeroable;
use tensorite_base::Result;

/// The rows of weights in a tile.
const TILE_ROWS: usize = (WARPS * PANEL) as usize;
/// One token's chunk.
const LINE_BYTES: usize = 2 * CHUNK as usize;
/// A group's slots start at a multiple of this, where the swizzle starts again.
const SLOT_ALIGNMENT: usize = 8;
/// Their counts must fit in shared memory.
const MOST_EXPERTS: u64 = 4095;
const MOST_STAGES: usize = 8;
const MOST_INPUT_STAGES: usize = 4;
/// A block that shares a tile takes at least this many chunks, or adding up the shares would cost more than it saves.
const LEAST_SPLIT: usize = 8;
const MOST_SPLITS: usize = 8;

/// How many stages the tokens' queue and the weights' rings have, and the shared memory that it all takes.
struct Pipeline {
    input_stages: usize,
    ring: RingShape,
    shared_bytes: usize,
}

impl Pipeline {
    /// The deepest that fits in `room`, or failing that the shallowest.
    fn new(hardware: &Hardware, tokens: usize, ring: RingShape, room: usize) -> Self {
        // Barriers, each token's scale and row, and the slack that aligns the queue.
        let head = 2 * MOST_STAGES * size_of::<u64>() + tokens * 8 + RING_HEAD_BYTES as usize + 1024;
        let (input_bytes, stage_bytes) = (tokens * LINE_BYTES, (WARPS * ring.span * ring.chunk_bytes) as usize);
        let pipeline = |(input_stages, stages): (usize, usize)| {
            let sums = tokens * (TILE_ROWS + 4) * size_of::<f32>();
            let shared_bytes = head + sums.max(input_stages * input_bytes + stages * stage_bytes);
            Self { input_stages, ring: RingShape { stages: stages as u32, ..ring }, shared_bytes }
        };
        if !hardware.copies_asynchronously() {
            return pipeline((2, 1));
        }
        // The ring must reach as far ahead as the queue.
        let is_valid = |&(input, stages): &(usize, usize)| (stages - 1) * ring.span as usize >= input - 1;
        let choices = (2..=MOST_INPUT_STAGES)
            .flat_map(|input| (2..=MOST_STAGES).map(move |stages| (input, stages)))
            .filter(is_valid);
        let fits = |own: &Self| own.shared_bytes + Launch::args_bytes::<GemmArgs>() <= room;
        choices.map(pipeline).rfind(fits).unwrap_or_else(|| pipeline((2, 2)))
    }
}

impl Job {
    /// The tiles that one batch takes.
    fn strips(&self) -> usize {
        (self.args.rows as usize).div_ceil(TILE_ROWS >> self.args.has_gate)
    }
}

/// About how many nanoseconds a product with full batches takes on an H100. Only the ratios matter.
fn time(hardware: &Hardware, is_wide: bool, tiles: usize, chunks: usize, splits: usize) -> usize {
    const START_AND_END: usize = 6000;
    // A chunk of one block on a multiprocessor, a chunk of two, and adding up each split.
    let [alone, paired, adding] = if is_wide { [420, 750, 5000] } else { [360, 550, 3500] };
    let rounds = tiles.saturating_mul(splits).div_ceil(hardware.multiprocessors);
    let round = |chunk: usize| chunks.div_ceil(splits) * chunk + START_AND_END;
    (rounds / 2)
        .saturating_mul(round(paired))
        .saturating_add(rounds % 2 * round(alone) + if splits > 1 { adding * splits } else { 0 })
}

pub(super) fn encode(encoder: &mut Encoder, groups: &Groups, input: Input, jobs: &[Job]) -> Result<()> {
    let (hardware, experts) = (encoder.hardware, jobs[0].args.experts);
    let strips: usize = jobs.iter().map(Job::strips).sum();
    let tiles = |tokens: usize| strips.saturating_mul(groups.count * groups.tokens.div_ceil(tokens));
    let fits = |job: &Job| {
        Pipeline::new(hardware, 128, job.packing.ring(), 0).shared_bytes + Launch::args_bytes::<GemmArgs>()
            <= hardware.shared_per_block
    };
    let chunks = groups.depth.div_ceil(CHUNK as usize);
    let most_splits =
        |tiles: usize| (2 * hardware.multiprocessors / tiles).min(chunks / LEAST_SPLIT).clamp(1, MOST_SPLITS);
    let (is_wide, splits) = if groups.tokens > 64 {
        let widths = [false, true].into_iter().filter(|&is_wide| !is_wide || jobs.iter().all(fits));
        let tiles = |is_wide| tiles(64 << usize::from(is_wide));
        let choices = widths.flat_map(|is_wide| (1..=most_splits(tiles(is_wide))).map(move |splits| (is_wide, splits)));
        let best = choices.min_by_key(|&(is_wide, splits)| time(hardware, is_wide, tiles(is_wide), chunks, splits));
        best.map_or((false, None), |(is_wide, splits)| (is_wide, Some(splits)))
    } else {
        // Wide batches unpack each weight half as often, if they are full.
        let are_full = experts.layout.rank > 0 && groups.count > 128 * experts.count as usize;
        (are_full && jobs.iter().all(fits), None)
    };
    let takes_all = !hardware.has_lean_kernels() || jobs.iter().any(|job| job.packing.is_rare());
    let (function, tokens) = match (is_wide, takes_all) {
        (true, false) => (Function("gemm", c"gemm_128"), 128),
        (false, false) => (Function("gemm", c"gemm_64"), 64),
        (true, true) => (Function("gemm_all", c"gemm_128_all"), 128),
        (false, true) => (Function("gemm_all", c"gemm_64_all"), 64),
    };

    let prepared = prepare(encoder, groups, input, experts, tokens)?;
    let splits = splits.unwrap_or_else(|| most_splits(strips.saturating_mul(prepared.batch_count as usize)));
    // Blocks that can each have a multiprocessor take all of it, or some would be put two to one.
    let are_alone = strips.saturating_mul(prepared.batch_count as usize * splits) <= hardware.multiprocessors;
    let room = if are_alone { hardware.shared_per_block } else { hardware.half_of_shared() };
    let (mut shared, mut launches) = (0, Vec::new());
    for job in jobs {
        let Pipeline { input_stages, ring, shared_bytes } = Pipeline::new(hardware, tokens, job.packing.ring(), room);
        let own_tiles = job.strips().saturating_mul(prepared.batch_count as usize);
        let (input_stages, product) = (input_stages as u32, job.args);
        let mut args =
            GemmArgs { product, prepared, ring, input_stages, splits: splits as u32, partials: 0, counters: 0 };
        if splits > 1 {
            args.partials = encoder.scratch(&[own_tiles, splits, tokens, TILE_ROWS, size_of::<f32>()]);
            args.counters = encoder.counters(own_tiles)?;
        }
        shared = shared.max(shared_bytes);
        launches.push((own_tiles * splits, args));
    }
    encoder.launch_jobs(Block(function, 32 * WARPS, shared), &launches)
}

/// Sorts the input's rows into batches of at most `tokens`, and stores them as `f16`.
fn prepare(encoder: &mut Encoder, groups: &Groups, input: Input, experts: Ids, tokens: usize) -> Result<Prepared> {
    let (rows, group_slots) = (groups.count * groups.tokens, groups.tokens.next_multiple_of(SLOT_ALIGNMENT));
    let has_experts = experts.layout.rank > 0;
    if experts.count > MOST_EXPERTS {
        return Err(no_kernel(format_args!("{} experts; the limit is {MOST_EXPERTS}", experts.count)));
    }
    // Each expert that has rows, and id -1, may leave a batch and some slots unfilled.
    let used = rows.min(experts.count as usize + 1);
    let (slots, batches) = match has_experts {
        true => (rows + used * (SLOT_ALIGNMENT - 1), rows / tokens + used),
        false => (groups.count * group_slots, groups.count * groups.tokens.div_ceil(tokens)),
    };
    let mut prepared = Prepared {
        values: encoder.scratch(&[groups.depth.div_ceil(CHUNK as usize), slots, LINE_BYTES]),
        scales: encoder.scratch(&[slots, size_of::<f32>()]),
        slots: narrow(slots, "rows in a product")?,
        batch_count: batches as u32,
        batch_rows: tokens as u32,
        tokens: groups.tokens as u32,
        group_slots: group_slots as u32,
        depth: groups.depth as u32,
        ..Prepared::zeroed()
    };
    if has_experts {
        prepared.row_slots = encoder.scratch(&[rows, size_of::<u32>()]);
        prepared.slot_rows = encoder.scratch(&[slots, size_of::<u32>()]);
        prepared.batches = encoder.scratch(&[batches, size_of::<Batch>()]);
        let block = Block(Function("prepare", c"route"), 1024, 2 * (experts.count as usize + 1) * size_of::<u32>());
        encoder.launch(block, 1, RouteArgs { experts, prepared, rows: rows as u64 })?;
    }
    let block = Block(Function("prepare", c"prepare"), threads_for(groups.depth.div_ceil(16)), 32 * size_of::<f32>());
    encoder.launch(block, rows, PrepareArgs { input, prepared }).map(|()| prepared)
}
