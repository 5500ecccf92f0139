//! What follows a product, at the sizes where a GPU finishes its tiles in different ways.

use super::{Catalog, Quick::*};
use crate::case::{Case, Layout::Dense, Load::Loaded};
use crate::data::{Fill::*, reshape, swap_axes};
use tensorite_base::RopeLayout::Halves;
use tensorite_base::{BinaryOp, DType::*, Op, Result, Rope, UnaryOp, View};

const ADD: Op = Op::Binary(BinaryOp::Add);
const MUL: Op = Op::Binary(BinaryOp::Mul);

type Epilogue = fn(&mut Case, View, usize) -> Result<()>;

const EPILOGUES: [(&str, Epilogue); 4] = [
    ("a gate and three kinds of operand", gated),
    ("operands that repeat within a row and across rows", uneven),
    ("rope and a cache", cached),
    ("eight stages", longest),
];

pub(super) fn add(cases: &mut Catalog) {
    // Deep products are split among blocks. 134 rows are no whole quads, and 4,400 give a lone token long parts.
    let sizes =
        [[24, 160, 64], [72, 160, 64], [132, 96, 64], [36, 96, 1024], [12, 134, 64], [12, 134, 1024], [1, 4400, 96]];
    for [tokens, rows, depth] in sizes {
        for (name, epilogue) in EPILOGUES {
            cases.add("fusion", OneIn(2), format!("[{tokens}, {depth}] by [{rows}, {depth}], {name}"), move |case| {
                let x = case.floats(&[tokens, depth], Ternary)?;
                epilogue(case, x, rows)
            });
        }
    }
    for last_id in [2, 7] {
        cases.add("fusion", Always, format!("a bias for each of many rows, the last with id {last_id}"), move |case| {
            let ids: Vec<_> = (1..350).map(|_| case.random.below(7) as i64).chain([last_id]).collect();
            let inputs = [case.floats(&[7, 196], Normal(1.0))?, case.ids(&[350], &ids)?];
            case.must_fail = last_id == 7;
            case.emit(Op::GetRows, &inputs).map(drop)
        });
    }
}

fn linear(case: &mut Case, x: View, rows: usize) -> Result<View> {
    let depth = x.shape.row_len();
    let weights = case.weight(Q8_0, &[rows, depth], Loaded, Normal((depth as f32).sqrt().recip()))?;
    case.apply(Op::MatMul, &[x, weights])
}

fn gated(case: &mut Case, x: View, rows: usize) -> Result<()> {
    let (gate, up) = (linear(case, x, rows)?, linear(case, x, rows)?);
    let bias = case.repeated(&[rows], &up.shape, Normal(1.0))?;
    let factors = case.floats(&[x.shape[0], 1], Normal(1.0))?.broadcast(up.shape)?;
    let residual = case.floats(&up.shape, Normal(1.0))?;
    let gate = case.apply(ADD, &[gate, bias])?;
    let gate = case.apply(Op::Unary(UnaryOp::Silu), &[gate])?;
    let both = case.apply(MUL, &[gate, up])?;
    let scaled = case.apply(MUL, &[both, factors])?;
    case.emit(ADD, &[scaled, residual]).map(drop)
}

/// One operand has a value for each half of a row, and the result goes out with its tokens in another order.
fn uneven(case: &mut Case, x: View, rows: usize) -> Result<()> {
    let groups = if x.shape[0] == 1 { 1 } else { 3 };
    let shape = [groups, x.shape[0] / groups, 2, rows / 2];
    for halves in [1, 2] {
        let product = reshape(linear(case, x, rows)?, &shape)?;
        let factors = case.floats(&[groups, 1, halves, 1], Normal(1.0))?.broadcast(product.shape)?;
        let sink = case.output(F32, &[shape[1], groups, 2, rows / 2], Dense)?;
        case.push(MUL, &[product, factors], swap_axes(sink, 0, 1))?;
    }
    Ok(())
}

fn cached(case: &mut Case, x: View, rows: usize) -> Result<()> {
    let (tokens, rows) = (x.shape[0], rows.next_multiple_of(32));
    let (positions, slots) = (case.random.distinct(tokens, 300), case.random.distinct(tokens, tokens + 5));
    let (positions, slots) = (case.ids(&[tokens], &positions)?, case.ids(&[tokens], &slots)?);
    let heads = reshape(linear(case, x, rows)?, &[tokens, rows / 32, 32])?;
    let turned = case.apply(Op::Rope(Rope::new(Halves, 16, 1e4)), &[heads, positions])?;
    let cache = case.output(F16, &[tokens + 5, rows], Dense)?;
    case.push(Op::SetRows, &[reshape(turned, &[tokens, rows])?, slots, cache], cache).map(drop)
}

fn longest(case: &mut Case, x: View, rows: usize) -> Result<()> {
    let mut y = linear(case, x, rows)?;
    for op in [ADD, MUL].into_iter().cycle().take(7) {
        let operand = case.repeated(&[rows], &y.shape, Between(0.5, 1.5))?;
        y = case.apply(op, &[y, operand])?;
    }
    let residual = case.floats(&y.shape, Normal(1.0))?;
    case.emit(Op::Binary(BinaryOp::Sub), &[residual, y]).map(drop)
}
