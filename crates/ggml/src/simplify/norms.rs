//! A norm and its gain cost nothing as the prologue of products, if nothing else reads or comes between them.

use super::Draft;
use super::views::stacked;
use crate::translate::slice;
use tensorite_base::{BinaryOp, DType, Gives, Instruction, Op, Recurrence, UnaryOp, View};

const MUL: Op = Op::Binary(BinaryOp::Mul);

fn is_norm(instruction: &Instruction) -> bool {
    matches!(instruction.op, Op::RmsNorm { .. })
}

/// A GPU keeps a product with `f32` weights, such as a router, out of the step of the others that read its input.
/// With a norm of its own it does not wait for theirs.
pub(super) fn give_floats_their_own(draft: &mut Draft, index: usize) -> Option<()> {
    let Instruction { op: Op::MatMul, ref inputs, output } = draft.instructions[index] else { return None };
    let (input, weights) = (inputs[0], inputs[1]);
    let is_other =
        |own: &Instruction| matches!(own.op, Op::MatMul | Op::ExpertMatMul) && own.inputs[1].dtype != DType::F32;
    (weights.dtype == DType::F32 && draft.readers(input).any(is_other)).then_some(())?;
    let scaling = draft.maker(input, index).filter(|own| own.op == MUL)?;
    let (norm, gain) = (draft.maker(scaling.inputs[0], index).filter(is_norm)?, scaling.inputs[1]);
    let normed = draft.value(norm.op, &norm.inputs)?.reshape(gain.shape)?;
    let scaled = draft.value(MUL, &[normed, gain])?.reshape(input.shape)?;
    draft.replace(index, Op::MatMul, &[scaled, weights], output)
}

/// Gemma 4's router has a factor between its norm and the gain.
pub(super) fn scale_after_the_product(draft: &mut Draft, index: usize) -> Option<()> {
    let Instruction { op: Op::MatMul, ref inputs, output } = draft.instructions[index] else { return None };
    let (input, weights) = (inputs[0], inputs[1]);
    let scaling = draft.own_maker(input, index).filter(|own| own.op == MUL)?;
    let is_factor = |own: &Instruction| matches!(own.op, Op::Unary(UnaryOp::Affine { bias: 0.0, .. }));
    let (factor, gain) = (draft.own_maker(scaling.inputs[0], index).filter(is_factor)?, scaling.inputs[1]);
    draft.own_maker(factor.inputs[0], index).filter(is_norm)?;
    let scaled = draft.value(MUL, &[factor.inputs[0].reshape(gain.shape)?, gain])?.reshape(input.shape)?;
    let product = draft.value(Op::MatMul, &[scaled, weights])?;
    draft.replace(index, factor.op, &[product], output)
}

/// The delta rule's queries and keys are parts of one tensor, and get the same norm.
pub(super) fn join_queries_and_keys(draft: &mut Draft, index: usize) -> Option<()> {
    let Instruction { op: Op::Recurrence(Recurrence::Delta { .. }, Gives::Results), ref inputs, .. } =
        draft.instructions[index]
    else {
        return None;
    };
    let makers = [draft.source(inputs[0], index)?, draft.source(inputs[1], index)?];
    let both = joint(draft, index, &makers)?;
    let pair =
        |at: usize| Some((makers[at].output, slice(both, 0, at..at + 1).ok()?.reshape(makers[at].output.shape)?));
    draft.redirect(index, &[pair(0)?, pair(1)?])
}

/// The results of two instructions along a new outermost axis, if they are a norm and at most one function after it.
fn joint(draft: &mut Draft, now: usize, [a, b]: &[Instruction; 2]) -> Option<View> {
    (a.op == b.op).then_some(())?;
    let input = match a.op {
        Op::RmsNorm { .. } => stacked(&[a.inputs[0], b.inputs[0]], 0)?,
        Op::Unary(_) => {
            let norm = |own: &Instruction| draft.own_maker(own.inputs[0], now).filter(is_norm);
            let norms = [norm(a)?, norm(b)?];
            joint(draft, now, &norms)?
        }
        _ => return None,
    };
    draft.value(a.op, &[input])
}
