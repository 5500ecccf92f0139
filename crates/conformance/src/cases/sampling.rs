//! Drawing tokens. Each row has another draw, and the result must be the reference's very token.

use super::{Catalog, Quick::*};
use crate::case::{Case, Layout::*};
use crate::data::Fill::{self, *};
use tensorite_base::sampling::{Draw, Noise};
use tensorite_base::{DType::*, Op, Result};

const INF: f32 = f32::INFINITY;

pub(super) fn add(cases: &mut Catalog) {
    let fills = [
        ("peaked", Normal(4.0)),
        ("flat", Normal(0.3)),
        ("tied", Ternary),
        ("special", Floats(&[0.0, -INF, -0.0, f32::MIN, -1.0, -INF, 1e-30])),
    ];
    for (rows, width, quick) in [
        (0, 5, Always),
        (3, 1, Always),
        (24, 50, Always),
        (12, 1000, OneIn(2)),
        (200, 130, Never),
        (6, 50_257, OneIn(3)),
        (24, 128_256, Never),
        (4, 300_001, Never),
    ] {
        for (name, fill) in fills {
            cases.add("sample", quick, format!("[{rows}, {width}], {name} logits"), move |case| {
                sample(case, [rows, width], fill, None)
            });
        }
    }
    for (name, fill, mask) in [
        ("with NaN", Floats(&[1.0, 2.0, f32::NAN, 0.5, -f32::NAN, 0.0, 3.0]), None),
        ("with infinity", Floats(&[1.0, 2.0, INF, 0.5, 0.0]), None),
        ("with only -inf", Floats(&[-INF]), None),
        ("with every token masked", Normal(1.0), Some(0)),
    ] {
        cases.add("sample", Always, name, move |case| sample(case, [14, 2], fill, mask));
    }
}

fn sample(case: &mut Case, [rows, width]: [usize; 2], fill: Fill, mask: Option<u64>) -> Result<()> {
    let (random, words) = (&mut case.random, width.div_ceil(32));
    let (mut draws, mut masks) = (Vec::new(), Vec::new());
    for row in 0..rows {
        let mut draw = Draw::GREEDY;
        draw.temperature = random.pick(&[0.0, 1e-6, 0.5, 0.8, 1.0, 1.0, 3.0, 1e6]);
        // No run of equal weights has exactly such a share.
        draw.top_p = random.pick(&[1.0, 1.0, 0.951_23, 0.512_34, 0.101_23, 0.0]);
        draw.top_p_temperature = random.pick(&[1.0, 0.6]);
        draw.depth = random.pick(&[INF, INF, INF, 3.0, 0.4, 0.0]);
        draw.top_k = random.pick(&[0, 0, 0, 1, 2, 40, 40, 700, 5000, u32::MAX]);
        [draw.top_k_leads, draw.depth_leads, draw.is_masked] = [2, 2, 3].map(|count| random.one_in(count));
        draw.noise = Noise::new(random.bits(), row);
        draws.extend(draw.to_words().map(i64::from));
        let rounds = random.pick(&[1, 6]);
        masks.extend((0..words).map(|_| mask.unwrap_or((0..rounds).fold(!0, |all, _| all & random.bits())) as i64));
    }
    let layout = random.pick(&[Dense, Padded]);
    let inputs = [
        case.input(F32, &[rows, width], layout, fill)?,
        case.input(I32, &[rows, Draw::WORDS], layout, Integers(&draws))?,
        case.input(I32, &[rows, words], layout, Integers(&masks))?,
    ];
    case.emit_as(Op::Sample, &inputs, I32, layout).map(drop)
}
