//! How well a model predicts a text, and how far it is from another, by llama.cpp's method so that figures compare.

use crate::{Context, Logits, check_logits};
use tensorite::{Error, Result, ensure};

/// How many tokens' logits are held at once. With a large vocabulary, each token's are half a megabyte.
const SCORED_AT_ONCE: usize = 256;

/// A mean over the tokens of a text.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Estimate {
    /// The figure.
    pub value: f64,
    /// Its standard error.
    pub error: f64,
}

impl Estimate {
    fn of(values: &[f64]) -> Self {
        let count = values.len() as f64;
        let value = values.iter().sum::<f64>() / count;
        let variance = values.iter().map(|own| (own - value).powi(2)).sum::<f64>() / count;
        Self { value, error: (variance / (count - 1.0).max(1.0)).sqrt() }
    }

    fn perplexity(losses: &[f64]) -> Result<Self> {
        ensure!(!losses.is_empty(), "no token has been scored");
        let Self { value, error } = Self::of(losses);
        let too_large = || Error::malformed("the perplexity is too large for a number: the model may be damaged");
        value.exp().is_finite().then(|| Self { value: value.exp(), error: value.exp() * error }).ok_or_else(too_large)
    }
}

/// How a model's predictions differ from those of a reference, such as the one that it was quantized from.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Comparison {
    /// The reference's own.
    pub perplexity: Estimate,
    /// The KL divergence of the model's probabilities from the reference's, in nats.
    pub divergence: Estimate,
    /// The share of the positions at which both have the same likeliest token.
    pub same_top: Estimate,
}

/// Scores a text, chunk by chunk.
///
/// ```no_run
/// use tensorite::{Registry, gguf::Gguf};
/// use tensorite_models::{Context, ContextOptions, Model, Quality};
/// # let tokens = [0; 1024];
///
/// let model = Model::load(&Gguf::open("model.gguf")?, &Registry::new().best()?)?;
/// let (mut context, mut quality) = (Context::new(&model, &ContextOptions::default())?, Quality::default());
/// tokens.chunks_exact(512).try_for_each(|chunk| quality.add(chunk, &mut context, None))?;
/// println!("{}", quality.perplexity()?.value);
/// # Ok::<(), tensorite::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Quality {
    losses: Vec<f64>,
    /// For the tokens that had a reference: its loss, the divergence, and 1 if the likeliest tokens agree.
    compared: [Vec<f64>; 3],
}

impl Quality {
    /// Empties the contexts, and has them read a chunk. Only its second half is scored, so that every prediction has some
    /// text to go on.
    pub fn add(&mut self, chunk: &[u32], context: &mut Context, mut reference: Option<&mut Context>) -> Result<()> {
        let (vocabulary, half) = (context.model().config().vocabulary, chunk.len() / 2);
        ensure!(chunk.len() >= 3, "a chunk of {} tokens has none to score", chunk.len());
        context.model().config().check_tokens(chunk)?;
        let other = reference.as_ref().map_or(vocabulary, |own| own.model().config().vocabulary);
        ensure!(other == vocabulary, "the model has {vocabulary} tokens, and its reference has {other}");
        for context in [Some(&mut *context), reference.as_deref_mut()].into_iter().flatten() {
            context.truncate(0);
            context.feed(&chunk[..half], Logits::None)?;
        }
        let (inputs, targets) = (&chunk[half..chunk.len() - 1], &chunk[half + 1..]);
        for (inputs, targets) in inputs.chunks(SCORED_AT_ONCE).zip(targets.chunks(SCORED_AT_ONCE)) {
            let rows = predict(context, inputs)?;
            self.losses.extend(rows.iter().zip(targets).map(|(row, &target)| -row.log_probability(target as usize)));
            let Some(reference) = reference.as_deref_mut() else { continue };
            let exact = predict(reference, inputs).map_err(|error| error.context("the reference"))?;
            for ((row, exact), &target) in rows.iter().zip(exact).zip(targets) {
                let figures = [
                    -exact.log_probability(target as usize),
                    row.divergence_from(&exact),
                    (row.top == exact.top).into(),
                ];
                self.compared.iter_mut().zip(figures).for_each(|(all, figure)| all.push(figure));
            }
        }
        Ok(())
    }

    /// How many tokens have been scored.
    pub fn tokens(&self) -> usize {
        self.losses.len()
    }

    /// That of those tokens.
    pub fn perplexity(&self) -> Result<Estimate> {
        Estimate::perplexity(&self.losses)
    }

    /// None if no chunk had a reference.
    pub fn comparison(&self) -> Result<Option<Comparison>> {
        let [losses, divergences, agreements] = &self.compared;
        let perplexity = (!losses.is_empty()).then(|| Estimate::perplexity(losses)).transpose()?;
        let (divergence, same_top) = (Estimate::of(divergences), Estimate::of(agreements));
        Ok(perplexity.map(|perplexity| Comparison { perplexity, divergence, same_top }))
    }
}

/// The distribution of one position's next token.
struct Row<'a> {
    logits: &'a [f32],
    top: usize,
    /// The logarithm of the sum of the logits' exponentials.
    log_total: f64,
}

fn predict<'a>(context: &'a mut Context, inputs: &[u32]) -> Result<Vec<Row<'a>>> {
    let logits = context.feed(inputs, Logits::All)?;
    check_logits(logits)?;
    Ok(logits.chunks(logits.len() / inputs.len()).map(Row::new).collect())
}

impl<'a> Row<'a> {
    fn new(logits: &'a [f32]) -> Self {
        let most = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let total: f64 = logits.iter().map(|logit| f64::from((logit - most).exp())).sum();
        let top = logits.iter().position(|&logit| logit == most).expect("they are finite");
        Self { logits, top, log_total: f64::from(most) + total.ln() }
    }

    fn log_probability(&self, token: usize) -> f64 {
        f64::from(self.logits[token]) - self.log_total
    }

    fn divergence_from(&self, exact: &Self) -> f64 {
        let term = |token| {
            let own = exact.log_probability(token);
            f64::from((own as f32).exp()) * (own - self.log_probability(token))
        };
        (0..self.logits.len()).map(term).sum()
    }
}
