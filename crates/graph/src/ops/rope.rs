//! Rotary position embeddings.

use crate::Value;
use tensorite_base::{Op, Result, Rope, RopeLayout, ensure};

impl Value<'_> {
    /// Rotary position embedding of `[.., t, heads, d]`. See [`Rope`].
    #[track_caller]
    pub fn rope(self, rope: Rope, positions: Self, factors: Option<Self>) -> Result<Self> {
        self.compute(Op::Rope(rope), [positions].into_iter().chain(factors))
    }

    /// The first pairs of each innermost row, turned by `angles: [.., pairs]`, which broadcast over the rows.
    ///
    /// Every kind of rotary embedding is this with its own angles. For positions in time and space, as Qwen2-VL has,
    /// [`take`](Self::take) each pair's position from its axis, and multiply by the pair's frequency.
    #[track_caller]
    pub fn rotate(self, layout: RopeLayout, angles: Self) -> Result<Self> {
        self.op("rotate", || {
            let (x, axis, pairs) = (self.shape(), self.last_axis()?, angles.shape().row_len());
            let fits = pairs <= x.row_len() / 2 && angles.broadcast(&[&x[..axis], &[pairs]].concat()).is_ok();
            ensure!(fits, "angles {} do not fit the pairs of {x}", angles.shape());
            let (lengths, within) =
                if layout == RopeLayout::Interleaved { ([pairs, 2], axis + 1) } else { ([2, pairs], axis) };
            let paired = self.slice(axis, ..2 * pairs)?.regroup(axis..axis + 1, &lengths)?;
            let (a, b, cos, sin) = (paired.at(within, 0)?, paired.at(within, 1)?, angles.cos()?, angles.sin()?);
            let (a, b) = (((a * cos)? - b * sin)?, ((a * sin)? + b * cos)?);
            let turned = a.unsqueeze(within)?.concat(within, &[b.unsqueeze(within)?])?;
            let turned = turned.regroup(axis..axis + 2, &[2 * pairs])?;
            if 2 * pairs == x.row_len() { Ok(turned) } else { turned.concat(axis, &[self.slice(axis, 2 * pairs..)?]) }
        })
    }
}
