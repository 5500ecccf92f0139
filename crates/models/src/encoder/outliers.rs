//! Keeps the rounding of activations away from the tokens that it harms.
//!
//! A device may round a product's input to 8 bits, in blocks that share a scale. In each sequence, whatever its length,
//! a few tokens such as the marks have values far larger than the rest, which leave few bits for the others in their
//! blocks. So in each sequence the tokens with the largest values are multiplied apart and precisely. That wins back
//! most of what rounding loses, and costs far less than doing so for all tokens.

use tensorite::{Padding, Result, Value};

/// How many tokens of a sequence are set apart. With four, all-MiniLM-L6-v2 falls below a cosine of 0.999.
const APART: usize = 6;

/// Some tokens of each sequence in a batch.
#[derive(Clone, Copy)]
pub(super) struct Outliers<'g> {
    /// `i32 [count, apart]`: their positions.
    positions: Value<'g>,
    /// `i32 [count, length]`: which of them each token is, or `apart` for none.
    ranks: Value<'g>,
    /// `[count · length, 1]`: 1 for the other tokens.
    others: Value<'g>,
}

impl<'g> Outliers<'g> {
    /// `x` is `[count · length, width]`. `shares` is `[count, length, 1]`, equal within a sequence, and 0 for padding.
    pub(super) fn find(x: Value<'g>, shares: Value<'g>) -> Result<Self> {
        let (count, length) = (shares.shape()[0], shares.shape()[1]);
        let largest = x.abs()?.max(1)?.reshape(&[count, length])?.mul(shares.reshape(&[count, length])?)?;
        let apart = APART.min(length);
        let positions = largest.top_k(apart)?;
        let all = x.graph().arange(length)?.reshape(&[length, 1])?;
        let matches = all.equal(all.take(0, positions)?.reshape(&[count, 1, apart])?)?;
        let others = matches.sum(2)?.affine(-1.0, 1.0)?;
        let ranks = matches.concat(2, &[others])?.argmax()?.reshape(&[count, length])?;
        Ok(Self { positions, ranks, others: others.reshape(&[count * length, 1])? })
    }

    /// `x · weightᵀ`, for any `x` with a row for each token.
    pub(super) fn linear(self, x: Value<'g>, weight: Value<'g>) -> Result<Value<'g>> {
        let (batch, rows) = (self.ranks.shape(), x.shape());
        let apart = x.reshape(&[batch[0], batch[1], rows[1]])?.get_rows(self.positions)?;
        let precise = x.graph().precisely(|| apart.linear(weight))?.pad(1, 0, 1, Padding::Value(0.0))?;
        let precise = precise.get_rows(self.ranks)?.reshape(&[rows[0], weight.shape()[0]])?;
        x.linear(weight)?.mul(self.others)?.add(precise)
    }
}
