//! The slack of a recurrence's results and states.
//!
//! Value by value, the worst case of the delta rule doubles with each token, though the rule itself only shrinks an
//! error. So each row of a head's state has one slack, for the Euclidean length of its error.

use super::{Operand, Row, exp_roundings};
use crate::slack::{Slack, TINY};
use std::ops::Range;
use tensorite_base::{Gives, Recurrence};

/// Values with their slack.
type Values = Vec<(f64, Slack)>;

pub(super) fn slack(op: Recurrence, gives: Gives, inputs: &[Operand]) -> Option<Vec<Slack>> {
    let (own, [states, starts, from, to]) = inputs.split_last_chunk()?;
    let (tokens, width) = (own[0].shape[0], states.shape.row_len());
    // Each row of a state gives one result for each token.
    let rows: usize = states.shape[1..states.shape.len() - 1].iter().product();
    let (mut results, mut stored) = (vec![Slack::EXACT; tokens * rows], states.slack.clone());
    for sequence in 0..starts.values.len() {
        let start = |index: usize| starts.values.get(index).map_or(tokens, |&start| start as usize);
        let slot = |ids: &Operand| usize::try_from(ids.values[sequence] as i64).ok();
        for row in 0..rows {
            let value =
                |index| slot(from).map_or((0.0, Slack::EXACT), |at| states.at((at * rows + row) * width + index));
            let (state, tokens) = ((0..width).map(value).collect(), start(sequence)..start(sequence + 1));
            let mut result = |token: usize, slack: Slack| results[token * rows + row] = slack + Slack::up_to(TINY);
            let last = match op {
                Recurrence::Convolution => convolution(own, row, state, tokens, &mut result),
                Recurrence::Linear { scale } => matrix_row(own, (scale, false), row, state, tokens, &mut result),
                Recurrence::Delta { scale } => matrix_row(own, (scale, true), row, state, tokens, &mut result),
                _ => return None,
            };
            if let Some(slot) = slot(to) {
                stored[(slot * rows + row) * width..][..width].copy_from_slice(&last);
            }
        }
    }
    Some(if gives == Gives::States { stored } else { results })
}

fn convolution(
    inputs: &[Operand],
    channel: usize,
    mut window: Values,
    tokens: Range<usize>,
    result: &mut dyn FnMut(usize, Slack),
) -> Vec<Slack> {
    let (x, (weights, weight_slack)) = (&inputs[0], inputs[1].row(channel));
    for token in tokens {
        window.push(x.at(token * x.shape[1] + channel));
        let terms = || window.iter().zip(weights.iter().map(|&weight| f64::from(weight)));
        let inherited: Slack = terms().zip(weight_slack).map(|((&(x, slack), w), &own)| slack * w + own * x).sum();
        result(token, inherited + Slack::of_sum(weights.len(), terms().map(|(&(x, _), w)| (x * w).abs()).sum()));
        window.remove(0);
    }
    window.into_iter().map(|(_, slack)| slack).collect()
}

fn length(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

/// The length of a vector, and the slack of its error's.
fn measure((values, slack): Row) -> (f64, Slack) {
    (length(values.iter().map(|&value| value.into())), error_length(slack.iter().copied()))
}

fn error_length(slack: impl Iterator<Item = Slack> + Clone) -> Slack {
    let bound = length(slack.map(Slack::bound));
    Slack { worst: bound, deviation: bound }
}

/// Follows one row of one head's matrix.
fn matrix_row(
    inputs: &[Operand],
    (scale, is_delta): (f32, bool),
    row: usize,
    state: Values,
    tokens: Range<usize>,
    result: &mut dyn FnMut(usize, Slack),
) -> Vec<Slack> {
    let [queries, keys, log_decays, values, rates] = std::array::from_fn(|index| &inputs[index]);
    let (heads, e) = (rates.shape[1..].iter().product::<usize>(), values.shape.row_len());
    let mut error = error_length(state.iter().map(|own| own.1));
    let mut state = Vec::from_iter(state.iter().map(|own| own.0));
    let dot = |state: &[f64], other: &[f32]| state.iter().zip(other).map(|(a, &b)| a * f64::from(b)).sum::<f64>();
    // The error of a row's product with a vector.
    let of_dot = |state: &[f64], error: Slack, other: Row| {
        let (own_length, (other_length, other_error)) = (length(state.iter().copied()), measure(other));
        let size = state.iter().zip(other.0).map(|(a, &b)| (a * f64::from(b)).abs()).sum();
        error * (other_length + other_error.bound()) + other_error * own_length + Slack::of_sum(state.len(), size)
    };
    for token in tokens {
        let head = token * heads + row / e;
        let (key, (logs, log_slack)) = (keys.row(head), log_decays.row(head));
        let ((rate, rate_slack), (mut change, mut change_slack)) = (rates.at(head), values.at(head * e + row % e));

        let (mut greatest, mut moved) = (0.0, Vec::new());
        for ((own, &log), &slack) in state.iter_mut().zip(logs).zip(log_slack) {
            let (decay, growth) = (f64::from(log).exp(), slack.bound().exp());
            (*own, greatest) = (*own * decay, f64::max(greatest, decay * growth));
            moved.push((slack * growth + Slack::roundings(exp_roundings(log.into()) + 1.0, 1.0)) * *own);
        }
        error = error * greatest + error_length(moved.into_iter());

        let (key_length, key_error) = measure(key);
        if is_delta {
            // What the row's own error does to the change is in this factor.
            error = error * (1.0 - rate * key_length * key_length).abs().max(1.0);
            (change, change_slack) = (change - dot(&state, key.0), change_slack + of_dot(&state, Slack::EXACT, key));
        }
        change_slack = change_slack * rate + rate_slack * change + Slack::roundings(3.0, rate * change);
        state.iter_mut().zip(key.0).for_each(|(own, &key)| *own += rate * change * f64::from(key));
        let stored = Slack::roundings(2.0, length(state.iter().copied())) + Slack::up_to(TINY * state.len() as f64);
        error = error + change_slack * key_length + key_error * (rate * change) + stored;

        let query = queries.row(head);
        result(token, (of_dot(&state, error, query) + Slack::roundings(3.0, dot(&state, query.0))) * scale.into());
    }
    vec![error; state.len()]
}
