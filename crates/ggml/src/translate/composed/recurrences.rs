//! State-space and linear-attention layers. Each node holds the results of all tokens, and then states.

use super::{ROW, Sources, lengths, repeated, stretched};
use tensorite_base::{Result, ensure};
use tensorite_graph::Value;

/// A causal convolution of each channel of `[sequences, channels, time]`.
pub(super) fn short_convolution<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let [x, weights] = s.first()?;
    let windows = x.windows(ROW, weights.shape()[ROW], 1, 1)?.transpose(2, 3)?;
    (windows * weights)?.sum(4)
}

/// Runs `part` over the tokens, in pieces that end at each of the last `count`. Gives all the results, and then the
/// state after each piece, the latest first. Slots for which there is no token hold zeros.
fn with_snapshots<'g>(
    mut state: Value<'g>,
    (tokens, count): (usize, usize),
    part: impl Fn(Value<'g>, &dyn Fn(Value<'g>) -> Result<Value<'g>>) -> Result<(Value<'g>, Value<'g>)>,
) -> Result<Value<'g>> {
    ensure!(tokens > 0 && count > 0, "there are {tokens} tokens and {count} states");
    let (mut results, mut states, mut start) = (Vec::new(), Vec::new(), 0);
    for end in tokens.saturating_sub(count) + 1..=tokens {
        let result;
        (result, state) = part(state, &|x| x.slice(1, start..end))?;
        results.push(result);
        states.insert(0, flat(state)?);
        start = end;
    }
    states.push(state.graph().full(&[count.saturating_sub(tokens) * state.shape().elements()], 0.0)?);
    flat(results[0].concat(1, &results[1..])?)?.concat(0, &states)
}

fn flat(x: Value<'_>) -> Result<Value<'_>> {
    x.reshape(&[x.shape().elements()])
}

/// Mamba's layer is linear attention whose step size scales both the decay and the values.
pub(super) fn selective_scan<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let [states, x, steps, rates, keys, queries, ids] = s.first()?;
    let [sequences, tokens, heads, _] = lengths(x);
    let steps = steps.softplus()?.reshape(&[sequences, tokens, heads, 1])?;
    let (values, decays) = ((x * steps)?, (steps * rates)?.exp()?);
    let (queries, keys) = (stretched(queries, 2, heads)?, stretched(keys, 2, heads)?);
    with_snapshots(states.take(0, flat(ids)?)?, (tokens, s.node.size(0)?), |state, part| {
        state.linear_attention(part(queries)?, part(keys)?, part(values)?, part(decays)?)
    })
}

pub(super) fn delta_net<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let [queries, keys, values, gates, rates, state] = s.first()?;
    let [sequences, tokens, _, width] = lengths(values);
    let shared = |x| repeated(stretched(x, 0, sequences)?, &values.shape());
    let (queries, keys, decays) = (shared((queries * (width as f32).sqrt().recip())?)?, shared(keys)?, gates.exp()?);
    with_snapshots(state, (tokens, s.node.size(0)?), |state, part| {
        state.delta_attention(part(queries)?, part(keys)?, part(values)?, part(decays)?, part(rates)?)
    })
}

/// Sources `[1, tokens, heads, d]` that hold sequences end to end, as `[sequences, t, heads, d]`. Then the state, as
/// `[sequences, heads, d, d]`.
fn sequences<'g, const N: usize>(
    s: &Sources<'g>,
    sources: [usize; N],
    state: usize,
) -> Result<([Value<'g>; N], Value<'g>)> {
    let (state, [_, tokens, heads, width]) = (s.get(state)?, lengths(s.get(sources[0])?));
    let count = state.shape()[2].max(1);
    let inputs = super::array_of(|index| s.get(sources[index])?.reshape(&[count, tokens / count, heads, width]))?;
    Ok((inputs, state.reshape(&[count, heads, width, width])?))
}

/// This state and RWKV-6's have keys outside values, unlike the others.
pub(super) fn gated_attention<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let ([keys, values, queries, decays], state) = sequences(s, [0, 1, 2, 3], 4)?;
    let (results, state) =
        state.transpose(2, 3)?.linear_attention((queries * s.node.float(0))?, keys, values, decays)?;
    flat(results)?.concat(0, &[flat(state.transpose(2, 3)?)?])
}

/// A token reads the state before it changes it, and gets its own value with a bonus.
pub(super) fn rwkv6<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let ([keys, values, queries, decays], state) = sequences(s, [0, 1, 2, 4], 5)?;
    let bonus = s.get(3)?.reshape(&lengths(keys)[2..])?;
    let (earlier, state) =
        state.transpose(2, 3)?.scan(1, [queries, keys, values, decays], |state, [q, k, v, decay]| {
            let next = (state * decay.unsqueeze(2))? + v.unsqueeze(3)? * k.unsqueeze(2);
            Ok((q.unsqueeze(2)?.linear(state)?.squeeze(2)?, next?))
        })?;
    let own = ((queries * keys) * bonus)?.sum(ROW)? * values;
    flat((earlier + own)?)?.concat(0, &[flat(state.transpose(2, 3)?)?])
}

/// Besides decaying, the state changes by what it holds for one vector, times another.
pub(super) fn rwkv7<'g>(s: &Sources<'g>) -> Result<Value<'g>> {
    let (inputs, state) = sequences(s, [0, 1, 2, 3, 4, 5], 6)?;
    let (results, state) = state.scan(1, inputs, |state, items| {
        let [query, decay, key, value, probe, target] = super::array_of(|index| items[index].unsqueeze(2))?;
        let (value, held) = (value.transpose(2, 3)?, probe.linear(state)?.transpose(2, 3)?);
        let state = (((state * decay)? + value * key)? + held * target)?;
        Ok((query.linear(state)?.squeeze(2)?, state))
    })?;
    flat(results)?.concat(0, &[flat(state)?])
}
