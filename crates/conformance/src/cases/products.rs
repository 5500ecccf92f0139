//! Matrix products, plain and by expert.
//!
//! Most activations are [`Ternary`], which no permitted rounding changes. The bound is then that of an `f32` sum,
//! and one wrong bit of a code or a scale is far outside it.

use super::{Catalog, FLOATS, Quick, Quick::*, weight_types};
use crate::case::{Case, Layout, Layout::*, Load, Load::*};
use crate::data::{Fill, Fill::*, reshape, slice, swap_axes};
use tensorite_base::{DType, DType::*, Op, Result};

/// Kernels for one token, a few and many, with tiles of 4 and 6 and blocks of 256: both sides of each edge.
const TOKENS: [usize; 20] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 15, 16, 17, 24, 25, 64, 255, 256, 257];
/// Around panels of 16 rows and strips of 64.
const ROWS: [usize; 13] = [1, 15, 16, 17, 31, 32, 48, 63, 64, 65, 80, 129, 208];
/// Around strips that are 256 values deep. Quantized types round these up to whole blocks.
const DEPTHS: [usize; 11] = [1, 31, 64, 97, 224, 255, 256, 257, 512, 576, 1056];

/// One token count for each kind of kernel.
const KERNELS: [usize; 3] = [1, 5, 19];

/// Matrix units multiply in `f16`. This is its limit, as an error must name it.
const LARGEST_F16: &str = "65,504";

pub(super) fn add(cases: &mut Catalog) {
    for dtype in weight_types() {
        sizes(cases, dtype);
        views(cases, dtype);
        experts(cases, dtype);
        single_weights(cases, dtype);
    }
    for m in [1, 63, 64] {
        for dtype in [F16, BF16, Q8_0, Q4_0, Q4_K] {
            cases.add("matmul", OneIn(2), format!("{dtype} sums past the range of f16, {m} tokens"), move |case| {
                let inputs = [
                    case.floats(&[m, 256], Floats(&[32.0]))?,
                    case.weight(dtype, &[16, 256], Loaded, Floats(&[16.0]))?,
                ];
                case.emit(Op::MatMul, &inputs).map(drop)
            });
        }
    }
    for m in [1, 19] {
        for dtype in [BF16, Q8_0, Q4_0, Q4_1, Q4_K, Q6_K, IQ4_XS, MXFP4] {
            cases.add("matmul", OneIn(2), format!("{dtype} weights past the range of f16, {m} tokens"), move |case| {
                case.allowed_limit = Some(LARGEST_F16);
                // One large block in each row of the first half. The other rows must keep their precision.
                let w = case.input(dtype, &[32, 1024], Dense, Normal(0.02))?;
                case.fill(slice(slice(w, 0, 0..16), 1, 512..768), Normal(5e4))?;
                let x = case.floats(&[m, 1024], Ternary)?;
                case.emit(Op::MatMul, &[x, w]).map(drop)
            });
        }
    }
    for m in [1, 5, 19, 70] {
        cases.add("matmul", Always, format!("a loaded bf16 weight above 65,504, {m} tokens"), move |case| {
            case.allowed_limit = Some(LARGEST_F16);
            let mut values = Vec::from_iter((0..64 * 256).map(|_| case.random.normal() * 0.02));
            (values[3], values[40 * 256 + 200]) = (70_000.0, -3e9);
            let inputs = [case.floats(&[m, 256], Ternary)?, case.weight(BF16, &[64, 256], Loaded, Floats(&values))?];
            case.emit(Op::MatMul, &inputs).map(drop)
        });
    }
    for k in 1..=33 {
        cases.add("matmul", Never, format!("f16 of depth {k}, with all other sides from 1 to 33"), move |case| {
            let (x, w) = (case.floats(&[33, k], Normal(1.0))?, case.weight(F16, &[33, k], Written, Normal(1.0))?);
            let mut sides = (1..=33).flat_map(|m| (1..=33).map(move |n| (m, n)));
            sides.try_for_each(|(m, n)| case.emit(Op::MatMul, &[slice(x, 0, 0..m), slice(w, 0, 0..n)]).map(drop))
        });
    }
    let batches: [(&[usize], &[usize], Quick); 10] = [
        (&[32, 45, 128], &[8, 64, 128], Never),
        (&[6, 3, 64], &[2, 17, 64], Always),
        (&[4, 1, 32], &[1, 32, 32], Always),
        (&[2, 4, 3, 2, 32], &[1, 2, 3, 5, 32], Always),
        (&[2, 18, 32], &[2, 16, 32], Always),
        (&[0, 32], &[5, 32], Always),
        (&[3, 32], &[0, 32], Always),
        (&[3, 0], &[5, 0], Always),
        (&[20, 0], &[16, 0], Always),
        (&[0, 3, 32], &[2, 5, 32], Always),
    ];
    for (x, w, quick) in batches {
        for (dtype, load) in [(F16, Written), (F16, Loaded), (Q4_0, Written), (Q8_0, Loaded)] {
            cases.add("matmul", quick, format!("{x:?} by {dtype} {w:?} {load:?}"), move |case| {
                let inputs = [case.floats(x, Ternary)?, case.weight(dtype, w, load, Normal(1.0))?];
                case.emit(Op::MatMul, &inputs).map(drop)
            });
        }
    }
    for m in KERNELS {
        cases.add("matmul", Always, format!("{m} rows by themselves, and by their transpose"), move |case| {
            let x = case.floats(&[m, 23], Normal(1.0))?;
            case.emit(Op::MatMul, &[x, x])?;
            case.emit(Op::MatMul, &[swap_axes(x, 0, 1); 2]).map(drop)
        });
    }
    // These follow one another on the same streams, so a plan that is cached by too little shows.
    for k in [64, 96, 32] {
        cases.add("matmul", Always, format!("again with only the depth changed, to {k}"), move |case| {
            let (x, w) = (case.floats(&[3, 96], Normal(1.0))?, case.floats(&[8, 96], Normal(1.0))?);
            case.emit(Op::MatMul, &[x, w].map(|view| slice(view, 1, 0..k))).map(drop)
        });
    }
    // Enough results for a GPU's largest tile of `f32`: on an emulator, and on hardware.
    product(cases, Always, F32, [70, 66, 37], Written, Normal(1.0));
    product(cases, Never, F32, [600, 610, 70], Written, Normal(1.0));
    expert_edges(cases);
    tiles(cases);
}

/// Products that end inside a GPU's tile, few enough to run at every size of subgroup on an emulator.
fn tiles(cases: &mut Catalog) {
    cases.add("tiles", Always, "[32, 45, 128] by f16 [8, 64, 128]", |case| {
        let inputs = [case.floats(&[32, 45, 128], Ternary)?, case.weight(F16, &[8, 64, 128], Loaded, Normal(1.0))?];
        case.emit(Op::MatMul, &inputs).map(drop)
    });
    cases.add("tiles", Always, "f16 with every length from 1 to 33 on each side", |case| {
        let (x, w) = (case.floats(&[33, 33], Normal(1.0))?, case.weight(F16, &[33, 33], Written, Normal(1.0))?);
        // 5 and 7 share no factor with 33, so each side takes each length once.
        (0..33).try_for_each(|turn| {
            let [m, n, k] = [turn, turn * 5 % 33, (turn * 7 + 3) % 33].map(|len| 0..len + 1);
            case.emit(Op::MatMul, &[slice(slice(x, 0, m), 1, k.clone()), slice(slice(w, 0, n), 1, k)]).map(drop)
        })
    });
}

fn product(cases: &mut Catalog, quick: Quick, dtype: DType, [m, n, k]: [usize; 3], load: Load, x: Fill<'static>) {
    let k = k.next_multiple_of(dtype.block_len());
    let name = format!("{x:?} [{m}, {k}] by {dtype} [{n}, {k}] {load:?}");
    // Rounding depths up to whole blocks makes some sizes equal.
    if cases.entries.iter().rev().take(400).any(|entry| entry.name.ends_with(&name)) {
        return;
    }
    cases.add("matmul", quick, name, move |case| {
        let w = if matches!(x, Extreme) { Extreme } else { Normal(case.random.pick(&[1.0, 0.02])) };
        let inputs = [case.floats(&[m, k], x)?, case.weight(dtype, &[n, k], load, w)?];
        case.emit(Op::MatMul, &inputs).map(drop)
    });
}

/// Every length on each axis, paired by turns with lengths on the others.
fn sizes(cases: &mut Catalog, dtype: DType) {
    for m in KERNELS {
        product(cases, Always, dtype, [m, 80, 288], Loaded, Ternary);
        product(cases, OneIn(3), dtype, [m, 21, 288], Written, Ternary);
        product(cases, OneIn(3), dtype, [m, 48, 288], Patched, Ternary);
        product(cases, OneIn(2), dtype, [m, 32, 512], Loaded, Normal(1.0));
        product(cases, OneIn(2), dtype, [m, 16, 1024], Loaded, Extreme);
        product(cases, Never, dtype, [m, 35, 2048], Written, Extreme);
        product(cases, Never, dtype, [m, 32, 512], Loaded, Normal(1e-20));
        product(cases, Never, dtype, [m, 32, 512], Loaded, Normal(1e9));
        product(cases, Never, dtype, [m, 16, 8192], Loaded, Ternary);
        product(cases, Never, dtype, [m, 1040, 256], Loaded, Ternary);
    }
    let mut turn = dtype.id() as usize;
    let mut next = |lengths: &[usize]| {
        turn += 1;
        lengths[turn * 7 % lengths.len()]
    };
    for (load, x) in [(Loaded, Ternary), (Written, Ternary), (Loaded, Normal(1.0))] {
        for m in TOKENS {
            let (n, k) = if m < 100 { (next(&ROWS), next(&DEPTHS)) } else { (next(&[32, 65, 80]), next(&[64, 288])) };
            product(cases, if m < 20 { OneIn(30) } else { Never }, dtype, [m, n, k], load, x);
        }
    }
    for m in KERNELS {
        for n in ROWS {
            product(cases, Never, dtype, [m, n, next(&DEPTHS)], Loaded, Ternary);
        }
        for k in DEPTHS {
            product(cases, Never, dtype, [m, next(&ROWS), k], [Loaded, Written][next(&[0, 0, 1])], Ternary);
        }
    }
}

/// Each result is one weight, so that a wrong bit shows even on a device that computes weights in `f16`.
fn single_weights(cases: &mut Catalog, dtype: DType) {
    const DEPTH: usize = 256;
    for (tokens, quick) in [(1, Never), (8, Never), (DEPTH, Always)] {
        cases.add("matmul", quick, format!("the identity, {tokens} rows at a time, by {dtype}"), move |case| {
            let identity: Vec<_> = (0..DEPTH * DEPTH).map(|index| f32::from(index % (DEPTH + 1) == 0)).collect();
            let x = case.floats(&[DEPTH, DEPTH], Floats(&identity))?;
            let w = case.weight(dtype, &[16, DEPTH], Loaded, Normal(1.0))?;
            let mut starts = (0..DEPTH).step_by(tokens);
            starts.try_for_each(|start| case.emit(Op::MatMul, &[slice(x, 0, start..start + tokens), w]).map(drop))
        });
    }
}

fn views(cases: &mut Catalog, dtype: DType) {
    for m in KERNELS {
        for layout in [Padded, Gapped, Reversed] {
            cases.add("matmul", OneIn(8), format!("{m} tokens by {dtype}, {layout:?}"), move |case| {
                let [from, to] = [(); 2].map(|()| case.random.pick(&FLOATS));
                let [w_layout, out_layout] = [(); 2].map(|()| case.random.pick(&Layout::ALL));
                let x = case.input(from, &[2, m, 256], layout, Ternary)?;
                let w = case.input(dtype, &[2, 19, 256], w_layout, Normal(1.0))?;
                case.emit_as(Op::MatMul, &[x, w], to, out_layout).map(drop)
            });
        }
        for part in ["whole panels", "odd rows", "columns", "a reshape", "batches", "one repeated row"] {
            cases.add("matmul", OneIn(16), format!("{m} tokens by {part} of a loaded {dtype}"), move |case| {
                let whole = case.weight(dtype, &[96, 512], Loaded, Normal(1.0))?;
                let w = match part {
                    "whole panels" => slice(whole, 0, 16..80),
                    "odd rows" => slice(whole, 0, 5..42),
                    "columns" => slice(whole, 1, 256..512),
                    "a reshape" => reshape(whole, &[192, 256])?,
                    "batches" => reshape(whole, &[4, 24, 512])?,
                    _ => slice(whole, 0, 17..18).broadcast([20, 512].into())?,
                };
                let mut shape = w.shape;
                shape[w.rank() - 2] = m;
                let x = case.floats(&shape, Ternary)?;
                case.emit(Op::MatMul, &[x, w]).map(drop)
            });
        }
        cases.add("matmul", OneIn(8), format!("{m} tokens, repeated or zero, by {dtype}"), move |case| {
            let w = case.weight(dtype, &[32, 256], Loaded, Normal(1.0))?;
            [Ternary, Floats(&[0.0])].into_iter().try_for_each(|fill| {
                let x = case.repeated(&[256], &[m, 256], fill)?;
                case.emit(Op::MatMul, &[x, w]).map(drop)
            })
        });
    }
}

/// Each token picks `used` of `experts`, perhaps one twice or none. The last expert is never picked.
fn routed(case: &mut Case, dtype: DType, load: Load, [tokens, used, experts, n, k]: [usize; 5]) -> Result<()> {
    let ids: Vec<_> = (0..tokens * used).map(|_| case.random.below(experts) as i64 - 1).collect();
    let (ids, w) = (case.ids(&[tokens, used], &ids)?, case.weight(dtype, &[experts, n, k], load, Normal(1.0))?);
    let layout = case.random.pick(&[Dense, Dense, Padded, Reversed]);
    let x = match case.random.one_in(2) {
        true => case.repeated(&[tokens, 1, k], &[tokens, used, k], Ternary)?,
        false => case.input(F32, &[tokens, used, k], layout, Ternary)?,
    };
    case.emit_as(Op::ExpertMatMul, &[x, w, ids], F32, layout).map(drop)
}

fn experts(cases: &mut Catalog, dtype: DType) {
    let few_tokens = [[1, 4, 6, 32, 64], [3, 2, 4, 21, 288], [9, 3, 8, 16, 96]];
    // Many tokens, of which each expert has few; and then many.
    for sizes in few_tokens.into_iter().chain([[20, 3, 12, 40, 576], [40, 2, 3, 80, 256], [300, 2, 3, 17, 32]]) {
        for load in [Loaded, Written] {
            let sizes = [sizes[0], sizes[1], sizes[2], sizes[3], usize::next_multiple_of(sizes[4], dtype.block_len())];
            let quick = if sizes[0] < 100 { OneIn(6) } else { Never };
            let name = format!("{dtype} {load:?}, [tokens, used, experts, n, k] = {sizes:?}");
            cases.add("expert_matmul", quick, name, move |case| routed(case, dtype, load, sizes));
        }
    }
}

fn expert_edges(cases: &mut Catalog) {
    for (quick, sizes) in [
        (Never, [8191, 2, 5, 16, 32]),
        (Never, [8192, 2, 5, 16, 32]),
        (Never, [20, 8, 128, 16, 32]),
        (Never, [150, 8, 512, 16, 32]),
        (Never, [200, 4, 12, 48, 64]),
        (Never, [40, 8, 65, 1104, 1088]),
        (Always, [3, 2, 1, 16, 32]),
        (Always, [0, 2, 3, 16, 32]),
        (Always, [3, 0, 3, 16, 32]),
        (Always, [3, 2, 3, 0, 32]),
        (Always, [3, 2, 3, 16, 0]),
    ] {
        let name = format!("[tokens, used, experts, n, k] = {sizes:?}");
        cases.add("expert_matmul", quick, name, move |case| routed(case, Q8_0, Loaded, sizes));
    }
    for (id, tokens) in [(3, 1), (-2, 1), ((1 << 32) + 1, 1), (3, 40)] {
        cases.add("expert_matmul", Always, format!("refuses id {id} among 3 experts, {tokens} tokens"), move |case| {
            let (x, w) =
                (case.floats(&[tokens, 2, 32], Ternary)?, case.weight(Q4_0, &[3, 16, 32], Loaded, Normal(1.0))?);
            let ids = case.input(I64, &[tokens, 2], Dense, Integers(&[1, id]))?;
            case.must_fail = true;
            case.emit(Op::ExpertMatMul, &[x, w, ids]).map(drop)
        });
    }
}
