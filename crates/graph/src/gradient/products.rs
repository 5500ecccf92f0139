//! Gradients of matrix products.

use super::{rules::Call, sum::Sum};
use crate::constant::table;
use crate::graph::{Kind, Value};
use crate::layout::spliced;
use tensorite_base::{DType, Dims, Op, Result, TensorType};

/// About how many frozen weights are expanded at once.
const SLAB_VALUES: usize = 1 << 22;
/// A slab has a multiple of this many rows, so that it is whole panels of a packed weight, and a product of some depth.
const SLAB_ROWS: usize = 128;

impl Value<'_> {
    /// With the two innermost axes exchanged.
    pub(super) fn flipped(self) -> Result<Self> {
        self.transpose(self.rank() - 2, self.rank() - 1)
    }
}

/// `gradient · weights`, where `product` multiplies as the forward op did.
pub(super) fn input<'g>(
    Call { inputs, wanted, gradient, .. }: Call<'_, 'g>,
    product: impl Fn(Value<'g>, Value<'g>) -> Result<Value<'g>>,
) -> Result<Value<'g>> {
    let (weights, graph) = (inputs[1], gradient.graph);
    if wanted[1] && weights.dtype().is_float() {
        return product(gradient, weights.flipped()?);
    }
    // Frozen weights may be quantized, and packed by their device. Gathering rows reads them as they lie.
    let (shape, axis) = (weights.shape(), weights.rank() - 2);
    let dtype = if weights.dtype().is_float() { weights.dtype() } else { DType::F16 };
    let most = (graph.piece(SLAB_VALUES) / (shape.elements() / shape[axis]) / SLAB_ROWS).max(1) * SLAB_ROWS;
    let mut sum = Sum::default();
    for start in (0..shape[axis]).step_by(most) {
        let len = most.min(shape[axis] - start);
        let ids =
            graph.indices(&[len], &table(len, |row| row as i32)?)?.broadcast(&[&shape[..axis], &[len]].concat())?;
        let ty = TensorType::new(dtype, &spliced(shape, axis..axis + 1, &[len])?)?;
        let slab = graph.add(Kind::Compute(Op::GetRows), &[weights.slice(axis, start..start + len)?, ids], ty)?;
        sum.add(product(gradient.slice(gradient.rank() - 1, start..start + len)?, slab.flipped()?)?)?;
    }
    sum.total(graph, inputs[0].shape())
}

/// `aᵀ · b`: the sum of the outer products of their rows.
pub(super) fn outer<'g>(a: Value<'g>, b: Value<'g>) -> Result<Value<'g>> {
    // Products are fastest with the narrower type as their weights, or else the larger matrix.
    let fitness = |x: Value| (x.dtype() != DType::F32, x.shape().row_len());
    if fitness(b) >= fitness(a) { a.flipped()?.linear(b.flipped()?) } else { outer(b, a)?.flipped() }
}

/// The gradient of weights of this shape.
pub(super) fn weights<'g>(x: Value<'g>, shape: Dims, gradient: Value<'g>) -> Result<Value<'g>> {
    outer(by_matrix(gradient, shape)?, by_matrix(x, shape)?)
}

/// With the rows of all batches that met one matrix of the weights in one batch.
fn by_matrix(x: Value<'_>, weights: Dims) -> Result<Value<'_>> {
    let rows = x.rank() - 2;
    (0..rows).try_fold(x, |x, axis| {
        let mut shape = x.shape();
        let (repeats, between) = (shape[axis] / weights[axis], shape[axis + 1..rows].iter().product());
        if repeats == 1 {
            return Ok(x);
        }
        let before = shape[..axis].iter().product::<usize>() * weights[axis];
        let moved = x.reshape(&[before, repeats, between, shape[rows], shape[rows + 1]])?.transpose(1, 2)?;
        (shape[axis], shape[rows]) = (weights[axis], shape[rows] * repeats);
        moved.reshape(&shape)
    })
}

/// The gradient of `count` experts. Which rows each met is data, so each takes a product with all rows.
pub(super) fn experts<'g>(x: Value<'g>, count: usize, ids: Value<'g>, gradient: Value<'g>) -> Result<Value<'g>> {
    let rows = |x: Value<'g>| x.reshape(&[ids.shape().elements(), x.shape().row_len()]);
    let ids = rows(ids.cast(DType::F32)?.unsqueeze(2)?)?;
    let (x, gradient) = (rows(x)?.keep((ids + 1.0)?)?, rows(gradient)?);
    let one = |expert| outer(gradient.keep(ids.equal(x.graph.full(&[], expert as f32)?)?)?, x)?.unsqueeze(0);
    let all = (0..count).map(one).collect::<Result<Vec<_>>>()?;
    all[0].concat(0, &all[1..])
}
