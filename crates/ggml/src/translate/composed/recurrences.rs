//! The linear attention of RWKV and its kin. Each node holds the results of all tokens, and then states.

use super::{ROW, Sources, lengths};
use tensorite_base::Result;
use tensorite_graph::Value;

fn flat(x: Value<'_>) -> Result<Value<'_>> {
    x.reshape(&[x.shape().elements()])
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
