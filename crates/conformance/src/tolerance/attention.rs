//! The slack of attention's results.

use super::{HALF_TINY, HALF_UNIT, Operand, Products, halved, magnitude_dot, weight_slack};
use crate::slack::Slack;
use tensorite_base::{Attention, AttentionInputs, DType, Mask};

pub(super) fn slack(op: Attention, inputs: AttentionInputs<&Operand>, y: &[f32], kind: Products) -> Option<Vec<Slack>> {
    let AttentionInputs { queries: q, keys: k, values: v, mask, sinks, pages } = inputs;
    let ([tokens, heads, d], [slots, kv_heads, e]) = (q.inner(), v.inner());
    let keys = pages.map_or(slots, |pages| pages.shape.row_len() * op.page_len);
    let (scale, cap) = (f64::from(op.scale), f64::from(op.soft_cap));
    let is_half =
        kind == Products::Half && [k, v].iter().all(|own| own.dtype == DType::F16 || own.dtype.is_quantized());
    let slack_of = |cache: &Operand, row| match is_half && cache.dtype.is_quantized() {
        true => halved(cache.row(row), HALF_TINY),
        false => cache.row(row).1.to_vec(),
    };
    let carries = is_half || q.slack.iter().chain(&k.slack).any(|&slack| slack != Slack::EXACT);
    let mut all = vec![Slack::EXACT; y.len()];
    for (query, (out, y)) in all.chunks_mut(e).zip(y.chunks(e)).enumerate() {
        let (q, token, mut seen) = (q.row(query), query / heads, Vec::new());
        let q = (q.0, &if is_half { halved(q, HALF_TINY) } else { q.1.to_vec() }[..]);
        for key in 0..keys {
            let within = |first: f64, last: f64| {
                (if (first..=last).contains(&(key as f64)) { 0.0 } else { f64::NEG_INFINITY }, Slack::EXACT)
            };
            let added = match (op.mask, mask) {
                (Mask::None, _) => (0.0, Slack::EXACT),
                (Mask::Additive, Some(mask)) => mask.at(query * keys + key),
                (Mask::Causal, Some(last)) => within(0.0, last.at(token).0),
                (Mask::Ranges, Some(ranges)) => within(ranges.at(2 * token).0, ranges.at(2 * token + 1).0),
                _ => return None,
            };
            if added.0 == f64::NEG_INFINITY {
                continue;
            }
            let page = |pages: &Operand| pages.row(token / tokens).0[key / op.page_len] as usize;
            let slot = pages.map_or(key, |pages| page(pages) * op.page_len + key % op.page_len);
            let row = (token / tokens * slots + slot) * kv_heads + query % heads / (heads / kv_heads);
            let k = (k.row(row).0, &slack_of(k, row)[..]);
            let mut score = scale * q.0.iter().zip(k.0).map(|(&q, &k)| f64::from(q) * f64::from(k)).sum::<f64>();
            let inherited = if carries { Slack::of_dot(q.1, k.0) + Slack::of_dot(k.1, q.0) } else { Slack::EXACT };
            let mut slack = (inherited + Slack::of_sum(d, magnitude_dot(q.0, k.0))) * scale;
            if cap > 0.0 {
                // The slope is greatest at the end of the score's range that is nearest to zero.
                let slope = ((score.abs() - slack.bound()).max(0.0) / cap).cosh().powi(-2);
                (score, slack) = (cap * (score / cap).tanh(), slack * slope + Slack::roundings(12.0, cap));
            }
            score += added.0;
            seen.push((Some(row), score, slack + added.1 + Slack::roundings(2.0, score)));
        }
        let sink = sinks.map(|sinks| sinks.at(query % heads)).filter(|sink| sink.0 != f64::NEG_INFINITY);
        seen.extend(sink.map(|(score, slack)| (None, score, slack + Slack::roundings(2.0, score))));

        let max = seen.iter().map(|&(_, score, _)| score).fold(f64::NEG_INFINITY, f64::max);
        let total: f64 = seen.iter().map(|&(_, score, _)| (score - max).exp()).sum();
        // Both the weighted values and the weights are summed.
        let summing = Slack::of_sum(seen.len(), 2.0);
        for &(row, score, slack) in &seen {
            // A rounded weight need not be the one that goes into the total.
            let relative = HALF_UNIT.max((HALF_TINY / (score - max).exp()).min(1.0));
            let rounding = Slack::up_to(relative) + Slack::of_truncated_sum(seen.len(), 1.0);
            let summing = if is_half { summing + rounding } else { summing };
            let (weight, slack) = ((score - max).exp() / total, weight_slack(slack, score, max));
            let value = row.map(|row| (v.row(row).0, slack_of(v, row)));
            for (index, (out, &y)) in out.iter_mut().zip(y).enumerate() {
                let (v, v_slack) = value.as_ref().map_or((0.0, Slack::EXACT), |(v, slack)| (v[index], slack[index]));
                // A weight that errs pulls the result toward its value, or away.
                *out = *out + (slack * f64::from(v - y) + v_slack + summing * v.into()) * weight;
            }
        }
    }
    Some(all)
}
