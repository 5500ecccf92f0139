//! Ops in terms of simpler ones: for a device that declines them, and for gradients that have no rule of their own.
//!
//! Back ends that lack these ops often lack comparisons too. So choices are made by arithmetic on whole numbers, and
//! carried out by `get_rows`, which also keeps out any NaN that is not chosen.

mod attention;
mod instructions;
mod recurrence;

pub(crate) use attention::without_pages;
pub use instructions::{Expander, has_expansion};

use crate::{Value, constant::table, function};
use tensorite_base::{Attention, DType, Mask, Op, Result, Rope, RopeLayout};

/// Builds an op's result from its inputs.
type Expansion = Box<dyn for<'g> Fn(&[Value<'g>]) -> Result<Value<'g>>>;

pub(crate) fn of(op: Op) -> Option<Expansion> {
    Some(match op {
        Op::Unary(op) => {
            let expand = function::expansion(op)?;
            Box::new(move |inputs| expand(inputs[0]))
        }
        Op::Rope(op) if op.layout == RopeLayout::Sectioned => Box::new(move |inputs| sectioned_rope(op, inputs)),
        Op::Attention(op) if op.page_len > 0 => Box::new(move |inputs| {
            let (op, inputs) = without_pages(op, inputs)?;
            inputs[0].compute(Op::Attention(op), inputs[1..].iter().copied())
        }),
        Op::Attention(op) if op.mask == Mask::Ranges || op != Attention::new(op.scale, op.mask) => {
            Box::new(move |inputs| attention::from_scores(op, inputs))
        }
        Op::Recurrence(op, gives) => Box::new(move |inputs| recurrence::expand(op, gives, inputs)),
        _ => return None,
    })
}

fn sectioned_rope<'g>(rope: Rope, inputs: &[Value<'g>]) -> Result<Value<'g>> {
    let (x, axis) = (inputs[0], inputs[0].last_axis()?);
    let frequencies = frequencies(x, rope)?;
    let frequencies = inputs.get(2).map_or(Ok(frequencies), |&factors| frequencies / factors)?;
    let angles = (inputs[1].cast(DType::F32)? * frequencies)?.unsqueeze(1)?;
    let turned = (x.slice(axis, ..rope.dims)? * rope.magnitude)?.rotate(RopeLayout::Halves, angles)?;
    turned.concat(axis, &[x.slice(axis, rope.dims..)?])
}

/// Each pair's angle at position 1, before any factor.
pub(crate) fn frequencies(x: Value<'_>, rope: Rope) -> Result<Value<'_>> {
    let pairs = rope.dims / 2;
    let frequency = |pair| f64::from(rope.scale) * f64::from(rope.base).powf(-(pair as f64) / pairs as f64);
    x.graph.constant(&[pairs], &table(pairs, |pair| frequency(pair) as f32)?)
}

/// Of whole numbers in `f32`. Flags are 0 or 1.
impl Value<'_> {
    fn is_positive(self) -> Result<Self> {
        self.clamp(0.0, 1.0)
    }

    fn is_zero(self) -> Result<Self> {
        (1.0 - self.abs()?)?.relu()
    }

    /// `yes` where this flag is set, and otherwise `no`. Both are finite.
    fn choose(self, yes: Self, no: Self) -> Result<Self> {
        (self * (yes - no)?)? + no
    }

    /// The rows of this table that whole numbers name.
    fn rows_at(self, ids: Self) -> Result<Self> {
        self.get_rows(ids.cast(DType::I32)?)
    }
}
