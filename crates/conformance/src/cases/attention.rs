//! Attention. Cache slots that no query sees are left as poison, which is NaN.

use super::{Catalog, FLOATS, Quick, Quick::*};
use crate::case::{Case, Layout, Layout::*};
use crate::data::{Fill, Fill::*, slice, swap_axes};
use std::ops::Range;
use tensorite_base::{Attention, DType, DType::*, Dims, Mask, Op, Result, View};

const MASKS: [Mask; 4] = [Mask::None, Mask::Causal, Mask::Additive, Mask::Ranges];

/// The pages of a cache that its list leaves out.
const SPARE_PAGES: usize = 2;

#[derive(Clone, Copy)]
struct Setup {
    batch: &'static [usize],
    tokens: usize,
    /// The keys in use. With a mask, the cache has `spare` more.
    keys: usize,
    spare: usize,
    /// Of the queries, and of the cache.
    heads: [usize; 2],
    /// Of the keys, and of the values.
    sizes: [usize; 2],
    mask: Mask,
    /// Of the keys, and of the values.
    cache: [DType; 2],
    /// How the cache lies, or `None` for one head after another.
    layout: Option<Layout>,
    /// The type and layout of the queries and the output.
    rows: (DType, Layout),
    queries: Fill<'static>,
    soft_cap: f32,
    sinks: Option<Fill<'static>>,
    /// Unless it is 0, the keys lie in shuffled pages, among others that hold poison.
    page_len: usize,
    /// Whether the values are the first columns of the keys.
    is_latent: bool,
}

const USUAL: Setup = Setup {
    batch: &[],
    tokens: 1,
    keys: 70,
    spare: 9,
    heads: [4, 2],
    sizes: [64, 64],
    mask: Mask::Causal,
    cache: [F16; 2],
    layout: Some(Dense),
    rows: (F32, Dense),
    queries: Normal(1.0),
    soft_cap: 0.0,
    sinks: None,
    page_len: 0,
    is_latent: false,
};

impl Setup {
    fn add(self, cases: &mut Catalog, quick: Quick, what: &str) {
        let Self { tokens, keys, heads, sizes, mask, .. } = self;
        let name = format!("{what}: {tokens} tokens, {keys} keys, heads {heads:?} of {sizes:?}, mask {mask:?}");
        cases.add("attention", quick, name, move |case| {
            let mask = self.mask(case)?;
            self.attend(case, mask)
        });
    }

    fn shape(&self, inner: &[usize]) -> Vec<usize> {
        [self.batch, inner].concat()
    }

    fn slots(&self) -> usize {
        (self.keys + if self.mask == Mask::None { 0 } else { self.spare }).next_multiple_of(self.page_len.max(1))
    }

    /// The tokens are the last ones of the keys. Where there are more tokens than keys, the first see nothing.
    fn mask(&self, case: &mut Case) -> Result<Option<View>> {
        let Self { tokens, keys, heads: [heads, _], .. } = *self;
        let last: Vec<_> = (0..tokens).map(|token| (keys + token) as i64 - tokens as i64).collect();
        match self.mask {
            Mask::Causal => case.ids(&self.shape(&[tokens]), &last).map(Some),
            Mask::Ranges => {
                let window = case.random.pick(&[1, 4, 40, 100, 1000]);
                let ranges = Vec::from_iter(last.iter().flat_map(|&last| [last + 1 - window, last]));
                case.ids(&self.shape(&[tokens, 2]), &ranges).map(Some)
            }
            Mask::Additive => {
                let own = self.shape(&[tokens, case.random.pick(&[1, heads]), self.slots()]);
                let mut values = Vec::new();
                for row in 0..own[..own.len() - 1].iter().product() {
                    // Some queries see a window only, so that whole tiles at the start are masked; some see nothing.
                    let first = case.random.pick(&[0, 0, 0, keys / 2, keys.saturating_sub(3), keys]) as i64;
                    let seen = first..=last[row / own[own.len() - 2] % tokens];
                    let mut value = |key| {
                        if seen.contains(&key) && !case.random.one_in(9) {
                            case.random.normal()
                        } else {
                            -f32::INFINITY
                        }
                    };
                    values.extend((0..self.slots() as i64).map(&mut value));
                }
                let (dtype, layout) = (case.random.pick(&[F32, F16]), self.rows.1);
                let mask = case.input(dtype, &own, layout, Floats(&values))?;
                mask.broadcast(Dims::new(&self.shape(&[tokens, heads, self.slots()]))?).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// The keys or the values, in these pages if there are any.
    fn cache(&self, case: &mut Case, which: usize, pages: &[i64]) -> Result<View> {
        let (dtype, size, len) = (self.cache[which], self.sizes[which], self.page_len);
        let (axis, slots, heads) = (self.batch.len(), self.slots() + SPARE_PAGES * len, self.heads[1]);
        let cache = match self.layout {
            Some(layout) => case.output(dtype, &self.shape(&[slots, heads, size]), layout)?,
            None => swap_axes(case.output(dtype, &self.shape(&[heads, slots, size]), Dense)?, axis, axis + 1),
        };
        if len == 0 {
            case.fill(slice(cache, axis, 0..self.keys), Normal(1.0))?;
        }
        for (index, &page) in pages.iter().enumerate() {
            let (start, used) = (page as usize * len, self.keys.saturating_sub(index * len).min(len));
            case.fill(slice(cache, axis, start..start + used), Normal(1.0))?;
        }
        Ok(cache)
    }

    fn attend(&self, case: &mut Case, mask: Option<View>) -> Result<()> {
        let ([d, e], (dtype, layout)) = (self.sizes, self.rows);
        let q = case.input(dtype, &self.shape(&[self.tokens, self.heads[0], d]), layout, self.queries)?;
        let count = self.slots().checked_div(self.page_len).unwrap_or(0);
        let pages = case.random.distinct(count, count + SPARE_PAGES);
        let k = self.cache(case, 0, &pages)?;
        let v = if self.is_latent { slice(k, k.rank() - 1, 0..e) } else { self.cache(case, 1, &pages)? };
        let sinks = self.sinks.map(|fill| case.input(dtype, &self.heads[..1], layout, fill)).transpose()?;
        let pages = (self.page_len > 0).then(|| case.ids(&self.shape(&[count]), &pages)).transpose()?;
        let inputs = Vec::from_iter([q, k, v].into_iter().chain(mask).chain(sinks).chain(pages));
        let mut op = Attention::new((d.max(1) as f32).sqrt().recip(), self.mask);
        (op.soft_cap, op.has_sinks, op.page_len) = (self.soft_cap, sinks.is_some(), self.page_len);
        case.emit_as(Op::Attention(op), &inputs, dtype, layout).map(drop)
    }

    /// Each token sees the keys of some runs, with a mask of zeros and `-inf` as llama.cpp's are.
    fn add_with_runs(self, cases: &mut Catalog, quick: Quick, what: &str, runs: fn(usize) -> [Range<usize>; 2]) {
        let (setup, Self { tokens, sizes, .. }) = (Self { mask: Mask::Additive, ..self }, self);
        cases.add("attention", quick, format!("{what}: {tokens} tokens, heads of {sizes:?}"), move |case| {
            let mut values = vec![f32::NEG_INFINITY; tokens * setup.slots()];
            for (token, row) in values.chunks_mut(setup.slots()).enumerate() {
                runs(token).into_iter().for_each(|run| row[run].fill(0.0));
            }
            let mask = case.input(F16, &[tokens, 1, setup.slots()], Dense, Floats(&values))?;
            setup.attend(case, Some(mask.broadcast([tokens, setup.heads[0], setup.slots()].into())?))
        });
    }
}

/// Caps, sinks, pages and wide heads.
fn add_variants(cases: &mut Catalog, usual: Setup) {
    for keys in [70, 600] {
        let (usual, quick) = (Setup { keys, ..usual }, if keys < 100 { OneIn(4) } else { Never });
        Setup { soft_cap: 2.0, ..usual }.add(cases, quick, "a low cap");
        Setup { soft_cap: 50.0, queries: Normal(60.0), ..usual }.add(cases, quick, "a cap on large scores");
        Setup { sinks: Some(Normal(3.0)), ..usual }.add(cases, quick, "sinks");
        let sinks = Some(Floats(&[f32::NEG_INFINITY, 200.0, -200.0, 4.0]));
        Setup { sinks, ..usual }.add(cases, quick, "sinks far from the scores");
        for page_len in [1, 5, 16, 64, 256] {
            // With no mask, every key of every page is seen.
            let keys = if usual.mask == Mask::None { usize::next_multiple_of(keys, page_len) } else { keys };
            let paged = Setup { keys, page_len, ..usual };
            paged.add(cases, if keys < 100 { OneIn(6) } else { Never }, &format!("pages of {page_len}"));
            if page_len == 16 {
                let all = Setup { soft_cap: 3.0, sinks: Some(Normal(3.0)), ..paged };
                Setup { batch: &[2], cache: [Q8_0, Q4_0], ..all }.add(cases, quick, "pages of blocks, sinks and a cap");
                Setup { cache: [F32; 2], rows: (F16, Gapped), ..all }.add(cases, quick, "f32 pages, sinks and a cap");
            }
        }
        let quick = if keys < 100 && usual.tokens < 9 { OneIn(8) } else { Never };
        for cache in [F16, Q8_0] {
            let (wide, name) = (Setup { cache: [cache; 2], heads: [5, 1], ..usual }, format!("a wide {cache} cache"));
            Setup { sizes: [512, 512], ..wide }.add(cases, quick, &name);
            Setup { sizes: [576, 512], ..wide }.add(cases, Never, &name);
            for sizes in [[576, 512], [320, 256], [96, 64]] {
                Setup { sizes, is_latent: true, ..wide }.add(cases, quick, &format!("a latent {cache} cache"));
            }
        }
    }
}

/// Windows, and sequences that share a cache.
fn add_ranges(cases: &mut Catalog) {
    cases.add("attention", Always, "a window of 4 at position 10, with NaN before it", |case| {
        let mut cache = || {
            let cache = case.output(F16, &[16, 2, 64], Dense)?;
            case.fill(slice(cache, 0, 7..11), Normal(1.0)).map(|_| cache)
        };
        let inputs = [cache()?, cache()?, case.floats(&[1, 4, 64], Normal(1.0))?, case.ids(&[1, 2], &[7, 10])?];
        let op = Op::Attention(Attention::new(0.125, Mask::Ranges));
        case.emit(op, &[inputs[2], inputs[0], inputs[1], inputs[3]]).map(drop)
    });
    cases.add("attention", Always, "a window of 4 over a prompt of 11", |case| {
        let setup = Setup { tokens: 11, keys: 11, mask: Mask::Ranges, ..USUAL };
        let ranges = case.ids(&[11, 2], &Vec::from_iter((0..11).flat_map(|last| [last - 3, last])))?;
        setup.attend(case, Some(ranges))
    });
    for (each, size) in [1, 3, 20].into_iter().flat_map(|each| [64, 256].map(|size| (each, size))) {
        let name = format!("sequences of {each} tokens with NaN between their keys, heads of {size}");
        cases.add("attention", if size == 64 { Always } else { Never }, name, move |case| {
            let runs = [200..290, 3..30, 48..70, 430..450];
            let mut cache = || {
                let cache = case.output(F16, &[512, 2, size], Dense)?;
                runs.iter().try_for_each(|run| case.fill(slice(cache, 0, run.clone()), Normal(1.0)).map(drop))?;
                Result::<View>::Ok(cache)
            };
            let (k, v, q) = (cache()?, cache()?, case.floats(&[4 * each, 4, size], Normal(1.0))?);
            let of_run = |Range { start, end }| (end - each..end).flat_map(move |last: usize| [start, last]);
            let ranges = Vec::from_iter(runs.into_iter().flat_map(of_run).map(|key| key as i64));
            let ranges = case.ids(&[4 * each, 2], &ranges)?;
            case.emit(Op::Attention(Attention::new(0.125, Mask::Ranges)), &[q, k, v, ranges]).map(drop)
        });
    }
    // Each sequence is its tokens and its keys. With many queries, a long cache is no longer split among tasks.
    let mixed = vec![(1, 0..300), (35, 300..720), (3, 720..730), (1, 730..800)];
    let crowd = Vec::from_iter([(1, 0..530), (1, 530..800)].into_iter().cycle().take(172));
    for (sequences, heads, quick) in [(mixed, [4, 2], Always), (crowd, [12, 1], Never)] {
        cases.add("attention", quick, format!("{} sequences of unlike lengths", sequences.len()), move |case| {
            let own = |(tokens, keys): &(i64, Range<i64>)| {
                Vec::from_iter((keys.end - tokens..keys.end).flat_map(|last| [keys.start, last]))
            };
            let ranges = Vec::from_iter(sequences.iter().flat_map(own));
            let (tokens, sinks) = (ranges.len() / 2, Some(Normal(3.0)));
            let ranges = case.ids(&[tokens, 2], &ranges)?;
            Setup { tokens, keys: 800, heads, sizes: [16, 16], mask: Mask::Ranges, sinks, ..USUAL }
                .attend(case, Some(ranges))
        });
    }
    let latent = Setup { keys: 150, heads: [20, 1], sizes: [192, 128], is_latent: true, ..USUAL };
    latent.add(cases, Always, "many heads of a latent cache");
    for tokens in [1, 6, 40] {
        cases.add("attention", Always, format!("{tokens} ranges that are empty or pass the cache"), move |case| {
            let setup = Setup { tokens, keys: 270, spare: 0, sizes: [16, 16], mask: Mask::Ranges, ..USUAL };
            let ends = [i64::MIN, i64::MAX, 5, 4, 269, 1 << 32, 270, 300, -9, -1, -3, 64, 1 << 32, 7, 63, 64];
            let ranges = case.input(I64, &[tokens, 2], Dense, Integers(&ends))?;
            setup.attend(case, Some(ranges))
        });
        for size in [64, 256] {
            let (setup, quick) = (Setup { tokens, keys: 400, sizes: [size; 2], ..USUAL }, OneIn(size / 64));
            setup.add_with_runs(cases, quick, "a window that wraps", |token| [0..30 + token, 250 + token..400]);
        }
        for page in [-1, 3, 1 << 32] {
            cases.add("attention", OneIn(3), format!("{tokens} tokens refuse page {page} among 3"), move |case| {
                let cache = case.input(F16, &[48, 2, 64], Dense, Normal(1.0))?;
                let q = case.floats(&[tokens, 4, 64], Normal(1.0))?;
                let (pages, mut op) =
                    (case.input(I64, &[2], Dense, Integers(&[2, page]))?, Attention::new(0.1, Mask::None));
                (op.page_len, case.must_fail) = (16, true);
                case.emit(Op::Attention(op), &[q, cache, cache, pages]).map(drop)
            });
        }
    }
}

/// Queries and quantized caches that an `f16` cannot hold, with a scale that keeps the scores moderate.
fn add_large_values(cases: &mut Catalog) {
    const LARGE: f32 = 5e4;
    for (tokens, size) in [(1, 64), (21, 64), (21, 256)] {
        for (what, dtype, [q, k, v]) in [
            ("queries", F16, [LARGE, 1.0, 1.0]),
            ("keys", Q8_0, [1.0, LARGE, 1.0]),
            ("values", Q4_0, [1.0, 1.0, LARGE]),
            ("queries, keys and values", Q8_0, [LARGE; 3]),
        ] {
            let name = format!("{what} past the range of f16: {tokens} tokens, heads of {size}");
            cases.add("attention", if size == 64 { Always } else { OneIn(4) }, name, move |case| {
                let mut cache = |deviation| case.input(dtype, &[70, 2, size], Dense, Normal(deviation));
                let inputs = [cache(k)?, cache(v)?, case.floats(&[tokens, 4, size], Normal(q))?];
                let op = Attention::new((q * k * (size as f32).sqrt()).recip(), Mask::None);
                case.emit(Op::Attention(op), &[inputs[2], inputs[0], inputs[1]]).map(drop)
            });
        }
    }
}

pub(super) fn add(cases: &mut Catalog) {
    shared_pool(cases);
    add_ranges(cases);
    add_large_values(cases);
    for mask in MASKS {
        // Kernels for few and for many query rows, with tiles of 64 keys and splits of 256.
        for tokens in [1, 2, 3, 4, 7, 8, 9, 16, 17, 33, 70] {
            for keys in [1, 5, 63, 64, 65, 129, 255, 256, 257, 600] {
                let quick = if tokens * keys < 2500 { OneIn(10) } else { Never };
                let heads = [[2, 1], [3, 1], [2, 2]][(tokens + keys) % 3];
                Setup { tokens, keys, heads, mask, ..USUAL }.add(cases, quick, "lengths");
            }
        }
        Setup { keys: 4100, mask, ..USUAL }.add(cases, Never, "a long cache");
        Setup { tokens: 300, keys: 300, heads: [2, 1], mask, ..USUAL }.add(cases, Never, "a long prompt");
        for tokens in [1, 3, 21] {
            let usual = Setup { tokens, mask, ..USUAL };
            usual.add(cases, Always, "usual");
            add_variants(cases, usual);
            Setup { spare: 700, ..usual }.add(cases, OneIn(3), "a mostly empty cache");
            Setup { spare: 0, ..usual }.add(cases, OneIn(3), "a full cache");
            Setup { queries: Normal(60.0), keys: 300, ..usual }.add(cases, OneIn(4), "large scores");
            for sizes in
                [[1, 1], [7, 5], [32, 32], [40, 40], [80, 80], [128, 128], [256, 256], [96, 64], [0, 8], [8, 0]]
            {
                Setup { sizes, ..usual }.add(cases, OneIn(6), "head sizes");
            }
            // Near the end of a GPU's registers, where compilers go wrong.
            for sizes in [[192, 128], [192, 192], [256, 256]] {
                Setup { sizes, keys: 300, ..usual }.add(cases, Never, "wide heads");
            }
            for heads in [[1, 1], [9, 3], [8, 1], [14, 2], [32, 8], [20, 1], [0, 1]] {
                Setup { heads, ..usual }.add(cases, if tokens < 9 { OneIn(6) } else { Never }, "groups");
            }
            for (cache, layout) in FLOATS.into_iter().flat_map(|cache| {
                [Some(Dense), Some(Padded), Some(Gapped), Some(Reversed), None].map(|layout| (cache, layout))
            }) {
                let name =
                    layout.map_or(format!("{cache} cache by heads"), |layout| format!("{cache} cache {layout:?}"));
                Setup { cache: [cache; 2], layout, ..usual }.add(cases, OneIn(12), &name);
            }
            for cache in [[Q8_0; 2], [Q4_0; 2], [Q8_0, Q4_0], [Q4_0, F16], [F32, Q8_0]] {
                let (usual, name) = (Setup { cache, ..usual }, format!("{} and {} cache", cache[0], cache[1]));
                Setup { layout: None, ..usual }.add(cases, OneIn(3), &name);
                Setup { keys: 300, tokens: 2 * tokens, ..usual }.add(cases, OneIn(15), &name);
                Setup { rows: (F16, Gapped), ..usual }.add(cases, OneIn(15), &format!("{name}, gapped queries"));
                for layout in [Padded, Gapped] {
                    Setup { layout: Some(layout), ..usual }.add(cases, OneIn(15), &format!("{name} {layout:?}"));
                }
                for sizes in [[32, 32], [96, 160], [128, 128], [256, 256], [288, 32]] {
                    Setup { sizes, ..usual }.add(cases, OneIn(20), &name);
                }
            }
            for rows in [(F32, Padded), (F32, Reversed), (F16, Dense), (BF16, Gapped)] {
                Setup { rows, ..usual }.add(cases, OneIn(6), &format!("{} queries {:?}", rows.0, rows.1));
            }
            for batch in [&[3][..], &[2, 2], &[0]] {
                Setup { batch, sizes: [16, 16], ..usual }.add(cases, OneIn(3), &format!("batch {batch:?}"));
            }
            Setup { keys: 0, spare: 0, ..usual }.add(cases, Always, "no cache");
        }
        Setup { tokens: 0, mask, ..USUAL }.add(cases, Always, "empty");
    }
    // As llama.cpp's are: zeros over a window of the keys, which moves with the token or jumps to another sequence.
    for (tokens, window, sequences) in [(3, 200, 1), (40, 200, 1), (40, 30, 1), (40, 70, 1), (40, 200, 3)] {
        let name = format!("{tokens} tokens of {sequences} sequences, with a mask that hides all but {window} keys");
        cases.add("attention", Always, name, move |case| {
            let setup = Setup { tokens, keys: 150, spare: 106, sizes: [16, 16], mask: Mask::Additive, ..USUAL };
            let mut values = vec![f32::NEG_INFINITY; tokens * setup.slots()];
            for (token, row) in values.chunks_mut(setup.slots()).enumerate() {
                let (sequence, span) = (token * sequences / tokens, setup.keys / sequences);
                let end = (sequence + 1) * span + token + 1 - tokens;
                row[end.saturating_sub(window).max(sequence * span)..end].fill(0.0);
            }
            let mask = case.input(F16, &[tokens, 1, setup.slots()], Dense, Floats(&values))?;
            setup.attend(case, Some(mask.broadcast([tokens, setup.heads[0], setup.slots()].into())?))
        });
    }
    for tokens in [1, 6, 24] {
        cases.add(
            "attention",
            Always,
            format!("{tokens} positions in no order, some outside the cache"),
            move |case| {
                let setup = Setup { batch: &[2], tokens, keys: 270, spare: 0, sizes: [16, 16], ..USUAL };
                let last = case.input(
                    I64,
                    &[2, tokens],
                    Dense,
                    Integers(&[i64::MAX, -1, 269, 0, 270, i64::MIN, 64, 1 << 32, 255, 3, 63]),
                )?;
                setup.attend(case, Some(last))
            },
        );
        cases.add(
            "attention",
            Always,
            format!("{tokens} tokens, with NaN in masked slots amid the cache"),
            move |case| {
                let seen = |key: usize| !key.is_multiple_of(5) && !(60..140).contains(&key);
                let mask: Vec<_> = (0..150).map(|key| if seen(key) { 0.0 } else { f32::NEG_INFINITY }).collect();
                let mask = case.repeated(&[150], &[tokens, 4, 150], Floats(&mask))?;
                let mut cache = || {
                    let cache = case.output(F16, &[150, 2, 32], Dense)?;
                    (0..150)
                        .filter(|&key| seen(key))
                        .try_for_each(|key| case.fill(slice(cache, 0, key..key + 1), Normal(1.0)).map(drop))?;
                    Result::<View>::Ok(cache)
                };
                let (k, v, q) = (cache()?, cache()?, case.floats(&[tokens, 4, 32], Normal(1.0))?);
                case.emit(Op::Attention(Attention::new(0.2, Mask::Additive)), &[q, k, v, mask]).map(drop)
            },
        );
    }
}

/// As when many sequences decode: each is a batch of one token, and all have one pool and one list of pages.
fn shared_pool(cases: &mut Catalog) {
    const PAGE: usize = 64;
    for size in [64, 128] {
        cases.add("attention", Always, format!("sequences that share a pool, heads of {size}"), move |case| {
            // The third has a window, and the last is padding.
            let ranges = case.ids(&[4, 1, 2], &[0, 3, 64, 400, 470, 575, 576, 575])?;
            let (queries, pages) = (case.floats(&[4, 1, 4, size], Normal(1.0))?, case.random.distinct(10, 12));
            let pages = case.ids(&[10], &pages)?.broadcast([4, 10].into())?;
            let mut pool = || {
                let by_head = case.input(F16, &[2, 12 * PAGE, size], Dense, Normal(1.0))?;
                swap_axes(by_head, 0, 1).broadcast([4, 12 * PAGE, 2, size].into())
            };
            let (keys, values, mut op) = (pool()?, pool()?, Attention::new(0.1, Mask::Ranges));
            op.page_len = PAGE;
            case.emit(Op::Attention(op), &[queries, keys, values, ranges, pages]).map(drop)
        });
    }
}
