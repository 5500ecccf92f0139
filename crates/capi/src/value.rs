//! `tensorite_value`: a value of a graph, or a lazy array. The ops are written once for both.

use crate::{arguments::Out, graph::GraphHandle};
use tensorite::{Error, Lazy, Result, TensorType, Value};

pub(crate) enum Operand<'g> {
    /// It lies in its graph's arena.
    InGraph(Value<'g>, &'g GraphHandle),
    /// It lies in a box of its own, until `tensorite_array_free`.
    Array(Lazy),
}

pub(crate) type ValueHandle<'g> = Option<&'g Operand<'g>>;
pub(crate) type ValueOut<'a, 'g> = Out<'a, &'g Operand<'g>>;

impl<'g> Operand<'g> {
    pub(crate) fn owned(array: Lazy) -> &'g Self {
        Box::leak(Box::new(Self::Array(array)))
    }

    pub(crate) fn ty(&self) -> TensorType {
        match self {
            Self::InGraph(value, _) => value.ty(),
            Self::Array(array) => array.ty(),
        }
    }

    pub(crate) fn in_graph(&self) -> Result<Value<'g>> {
        let Self::InGraph(value, _) = *self else {
            return Err(Error::invalid(format!("a graph's value is needed, and {} is a lazy array", self.ty())));
        };
        Ok(value)
    }

    pub(crate) fn array(&self) -> Result<&Lazy> {
        let Self::Array(array) = self else {
            return Err(Error::invalid(format!("a lazy array is needed, and {} is a graph's value", self.ty())));
        };
        Ok(array)
    }
}

/// The results of an op. The first operand decides their kind, and the others must be of it.
pub(crate) fn compute<'g>(
    operands: &[&'g Operand<'g>],
    op: impl for<'v> FnOnce(&[Value<'v>]) -> Result<Vec<Value<'v>>>,
) -> Result<Vec<&'g Operand<'g>>> {
    Ok(match operands[0] {
        Operand::InGraph(_, owner) => {
            let values = operands.iter().map(|operand| operand.in_graph()).collect::<Result<Vec<_>>>()?;
            op(&values)?.into_iter().map(|value| owner.lend(value)).collect()
        }
        Operand::Array(first) => {
            let arrays = operands.iter().map(|operand| operand.array()).collect::<Result<Vec<_>>>()?;
            first.evaluator().apply("", arrays, |_, values| op(values))?.into_iter().map(Operand::owned).collect()
        }
    })
}
