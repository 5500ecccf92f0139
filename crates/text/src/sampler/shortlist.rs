//! Samples from the likeliest few of a row's logits, which are all that a GPU needs to send.
//!
//! The other tokens are unknown, but bounded. The steps run once as if those weighed all that they can, which keeps
//! at least what the whole row would keep, and once as if there were none, which keeps at most that. The noise is
//! the same, so where both draw one token, so would the whole row.

use super::{
    Sampler,
    SamplerStep::{Penalty, Temperature},
    logits::{Logits, Rank, Scale},
};

/// What is known of the tokens that a shortlist leaves out.
#[derive(Clone, Copy)]
pub(super) struct Unlisted {
    /// They all rank under this.
    pub(super) bound: Rank,
    /// At most this many are kept.
    pub(super) count: usize,
    /// The logarithm of their total weight at a temperature of 1, at most.
    log_total: f64,
}

impl Unlisted {
    /// One of them changes by a rule that keeps the order of logits.
    pub(super) fn change(&mut self, rule: impl Fn(f32) -> f32) {
        let (before, after) = (self.bound.logit(), rule(self.bound.logit()));
        if after > before {
            (self.bound, self.log_total) = (Rank::new(after.next_up(), 0), f64::INFINITY);
        }
    }

    /// The most that they can weigh together.
    pub(super) fn weight(self, scale: Scale) -> f64 {
        let by_total = if scale.temperature == 1.0 { (self.log_total - f64::from(scale.best)).exp() } else { f64::MAX };
        by_total.min(self.count as f64 * f64::from(scale.weight(self.bound.logit())))
    }
}

impl Sampler {
    /// How long a list [`sample_shortlist`](Self::sample_shortlist) should get. None if one would seldom decide.
    pub fn shortlist_len(&self) -> Option<usize> {
        let options = &self.options;
        let changes = options.penalizes() || !options.logit_bias.is_empty() || !options.banned.is_empty();
        match options.top_k {
            _ if !self.penalty_leads() => None,
            _ if options.temperature == 0.0 => Some(if changes { 64 } else { 1 }),
            1..=48 => Some(64),
            top_k => ((1..=112).contains(&top_k) || options.top_p < 1.0 || options.min_p > 0.0).then_some(128),
        }
    }

    /// What [`sample_at`](Self::sample_at) gives for a row, or None if its likeliest tokens do not decide that.
    ///
    /// `shortlist` has those with their logits, and among equals the lowest ids. `log_total` is the logarithm of the
    /// sum of `exp` over the whole row.
    pub fn sample_shortlist(
        &self,
        shortlist: &[(u32, f32)],
        log_total: f32,
        history: &[u32],
        prompt: usize,
        allowed: Option<&[u32]>,
    ) -> Option<u32> {
        if !log_total.is_finite() || !self.penalty_leads() {
            return None;
        }
        let mut sorted = shortlist.to_vec();
        sorted.sort_unstable_by_key(|listed| listed.0);
        let (ids, mut values): (Vec<u32>, Vec<f32>) = sorted.into_iter().unzip();
        let bound = (0..).zip(&values).map(|(place, &logit)| Rank::new(logit, place)).min()?;
        let listed_share: f64 = values.iter().map(|&logit| f64::from((logit - log_total).exp())).sum();
        // The margin covers the rounding of the total.
        let log_total = f64::from(log_total) + ((1.0 - listed_share).max(0.0) + 1e-4).ln();
        for (&id, logit) in ids.iter().zip(&mut values) {
            if allowed.is_some_and(|words| words.get(id as usize / 32).is_none_or(|word| word >> (id % 32) & 1 == 0)) {
                *logit = f32::NEG_INFINITY;
            }
        }
        let reply = history.get(prompt..)?;
        let choose = |unlisted| self.choose(Logits::listed(&ids, &values, unlisted), history, reply, history.len());
        let token = choose(Some(Unlisted { bound, count: usize::MAX, log_total }))?;
        // Only top-p asks what the others weigh.
        (self.options.top_p == 1.0 || self.options.temperature == 0.0 || choose(None) == Some(token)).then_some(token)
    }

    /// Whether no token is dropped before the penalties apply.
    fn penalty_leads(&self) -> bool {
        let mut before = self.options.order.iter().take_while(|&&step| step != Penalty);
        !self.options.penalizes() || before.all(|&step| step == Temperature)
    }
}
