//! One instruction as ggml's nodes.
//!
//! A library says which types it takes, but asserts what it assumes of layouts. So nodes get the layouts that ggml's
//! own graphs have: mostly contiguous `f32`, with at most four axes. Other operands are copied through scratch memory.

mod ops;

use super::indices::{Form, Indices};
use crate::codes::op;
use std::fmt;
use tensorite_base::{DType, Dims, Error, Instruction, Result, StorageId, TensorType, View};

/// The storage for what an instruction needs only while it runs.
pub(super) const SCRATCH: StorageId = StorageId(usize::MAX);
/// The storage where the host puts the instruction's [`Indices`].
pub(super) const INDICES: StorageId = StorageId(usize::MAX - 1);

/// The most that any library asks of a tensor's address.
pub(super) const ALIGNMENT: usize = 256;
/// Axes beyond four take a node for each index. Past this many, another device is the better place.
const MOST_NODES: usize = 4096;

/// One op of ggml, on views of at most four axes.
pub(super) struct Node {
    pub op: i32,
    pub params: [i32; 16],
    pub sources: Vec<Option<View>>,
    pub output: View,
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = op::ALL.iter().find(|&&(code, _)| code == self.op).map_or("an op", |&(_, name)| name);
        let types: Vec<_> = self.sources.iter().flatten().map(|view| view.ty().to_string()).collect();
        write!(f, "{name} of {}", types.join(", "))
    }
}

#[derive(Default)]
pub(super) struct Lowered {
    pub nodes: Vec<Node>,
    /// The size of [`SCRATCH`].
    pub scratch: usize,
    pub indices: Option<Indices>,
}

/// The device that nodes are made for.
pub(super) trait Target {
    /// If it runs a node, the bytes that it wants for the result.
    fn ask(&self, node: &Node) -> Result<usize>;

    /// Whether it is ggml's own CPU code, two of whose habits need steps that others should not pay for.
    fn is_cpu(&self) -> bool;
}

/// Causal attention reads `lengths` keys of each sequence, or else all.
pub(super) fn instruction(
    instruction: &Instruction,
    lengths: Option<&[usize]>,
    target: &dyn Target,
) -> Result<Lowered> {
    let mut builder = Builder { lowered: Lowered::default(), target };
    if !instruction.output.is_empty() {
        ops::lower(&mut builder, instruction, lengths)?;
    }
    Ok(builder.lowered)
}

struct Builder<'a> {
    lowered: Lowered,
    target: &'a dyn Target,
}

impl Builder<'_> {
    fn node(&mut self, op: i32, params: &[i32], sources: &[Option<View>], output: View) -> Result<()> {
        if self.lowered.nodes.len() >= MOST_NODES {
            return Err(lacking("tensors of more than four axes"));
        }
        let mut node = Node { op, params: [0; 16], sources: sources.to_vec(), output };
        node.params[..params.len()].copy_from_slice(params);
        let wanted = self.target.ask(&node)?;
        // Some kernels keep their own scratch behind their result. These two have none: they write into a source.
        if wanted > output.span().len() && !matches!(op, op::CPY | op::SET_ROWS) {
            node.output = self.reserve(output.ty(), wanted)?;
        }
        let result = node.output;
        self.lowered.nodes.push(node);
        self.copy(result, output)
    }

    fn reserve(&mut self, ty: TensorType, bytes: usize) -> Result<View> {
        let (offset, too_large) = (self.lowered.scratch, || lacking("room for a copy of an operand"));
        let end = offset.checked_add(bytes).and_then(|end| end.checked_next_multiple_of(ALIGNMENT));
        self.lowered.scratch = end.ok_or_else(too_large)?;
        Ok(View { offset, ..View::contiguous(SCRATCH, ty) })
    }

    fn scratch(&mut self, dtype: DType, shape: &[usize]) -> Result<View> {
        let ty = TensorType::new(dtype, shape)?;
        self.reserve(ty, ty.bytes()?)
    }

    /// The view if it is contiguous and of this type, and otherwise room for one that is.
    fn stand_in(&mut self, view: View, dtype: DType) -> Result<View> {
        if view.dtype == dtype && view.is_contiguous() { Ok(view) } else { self.scratch(dtype, &view.shape) }
    }

    /// The values, contiguous and of this type.
    fn dense(&mut self, x: View, dtype: DType) -> Result<View> {
        let dense = self.stand_in(x, dtype)?;
        self.copy(x, dense).map(|()| dense)
    }

    /// Has `body` compute contiguous `f32` values, and stores them in the output.
    fn produce(&mut self, output: View, body: impl FnOnce(&mut Self, View) -> Result<()>) -> Result<()> {
        let result = self.stand_in(output, DType::F32)?;
        body(self, result)?;
        self.copy(result, output)
    }

    /// Sets every value of a contiguous `f32` view.
    fn fill(&mut self, output: View, value: f32) -> Result<()> {
        let flat = reshape(output, &[output.shape.elements()])?;
        self.node(op::FILL, &[bits(value)], &[Some(flat)], flat)
    }

    /// Where the host will have put an integer operand: as `i32` of this shape, or as `f16` masks.
    fn indices(&mut self, view: View, form: Form, shape: &[usize]) -> Result<View> {
        self.lowered.indices = Some(Indices { view, form });
        let dtype = if matches!(form, Form::Mask { .. }) { DType::F16 } else { DType::I32 };
        Ok(View::contiguous(INDICES, TensorType::new(dtype, shape)?))
    }

    /// Converts between views of one shape, by way of `f32` where ggml has no direct copy.
    fn copy(&mut self, x: View, output: View) -> Result<()> {
        let (from, to) = (x.dtype, output.dtype);
        let is_direct = match (from, to) {
            _ if x == output => return Ok(()),
            // SYCL's library accepts such a copy and then aborts, but it can copy each half of the values.
            (DType::I64, DType::I64) if !x.is_contiguous() || !output.is_contiguous() => {
                let half = |view: View, at| View { dtype: DType::I32, offset: view.offset + at, ..view };
                return [0, 4].into_iter().try_for_each(|at| self.copy(half(x, at), half(output, at)));
            }
            _ if from == to || from.is_float() && to.is_float() => true,
            (DType::I64, _) | (_, DType::I32 | DType::I64) => return Err(lacking(format_args!("{from} to {to}"))),
            (_, DType::F32) => from == DType::I32 || output.has_dense_rows(),
            _ if to.is_float() => false,
            _ => {
                check_rounding(to)?;
                from == DType::F32 && x.is_contiguous() && output.is_contiguous()
            }
        };
        if is_direct {
            return pieces([x, output])?.try_for_each(|[x, to]| self.node(op::CPY, &[], &[Some(x), Some(to)], to));
        }
        let between = match from == DType::F32 && x.is_contiguous() {
            true => self.dense(x, to)?,
            false => self.dense(x, DType::F32)?,
        };
        self.copy(between, output)
    }
}

fn lacking(what: impl fmt::Display) -> Error {
    Error::unsupported(format!("ggml has no equal of {what}"))
}

/// ggml rounds to a few formats by the same rule as we do, and searches for the codes of the others in its own way.
/// In `iq4_nl`, it leaves the codes of a block of zeros unwritten.
fn check_rounding(dtype: DType) -> Result<()> {
    let is_alike = dtype.is_float() || dtype.has_rounding_rule() && dtype != DType::IQ4_NL;
    if is_alike { Ok(()) } else { Err(lacking(format_args!("our rounding to {dtype}"))) }
}

/// A float among a node's parameters.
fn bits(value: f32) -> i32 {
    value.to_bits().cast_signed()
}

fn reshape(view: View, shape: &[usize]) -> Result<View> {
    view.reshape(Dims::new(shape)?).ok_or_else(|| lacking(format_args!("the layout {view}")))
}

/// Each index's distance from the first, in row-major order.
pub(super) fn places(shape: &[usize], strides: &[usize]) -> impl Iterator<Item = usize> + use<> {
    let axes: Vec<_> = shape.iter().copied().zip(strides.iter().copied()).rev().collect();
    let place =
        move |index| axes.iter().fold((index, 0), |(rest, sum), (len, by)| (rest / len, sum + rest % len * by)).1;
    (0..shape.iter().product()).map(place)
}

/// The parts of a view that have its `inner` innermost axes, in order.
fn parts(view: View, inner: usize) -> Result<impl Iterator<Item = View>> {
    let outer = view.rank().saturating_sub(inner);
    let first = View { shape: Dims::new(&view.shape[outer..])?, strides: Dims::new(&view.strides[outer..])?, ..view };
    let places = places(&view.shape[..outer], &view.strides[..outer]);
    Ok(places.map(move |place| View { offset: first.offset + place, ..first }))
}

/// Views of one shape, cut alike into pieces of at most four axes. Rows stay, and outer axes merge where all allow it.
fn pieces<const N: usize>(views: [View; N]) -> Result<impl Iterator<Item = [View; N]>> {
    let (shape, mut merged) = (views[0].shape, Vec::<usize>::new());
    let mut last = None;
    for axis in (0..shape.len().saturating_sub(1)).filter(|&axis| shape[axis] > 1) {
        let follows = |outer: usize| views.iter().all(|it| it.strides[outer] == it.strides[axis] * shape[axis]);
        match merged.last_mut().filter(|_| last.is_some_and(follows)) {
            Some(len) => *len *= shape[axis],
            None => merged.push(shape[axis]),
        }
        last = Some(axis);
    }
    merged.push(shape.row_len());
    let mut all = views.iter().map(|&view| parts(reshape(view, &merged)?, 4)).collect::<Result<Vec<_>>>()?;
    Ok(std::iter::from_fn(move || all.iter_mut().map(Iterator::next).collect::<Option<Vec<_>>>()?.try_into().ok()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use tensorite_base::{Attention, Mask, Op, UnaryOp};

    struct Wants(usize);

    impl Target for Wants {
        fn ask(&self, _: &Node) -> Result<usize> {
            Ok(self.0)
        }

        fn is_cpu(&self) -> bool {
            false
        }
    }

    /// The kernels for attention in Metal and CUDA do this, and no library that runs in the tests does.
    #[test]
    fn a_result_that_needs_room_behind_it_is_computed_in_scratch() {
        let [x, output] = [0, 1].map(|id| View::contiguous(StorageId(id), TensorType::new(DType::F32, &[8]).unwrap()));
        let negation = Instruction { op: Op::Unary(UnaryOp::Neg), inputs: vec![x], output };
        let written = |wanted| {
            let lowered = instruction(&negation, None, &Wants(wanted)).unwrap();
            (Vec::from_iter(lowered.nodes.iter().map(|node| (node.op, node.output.storage))), lowered.scratch)
        };
        assert_eq!(written(32), (vec![(op::UNARY, output.storage)], 0));
        assert_eq!(written(1000), (vec![(op::UNARY, SCRATCH), (op::CPY, output.storage)], 1024));
    }

    #[test]
    fn i64_with_gaps_is_copied_as_halves() {
        let ty = TensorType::new(DType::I64, &[3, 3]).unwrap();
        let [x, output] = [0, 1].map(|id| View::contiguous(StorageId(id), ty));
        let copies = |x| {
            let lowered = instruction(&Instruction { op: Op::Copy, inputs: vec![x], output }, None, &Wants(0)).unwrap();
            Vec::from_iter(lowered.nodes.iter().map(|node| (node.output.dtype, node.output.offset)))
        };
        assert_eq!(copies(x), [(DType::I64, 0)]);
        assert_eq!(copies(crate::translate::swap_axes(x, 0, 1)), [(DType::I32, 0), (DType::I32, 4)]);
    }

    /// ggml's CPU code takes any address, and SYCL's crashes.
    #[test]
    fn attention_gets_only_aligned_rows() {
        let ty = TensorType::new(DType::F32, &[3, 2, 64]).unwrap();
        let nodes = |[q, k, v, output]: [View; 4]| {
            let op = Op::Attention(Attention::new(1.0, Mask::None));
            instruction(&Instruction { op, inputs: vec![q, k, v], output }, None, &Wants(0)).unwrap().nodes
        };
        let plain = [0, 1, 2, 3].map(|id| View::contiguous(StorageId(id), ty));
        assert_eq!(nodes(plain).len(), 1);
        for (offset, step) in [(12, 512), (0, 516)] {
            let nodes = nodes(plain.map(|view| View { offset, strides: [step, 256, 4].into(), ..view }));
            let node = nodes.iter().find(|node| node.op == op::FLASH_ATTN_EXT).unwrap();
            assert!(node.sources.iter().flatten().chain([&node.output]).all(|view| view.storage == SCRATCH));
        }
    }
}
