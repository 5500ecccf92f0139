//! Products on the matrix units, for `shaders/products/coopmat.comp`.

use super::Job;
use super::input::Input;
use super::tiles::{Batches, Tiles};
use crate::codes::{FORM_F16, FORM_F16_CROSSED};
use crate::hardware::{BASE_THREADS, Feature, Shape};
use crate::packing::holds_floats;
use crate::steps::call::Use;
use crate::steps::encoder::Encoder;
use tensorite_base::{DType, Result};

/// The rows of weights that a workgroup takes: one for each thread.
const LINES: usize = BASE_THREADS;
/// Of a line or a token in shared memory.
const PITCH_BYTES: usize = 9 * 16;
/// The tokens whose sums leave together, which no matrix may have more of.
const SLAB: usize = 32;
/// The most that a device's matrices have.
const TOKEN_GRAIN: usize = 16;
/// A part with fewer chunks than this spends more on its sums than on making them.
const LEAST_CHUNKS: usize = 5;

/// How many workgroups the registers of an H100's compute unit hold.
fn resident(tokens: usize, dtype: DType) -> usize {
    // Each token takes one in every thread, and a chunk of more than nibbles takes more on its way.
    let is_wide = 8 * dtype.block_bytes() > 5 * dtype.block_len();
    (512 / (tokens + if is_wide { 132 } else { 100 })).max(2)
}

pub(super) fn encode(
    encoder: &mut Encoder,
    shape: Shape,
    batches: &Batches,
    mut input: Input,
    jobs: &[Job],
) -> Result<()> {
    let hardware = encoder.hardware;
    let room = 1 << (hardware.shared_bytes / PITCH_BYTES - LINES).ilog2();
    // One or two tiles are no larger than they must be. Among more, a last one that is partly empty costs less than a pipeline.
    let (rows, most) = (batches.rows_together(), hardware.tuning.matrix_tokens.min(room));
    let count = if batches.has_experts() || rows > 2 * most { 1 } else { rows.div_ceil(most) };
    let tokens = rows.div_ceil(count).next_multiple_of(TOKEN_GRAIN).min(most);
    let tiles = batches.cut(encoder, tokens)?;
    let form = |job: &Job| if holds_floats(job.dtype()) { FORM_F16 } else { FORM_F16_CROSSED };
    // Experts gather their rows, so that each is prepared only once, and while they are being sorted.
    let repeats = batches.has_experts().then(|| input.drop_repeats());
    let rows = repeats.map(|repeats| Tiles::single(batches.rows / repeats));
    jobs.iter().try_for_each(|job| input.prepare(encoder, rows.as_ref().unwrap_or(&tiles), form(job)))?;

    // A subgroup loads least for its sums if they are a square.
    let subgroups = LINES / hardware.subgroup;
    let down = if tokens >= 96 && tokens.is_multiple_of(2 * TOKEN_GRAIN) && subgroups >= 4 { 2 } else { 1 };
    let shape = match hardware.has(Feature::Coopmat2) {
        // The driver then chooses the instructions, and how to load their operands.
        true => Shape { m: SLAB.min(1 << (tokens / down).trailing_zeros()), n: LINES / (subgroups / down), ..shape },
        false => shape,
    };
    // A workgroup unpacks and multiplies by turns, so each unit needs several. One more than it holds would wait.
    let wanted = hardware.compute_units * jobs.iter().map(|job| resident(tokens, job.dtype())).min().unwrap_or(1);
    let wholes = |job: &Job| job.strips(LINES).saturating_mul(tiles.count);
    let parts =
        (wanted / jobs.iter().map(wholes).fold(0, usize::saturating_add)).min(input.chunks / LEAST_CHUNKS).max(1);

    let mut unfinished = Vec::new();
    for job in jobs {
        let mut call = encoder.call();
        input.describe(&mut call, form(job), false)?;
        job.describe(&mut call, batches, &tiles)?;
        if let Some(repeats) = repeats {
            call.mark("REPEATS").divisor(repeats)?;
        }
        if parts > 1 {
            let (sums, mut finish) = (encoder.scratch(DType::F32, &[wholes(job), parts, tokens, LINES])?, call.clone());
            call.mark("PARTS").divisor(parts)?.address(&sums, Use::Write);
            finish.set("LINES", LINES).mark("PARTS").divisor(parts)?.address(&sums, Use::Read);
            finish.set("BATCH", parts.next_power_of_two().min(8));
            unfinished.push((finish, wholes(job) * tokens * LINES / job.weights.len() / 4));
        }
        call.set("LINES", LINES).set("DOWN", down).set("M", shape.m).set("N", shape.n).set("K", shape.k);
        encoder.dispatch("products/coopmat", call, LINES, wholes(job).saturating_mul(parts))?;
    }
    unfinished.into_iter().try_for_each(|(call, quads)| encoder.dispatch_over("products/finish", call, quads))
}
