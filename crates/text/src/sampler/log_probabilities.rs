//! How likely a model finds a token, and the likeliest others.

use tensorite_base::sampling::{Logits, Scale};
use tensorite_base::{Error, Result};

/// Natural logarithms of the model's own probabilities, before any penalty, temperature or constraint.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LogProbabilities {
    /// That of the token which was asked about.
    pub chosen: f32,
    /// The likeliest tokens and theirs, best first.
    pub top: Vec<(u32, f32)>,
}

impl LogProbabilities {
    /// Those of `token` and of the `top` likeliest. Logits that are NaN count as minus infinity.
    pub fn new(logits: &[f32], token: u32, top: usize) -> Result<Self> {
        let beyond = || Error::invalid(format!("token {token} has no logit: there are {}", logits.len()));
        let chosen = logits.get(token as usize).ok_or_else(beyond)?.max(f32::NEG_INFINITY);
        let logits = Logits::new(logits, None);
        let best = logits.best().map(|best| best.logit()).filter(|best| best.is_finite());
        let best = best.ok_or_else(|| Error::invalid("the largest logit is not finite; the model may be damaged"))?;
        let log_total = logits.total(Scale { best, temperature: 1.0 }).ln() as f32;
        let log_probability = |logit: f32| logit - best - log_total;
        let mut ranks = logits.likeliest(top);
        ranks.sort_unstable();
        let top = ranks.iter().rev().map(|rank| (rank.token(), log_probability(rank.logit()))).collect();
        Ok(Self { chosen: log_probability(chosen), top })
    }

    /// The same from a token's logit, a row's likeliest tokens, best first, and the logarithm of its total.
    #[doc(hidden)]
    pub fn of_shortlist(chosen: f32, shortlist: &[(u32, f32)], log_total: f32) -> Self {
        Self { chosen: chosen - log_total, top: shortlist.iter().map(|&(id, logit)| (id, logit - log_total)).collect() }
    }
}
