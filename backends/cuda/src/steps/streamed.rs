//! Shares out a product with few tokens, for `kernels/stream.cu`.

use super::encoder::{Block, Encoder};
use super::product::{Groups, Job};
use crate::args::{Input, PANEL, Portion, RING_HEAD_BYTES, STREAM_WARPS as WARPS, StreamArgs};
use crate::kernels::{Function, Launch};
use tensorite_base::Result;

/// The columns of one step of the tensor cores.
const MOST_TOKENS: usize = 8;
/// Each row reads its expert for itself. With more rows than this, enough of them share one to be worth sorting.
const MOST_EXPERT_ROWS: usize = 32;
/// Each block has an entry in a table.
const MOST_GROUPS: usize = 4096;
/// How much of a block's weights the launch before asks for: what its multiprocessor can read in the gap between them.
const OPENING_BYTES: usize = 96 << 10;
/// A slab, in chunks.
const SLAB: usize = 4;
/// The panels whose results one warp can finish.
const MOST_PANELS: usize = 8;
/// More keep no more of the memory busy, and filling them delays a block's start.
const MOST_STAGES: usize = 3;
/// Of shared memory: for the sums, at most a third; and for each warp, its squares and where its panels start.
const SUMS_SHARE: usize = 3;
const WARP_BYTES: usize = MOST_TOKENS * size_of::<f32>() + 2 * size_of::<u64>();
/// And for a lone token, each lane's place in the sink and its operands for one stage.
const SINKS_BYTES: usize = 32 * size_of::<u64>();
const OPERANDS_BYTES: usize = 32 * 8 * size_of::<f32>();

pub(super) fn suits(groups: &Groups, input: &Input, has_experts: bool) -> bool {
    let is_few =
        groups.tokens <= MOST_TOKENS && groups.count <= if has_experts { MOST_EXPERT_ROWS } else { MOST_GROUPS };
    is_few
        && input.x.has_plain_rows(groups.depth)
        && (input.factor.rank == 0 || input.factor.has_plain_rows(groups.depth))
}

impl Job {
    /// The panels that must stay together.
    fn unit(&self) -> usize {
        self.granule.div_ceil(PANEL as usize)
    }

    fn units(&self) -> usize {
        (self.args.rows.div_ceil(PANEL) as usize).div_ceil(self.unit())
    }
}

/// Gives out the multiprocessors one by one, each to the job whose blocks have the most to read.
fn share_out(jobs: &[Job], multiprocessors: usize) -> Vec<usize> {
    let mut blocks = vec![1; jobs.len()];
    for _ in jobs.len()..multiprocessors {
        let load = |&index: &usize| {
            let job = &jobs[index];
            ((job.units() * job.unit()) << job.args.has_gate).saturating_mul(job.packing.panel_bytes()) / blocks[index]
        };
        let Some(busiest) = (0..jobs.len()).filter(|&index| blocks[index] < jobs[index].units()).max_by_key(load)
        else {
            break;
        };
        blocks[busiest] += 1;
    }
    // A block that does not shorten the longest is left out, which leaves room for other launches.
    jobs.iter().zip(blocks).map(|(job, blocks)| job.units().div_ceil(job.units().div_ceil(blocks))).collect()
}

/// How a block with this many panels works, and the shared memory that it takes, if it fits in `room`.
fn arrange(job: &Job, input: Input, tokens: usize, panels: usize, room: usize) -> Option<(StreamArgs, usize)> {
    let (mut ring, unit, gate) = (job.packing.ring(), job.unit(), job.args.has_gate);
    let (slabs, stage_bytes) = ((ring.chunks as usize).div_ceil(SLAB), (WARPS * ring.span * ring.chunk_bytes) as usize);
    let operands = if tokens == 1 { SINKS_BYTES + job.args.chain.count as usize * OPERANDS_BYTES } else { 0 };
    let fixed = WARPS as usize * WARP_BYTES + RING_HEAD_BYTES as usize + operands;
    let sums_room = room.checked_sub(fixed + stage_bytes)?.min(room / SUMS_SHARE);

    // 2^sharing warps share a panel's columns.
    let panel_bytes = |sharing: u32| (tokens * PANEL as usize * size_of::<f32>()) << (sharing + gate);
    let round = |sharing| panels.min(MOST_PANELS).min(sums_room / panel_bytes(sharing)) / unit * unit;
    // The slabs that the busiest warp takes in, and the slots that it multiplies by each.
    let work = |sharing: u32| {
        let slots = (round(sharing) << gate).div_ceil(WARPS as usize >> sharing);
        (slabs.div_ceil(1 << sharing) * panels.div_ceil(round(sharing)), slots)
    };
    // Taking in a slab costs about as much as a slot.
    let sharings = (0..=WARPS.ilog2()).filter(|&sharing| 1 << sharing <= slabs && round(sharing) > 0);
    let sharing = sharings.min_by_key(|&sharing| work(sharing).0 * (work(sharing).1 + 1))?;

    let fixed = fixed + round(sharing) * panel_bytes(sharing);
    let wanted = work(sharing).0 * work(sharing).1 * SLAB / ring.span as usize;
    let stages = ((room - fixed) / stage_bytes).min(wanted).min(MOST_STAGES);
    ring.stages = stages as u32;
    Some((
        StreamArgs { product: job.args, input, ring, round: round(sharing) as u32, sharing },
        fixed + stages * stage_bytes,
    ))
}

fn portions(job: &Job, groups: &Groups, blocks: usize) -> impl Iterator<Item = Portion> {
    let (all, panel_bytes, gate) =
        (job.args.rows.div_ceil(PANEL) as usize, job.packing.panel_bytes(), job.args.has_gate);
    let edge = move |block: usize| (job.units() * block / blocks * job.unit()).min(all);
    let is_known = groups.count == 1 && job.args.is_constant != 0 && job.args.experts.layout.rank == 0;
    (0..groups.count * blocks).map(move |index| {
        let (first, end) = (edge(index % blocks), edge(index % blocks + 1));
        let start = |which: usize| job.args.matrices[which].address.wrapping_add((first * panel_bytes) as u64);
        Portion {
            opening: [start(0), if gate == 0 { 0 } else { start(1) }],
            opening_bytes: if is_known { ((end - first) * panel_bytes).min(OPENING_BYTES >> gate) as u32 } else { 0 },
            group: (index / blocks) as u32,
            first_panel: first as u32,
            panels: (end - first) as u32,
        }
    })
}

/// Says whether it could: on some GPUs, the larger formats' rings leave no room for the sums.
pub(super) fn encode(encoder: &mut Encoder, groups: &Groups, input: Input, jobs: &[Job]) -> Result<bool> {
    let room = encoder.hardware.shared_per_block - Launch::args_bytes::<StreamArgs>();
    let (mut shared, mut launches, mut all) = (0, Vec::new(), Vec::new());
    for (job, blocks) in jobs.iter().zip(share_out(jobs, encoder.hardware.multiprocessors / groups.count)) {
        let panels = job.units().div_ceil(blocks) * job.unit();
        let Some((args, bytes)) = arrange(job, input, groups.tokens, panels, room) else { return Ok(false) };
        shared = shared.max(bytes);
        launches.push((groups.count * blocks, args));
        all.extend(portions(job, groups, blocks));
    }
    let name = if groups.tokens == 1 { c"stream_one" } else { c"stream_few" };
    encoder.launch_jobs(Block(Function("stream", name), WARPS * 32, shared), &launches)?;
    encoder.share_portions(&all);
    Ok(true)
}
