//! Random programs, built from the patterns that planners fuse.
//!
//! Two in three have twists: small changes that make a fusion wrong while its pattern still seems to match.

use super::{Catalog, Quick::*, weight_types};
use crate::case::{Case, Layout, Load};
use crate::data::{Fill::*, reshape, slice, swap_axes};
use tensorite_base::{
    Attention, BinaryOp, DType, DType::*, Mask, Op, ReduceOp, Result, Rope, RopeLayout, StorageKind, UnaryOp, View,
};

const ADD: Op = Op::Binary(BinaryOp::Add);
const MUL: Op = Op::Binary(BinaryOp::Mul);
const CHANGE: Op = Op::Unary(UnaryOp::Affine { scale: -0.75, bias: 0.125 });

/// Takes `[tokens, width]` to the same shape.
type Pattern = fn(&mut Writer, View) -> Result<View>;

const PATTERNS: [(&str, Pattern); 7] = [
    ("projections", projections),
    ("attention", attention),
    ("gate", gate),
    ("experts", experts),
    ("residual", residual),
    ("chain", chain),
    ("halves", halves),
];

pub(super) fn add(cases: &mut Catalog) {
    add_prologues(cases);
    for seed in 0..120 {
        for (name, pattern) in PATTERNS {
            let (quantized, twisted) = (seed % 2 == 1, seed % 3 != 0);
            let name = format!(
                "{name} {seed}{}{}",
                if quantized { ", quantized" } else { "" },
                if twisted { ", twisted" } else { "" }
            );
            let tokens = [1, 3, 1, 5, 17, 2, 1, 7, 4, 16, 19, 1, 37][seed % 13];
            cases.add("fusion", if seed < 6 { Always } else { Never }, name, move |case| {
                case.matches_unfused = true;
                let mut writer = Writer::new(case, tokens, quantized, twisted);
                // Rounded activations leave too much slack to judge a second pattern by.
                let second = (!quantized).then(|| writer.case.random.pick(&PATTERNS).1);
                let x =
                    writer.case.floats(&[tokens, writer.width], if writer.exact { Ternary } else { Normal(1.0) })?;
                let y = [pattern].into_iter().chain(second).try_fold(x, |x, pattern| pattern(&mut writer, x))?;
                writer.finish(y)
            });
        }
    }
    cases.add(
        "fusion",
        Always,
        "an output that is a reshape of an intermediate, with later ones of its size",
        |case| {
            let x = case.floats(&[6, 8], Normal(1.0))?;
            let first = case.apply(CHANGE, &[x])?;
            let second = case.apply(Op::Softmax, &[first])?;
            let later = (0..3).try_fold(second, |x, _| case.apply(Op::RmsNorm { eps: 1e-5 }, &[x]))?;
            case.emit(Op::Copy, &[later])?;
            case.emit(Op::Copy, &[reshape(first, &[4, 12])?]).map(drop)
        },
    );
    add_chosen_rows(cases);
    add_normed_sums(cases);
}

/// A sum of experts' results goes on through two norms, as in Gemma 4.
fn add_normed_sums(cases: &mut Catalog) {
    for [tokens, terms, width] in [[1, 8, 704], [3, 3, 37], [2, 1, 64], [1, 16, 2816], [2, 17, 64], [2, 5, 4100]] {
        let quick = if tokens * terms < 10 { Always } else { Never };
        cases.add("fusion", quick, format!("two norms of {tokens} sums of {terms} rows of {width}"), move |case| {
            let x = case.floats(&[tokens, terms, width], Normal(1.0))?;
            let mut y = case.apply(Op::Reduce { op: ReduceOp::Sum, axis: 1 }, &[x])?;
            for op in [MUL, ADD] {
                let normed = case.apply(Op::RmsNorm { eps: 0.1 }, &[y])?;
                let operand = case.repeated(&[width], &normed.shape, Between(0.5, 1.5))?;
                y = case.apply(op, &[normed, operand])?;
            }
            case.emit(CHANGE, &[y]).map(drop)
        });
    }
}

/// Rows of an intermediate go on along a chain, as a router's chosen scores do.
fn add_chosen_rows(cases: &mut Catalog) {
    for (width, chosen, last_id) in [(1, 8, 3), (1, 3, 3), (6, 5, 3), (32, 4, 3), (132, 2, 3), (1, 8, 11), (132, 2, -1)]
    {
        for op in [Op::Softmax, Op::RmsNorm { eps: 0.1 }, CHANGE, Op::Copy] {
            let name = format!("{} of {chosen} chosen rows of {width}, the last with id {last_id}", op.name());
            let quick = if (width, chosen, op) == (1, 8, Op::Softmax) { Always } else { Never };
            cases.add("fusion", quick, name, move |case| {
                let x = case.floats(&[3, 11, width], Normal(1.0))?;
                let table = case.apply(CHANGE, &[x])?;
                let ids: Vec<_> = (1..3 * chosen).map(|_| case.random.below(11) as i64).chain([last_id]).collect();
                let ids = case.ids(&[3, chosen], &ids)?;
                let rows = reshape(case.apply(Op::GetRows, &[table, ids])?, &[3, chosen * width])?;
                case.must_fail = !(0..11).contains(&last_id);
                case.emit_as(op, &[rows], if op == Op::Copy { F16 } else { F32 }, Layout::Dense).map(drop)
            });
        }
    }
    for (dtype, op, last_id) in
        [(Q8_0, Op::Copy, 3), (Q8_0, Op::SetRows, 3), (Q4_0, Op::SetRows, 3), (Q8_0, Op::Copy, 11)]
    {
        let name = format!("{} to {dtype} of chosen rows, the last with id {last_id}", op.name());
        cases.add("fusion", if (dtype, last_id) == (Q8_0, 3) { Always } else { Never }, name, move |case| {
            let (x, ids) = (case.floats(&[11, 64], Normal(1.0))?, case.ids(&[2], &[5, last_id])?);
            let table = case.apply(Op::Unary(UnaryOp::Neg), &[x])?;
            let rows = case.apply(Op::GetRows, &[table, ids])?;
            let sink = case.output(dtype, &[2, 64], Layout::Dense)?;
            let inputs = if op == Op::Copy { vec![rows] } else { vec![rows, case.ids(&[2], &[1, 0])?, sink] };
            case.must_fail = last_id == 11;
            case.push(op, &inputs, sink).map(drop)
        });
    }
}

/// What today's layers do between two products: a gate from another half of the row, and a norm of heads or of all.
fn add_prologues(cases: &mut Catalog) {
    for (tokens, dtype) in [(1, F32), (3, F16), (19, F16)] {
        for (width, group) in [(37, 0), (37, 37), (96, 16), (256, 64), (384, 128), (1024, 1024)] {
            for gates_first in [false, true] {
                let order = if gates_first { "before" } else { "after" };
                let name = format!("{tokens} rows of {width} gated {order} a norm of {group}, by {dtype}");
                cases.add("fusion", OneIn(4), name, move |case| {
                    let both = case.floats(&[tokens, 2 * width], Normal(1.0))?;
                    let [mut x, gate] = [0..width, width..2 * width].map(|half| slice(both, 1, half));
                    if gates_first {
                        let open = case.apply(Op::Unary(UnaryOp::Sigmoid), &[gate])?;
                        x = case.apply(MUL, &[x, open])?;
                    }
                    if let Some(groups) = width.checked_div(group) {
                        let heads = reshape(x, &[tokens, groups, group])?;
                        let normed = case.apply(Op::RmsNorm { eps: 1e-5 }, &[heads])?;
                        let weight = case.repeated(&[group], &normed.shape, Between(0.5, 1.5))?;
                        x = reshape(case.apply(MUL, &[normed, weight])?, &[tokens, width])?;
                    }
                    if !gates_first {
                        x = case.apply(MUL, &[gate, x])?;
                    }
                    let w = case.weight(dtype, &[48, width], Load::Loaded, Normal(0.1))?;
                    case.emit(Op::MatMul, &[x, w]).map(drop)
                });
            }
        }
    }
}

/// Writes instructions, and now and then twists one.
struct Writer<'a> {
    case: &'a mut Case,
    tokens: usize,
    width: usize,
    quantized: bool,
    twisted: bool,
    /// Whether the input and the norms' weights keep activations ternary, so that the first products stay exact.
    exact: bool,
    /// The type that most weights have.
    dtype: DType,
    /// Dense `f32` temporaries, to be used again.
    used: Vec<View>,
    /// Intermediates to read once more at the end.
    kept: Vec<View>,
}

impl<'a> Writer<'a> {
    fn new(case: &'a mut Case, tokens: usize, quantized: bool, twisted: bool) -> Self {
        let width = case.random.pick(if quantized { &[64, 96, 256, 256] } else { &[32, 40, 64, 96] });
        let exact = quantized && !case.random.one_in(3);
        let mut writer =
            Self { case, tokens, width, quantized, twisted, exact, dtype: F16, used: vec![], kept: vec![] };
        writer.dtype = writer.any_dtype(width);
        writer
    }

    fn any_dtype(&mut self, depth: usize) -> DType {
        let fits = |dtype: &DType| dtype.is_quantized() == self.quantized && depth.is_multiple_of(dtype.block_len());
        let types: Vec<_> = weight_types().filter(fits).collect();
        if types.is_empty() { F16 } else { self.case.random.pick(&types) }
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.case.random.one_in(count)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        self.case.random.pick(choices)
    }

    /// Whether an op may write over its first input.
    fn can_overwrite(op: Op, inputs: &[View]) -> bool {
        let x = inputs[0];
        op.may_overwrite(0) && x.is_contiguous() && inputs.iter().all(|other| *other == x || !other.overlaps(&x))
    }

    /// An instruction whose result is an intermediate.
    fn op(&mut self, op: Op, inputs: &[View]) -> Result<View> {
        let ty = Case::infer(op, inputs)?;
        let temporary = |case: &mut Case, dtype, layout| case.declare(StorageKind::Temporary, dtype, &ty.shape, layout);
        let bytes = ty.bytes()?;
        let is_free = |old: &View| old.span().len() >= bytes && inputs.iter().all(|input| input.storage != old.storage);
        let free = self.used.iter().copied().rfind(is_free);
        let twist = if self.twisted { self.case.random.below(60) } else { usize::MAX };
        let mut y = match (twist, free) {
            (0 | 1, _) => self.case.output(F32, &ty.shape, Layout::Dense)?,
            (2, _) => temporary(self.case, F16, Layout::Dense)?,
            (3, _) => temporary(self.case, F32, Layout::Padded)?,
            (4, _) => temporary(self.case, F32, Layout::Reversed)?,
            (5 | 6, Some(old)) => View::contiguous(old.storage, ty),
            (7 | 8, _) if Self::can_overwrite(op, inputs) => inputs[0],
            _ => {
                let fresh = temporary(self.case, F32, Layout::Dense)?;
                self.used.push(fresh);
                fresh
            }
        };
        self.case.push(op, inputs, y)?;
        let (last, len) = (y.rank() - 1, y.shape.row_len());
        match twist {
            9 | 10 => self.kept.push(y),
            // Overwritten between its making and its use: all of it, a part, or what it was made from.
            11 => _ = self.case.push(CHANGE, &[y], y)?,
            12 => _ = self.case.push(CHANGE, &[slice(y, last, len / 2..len)], slice(y, last, len / 2..len))?,
            13 | 14 if inputs[0].is_contiguous() => _ = self.case.push(CHANGE, &inputs[..1], inputs[0])?,
            // Read with its own shape, in another order.
            15 => {
                let transposed = swap_axes(y, 0, last).shape;
                y = swap_axes(reshape(y, &transposed)?, 0, last);
            }
            16 => y = slice(y, 0, 0..1).broadcast(y.shape)?,
            _ => {}
        }
        Ok(y)
    }

    /// An instruction whose result the caller can see.
    fn result(&mut self, op: Op, inputs: &[View]) -> Result<View> {
        if self.one_in(3) {
            let y = self.op(op, inputs)?;
            self.kept.push(y);
            return Ok(y);
        }
        let layout = if self.twisted && self.one_in(4) { self.pick(&Layout::ALL) } else { Layout::Dense };
        self.case.emit_as(op, inputs, F32, layout)
    }

    fn finish(self, y: View) -> Result<()> {
        let is_temporary = self.case.program.storages()[y.storage.0].kind == StorageKind::Temporary;
        let last = (is_temporary && !self.kept.contains(&y)).then_some(y);
        self.kept.into_iter().chain(last).try_for_each(|view| self.case.emit(Op::Copy, &[view]).map(drop))
    }

    fn reshape(&mut self, x: View, shape: &[usize]) -> Result<View> {
        reshape(x, shape).or_else(|_| reshape(self.case.apply(Op::Copy, &[x])?, shape))
    }

    /// Two operands in either order.
    fn either(&mut self, a: View, b: View) -> [View; 2] {
        if self.one_in(4) { [b, a] } else { [a, b] }
    }

    fn norm(&mut self, x: View) -> Result<View> {
        let normed = self.op(Op::RmsNorm { eps: 1e-5 }, &[x])?;
        let fill = if self.exact { Floats(&[1.25, -1.25, 1.25, 1.25, -1.25]) } else { Between(0.5, 1.5) };
        let weight = self.case.repeated(&[x.shape.row_len()], &x.shape, fill)?;
        let inputs = self.either(normed, weight);
        self.op(MUL, &inputs)
    }

    fn weight(&mut self, shape: &[usize]) -> Result<View> {
        let depth = shape[shape.len() - 1];
        let usual = depth.is_multiple_of(self.dtype.block_len()) && !self.one_in(4);
        let dtype = if usual { self.dtype } else { self.any_dtype(depth) };
        let load = if self.one_in(5) { Load::Written } else { Load::Loaded };
        self.case.weight(dtype, shape, load, Normal((depth as f32).sqrt().recip()))
    }

    /// A product, perhaps with a bias.
    fn linear(&mut self, x: View, rows: usize) -> Result<View> {
        let w = self.weight(&[rows, x.shape.row_len()])?;
        let y = self.op(Op::MatMul, &[x, w])?;
        if !self.one_in(3) {
            return Ok(y);
        }
        let bias = self.case.repeated(&[rows], &y.shape, Normal(0.5))?;
        let inputs = self.either(y, bias);
        self.op(ADD, &inputs)
    }

    /// `x + y`, often over `x`.
    fn add_to(&mut self, x: View, y: View) -> Result<View> {
        let inputs = self.either(y, x);
        if Self::can_overwrite(ADD, &[x, y]) && self.one_in(2) {
            self.case.push(ADD, &inputs, x)
        } else {
            self.result(ADD, &inputs)
        }
    }

    fn gated(&mut self, mut product: impl FnMut(&mut Self) -> Result<View>) -> Result<View> {
        let activation = Op::Unary(self.pick(&[UnaryOp::Silu, UnaryOp::Silu, UnaryOp::Gelu, UnaryOp::Relu]));
        let early_up = self.one_in(2).then(|| product(self)).transpose()?;
        let gate = product(self)?;
        let gate = self.op(activation, &[gate])?;
        let up = early_up.map_or_else(|| product(self), Ok)?;
        let inputs = self.either(gate, up);
        // Seen at once, the result is judged more tightly than through another product.
        if self.one_in(2) { self.result(MUL, &inputs) } else { self.op(MUL, &inputs) }
    }
}

fn projections(w: &mut Writer, x: View) -> Result<View> {
    let normed = w.norm(x)?;
    for _ in 0..w.case.random.below(3) {
        let rows = w.pick(&[7, 16, 48, 65]);
        let y = w.linear(normed, rows)?;
        w.kept.push(y);
    }
    let weight = w.weight(&[w.width, w.width])?;
    w.result(Op::MatMul, &[normed, weight])
}

fn attention(w: &mut Writer, x: View) -> Result<View> {
    let ([heads, kv_heads], size) = (w.pick(&[[2, 1], [2, 2], [4, 2], [3, 1]]), w.pick(&[16, 32, 40, 64]));
    let (tokens, past, head_norm) = (w.tokens, w.pick(&[0, 3, 62]), w.one_in(2));
    let (pairs, dims) = (w.pick(&[RopeLayout::Interleaved, RopeLayout::Halves]), w.pick(&[size, size, size / 2]));
    let positions = w.case.ids(&[tokens], &(past as i64..).take(tokens).collect::<Vec<_>>())?;
    let factors = w.one_in(3).then(|| w.case.floats(&[dims / 2], Between(1.0, 8.0))).transpose()?;
    let normed = w.norm(x)?;
    let mut project = |heads: usize| {
        let y = w.linear(normed, heads * size)?;
        w.reshape(y, &[tokens, heads, size])
    };
    let (q, k, v) = (project(heads)?, project(kv_heads)?, project(kv_heads)?);
    let mut turn = |x: View| {
        let x = if head_norm { w.norm(x)? } else { x };
        w.op(Op::Rope(Rope::new(pairs, dims, 1e4)), &[x, positions].into_iter().chain(factors).collect::<Vec<_>>())
    };
    let (q, k) = (turn(q)?, turn(k)?);
    let (slots, form) = (past + tokens + 5, w.pick(&["by slots", "by heads", "flat"]));
    let mut store = |values: View| {
        let cache = match form {
            "by heads" => swap_axes(w.case.output(F16, &[kv_heads, slots, size], Layout::Dense)?, 0, 1),
            _ => w.case.output(F16, &[slots, kv_heads, size], Layout::Dense)?,
        };
        w.case.fill(slice(cache, 0, 0..past), Normal(1.0))?;
        let (values, table) = match form {
            "flat" => (w.reshape(values, &[tokens, kv_heads * size])?, reshape(cache, &[slots, kv_heads * size])?),
            _ => (values, cache),
        };
        w.case.push(Op::SetRows, &[values, positions, table], table).map(|_| cache)
    };
    let inputs = [q, store(k)?, store(v)?, positions];
    let op = Op::Attention(Attention::new((size as f32).sqrt().recip(), Mask::Causal));
    let mixed = if w.one_in(2) { w.result(op, &inputs)? } else { w.op(op, &inputs)? };
    let mixed = w.reshape(mixed, &[tokens, heads * size])?;
    let y = w.linear(mixed, w.width)?;
    w.add_to(x, y)
}

fn gate(w: &mut Writer, x: View) -> Result<View> {
    let (normed, hidden) = (w.norm(x)?, w.pick(&[24, 64, 160, 256]));
    let gated = w.gated(|w| w.linear(normed, hidden))?;
    let y = w.linear(gated, w.width)?;
    w.add_to(x, y)
}

fn experts(w: &mut Writer, x: View) -> Result<View> {
    let (tokens, width, experts, used, hidden) = (w.tokens, w.width, 4, w.pick(&[1, 2, 3]), w.pick(&[24, 32, 64]));
    // A router's rounding could change its choice, so the choice comes from an input.
    let ids = if w.one_in(2) {
        let scores = w.case.floats(&[tokens, experts], Normal(1.0))?;
        w.case.apply(Op::TopK { k: used }, &[scores])?
    } else {
        let ids: Vec<_> = (0..tokens * used).map(|_| w.case.random.below(experts + 1) as i64 - 1).collect();
        w.case.ids(&[tokens, used], &ids)?
    };
    let normed = w.norm(x)?;
    let shared = w.reshape(normed, &[tokens, 1, width])?.broadcast([tokens, used, width].into())?;
    let product = |w: &mut Writer, x: View, rows: usize| {
        let weight = w.weight(&[experts, rows, x.shape.row_len()])?;
        let ids = if w.twisted && w.one_in(8) { w.case.ids(&[tokens, used], &[3, 0, 1])? } else { ids };
        w.op(Op::ExpertMatMul, &[x, weight, ids])
    };
    let gated = w.gated(|w| product(w, shared, hidden))?;
    let y = product(w, gated, width)?;
    let shares = w.case.repeated(&[tokens, used, 1], &y.shape, Between(0.2, 0.8))?;
    let y = w.op(MUL, &[y, shares])?;
    let y = w.op(Op::Reduce { op: ReduceOp::Sum, axis: 1 }, &[y])?;
    let y = w.reshape(y, &[tokens, width])?;
    w.add_to(x, y)
}

/// When the product's input is the residual too, writing the sum in place must wait for the whole product.
fn residual(w: &mut Writer, x: View) -> Result<View> {
    let y = w.linear(x, w.width)?;
    let base = if w.one_in(2) { x } else { w.case.floats(&x.shape, Normal(1.0))? };
    w.add_to(base, y)
}

fn chain(w: &mut Writer, x: View) -> Result<View> {
    use UnaryOp::*;
    let mut made = vec![if w.one_in(3) { w.linear(x, w.width)? } else { x }];
    for _ in 0..2 + w.case.random.below(9) {
        let last = made[made.len() - 1];
        let own = [0, 1].map(|axis| w.pick(&[1, last.shape[axis]]));
        let (op, other) = match w.case.random.below(8) {
            0..3 => {
                (Op::Unary(w.pick(&[Neg, Abs, Tanh, Sigmoid, Relu, Silu, Gelu, Clamp { min: -1.0, max: 2.0 }])), None)
            }
            3 => (w.pick(&[CHANGE, Op::Copy, Op::Softmax, Op::RmsNorm { eps: 0.1 }]), None),
            4 => (Op::Binary(w.pick(&[BinaryOp::Add, BinaryOp::Sub])), Some(w.pick(&made))),
            _ => {
                let op = w.pick(&[BinaryOp::Add, BinaryOp::Sub, BinaryOp::Mul, BinaryOp::Div]);
                (Op::Binary(op), Some(w.case.repeated(&own, &last.shape, Between(0.5, 1.5))?))
            }
        };
        let inputs = match other {
            Some(other) if op == Op::Binary(BinaryOp::Div) => vec![last, other],
            Some(other) => w.either(last, other).to_vec(),
            None => vec![last],
        };
        made.push(w.op(op, &inputs)?);
    }
    w.result(MUL, &[made[made.len() - 1], x])
}

/// One temporary is written in two halves and read whole; then its halves are read apart.
fn halves(w: &mut Writer, x: View) -> Result<View> {
    let (width, normed) = (w.width, w.norm(x)?);
    let both = w.case.declare(StorageKind::Temporary, F32, &[w.tokens, 2 * width], Layout::Dense)?;
    let [left, right] = [0..width, width..2 * width].map(|range| slice(both, 1, range));
    for half in [left, right] {
        let weight = w.weight(&[width, width])?;
        w.case.push(Op::MatMul, &[normed, weight], half)?;
    }
    if w.one_in(2) {
        w.case.push(CHANGE, &[both], both)?;
    }
    let gate = w.op(Op::Unary(UnaryOp::Silu), &[left])?;
    w.result(MUL, &[gate, right])
}
