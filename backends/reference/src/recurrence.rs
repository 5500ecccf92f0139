//! `Op::Recurrence`, one token at a time.

use crate::memory::zeros;
use crate::ops::{in_range, unknown};
use crate::tensor::{Tensor, indices};
use std::ops::Range;
use tensorite_base::{Gives, Recurrence, Result, ensure};

struct Sequence {
    tokens: Range<usize>,
    from: Option<usize>,
    to: Option<usize>,
}

fn sequences([starts, from, to]: [Tensor; 3], tokens: usize, slots: usize) -> Result<Vec<Sequence>> {
    let (starts, from, to) = (starts.integers()?, from.integers()?, to.integers()?);
    let slot = |id: i64| (id != -1).then(|| in_range(id, slots, "slots")).transpose();
    let sequence = |index: usize| {
        let (start, end) = (starts[index], starts.get(index + 1).copied().unwrap_or(tokens as i64));
        let fits = starts[0] == 0 && 0 <= start && start <= end && end <= tokens as i64;
        ensure!(fits, "sequence {index} starts at token {start} and ends at {end}, of {tokens}");
        Ok(Sequence { tokens: start as usize..end as usize, from: slot(from[index])?, to: slot(to[index])? })
    };
    (0..starts.len()).map(sequence).collect()
}

pub(crate) fn recurrence(
    op: Recurrence,
    gives: Gives,
    inputs: &[Tensor],
    states: Tensor,
    layout: [Tensor; 3],
    out: Tensor,
) -> Result<()> {
    // A state is matrices, each of whose rows gives one result: a matrix for each head, or one with all channels.
    let (heads, [rows, width]) =
        (&states.outer(2)[1..], [2, 1].map(|back| states.shape()[states.shape().len() - back]));
    for sequence in sequences(layout, inputs[0].shape()[0], states.shape()[0])? {
        for head in indices(heads) {
            let part = |tensor: Tensor<'_>, index: usize| tensor.at(&[index]).at(&head).floats();
            let mut state = sequence.from.map_or_else(|| zeros(rows * width), |slot| part(states, slot))?;
            for token in sequence.tokens.clone() {
                let results = match (op, inputs) {
                    (Recurrence::Convolution, &[x, weights]) => convolve(&mut state, &part(x, token)?, weights)?,
                    (Recurrence::Linear { scale } | Recurrence::Delta { scale }, &[q, k, decays, v, rates]) => {
                        let [q, k, decays, v, rate] = [q, k, decays, v, rates].map(|input| part(input, token));
                        let is_delta = matches!(op, Recurrence::Delta { .. });
                        remember(&mut state, is_delta, [&k?, &decays?, &v?], rate?[0]);
                        let (q, row) = (q?, |row: usize| &state[row * width..][..width]);
                        (0..rows).map(|index| f64::from(scale) * dot(row(index), &q)).collect()
                    }
                    _ => return Err(unknown(op)),
                };
                if gives == Gives::Results {
                    out.at(&[token]).at(&head).set_floats(results.into_iter())?;
                }
            }
            if let Some(slot) = sequence.to.filter(|_| gives == Gives::States) {
                for (row, values) in out.at(&[slot]).at(&head).rows().zip(state.chunks(width)) {
                    row.set_floats(values.iter().copied())?;
                }
            }
        }
    }
    Ok(())
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).fold(0.0, |sum, (a, b)| sum + a * b)
}

/// Decays a head's matrix, and adds a token's value for its key.
fn remember(state: &mut [f64], is_delta: bool, [key, log_decays, values]: [&[f64]; 3], rate: f64) {
    let decays = Vec::from_iter(log_decays.iter().map(|log| log.exp()));
    for (row, value) in state.chunks_mut(key.len().max(1)).zip(values) {
        row.iter_mut().zip(&decays).for_each(|(own, decay)| *own *= decay);
        let change = rate * if is_delta { value - dot(row, key) } else { *value };
        row.iter_mut().zip(key).for_each(|(own, key)| *own += change * key);
    }
}

/// Gives each channel's result, and moves its value into the state.
fn convolve(state: &mut [f64], x: &[f64], weights: Tensor) -> Result<Vec<f64>> {
    let len = weights.shape()[1] - 1;
    let channel = |(channel, weights): (usize, Tensor)| {
        let tail = &mut state[channel * len..][..len];
        let window = [tail, &x[channel..=channel]].concat();
        tail.copy_from_slice(&window[1..]);
        Ok(dot(&window, &weights.floats()?))
    };
    weights.rows().enumerate().map(channel).collect()
}
