//! Ops that compute. [`Op`] defines what each one means.

use crate::graph::{Kind, Value};
use crate::layout::common_shape;
use tensorite_base::{Attention, BinaryOp, DType, Op, ReduceOp, Result, Rope, TensorType, UnaryOp, ensure};

/// Checks an op's operands, and gives the type of its result.
fn infer(op: Op, inputs: &[Value<'_>]) -> Result<TensorType> {
    op.infer(&inputs.iter().map(|input| input.ty()).collect::<Vec<_>>())
}

/// Checks that [`Op::Copy`] converts between these types.
pub(crate) fn check_conversion(from: TensorType, to: DType) -> Result<()> {
    let either_way = |a: DType, b: DType| a.is_integer() && b.is_quantized();
    ensure!(!either_way(from.dtype, to) && !either_way(to, from.dtype), "cannot convert {from} to {to}");
    Ok(())
}

// Adding an op can fail, which the operator traits have no natural way to say.
#[allow(clippy::should_implement_trait)]
impl Value<'_> {
    fn compute(self, op: Op, others: impl IntoIterator<Item = Self>) -> Result<Self> {
        let inputs: Vec<_> = [self].into_iter().chain(others).collect();
        self.graph.add(Kind::Compute(op), &inputs, infer(op, &inputs)?)
    }

    /// The values converted to another type, as [`Op::Copy`] converts them.
    pub fn cast(self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() {
            return Ok(self);
        }
        let ty = check_conversion(self.ty(), dtype).and_then(|()| TensorType::new(dtype, &self.shape()));
        self.graph.add(Kind::Compute(Op::Copy), &[self], ty.map_err(|error| error.context("cast"))?)
    }

    /// A function of each value. Like all arithmetic here, it takes any float type and gives `f32`.
    pub fn unary(self, op: UnaryOp) -> Result<Self> {
        self.compute(Op::Unary(op), [])
    }

    /// `x · sigmoid(x)`
    pub fn silu(self) -> Result<Self> {
        self.unary(UnaryOp::Silu)
    }

    fn binary(self, op: BinaryOp, other: Self) -> Result<Self> {
        let op = Op::Binary(op);
        let shape = common_shape(self.shape(), other.shape()).map_err(|error| error.context(op.name()))?;
        self.broadcast(&shape)?.compute(op, [other.broadcast(&shape)?])
    }

    /// `self + other`, broadcast as in NumPy.
    pub fn add(self, other: Self) -> Result<Self> {
        self.binary(BinaryOp::Add, other)
    }

    /// `self - other`, broadcast as in NumPy.
    pub fn sub(self, other: Self) -> Result<Self> {
        self.binary(BinaryOp::Sub, other)
    }

    /// `self · other`, value by value, broadcast as in NumPy.
    pub fn mul(self, other: Self) -> Result<Self> {
        self.binary(BinaryOp::Mul, other)
    }

    /// `self / other`, broadcast as in NumPy.
    pub fn div(self, other: Self) -> Result<Self> {
        self.binary(BinaryOp::Div, other)
    }

    /// The sum over an axis, which keeps a length of 1.
    pub fn sum(self, axis: usize) -> Result<Self> {
        self.compute(Op::Reduce { op: ReduceOp::Sum, axis }, [])
    }

    /// The greatest value on an axis, which keeps a length of 1.
    pub fn max(self, axis: usize) -> Result<Self> {
        self.compute(Op::Reduce { op: ReduceOp::Max, axis }, [])
    }

    /// Each innermost row divided by `sqrt(mean(x²) + eps)`.
    pub fn rms_norm(self, eps: f32) -> Result<Self> {
        self.compute(Op::RmsNorm { eps }, [])
    }

    /// The softmax of each innermost row.
    pub fn softmax(self) -> Result<Self> {
        self.compute(Op::Softmax, [])
    }

    /// The indices of each innermost row's `k` largest values, largest first.
    pub fn top_k(self, k: usize) -> Result<Self> {
        self.compute(Op::TopK { k }, [])
    }

    /// `self · weightsᵀ`: `[.., m, k]` and `[.., n, k]` give `[.., m, n]`. See [`Op::MatMul`].
    pub fn matmul(self, weights: Self) -> Result<Self> {
        self.compute(Op::MatMul, [weights])
    }

    /// Each row of `[t, u, k]` times the one of `experts: [e, n, k]` that `ids: [t, u]` names for it.
    pub fn expert_matmul(self, experts: Self, ids: Self) -> Result<Self> {
        self.compute(Op::ExpertMatMul, [experts, ids])
    }

    /// The rows of this table that `ids` names. See [`Op::GetRows`].
    pub fn get_rows(self, ids: Self) -> Result<Self> {
        self.compute(Op::GetRows, [ids])
    }

    /// Rotary position embedding of `[.., t, heads, d]`. See [`Rope`].
    pub fn rope(self, rope: Rope, positions: Self, factors: Option<Self>) -> Result<Self> {
        self.compute(Op::Rope(rope), [positions].into_iter().chain(factors))
    }

    /// Attention of these queries. `mask` is the operand that `attention.mask` asks for. See [`Op::Attention`].
    pub fn attention(self, attention: Attention, keys: Self, values: Self, mask: Option<Self>) -> Result<Self> {
        self.compute(Op::Attention(attention), [keys, values].into_iter().chain(mask))
    }
}
