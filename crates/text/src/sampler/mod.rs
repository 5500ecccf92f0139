//! Chooses the next token from a model's logits.

mod changes;
mod log_probabilities;
mod options;

#[doc(hidden)]
pub use changes::{Change, Changes};
pub use log_probabilities::LogProbabilities;
pub use options::{BANNED_TOKENS, OTHER_SAMPLING, SamplerOptions, SamplerStep};

use SamplerStep::{MinP, Penalty, Temperature, TopK, TopP};
use std::ops::Range;
use tensorite_base::sampling::{Draw, Logits, Noise};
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
        self.choose(Logits::new(logits, None), history, history, self.draws).ok_or_else(Self::no_token)
    }

    /// As [`sample`](Self::sample), but the draw is a function of the seed and of the position, `history.len()`.
    ///
    /// So a reply repeats however it is batched, and a draft is checked exactly by sampling each of its positions and
    /// comparing. The first `prompt` tokens of `history` are free of the presence and frequency penalties. With
    /// `allowed`, token `t` can be chosen only if bit `t % 32` of word `t / 32` is set.
    pub fn sample_at(&self, logits: &[f32], history: &[u32], prompt: usize, allowed: Option<&[u32]>) -> Result<u32> {
        ensure!(prompt <= history.len(), "a history of {} tokens has no prompt of {prompt}", history.len());
        self.choose(Logits::new(logits, allowed), history, &history[prompt..], history.len()).ok_or_else(Self::no_token)
    }

    /// What is left of [`sample_at`](Self::sample_at) once the [`Changes`] are made. None if a cut comes before those.
    #[doc(hidden)]
    pub fn draw_at(&self, position: usize) -> Option<Draw> {
        let is_cut = |before: Draw| before.top_k > 0 || before.top_p < 1.0 || before.depth.is_finite();
        let is_late = self.penalty_place().is_some_and(|place| is_cut(self.draw(0..place, position)));
        (!is_late).then(|| self.draw(0..self.options.order.len(), position))
    }

    /// The error for a row in which no token is left.
    #[doc(hidden)]
    pub fn no_token() -> Error {
        let cause = "every logit is NaN or minus infinity, or its token is banned; the model may be damaged";
        Error::invalid(format!("no token can be chosen: {cause}"))
    }

    /// Where the penalties come among the steps, unless there are none, or a temperature of 0 has chosen by then.
    fn penalty_place(&self) -> Option<usize> {
        let SamplerOptions { order, temperature, .. } = &self.options;
        let place = order.iter().position(|&step| step == Penalty).filter(|_| self.options.penalizes())?;
        (*temperature > 0.0 || !order[..place].contains(&Temperature)).then_some(place)
    }

    /// A draw with the cuts among these steps.
    fn draw(&self, steps: Range<usize>, position: usize) -> Draw {
        let (options, mut draw, mut temperature, mut leads) = (&self.options, Draw::GREEDY, 1.0, true);
        (draw.temperature, draw.noise) = (options.temperature, Noise::new(self.seed, position));
        for (place, step) in options.order.iter().enumerate() {
            match step {
                Temperature => temperature = options.temperature,
                _ if !steps.contains(&place) => {}
                TopK => (draw.top_k, draw.top_k_leads) = (options.top_k.try_into().unwrap_or(0), leads),
                TopP if options.top_p < 1.0 => {
                    (draw.top_p, draw.top_p_temperature, leads) = (options.top_p, temperature, false);
                }
                MinP if options.min_p > 0.0 => {
                    (draw.depth, draw.depth_leads) = (-options.min_p.ln() * temperature, leads);
                }
                Penalty | TopP | MinP => {}
            }
        }
        draw
    }

    fn choose(&self, mut logits: Logits<'_>, history: &[u32], reply: &[u32], position: usize) -> Option<u32> {
        let options @ &SamplerOptions { repeat_penalty, presence_penalty, frequency_penalty, .. } = &self.options;
        let biased = Vec::from_iter(options.logit_bias.iter().map(|bias| bias.0));
        logits.change(&biased, |index, logit, _| logit + options.logit_bias[index].1);
        logits.change(&options.banned, |_, _, _| f32::NEG_INFINITY);
        if let Some(place) = self.penalty_place() {
            self.draw(0..place, position).cut(&mut logits);
            logits.change(options.recent(history), |_, logit, is_new| match is_new {
                true if logit > 0.0 => logit / repeat_penalty,
                true => logit * repeat_penalty,
                false => logit,
            });
            let once = |is_new| if is_new { presence_penalty } else { 0.0 };
            logits.change(options.counted(reply), |_, logit, is_new| logit - frequency_penalty - once(is_new));
        }
        self.draw(self.penalty_place().unwrap_or(0)..options.order.len(), position).choose(logits)
    }
}
