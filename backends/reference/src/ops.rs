//! The ops, written to be read beside their definitions in `tensorite_base::Op`.
//!
//! Each reads a whole row before it writes one, which is all that running in place needs.

use crate::attention::attention;
use crate::memory::zeros;
use crate::recurrence::recurrence;
use crate::sample::sample;
use crate::tensor::{Tensor, collect, indices};
use tensorite_base::{BinaryOp, Error, Op, ReduceOp, Result, Rope, RopeLayout};

/// Computes a checked instruction whose output is not empty.
pub(crate) fn execute(op: Op, inputs: &[Tensor], out: Tensor) -> Result<()> {
    match (op, inputs) {
        (Op::Copy, &[x]) => copy(x, out),
        (Op::Unary(op), &[x]) => map_rows(x, out, |row| {
            row.iter_mut().for_each(|x| *x = op.exact(*x));
            Ok(())
        }),
        (Op::Binary(op), &[a, b]) => binary(op, a, b, out),
        (Op::Reduce { op, axis }, &[x]) => reduce(op, axis, x, out),
        (Op::RmsNorm { eps }, &[x]) => map_rows(x, out, |row| {
            let root = (row.iter().map(|x| x * x).sum::<f64>() / row.len() as f64 + f64::from(eps)).sqrt();
            row.iter_mut().for_each(|x| *x /= root);
            Ok(())
        }),
        (Op::Softmax, &[x]) => map_rows(x, out, |row| {
            softmax(row);
            Ok(())
        }),
        (Op::TopK { k }, &[x]) => top_k(k, x, out),
        (Op::Sample, &[logits, draws, masks]) => sample(logits, draws, masks, out),
        (Op::MatMul, &[x, w]) => matmul(x, w, out),
        (Op::ExpertMatMul, &[x, w, ids]) => expert_matmul(x, w, ids, out),
        (Op::GetRows, &[table, ids]) => for_each_id(table, ids, out, copy),
        (Op::SetRows, &[values, ids, table]) => for_each_id(table, ids, values, |row, values| copy(values, row)),
        (Op::Rope(op), &[x, positions, ref factors @ ..]) => rope(op, x, positions, factors.first(), out),
        (Op::Attention(op), _) => attention(op, op.inputs(inputs)?, out),
        (Op::Recurrence(op, gives), &[ref own @ .., states, starts, from, to]) => {
            recurrence(op, gives, own, states, [starts, from, to], out)
        }
        _ => Err(unknown(op)),
    }
}

pub(crate) fn unknown(what: impl std::fmt::Debug) -> Error {
    Error::unsupported(format!("the reference back end does not know {what:?}"))
}

fn map_rows(x: Tensor, out: Tensor, change: impl Fn(&mut [f64]) -> Result<()>) -> Result<()> {
    x.rows().zip(out.rows()).try_for_each(|(x, out)| {
        let mut row = x.floats()?;
        change(&mut row)?;
        out.set_floats(row.into_iter())
    })
}

fn copy(x: Tensor, out: Tensor) -> Result<()> {
    x.rows().zip(out.rows()).try_for_each(|(x, out)| match (x.dtype().is_integer(), out.dtype().is_integer()) {
        _ if x.dtype() == out.dtype() => out.set_bytes(&x.bytes()?),
        (false, false) => out.set_floats(x.floats()?.into_iter()),
        (false, true) => out.set_integers(x.floats()?.into_iter().map(|x| x as i64)),
        (true, false) => out.set_floats(x.integers()?.into_iter().map(|x| f64::from(x as f32))),
        (true, true) => out.set_integers(x.integers()?.into_iter()),
    })
}

fn binary(op: BinaryOp, a: Tensor, b: Tensor, out: Tensor) -> Result<()> {
    a.rows().zip(b.rows()).zip(out.rows()).try_for_each(|((a, b), out)| {
        out.set_floats(a.floats()?.into_iter().zip(b.floats()?).map(|(a, b)| op.exact(a, b)))
    })
}

fn reduce(op: ReduceOp, axis: usize, x: Tensor, out: Tensor) -> Result<()> {
    let (start, combine): (f64, fn(f64, f64) -> f64) = match op {
        ReduceOp::Sum => (0.0, |a, b| a + b),
        ReduceOp::Max => (f64::NEG_INFINITY, f64::max),
        _ => return Err(unknown(op)),
    };
    let last = x.shape().len() - 1;
    let mut rows = x.swap_axes(axis, last).rows().zip(out.swap_axes(axis, last).rows());
    rows.try_for_each(|(x, out)| out.set_floats([x.floats()?.into_iter().fold(start, combine)].into_iter()))
}

pub(crate) fn softmax(row: &mut [f64]) {
    if row.iter().all(|&x| x == f64::NEG_INFINITY) {
        return row.fill(0.0);
    }
    let max = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    row.iter_mut().for_each(|x| *x = (*x - max).exp());
    let sum: f64 = row.iter().sum();
    row.iter_mut().for_each(|x| *x /= sum);
}

fn top_k(k: usize, x: Tensor, out: Tensor) -> Result<()> {
    x.rows().zip(out.rows()).try_for_each(|(x, out)| {
        let x = x.values()?;
        let mut order = collect(0..x.len())?;
        order.sort_unstable_by(|&a, &b| x[b].total_cmp(&x[a]).then(a.cmp(&b)));
        out.set_integers(order[..k].iter().map(|&index| index as i64))
    })
}

pub(crate) fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).fold(0.0, |sum, (&a, &b)| sum + f64::from(a) * f64::from(b))
}

/// Multiplies the first row of each pair by `w: [n, k]` into the second, decoding each row of weights once.
fn product<'a>(pairs: impl Iterator<Item = (Tensor<'a>, Tensor<'a>)>, w: Tensor) -> Result<()> {
    let prepare = |(x, out): (Tensor, Tensor<'a>)| Ok((x.values()?, zeros::<f64>(w.shape()[0])?, out));
    let mut rows = pairs.map(prepare).collect::<Result<Vec<_>>>()?;
    if !rows.is_empty() {
        for (column, weights) in w.rows().enumerate() {
            let weights = weights.values()?;
            rows.iter_mut().for_each(|(x, sums, _)| sums[column] = dot(x, &weights));
        }
    }
    rows.into_iter().try_for_each(|(_, sums, out)| out.set_floats(sums.into_iter()))
}

fn matmul(x: Tensor, w: Tensor, out: Tensor) -> Result<()> {
    indices(x.outer(2)).try_for_each(|batch| {
        let mut shared = batch;
        for (axis, index) in shared.iter_mut().enumerate() {
            *index /= x.shape()[axis] / w.shape()[axis];
        }
        product(x.at(&batch).rows().zip(out.at(&batch).rows()), w.at(&shared))
    })
}

pub(crate) fn in_range(id: i64, len: usize, what: &str) -> Result<usize> {
    let refusal = || Error::invalid(format!("id {id} is out of range for {len} {what}"));
    usize::try_from(id).ok().filter(|&id| id < len).ok_or_else(refusal)
}

fn expert_matmul(x: Tensor, w: Tensor, ids: Tensor, out: Tensor) -> Result<()> {
    let mut routes = std::collections::BTreeMap::<_, Vec<_>>::new();
    for (token, ids) in ids.rows().enumerate() {
        for (slot, id) in ids.integers()?.into_iter().enumerate() {
            match id {
                -1 => out.at(&[token, slot]).set_floats(std::iter::repeat_n(0.0, w.shape()[1]))?,
                _ => routes.entry(in_range(id, w.shape()[0], "experts")?).or_default().push([token, slot]),
            }
        }
    }
    routes
        .into_iter()
        .try_for_each(|(expert, rows)| product(rows.iter().map(|row| (x.at(row), out.at(row))), w.at(&[expert])))
}

/// Visits the row of `table` that each id names, with the row of `selected` at that id's own index.
fn for_each_id(
    table: Tensor,
    ids: Tensor,
    selected: Tensor,
    visit: impl Fn(Tensor, Tensor) -> Result<()>,
) -> Result<()> {
    for batch in indices(ids.outer(1)) {
        let (table, selected) = (table.at(&batch), selected.at(&batch));
        for (index, id) in ids.at(&batch).integers()?.into_iter().enumerate() {
            visit(table.at(&[in_range(id, table.shape()[0], "rows")?]), selected.at(&[index]))?;
        }
    }
    Ok(())
}

fn rope(op: Rope, x: Tensor, positions: Tensor, factors: Option<&Tensor>, out: Tensor) -> Result<()> {
    let factors = factors.map(Tensor::floats).transpose()?;
    indices(x.outer(2)).try_for_each(|token| {
        let positions = positions.at(&token[token.len() - 1..]).integers()?;
        map_rows(x.at(&token), out.at(&token), |head| {
            for pair in 0..op.dims / 2 {
                let (i, j, position) = match op.layout {
                    RopeLayout::Interleaved => (2 * pair, 2 * pair + 1, positions[0]),
                    RopeLayout::Halves => (pair, pair + op.dims / 2, positions[0]),
                    RopeLayout::Sectioned => (pair, pair + op.dims / 2, positions[pair]),
                    layout => return Err(unknown(layout)),
                };
                let frequency = f64::from(op.base).powf(-2.0 * pair as f64 / op.dims as f64);
                let factor = factors.as_ref().map_or(1.0, |factors| factors[pair]);
                let (sin, cos) = (position as f64 * f64::from(op.scale) * frequency / factor).sin_cos();
                let (a, b) = (head[i] * f64::from(op.magnitude), head[j] * f64::from(op.magnitude));
                (head[i], head[j]) = (a * cos - b * sin, a * sin + b * cos);
            }
            Ok(())
        })
    })
}
