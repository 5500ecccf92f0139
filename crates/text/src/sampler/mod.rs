//! Chooses the next token from a model's logits.

mod options;

pub use options::{BANNED_TOKENS, OTHER_SAMPLING, SamplerOptions, SamplerStep};

use std::{cmp::Ordering, collections::HashSet};
use tensorite_base::{Error, Result};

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
    pub fn new(mut options: SamplerOptions) -> Result<Self> {
        options.check()?;
        options.banned.sort_unstable();
        let random = options.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);
        Ok(Self { options, random, candidates: Vec::new() })
    }

    /// The token to follow `history`. A logit of NaN or minus infinity is never chosen; it is an error if all are.
    pub fn sample(&mut self, logits: &[f32], history: &[u32]) -> Result<u32> {
        use SamplerStep::{MinP, Penalty, Temperature, TopK, TopP};
        let Self { options, random, candidates } = self;
        let SamplerOptions { top_p, min_p, repeat_penalty, .. } = *options;
        let window = if repeat_penalty == 1.0 { 0 } else { options.repeat_window.min(history.len()) };
        let recent: HashSet<u32> = history[history.len() - window..].iter().copied().collect();
        let top_k = if options.top_k == 0 { logits.len() } else { options.top_k };

        // What may come first is done in the one pass over all logits.
        let (order, is_greedy) = (&options.order, options.temperature == 0.0);
        let before = |step| order.iter().take_while(move |&&own| own != step);
        let penalty_leads = recent.is_empty() || before(Penalty).all(|&step| step == Temperature && !is_greedy);
        let kept = match () {
            () if !penalty_leads => logits.len(),
            () if is_greedy => 1,
            () if before(TopK).any(|&step| step == TopP) => logits.len(),
            () => top_k,
        };
        let none = HashSet::new();
        keep_likeliest(candidates, logits, kept, if penalty_leads { &recent } else { &none }, options);
        if candidates.is_empty() {
            let cause = "every logit is NaN or minus infinity, or its token is banned; the model may be damaged";
            return Err(Error::invalid(format!("no token can be chosen: {cause}")));
        }

        let mut temperature = 1.0;
        let mut steps = order.iter();
        loop {
            let best = candidates.iter().copied().min_by(by_rank).expect("each step keeps the likeliest");
            if best.logit.is_infinite() || candidates.len() == 1 || temperature == 0.0 {
                return Ok(best.token);
            }
            let weight = move |candidate: &Candidate| f64::from(((candidate.logit - best.logit) / temperature).exp());
            let floor = move |share: f32| best.logit + share.min(1.0).ln() * temperature;
            match steps.next() {
                Some(Penalty) if !penalty_leads => {
                    let repeated = candidates.iter_mut().filter(|candidate| recent.contains(&candidate.token));
                    repeated.for_each(|candidate| candidate.logit = penalized(candidate.logit, repeat_penalty));
                }
                Some(TopK) if candidates.len() > top_k => _ = trim(candidates, top_k),
                Some(TopP) if top_p < 1.0 => {
                    let total: f64 = candidates.iter().map(weight).sum();
                    // Tokens under this share of the mean weight cannot add up to what top-p leaves out, so they need
                    // no sorting.
                    let least = floor((f64::from(1.0 - top_p) * total / candidates.len() as f64) as f32);
                    candidates.retain(|candidate| candidate.logit >= least);
                    candidates.sort_unstable_by(by_rank);
                    candidates.truncate(reach(candidates, f64::from(top_p) * total, weight) + 1);
                }
                Some(MinP) => {
                    let least = floor(min_p);
                    candidates.retain(|candidate| candidate.logit >= least);
                }
                Some(Temperature) => temperature = options.temperature,
                Some(Penalty | TopK | TopP) => {}
                None => {
                    let goal = (1.0 - random.f64()) * candidates.iter().map(weight).sum::<f64>();
                    return Ok(candidates[reach(candidates, goal, weight)].token);
                }
            }
        }
    }
}

fn penalized(logit: f32, penalty: f32) -> f32 {
    if logit > 0.0 { logit / penalty } else { logit * penalty }
}

/// Keeps the `k` likeliest, and gives the least of their logits.
fn trim(candidates: &mut Vec<Candidate>, k: usize) -> f32 {
    let least = candidates.select_nth_unstable_by(k - 1, by_rank).1.logit;
    candidates.truncate(k);
    least
}

/// Finds the `k` likeliest after the penalty, in one pass, in which nearly every logit costs a single comparison.
fn keep_likeliest(
    candidates: &mut Vec<Candidate>,
    logits: &[f32],
    k: usize,
    recent: &HashSet<u32>,
    options: &SamplerOptions,
) {
    let (is_allowed, penalty) = (|token: &u32| options.banned.binary_search(token).is_err(), options.repeat_penalty);
    candidates.clear();
    candidates.extend(recent.iter().copied().filter(is_allowed).filter_map(|token| {
        let logit = *logits.get(token as usize).filter(|&&logit| logit > f32::NEG_INFINITY)?;
        Some(Candidate { token, logit: penalized(logit, penalty) })
    }));
    // A set has no order, and a seed must give the same draws every time.
    candidates.sort_unstable_by(by_rank);

    let mut least = f32::NEG_INFINITY;
    for (token, &logit) in (0..).zip(logits) {
        if logit > least && !recent.contains(&token) && is_allowed(&token) {
            candidates.push(Candidate { token, logit });
            if candidates.len() / 2 >= k {
                least = trim(candidates, k);
            }
        }
    }
    if candidates.len() > k {
        trim(candidates, k);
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
