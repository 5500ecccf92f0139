//! `Op::Attention`, one query at a time.

use crate::memory::zeros;
use crate::ops::{dot, in_range, softmax, unknown};
use crate::tensor::{Tensor, collect, indices};
use tensorite_base::{Attention, AttentionInputs, Mask, Result};

pub(crate) fn attention(op: Attention, inputs: AttentionInputs<&Tensor>, out: Tensor) -> Result<()> {
    let (scale, cap) = (f64::from(op.scale), f64::from(op.soft_cap));
    let sinks = inputs.sinks.map(Tensor::floats).transpose()?;
    for batch in indices(out.outer(3)) {
        let [q, k, v, out] = [inputs.queries, inputs.keys, inputs.values, &out].map(|tensor| tensor.at(&batch));
        let ([tokens, heads, d], [slots, kv_heads, e]) =
            ([0, 1, 2].map(|i| q.shape()[i]), [0, 1, 2].map(|i| v.shape()[i]));
        let (group, rows) = (heads / kv_heads, rows(op.page_len, inputs.pages.map(|pages| pages.at(&batch)), slots)?);
        for kv_head in 0..kv_heads {
            let (k, v) = (k.swap_axes(0, 1).at(&[kv_head]).values()?, v.swap_axes(0, 1).at(&[kv_head]).values()?);
            for index in indices(&[tokens, group]) {
                let query = [index[0], kv_head * group + index[1]];
                let biases = biases(op.mask, inputs.mask.map(|mask| mask.at(&batch)), query, rows.len())?;
                // A masked key is never read, since it may hold NaN.
                let seen = || rows.iter().zip(&biases).filter(|(_, bias)| **bias != f64::NEG_INFINITY);
                let (q, mut sums) = (q.at(&query).values()?, zeros::<f64>(e)?);
                let score = |(row, bias): (&usize, &f64)| {
                    let score = scale * dot(&q, &k[row * d..][..d]);
                    bias + if cap == 0.0 { score } else { cap * (score / cap).tanh() }
                };
                let mut scores = Vec::from_iter(seen().map(score).chain(sinks.as_ref().map(|sinks| sinks[query[1]])));
                softmax(&mut scores);
                for ((row, _), weight) in seen().zip(scores) {
                    sums.iter_mut().zip(&v[row * e..]).for_each(|(sum, &v)| *sum += weight * f64::from(v));
                }
                out.at(&query).set_floats(sums.into_iter())?;
            }
        }
    }
    Ok(())
}

/// Where each key lies in a cache of so many slots.
fn rows(page_len: usize, pages: Option<Tensor>, slots: usize) -> Result<Vec<usize>> {
    let Some(pages) = pages else { return collect(0..slots) };
    let pages = pages.integers()?.into_iter().map(|id| in_range(id, slots / page_len, "pages"));
    let pages = pages.collect::<Result<Vec<_>>>()?;
    collect((0..pages.len() * page_len).map(|key| pages[key / page_len] * page_len + key % page_len))
}

/// What is added to each score of a query, which is a token and a head.
fn biases(kind: Mask, mask: Option<Tensor>, query: [usize; 2], keys: usize) -> Result<Vec<f64>> {
    let (first, last) = match (kind, mask) {
        (Mask::None, _) => (0, i64::MAX),
        (Mask::Additive, Some(mask)) => return mask.at(&query).floats(),
        (Mask::Causal, Some(mask)) => (0, mask.at(&query[..1]).integers()?[0]),
        (Mask::Ranges, Some(mask)) => mask.at(&query[..1]).integers().map(|range| (range[0], range[1]))?,
        _ => return Err(unknown(kind)),
    };
    collect((0..keys).map(|key| if (first..=last).contains(&(key as i64)) { 0.0 } else { f64::NEG_INFINITY }))
}
