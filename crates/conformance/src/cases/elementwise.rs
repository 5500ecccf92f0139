//! Copies, and functions of one or two values.

use super::{Catalog, FLOATS, Quick::*, weight_types};
use crate::case::{Case, Layout, Layout::*};
use crate::data::{Fill, Fill::*, slice, swap_axes};
use tensorite_base::{BinaryOp, DType, DType::*, Op, Result, UnaryOp, View};

/// From a scalar to five axes, empty ones, and enough values for every thread to get some.
const SHAPES: [&[usize]; 10] =
    [&[], &[1], &[15], &[5, 33], &[3, 64], &[2, 3, 2, 3, 7], &[0], &[3, 0, 5], &[131, 257], &[40_001]];

/// All functions reach memory through the same code, so only so many of the first get every layout.
const UNARY_IN_ALL_LAYOUTS: usize = 12;
const BINARY_IN_ALL_LAYOUTS: usize = 4;

pub(super) fn add(cases: &mut Catalog) {
    add_layouts(cases, Op::Copy, &[Normal(2.0)], &SHAPES);
    conversions(cases);
    for &unary in UnaryOp::ALL {
        let (op, positive) = (Op::Unary(unary), matches!(unary, UnaryOp::Sqrt | UnaryOp::Log));
        if unary.tag() < UNARY_IN_ALL_LAYOUTS {
            add_layouts(cases, op, if positive { &[Between(0.01, 9.0)] } else { &[Normal(3.0)] }, &SHAPES);
        } else {
            cases.add(op.name(), OneIn(2), "f16 with gaps, near zero", move |case| {
                let x = case.input(F16, &[5, 33], Gapped, Between(-0.9, 1.5))?;
                case.emit(op, &[x]).map(drop)
            });
        }
        cases.add(op.name(), Always, "far from zero, and near it", move |case| {
            let edges = [0.0, 1e-30, 1e-6, 1e-3, 1.0, 13.24, 20.625, 50.0, 87.0, 90.0, 104.0, 200.0, 6e4, 1e12, 1e30];
            let mut values: Vec<f32> = edges.iter().flat_map(|&x| [x, -x]).collect();
            values.extend((-800..800).map(|step| step as f32 * 0.11));
            values.push(f32::INFINITY);
            // At -inf these are 0 times infinity.
            values.extend(
                (!matches!(unary, UnaryOp::Silu | UnaryOp::Gelu | UnaryOp::GeluErf)).then_some(f32::NEG_INFINITY),
            );
            let x = case.floats(&[values.len()], Floats(&values))?;
            case.emit(op, &[x]).map(drop)
        });
    }
    for &binary in BinaryOp::ALL {
        let op = Op::Binary(binary);
        if binary.tag() < BINARY_IN_ALL_LAYOUTS {
            add_layouts(cases, op, &[Normal(2.0), Between(0.1, 3.0)], &SHAPES);
        }
        cases.add(op.name(), Always, "fused, with the chain's values on either side", move |case| {
            let x = case.floats(&[5, 36], Floats(&[0.0, 1.0, -1.0, 2.5, -3.0]))?;
            let y = case.floats(&[5, 36], Floats(&[-1.0, 0.0, 3.0, 0.5]))?;
            let (first, second) =
                (case.apply(Op::Unary(UnaryOp::Neg), &[x])?, case.apply(Op::Unary(UnaryOp::Abs), &[x])?);
            case.emit(op, &[first, y])?;
            case.emit(op, &[y, second]).map(drop)
        });
        for own in [&[][..], &[37], &[5, 1], &[3, 1, 37], &[3, 1, 1]] {
            cases.add(op.name(), OneIn(2), format!("[3, 5, 37] with {own:?} on either side"), move |case| {
                let full = case.floats(&[3, 5, 37], Between(-3.0, -0.1))?;
                let repeated = case.repeated(own, &full.shape, Between(0.1, 3.0))?;
                case.emit(op, &[full, repeated])?;
                case.emit(op, &[repeated, full]).map(drop)
            });
        }
        cases.add(op.name(), Always, "over its second input, and over both", move |case| {
            let (a, b) = (case.floats(&[7, 45], Between(0.1, 3.0))?, case.floats(&[7, 45], Between(0.1, 3.0))?);
            case.push(op, &[a, b], b)?;
            case.push(op, &[a, a], a).map(drop)
        });
        cases.add(op.name(), Always, "zeros, infinities and NaN", move |case| {
            let values = [0.0, -0.0, 1.5, -1e30, 1e30, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
            let a = case.repeated(&[8], &[8, 8], Floats(&values))?;
            case.emit(op, &[a, swap_axes(a, 0, 1)]).map(drop)
        });
    }
}

/// The cases of an op whose inputs and output all have one shape.
pub(super) fn add_layouts(cases: &mut Catalog, op: Op, fills: &'static [Fill], shapes: &[&'static [usize]]) {
    let inputs = move |case: &mut Case, dtype: DType, shape: &[usize], layout: Layout| -> Result<Vec<View>> {
        fills.iter().map(|&fill| case.input(dtype, shape, layout, fill)).collect()
    };
    for &shape in shapes {
        let small = shape.iter().product::<usize>() < 1000;
        cases.add(op.name(), if small { Always } else { OneIn(12) }, format!("f32 {shape:?}"), move |case| {
            let inputs = inputs(case, F32, shape, Dense)?;
            case.emit(op, &inputs).map(drop)
        });
    }
    for (shape, from, to) in [&[5, 33][..], &[2, 3, 2, 3, 7]]
        .into_iter()
        .flat_map(|shape| pairs(Layout::ALL).map(move |(a, b)| (shape, a, b)))
    {
        cases.add(op.name(), OneIn(8), format!("{shape:?} {from:?} to {to:?}"), move |case| {
            let dtype = case.random.pick(&[F32, F32, F16]);
            let inputs = inputs(case, dtype, shape, from)?;
            case.emit_as(op, &inputs, dtype, to).map(drop)
        });
    }
    for (from, to) in pairs(FLOATS) {
        cases.add(op.name(), OneIn(3), format!("{from} to {to}"), move |case| {
            let mut inputs = inputs(case, from, &[3, 301], Dense)?;
            if let [_, second] = &mut inputs[..] {
                *second = case.input(to, &[3, 301], Dense, fills[1])?;
            }
            case.emit_as(op, &inputs, to, Dense).map(drop)
        });
    }
    for (dtype, layout) in [(F32, Dense), (F32, Padded), (F32, Reversed), (F16, Gapped)] {
        cases.add(op.name(), OneIn(2), format!("in place, {dtype} {layout:?}"), move |case| {
            let inputs = inputs(case, dtype, &[9, 275], layout)?;
            case.push(op, &inputs, inputs[0]).map(drop)
        });
    }
    for own in [&[37][..], &[5, 1], &[]] {
        cases.add(op.name(), OneIn(3), format!("{own:?} broadcast to [2, 5, 37]"), move |case| {
            let inputs = fills.iter().map(|&fill| case.repeated(own, &[2, 5, 37], fill)).collect::<Result<Vec<_>>>()?;
            case.emit(op, &inputs).map(drop)
        });
    }
}

fn pairs<T: Copy, const N: usize>(all: [T; N]) -> impl Iterator<Item = (T, T)> {
    all.into_iter().flat_map(move |a| all.map(|b| (a, b)))
}

fn conversions(cases: &mut Catalog) {
    for (from, to) in pairs([F32, F16, BF16, I32, I64]) {
        cases.add("copy", Always, format!("edge values, {from} to {to}"), move |case| {
            // Ties of f16 and of bf16, the ends of f16's range, and the ends of the integers'.
            let ties = [2049.0, 2051.0, 257.0, 259.0, 65519.0, 65520.0, 2f32.powi(-25), 3.0 * 2f32.powi(-25), 6e-5];
            let floats = [0.0, 0.5, 1.5, 2.75, 3e9, 1e19, f32::INFINITY].into_iter().chain(ties);
            let floats: Vec<_> = floats.flat_map(|x| [x, -x]).chain(to.is_float().then_some(f32::NAN)).collect();
            let mut integers = vec![0, 1, -1, 200, -96, 1 << 14, -1 << 15];
            if to.is_integer() {
                integers.extend([(1 << 24) + 1, i32::MAX.into(), i32::MIN.into(), (1 << 53) + 1, i64::MIN, i64::MAX]);
            }
            let x =
                case.input(from, &[2, 67], Dense, if from.is_float() { Floats(&floats) } else { Integers(&integers) })?;
            case.emit_as(Op::Copy, &[x], to, Dense)?;
            case.emit_as(Op::Copy, &[x], to, Gapped).map(drop)
        });
    }
    cases.add("copy", Always, "keeps every f16 bit pattern", |case| {
        let patterns: Vec<_> = (0..1 << 16).collect();
        let x = case.input(F16, &[256, 256], Dense, Integers(&patterns))?;
        case.emit(Op::Copy, &[swap_axes(x, 0, 1)]).map(drop)
    });
    cases.add("copy", Always, "between two parts of one storage", |case| {
        let x = case.floats(&[6, 21], Normal(1.0))?;
        case.push(Op::Copy, &[slice(x, 0, 3..6)], slice(x, 0, 0..3)).map(drop)
    });
    for dtype in weight_types().filter(|dtype| dtype.is_quantized()) {
        for other in FLOATS.into_iter().chain([dtype]).chain((dtype != Q8_0).then_some(Q8_0)) {
            let quick = if other == F32 { Always } else { OneIn(4) };
            cases.add("copy", quick, format!("{dtype} to {other} and back"), move |case| {
                for (from, to) in [(dtype, other), (other, dtype)] {
                    let layouts = [(); 2].map(|()| case.random.pick(&Layout::ALL));
                    let x = case.input(from, &[2, 3, 512], layouts[0], Normal(1.0))?;
                    case.emit_as(Op::Copy, &[x], to, layouts[1])?;
                }
                Ok(())
            });
        }
        cases.add("copy", OneIn(2), format!("zeros and values near 1e-11 to {dtype}"), move |case| {
            for fill in [Floats(&[0.0]), Normal(1e-11)] {
                let x = case.floats(&[256], fill)?;
                let blocks = case.emit_as(Op::Copy, &[x], dtype, Dense)?;
                case.emit_as(Op::Copy, &[blocks], F32, Dense)?;
            }
            Ok(())
        });
    }
}
