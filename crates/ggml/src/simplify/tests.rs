//! When the rules apply. That whole layers keep their values is checked against ggml, in `tests/peer`.

use super::simplify;
use super::views::moved;
use crate::translate::{slice, swap_axes};
use tensorite_base::{BinaryOp, DType, Op, Program, ReduceOp, StorageId, StorageKind, TensorType, UnaryOp, View};

const NEG: Op = Op::Unary(UnaryOp::Neg);
const ADD: Op = Op::Binary(BinaryOp::Add);

#[derive(Default)]
struct Builder(Program);

impl Builder {
    fn external(&mut self, shape: &[usize]) -> View {
        self.0.add_tensor(StorageKind::External, TensorType::new(DType::F32, shape).unwrap()).unwrap()
    }

    fn op(&mut self, op: Op, inputs: &[View]) -> View {
        let ty = op.infer(&Vec::from_iter(inputs.iter().map(View::ty))).unwrap();
        let output = self.0.add_tensor(StorageKind::Temporary, ty).unwrap();
        self.0.push(op, inputs, output).map(|()| output).unwrap()
    }

    /// The ops that are left, if this is the last.
    fn names(mut self, op: Op, inputs: &[View]) -> String {
        let output = self.external(&op.infer(&Vec::from_iter(inputs.iter().map(View::ty))).unwrap().shape);
        self.0.push(op, inputs, output).unwrap();
        Vec::from_iter(simplify(&self.0).unwrap().instructions().iter().map(|own| own.op.name())).join(" ")
    }
}

#[test]
fn only_a_division_that_is_a_softmax_becomes_one() {
    // How llama.cpp routes three tokens to two of eight experts each.
    let names = |least_sum: f32, first_chosen: usize, scores_are_reused: bool| {
        let mut b = Builder::default();
        let scores = b.external(&[3, 8]);
        let all = b.op(Op::Softmax, &[scores]);
        if scores_are_reused {
            b.0.push(NEG, &[scores], scores).unwrap();
        }
        let order = b.op(Op::TopK { k: 8 }, &[all]);
        let ids = slice(order, 1, first_chosen..first_chosen + 2).unwrap();
        let chosen = b.op(Op::GetRows, &[all.reshape([3, 8, 1].into()).unwrap(), ids]).reshape([3, 2].into()).unwrap();
        let sum = b.op(Op::Reduce { op: ReduceOp::Sum, axis: 1 }, &[chosen]);
        let clamped = b.op(Op::Unary(UnaryOp::Clamp { min: least_sum, max: f32::INFINITY }), &[sum]);
        b.names(Op::Binary(BinaryOp::Div), &[chosen, clamped.broadcast(chosen.shape).unwrap()])
    };
    assert_eq!(names(6e-5, 0, false), "top_k get_rows softmax");
    for whole in [names(0.5, 0, false), names(6e-5, 1, false)] {
        assert_eq!(whole, "softmax top_k get_rows sum clamp div");
    }
    assert_eq!(names(6e-5, 0, true), "softmax neg top_k get_rows sum clamp div");
}

#[test]
fn a_copy_stays_if_its_source_changes_or_it_transposes() {
    let names = |changes: bool, transposes: bool| {
        let mut b = Builder::default();
        let x = b.external(&[4, 8]);
        let copy = b.op(Op::Copy, &[if transposes { swap_axes(x, 0, 1) } else { slice(x, 1, 2..6).unwrap() }]);
        if changes {
            b.0.push(NEG, &[x], x).unwrap();
        }
        b.names(Op::Softmax, &[copy])
    };
    assert_eq!(
        [names(false, false), names(true, false), names(false, true)],
        ["softmax", "copy neg softmax", "copy softmax"]
    );
}

#[test]
fn a_product_is_split_only_between_panels_and_into_pieces_that_are_apart() {
    let names = |width: usize, second: usize| {
        let mut b = Builder::default();
        let (x, weights) = (b.external(&[3, 8]), b.external(&[second + width, 8]));
        let joint = b.op(Op::MatMul, &[x, weights]);
        b.names(ADD, &[0, second].map(|start| slice(joint, 1, start..start + width).unwrap()))
    };
    assert_eq!([names(64, 64), names(40, 40), names(64, 32)], ["matmul matmul add", "matmul add", "matmul add"]);
}

#[test]
fn only_terms_at_even_distances_are_one_sum() {
    let names = |terms: [usize; 3]| {
        let mut b = Builder::default();
        let all = b.external(&[3, 4, 8]);
        let [first, second, third] = terms.map(|term| slice(all, 1, term..term + 1).unwrap());
        let sum = b.op(ADD, &[first, second]);
        b.names(ADD, &[sum, third])
    };
    assert_eq!([names([1, 2, 3]), names([0, 1, 3]), names([2, 1, 0])], ["sum", "add add", "add add"]);
}

/// The offset of each value, in order.
fn places(view: View) -> Vec<usize> {
    let axes = view.shape.iter().zip(view.strides.iter());
    axes.fold(vec![view.offset], |outer, (&len, &stride)| {
        outer.into_iter().flat_map(|start| (0..len).map(move |at| start + at * stride)).collect()
    })
}

#[test]
fn a_moved_view_sees_the_same_values() {
    let mut found = 0;
    for seed in 0..5000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let shape = [(); 3].map(|()| random.usize(1..5));
        // A part of a larger tensor, whose axes lie in any order.
        let [from, to] = [0, 1].map(|storage| {
            let (mut room, [a, b]) =
                (shape.map(|len| len + random.usize(..3) / 2), [(); 2].map(|()| random.usize(..3)));
            room.swap(a, b);
            let whole =
                swap_axes(View::contiguous(StorageId(storage), TensorType::new(DType::F32, &room).unwrap()), a, b);
            (0..3)
                .fold(whole, |view, axis| slice(view, axis, view.shape[axis] - shape[axis]..view.shape[axis]).unwrap())
        });
        let [lengths, strides] = [(1, 4), (0, 7)].map(|(least, end)| [(); 2].map(|()| random.usize(least..end)));
        let offset = from.offset + 4 * random.usize(..6);
        let view = View { offset, shape: lengths.into(), strides: strides.map(|own| 4 * own).into(), ..from };
        if let Some(result) = moved(view, from, to) {
            let indices = |part, whole| {
                Vec::from_iter(
                    places(part).into_iter().map(|place| places(whole).iter().position(|&own| own == place).unwrap()),
                )
            };
            assert_eq!(indices(view, from), indices(result, to), "{view} in {from} became {result} in {to}");
            found += 1;
        }
    }
    assert!(found > 500, "only {found} views could be moved");
}
