//! Shares out a product with few tokens, for `kernels/stream.cuh`.

use super::encoder::Encoder;
use super::product::{Groups, Job};
use super::sequence::{head_bytes, spare_bytes};
use crate::args::{
    CHUNK, Input, PANEL, RING_HEAD_BYTES, SLAB, SLAB_BYTES, STREAM_WARPS as WARPS, SlabsArgs, Stage, StreamArgs,
};
use crate::hardware::Hardware;
use tensorite_base::View;
use tensorite_plan::STAGE_ROPE;

/// The columns of one step of the tensor cores.
const MOST_TOKENS: usize = 8;
/// Each row reads its expert for itself. With more rows than this, enough of them share one to be worth sorting.
const MOST_EXPERT_ROWS: usize = 32;
/// Or slabs. Each part takes a ticket, and more are better served by tiles.
const MOST_PANELS_IN_ALL: usize = 1 << 22;
/// The blocks that make a few tokens' slabs, unless a warp would then have more than so many.
const SLAB_MAKERS: usize = 8;
const MOST_SLABS: usize = 8;
/// The panels whose results one warp can finish, and how many warps do that for a lone token.
const FINISHED_PANELS: usize = 8;
const LONE_FINISHERS: usize = 2;
/// For one token and for several. More keep no more of the memory busy, and hold up other reads.
const MOST_STAGES: [usize; 2] = [2, 3];
/// Of shared memory, the sums may have a third, or what two stages and the arguments of a layer's other steps leave.
const SUMS_SHARE: usize = 3;
const MOST_SUMS_BYTES: usize = 64 << 10;
const NEIGHBOURS_BYTES: usize = 16 << 10;
/// For each warp that finishes, each lane's place in the sink and its operands for one stage.
const SINKS_BYTES: usize = 32 * size_of::<u64>();
const OPERANDS_BYTES: usize = 32 * 8 * size_of::<f32>();

pub(super) fn suits(groups: &Groups, input: &Input, jobs: &[Job], has_experts: bool) -> bool {
    let is_few = groups.tokens <= MOST_TOKENS
        && (!has_experts || groups.count <= MOST_EXPERT_ROWS)
        && groups.count.saturating_mul(groups.depth.div_ceil((SLAB * CHUNK) as usize)) <= MOST_PANELS_IN_ALL
        && jobs.iter().all(|job| job.args.rows.div_ceil(PANEL) as usize <= MOST_PANELS_IN_ALL / groups.count);
    is_few && input.has_plain_rows(groups.depth)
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

/// Gives out the multiprocessors one by one, each to the job whose busiest block has the most to do.
fn share_out(jobs: &[Job], multiprocessors: usize) -> Vec<usize> {
    let mut blocks = vec![1; jobs.len()];
    for _ in jobs.len()..multiprocessors {
        let load = |&index: &usize| {
            let job = &jobs[index];
            // With several tokens, unpacking a weight takes about as long as reading half a byte.
            let unpacking = if job.args.tokens > 1 { job.args.depth as usize * PANEL as usize / 2 } else { 0 };
            let panel = job.packing.panel_bytes() + unpacking;
            ((job.units().div_ceil(blocks[index]) * job.unit()) << job.args.has_gate).saturating_mul(panel)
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

/// How a job is cut and worked on if each group has this many blocks, and the shared memory that it takes, if it fits in `room`.
fn arrange(job: &Job, input: Input, tokens: usize, blocks: usize, room: usize) -> Option<(StreamArgs, usize)> {
    let panels = job.units().div_ceil(blocks) * job.unit();
    let (mut ring, unit, gate) = (job.packing.ring(), job.unit(), job.args.has_gate);
    let (slabs, stage_bytes) =
        ((ring.chunks as usize).div_ceil(SLAB as usize), (WARPS * ring.span * ring.chunk_bytes) as usize);
    let (finishers, of_token) = if tokens == 1 { (LONE_FINISHERS, LONE_FINISHERS) } else { (MOST_TOKENS, 1) };
    let has_operands = |stage: &Stage| stage.kind == STAGE_ROPE as u32 || stage.operand.rank > 0;
    let early = &job.args.chain.stages[..(job.args.chain.count as usize).min(WARPS as usize / finishers - 1)];
    let ready_stages = early.iter().rposition(has_operands).map_or(0, |last| last + 1);
    let operands = finishers * (SINKS_BYTES + ready_stages * OPERANDS_BYTES);
    let fixed = RING_HEAD_BYTES as usize + operands;
    let least_room = room.checked_sub(fixed + stage_bytes)?.min(room / SUMS_SHARE);
    let sums_room =
        room.saturating_sub(fixed + 2 * stage_bytes + NEIGHBOURS_BYTES).max(least_room).min(MOST_SUMS_BYTES);

    // A team of 2^sharing warps shares some panels. Where the sums do not fit, each block takes several parts.
    let panel_bytes = |sharing: u32| (tokens * PANEL as usize * size_of::<f32>()) << (sharing + gate);
    let most_panels = |sharing| (of_token * FINISHED_PANELS).min(sums_room / panel_bytes(sharing)) / unit * unit;
    let turns = |sharing| panels.div_ceil(most_panels(sharing));
    let parts = |sharing| (blocks * turns(sharing)).min(job.units());
    let longest = |sharing| job.units().div_ceil(parts(sharing)) * unit;
    // In each, the most units that a warp multiplies, and the most slabs that one takes in.
    let work = |sharing: u32| {
        let slots = (longest(sharing) << gate).div_ceil(WARPS as usize >> sharing);
        let start = |member: usize| (slabs * slots * member) >> sharing;
        let taken = (0..1 << sharing).map(|member| start(member + 1).div_ceil(slots) - start(member) / slots);
        ((slabs * slots).div_ceil(1 << sharing), taken.max().unwrap_or(0))
    };
    // Taking in a slab costs about as much as a unit.
    let sharings = (0..=WARPS.ilog2()).filter(|&sharing| most_panels(sharing) > 0);
    let sharing = sharings.min_by_key(|&own| turns(own) * (work(own).0 + work(own).1))?;

    let fixed = fixed + longest(sharing) * panel_bytes(sharing);
    let wanted = work(sharing).0 * SLAB as usize / ring.span as usize;
    let stages = ((room - fixed).saturating_sub(NEIGHBOURS_BYTES) / stage_bytes)
        .clamp(1, wanted.min(MOST_STAGES[usize::from(tokens > 1)]));
    ring.stages = stages as u32;
    let args = StreamArgs {
        product: job.args,
        input,
        slabs: 0,
        ready_stages: ready_stages as u32,
        ring,
        sharing,
        parts: parts(sharing) as u32,
        panels: (job.units() / parts(sharing) * unit) as u32,
        longer_parts: (job.units() % parts(sharing)) as u32,
        unit: unit as u32,
    };
    Some((args, fixed + stages * stage_bytes))
}

/// The task that makes several tokens ready.
fn slabs(encoder: &mut Encoder, groups: &Groups, input: Input) -> SlabsArgs {
    let (rows, count) = (groups.count * groups.tokens, groups.depth.div_ceil((SLAB * CHUNK) as usize));
    let sharers = (SLAB_MAKERS * WARPS as usize / rows).max(count.div_ceil(MOST_SLABS)).min(count);
    let slabs = encoder.scratch(&[groups.count, count, SLAB_BYTES as usize]);
    let [rows, tokens, depth, sharers] = [rows, groups.tokens, groups.depth, sharers].map(|own| own as u32);
    SlabsArgs { input, slabs, rows, tokens, depth, sharers }
}

/// Each job's parts and arguments, and the shared memory that they take, if they fit in one sequence.
fn tasks(
    hardware: &Hardware,
    groups: &Groups,
    input: Input,
    jobs: &[Job],
) -> Option<(Vec<(usize, StreamArgs)>, usize)> {
    let args: usize = jobs.iter().map(|job| size_of::<StreamArgs>() - spare_bytes(&job.args.chain)).sum();
    let room = hardware.shared_per_block - head_bytes(size_of::<SlabsArgs>() + args);
    let (mut tasks, mut shared) = (Vec::new(), 0);
    for (job, blocks) in jobs.iter().zip(share_out(jobs, hardware.multiprocessors / groups.count)) {
        let (args, bytes) = arrange(job, input, groups.tokens, blocks, room)?;
        shared = shared.max(bytes);
        tasks.push((groups.count * args.parts as usize, args));
    }
    Some((tasks, shared))
}

/// Says whether it could. On some GPUs, the larger formats' rings leave room for only one product, or for none.
pub(super) fn encode(
    encoder: &mut Encoder,
    groups: &Groups,
    input: Input,
    jobs: &[Job],
    experts: Option<&View>,
) -> bool {
    let in_sets =
        |size| jobs.chunks(size).map(|set| tasks(encoder.hardware, groups, input, set)).collect::<Option<Vec<_>>>();
    let Some(sets) = in_sets(jobs.len()).or_else(|| in_sets(1)) else { return false };
    let mut slabs = (groups.tokens > 1).then(|| slabs(encoder, groups, input));
    let address = slabs.map_or(0, |own| own.slabs);
    for (mut tasks, shared) in sets {
        tasks.iter_mut().for_each(|task| task.1.slabs = address);
        encoder.stream(shared, slabs.take(), &tasks, jobs.iter().any(|job| job.packing.is_rare()), experts);
    }
    true
}
