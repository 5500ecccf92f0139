//! Sampling, by sorting each row.

use crate::tensor::{Tensor, collect};
use tensorite_base::{Result, sampling::Draw};

pub(crate) fn sample(logits: Tensor, draws: Tensor, allowed: Tensor, out: Tensor) -> Result<()> {
    let mut tokens = Vec::new();
    for ((logits, draw), allowed) in logits.rows().zip(draws.rows()).zip(allowed.rows()) {
        let words = draw.integers()?;
        let draw = Draw::from_words(std::array::from_fn(|index| words[index] as i32));
        tokens.push(row(&logits.values()?, draw, &allowed.integers()?)?);
    }
    out.set_integers(tokens.into_iter())
}

fn row(logits: &[f32], draw: Draw, allowed: &[i64]) -> Result<i64> {
    if logits.iter().any(|&logit| logit.is_nan() || logit == f32::INFINITY) {
        return Ok(Draw::DAMAGED.into());
    }
    let mut order = collect(0..logits.len())?;
    order.retain(|&token| {
        logits[token].is_finite() && (!draw.is_masked || allowed[token / 32] >> (token % 32) & 1 == 1)
    });
    order.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).expect("both are finite"));
    let Some(&best) = order.first() else { return Ok(Draw::NO_TOKEN.into()) };
    let scaled =
        |token: usize, temperature: f32| (f64::from(logits[token]) - f64::from(logits[best])) / f64::from(temperature);

    // Each cut keeps some of the first tokens.
    let all = order.len();
    let by_count = if draw.top_k > 0 { all.min(draw.top_k as usize) } else { all };
    let too_deep = |&token: &usize| draw.depth >= 0.0 && logits[token] < logits[best] - draw.depth;
    let by_depth = order.iter().position(too_deep).unwrap_or(all);
    let shared = (if draw.top_k_leads { by_count } else { all }).min(if draw.depth_leads { by_depth } else { all });
    let weights = order[..shared].iter().map(|&token| scaled(token, draw.top_p_temperature).exp());
    let mut wanted = f64::from(draw.top_p) * weights.clone().sum::<f64>();
    let is_enough = |weight| {
        wanted -= weight;
        draw.top_p < 1.0 && wanted <= 0.0
    };
    let by_share = weights.clone().position(is_enough).map_or(all, |last| last + 1);

    let kept = if draw.temperature > 0.0 { by_count.min(by_depth).min(by_share) } else { 1 };
    let scores = order[..kept].iter().map(|&token| (scaled(token, draw.temperature) + draw.noise.of(token), token));
    Ok(scores.max_by(|a, b| a.0.total_cmp(&b.0)).map_or(best, |(_, token)| token) as i64)
}
