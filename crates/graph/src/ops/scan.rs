//! Recurrences: the scans of state-space and linear-attention models.

use super::assemble::MAX_ROUNDS;
use crate::Value;
use tensorite_base::{Result, ensure};

impl Value<'_> {
    /// Carries this state through a sequence, and gives the results and the last state.
    ///
    /// `step` takes the state and what each of `sequences` holds at one index of `axis`, and gives a result and the next
    /// state. The results are stacked along `axis`. The steps are unrolled, and there may be from 1 to 65,536.
    #[track_caller]
    pub fn scan<const N: usize>(
        self,
        axis: usize,
        sequences: [Self; N],
        mut step: impl FnMut(Self, [Self; N]) -> Result<(Self, Self)>,
    ) -> Result<(Self, Self)> {
        let len = self.op("scan", || {
            let len = sequences.first().map_or(Ok(0), |first| first.len(axis))?;
            ensure!((1..=MAX_ROUNDS).contains(&len), "there are {len} steps, and may be from 1 to {MAX_ROUNDS}");
            for other in sequences {
                ensure!(
                    other.len(axis)? == len,
                    "{} and {} differ on axis {axis}",
                    sequences[0].shape(),
                    other.shape()
                );
            }
            Ok(len)
        })?;
        // The step is the user's code, whose errors name their own lines.
        let (mut state, mut results) = (self, Vec::with_capacity(len));
        for index in 0..len {
            let mut items = sequences;
            for item in &mut items {
                *item = item.at(axis, index)?;
            }
            let result;
            (result, state) = step(state, items)?;
            results.push(result.unsqueeze(axis)?);
        }
        Ok((results[0].concat(axis, &results[1..])?, state))
    }

    /// Linear attention with a decaying state, as in gated linear attention, RetNet and Mamba. It gives the results
    /// `[batch, t, heads, e]` and the last state.
    ///
    /// This value is the state `[batch, heads, e, d]`. For each token it becomes `state · decay + value ⊗ key`, and
    /// the result is its product with the query. Queries and keys are `[batch, t, heads, d]`, and values
    /// `[batch, t, heads, e]`. The decays are like the keys, or have one value for each head.
    ///
    /// The tokens are unrolled. [`recurrence`](Self::recurrence) takes the decays' logarithms, and runs as one step.
    #[track_caller]
    pub fn linear_attention(self, queries: Self, keys: Self, values: Self, decays: Self) -> Result<(Self, Self)> {
        self.op("linear_attention", || {
            self.check_recurrence([queries, keys, values])?;
            self.scan(1, [queries, keys, values, decays], |state, [query, key, value, decay]| {
                let state = state.remember(key, value, decay, None)?;
                Ok((state.recall(query)?, state))
            })
        })
    }

    /// The gated delta rule. It is [`linear_attention`](Self::linear_attention), but what is stored for a key is
    /// `rate · (value - what the decayed state holds for that key)`. The rates are `[batch, t, heads, 1]`.
    #[track_caller]
    pub fn delta_attention(
        self,
        queries: Self,
        keys: Self,
        values: Self,
        decays: Self,
        rates: Self,
    ) -> Result<(Self, Self)> {
        self.op("delta_attention", || {
            self.check_recurrence([queries, keys, values])?;
            self.scan(1, [queries, keys, values, decays, rates], |state, [query, key, value, decay, rate]| {
                let state = state.remember(key, value, decay, Some(rate))?;
                Ok((state.recall(query)?, state))
            })
        })
    }

    /// A state `[batch, heads, e, d]` after one more token. With a rate, it follows the delta rule.
    pub(crate) fn remember(self, key: Self, value: Self, decay: Self, rate: Option<Self>) -> Result<Self> {
        let state = (self * decay.unsqueeze(2))?;
        let change = rate.map_or(Ok(value), |rate| (value - state.recall(key))? * rate)?;
        state + change.unsqueeze(3)? * key.unsqueeze(2)
    }

    /// What a state `[batch, heads, e, d]` holds for a key `[batch, heads, d]`.
    pub(crate) fn recall(self, key: Self) -> Result<Self> {
        key.unsqueeze(2)?.linear(self)?.squeeze(2)
    }

    fn check_recurrence(self, operands: [Self; 3]) -> Result<()> {
        let (state, [q, k, v]) = (self.shape(), operands.map(Self::shape));
        let fits = matches!((&state[..], &q[..]), (&[b, h, e, d], &[_, t, ..]) if q[..] == [b, t, h, d] && v[..] == [b, t, h, e]);
        ensure!(fits && q == k, "a state {state}, queries {q}, keys {k} and values {v} do not fit");
        Ok(())
    }
}
