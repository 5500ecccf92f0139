//! Some models keep several matrices as one: gate and up, or queries, keys and values. Apart, each can have an epilogue.

use super::Draft;
use super::views::column_slice;
use crate::translate::slice;
use std::ops::Range;
use tensorite_base::{DType, Instruction, Op, View};

/// Back ends pack weights in panels of this many rows, and read them fast only from the start of one.
const PANEL: usize = 16;
/// The products that the planner puts in one step.
const MOST_PIECES: usize = 4;
/// A bias and a scale.
const MOST_STEPS_AFTER: usize = 2;

/// Computes each range of columns that is read by itself.
pub(super) fn split_by_columns(draft: &mut Draft, index: usize) -> Option<()> {
    let instruction = draft.instructions[index].clone();
    let (result, width) = (instruction.output, instruction.output.shape.row_len());
    let ranges = draft.read_columns(index).filter(|ranges| (2..=MOST_PIECES).contains(&ranges.len()))?;
    let is_aligned = |edge: usize| edge == width || edge.is_multiple_of(PANEL);
    (result.dtype == DType::F32 && ranges.iter().all(|own| is_aligned(own.start) && is_aligned(own.end)))
        .then_some(())?;
    let pair = |own| Some((column_slice(result, own)?, piece(draft, index, &instruction, own, MOST_STEPS_AFTER)?));
    let pairs = ranges.iter().map(pair).collect::<Option<Vec<_>>>()?;
    draft.redirect(index, &pairs)
}

/// Some columns of a product's result, which may have passed through a few more `steps`.
fn piece(draft: &mut Draft, now: usize, maker: &Instruction, columns: &Range<usize>, steps: usize) -> Option<View> {
    let mut inputs = maker.inputs.clone();
    match maker.op {
        Op::MatMul | Op::ExpertMatMul => inputs[1] = slice(inputs[1], inputs[1].rank() - 2, columns.clone()).ok()?,
        Op::Binary(_) => {
            let earlier = draft.own_maker(inputs[0], now)?;
            (earlier.output.shape.row_len() == inputs[0].shape.row_len()).then_some(())?;
            inputs[1] = column_slice(inputs[1], columns)?;
            inputs[0] = piece(draft, now, &earlier, columns, steps.checked_sub(1)?)?.reshape(inputs[1].shape)?;
        }
        _ => return None,
    }
    draft.value(maker.op, &inputs)
}
