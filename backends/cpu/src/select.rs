//! The one place that picks a kernel. What the device supports and which fusions it accepts both follow from it.

use crate::kernels::{CpuKernel, attention, copy, map, matmul, recurrence, reduce, sample};
use crate::simd::Token;
use tensorite_base::{Error, Instruction, Op, ReduceOp, Result};
use tensorite_plan::Kernel;

/// The kernel for a step whose output is not empty, or why there is none.
pub(crate) fn select(kernel: &Kernel, token: Token) -> Result<Box<dyn CpuKernel>> {
    let Instruction { op, inputs, output } = match kernel {
        Kernel::Chain(pass) => return Ok(Box::new(map::Map::chain(pass)?)),
        Kernel::Sweep(passes) => return Ok(Box::new(map::Sweep::new(passes)?)),
        Kernel::Products(products) => return Ok(Box::new(matmul::MatMul::new(products, token)?)),
        Kernel::Reduce { .. } => return Err(Error::unsupported("the CPU back end fuses nothing with a reduction")),
        Kernel::Recurrent(recurrent) => return recurrence::select(recurrent),
        Kernel::Single(instruction) => instruction,
    };
    let x = &inputs[0];
    Ok(match *op {
        Op::Copy if x.dtype == output.dtype || x.dtype.is_integer() || output.dtype.is_integer() => {
            Box::new(copy::ExactCopy::new(x, output))
        }
        Op::Copy => Box::new(map::Map::convert(x, output)),
        Op::GetRows => Box::new(map::Map::gather(x, &inputs[1], output)),
        Op::Reduce { op: op @ (ReduceOp::Sum | ReduceOp::Max), axis } => {
            Box::new(reduce::Reduce::new(op, axis, x, output))
        }
        Op::TopK { .. } => Box::new(reduce::TopK::new(x, output)),
        Op::Sample => Box::new(sample::Sample::new(inputs, output)),
        Op::Attention(params) => attention::select(params, inputs, output)?,
        _ => return Err(Error::unsupported(format!("the CPU back end has no kernel for {}", op.name()))),
    })
}
