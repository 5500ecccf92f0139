//! Ops that compute. A few are an [`Op`], which back ends implement. The others are built from those, so every back
//! end has them, and the planner fuses their parts.

mod assemble;
mod convolution;
mod elementwise;
mod indexing;
mod loss;
mod operators;
mod precise;
mod products;
mod recurrence;
mod reductions;
mod resize;
mod rope;
mod scan;

pub(crate) use assemble::MAX_ROUNDS;
pub use assemble::Padding;
pub use convolution::Window;
pub use recurrence::Sequences;
pub use resize::Resize;

use crate::graph::{Kind, Value};
use tensorite_base::{DType, Op, Result, TensorType, ensure};

/// Checks that [`Op::Copy`] converts between these types.
pub(crate) fn check_conversion(from: TensorType, to: DType) -> Result<()> {
    let either_way = |a: DType, b: DType| a.is_integer() && b.is_quantized();
    ensure!(!either_way(from.dtype, to) && !either_way(to, from.dtype), "cannot convert {from} to {to}");
    Ok(())
}

impl Value<'_> {
    /// An op of this value and some others.
    #[track_caller]
    pub(crate) fn compute(self, op: Op, others: impl IntoIterator<Item = Self>) -> Result<Self> {
        self.op(op.name(), || {
            let inputs: Vec<_> = [self].into_iter().chain(others).collect();
            let ty = op.infer(&inputs.iter().map(|input| input.ty()).collect::<Vec<_>>())?;
            self.graph.add(Kind::Compute(op), &inputs, ty)
        })
    }

    /// The values converted to another type, as [`Op::Copy`] converts them.
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Result<Self> {
        self.op("cast", || {
            if dtype == self.dtype() {
                return Ok(self);
            }
            check_conversion(self.ty(), dtype)?;
            self.graph.add(Kind::Compute(Op::Copy), &[self], TensorType::new(dtype, &self.shape())?)
        })
    }
}
