//! A step's label and cost, for profiles.

use crate::{Kernel, Step};
use tensorite_base::{Op, Program, StepInfo, View};

impl Step {
    /// Names the step's ops, and counts the work that no kernel for it could avoid.
    pub fn describe(&self, program: &Program) -> StepInfo {
        let mut info = StepInfo::default();
        let instructions = || self.instructions.iter().map(|&index| &program.instructions()[index]);
        let mut names: Vec<_> = Vec::new();
        for instruction in instructions() {
            let mut name = instruction.op.name().to_owned();
            if let (Op::MatMul | Op::ExpertMatMul, [x, w, ..]) = (instruction.op, &instruction.inputs[..]) {
                name = format!("{name} {}", w.ty());
                let ops = (instruction.output.shape.elements() as u64).saturating_mul(2 * x.shape.row_len() as u64);
                let count = if w.dtype.is_quantized() { &mut info.integer_ops } else { &mut info.float_ops };
                *count = count.saturating_add(ops);
            }
            if !names.contains(&name) {
                names.push(name);
            }
        }
        info.label = names.join(" + ");
        info.instructions.clone_from(&self.instructions);
        info.instructions.sort_unstable();

        // Of a table or a stack of experts, only the share that the ids can name is touched.
        let touched = |view: &View| {
            let share = instructions().find_map(|instruction| match (instruction.op, &instruction.inputs[..]) {
                (Op::GetRows, [table, ids]) | (Op::SetRows, [_, ids, table]) if table == view => {
                    Some((ids.shape.row_len(), table.shape[ids.rank() - 1]))
                }
                (Op::ExpertMatMul, [_, table, ids]) | (Op::Recurrence(..), [.., table, ids, _, _]) if table == view => {
                    Some((ids.shape.elements(), table.shape[0]))
                }
                _ => None,
            });
            let bytes = view.ty().bytes().unwrap_or(0).min(view.span().len());
            share.map_or(bytes, |(named, all)| bytes / all.max(1) * named.min(all)) as u64
        };
        if !matches!(&self.kernel, Kernel::Single(instruction) if matches!(instruction.op, Op::Attention(_))) {
            // What a step touches again is in the cache, so a view is read once and written once at most.
            let (mut read, written) = (self.kernel.views(), self.kernel.sinks());
            for sink in &written {
                _ = read.iter().position(|view| view == sink).map(|place| read.swap_remove(place));
            }
            info.bytes = distinct(&read).chain(distinct(&written)).map(touched).fold(0, u64::saturating_add);
        }
        info
    }
}

/// A step has too few views for hashing to pay.
fn distinct(views: &[View]) -> impl Iterator<Item = &View> {
    views.iter().enumerate().filter(|&(index, view)| !views[..index].contains(view)).map(|own| own.1)
}
