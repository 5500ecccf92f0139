//! Finds the period of a pass over many tokens, for `kernels/periodic.cu`.

use super::chain::WARP_VALUES;
use crate::args::{Layout, MapArgs, PERIODIC_THREADS, PERIODS, PeriodicArgs, Stage};
use tensorite_base::DType;
use tensorite_plan::STAGE_RMS_NORM;

/// Shorter periods are joined, so that few threads are left over at the end of each.
const LEAST_PERIOD: u64 = 2048;
/// Fewer values would not fill the device anyway.
const LEAST_LENGTH: u64 = 1 << 16;
const USUAL_THREADS: u64 = 256;

impl Layout {
    /// The values of one step along the outermost axis.
    fn period(&self) -> u64 {
        self.lengths[..self.rank.saturating_sub(1) as usize].iter().map(|own| own.value).product()
    }

    /// The bytes that a multiple of those moves on.
    fn step(&self, values: u64) -> u64 {
        self.strides[self.rank.saturating_sub(1) as usize].wrapping_mul(values / self.period())
    }
}

/// The least multiple of both.
fn common_multiple(a: u64, b: u64) -> Option<u64> {
    let (mut divisor, mut rest) = (a, b);
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    (a / divisor).checked_mul(b)
}

/// The arguments and the blocks, if the kernel suits the pass.
pub(super) fn arrange(pass: &MapArgs) -> Option<(PeriodicArgs, usize)> {
    let (source, sink, stages) = (&pass.source, &pass.chain.sink, &pass.chain.stages[..pass.chain.count as usize]);
    // A rope's heads and wide norms are rows. Other stages fit in any row that is whole warps.
    let has_rows = |stage: &&Stage| stage.is_rope() || stage.width > WARP_VALUES as u64;
    let width = stages.iter().find(has_rows).map_or(0, |stage| stage.width);
    let width = if (WARP_VALUES as u64).is_multiple_of(width) || width == 0 { WARP_VALUES as u64 } else { width };
    let suits = |stage: &Stage| match stage.kind {
        _ if !width.is_multiple_of(stage.width) => false,
        _ if stage.is_rope() => {
            let has_quads = stage.dims.is_multiple_of(8) && stage.width.is_multiple_of(4);
            has_quads && stage.tokens.value * stage.token_length.value == pass.length
        }
        kind if stage.width > WARP_VALUES as u64 => kind == STAGE_RMS_NORM as u32 && stage.width == width,
        _ if stage.width > 1 => stage.width.is_power_of_two() && stage.width >= 4,
        _ => stage.operand.rank == 0 || stage.operand.has_quads_of(&[DType::F32]),
    };
    let holders = width.div_ceil(4).next_multiple_of(32);
    let fits = pass.length >= LEAST_LENGTH && width.is_multiple_of(4) && holders <= PERIODIC_THREADS.into();
    let is_plain = source.values.has_plain_rows(4);
    if !(fits && is_plain && sink.values.has_quads_of(&[DType::F32, DType::F16]) && stages.iter().all(suits)) {
        return None;
    }

    let of_stages = stages.iter().flat_map(|stage| [stage.operand.period(), stage.token_length.value.max(1)]);
    let of_ids = [source, sink].map(|table| table.row_length.value.max(1) * table.ids.layout.period());
    let least = of_stages
        .chain([source.values.period(), sink.values.period()])
        .chain(of_ids)
        .try_fold(width, common_multiple)?;
    let period = least * LEAST_PERIOD.div_ceil(least);
    if period > pass.length / u64::from(PERIODS) {
        return None;
    }
    let block_rows = (USUAL_THREADS / holders).max(1);
    let across = (period / width).div_ceil(block_rows);
    let step = |stage: &Stage| match stage.is_rope() {
        true => period / stage.token_length.value * 2 * stage.dims * size_of::<f32>() as u64,
        false => stage.operand.step(period),
    };
    let args = PeriodicArgs {
        pass: MapArgs { holders: holders as u32, block_rows: block_rows as u32, ..*pass },
        period,
        source_step: source.values.step(period),
        sink_step: sink.values.step(period),
        ids_steps: [source, sink].map(|table| table.ids.layout.step(period / table.row_length.value.max(1))),
        steps: pass.chain.stages.each_ref().map(step),
        width: width as u32,
        across: across.try_into().ok()?,
    };
    Some((args, (across * pass.length.div_ceil(period * u64::from(PERIODS))) as usize))
}
