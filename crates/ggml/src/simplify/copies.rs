//! ggml copies values to make them contiguous, to repeat them and to join them. Our ops take strides.
//!
//! Rows must stay dense, though: a copy that transposes has a faster kernel than any op that would do so on the way.

use super::Draft;
use super::views::{column_slice, columns, moved};
use tensorite_base::{Instruction, Op, View};

/// The input of a copy that changes no value.
fn original(copy: &Instruction) -> Option<View> {
    Some(copy.inputs[0]).filter(|input| copy.op == Op::Copy && input.dtype == copy.output.dtype)
}

/// Reads values where they were before they were copied.
pub(super) fn read_the_source(draft: &mut Draft, index: usize) -> Option<()> {
    let slots = 0..draft.instructions[index].inputs.len();
    slots.fold(None, |applied, slot| read_one_source(draft, index, slot).or(applied))
}

fn read_one_source(draft: &mut Draft, index: usize, slot: usize) -> Option<()> {
    let view = draft.instructions[index].inputs[slot];
    let copy = draft.source(view, index)?;
    let source = original(&copy).filter(View::has_dense_rows)?;
    let Instruction { op, mut inputs, mut output } = draft.instructions[index].clone();
    if let Some(there) = moved(view, copy.output, source) {
        inputs[slot] = there;
    } else {
        // A function of each value can take the source's shape instead.
        let is_whole = view.reshape(source.shape) == Some(copy.output);
        (is_whole && matches!(op, Op::Unary(_) | Op::Binary(_))).then_some(())?;
        inputs = inputs.iter().map(|input| input.reshape(source.shape)).collect::<Option<_>>()?;
        (inputs[slot], output) = (source, output.reshape(source.shape)?);
    }
    let is_weight = matches!(op, Op::MatMul | Op::ExpertMatMul) && slot == 1;
    (!is_weight || inputs[slot].is_contiguous()).then_some(())?;
    draft.replace(index, op, &inputs, output)
}

/// Computes values where they would be copied to.
pub(super) fn write_the_destination(draft: &mut Draft, index: usize) -> Option<()> {
    let (view, destination) = (original(&draft.instructions[index])?, draft.instructions[index].output);
    let maker = draft.source(view, index).filter(|_| draft.readers(view).count() == 1)?;
    let is_whole = maker.output.shape.elements() == view.shape.elements();
    let output = moved(maker.output, view, destination).filter(|output| is_whole && output.has_dense_rows())?;
    draft.replace(index, maker.op, &maker.inputs, output)
}

/// Rows that are joined only to be stored in a table, as the keys of latent attention are, go there piece by piece.
pub(super) fn store_in_pieces(draft: &mut Draft, index: usize) -> Option<()> {
    let Instruction { op: Op::SetRows, ref inputs, output: table } = draft.instructions[index] else { return None };
    let (values, ids, mut end, mut stores) = (inputs[0], inputs[1], 0, Vec::new());
    (draft.writers(values).len() > 1 && draft.readers(values).count() == 1).then_some(())?;
    for &writer in draft.writers(values) {
        let copy = Some(&draft.instructions[writer]).filter(|_| writer < index && draft.can_wait(writer, index))?;
        let own = columns(copy.output, values).filter(|own| own.start == end)?;
        let (piece, part) =
            (moved(column_slice(values, &own)?, copy.output, original(copy)?)?, column_slice(table, &own)?);
        let store = Instruction { op: Op::SetRows, inputs: vec![piece, ids, part], output: part };
        (store.check().is_ok() && !piece.overlaps(&table)).then_some(())?;
        stores.push(store);
        end = own.end;
    }
    (end == values.shape.row_len()).then_some(())?;
    // The stores keep their order, since they interleave. The last piece is the one that only turns, which a product
    // can do at once.
    draft.added.extend(stores.drain(1..).rev());
    stores.pop().map(|first| draft.instructions[index] = first)
}
