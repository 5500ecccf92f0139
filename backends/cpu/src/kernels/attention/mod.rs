//! Flash attention: the scores of a tile of keys are made, used and dropped, so the whole matrix never exists.
//!
//! The queries that share a key head are that head's *rows*: each token's, for each head of the group. With many
//! rows, arithmetic is the bound, and [`prompt`] puts rows in lanes. With few, reading the cache is the bound, and
//! [`decode`] puts a head's values in lanes and splits the keys among threads.

mod decode;
mod prompt;

use super::layout::Layout;
use super::{Context, CpuKernel, pieces};
use crate::simd::LANES;
use std::ops::Range;
use tensorite_base::{Attention, Error, Mask, Result, View};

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
    output: Layout,
    scale: f32,
    tokens: usize,
    key_count: usize,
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
        let (axis, keys) = (output.rank() - 3, &inputs[1]);
        let kv_heads = keys.shape[axis + 1];
        let width = keys.shape.row_len().max(output.shape.row_len());
        if width > MAX_WIDTH {
            return Err(Error::unsupported(format!(
                "attention: a head has {width} values, and the limit is {MAX_WIDTH}"
            )));
        }
        Ok(Self {
            queries: Layout::of(&inputs[0]),
            keys: Cache::new(keys),
            values: Cache::new(&inputs[2]),
            mask: match params.mask {
                Mask::None => Masking::None,
                Mask::Additive => Masking::Additive(Layout::of(&inputs[3])),
                Mask::Causal => Masking::Causal(Layout::of(&inputs[3])),
                other => {
                    return Err(Error::unsupported(format!("the CPU back end has no kernel for a mask {other:?}")));
                }
            },
            output: Layout::of(output),
            scale: params.scale,
            tokens: output.shape[axis],
            key_count: keys.shape[axis],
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

    /// How many keys a query may see, from the first on.
    fn reach(&self, context: Context, query: usize) -> usize {
        let Masking::Causal(positions) = &self.mask else { return self.key_count };
        let last = positions.integer(context.memory, query / (self.kv_heads * self.group));
        last.saturating_add(1).clamp(0, self.key_count as i64) as usize
    }

    /// Finds each query's sight. Most additive masks only hide keys, and then need not be read again.
    fn survey(&self, context: Context, queries: impl Iterator<Item = usize>, sights: &mut [Sight], spare: &mut [f32]) {
        let mut previous = None;
        for (query, sight) in queries.zip(sights) {
            let Masking::Additive(mask) = &self.mask else {
                *sight = Sight { reach: self.reach(context, query), ..Sight::default() };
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
        let (own, padding) = into.split_at_mut(self.reach(context, query).clamp(keys.start, keys.end) - keys.start);
        match &self.mask {
            Masking::Additive(mask) => mask.load(context, query * self.key_count + keys.start, own),
            Masking::None | Masking::Causal(_) => own.fill(0.0),
        }
        padding.fill(f32::NEG_INFINITY);
    }
}
