//! Gradients of rotary position embeddings.

use super::{no_gradient, rules::Call};
use crate::{Value, expansion::frequencies};
use tensorite_base::{DType, Result, Rope, RopeLayout};

/// The transpose of a rotation turns the other way.
pub(super) fn input<'g>(mut rope: Rope, Call { inputs, gradient, .. }: Call<'_, 'g>) -> Result<Value<'g>> {
    rope.scale = -rope.scale;
    gradient.rope(rope, inputs[1], inputs.get(2).copied())
}

/// A pair `(a, b)` moves along `(-b, a)` as its angle grows, and the angle is inversely proportional to its factor.
pub(super) fn factors<'g>(rope: Rope, Call { inputs, output, gradient, .. }: Call<'_, 'g>) -> Result<Value<'g>> {
    let (shape, pairs, tokens) = (output.shape(), rope.dims / 2, inputs[1].len(0)?);
    let halves = |x: Value<'g>| -> Result<_> {
        let heads = shape[shape.len() - 2];
        let x = x.reshape(&[shape[..shape.len() - 3].iter().product(), tokens, heads, shape.row_len()])?;
        Ok(match rope.layout {
            RopeLayout::Halves | RopeLayout::Sectioned => (x.slice(3, ..pairs)?, x.slice(3, pairs..rope.dims)?),
            RopeLayout::Interleaved => {
                (x.slice(3, ..rope.dims)?.step_by(3, 2)?, x.slice(3, 1..rope.dims)?.step_by(3, 2)?)
            }
            layout => return Err(no_gradient(format_args!("a rope of layout {layout:?}"))),
        })
    };
    let ((a, b), (of_a, of_b)) = (halves(output)?, halves(gradient)?);
    let of_angles = ((a * of_b)? - b * of_a)?.sum(2)?.sum(0)?.reshape(&[tokens, pairs])?;
    let positions = inputs[1].cast(DType::F32)?.reshape(&[tokens, inputs[1].shape().elements() / tokens])?;
    ((of_angles * positions)?.sum(0)?.squeeze(0)? * frequencies(output, rope)?)?.neg()? / inputs[2].sqr()
}
