//! Matrix products and attention.

use crate::{Value, layout::common_shape};
use tensorite_base::{Attention, Dims, Mask, Op, Result, ensure};

impl Value<'_> {
    /// `self · weightsᵀ`, as a linear layer: `[.., k]` and `[n, k]` give `[.., n]`. The weights may be quantized.
    ///
    /// Weights with more axes have as many as this value, and are a batch of matrices. See [`Op::MatMul`].
    #[track_caller]
    pub fn linear(self, weights: Self) -> Result<Self> {
        self.op("linear", || {
            let (x, w) = (self.shape(), weights.shape());
            ensure!(!x.is_empty() && w.len() >= 2, "needs [.., k] and [n, k], and got {x} and {w}");
            let k = x.row_len();
            let advice = if w[w.len() - 2] == k { ": transpose them, or use matmul" } else { "" };
            ensure!(k == w.row_len(), "an input {x} needs weights [outputs, {k}], and they are {w}{advice}");
            let product = |x: Self| x.in_parts(weights, |part| part.compute(Op::MatMul, [weights]));
            if w.len() > 2 {
                return product(self);
            }
            let outer = &x[..x.len() - 1];
            let rows = self.reshape(&[outer.iter().product(), x.row_len()])?;
            product(rows)?.regroup(0..1, outer)
        })
    }

    /// The matrix product as NumPy has it: `[.., m, k]` and `[.., k, n]` give `[.., m, n]`, outer axes broadcast, and
    /// a vector counts as a row on the left and a column on the right. For weights, [`linear`](Self::linear) is faster.
    #[track_caller]
    pub fn matmul(self, other: Self) -> Result<Self> {
        self.op("matmul", || {
            let (a, b) = (self.shape(), other.shape());
            let fits = !a.is_empty() && b.get(b.len().saturating_sub(2)) == a.last();
            ensure!(fits, "inner sizes differ: {a} x {b}");
            match (a.len(), b.len()) {
                (rank, 1) => self.linear(other.unsqueeze(0)?)?.squeeze(rank - 1),
                (_, 2) => self.linear(other.transpose(0, 1)?),
                (1, rank) => self.unsqueeze(0)?.matmul(other)?.squeeze(rank - 2),
                (a_rank, b_rank) => {
                    let outer = common_shape(Dims::new(&a[..a_rank - 2])?, Dims::new(&b[..b_rank - 2])?);
                    let outer = outer.map_err(|error| error.context(format_args!("{a} x {b}")))?;
                    let weights = other.transpose(b_rank - 2, b_rank - 1)?;
                    let weights = weights.regroup(0..0, &vec![1; outer.len() + 2 - b_rank])?;
                    self.broadcast(&[&outer[..], &a[a_rank - 2..]].concat())?.linear(weights)
                }
            }
        })
    }

    /// Each row of `[t, u, k]` times the one of `experts: [e, n, k]` that `ids: [t, u]` names for it.
    #[track_caller]
    pub fn expert_matmul(self, experts: Self, ids: Self) -> Result<Self> {
        self.op("expert_matmul", || self.in_parts(experts, |part| part.compute(Op::ExpertMatMul, [experts, ids])))
    }

    /// Attention of these queries. `mask` is the operand that `attention.mask` asks for. See [`Op::Attention`].
    #[track_caller]
    pub fn attention(self, attention: Attention, keys: Self, values: Self, mask: Option<Self>) -> Result<Self> {
        self.attention_with(attention, keys, values, mask, None, None)
    }

    /// [`attention`](Self::attention) with `sinks: [heads]`, or with a cache of which `pages: [.., n]` lists the pages
    /// to use, or both. With pages, set `attention.page_len`.
    #[track_caller]
    pub fn attention_with(
        self,
        mut attention: Attention,
        keys: Self,
        values: Self,
        mask: Option<Self>,
        sinks: Option<Self>,
        pages: Option<Self>,
    ) -> Result<Self> {
        self.op("attention", || {
            let wanted = match attention.mask {
                Mask::None => "takes no operand, and got one",
                Mask::Causal => "needs each query's position as its operand: integers [.., t]",
                Mask::Ranges => "needs each query's first and last key as its operand: integers [.., t, 2]",
                _ => "needs what it adds to the scores as its operand: floats [.., t, heads, keys]",
            };
            ensure!(mask.is_some() == (attention.mask != Mask::None), "Mask::{:?} {wanted}", attention.mask);
            ensure!(pages.is_some() == (attention.page_len > 0), "a list of pages and a page length go together");
            attention.has_sinks = sinks.is_some();
            self.compute(Op::Attention(attention), [keys, values].into_iter().chain(mask).chain(sinks).chain(pages))
        })
    }
}
