//! From a node's gradient to those of its inputs.

use super::sum::Term;
use super::{attention, backward, elementwise, indexing, no_gradient, products, rope};
use crate::graph::{Kind, Part, Value};
use crate::layout::{Layout, unplaced};
use crate::{expansion, function};
use tensorite_base::{DType, Dims, Op, ReduceOp, Result, TensorType, View};

/// A node, as the backward walk sees it.
#[derive(Clone, Copy)]
pub(super) struct Call<'a, 'g> {
    pub inputs: &'a [Value<'g>],
    /// Which inputs need a gradient.
    pub wanted: &'a [bool],
    pub output: Value<'g>,
    /// The output's.
    pub gradient: Value<'g>,
}

impl<'g> Call<'_, 'g> {
    /// What it contributes to each input that needs a gradient.
    pub(super) fn terms(self, kind: &Kind) -> Result<Vec<Option<Term<'g>>>> {
        let Self { inputs, output, gradient, .. } = self;
        let each = |term: &dyn Fn(usize) -> Result<Term<'g>>| {
            (0..inputs.len()).map(|slot| self.wanted[slot].then(|| term(slot)).transpose()).collect()
        };
        let whole = |value| Term { part: None, value };
        let zeros = |slot: usize| output.graph.full(&inputs[slot].shape(), 0.0).map(whole);
        match *kind {
            _ if !self.wanted.contains(&true) => Ok(Vec::new()),
            _ if output.shape().contains(&0) => each(&zeros),
            Kind::Layout(layout) => each(&|_| self.of_layout(layout)),
            Kind::Assemble(ref parts) => {
                let all = part_of(gradient, unplaced(gradient.ty()))?;
                each(&|slot| match parts[slot] {
                    Part::Set(part) | Part::Add(part) if part.is_empty() => zeros(slot),
                    Part::Set(part) | Part::Add(part) => part_of(all, part).map(whole),
                })
            }
            Kind::Scatter => each(&|slot| match slot {
                0 => gradient.get_rows(inputs[1]).map(whole),
                _ => gradient.with_rows(zeros(0)?.value, inputs[1]).map(whole),
            }),
            Kind::Compute(op @ Op::Recurrence(..)) => self.through_expansion(op),
            // An empty sum does not depend on the other operands either.
            Kind::Compute(op) if !matches!(op, Op::Custom(_)) && inputs.iter().any(|x| x.shape().contains(&0)) => {
                each(&zeros)
            }
            Kind::Compute(Op::Attention(params)) => {
                let all = attention::gradients(params, self)?;
                each(&|slot| all[slot].map_or_else(|| zeros(slot), |value| Ok(whole(value))))
            }
            Kind::Compute(op) => each(&|slot| self.of_op(op, slot).map(whole)),
            Kind::Input { .. } | Kind::Constant(_) | Kind::Read { .. } | Kind::Write { .. } => Ok(Vec::new()),
        }
    }

    /// Computes the op again from simpler ones, and differentiates those.
    fn through_expansion(self, op: Op) -> Result<Vec<Option<Term<'g>>>> {
        let expand = expansion::of(op).ok_or_else(|| no_gradient(op.name()))?;
        // Each input gets a node of its own, since one may be another, or depend on it.
        let own = |input: &Value<'g>| input.graph.add(Kind::Layout(Layout::Reshape), &[*input], input.ty());
        let inputs = self.inputs.iter().map(own).collect::<Result<Vec<_>>>()?;
        let wanted = inputs.iter().zip(self.wanted).filter(|(_, is_wanted)| **is_wanted);
        let found = backward(expand(&inputs)?, self.gradient, &wanted.map(|(input, _)| input.node).collect())?;
        Ok(inputs.iter().map(|input| found.get(&input.node).map(|&value| Term { part: None, value })).collect())
    }

    fn of_layout(self, layout: Layout) -> Result<Term<'g>> {
        let (own, gradient) = (self.inputs[0].shape(), self.gradient);
        let value = match layout {
            Layout::Reshape | Layout::Detach => gradient.reshape(&own)?,
            Layout::Broadcast => sum_to(gradient, own)?,
            Layout::Permute(axes) => {
                let mut inverse = axes;
                axes.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
                gradient.permute(&inverse)?
            }
            Layout::Windows { axis, stride, dilation } => gradient.overlap_add(axis, own[axis], stride, dilation)?,
            Layout::Slice { .. } | Layout::Part(_) => {
                let part = layout.apply(unplaced(TensorType::new(DType::F32, &own)?), gradient.shape());
                return Ok(Term { part, value: gradient });
            }
        };
        Ok(Term { part: None, value })
    }

    fn of_op(self, op: Op, slot: usize) -> Result<Value<'g>> {
        let Self { inputs, output: y, gradient, .. } = self;
        let x = inputs[0];
        match op {
            Op::Copy if y.dtype().is_float() => Ok(gradient),
            Op::Copy => Err(no_gradient(format_args!("cast to {}", y.dtype()))),
            Op::Unary(op) => function::gradient(op, x, y, gradient),
            Op::Binary(op) => elementwise::binary(op, slot, self),
            Op::Reduce { op: ReduceOp::Sum, .. } => gradient.broadcast(&x.shape()),
            Op::Reduce { op: ReduceOp::Max, axis } => {
                let is_greatest = x.equal(y)?;
                (gradient / is_greatest.sum(axis))?.keep(is_greatest)
            }
            Op::RmsNorm { eps } => {
                let axis = x.rank().checked_sub(1);
                let mean = |x: Value<'g>| axis.map_or(Ok(x), |axis| x.mean(axis));
                let square = (mean(x.sqr()?)? + eps)?;
                let (share, root) = ((mean((x * gradient)?)? / square)?, square.sqrt()?);
                (gradient - x * share)? / root
            }
            Op::Softmax => {
                let weighted = (gradient * y)?;
                (gradient - x.rank().checked_sub(1).map_or(Ok(weighted), |axis| weighted.sum(axis)))? * y
            }
            Op::MatMul if slot == 0 => products::input(self, Value::linear),
            Op::MatMul => products::weights(x, inputs[1].shape(), gradient),
            Op::ExpertMatMul if slot == 0 => products::input(self, |x, w| x.expert_matmul(w, inputs[2])),
            Op::ExpertMatMul => products::experts(x, inputs[1].shape()[0], inputs[2], gradient),
            Op::GetRows => indexing::table(x.shape(), inputs[1], gradient),
            Op::Rope(params) if slot == 0 => rope::input(params, self),
            Op::Rope(params) => rope::factors(params, self),
            Op::Custom(index) => {
                Err(no_gradient(format_args!("the custom op {:?}", x.graph.body.borrow().customs[index].name())))
            }
            _ => Err(no_gradient(op.name())),
        }
    }
}

/// The values of a gradient that lie where `part` does in its value, whose type may be narrower.
fn part_of(gradient: Value<'_>, mut part: View) -> Result<Value<'_>> {
    let widening = size_of::<f32>() / part.dtype.block_bytes();
    part.strides.iter_mut().chain([&mut part.offset]).for_each(|bytes| *bytes = bytes.saturating_mul(widening));
    part.dtype = DType::F32;
    gradient.graph.add(Kind::Layout(Layout::Part(part)), &[gradient], part.ty())
}

/// Sums over the axes along which `shape` was repeated.
fn sum_to(gradient: Value<'_>, shape: Dims) -> Result<Value<'_>> {
    let added = gradient.rank() - shape.len();
    let is_repeated = |&axis: &usize| gradient.shape()[axis] > axis.checked_sub(added).map_or(1, |own| shape[own]);
    (0..gradient.rank()).filter(is_repeated).try_fold(gradient, Value::sum)?.reshape(&shape)
}
