//! Ops that users write themselves.

use crate::graph::{Graph, Kind, Value};
use std::{fmt, sync::Arc};
use tensorite_base::{DType, Dims, Op, Result, TensorType, ensure};

/// A function that runs on the host, in the middle of a graph. On a GPU its operands are copied there and back, so
/// prefer to build an op from others where that is possible.
pub trait CustomOp: Send + Sync {
    /// The name in messages, tables and profiles.
    fn name(&self) -> &str;

    /// Checks the inputs, which are `f32`, and gives the result's shape and type. It is computed in `f32`, and
    /// converted if the type is another.
    fn output(&self, inputs: &[TensorType]) -> Result<TensorType>;

    /// Writes every value of the result, in row-major order.
    fn compute(&self, inputs: &[Operand<'_>], output: &mut [f32]) -> Result<()>;
}

impl fmt::Debug for dyn CustomOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CustomOp({:?})", self.name())
    }
}

/// An input of a [`CustomOp`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Operand<'a> {
    /// The lengths, outermost first.
    pub shape: Dims,
    /// In row-major order.
    pub values: &'a [f32],
}

impl<'a> Operand<'a> {
    /// Fails unless the values fill the shape.
    pub fn new(shape: &[usize], values: &'a [f32]) -> Result<Self> {
        let shape = Dims::new(shape)?;
        ensure!(shape.elements() == values.len(), "{} values do not fill {shape}", values.len());
        Ok(Self { shape, values })
    }
}

impl Graph {
    /// The result of a function of the host. The inputs are converted to `f32` for it.
    #[track_caller]
    pub fn custom<'g>(&'g self, op: Arc<dyn CustomOp>, inputs: &[Value<'g>]) -> Result<Value<'g>> {
        self.op(op.name(), || {
            let inputs = inputs.iter().map(|input| input.cast(DType::F32)).collect::<Result<Vec<_>>>()?;
            let ty = op.output(&inputs.iter().map(|input| input.ty()).collect::<Vec<_>>())?;
            let index = self.body.borrow().customs.len();
            self.body.borrow_mut().customs.push(Arc::clone(&op));
            self.add(Kind::Compute(Op::Custom(index)), &inputs, TensorType::new(DType::F32, &ty.shape)?)?.cast(ty.dtype)
        })
    }
}
