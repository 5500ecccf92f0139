//! Gathering and storing rows, and every use of a loaded weight other than a plain product.

use super::{Catalog, FLOATS, Quick::*, weight_types};
use crate::case::{Case, Layout, Layout::*, Load};
use crate::data::{Fill::*, reshape, slice};
use tensorite_base::{DType, DType::*, Op, Result, View};

/// A table's shape, and its ids'.
const SHAPES: [(&[usize], &[usize]); 9] = [
    (&[1, 1], &[1]),
    (&[11, 33], &[7]),
    (&[9, 3, 40], &[4]),
    (&[3, 6, 17], &[3, 4]),
    (&[2, 2, 5, 3, 4], &[2, 2, 3]),
    (&[5, 8], &[0]),
    (&[5, 0], &[3]),
    (&[400, 96], &[301]),
    (&[70_000, 2], &[70_000]),
];

/// Ids that name different rows of each batch, as `set_rows` needs for a definite result.
fn distinct_ids(case: &mut Case, table: &[usize], shape: &[usize]) -> Result<View> {
    let (batches, count) = (shape[..shape.len() - 1].iter().product(), shape[shape.len() - 1]);
    let ids: Vec<_> = (0..batches).flat_map(|_| case.random.distinct(count, table[shape.len() - 1])).collect();
    case.ids(shape, &ids)
}

fn set_rows(case: &mut Case, table: View, ids: View, dtype: DType, layout: Layout) -> Result<View> {
    let values = case.input(dtype, &Case::infer(Op::GetRows, &[table, ids])?.shape, layout, Normal(1.0))?;
    case.push(Op::SetRows, &[values, ids, table], table)
}

pub(super) fn add(cases: &mut Catalog) {
    for ((table, ids), layout) in SHAPES.into_iter().flat_map(|shapes| Layout::ALL.map(|layout| (shapes, layout))) {
        let (name, quick) = (format!("{ids:?} of {table:?} {layout:?}"), if table[0] < 100 { OneIn(2) } else { Never });
        cases.add("get_rows", quick, &name, move |case| {
            let [from, to] = [(); 2].map(|()| case.random.pick(&FLOATS));
            let rows: Vec<_> =
                (0..ids.iter().product()).map(|_| case.random.below(table[ids.len() - 1]) as i64).collect();
            let inputs = [case.input(from, table, layout, Normal(1.0))?, case.ids(ids, &rows)?];
            case.emit_as(Op::GetRows, &inputs, to, layout).map(drop)
        });
        cases.add("set_rows", quick, &name, move |case| {
            let [from, to] = [(); 2].map(|()| case.random.pick(&FLOATS));
            let (ids, table) = (distinct_ids(case, table, ids)?, case.input(to, table, layout, Normal(1.0))?);
            set_rows(case, table, ids, from, layout).map(drop)
        });
    }
    cases.add("set_rows", Always, "a repeated id with equal rows", |case| {
        let (table, ids) = (case.input(F16, &[6, 40], Dense, Normal(1.0))?, case.ids(&[64], &[4, 1, 4])?);
        let values = case.repeated(&[40], &[64, 40], Normal(1.0))?;
        case.push(Op::SetRows, &[values, ids, table], table).map(drop)
    });
    // The last would be row 2 if it were cut to 32 bits.
    for (dtype, id) in [(I32, 5), (I32, -1), (I32, i32::MAX.into()), (I32, i32::MIN.into()), (I64, (1 << 32) + 2)] {
        for op in [Op::GetRows, Op::SetRows] {
            cases.add(op.name(), Always, format!("refuses {dtype} id {id} among 5 rows"), move |case| {
                let table = case.weight(F16, &[5, 32], Load::Written, Normal(1.0))?;
                let ids = case.input(dtype, &[3], Dense, Integers(&[0, id, 4]))?;
                case.must_fail = true;
                if op == Op::GetRows { case.emit(op, &[table, ids]) } else { set_rows(case, table, ids, F32, Dense) }
                    .map(drop)
            });
        }
    }
    cases.add("get_rows", Always, "refuses any id of an empty table", |case| {
        let inputs = [case.floats(&[0, 8], Normal(1.0))?, case.ids(&[1], &[0])?];
        case.must_fail = true;
        case.emit(Op::GetRows, &inputs).map(drop)
    });
    for dtype in weight_types() {
        for load in [Load::Written, Load::Loaded, Load::Patched] {
            weights(cases, dtype, load);
        }
    }
}

/// However a device packs a weight, these must see its standard layout.
fn weights(cases: &mut Catalog, dtype: DType, load: Load) {
    let quick = if load == Load::Loaded { OneIn(2) } else { OneIn(8) };
    // Enough to fill a GPU, as a gradient takes.
    cases.add("get_rows", Never, format!("1,100 rows of {dtype} [48, 512] {load:?}"), move |case| {
        let ids = Vec::from_iter((0..1100).map(|_| case.random.below(48) as i64));
        let inputs = [case.weight(dtype, &[48, 512], load, Normal(1.0))?, case.ids(&[1100], &ids)?];
        case.emit(Op::GetRows, &inputs).map(drop)
    });
    for rows in [7, 32, 83] {
        let name = format!("{dtype} [{rows}, 512] {load:?}");
        let weight = move |case: &mut Case| case.weight(dtype, &[rows, 512], load, Normal(1.0));
        let quick = if rows == 83 { quick } else { Never };
        cases.add("get_rows", quick, &name, move |case| {
            let table = weight(case)?;
            let ids = case.ids(&[6], &[rows - 1, 0, 15 % rows, 16 % rows, 64 % rows, 0].map(|id| id as i64))?;
            case.emit(Op::GetRows, &[table, ids])?;
            let (part, ids) = (slice(slice(table, 0, 2..rows), 1, 256..512), case.ids(&[2], &[4, 0])?);
            case.emit(Op::GetRows, &[part, ids])?;
            case.emit(Op::GetRows, &[reshape(table, &[2 * rows, 256])?, ids]).map(drop)
        });
        cases.add("copy", quick, &name, move |case| {
            let whole = weight(case)?;
            case.emit(Op::Copy, &[whole])?;
            case.emit_as(Op::Copy, &[slice(slice(whole, 0, 3..rows - 1), 1, 256..512)], F32, Dense).map(drop)
        });
        cases.add("set_rows", quick, format!("{name}, between two products"), move |case| {
            let (table, x) = (weight(case)?, case.floats(&[2, 512], Ternary)?);
            case.emit(Op::MatMul, &[x, table])?;
            let ids = distinct_ids(case, &table.shape, &[3])?;
            set_rows(case, table, ids, F32, Dense)?;
            case.emit(Op::MatMul, &[x, table]).map(drop)
        });
    }
}
