//! What the planner fuses, how it narrows, and how tightly it places.

use tensorite_base::{
    Attention, BinaryOp, DType, Dims, Mask, Op, Program, ReduceOp, Rope, RopeLayout, StorageKind, TensorType, UnaryOp,
    View,
};
use tensorite_plan::{Kernel, Schedule, Step, schedule};

const TOKENS: usize = 3;
const WIDTH: usize = 64;
const HEADS: [usize; 3] = [TOKENS, 4, 16];

#[derive(Default)]
struct Builder(Program);

impl Builder {
    fn external(&mut self, dtype: DType, shape: &[usize]) -> View {
        self.0.add_tensor(StorageKind::External, TensorType::new(dtype, shape).unwrap()).unwrap()
    }

    fn op(&mut self, op: Op, inputs: &[View]) -> View {
        let ty = op.infer(&inputs.iter().map(View::ty).collect::<Vec<_>>()).unwrap();
        let output = if op == Op::SetRows { inputs[2] } else { self.0.add_tensor(StorageKind::Temporary, ty).unwrap() };
        self.0.push(op, inputs, output).unwrap();
        output
    }

    fn norm(&mut self, x: View) -> View {
        let weight = self.external(DType::F32, &[WIDTH]).broadcast(x.shape).unwrap();
        let normed = self.op(Op::RmsNorm { eps: 1e-5 }, &[x]);
        self.op(Op::Binary(BinaryOp::Mul), &[normed, weight])
    }

    fn linear(&mut self, x: View) -> View {
        let weight = self.external(DType::Q8_0, &[WIDTH, WIDTH]);
        self.op(Op::MatMul, &[x, weight])
    }

    fn layer(&mut self, x: View, positions: View) -> View {
        let normed = self.norm(x);
        let [q, k, v] = [(); 3].map(|()| self.linear(normed).reshape(HEADS.into()).unwrap());
        let [q, k] = [q, k].map(|x| self.op(Op::Rope(Rope::new(RopeLayout::Halves, 16, 1e4)), &[x, positions]));
        let [keys, values] = [k, v].map(|rows| {
            let cache = self.external(DType::F16, &[32, 4, 16]);
            self.op(Op::SetRows, &[rows, positions, cache])
        });
        let mixed = self.op(Op::Attention(Attention::new(0.25, Mask::Causal)), &[q, keys, values, positions]);
        let projected = self.linear(mixed.reshape(x.shape).unwrap());
        let x = self.op(Op::Binary(BinaryOp::Add), &[projected, x]);
        let normed = self.norm(x);
        let [gate, up] = [(); 2].map(|()| self.linear(normed));
        let gate = self.op(Op::Unary(UnaryOp::Silu), &[gate]);
        let hidden = self.op(Op::Binary(BinaryOp::Mul), &[gate, up]);
        let down = self.linear(hidden);
        self.op(Op::Binary(BinaryOp::Add), &[down, x])
    }
}

fn decoder(layers: usize) -> Program {
    let mut builder = Builder::default();
    let (x, positions) = (builder.external(DType::F32, &[TOKENS, WIDTH]), builder.external(DType::I32, &[TOKENS]));
    (0..layers).fold(x, |x, _| builder.layer(x, positions));
    builder.0
}

fn sizes(schedule: &Schedule) -> Vec<usize> {
    schedule.steps.iter().map(|step| step.instructions.len()).collect()
}

#[test]
fn a_decoder_layer_is_five_steps() {
    let program = decoder(2);
    let schedule = schedule(&program, |_| true).unwrap();
    assert_eq!(sizes(&schedule), [9, 1, 2, 6, 2].repeat(2));
    let gated = schedule.steps[3].describe(&program);
    assert_eq!(gated.label, "rms_norm + mul + matmul q8_0 [64, 64] + silu");
    assert_eq!(gated.integer_ops as usize, 2 * 2 * TOKENS * WIDTH * WIDTH);
}

#[test]
fn offers_narrow_to_what_the_back_end_accepts() {
    let program = decoder(1);
    let no_prologue = |kernel: &Kernel| !matches!(kernel, Kernel::Products(all) if !all.prologue.is_empty());
    assert_eq!(sizes(&schedule(&program, no_prologue).unwrap()), [2, 7, 1, 2, 2, 4, 2]);
    let one_weight = |kernel: &Kernel| matches!(kernel, Kernel::Products(all) if all.weights().count() == 1);
    assert_eq!(sizes(&schedule(&program, one_weight).unwrap()).into_iter().max(), Some(3));
    assert_eq!(sizes(&schedule(&program, |_| false).unwrap()), [1; 20]);
}

#[test]
fn a_gate_that_waits_for_its_siblings_user_is_stored() {
    let mut builder = Builder::default();
    let x = builder.external(DType::F32, &[TOKENS, WIDTH]);
    let normed = builder.norm(x);
    let first = builder.linear(normed);
    let mixed = builder.op(Op::Reduce { op: ReduceOp::Sum, axis: 0 }, &[first]).broadcast(x.shape).unwrap();
    let gate = builder.linear(normed);
    let gate = builder.op(Op::Unary(UnaryOp::Silu), &[gate]);
    builder.op(Op::Binary(BinaryOp::Mul), &[mixed, gate]);
    assert_eq!(sizes(&schedule(&builder.0, |_| true).unwrap()), [5, 1, 1]);
}

#[test]
fn a_sibling_with_f32_weights_does_not_part_the_others() {
    let mut builder = Builder::default();
    let [x, floats] = [TOKENS, WIDTH].map(|rows| builder.external(DType::F32, &[rows, WIDTH]));
    builder.linear(x);
    builder.op(Op::MatMul, &[x, floats]);
    builder.linear(x);
    let no_floats = |kernel: &Kernel| kernel.views().iter().all(|view| *view != floats);
    assert_eq!(sizes(&schedule(&builder.0, no_floats).unwrap()), [1, 2]);
}

#[test]
fn a_sum_passes_its_result_along_a_chain_if_the_back_end_wants() {
    let mut builder = Builder::default();
    let [parts, x] = [4, 1].map(|count| builder.external(DType::F32, &[TOKENS, count, WIDTH]));
    let sum = builder.op(Op::Reduce { op: ReduceOp::Sum, axis: 1 }, &[parts]);
    let result = builder.op(Op::Binary(BinaryOp::Add), &[sum, x]);
    let steps = schedule(&builder.0, |_| true).unwrap().steps;
    assert!(matches!(&steps[..], [Step { kernel: Kernel::Reduce { input, .. }, .. }] if *input == parts));
    assert_eq!(steps[0].kernel.sinks(), [result]);
    assert_eq!(sizes(&schedule(&builder.0, |kernel| !matches!(kernel, Kernel::Reduce { .. })).unwrap()), [1, 1]);
}

#[test]
fn chosen_rows_start_a_chain_unless_their_table_may_be_a_weight() {
    let mut builder = Builder::default();
    let (weight, ids) = (builder.external(DType::F32, &[9, WIDTH]), builder.external(DType::I32, &[TOKENS]));
    let scores = builder.op(Op::Unary(UnaryOp::Neg), &[weight]);
    for table in [scores, weight] {
        let rows = builder.op(Op::GetRows, &[table, ids]);
        builder.op(Op::Softmax, &[rows]);
    }
    assert_eq!(sizes(&schedule(&builder.0, |_| true).unwrap()), [1, 2, 1, 1]);
}

#[test]
fn updates_in_place_are_one_sweep_until_one_reads_other_places() {
    let mut builder = Builder::default();
    let [a, b] = [(); 2].map(|()| builder.external(DType::F32, &[WIDTH, WIDTH]));
    let transposed = View { strides: [4, 4 * WIDTH].into(), ..a };
    for (from, to) in [(a, a), (a, b), (b, a), (transposed, b)] {
        let change = builder.op(Op::Unary(UnaryOp::Tanh), &[from]);
        builder.0.push(Op::Binary(BinaryOp::Add), &[change, to], to).unwrap();
    }
    let swept = schedule(&builder.0, |_| true).unwrap();
    assert_eq!((sizes(&swept), swept.arena), (vec![6, 2], 0));
    assert_eq!(swept.steps[0].describe(&builder.0).bytes as usize, 4 * a.span().len());
    assert_eq!(sizes(&schedule(&builder.0, |kernel| !matches!(kernel, Kernel::Sweep(_))).unwrap()), [2; 4]);
}

#[test]
fn memory_does_not_grow_with_depth() {
    let arena = |layers| schedule(&decoder(layers), |_| true).unwrap().arena;
    assert_eq!((arena(3), arena(200)), (3 * TOKENS * WIDTH * 4, 3 * TOKENS * WIDTH * 4));
}

#[test]
fn a_long_sum_of_products_keeps_few_terms() {
    let mut builder = Builder::default();
    let mut sum = builder.external(DType::F32, &[TOKENS, WIDTH]);
    for _ in 0..20 {
        let x = builder.external(DType::F32, &[TOKENS, WIDTH]);
        let term = builder.linear(x);
        sum = builder.op(Op::Binary(BinaryOp::Add), &[sum, term]);
    }
    let schedule = schedule(&builder.0, |_| true).unwrap();
    assert_eq!((schedule.steps.len(), schedule.arena), (20, 3 * TOKENS * WIDTH * 4));
}

#[test]
fn products_do_not_hold_their_inputs_for_users_at_the_end() {
    let arena = |layers| {
        let mut builder = Builder::default();
        let (mut x, weight) = (builder.external(DType::F32, &[TOKENS, 4096]), builder.external(DType::F32, &[1, 4096]));
        let mut results = Vec::new();
        for _ in 0..layers {
            x = builder.op(Op::Softmax, &[x]);
            results.push(builder.op(Op::MatMul, &[x, weight]));
        }
        for result in results {
            let sum = builder.external(DType::F32, &[TOKENS, 1]);
            builder.0.push(Op::Binary(BinaryOp::Add), &[result, sum], sum).unwrap();
        }
        schedule(&builder.0, |_| true).unwrap().arena
    };
    // Two are in use at once, and the small results split the gap of a third.
    assert_eq!(arena(200) / (TOKENS * 4096 * 4), 3);
}

#[test]
fn a_write_between_two_readers_keeps_them_apart() {
    let mut builder = Builder::default();
    let x = builder.external(DType::F32, &[TOKENS, WIDTH]);
    builder.linear(x);
    builder.0.push(Op::Unary(UnaryOp::Neg), &[x], x).unwrap();
    builder.linear(x);
    let steps = schedule(&builder.0, |_| true).unwrap().steps;
    assert_eq!(steps.iter().map(|step| &step.instructions[..]).collect::<Vec<_>>(), [[0], [1], [2]]);
}

/// `schedule` ends by calling the checker, so success is the property.
#[test]
fn programs_that_reuse_and_overwrite_their_storages_get_safe_plans() {
    let mut fused = 0;
    for seed in 0..3000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut builder = Builder::default();
        let square = Dims::from([4, 4]);
        let mut values = vec![builder.external(DType::F32, &square), builder.external(DType::F32, &square)];
        for _ in 0..12 {
            let mut recent = || values[values.len() - 1 - random.usize(..values.len().min(3))];
            let (a, b) = (recent(), recent());
            let (op, inputs) = match random.usize(..5) {
                0 => (Op::Unary(UnaryOp::Relu), vec![a]),
                1 => (Op::Binary(BinaryOp::Mul), vec![a, b]),
                2 => (Op::MatMul, vec![values[0], a]),
                _ => (Op::MatMul, vec![a, values[random.usize(..2)]]),
            };
            // An overwrite that the op forbids is refused, and leaves the program as it was.
            match random.usize(..6) {
                0 => _ = builder.0.push(op, &inputs, values[random.usize(..values.len())]),
                _ => values.push(builder.op(op, &inputs)),
            }
        }
        let plan = schedule(&builder.0, |_| true).unwrap_or_else(|error| panic!("{error}\n{}", builder.0));
        fused += builder.0.instructions().len() - plan.steps.len();
    }
    assert!(fused > 3000, "only {fused} instructions were fused");
}

#[test]
fn what_computes_a_weight_is_no_prologue() {
    let mut builder = Builder::default();
    let [x, w] = [(); 2].map(|()| builder.external(DType::F32, &[WIDTH, WIDTH]));
    builder.linear(x);
    let negated = builder.op(Op::Unary(UnaryOp::Neg), &[w]);
    builder.op(Op::MatMul, &[x, negated]);
    (0..3).for_each(|_| _ = builder.linear(x));
    let steps = schedule(&builder.0, |_| true).unwrap().steps;
    assert_eq!(steps[0].instructions, [1]);
}

/// With an edge for each pair of a write and a later read, this would take gigabytes.
#[test]
fn a_loop_that_appends_to_a_table_and_reads_it_whole_is_planned_in_order() {
    const ROWS: usize = 10_000;
    let mut builder = Builder::default();
    let (row, table) = (builder.external(DType::F32, &[4]), builder.external(DType::F32, &[ROWS, 4]));
    for index in 0..ROWS {
        builder.0.push(Op::Copy, &[row], View { storage: table.storage, offset: 16 * index, ..row }).unwrap();
        builder.op(Op::Softmax, &[table]);
    }
    let steps = schedule(&builder.0, |_| true).unwrap().steps;
    assert!(steps.iter().flat_map(|step| step.instructions.clone()).eq(0..2 * ROWS));
}
