//! FLASH_ATTN_EXT is our attention, on the cache as it lies. Only ALiBi and chosen rows need steps before it.

use super::ROW;
use super::builder::{Builder, innermost, slice, swap_axes};
use super::composed::{self, attention as recipes};
use super::node::Node;
use tensorite_base::{Attention, DType, Mask, Op, Result, View};

// Parameters, and then sources.
pub(super) const SCALE: usize = 0;
pub(super) const MAX_BIAS: usize = 1;
const SOFT_CAP: usize = 2;
const MASK: usize = 3;
const SINKS: usize = 4;
pub(super) const ROWS: usize = 5;

/// ggml's operands have heads outside tokens, and its result, like ours, has them inside.
pub(super) fn translate(b: &mut Builder, node: &Node, queries: View) -> Result<()> {
    // The least precision of the sums, and a hint of how many keys the mask leaves.
    node.ignore(3);
    node.ignore(4);
    let mut inputs = vec![swap_axes(queries, 1, 2), cache(b, node, 1)?, cache(b, node, 2)?];
    let mut attention = Attention::new(node.float(SCALE), Mask::None);
    attention.soft_cap = node.float(SOFT_CAP).abs();

    let (mut scores, has_slopes) = (queries.shape, node.float(MAX_BIAS) > 0.0);
    scores[ROW] = inputs[1].shape[1];
    if let Some(mask) = node.optional_source(MASK)? {
        let mask = if has_slopes {
            composed::value(b, node, |s| recipes::bias(s, s.get(MASK)?, &scores))?
        } else {
            b.repeat(slice(mask, 2, 0..scores[2])?, scores)?
        };
        attention.mask = Mask::Additive;
        inputs.push(swap_axes(mask, 1, 2));
    }
    if let Some(sinks) = node.optional_source(SINKS)? {
        attention.has_sinks = true;
        inputs.push(innermost(sinks, 1)?);
    }
    b.emit(Op::Attention(attention), &inputs, node.output)
}

/// Keys or values `[batch, s, heads, d]`, in a format that every device's attention reads.
fn cache(b: &mut Builder, node: &Node, source: usize) -> Result<View> {
    let mut cache = node.source(source)?;
    if node.optional_source(ROWS)?.is_some() {
        cache = swap_axes(composed::value(b, node, |s| recipes::chosen_rows(s, source))?, 0, 1);
    }
    let is_read = cache.dtype.is_float() || matches!(cache.dtype, DType::Q8_0 | DType::Q4_0);
    Ok(swap_axes(if is_read { cache } else { b.convert(cache, DType::F16)? }, 1, 2))
}
