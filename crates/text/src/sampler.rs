//! Chooses the next token from a model's logits.

use std::{cmp::Ordering, collections::HashSet};
use tensorite_base::{Error, Result, ensure};

/// How tokens are chosen. As in llama.cpp, whose defaults these are, the penalty applies first, then top-k, top-p and
/// min-p, and the temperature last.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SamplerOptions {
    /// Divides the logits. 0 always takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest likeliest tokens whose probabilities add up to this. 1 keeps all.
    pub top_p: f32,
    /// Keeps the tokens that are at least this likely, relative to the likeliest. 0 keeps all.
    pub min_p: f32,
    /// Divides the positive logits of recent tokens, and multiplies the negative ones. 1 does nothing.
    pub repeat_penalty: f32,
    /// How many tokens count as recent.
    pub repeat_window: usize,
    /// Makes the choices repeatable. By default, each sampler chooses differently.
    pub seed: Option<u64>,
}

impl Default for SamplerOptions {
    fn default() -> Self {
        Self {
            temperature: 0.8,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            repeat_penalty: 1.0,
            repeat_window: 64,
            seed: None,
        }
    }
}

/// Draws tokens.
///
/// ```
/// use tensorite_text::{Sampler, SamplerOptions};
///
/// let mut options = SamplerOptions::default();
/// options.temperature = 0.0;
/// assert_eq!(Sampler::new(options)?.sample(&[0.5, f32::NAN, 2.0, -1.0], &[])?, 2);
/// # Ok::<(), tensorite_base::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Sampler {
    options: SamplerOptions,
    random: fastrand::Rng,
    candidates: Vec<Candidate>,
}

#[derive(Clone, Copy, Debug)]
struct Candidate {
    token: u32,
    logit: f32,
}

/// Likeliest first, and among equals the lowest id.
fn by_rank(a: &Candidate, b: &Candidate) -> Ordering {
    b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))
}

impl Sampler {
    /// A sampler, or an error that names the option that is out of range.
    pub fn new(options: SamplerOptions) -> Result<Self> {
        let SamplerOptions { temperature, top_p, min_p, repeat_penalty, .. } = options;
        ensure!((0.0..=f32::MAX).contains(&temperature), "the temperature must be 0 or more, not {temperature}");
        ensure!((0.0..=1.0).contains(&top_p), "top-p must be from 0 to 1, not {top_p}");
        ensure!((0.0..=1.0).contains(&min_p), "min-p must be from 0 to 1, not {min_p}");
        ensure!(
            repeat_penalty > 0.0 && repeat_penalty.is_finite(),
            "the repetition penalty must be more than 0, not {repeat_penalty}"
        );
        let random = options.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);
        Ok(Self { options, random, candidates: Vec::new() })
    }

    /// The token to follow `history`. A logit of NaN or minus infinity is never chosen; it is an error if all are.
    pub fn sample(&mut self, logits: &[f32], history: &[u32]) -> Result<u32> {
        self.keep_top_k(logits, history);
        let best = self.candidates.iter().copied().min_by(by_rank).ok_or_else(|| {
            Error::invalid("no token can be chosen: every logit is NaN or minus infinity; the model may be damaged")
        })?;
        if best.logit.is_infinite() || self.candidates.len() == 1 {
            return Ok(best.token);
        }

        let SamplerOptions { temperature, top_p, min_p, .. } = self.options;
        let weight =
            |candidate: &Candidate, temperature: f32| ((candidate.logit - best.logit) / temperature).exp() as f64;
        let total: f64 = self.candidates.iter().map(|candidate| weight(candidate, 1.0)).sum();
        // Tokens under this share of the mean weight cannot add up to what top-p leaves out, so they need no sorting.
        let negligible = f64::from(1.0 - top_p) * total / self.candidates.len() as f64;
        let floor = best.logit + min_p.max(negligible as f32).min(1.0).ln();
        self.candidates.retain(|candidate| candidate.logit >= floor);
        if top_p < 1.0 {
            self.candidates.sort_unstable_by(by_rank);
            let last = reach(&self.candidates, f64::from(top_p) * total, |candidate| weight(candidate, 1.0));
            self.candidates.truncate(last + 1);
        }

        let total: f64 = self.candidates.iter().map(|candidate| weight(candidate, temperature)).sum();
        let goal = (1.0 - self.random.f64()) * total;
        Ok(self.candidates[reach(&self.candidates, goal, |candidate| weight(candidate, temperature))].token)
    }

    /// Fills `candidates` in one pass, in which nearly every logit costs a single comparison.
    fn keep_top_k(&mut self, logits: &[f32], history: &[u32]) {
        let SamplerOptions { temperature, top_k, repeat_penalty, repeat_window, .. } = self.options;
        let k = match top_k {
            _ if temperature == 0.0 => 1,
            0 => logits.len(),
            k => k.min(logits.len()),
        };
        let window = if repeat_penalty == 1.0 { 0 } else { repeat_window.min(history.len()) };
        let recent: HashSet<u32> = history[history.len() - window..].iter().copied().collect();

        let candidates = &mut self.candidates;
        candidates.clear();
        candidates.extend(recent.iter().filter_map(|&token| {
            let logit = *logits.get(token as usize).filter(|&&logit| logit > f32::NEG_INFINITY)?;
            Some(Candidate { token, logit: if logit > 0.0 { logit / repeat_penalty } else { logit * repeat_penalty } })
        }));
        // A set has no order, and a seed must give the same draws every time.
        candidates.sort_unstable_by(by_rank);

        let trim = |candidates: &mut Vec<Candidate>| {
            let least = candidates.select_nth_unstable_by(k - 1, by_rank).1.logit;
            candidates.truncate(k);
            least
        };
        let mut least = f32::NEG_INFINITY;
        for (token, &logit) in (0..).zip(logits) {
            if logit > least && !recent.contains(&token) {
                candidates.push(Candidate { token, logit });
                if candidates.len() >= 2 * k {
                    least = trim(candidates);
                }
            }
        }
        if candidates.len() > k {
            trim(candidates);
        }
    }
}

/// The place at which the running sum of weights reaches `goal`; the last one, if rounding keeps it short.
fn reach(candidates: &[Candidate], mut goal: f64, weight: impl Fn(&Candidate) -> f64) -> usize {
    let reached = candidates.iter().position(|candidate| {
        goal -= weight(candidate);
        goal <= 0.0
    });
    reached.unwrap_or(candidates.len() - 1)
}
