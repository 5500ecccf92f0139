//! Turns steps into launches. This is the one place that picks kernels: what the device supports and which fusions it
//! accepts are both found by trying it, with no addresses.

mod attention;
mod chain;
mod copy;
mod encoder;
mod experts;
mod flash;
mod floats;
mod gemm;
pub(crate) mod layout;
mod periodic;
mod prepare;
mod product;
mod recurrence;
mod reduce;
mod rope;
mod sample;
mod sequence;
mod streamed;
#[cfg(test)]
mod tests;

pub(crate) use encoder::{ALIGNMENT, COUNTERS, Encoded, Places, Use};

use crate::hardware::Hardware;
use encoder::Encoder;
use tensorite_base::{Error, Instruction, Op, Result};
use tensorite_plan::{Chain, Kernel, Pass, Sink};

/// Says why there is no kernel for a step whose output is not empty.
pub(crate) fn check(kernel: &Kernel, hardware: &Hardware) -> Result<()> {
    encode([kernel].into_iter(), hardware, &Places::default(), false).map(drop)
}

pub(crate) fn encode<'a>(
    kernels: impl ExactSizeIterator<Item = &'a Kernel>,
    hardware: &Hardware,
    places: &Places,
    profiles: bool,
) -> Result<Encoded> {
    let mut encoder = Encoder::new(hardware, places, profiles.then_some(kernels.len()));
    for kernel in kernels {
        let written = kernel.sinks();
        encoder.step(kernel.views(), &written, |encoder| select(encoder, kernel))?;
        encoder.derived.retain(|(table, _)| !written.iter().any(|view| table.depends_on(view)));
    }
    // One more step, with no work, tells when the last one ended.
    encoder.step(Vec::new(), &[], |_| Ok(()))?;
    Ok(encoder.finish())
}

fn select(encoder: &mut Encoder, kernel: &Kernel) -> Result<()> {
    let Instruction { op, inputs, output } = match kernel {
        Kernel::Chain(Pass { input, rows, chain }) if chain.stages.is_empty() => {
            return copy::convert(encoder, (input, rows.as_ref()), (&chain.sink.view, chain.sink.rows.as_ref()));
        }
        Kernel::Chain(pass @ Pass { input, rows, chain }) => {
            let length = pass.length();
            let source = encoder.table((input, rows.as_ref()), chain::run_of(chain, length));
            return chain::map(encoder, source, length, chain);
        }
        Kernel::Sweep(passes) => return chain::sweep(encoder, passes),
        Kernel::Products(products) => return product::encode(encoder, products),
        Kernel::Reduce { op, axis, input, chain } => return reduce::fold(encoder, *op, *axis, input, chain),
        Kernel::Recurrent(recurrent) => return recurrence::encode(encoder, recurrent),
        Kernel::Single(instruction) => instruction,
    };
    let x = &inputs[0];
    match *op {
        Op::Copy if x.dtype == output.dtype || x.dtype.is_integer() || output.dtype.is_integer() => {
            copy::exact(encoder, x, output)
        }
        Op::Copy => copy::convert(encoder, (x, None), (output, None)),
        Op::GetRows => copy::convert(encoder, (x, Some(&inputs[1])), (output, None)),
        Op::Reduce { op, axis } => {
            reduce::fold(encoder, op, axis, x, &Chain { stages: Vec::new(), sink: Sink { view: *output, rows: None } })
        }
        Op::TopK { .. } => reduce::top_k(encoder, x, output),
        Op::Sample => sample::encode(encoder, inputs, output),
        Op::Attention(params) => attention::encode(encoder, params, params.inputs(inputs)?, output),
        _ => Err(no_kernel(op.name())),
    }
}

fn no_kernel(what: impl std::fmt::Display) -> Error {
    Error::unsupported(format!("this GPU has no kernel for {what}"))
}

/// Kernels count rows, columns, keys and blocks in 32 bits, with room to spare for their strides.
fn narrow(count: usize, what: &str) -> Result<u32> {
    const LIMIT: usize = 1 << 30;
    if count > LIMIT {
        return Err(Error::unsupported(format!("there are {count} {what}, and the limit on a GPU is {LIMIT}")));
    }
    Ok(count as u32)
}

/// A block size for this many threads' work: a power of two, as reductions need.
fn threads_for(work: usize) -> u32 {
    work.clamp(32, 1024).next_power_of_two() as u32
}
