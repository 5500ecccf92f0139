//! Products with experts that have few tokens each, for `kernels/experts.cu`.

use super::encoder::{Block, Encoder};
use super::prepare::prepare;
use super::product::{Groups, Job};
use crate::args::{CHUNK, GEMM_WARPS as WARPS, GemmArgs, Input, NARROW_BATCH, PANEL, RING_HEAD_BYTES, RingShape};
use crate::hardware::Hardware;
use crate::kernels::Function;
use bytemuck::Zeroable;
use tensorite_base::Result;

const BLOCKS_PER_MULTIPROCESSOR: usize = 2;
/// A deeper ring is no faster, and takes the cache that holds the tokens.
const STAGES: usize = 2;
/// The rings' barriers, and each warp's sums.
const FIXED_BYTES: usize = (RING_HEAD_BYTES + WARPS * NARROW_BATCH * (2 * PANEL + 4) * 4) as usize;

impl Job {
    /// A unit has two panels.
    fn units_in_batch(&self) -> usize {
        self.args.rows.div_ceil((2 * PANEL) >> self.args.has_gate) as usize
    }
}

/// About how many nanoseconds an H100 takes, if the kernel suits these products.
pub(super) fn time(hardware: &Hardware, groups: &Groups, jobs: &[Job]) -> Option<usize> {
    const START: usize = 4000;
    // A multiprocessor's time for a chunk of both panels, and how many of those a unit's epilogue is worth.
    const CHUNK_TIME: usize = 50;
    const EPILOGUE: usize = 3;
    groups.experts().filter(|&(_, count)| count > 0)?;
    let (batches, chunks) = (groups.full_batches(NARROW_BATCH as usize), groups.depth.div_ceil(CHUNK as usize));
    let time = |job: &Job| {
        // The kernel counts units in 32 bits, and at worst each row is a batch.
        let is_countable = u32::try_from(groups.count.saturating_mul(job.units_in_batch())).is_ok();
        let suits = is_countable && job.granule <= PANEL as usize && !job.packing.is_rare();
        let units = batches.saturating_mul(job.units_in_batch()).div_ceil(hardware.multiprocessors);
        suits.then(|| START + units * (chunks + EPILOGUE) * CHUNK_TIME)
    };
    jobs.iter().map(time).sum()
}

pub(super) fn encode(encoder: &mut Encoder, groups: &Groups, input: Input, jobs: &[Job]) -> Result<()> {
    let (hardware, prepared) = (encoder.hardware, prepare(encoder, groups, input, NARROW_BATCH as usize)?);
    let stages = if hardware.copies_asynchronously() { STAGES } else { 1 };
    jobs.iter().try_for_each(|job| {
        let ring = job.packing.ring();
        let stage_bytes = (WARPS * ring.span * ring.chunk_bytes) as usize;
        let ring = RingShape { stages: stages as u32, ..ring };
        let args = GemmArgs { product: job.args, prepared, ring, ..GemmArgs::zeroed() };
        let needed = (prepared.batch_count as usize * job.units_in_batch()).div_ceil(WARPS as usize);
        let block = Block(Function("experts", c"experts"), 32 * WARPS, FIXED_BYTES + stages * stage_bytes);
        encoder.launch(block, needed.min(BLOCKS_PER_MULTIPROCESSOR * hardware.multiprocessors), args)
    })
}
