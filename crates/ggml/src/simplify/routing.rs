//! Shortens the way in which llama.cpp chooses experts, and mixes their results.

use super::Draft;
use super::views::{column_slice, stacked};
use tensorite_base::{BinaryOp, DType, Instruction, Op, ReduceOp, UnaryOp, View};

const ADD: Op = Op::Binary(BinaryOp::Add);
const DIV: Op = Op::Binary(BinaryOp::Div);
/// Up to this many shares, summing them again for each is less work than a step.
const FEW_SHARES: usize = 16;

/// A softmax keeps its scores' order. Where it rounds two to the same, ggml promises no order.
pub(super) fn choose_by_scores(draft: &mut Draft, index: usize) -> Option<()> {
    let Instruction { op: op @ Op::TopK { .. }, ref inputs, output } = draft.instructions[index] else { return None };
    let scores = scores(draft, index, inputs[0], inputs[0].shape.row_len())?;
    draft.replace(index, op, &[scores], output)
}

/// What these are the softmax of, in their shape, if its rows have this width.
fn scores(draft: &Draft, now: usize, probabilities: View, width: usize) -> Option<View> {
    let is_softmax = |own: &Instruction| own.op == Op::Softmax && own.output.shape.row_len() == width;
    draft.maker(probabilities, now).filter(is_softmax)?.inputs[0].reshape(probabilities.shape)
}

/// If an instruction divides rows by a function of their sums: the rows, and the function.
fn shares(draft: &Draft, index: usize) -> Option<(View, UnaryOp)> {
    let Instruction { op: DIV, ref inputs, .. } = draft.instructions[index] else { return None };
    let (chosen, limit) = (inputs[0], draft.source(inputs[1], index)?);
    let (Op::Unary(function), sum) = (limit.op, draft.maker(limit.inputs[0], index)?) else { return None };
    let is_their_sum = sum.op == Op::Reduce { op: ReduceOp::Sum, axis: chosen.rank().checked_sub(1)? }
        && sum.inputs[0] == chosen
        && sum.output.ty() == limit.output.ty()
        && limit.output.broadcast(chosen.shape).ok()? == inputs[1];
    is_their_sum.then_some((chosen, function))
}

/// The chosen probabilities over their sum are the softmax of the chosen scores.
pub(super) fn share_by_softmax(draft: &mut Draft, index: usize) -> Option<()> {
    let (chosen, UnaryOp::Clamp { min, max }) = shares(draft, index)? else { return None };
    let look_up = draft.maker(chosen, index).filter(|own| own.op == Op::GetRows)?;
    let (table, ids, width) = (look_up.inputs[0], look_up.inputs[1], chosen.shape.row_len());
    let experts = table.shape[ids.rank() - 1];
    let (scores, rows) = (scores(draft, index, table, experts)?, chosen.shape.elements().checked_div(width)?);

    // The greatest probability is at least the mean, so a sum that has it is within the limits.
    let top = draft.source(ids, index)?;
    let are_best = matches!(top.op, Op::TopK { .. })
        && top.inputs[0].reshape([rows, experts].into())? == scores.reshape([rows, experts].into())?
        && ids.reshape([rows, width].into())?
            == column_slice(top.output, &(0..width))?.reshape([rows, width].into())?;
    (are_best && 2.0 * min * experts as f32 <= 1.0 && max >= 2.0).then_some(())?;
    let chosen_scores = draft.value(Op::GetRows, &[scores, ids])?.reshape(chosen.shape)?;
    draft.replace(index, Op::Softmax, &[chosen_scores], draft.instructions[index].output)
}

/// Other shares, such as those of sigmoids, each get the sum of their row. The division then fuses with that.
pub(super) fn sum_for_each_share(draft: &mut Draft, index: usize) -> Option<()> {
    let (chosen, function) = shares(draft, index)?;
    let width = Some(chosen.shape.row_len()).filter(|width| (2..=FEW_SHARES).contains(width))?;
    let rows = chosen.shape.elements() / width;
    let for_each = chosen.reshape([rows, 1, width].into())?.broadcast([rows, width, width].into()).ok()?;
    let sums = draft.value(Op::Reduce { op: ReduceOp::Sum, axis: 2 }, &[for_each])?.reshape(chosen.shape)?;
    let divisors = draft.value(Op::Unary(function), &[sums])?;
    draft.replace(index, DIV, &[chosen, divisors], draft.instructions[index].output)
}

/// llama.cpp sorts all experts, and looks at the first few.
pub(super) fn sort_only_the_chosen(draft: &mut Draft, index: usize) -> Option<()> {
    let Instruction { op: Op::TopK { k: all }, ref inputs, output } = draft.instructions[index] else { return None };
    let (scores, k) = (inputs[0], draft.read_columns(index)?.last().filter(|last| last.end < all)?.end);
    let chosen = draft.value(Op::TopK { k }, &[scores])?;
    draft.redirect(index, &[(column_slice(output, &(0..k))?, chosen)])
}

/// It adds the experts' results one by one.
pub(super) fn sum_the_experts(draft: &mut Draft, index: usize) -> Option<()> {
    let Instruction { op: ADD, ref inputs, output } = draft.instructions[index] else { return None };
    let adds_one = |own: &Instruction| own.op == ADD && own.inputs[1].storage == inputs[1].storage;
    (!draft.readers(output).any(adds_one)).then_some(())?;
    let (mut rest, mut terms) = (inputs[0], vec![inputs[1]]);
    while let Some(earlier) = draft.own_maker(rest, index).filter(|own| adds_one(own) && own.output == rest) {
        rest = earlier.inputs[0];
        terms.push(earlier.inputs[1]);
    }
    terms.push(rest);
    terms.reverse();
    let axis = output.rank().checked_sub(1).filter(|_| terms.len() > 2 && output.dtype == DType::F32)?;
    let all = stacked(&terms, axis)?;
    let mut shape = all.shape;
    shape[axis] = 1;
    draft.replace(index, Op::Reduce { op: ReduceOp::Sum, axis }, &[all], output.reshape(shape)?)
}
