//! Recurrences, for the shaders of `shaders/recurrence`.

use super::call::{Call, Use};
use super::chain::is_local;
use super::encoder::Encoder;
use super::layout::{Rows, axes_of, has_aligned_rows};
use super::{narrow, no_shader};
use crate::codes::{ACCESS_QUAD, ACCESS_SINGLE};
use crate::hardware::BASE_THREADS;
use tensorite_base::{Recurrence, Result, View};
use tensorite_plan::Recurrent;

/// The widest convolution, whose weights and window a thread keeps.
const MOST_TAPS: usize = 32;
/// The tokens for which a thread of a convolution reads its window once.
const RUN: usize = 8;
/// The quads of a state's row that a thread should keep, and the most that it can. With fewer, the sums across threads
/// take longer than the arithmetic; with more, a model's rows do not fill a large GPU.
const USUAL_QUADS: usize = 8;
const MOST_QUADS: usize = 32;
/// The quads of a batch's keys that a thread has registers for, and the most tokens in a batch.
const ARRIVING_QUADS: usize = 4;
const MOST_BATCHED: usize = 16;

pub(super) fn encode(encoder: &mut Encoder, own: &Recurrent) -> Result<()> {
    match (own.recurrence, &own.inputs[..]) {
        (Recurrence::Convolution, [x, weights]) => convolution(encoder, own, x, weights),
        (Recurrence::Linear { scale }, inputs) => matrix(encoder, own, inputs, scale, false),
        (Recurrence::Delta { scale }, inputs) => matrix(encoder, own, inputs, scale, true),
        (other, _) => Err(no_shader(format_args!("the recurrence {other:?}"))),
    }
}

/// The tokens of an average sequence.
fn mean_length(own: &Recurrent) -> usize {
    own.inputs[0].shape[0].div_ceil(own.starts.shape[0].max(1))
}

fn convolution(encoder: &mut Encoder, own: &Recurrent, x: &View, weights: &View) -> Result<()> {
    let (channels, width) = (weights.shape[0], weights.shape[1]);
    if width > MOST_TAPS {
        return Err(no_shader(format_args!("a convolution over {width} tokens, which is more than {MOST_TAPS}")));
    }
    // If threads share a sequence, no run but the first may reach into the state.
    let run = if mean_length(own) <= 1 { 1 } else { RUN.max(width - 1) };
    let sharers = if own.results.is_some() { mean_length(own).div_ceil(run).max(1) } else { 1 };
    let threads = narrow(channels.saturating_mul(sharers).saturating_mul(own.starts.shape[0]))?;
    let mut call = encoder.call();
    call.sequences(own, false, run)?.divisor(channels)?.divisor(sharers)?.set("WIDTH", width).set("RUN", run);
    call.view("SOURCE", x, Use::Read, false)?.view("WEIGHTS", weights, Use::Read, false)?;
    encoder.dispatch_over("recurrence/convolution", call, threads as usize)
}

fn matrix(encoder: &mut Encoder, own: &Recurrent, inputs: &[View], scale: f32, is_delta: bool) -> Result<()> {
    let [queries, keys, decays, values, rates] = inputs else { return Err(no_shader("these inputs of a recurrence")) };
    let (hardware, last) = (encoder.hardware, keys.rank() - 1);
    let (width, height) = (keys.shape[last], values.shape[last]);
    let heads: usize = keys.shape[1..last].iter().product();
    let by_column = decays.strides[last] != 0 || width == 0;

    let quads = width.div_ceil(4).max(1);
    let lanes = quads.div_ceil(USUAL_QUADS).next_power_of_two().min(hardware.subgroup);
    let (own_quads, rows) = (quads.div_ceil(lanes), BASE_THREADS / lanes);
    let token_bytes = 16 * lanes * own_quads * (2 + usize::from(by_column)) + 8 * rows + 8;
    let room = (hardware.shared_bytes - 16) / token_bytes;
    if own_quads > MOST_QUADS || room == 0 {
        return Err(no_shader(format_args!("a recurrence with keys of {width} values")));
    }
    let most = (ARRIVING_QUADS * rows / own_quads).clamp(1, MOST_BATCHED).min(room);
    let (batch, bands) = (if mean_length(own) <= 1 { 1 } else { 1 << most.ilog2() }, height.div_ceil(rows));

    let mut call = encoder.call();
    call.sequences(own, has_aligned_rows(&own.states, 16), (batch * rows).div_ceil(BASE_THREADS))?
        .divisor(bands)?
        .divisor(heads)?
        .number(height)?
        .float(scale);
    call.set("IS_DELTA", is_delta.into()).set("WIDTH", width);
    call.set("LANES", lanes).set("OWN", own_quads).set("BATCH", batch);
    call.heads("QUERIES", queries)?.heads("KEYS", keys)?;
    if by_column {
        call.heads("COLUMN_DECAYS", decays)?;
    } else {
        let layout = call.walk(decays, Use::Read, &axes_of(decays)[..last], ACCESS_SINGLE)?;
        call.set("HEAD_DECAYS", layout);
    }
    call.view("VALUES", values, Use::Read, false)?.view("RATES", rates, Use::Read, false)?;
    let groups = own.starts.shape[0].saturating_mul(heads).saturating_mul(bands);
    call.operations = values.shape.elements().saturating_mul(8 * width);
    encoder.dispatch("recurrence/matrix", call, BASE_THREADS, groups)
}

impl Call<'_> {
    /// The arguments of `shaders/recurrence/sequences.glsl`, which the shader's own must follow. A thread gives
    /// this many results at once.
    fn sequences(&mut self, own: &Recurrent, state_quads: bool, results: usize) -> Result<&mut Self> {
        if let Some(chain) = &own.results {
            if !chain.stages.iter().all(|stage| is_local(stage, false)) {
                return Err(no_shader("a stage that needs more of a recurrence's results than a thread has"));
            }
            self.chain(&chain.stages, Rows::of_sink(&chain.sink), false)?.set("AHEAD", results);
        }
        let how = if own.stores_states { Use::Write } else { Use::Read };
        self.view("STATES", &own.states, how, state_quads)?.set("STORES_STATES", own.stores_states.into());
        self.view("STARTS", &own.starts, Use::Read, false)?.view("TO", &own.to, Use::Read, false)?;
        self.ids("FROM", &own.from, own.states.shape[0])?;
        self.mark("ARGS").number(own.inputs[0].shape[0])?.number(own.starts.shape[0])
    }

    /// Where each head of `[tokens, heads.., columns]` starts, after the strides within it.
    fn heads(&mut self, name: &'static str, view: &View) -> Result<&mut Self> {
        let (axes, last) = (axes_of(view), view.rank() - 1);
        let access = if has_aligned_rows(view, 4 * view.dtype.block_bytes()) { ACCESS_QUAD } else { ACCESS_SINGLE };
        let layout = self.number(axes[last].1)?.number(axes[0].1)?.walk(view, Use::Read, &axes[1..last], access)?;
        Ok(self.set(name, layout))
    }
}
