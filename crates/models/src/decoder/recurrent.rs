//! The recurrent mixers, up to the output matrix. Each has a short convolution, and all but LFM2's then a recurrence.

use super::{Past, Scope};
use crate::cache::{self, MATRICES, TAIL};
use crate::runner::step::STATES;
use tensorite::{DType, Graph, Padding, Recurrence, Result, Sequences, State, Value};
use tensorite_families::blocks::{DeltaNet, Mamba};

/// What the delta net adds to the squared length of a query or a key.
const LENGTH_EPS: f32 = 1e-6;

/// A log-decay that leaves nothing of a state in `f32`, and is still small enough to be summed with others.
const FORGET: f32 = -110.0;

/// Those of a step.
pub(super) fn sequences(graph: &Graph, count: usize) -> Result<Sequences<'_>> {
    let input = |index: usize| graph.input(STATES[index], DType::I32, &[count]);
    Ok(Sequences::new(if count == 1 { graph.indices(&[1], &[0]) } else { input(0) }?, input(1)?, input(2)?))
}

impl<'g> Scope<'_, 'g> {
    /// `[t, width]` to `[t, heads · value_size]`.
    pub(super) fn delta_net(&self, x: Value<'g>, block: &DeltaNet) -> Result<Value<'g>> {
        let (&DeltaNet { key_heads, key_size, value_size, .. }, [outer, inner]) = (block, block.heads());
        let (tokens, first_value) = (x.shape()[0], 2 * key_heads * key_size);
        let inputs = match block.has_separate_inputs {
            true => self.linear(x, "ssm_q")?.concat(1, &[self.linear(x, "ssm_k")?, self.linear(x, "ssm_v")?])?,
            false => self.linear(x, "attn_qkv")?,
        };
        let gate = self.linear(x, "attn_gate")?;
        let gate = if block.has_sigmoid_gate { gate.sigmoid() } else { gate.silu() }?;
        let rates = self.linear(x, "ssm_beta")?.sigmoid()?.reshape(&[tokens, outer, inner])?;
        let decays =
            (self.time_steps(x, "ssm_alpha")? * self.required("ssm_a"))?.reshape(&[tokens, outer, inner, 1])?;
        let mixed = self.convolution(inputs, "ssm_conv1d")?.silu()?;

        // Queries and keys get length 1 in one step. That is an RMS norm, over the root of a head's size.
        let (root, both) = ((key_size as f32).sqrt(), mixed.slice(1, ..first_value)?);
        let both = both.reshape(&[tokens, 2, key_heads, key_size])?.rms_norm(LENGTH_EPS / key_size as f32)?;
        let both = (both * root.recip())?;
        let shared = |index| both.at(1, index)?.unsqueeze(if block.is_tiled { 1 } else { 2 });
        let values = mixed.slice(1, first_value..)?.reshape(&[tokens, outer, inner, value_size])?;
        let op = Recurrence::Delta { scale: root.recip() };
        let results = self.recurrence(op, [shared(0)?, shared(1)?, decays, values, rates])?;
        self.norm(results, "ssm_norm")?.reshape(&gate.shape())?.mul(gate)
    }

    /// `[t, width]` to `[t, inner]`.
    pub(super) fn mamba(&self, x: Value<'g>, block: &Mamba) -> Result<Value<'g>> {
        let (&Mamba { groups, ratio, head_size, state_size, .. }, tokens, inner) = (block, x.shape()[0], block.inner());
        let (gate, inputs) = (self.linear(x, "ssm_gate")?.silu()?, self.linear(x, "ssm_xbc")?);
        let steps = self.time_steps(x, "ssm_step")?.reshape(&[tokens, groups, ratio])?;
        let of_heads = |name| self.required(name).reshape(&[groups, ratio, 1]);
        let decays = (steps.unsqueeze(3)? * of_heads("ssm_a"))?;
        let mixed = self.convolution(inputs, "ssm_conv1d")?.silu()?;

        // B is the key, and C the query.
        let values = mixed.slice(1, ..inner)?.reshape(&[tokens, groups, ratio, head_size])?;
        let both = mixed.slice(1, inner..)?.reshape(&[tokens, 2, groups, 1, state_size])?;
        let op = Recurrence::Linear { scale: 1.0 };
        let results = self.recurrence(op, [both.at(1, 1)?, both.at(1, 0)?, decays, values, steps])?;
        let gated = ((values * of_heads("ssm_d"))? + results)?.reshape(&[tokens, inner])?.mul(gate)?;
        self.norm(gated.reshape(&[tokens, groups, inner / groups])?, "ssm_norm")?.reshape(&[tokens, inner])
    }

    /// `[t, width]` to the same.
    pub(super) fn short_convolution(&self, x: Value<'g>) -> Result<Value<'g>> {
        let inputs = self.linear(x, "shortconv.b")?.mul(self.linear(x, "shortconv.x")?)?;
        let gate = self.linear(x, "shortconv.c")?;
        self.convolution(inputs, "shortconv.conv")?.mul(gate)
    }

    fn time_steps(&self, x: Value<'g>, module: &str) -> Result<Value<'g>> {
        (self.linear(x, module)? + self.required("ssm_dt.bias"))?.softplus()
    }

    /// One of the layer's tensors in a context's cache, by the ending of its name.
    pub(super) fn cached(&self, ending: &str) -> Result<Option<State<'g>>> {
        let (Past::Cache(capacity, _), name) = (self.decoder.past, cache::name(self.layer, ending)) else {
            return Ok(None);
        };
        let all = cache::tensors(self.decoder.model, self.layer, capacity)?;
        let (_, ty) = all.iter().find(|(own, _)| *own == name).expect("the layer keeps it");
        self.decoder.graph.state(&name, ty.dtype, &ty.shape).map(Some)
    }

    fn convolution(&self, x: Value<'g>, module: &str) -> Result<Value<'g>> {
        let sums = self.convolve(x, self.required(&format!("{module}.weight")), TAIL)?;
        self.decoder.modules.biased(sums, &self.named(module))
    }

    /// Each channel with its own `weights: [channels, taps]`, of which the last is for the token itself.
    pub(super) fn convolve(&self, x: Value<'g>, weights: Value<'g>, tail: &str) -> Result<Value<'g>> {
        if weights.shape()[1] == 1 {
            return x * weights.squeeze(1);
        }
        match self.cached(tail)?.zip(self.decoder.sequences) {
            Some((tail, sequences)) => tail.recurrence(Recurrence::Convolution, &[x, weights], sequences),
            // How many examples a batch has is not part of its shape, so each tap stops at its example's start.
            None => {
                let (tokens, taps) = (x.shape()[0], weights.shape()[1]);
                let (padded, positions) = (x.pad(0, taps - 1, 0, Padding::ZEROS)?, self.positions()?.unsqueeze(1)?);
                let tap = |tap: usize| {
                    let is_inside = (positions + (tap as f32 + 2.0 - taps as f32))?.step()?;
                    (padded.slice(0, tap..tap + tokens)? * weights.at(1, tap))? * is_inside
                };
                (1..taps).try_fold(tap(0)?, |sum, index| sum + tap(index))
            }
        }
    }

    /// The inputs are the queries, keys, log-decays, values and rates, with two axes of heads.
    fn recurrence(&self, op: Recurrence, mut inputs: [Value<'g>; 5]) -> Result<Value<'g>> {
        if let Some((matrices, sequences)) = self.cached(MATRICES)?.zip(self.decoder.sequences) {
            return matrices.recurrence(op, &inputs, sequences);
        }
        // Likewise, the batch is one sequence here, which forgets all at the start of each example.
        let (graph, [_, keys, decays, values, _]) = (self.decoder.graph, inputs);
        let is_first = (1.0 - self.positions()?)?.relu()?.reshape(&[values.shape()[0], 1, 1, 1])?;
        inputs[2] = (decays + is_first * FORGET)?;
        let (none, shape) =
            (graph.indices(&[1], &[-1])?, [&[1], &values.shape()[1..], &[keys.shape().row_len()]].concat());
        Ok(graph.full(&shape, 0.0)?.recurrence(op, &inputs, Sequences::new(graph.indices(&[1], &[0])?, none, none))?.0)
    }

    pub(super) fn positions(&self) -> Result<Value<'g>> {
        self.decoder.positions.cast(DType::F32)
    }
}
