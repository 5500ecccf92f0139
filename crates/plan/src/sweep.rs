//! Joins neighbouring steps that update tensors value by value, such as an optimizer's, so that memory is read once.

use crate::{Kernel, Pass, Stage, Step};
use tensorite_base::{Program, StorageKind};

/// The most passes in a [`Kernel::Sweep`]. AdamW has six.
const MOST_PASSES: usize = 8;

pub(crate) fn join(program: &Program, steps: Vec<Step>, accepts: &dyn Fn(&Kernel) -> bool) -> Vec<Step> {
    let mut joined: Vec<Step> = Vec::with_capacity(steps.len());
    for step in steps {
        if let Some(last) = joined.last_mut()
            && let Some(kernel) = sweep(program, &last.kernel, &step.kernel).filter(accepts)
        {
            last.kernel = kernel;
            last.instructions.extend(step.instructions);
        } else {
            joined.push(step);
        }
    }
    joined
}

fn sweep(program: &Program, first: &Kernel, second: &Kernel) -> Option<Kernel> {
    let passes = [passes_of(first)?, passes_of(second)?].concat();
    // All that a step touches is live at once, so results that are temporaries would make the arena grow.
    let is_update = |pass: &Pass| program.storages()[pass.chain.sink.view.storage.0].kind == StorageKind::External;
    let is_wanted = passes.len() <= MOST_PASSES && passes.iter().all(is_update);
    Some(Kernel::Sweep(passes)).filter(|kernel| is_wanted && works_by_value(kernel))
}

fn passes_of(kernel: &Kernel) -> Option<Vec<Pass>> {
    match kernel {
        Kernel::Chain(pass) => Some(vec![pass.clone()]),
        Kernel::Sweep(passes) => Some(passes.clone()),
        _ => None,
    }
}

/// Whether what a kernel does at one index touches nothing that it stores at another. It may then read its sinks.
pub(crate) fn works_by_value(kernel: &Kernel) -> bool {
    let Some(passes) = passes_of(kernel) else { return false };
    let is_elementwise = |pass @ Pass { rows, chain, .. }: &Pass| {
        pass.length() == passes[0].length()
            && rows.is_none()
            && chain.stages.iter().all(|stage| matches!(stage, Stage::Unary(_) | Stage::Binary { .. }))
            && chain.sink.rows.is_none()
            && chain.sink.view.dtype.is_float()
    };
    let views = kernel.views();
    passes.iter().all(is_elementwise)
        && kernel.sinks().iter().all(|sink| views.iter().all(|view| view == sink || !view.overlaps(sink)))
}
