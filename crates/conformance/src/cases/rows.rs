//! Ops over a whole row or axis.

use super::{Catalog, FLOATS, Quick::*, elementwise::add_layouts};
use crate::case::{Layout, Layout::*};
use crate::data::Fill::*;
use tensorite_base::{DType::*, Op, ReduceOp, Rope, RopeLayout};

const INF: f32 = f32::INFINITY;

const SHAPES: [&[usize]; 11] =
    [&[], &[1], &[4, 7], &[3, 16], &[3, 65], &[1, 576], &[2, 2, 3, 2, 9], &[0, 8], &[3, 0], &[150, 129], &[2, 20_001]];

pub(super) fn add(cases: &mut Catalog) {
    add_layouts(cases, Op::RmsNorm { eps: 1e-5 }, &[Normal(2.0)], &SHAPES);
    add_layouts(cases, Op::Softmax, &[Normal(3.0)], &SHAPES);
    // The squares of the last would overflow f16.
    for (deviation, eps) in [(0.0, 1e-6), (1e-3, 1e-5), (1e-10, 0.0), (1.0, 0.5), (3e3, 1e-6)] {
        cases.add("rms_norm", Always, format!("values near {deviation:?}, eps {eps:?}"), move |case| {
            let x = case.input(if deviation > 1.0 { F16 } else { F32 }, &[3, 77], Dense, Normal(deviation))?;
            case.emit(Op::RmsNorm { eps }, &[x]).map(drop)
        });
    }
    for (name, fill) in [
        ("a row of -inf", Floats(&[-INF])),
        ("some -inf", Floats(&[-INF, 0.5, -INF, -INF, 2.0])),
        ("large values", Between(9_990.0, 10_000.0)),
        ("very negative values", Between(-10_000.0, -9_990.0)),
        ("a wide range", Between(-200.0, 200.0)),
    ] {
        cases.add("softmax", Always, name, move |case| {
            let x = case.floats(&[3, 37], fill)?;
            case.emit(Op::Softmax, &[x]).map(drop)
        });
    }
    reductions(cases);
    top_k(cases);
    rope(cases);
}

fn reductions(cases: &mut Catalog) {
    for op in [ReduceOp::Sum, ReduceOp::Max] {
        let name = Op::Reduce { op, axis: 0 }.name();
        for (shape, axis) in SHAPES.into_iter().flat_map(|shape| (0..shape.len()).map(move |axis| (shape, axis))) {
            for layout in Layout::ALL {
                let quick = if shape.iter().product::<usize>() < 1000 { OneIn(3) } else { Never };
                cases.add(name, quick, format!("{shape:?} axis {axis} {layout:?}"), move |case| {
                    let [from, to] = [(); 2].map(|()| if layout == Dense { F32 } else { case.random.pick(&FLOATS) });
                    // Below zero, a maximum that starts from 0 is wrong.
                    let x = case.input(from, shape, layout, Between(-2.0, 0.5))?;
                    case.emit_as(Op::Reduce { op, axis }, &[x], to, layout).map(drop)
                });
            }
        }
        cases.add(name, Always, "over a broadcast axis, and beside one", move |case| {
            let x = case.repeated(&[19], &[6, 19], Normal(1.0))?;
            (0..2).try_for_each(|axis| case.emit(Op::Reduce { op, axis }, &[x]).map(drop))
        });
        cases.add(name, Always, "with NaN", move |case| {
            let x = case.floats(&[6, 18], Floats(&[f32::NAN, -3.0, -1.0, f32::NAN, -INF, -2.0]))?;
            (0..2).try_for_each(|axis| case.emit(Op::Reduce { op, axis }, &[x]).map(drop))
        });
    }
    cases.add("sum", Always, "past the range of f16", |case| {
        let x = case.input(F16, &[2, 4096], Dense, Floats(&[32.0]))?;
        case.emit(Op::Reduce { op: ReduceOp::Sum, axis: 1 }, &[x]).map(drop)
    });
}

fn top_k(cases: &mut Catalog) {
    let special = Floats(&[0.0, -0.0, INF, -INF, f32::NAN, -f32::NAN, 1.0, -1.0, 0.0]);
    for (shape, k) in [
        (&[1][..], 1),
        (&[3, 8], 2),
        (&[5, 128], 8),
        (&[2, 33], 33),
        (&[2, 1, 2, 3, 10], 4),
        (&[3, 5], 0),
        (&[0, 5], 2),
        (&[300, 60], 6),
        (&[1, 20_000], 40),
    ] {
        for (values, fill) in [("different", Normal(1.0)), ("tied", Ternary), ("special", special)] {
            cases.add("top_k", OneIn(2), format!("{k} of {shape:?}, {values} values"), move |case| {
                let dtype = if values == "special" { F32 } else { case.random.pick(&FLOATS) };
                let [from, to] = [(); 2].map(|()| case.random.pick(&Layout::ALL));
                let x = case.input(dtype, shape, from, fill)?;
                case.emit_as(Op::TopK { k }, &[x], I32, to).map(drop)
            });
        }
    }
}

fn rope(cases: &mut Catalog) {
    let shapes: [(&[usize], usize); 13] = [
        (&[1, 1, 2], 2),
        (&[1, 9, 64], 64),
        (&[7, 3, 40], 40),
        (&[5, 2, 80], 32),
        (&[3, 2, 128], 128),
        (&[3, 2, 7], 6),
        (&[2, 2, 8], 0),
        (&[2, 2, 3, 2, 16], 16),
        (&[0, 2, 16], 16),
        (&[70, 4, 64], 64),
        (&[3, 2, 256], 64),
        (&[1, 3, 256], 256),
        (&[2, 2, 512], 512),
    ];
    for ((shape, dims), pairs) in shapes.into_iter().flat_map(|shape| {
        [RopeLayout::Interleaved, RopeLayout::Halves, RopeLayout::Sectioned].map(|pairs| (shape, pairs))
    }) {
        for variant in ["plain", "in place", "scaled", "factors", "far", "strided", "narrow"] {
            cases.add("rope", OneIn(3), format!("{dims} of {shape:?} {pairs:?}, {variant}"), move |case| {
                let mut rope = Rope::new(pairs, dims, case.random.pick(&[1e4, 5e5, 1e6]));
                if variant == "scaled" {
                    (rope.scale, rope.magnitude) = (0.25, 1.14);
                }
                let layouts =
                    [(); 3].map(|()| if variant == "strided" { case.random.pick(&Layout::ALL[1..]) } else { Dense });
                let [from, to] =
                    [(); 2].map(|()| if variant == "narrow" { case.random.pick(&FLOATS[1..]) } else { F32 });
                let (tokens, limit) = (shape[shape.len() - 3], if variant == "far" { 131_072 } else { 100 });
                let own = if pairs == RopeLayout::Sectioned { &[tokens, dims / 2][..] } else { &[tokens] };
                let positions: Vec<_> =
                    (0..own.iter().product()).map(|_| case.random.below(limit) as i64 - 10).collect();
                let mut inputs = vec![case.input(from, shape, layouts[0], Normal(1.0))?, case.ids(own, &positions)?];
                if matches!(variant, "factors" | "strided") {
                    inputs.push(case.input(F32, &[dims / 2], layouts[1], Between(1.0, 32.0))?);
                }
                let output = if variant == "in place" { inputs[0] } else { case.output(to, shape, layouts[2])? };
                case.push(Op::Rope(rope), &inputs, output).map(drop)
            });
        }
    }
}
