//! Layers that carry a state from token to token: Mamba, the gated delta rule, and their short convolution.

use crate::{State, Value};
use tensorite_base::{Gives, Op, Recurrence, Result, ensure};

/// The sequences whose tokens lie end to end in a [recurrence](Value::recurrence). Each field is a vector of integers
/// with an item for each sequence.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Sequences<'g> {
    /// Its first token. They begin with 0 and never fall, and the last sequence has the remaining tokens.
    pub starts: Value<'g>,
    /// The slot whose state it starts with, or -1 for zeros.
    pub from: Value<'g>,
    /// The slot that gets its last state, or -1 for none. No other sequence may name that slot.
    pub to: Value<'g>,
}

impl<'g> Sequences<'g> {
    /// Sequences with these first tokens, first slots and last slots.
    pub fn new(starts: Value<'g>, from: Value<'g>, to: Value<'g>) -> Self {
        Self { starts, from, to }
    }
}

impl<'g> Value<'g> {
    /// Runs a recurrence from these `f32` slots of states, and gives each token's results and the new slots.
    ///
    /// The inputs are those that the [`Recurrence`] lists. Queries, keys, decays and rates broadcast, so heads may
    /// share keys, and a head's columns a decay. To change a cache in place, use [`State::recurrence`].
    #[track_caller]
    pub fn recurrence(self, recurrence: Recurrence, inputs: &[Self], sequences: Sequences<'g>) -> Result<(Self, Self)> {
        self.op("recurrence", || {
            let operands = operands(recurrence, inputs, self, sequences)?;
            let give = |gives| operands[0].compute(Op::Recurrence(recurrence, gives), operands[1..].iter().copied());
            Ok((give(Gives::Results)?, give(Gives::States)?))
        })
    }
}

impl<'g> State<'g> {
    /// [`Value::recurrence`] on slots that change in place. It gives each token's results.
    #[track_caller]
    pub fn recurrence(
        self,
        recurrence: Recurrence,
        inputs: &[Value<'g>],
        sequences: Sequences<'g>,
    ) -> Result<Value<'g>> {
        sequences.starts.op("recurrence", || {
            let mut operands = operands(recurrence, inputs, self.read()?, sequences)?;
            let results =
                operands[0].compute(Op::Recurrence(recurrence, Gives::Results), operands[1..].iter().copied())?;
            operands.remove(inputs.len());
            self.write(Op::Recurrence(recurrence, Gives::States), &operands).map(|()| results)
        })
    }
}

/// All of the op's inputs, broadcast as it wants them.
fn operands<'g>(
    recurrence: Recurrence,
    inputs: &[Value<'g>],
    states: Value<'g>,
    Sequences { starts, from, to }: Sequences<'g>,
) -> Result<Vec<Value<'g>>> {
    let mut own = inputs.to_vec();
    if let (Recurrence::Linear { .. } | Recurrence::Delta { .. }, [like_keys @ .., values, rates]) =
        (recurrence, &mut own[..])
    {
        ensure!(
            like_keys.len() == 3,
            "needs queries, keys, log-decays, values and rates, and got {} inputs",
            inputs.len()
        );
        let heads = &values.shape()[..values.last_axis()?];
        for input in like_keys {
            *input = input.broadcast(&[heads, &[states.shape().row_len()]].concat())?;
        }
        *rates = rates.broadcast(heads)?;
    }
    Ok([own, vec![states, starts, from, to]].concat())
}
