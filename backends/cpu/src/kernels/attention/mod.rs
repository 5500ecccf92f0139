//! Flash attention: the scores of a tile of keys are made, used and dropped, so the whole matrix never exists.
//!
//! The queries that share a key head are that head's *rows*: each token's, for each head of the group. With many
//! rows, arithmetic is the bound, and [`prompt`] puts rows in lanes. With few, reading the cache is the bound, and
//! [`decode`] puts a head's values in lanes and splits the keys among threads.

mod decode;
mod prompt;

use super::layout::Layout;
use super::{Context, CpuKernel, pieces};
use crate::simd::{LANES, Simd, math};
use std::ops::Range;
use tensorite_base::{Attention, Error, Mask, Result, View, ensure};

/// The most values in a head, of which each thread keeps a few hundred in scratch.
const MAX_WIDTH: usize = 1 << 16;

pub(crate) fn select(params: Attention, inputs: &[View], output: &View) -> Result<Box<dyn CpuKernel>> {
    let problem = Problem::new(params, inputs, output)?;
    Ok(if decode::Decode::suits(&problem) {
        Box::new(decode::Decode(problem))
    } else {
        Box::new(prompt::Prompt(problem))
    })
}

struct Problem {
    queries: Layout,
    keys: Cache,
    values: Cache,
    mask: Masking,
    sinks: Option<Layout>,
    pages: Option<Layout>,
    output: Layout,
    scale: f32,
    soft_cap: f32,
    page_len: usize,
    tokens: usize,
    /// The keys that masks count.
    key_count: usize,
    /// The keys that the cache has room for.
    slots: usize,
    kv_heads: usize,
    /// Query heads for each key head.
    group: usize,
    /// Key heads in all batches.
    all_heads: usize,
}

/// Keys or values.
struct Cache {
    /// Ordered `[.., head, key, value]`.
    layout: Layout,
    view: View,
    width: usize,
}

enum Masking {
    None,
    Additive(Layout),
    Causal(Layout),
    Ranges(Layout),
}

/// The keys that one query sees.
#[derive(Clone, Copy, Default)]
struct Sight {
    /// It sees none before this one,
    first: usize,
    /// and none from this one on.
    reach: usize,
    /// Whether the mask adds anything to the scores of those between, `-inf` included.
    is_biased: bool,
}

impl Sight {
    /// Takes in what the mask adds for the keys from `start` on, which follow all earlier ones.
    #[inline(always)]
    fn extend(&mut self, start: usize, biases: &[f32]) {
        for (start, biases) in (start..).step_by(LANES).zip(biases.chunks(LANES)) {
            // Folding, unlike `all`, compiles to vector code.
            let all_are = |wanted: f32| biases.iter().fold(true, |all, &bias| all & (bias == wanted));
            if all_are(0.0) {
                self.add(start..start + biases.len(), false);
            } else if !all_are(f32::NEG_INFINITY) {
                for (key, &bias) in (start..).zip(biases).filter(|(_, bias)| **bias != f32::NEG_INFINITY) {
                    self.add(key..key + 1, bias != 0.0);
                }
            }
        }
    }

    #[inline(always)]
    fn add(&mut self, keys: Range<usize>, is_biased: bool) {
        let is_first = self.reach == 0;
        self.is_biased |= is_biased || !is_first && keys.start > self.reach;
        (self.first, self.reach) = (if is_first { keys.start } else { self.first }, keys.end);
    }
}

impl Cache {
    fn new(view: &View) -> Self {
        let (mut by_head, axis) = (*view, view.rank() - 3);
        by_head.shape.swap(axis, axis + 1);
        by_head.strides.swap(axis, axis + 1);
        Self { layout: Layout::of(&by_head), view: *view, width: view.shape.row_len() }
    }
}

impl Problem {
    fn new(params: Attention, inputs: &[View], output: &View) -> Result<Self> {
        let inputs = params.inputs(inputs)?;
        let (axis, keys) = (output.rank() - 3, inputs.keys);
        let kv_heads = keys.shape[axis + 1];
        let width = keys.shape.row_len().max(output.shape.row_len());
        if width > MAX_WIDTH {
            return Err(Error::unsupported(format!(
                "attention: a head has {width} values, and the limit is {MAX_WIDTH}"
            )));
        }
        Ok(Self {
            queries: Layout::of(inputs.queries),
            keys: Cache::new(keys),
            values: Cache::new(inputs.values),
            mask: match (params.mask, inputs.mask.map(Layout::of)) {
                (Mask::None, _) => Masking::None,
                (Mask::Additive, Some(mask)) => Masking::Additive(mask),
                (Mask::Causal, Some(positions)) => Masking::Causal(positions),
                (Mask::Ranges, Some(ranges)) => Masking::Ranges(ranges),
                (other, _) => {
                    return Err(Error::unsupported(format!("the CPU back end has no kernel for a mask {other:?}")));
                }
            },
            sinks: inputs.sinks.map(Layout::of),
            pages: inputs.pages.map(Layout::of),
            output: Layout::of(output),
            scale: params.scale,
            soft_cap: params.soft_cap,
            page_len: params.page_len,
            tokens: output.shape[axis],
            key_count: inputs.pages.map_or(keys.shape[axis], |pages| pages.shape.row_len() * params.page_len),
            slots: keys.shape[axis],
            kv_heads,
            group: output.shape[axis + 1] / kv_heads,
            all_heads: output.shape[..axis].iter().product::<usize>() * kv_heads,
        })
    }

    /// The rows of each key head.
    fn rows(&self) -> usize {
        self.tokens * self.group
    }

    /// A row's index among all queries, `[.., token, head]`.
    fn query(&self, head: usize, row: usize) -> usize {
        let token = head / self.kv_heads * self.tokens + row / self.group;
        (token * self.kv_heads + head % self.kv_heads) * self.group + row % self.group
    }

    /// A query, already scaled.
    fn load_query(&self, context: Context, query: usize, into: &mut [f32]) {
        self.queries.load(context, query * self.keys.width, into);
        into.iter_mut().for_each(|value| *value *= self.scale);
    }

    /// The score that a query's softmax starts with, and the sum of its weights relative to that.
    fn sink(&self, context: Context, query: usize) -> (f32, f32) {
        let mut score = [f32::NEG_INFINITY];
        if let Some(sinks) = &self.sinks {
            sinks.load(context, query % sinks.len, &mut score);
        }
        if score[0] == f32::NEG_INFINITY { (f32::MIN, 0.0) } else { (score[0], 1.0) }
    }

    fn check_pages(&self, context: Context) -> Result<()> {
        let Some(pages) = &self.pages else { return Ok(()) };
        let count = self.slots / self.page_len;
        for page in (0..pages.len).map(|index| pages.integer(context.memory, index)) {
            ensure!((0..count as i64).contains(&page), "page {page} is not in a cache of {count} pages");
        }
        Ok(())
    }

    /// Splits some of a key head's keys into runs that lie together, and gives each with its first slot.
    fn runs(
        &self,
        context: Context,
        head: usize,
        mut keys: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, usize)> {
        std::iter::from_fn(move || {
            let first = (!keys.is_empty()).then_some(keys.start)?;
            let (len, slot) = self.pages.as_ref().map_or((keys.len(), first), |pages| {
                let index = (head / self.kv_heads * self.key_count + first) / self.page_len;
                let within = first % self.page_len;
                (self.page_len - within, pages.integer(context.memory, index) as usize * self.page_len + within)
            });
            keys.start = keys.end.min(first + len);
            Some((first..keys.start, slot))
        })
    }

    /// The keys that a query may see, or `0..0`.
    fn range(&self, context: Context, query: usize) -> Range<usize> {
        let (token, memory) = (query / (self.kv_heads * self.group), context.memory);
        let (first, last) = match &self.mask {
            Masking::Causal(positions) => (0, positions.integer(memory, token)),
            Masking::Ranges(ranges) => (ranges.integer(memory, 2 * token), ranges.integer(memory, 2 * token + 1)),
            Masking::None | Masking::Additive(_) => return 0..self.key_count,
        };
        let [first, reach] = [first, last.saturating_add(1)].map(|key| key.clamp(0, self.key_count as i64) as usize);
        if first < reach { first..reach } else { 0..0 }
    }

    /// Finds each query's sight. Most additive masks only hide keys, and then need not be read again.
    fn survey(&self, context: Context, queries: impl Iterator<Item = usize>, sights: &mut [Sight], spare: &mut [f32]) {
        let mut previous = None;
        for (query, sight) in queries.zip(sights) {
            let Masking::Additive(mask) = &self.mask else {
                let keys = self.range(context, query);
                *sight = Sight { first: keys.start, reach: keys.end, is_biased: false };
                continue;
            };
            // Neighbouring heads usually share their row of the mask.
            let start = query * self.key_count;
            let place = (self.key_count > 0).then(|| mask.locate(context.memory, start).0);
            *sight = previous.filter(|&(known, _)| known == place).map_or_else(
                || {
                    let mut sight = Sight::default();
                    for keys in pieces(0..self.key_count, spare.len()) {
                        sight.extend(keys.start, mask.fetch(context, start + keys.start, &mut spare[..keys.len()]));
                    }
                    sight
                },
                |(_, sight)| sight,
            );
            previous = Some((place, *sight));
        }
    }

    /// Fills in what the mask adds to a query's scores for some keys: `-inf` for those that it cannot see.
    fn bias(&self, context: Context, query: usize, keys: Range<usize>, into: &mut [f32]) {
        let Range { start, end } = self.range(context, query);
        let [start, end] = [start, end].map(|key| key.clamp(keys.start, keys.end) - keys.start);
        into.fill(f32::NEG_INFINITY);
        let own = &mut into[start..end];
        match &self.mask {
            Masking::Additive(mask) => mask.load(context, query * self.key_count + keys.start, own),
            _ => own.fill(0.0),
        }
    }
}

/// A score under a soft cap, unless that is 0.
#[inline(always)]
fn capped<S: Simd>(s: S, score: S::Float, cap: f32) -> S::Float {
    if cap == 0.0 { score } else { s.mul(s.splat(cap), math::tanh(s, s.div(score, s.splat(cap)))) }
}

/// A masked score is replaced, not added to, since it may be NaN.
#[inline(always)]
fn biased<S: Simd>(s: S, score: S::Float, bias: S::Float) -> S::Float {
    s.if_less(bias, s.splat(f32::MIN), bias, s.add(score, bias))
}
