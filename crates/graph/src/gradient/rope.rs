//! Gradients of rotary position embeddings.

use super::rules::Call;
use crate::{Value, constant::table};
use tensorite_base::{DType, Result, Rope, RopeLayout};

/// The transpose of a rotation turns the other way.
pub(super) fn input<'g>(mut rope: Rope, Call { inputs, gradient, .. }: Call<'_, 'g>) -> Result<Value<'g>> {
    rope.scale = -rope.scale;
    gradient.rope(rope, inputs[1], inputs.get(2).copied())
}

/// A pair `(a, b)` moves along `(-b, a)` as its angle grows, and the angle is inversely proportional to its factor.
pub(super) fn factors<'g>(rope: Rope, Call { inputs, output, gradient, .. }: Call<'_, 'g>) -> Result<Value<'g>> {
    let (shape, pairs, tokens) = (output.shape(), rope.dims / 2, inputs[1].shape().elements());
    let halves = |x: Value<'g>| -> Result<_> {
        let heads = shape[shape.len() - 2];
        let x = x.reshape(&[shape[..shape.len() - 3].iter().product(), tokens, heads, shape.row_len()])?;
        Ok(match rope.layout {
            RopeLayout::Halves => (x.slice(3, ..pairs)?, x.slice(3, pairs..rope.dims)?),
            _ => (x.slice(3, ..rope.dims)?.step_by(3, 2)?, x.slice(3, 1..rope.dims)?.step_by(3, 2)?),
        })
    };
    let ((a, b), (of_a, of_b)) = (halves(output)?, halves(gradient)?);
    let of_angles = ((a * of_b)? - b * of_a)?.sum(2)?.sum(0)?.reshape(&[tokens, pairs])?;
    let frequency = |pair| -f64::from(rope.scale) * f64::from(rope.base).powf(-(pair as f64) / pairs as f64);
    let frequencies = output.graph.constant(&[pairs], &table(pairs, |pair| frequency(pair) as f32)?)?;
    (inputs[1].cast(DType::F32)?.matmul(of_angles)? * frequencies)? / inputs[2].sqr()
}
