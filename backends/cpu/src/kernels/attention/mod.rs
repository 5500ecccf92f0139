//! Flash attention: the scores of a tile of keys are made, used and dropped, so the whole matrix never exists.
//!
//! The queries that share a key head are that head's *rows*: each token's, for each head of the group. With many
//! rows, arithmetic is the bound, and [`prompt`] puts rows in lanes. With few, reading the cache is the bound, and
//! [`decode`] puts a head's values in lanes. Each run looks at its [`mask`] and cuts the rows into [`jobs`] for the two.

mod decode;
mod jobs;
mod mask;
mod prompt;

use super::layout::{self, Layout};
use super::{Context, CpuKernel};
use crate::simd::{Floats, LANES, Simd, math, prefetch};
use mask::Sight;
use std::ops::Range;
use tensorite_base::{Attention, DType, Error, Mask, Result, View, ensure};

/// The most values in a head, of which each thread keeps a few hundred in scratch.
const MAX_WIDTH: usize = 1 << 16;

pub(crate) fn select(params: Attention, inputs: &[View], output: &View) -> Result<Box<dyn CpuKernel>> {
    Ok(Box::new(Problem::new(params, inputs, output)?))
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

/// Some rows of one key head, and some of the keys that they see.
struct Task<'a> {
    head: usize,
    rows: Range<usize>,
    keys: Range<usize>,
    /// One for each row.
    sights: &'a [Sight],
}

/// A row's softmax over some keys: its greatest score, and the sum of the weights relative to that.
type Softmax = [f32; 2];

/// Takes a row of a task with its softmax and its weighted sum of values, which it may overwrite.
type Finish<'a> = &'a dyn Fn(usize, Softmax, &mut [f32]);

enum Masking {
    None,
    Additive(Layout),
    Causal(Layout),
    Ranges(Layout),
}

impl Cache {
    fn new(view: &View) -> Self {
        let (mut by_head, axis) = (*view, view.rank() - 3);
        by_head.shape.swap(axis, axis + 1);
        by_head.strides.swap(axis, axis + 1);
        Self { layout: Layout::of(&by_head), view: *view, width: view.shape.row_len() }
    }

    /// The vectors that hold a key.
    fn vectors(&self) -> usize {
        self.width.div_ceil(LANES)
    }

    /// One head's keys, which must have dense rows, and of which there must be some.
    fn of_head<'a>(&self, context: Context<'a>, head: usize) -> Rows<'a> {
        let (axis, dtype) = (self.view.rank() - 3, self.view.dtype);
        let (count, stride) = (self.view.shape[axis], self.view.strides[axis]);
        let (offset, _) = self.layout.locate(context.memory, head * count * self.width);
        let row_bytes = self.width / dtype.block_len() * dtype.block_bytes();
        let bytes = context.memory.read(self.view.storage, offset, (count - 1) * stride + row_bytes);
        Rows { bytes, dtype, stride, row_bytes, vectors: self.vectors() }
    }

    /// Loads one head's keys in these slots as floats, each `stride` vectors after the last.
    fn load(&self, context: Context, head: usize, slots: &[usize], into: &mut [Floats], stride: usize) {
        let rows = (self.view.has_dense_rows() && self.width > 0).then(|| self.of_head(context, head));
        let first = head * self.view.shape[self.view.rank() - 3];
        for (&slot, into) in slots.iter().zip(into.chunks_mut(stride)) {
            let into = &mut into.as_flattened_mut()[..self.width];
            match rows {
                Some(rows) => layout::decode(context.token, rows.dtype, rows.get(slot), into),
                None => self.layout.load(context, (first + slot) * self.width, into),
            }
        }
    }
}

/// One head's keys or values, as they lie in the cache.
#[derive(Clone, Copy)]
struct Rows<'a> {
    bytes: &'a [u8],
    dtype: DType,
    stride: usize,
    row_bytes: usize,
    vectors: usize,
}

impl<'a> Rows<'a> {
    #[inline(always)]
    fn get(&self, slot: usize) -> &'a [u8] {
        &self.bytes[slot * self.stride..][..self.row_bytes]
    }

    /// For hints alone.
    #[inline(always)]
    fn start(&self, slot: usize) -> *const u8 {
        self.bytes.as_ptr().wrapping_add(slot * self.stride)
    }

    #[inline(always)]
    fn prefetch(&self, slot: usize) {
        for line in 0..self.row_bytes.div_ceil(64) {
            prefetch(self.start(slot).wrapping_add(64 * line));
        }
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

    /// The queries of all batches.
    fn query_count(&self) -> usize {
        self.all_heads * self.tokens * self.group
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

    /// Whether the values are the first columns of the keys.
    fn is_latent(&self) -> bool {
        let (keys, values) = (&self.keys, &self.values);
        values.width <= keys.width && View { shape: keys.view.shape, ..values.view } == keys.view
    }

    fn check_pages(&self, context: Context) -> Result<()> {
        let Some(pages) = &self.pages else { return Ok(()) };
        let count = self.slots / self.page_len;
        for page in (0..pages.len).map(|index| pages.integer(context.memory, index)) {
            ensure!((0..count as i64).contains(&page), "page {page} is not in a cache of {count} pages");
        }
        Ok(())
    }

    /// Fills in where a key head's keys lie, from the `first` on.
    fn find_slots(&self, context: Context, head: usize, mut first: usize, mut slots: &mut [usize]) {
        while !slots.is_empty() {
            let (len, slot) = self.pages.as_ref().map_or((slots.len(), first), |pages| {
                let index = (head / self.kv_heads * self.key_count + first) / self.page_len;
                let within = first % self.page_len;
                (self.page_len - within, pages.integer(context.memory, index) as usize * self.page_len + within)
            });
            let run;
            (run, slots) = slots.split_at_mut(len.min(slots.len()));
            run.iter_mut().zip(slot..).for_each(|(own, slot)| *own = slot);
            first += run.len();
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
