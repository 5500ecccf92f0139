//! Recurrences and their short convolution. Slots that no sequence starts from are left as poison.

use super::{Catalog, Quick, Quick::*};
use crate::case::{Case, Layout, Layout::*};
use crate::data::{Fill, Fill::*, slice};
use tensorite_base::{BinaryOp, DType, DType::*, Dims, Gives, Op, Recurrence, Result, UnaryOp, View};

const SLOTS: usize = 6;

/// A sequence's tokens, and the slots that it starts from and ends in.
type Sequence = (usize, i64, i64);

#[derive(Clone, Copy)]
struct Setup {
    recurrence: Recurrence,
    /// The axes of the heads, and those on which keys and queries differ.
    heads: [&'static [usize]; 2],
    /// Of the keys, and of the values. A convolution's width, and its channels.
    sizes: [usize; 2],
    decays_by_column: bool,
    log_decays: Fill<'static>,
    /// Of all floats but the states.
    dtype: DType,
    layout: Layout,
    gives: &'static [Gives],
    has_epilogue: bool,
}

const MATRIX: Setup = Setup {
    recurrence: Recurrence::Delta { scale: 0.7 },
    heads: [&[2], &[2]],
    sizes: [16, 8],
    decays_by_column: false,
    log_decays: Between(-0.5, 0.0),
    dtype: F32,
    layout: Dense,
    gives: &[Gives::Results, Gives::States],
    has_epilogue: false,
};

impl Setup {
    fn add(self, cases: &mut Catalog, quick: Quick, what: &str, sequences: &[Sequence]) {
        let (name, sequences) =
            (format!("{what}: sizes {:?}, sequences {sequences:?}", self.sizes), sequences.to_vec());
        cases.add(self.name(), quick, name, move |case| {
            let lengths = sequences.iter().map(|own| own.0 as i64);
            let starts = Vec::from_iter(lengths.scan(0, |next, len| Some(std::mem::replace(next, *next + len))));
            let (from, to): (Vec<_>, Vec<_>) = sequences.iter().map(|own| (own.1, own.2)).unzip();
            self.build(case, sequences.iter().map(|own| own.0).sum(), [&starts, &from, &to])
        });
    }

    fn name(&self) -> &'static str {
        Op::Recurrence(self.recurrence, Gives::Results).name()
    }

    /// The recurrence's own inputs, and the shape of a state.
    fn inputs(&self, case: &mut Case, tokens: usize) -> Result<(Vec<View>, Vec<usize>)> {
        let (Self { heads: [heads, key_heads], sizes: [d, e], .. }, dtype, layout) = (*self, self.dtype, self.layout);
        if self.recurrence == Recurrence::Convolution {
            let [x, w] = [[tokens, e], [e, d]].map(|shape| case.input(dtype, &shape, layout, Normal(1.0)));
            return Ok((vec![x?, w?], vec![e, d - 1]));
        }
        let shape = |heads: &[usize], inner: &[usize]| [&[tokens], heads, inner].concat();
        let mut like_keys =
            |own: Vec<usize>, fill| case.input(dtype, &own, layout, fill)?.broadcast(Dims::new(&shape(heads, &[d]))?);
        // The delta rule is stable for keys of about unit length.
        let inputs = vec![
            like_keys(shape(key_heads, &[d]), Normal(1.0))?,
            like_keys(shape(key_heads, &[d]), Normal(0.8 / (d.max(4) as f32).sqrt()))?,
            like_keys(shape(heads, &[if self.decays_by_column { d } else { 1 }]), self.log_decays)?,
            case.input(dtype, &shape(heads, &[e]), layout, Normal(1.0))?,
            case.input(dtype, &shape(heads, &[]), layout, Between(0.0, 1.0))?,
        ];
        Ok((inputs, [heads, &[e, d]].concat()))
    }

    fn build(&self, case: &mut Case, tokens: usize, ids: [&[i64]; 3]) -> Result<()> {
        let (mut inputs, state) = self.inputs(case, tokens)?;
        let states = case.output(F32, &[&[SLOTS], &state[..]].concat(), self.layout)?;
        for slot in ids[1].iter().filter_map(|&id| usize::try_from(id).ok()).filter(|&slot| slot < SLOTS) {
            case.fill(slice(states, 0, slot..slot + 1), Normal(1.0))?;
        }
        inputs.push(states);
        for ids in ids {
            inputs.push(case.ids(&[ids.len()], ids)?);
        }
        for &gives in self.gives {
            let op = Op::Recurrence(self.recurrence, gives);
            match gives {
                Gives::States => case.push(op, &inputs, states)?,
                Gives::Results if self.has_epilogue => {
                    let y = case.apply(op, &inputs)?;
                    let bias = case.repeated(&self.sizes[1..], &y.shape, Normal(1.0))?;
                    let y = case.apply(Op::Binary(BinaryOp::Add), &[y, bias])?;
                    case.emit(Op::Unary(UnaryOp::Silu), &[y])?
                }
                Gives::Results => case.emit_as(op, &inputs, self.dtype, self.layout)?,
            };
        }
        Ok(())
    }
}

pub(super) fn add(cases: &mut Catalog) {
    let linear = Setup { recurrence: Recurrence::Linear { scale: 1.3 }, ..MATRIX };
    let convolution = Setup { recurrence: Recurrence::Convolution, sizes: [4, 40], ..MATRIX };
    for usual in [MATRIX, linear, convolution] {
        add_sequences(cases, usual);
    }
    for tokens in [1, 3, 37] {
        let (one, quick) = (&[(tokens, 1, 1)], if tokens < 9 { OneIn(4) } else { OneIn(12) });
        for usual in [MATRIX, linear] {
            for sizes in
                [[1, 1], [7, 5], [16, 1], [32, 40], [64, 64], [96, 33], [128, 64], [128, 128], [256, 6], [300, 4]]
            {
                Setup { sizes, ..usual }.add(cases, quick, "sizes", one);
                Setup { sizes, decays_by_column: true, ..usual }.add(cases, quick, "a decay for each column", one);
            }
            for sizes in [[0, 4], [4, 0]] {
                Setup { sizes, ..usual }.add(cases, OneIn(2), "empty heads", one);
            }
            for heads in [[&[][..], &[]], [&[5], &[1]], [&[2, 3], &[2, 1]], [&[2, 3], &[1, 3]], [&[0], &[0]]] {
                Setup { heads, ..usual }.add(cases, quick, &format!("heads {heads:?}"), one);
            }
            Setup { heads: [&[2, 4], &[1, 4]], sizes: [128, 128], ..usual }.add(cases, Never, "many heads", one);
        }
        for sizes in [[1, 8], [2, 5], [3, 128], [4, 1], [4, 4352], [5, 132], [9, 36], [4, 0]] {
            Setup { sizes, ..convolution }.add(cases, quick, "sizes", one);
            Setup { sizes, has_epilogue: true, ..convolution }.add(cases, quick, "a bias and an activation", one);
        }
    }
    for usual in [MATRIX, linear] {
        let (many, short) =
            (Setup { heads: [&[6, 8], &[1, 8]], ..usual }, [(1, 0, 0), (3, -1, 3), (0, 1, 1), (1, 2, 4)]);
        Setup { sizes: [128, 128], ..many }.add(cases, Never, "more states than a device holds at once", &short);
        let log_decays = Floats(&[-316.0, -0.01, -316.0, -316.0, 0.0, -1e-4, f32::NEG_INFINITY]);
        Setup { log_decays, ..usual }.add(cases, OneIn(2), "decays down to zero", &[(256, 0, 0)]);
        Setup { log_decays: Floats(&[-316.0]), ..usual }.add(cases, Always, "a log-decay of -316", &[(256, 0, 0)]);
        Setup { log_decays: Floats(&[0.0]), sizes: [128, 32], ..usual }.add(cases, Never, "no decay", &[(300, 0, 0)]);
    }
}

/// What all recurrences have in common.
fn add_sequences(cases: &mut Catalog, usual: Setup) {
    for tokens in [0, 1, 2, 3, 4, 8, 9, 15, 16, 17, 32, 33, 70, 130] {
        for (from, to) in [(0, 0), (3, 1), (-1, 5), (2, -1)] {
            usual.add(cases, if tokens == 1 { Always } else { OneIn(8) }, "one sequence", &[(tokens, from, to)]);
        }
    }
    let several: [&[Sequence]; 5] = [
        &[],
        &[(1, 4, 4), (1, 0, 0), (1, -1, 2)],
        &[(5, 1, 1), (0, 2, 3), (40, 0, 0), (1, -1, 5), (2, -1, -1)],
        &[(2, 0, 1), (19, 0, 2), (0, -1, 3)],
        &[(33, 5, 5), (33, 1, 1)],
    ];
    for sequences in several {
        usual.add(cases, Always, "several", sequences);
        Setup { gives: &[Gives::Results], ..usual }.add(cases, OneIn(3), "results alone", sequences);
        Setup { gives: &[Gives::States], ..usual }.add(cases, OneIn(3), "states alone", sequences);
        Setup { has_epilogue: true, ..usual }.add(cases, OneIn(3), "with an epilogue", sequences);
        for (dtype, layout) in [(F32, Padded), (F32, Gapped), (F32, Reversed), (F16, Dense), (BF16, Gapped)] {
            Setup { dtype, layout, ..usual }.add(cases, OneIn(6), &format!("{dtype} {layout:?}"), sequences);
        }
    }
    // These must not run as one pass.
    Setup { gives: &[Gives::States, Gives::Results], ..usual }.add(cases, Always, "states first", &[(3, 1, 1)]);
    let twice = &[Gives::Results, Gives::States, Gives::Results, Gives::States];
    Setup { gives: twice, ..usual }.add(cases, Always, "twice", &[(3, 1, 1)]);
    for tokens in [2, 40] {
        for ids in [
            [[0, 1], [0, 6], [0, 1]],
            [[0, 1], [0, -2], [0, 1]],
            [[0, 1], [0, 1], [6, 1]],
            [[1, 1], [0, 1], [0, 1]],
            [[0, -1], [0, 1], [0, 1]],
            [[0, 41], [0, 1], [0, 1]],
        ] {
            cases.add(
                usual.name(),
                OneIn(2),
                format!("{tokens} tokens refuse starts and slots {ids:?}"),
                move |case| {
                    case.must_fail = true;
                    usual.build(case, tokens, ids.each_ref().map(|ids| &ids[..]))
                },
            );
        }
    }
}
