//! Tiles a product with many tokens, for `kernels/gemm.cuh`.

use super::encoder::{Block, Encoder};
use super::experts;
use super::prepare::{LINE_BYTES, prepare};
use super::product::{Groups, Job};
use crate::args::{
    CHUNK, Chain, GEMM_WARPS as WARPS, GemmArgs, Input, Layout, MOST_SPLITS, PANEL, RING_HEAD_BYTES, RingShape, SLAB,
    Stage,
};
use crate::hardware::Hardware;
use crate::kernels::{Function, Launch};
use std::ffi::CStr;
use tensorite_base::{DType, Result};

const THREADS: u32 = 32 * WARPS;
/// The rows of weights in a tile.
const TILE_ROWS: usize = (WARPS * PANEL) as usize;
const MOST_STAGES: usize = 8;
/// Asking for more chunks of weights at once holds up the small reads of the launches before.
const MOST_AHEAD: usize = 12;
/// A block that shares a tile takes at least this many chunks, or adding up the shares would cost more than it saves.
const LEAST_SPLIT: usize = 4;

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
        let most = (MOST_AHEAD / ring.span as usize).min(MOST_STAGES);
        let choices =
            (2..=MOST_STAGES).flat_map(|input| (2..=most).map(move |stages| (input, stages))).filter(is_valid);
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

/// A kernel of `gemm.cu`.
#[derive(Clone, Copy)]
struct Width {
    tokens: usize,
    /// Its names with the common formats, and with all.
    names: [Option<&'static CStr>; 2],
    /// The nanoseconds that an H100's multiprocessor takes for a chunk of one block, and of two at once.
    chunk_times: [usize; 2],
}

const WIDTHS: [Width; 3] = [
    Width { tokens: 32, names: [Some(c"gemm_32"), None], chunk_times: [290, 490] },
    Width { tokens: 64, names: [Some(c"gemm_64"), Some(c"gemm_64_all")], chunk_times: [335, 570] },
    Width { tokens: 128, names: [Some(c"gemm_128"), Some(c"gemm_128_all")], chunk_times: [410, 800] },
];

impl Width {
    /// About how many nanoseconds a product takes on an H100. Only the ratios matter.
    fn time(self, hardware: &Hardware, tiles: usize, chunks: usize, splits: usize) -> usize {
        // A block that shares its tile leaves the epilogue to the next launch.
        let start_and_end = if splits > 1 { 1500 } else { 4500 };
        // A launch adds up the splits, whose sums pass twice through the cache.
        const ADDING: usize = 2000;
        const SUMS_IN_A_NANOSECOND: usize = 500;
        let blocks = tiles.saturating_mul(splits);
        let (each, own_chunks) = (blocks.div_ceil(hardware.multiprocessors), chunks.div_ceil(SLAB as usize * splits));
        let [alone, paired] = self.chunk_times.map(|chunk| own_chunks * SLAB as usize * chunk + start_and_end);
        let adding = if splits > 1 { ADDING + blocks * self.tokens * TILE_ROWS / SUMS_IN_A_NANOSECOND } else { 0 };
        (each / 2).saturating_mul(paired).saturating_add(each % 2 * alone + adding)
    }
}

/// Whether `finish_by_rows` suits a chain over rows of this length.
fn is_separable(chain: &Chain, row: u64) -> bool {
    let suits = |layout: &Layout, dtypes: &[DType]| layout.has_quads_of(dtypes) && layout.separates(row);
    let is_stage = |Stage { operand, token_length, .. }: &Stage| {
        // An operand that repeats its first axis must do so for the whole row.
        let is_even = operand.strides[0] != 0 || operand.rank == 1 || operand.lengths[0].value >= row;
        (operand.rank == 0 || suits(operand, &[DType::F32]) && is_even) && [0, row].contains(&token_length.value)
    };
    suits(&chain.sink.values, &[DType::F32, DType::F16])
        && chain.sink.row_length.value.is_multiple_of(row)
        && chain.stages[..chain.count as usize].iter().all(is_stage)
}

pub(super) fn encode(encoder: &mut Encoder, groups: &Groups, input: Input, jobs: &[Job]) -> Result<()> {
    let hardware = encoder.hardware;
    let (strips, chunks) = (jobs.iter().map(Job::strips).sum::<usize>(), groups.depth.div_ceil(CHUNK as usize));
    let takes_all = !hardware.has_lean_kernels() || jobs.iter().any(|job| job.packing.is_rare());
    let fits = |tokens, job: &Job| {
        Pipeline::new(hardware, tokens, job.packing.ring(), 0).shared_bytes + Launch::args_bytes::<GemmArgs>()
            <= hardware.shared_per_block
    };
    let kernels = WIDTHS.into_iter().filter_map(|width| Some((width, width.names[usize::from(takes_all)]?)));
    let kernels = kernels.filter(|(width, _)| width.tokens <= 64 || jobs.iter().all(|job| fits(width.tokens, job)));
    let choices = kernels.flat_map(|(width, name)| {
        let tiles = strips.saturating_mul(groups.full_batches(width.tokens));
        let most = (4 * hardware.multiprocessors / tiles).min(chunks / LEAST_SPLIT).clamp(1, MOST_SPLITS as usize);
        (1..=most).map(move |splits| (width.time(hardware, tiles, chunks, splits), width, name, splits))
    });
    let (time, Width { tokens, .. }, name, splits) =
        choices.min_by_key(|choice| choice.0).expect("a width of 64 is always there");
    if experts::time(hardware, groups, jobs).is_some_and(|own| own < time) {
        return experts::encode(encoder, groups, input, jobs);
    }

    let prepared = prepare(encoder, groups, input, tokens)?;
    // Blocks take all the room that their number leaves them, or some would be put together needlessly.
    let blocks = strips.saturating_mul(prepared.batch_count as usize * splits);
    let room = hardware.share_of_shared(blocks.div_ceil(hardware.multiprocessors).min(2));
    let (mut shared, mut launches, mut additions) = (0, Vec::new(), Vec::new());
    for job in jobs {
        let Pipeline { input_stages, ring, shared_bytes } = Pipeline::new(hardware, tokens, job.packing.ring(), room);
        let own_tiles = job.strips().saturating_mul(prepared.batch_count as usize);
        let is_separable = is_separable(&job.args.chain, job.args.rows.into()).into();
        let (input_stages, product) = (input_stages as u32, job.args);
        let mut args =
            GemmArgs { product, prepared, ring, input_stages, splits: splits as u32, is_separable, partials: 0 };
        if splits > 1 {
            args.partials = encoder.scratch(&[own_tiles, splits, tokens, TILE_ROWS, size_of::<f32>()]);
            additions.push(((own_tiles * tokens * TILE_ROWS / 4 / THREADS as usize) >> product.has_gate, args));
        }
        shared = shared.max(shared_bytes);
        launches.push((own_tiles * splits, args));
    }
    let function = Function(if takes_all { "gemm_all" } else { "gemm" }, name);
    encoder.launch_jobs(Block(function, THREADS, shared), &launches)?;
    if splits > 1 {
        encoder.launch_jobs(Block(Function("splits", c"add_splits"), THREADS, 0), &additions)?;
    }
    Ok(())
}
