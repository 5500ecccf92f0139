//! Products on the ordinary arithmetic units, for `shaders/products/dot.glsl`.

use super::Job;
use super::input::{Input, chunk_quads};
use super::tiles::Batches;
use crate::codes::{FORM_F32, FORM_I8, FORM_I16, PANEL};
use crate::hardware::{BASE_THREADS, Feature, Hardware};
use crate::packing::holds_floats;
use crate::steps::encoder::Encoder;
use tensorite_base::{DType, Result};

/// A staged row's room is a multiple of this many chunks, so that few lengths need pipelines of their own.
const STAGING_GRAIN: usize = 32;
/// The shared memory through which sums are exchanged.
const EXCHANGE_BYTES: usize = 8 << 10;
/// The rest of it: a word for each subgroup, and a format's levels.
const SMALL_BYTES: usize = 1 << 10;

/// How a workgroup's threads divide its work.
struct Split {
    threads: usize,
    /// The threads that share a slice of the depth.
    lanes: usize,
    /// The rows of weights that each thread takes.
    slots: usize,
}

impl Split {
    /// Wide workgroups share more of the input, so they are as wide as leaves work for every compute unit.
    fn choose(hardware: &Hardware, lines: usize, tokens: usize, chunks: usize, dtype: DType) -> Self {
        // One token needs many reads in flight, and many tokens need registers and workgroups to take turns.
        let (most_threads, wanted) = match tokens {
            // Unpacking bounds this format, so units that have one workgroup more than others must not be long about it.
            1 if dtype == DType::MXFP4 => (512, hardware.compute_units * 7 / 4),
            1 => (512, hardware.compute_units * 7 / 8),
            2..=8 => (256, hardware.compute_units * 7 / 4),
            _ => (BASE_THREADS, hardware.compute_units * 4),
        };
        let width = 1 << (lines / wanted.max(1)).max(PANEL).ilog2();
        let most_threads =
            if dtype == DType::F32 && lines / width <= hardware.compute_units { 512 } else { most_threads };
        // A chunk of floats fills a thread's registers by itself, and one token's input is too little to share.
        let is_single = tokens == 1 || holds_floats(dtype) && (tokens <= 8 || dtype == DType::F32);
        let most_slots = if is_single { 1 } else { hardware.tuning.dot_slots };
        let slots = most_slots.min(width / PANEL);
        let lanes = (width / slots).min(BASE_THREADS);
        let threads = (lanes * chunks.next_power_of_two()).clamp(BASE_THREADS, most_threads.min(hardware.most_threads));
        Self { threads, lanes, slots }
    }
}

fn form_for(hardware: &Hardware, dtype: DType) -> usize {
    match hardware.matrices {
        _ if holds_floats(dtype) || !hardware.has(Feature::IntDot) => FORM_F32,
        // The device has promised the precision of f16.
        Some(_) => FORM_I16,
        None => FORM_I8,
    }
}

pub(super) fn encode(encoder: &mut Encoder, batches: &Batches, mut input: Input, jobs: &[Job]) -> Result<()> {
    let hardware = encoder.hardware;
    let columns = jobs.iter().map(|job| job.columns * job.weights.len()).sum::<usize>();
    // A router has so few lines that whole tiles would leave units idle.
    let is_narrow = jobs[0].dtype() == DType::F32 && columns <= 2 * hardware.compute_units;
    let most_tokens = if is_narrow { hardware.tuning.dot_tokens.min(8) } else { hardware.tuning.dot_tokens };
    let tokens = batches.rows_together().min(most_tokens).next_power_of_two();
    let tiles = batches.cut(encoder, tokens)?;
    // One row is prepared by every workgroup that needs it, if it fits: that is quicker than another dispatch.
    let staged_quads = |form| input.chunks.max(1).next_multiple_of(STAGING_GRAIN) * chunk_quads(form);
    let fits = |quads: &usize| tokens == 1 && 16 * quads + EXCHANGE_BYTES + SMALL_BYTES <= hardware.shared_bytes;
    let forms = jobs.iter().map(|job| form_for(hardware, job.dtype()));
    let forms: Vec<_> = forms.map(|form| (form, Some(staged_quads(form)).filter(fits))).collect();
    for &(form, _) in forms.iter().filter(|(_, staged)| staged.is_none()) {
        input.prepare(encoder, &tiles, form)?;
    }

    // The products of a step run side by side.
    let lines = columns.saturating_mul(tiles.count);
    for (job, (form, staged)) in jobs.iter().zip(forms) {
        let Split { threads, lanes, slots } = Split::choose(hardware, lines, tokens, input.chunks, job.dtype());
        let mut call = encoder.call();
        input.describe(&mut call, form, staged.is_some())?;
        job.describe(&mut call, batches, &tiles)?;
        call.set("LANES", lanes).set("AHEAD", (tokens == 1 && job.quads).into());
        call.set("SLOTS", slots).set("STAGED", staged.unwrap_or(0));
        call.set("SLAB", tokens.min(EXCHANGE_BYTES / (4 * threads * slots)));
        let shader = if form == FORM_F32 { "products/plain" } else { "products/int_dot" };
        encoder.dispatch(shader, call, threads, job.strips(lanes * slots).saturating_mul(tiles.count))?;
    }
    Ok(())
}
