//! The options that choose a reply's tokens.

use crate::Usage;
use anyhow::{Result, anyhow, ensure};
use tensorite_engine::Processor;
use tensorite_text::{Sampler, SamplerOptions};

#[derive(clap::Args)]
pub(crate) struct ModelSamplingArg {
    /// Pass over the model's own defaults for sampling
    #[arg(long)]
    no_model_sampling: bool,
}

impl ModelSamplingArg {
    /// The settings for whatever is not given.
    pub(crate) fn defaults(&self, model: Option<&Processor>) -> Result<SamplerOptions> {
        let own = model.filter(|_| !self.no_model_sampling).map(Processor::sampling).transpose();
        let hint = |error| anyhow!("{error}; --no-model-sampling passes over the model's own defaults");
        Ok(own.map_err(hint)?.unwrap_or_default())
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (each default is the model's own, if it has one)")]
pub(crate) struct SamplingArgs {
    /// Higher is more varied; 0 always takes the likeliest token [default: 0.8]
    #[arg(long, value_name = "T")]
    temp: Option<f32>,

    /// Keep this many of the likeliest tokens; 0 keeps all [default: 40]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,

    /// Keep the likeliest tokens up to this total probability; 1 keeps all [default: 0.95]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,

    /// Keep the tokens at least this likely, relative to the likeliest; 0 keeps all [default: 0.05]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,

    /// Above 1, makes recent tokens less likely [default: 1]
    #[arg(long, value_name = "X")]
    repeat_penalty: Option<f32>,

    /// How many tokens count as recent [default: 64]
    #[arg(long, value_name = "N")]
    repeat_last_n: Option<usize>,

    /// Taken from the logit of each token that the reply has used [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,

    /// Taken from it for each time that it was used [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,

    /// Added to a token's logit, as in 15043+1.5 or 15043-inf; may be given several times
    #[arg(long, value_name = "TOKEN+BIAS", value_parser = logit_bias)]
    logit_bias: Vec<(u32, f32)>,

    #[command(flatten)]
    model: ModelSamplingArg,

    /// Makes the reply repeatable [default: random]
    #[arg(short, long, value_name = "S")]
    seed: Option<u64>,
}

fn logit_bias(text: &str) -> Result<(u32, f32), &'static str> {
    let parts = text.find(['+', '-']).map(|sign| text.split_at(sign));
    let parsed = parts.and_then(|(token, bias)| token.parse().ok().zip(bias.parse().ok()));
    parsed.ok_or("a bias is a token's id, a sign and a number, such as 15043+1.5")
}

impl SamplingArgs {
    /// The flags hold, and then the defaults in a model's metadata.
    pub(crate) fn options(&self, model: Option<&Processor>) -> Result<SamplerOptions> {
        let mut options = self.model.defaults(model)?;
        options.temperature = self.temp.unwrap_or(options.temperature);
        options.top_k = self.top_k.unwrap_or(options.top_k);
        options.top_p = self.top_p.unwrap_or(options.top_p);
        options.min_p = self.min_p.unwrap_or(options.min_p);
        options.repeat_penalty = self.repeat_penalty.unwrap_or(options.repeat_penalty);
        options.repeat_window = self.repeat_last_n.unwrap_or(options.repeat_window);
        options.presence_penalty = self.presence_penalty.unwrap_or(options.presence_penalty);
        options.frequency_penalty = self.frequency_penalty.unwrap_or(options.frequency_penalty);
        options.logit_bias.extend(&self.logit_bias);
        options.seed = self.seed;
        let size = model.map_or(usize::MAX, |model| model.tokenizer().vocabulary_size());
        for &(token, _) in &self.logit_bias {
            ensure!(
                (token as usize) < size,
                Usage(format!("--logit-bias names token {token}, and the model has {size}"))
            );
        }
        Sampler::new(options.clone()).map(|_| options).map_err(|error| Usage(error.to_string()).into())
    }
}
