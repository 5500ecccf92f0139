//! The debug mode: each step is compared with the reference back end, and a fault is put in the graph's terms.

use crate::listing::Outline;
use crate::{RunInfo, executable::Kernels, queue::Queue, text::printable};
use std::ops::Range;
use tensorite_base::{Binding, Error, Result};
use tensorite_conformance::{Fault, audit};

/// Runs the slice of these steps and waits for it, unless one of them is at fault.
pub(crate) fn run(
    queue: &mut Queue,
    slice: &Kernels,
    bindings: &[Binding],
    info: &RunInfo,
    steps: Range<usize>,
) -> Result<()> {
    let Kernels { plan, program, first } = slice;
    let (own, device) = (&info.steps[steps.clone()], queue.device().clone());
    // A back end that does not say what it fuses is checked one instruction at a time, and then as a whole.
    let groups: Vec<Vec<usize>> = match own.iter().all(|step| step.info.instructions.is_empty()) {
        true => (0..program.instructions().len()).map(|index| vec![index]).collect(),
        false => own.iter().map(|step| step.info.instructions.iter().map(|index| index - first).collect()).collect(),
    };
    // The audit reads buffers, which earlier runs may still be using.
    queue.wait()?;
    queue.with(|stream| {
        audit(device.raw(), stream, program, &**plan, &groups, bindings).map_err(|fault| {
            let Fault { instruction: Some(index), tainted, mut error, .. } = fault else { return fault.error };
            if let Some(name) = tainted.map(|(index, input)| operand(&info.outline, first + index, input)) {
                error = Error::new(error.kind(), format!("{error}; {name} already holds NaN or infinity"));
            }
            match own.iter().position(|step| step.info.instructions.contains(&(first + index))) {
                Some(step) => error.context(name(info, steps.start + step)),
                None => error.context(format_args!("op {} on {}", first + index, device.name())),
            }
        })
    })
}

/// A custom op has no reference to differ from.
pub(crate) fn check_custom(result: &[f32], step: usize, info: &RunInfo) -> Result<()> {
    match result.iter().position(|value| value.is_nan()) {
        Some(at) => Err(Error::invalid(format!("{}: it yields NaN, first at value {at}", name(info, step)))),
        None => Ok(()),
    }
}

fn operand(outline: &Outline, instruction: usize, input: usize) -> String {
    let storage = outline.program.instructions()[instruction].inputs[input].storage;
    format!("its input {}", outline.name(storage).unwrap_or_else(|| input.to_string()))
}

/// A step as the table shows it.
fn name(info: &RunInfo, number: usize) -> String {
    let (step, reads) = (&info.steps[number], info.origins(&info.flows()[number]));
    let reads = if reads.is_empty() { reads } else { format!(" of {reads}") };
    printable(&format!("step #{number} on {} ({}{reads})", step.place(), step.info.label))
}
