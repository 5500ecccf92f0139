//! Shortens the way in which llama.cpp chooses experts. For one token each of its steps costs a GPU as much as reading
//! megabytes of weights, and all lie on the path to the experts.

use super::builder::slice;
use tensorite_base::{BinaryOp, DType, Instruction, Op, Program, ReduceOp, Result, StorageKind, UnaryOp, View};

struct Rewriter {
    /// The storages, and at last the instructions that are still needed.
    program: Program,
    instructions: Vec<Instruction>,
    storages: Vec<Known>,
}

#[derive(Clone, Copy, Default)]
struct Known {
    /// How many of all instructions write it.
    writers: usize,
    /// The instruction so far that gave a temporary its one value.
    maker: Option<usize>,
    feeds_experts: bool,
}

pub(super) fn shorten(program: Program) -> Result<Program> {
    let mut storages = vec![Known::default(); program.storages().len()];
    for Instruction { op, inputs, output } in program.instructions() {
        storages[output.storage.0].writers += 1;
        storages[inputs[0].storage.0].feeds_experts |= *op == Op::ExpertMatMul;
    }
    let mut own = Rewriter { program: Program::new(), instructions: Vec::new(), storages };
    program.storages().iter().for_each(|storage| _ = own.program.add_storage(storage.kind, storage.bytes));
    for instruction in program.instructions() {
        let shorter = match instruction.op {
            Op::MatMul => own.router(instruction),
            Op::TopK { .. } => own.choice(instruction),
            Op::Binary(BinaryOp::Div) => own.shares(instruction),
            _ => None,
        };
        own.append(shorter.unwrap_or_else(|| instruction.clone()));
    }
    own.finish()
}

impl Rewriter {
    /// A norm of its own fuses with the router, and the experts' is computed meanwhile.
    fn router(&mut self, product: &Instruction) -> Option<Instruction> {
        let input = product.inputs[0];
        let is_shared = self.storages[input.storage.0].feeds_experts && product.inputs[1].dtype == DType::F32;
        let scaling = self.maker(input).filter(|own| is_shared && own.op == Op::Binary(BinaryOp::Mul))?.clone();
        let norm = self.maker(scaling.inputs[0]).filter(|own| matches!(own.op, Op::RmsNorm { .. }))?.clone();
        let (x, gain) = (self.lasting(norm.inputs[0])?, self.lasting(scaling.inputs[1])?);
        let normed = self.value(norm.op, vec![x], norm.output)?.reshape(gain.shape)?;
        let scaled = self.value(scaling.op, vec![normed, gain], scaling.output)?;
        Some(Instruction { inputs: vec![scaled.reshape(input.shape)?, product.inputs[1]], ..product.clone() })
    }

    /// A softmax keeps its scores' order. Where it rounds two to the same, ggml promises no order.
    fn choice(&self, top: &Instruction) -> Option<Instruction> {
        let probabilities = top.inputs[0];
        let scores = self.scores(probabilities, probabilities.shape.row_len())?;
        Some(Instruction { inputs: vec![scores], ..top.clone() })
    }

    /// The chosen probabilities over their sum are the softmax of the chosen scores.
    fn shares(&mut self, division: &Instruction) -> Option<Instruction> {
        let (chosen, divisor) = (division.inputs[0], division.inputs[1]);
        let look_up = self.maker(chosen).filter(|own| own.op == Op::GetRows)?.clone();
        let (table, ids, width) = (look_up.inputs[0], look_up.inputs[1], chosen.shape.row_len());
        let experts = table.shape[ids.rank() - 1];
        let (scores, rows) = (self.scores(table, experts)?, chosen.shape.elements().checked_div(width)?);

        // The greatest probability is at least the mean, so a sum that has it is within the limits.
        let top = &self.instructions[self.storages[ids.storage.0].maker?];
        let best = slice(top.output, top.output.rank() - 1, 0..width).ok()?.reshape([rows, width].into())?;
        let are_best = matches!(top.op, Op::TopK { .. })
            && top.inputs[0].reshape([rows, experts].into())? == scores.reshape([rows, experts].into())?
            && ids.reshape([rows, width].into())? == best;
        let clamp = &self.instructions[self.storages[divisor.storage.0].maker?];
        let Op::Unary(UnaryOp::Clamp { min, max }) = clamp.op else { return None };
        let sum = self.maker(clamp.inputs[0])?;
        let is_their_sum = sum.op == Op::Reduce { op: ReduceOp::Sum, axis: chosen.rank() - 1 }
            && sum.inputs[0] == chosen
            && (sum.output.ty(), sum.output.dtype) == (clamp.output.ty(), DType::F32)
            && clamp.output.broadcast(chosen.shape).ok()? == divisor;
        if !(are_best && is_their_sum && 2.0 * min * experts as f32 <= 1.0 && max >= 2.0) {
            return None;
        }
        let chosen_scores = self.value(Op::GetRows, vec![scores, ids], look_up.output)?.reshape(chosen.shape)?;
        Some(Instruction { op: Op::Softmax, inputs: vec![chosen_scores], output: division.output })
    }

    /// What these are the softmax of, in their shape, if its rows have this width.
    fn scores(&self, probabilities: View, width: usize) -> Option<View> {
        let is_softmax = |own: &&Instruction| own.op == Op::Softmax && own.output.shape.row_len() == width;
        self.lasting(self.maker(probabilities).filter(is_softmax)?.inputs[0])?.reshape(probabilities.shape)
    }

    /// The instruction whose `f32` values these are, all of them and in order.
    fn maker(&self, view: View) -> Option<&Instruction> {
        let maker = &self.instructions[self.storages[view.storage.0].maker?];
        let is_whole = |own: &View| own.dtype == DType::F32 && own.is_contiguous() && own.span() == view.span();
        (is_whole(&view) && is_whole(&maker.output)).then_some(maker)
    }

    /// The view, if what an earlier instruction read there is there still.
    fn lasting(&self, view: View) -> Option<View> {
        let known = self.storages[view.storage.0];
        (known.writers == 0 || known.maker.is_some()).then_some(view)
    }

    /// Appends an instruction whose result is of the type of `like`.
    fn value(&mut self, op: Op, inputs: Vec<View>, like: View) -> Option<View> {
        let output = self.program.add_tensor(StorageKind::Temporary, like.ty()).ok()?;
        self.storages.push(Known { writers: 1, ..Known::default() });
        self.append(Instruction { op, inputs, output });
        Some(output)
    }

    fn append(&mut self, instruction: Instruction) {
        let storage = instruction.output.storage.0;
        if self.storages[storage].writers == 1 && self.program.storages()[storage].kind == StorageKind::Temporary {
            self.storages[storage].maker = Some(self.instructions.len());
        }
        self.instructions.push(instruction);
    }

    fn finish(mut self) -> Result<Program> {
        let mut is_read: Vec<_> = self.program.storages().iter().map(|own| own.kind == StorageKind::External).collect();
        let mut needed = Vec::new();
        for instruction in self.instructions.iter().rev() {
            if is_read[instruction.output.storage.0] {
                instruction.inputs.iter().for_each(|input| is_read[input.storage.0] = true);
                needed.push(instruction);
            }
        }
        needed.into_iter().rev().try_for_each(|own| self.program.push(own.op, &own.inputs, own.output))?;
        Ok(self.program)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tensorite_base::TensorType;

    const EXPERTS: usize = 8;

    /// How llama.cpp routes three tokens to two experts each. The test may vary each of the three.
    fn names(least_sum: f32, first_chosen: usize, scores_are_reused: bool) -> Vec<&'static str> {
        let mut program = Program::new();
        let mut tensor =
            |kind, dtype, shape: &[usize]| program.add_tensor(kind, TensorType::new(dtype, shape).unwrap()).unwrap();
        let [x, shares] = [EXPERTS, 2].map(|width| tensor(StorageKind::External, DType::F32, &[3, width]));
        let [scores, all, chosen, sum, clamped] =
            [EXPERTS, EXPERTS, 2, 1, 1].map(|width| tensor(StorageKind::Temporary, DType::F32, &[3, width]));
        let order = tensor(StorageKind::Temporary, DType::I32, &[3, EXPERTS]);
        let column = |view: View| view.reshape([3, view.shape[1], 1].into()).unwrap();
        let mut push = |op, inputs: &[View], output| program.push(op, inputs, output).unwrap();
        push(Op::Unary(UnaryOp::Neg), &[x], scores);
        push(Op::Softmax, &[scores], all);
        if scores_are_reused {
            push(Op::Copy, &[x], scores);
        }
        push(Op::TopK { k: EXPERTS }, &[all], order);
        push(Op::GetRows, &[column(all), slice(order, 1, first_chosen..first_chosen + 2).unwrap()], column(chosen));
        push(Op::Reduce { op: ReduceOp::Sum, axis: 1 }, &[chosen], sum);
        push(Op::Unary(UnaryOp::Clamp { min: least_sum, max: f32::INFINITY }), &[sum], clamped);
        push(Op::Binary(BinaryOp::Div), &[chosen, clamped.broadcast(chosen.shape).unwrap()], shares);
        shorten(program).unwrap().instructions().iter().map(|own| own.op.name()).collect()
    }

    #[test]
    fn only_a_division_that_is_a_softmax_becomes_one() {
        assert_eq!(names(6e-5, 0, false), ["neg", "top_k", "get_rows", "softmax"]);
        for whole in [names(0.5, 0, false), names(6e-5, 1, false), names(6e-5, 0, true)] {
            assert_eq!(whole, ["neg", "softmax", "top_k", "get_rows", "sum", "clamp", "div"]);
        }
    }
}
