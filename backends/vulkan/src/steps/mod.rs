//! Turns steps into dispatches. This is the one place that picks shaders: what the device supports and which fusions
//! it accepts are both found by trying it, with no addresses.

mod attention;
mod call;
mod chain;
mod copy;
mod encoder;
mod layout;
mod product;
mod recurrence;
mod reduce;
mod sample;
#[cfg(test)]
mod tests;
mod waves;

pub(crate) use encoder::{ALIGNMENT, Dispatch, Encoded, Place, Places};

use crate::hardware::Hardware;
use crate::packing::pieces;
use encoder::Encoder;
use layout::Rows;
use tensorite_base::{DType, Error, Instruction, Op, Result};
use tensorite_plan::{Kernel, Pass};

/// Says why there is no shader for a step whose output is not empty.
pub(crate) fn check(kernel: &Kernel, hardware: &Hardware) -> Result<()> {
    encode([kernel].into_iter(), hardware, &Places::default(), false).map(drop)
}

/// With `apart`, each step waits for the one before, so that they can be timed.
pub(crate) fn encode<'a>(
    kernels: impl Iterator<Item = &'a Kernel>,
    hardware: &Hardware,
    places: &Places,
    apart: bool,
) -> Result<Encoded> {
    let mut encoder = Encoder::new(hardware, places);
    for kernel in kernels {
        select(&mut encoder, kernel)?;
        encoder.end_step(apart);
    }
    Ok(encoder.finish())
}

fn select(encoder: &mut Encoder, kernel: &Kernel) -> Result<()> {
    let is_known = |dtype: DType| dtype.is_integer() || pieces(dtype).is_some();
    if let Some(view) = kernel.views().iter().find(|view| !is_known(view.dtype)) {
        return Err(no_shader(format_args!("the type {}", view.dtype)));
    }
    let Instruction { op, inputs, output } = match kernel {
        Kernel::Chain(Pass { input, rows, chain }) => {
            let (source, sink) = (Rows { table: *input, ids: *rows }, Rows::of_sink(&chain.sink));
            return match &chain.stages[..] {
                [] => copy::convert(encoder, source, sink),
                stages => chain::encode(encoder, source, stages, sink),
            };
        }
        Kernel::Sweep(passes) => return chain::sweep(encoder, passes),
        Kernel::Products(products) => return product::encode(encoder, products),
        Kernel::Recurrent(own) => return recurrence::encode(encoder, own),
        Kernel::Single(instruction) => instruction,
        Kernel::Reduce { op, axis, input, chain } => {
            return reduce::fold(encoder, *op, *axis, input, &chain.stages, Rows::of_sink(&chain.sink));
        }
    };
    let x = &inputs[0];
    match *op {
        Op::Copy if x.dtype == output.dtype || x.dtype.is_integer() || output.dtype.is_integer() => {
            copy::exact(encoder, x, output)
        }
        Op::Copy => copy::convert(encoder, Rows::all(x), Rows::all(output)),
        Op::GetRows => copy::convert(encoder, Rows { table: *x, ids: Some(inputs[1]) }, Rows::all(output)),
        Op::Reduce { op, axis } => reduce::fold(encoder, op, axis, x, &[], Rows::all(output)),
        Op::TopK { .. } => reduce::top_k(encoder, x, output),
        Op::Sample => sample::encode(encoder, inputs, output),
        Op::Attention(params) => attention::encode(encoder, params, inputs, output),
        _ => Err(no_shader(op.name())),
    }
}

fn no_shader(what: impl std::fmt::Display) -> Error {
    Error::unsupported(format!("the Vulkan back end has no shader for {what}"))
}

/// Shaders count in 32 bits, and may step a workgroup's worth past the end.
fn narrow(number: usize) -> Result<u32> {
    const LIMIT: u32 = u32::MAX - (1 << 20);
    let fitting = u32::try_from(number).ok().filter(|&number| number <= LIMIT);
    fitting.ok_or_else(|| Error::unsupported(format!("a count or a stride is {number}, and shaders go up to {LIMIT}")))
}
