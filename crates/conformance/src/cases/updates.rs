//! Random runs of chains that update tensors in place, as optimizers do, and that planners join into one sweep.
//!
//! One in three reads a tensor transposed somewhere, which no sweep that writes it may do.

use super::{Catalog, Quick::*};
use crate::case::{Case, Layout};
use crate::data::{Fill::*, swap_axes};
use tensorite_base::{BinaryOp::*, DType::*, Op, Result, UnaryOp, View};

pub(super) fn add(cases: &mut Catalog) {
    for seed in 0..36 {
        // Past 128, several threads or blocks share the values.
        let (side, twisted) = ([132, 5, 129, 8][seed % 4], seed % 3 == 2);
        let name = format!("updates {seed} of {side} by {side}{}", if twisted { ", twisted" } else { "" });
        cases.add("fusion", if seed < 3 { Always } else { Never }, name, move |case| {
            let mut state = || {
                let layout = if seed >= 24 { case.random.pick(&Layout::ALL) } else { Layout::Dense };
                case.input(F32, &[side, side], layout, Normal(1.0))
            };
            let states = [state()?, state()?, state()?];
            for _ in 0..3 + case.random.below(8) {
                update(case, &states, twisted)?;
            }
            case.emit_as(Op::Copy, &states[..1], F16, Layout::Dense).map(drop)
        });
    }
}

fn update(case: &mut Case, states: &[View], twisted: bool) -> Result<()> {
    let (sink, mut x) = (case.random.pick(states), case.random.pick(states));
    for _ in 0..case.random.below(3) {
        let (state, shape) = (case.random.pick(states), x.shape);
        x = match case.random.below(4) {
            0 => case.apply(Op::Unary(UnaryOp::Affine { scale: -0.75, bias: 0.125 }), &[x])?,
            1 => {
                let own = [1, case.random.pick(&[1, shape[1]])];
                let factor = case.repeated(&own, &shape, Between(0.5, 1.5))?;
                case.apply(Op::Binary(Div), &[x, factor])?
            }
            _ if twisted => case.apply(Op::Binary(Sub), &[swap_axes(state, 0, 1), x])?,
            _ => case.apply(Op::Binary(Sub), &[state, x])?,
        };
    }
    let op = case.random.pick(&[Add, Add, Maximum]);
    case.push(Op::Binary(op), &[x, sink], sink).map(drop)
}
