//! Chooses the next token from a model's logits.

mod log_probabilities;
mod logits;
mod noise;
mod options;
mod shortlist;

pub use log_probabilities::LogProbabilities;
pub use options::{BANNED_TOKENS, OTHER_SAMPLING, SamplerOptions, SamplerStep};

use logits::{Logits, Scale};
use noise::Noise;
use std::mem;
use tensorite_base::{Error, Result, ensure};

/// Draws tokens, in time that is linear in the vocabulary.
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
    seed: u64,
    /// The calls of [`sample`](Self::sample) so far.
    draws: usize,
}

impl Sampler {
    /// A sampler, or an error that names the option that is out of range.
    pub fn new(options: SamplerOptions) -> Result<Self> {
        options.check()?;
        Ok(Self { seed: options.seed.unwrap_or_else(|| fastrand::u64(..)), options, draws: 0 })
    }

    /// The options that it was made with.
    pub fn options(&self) -> &SamplerOptions {
        &self.options
    }

    /// The token to follow `history`. A logit of NaN or minus infinity is never chosen; it is an error if all are.
    ///
    /// Each call draws anew. The presence and frequency penalties count all of `history`.
    pub fn sample(&mut self, logits: &[f32], history: &[u32]) -> Result<u32> {
        self.draws += 1;
        self.choose(Logits::new(logits, None), history, history, self.draws).ok_or_else(no_token)
    }

    /// As [`sample`](Self::sample), but the draw is a function of the seed and of the position, `history.len()`.
    ///
    /// So a reply repeats however it is batched, and a draft is checked exactly by sampling each of its positions and
    /// comparing. The first `prompt` tokens of `history` are free of the presence and frequency penalties. With
    /// `allowed`, token `t` can be chosen only if bit `t % 32` of word `t / 32` is set.
    pub fn sample_at(&self, logits: &[f32], history: &[u32], prompt: usize, allowed: Option<&[u32]>) -> Result<u32> {
        ensure!(prompt <= history.len(), "a history of {} tokens has no prompt of {prompt}", history.len());
        self.choose(Logits::new(logits, allowed), history, &history[prompt..], history.len()).ok_or_else(no_token)
    }

    fn choose(&self, mut logits: Logits<'_>, history: &[u32], reply: &[u32], position: usize) -> Option<u32> {
        use SamplerStep::{MinP, Penalty, Temperature, TopK, TopP};
        let options = &self.options;
        let biased = Vec::from_iter(options.logit_bias.iter().map(|bias| bias.0));
        logits.change(&biased, |index, logit, _| logit + options.logit_bias[index].1);
        logits.change(&options.banned, |_, _, _| f32::NEG_INFINITY);

        let (mut temperature, mut will_penalize) = (1.0, options.penalizes());
        for step in &options.order {
            if *step == Penalty && mem::take(&mut will_penalize) {
                self.penalize(&mut logits, history, reply);
                continue;
            }
            let best = logits.best()?;
            let token = logits.known(best)?;
            // No step drops the likeliest token, so only a penalty can change a greedy choice.
            if best.logit().is_infinite() || options.temperature == 0.0 && (!will_penalize || *step == Temperature) {
                return Some(token);
            }
            let scale = Scale { best: best.logit(), temperature };
            match step {
                TopK if options.top_k > 0 => logits.keep_likeliest(options.top_k),
                TopP if options.top_p < 1.0 => logits.keep_share(options.top_p, scale),
                MinP if options.min_p > 0.0 => logits.keep_from(scale.logit(options.min_p.ln())),
                Temperature => temperature = options.temperature,
                Penalty | TopK | TopP | MinP => {}
            }
        }
        logits.draw(logits.best()?, temperature, Noise::new(self.seed, position))
    }

    fn penalize(&self, logits: &mut Logits<'_>, history: &[u32], reply: &[u32]) {
        let SamplerOptions { repeat_penalty, repeat_window, presence_penalty, frequency_penalty, .. } = self.options;
        if repeat_penalty != 1.0 {
            logits.change(&history[history.len().saturating_sub(repeat_window)..], |_, logit, is_new| match is_new {
                true if logit > 0.0 => logit / repeat_penalty,
                true => logit * repeat_penalty,
                false => logit,
            });
        }
        if presence_penalty != 0.0 || frequency_penalty != 0.0 {
            let once = |is_new| if is_new { presence_penalty } else { 0.0 };
            logits.change(reply, |_, logit, is_new| logit - frequency_penalty - once(is_new));
        }
    }
}

fn no_token() -> Error {
    let cause = "every logit is NaN or minus infinity, or its token is banned; the model may be damaged";
    Error::invalid(format!("no token can be chosen: {cause}"))
}
