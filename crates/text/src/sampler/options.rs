//! How tokens are chosen, and the defaults that a model's file gives for it.

use tensorite_base::{Error, Result, ensure};
use tensorite_gguf::{FromValue, Metadata, Value};

/// Starts the keys that keep, as JSON, those of Transformers' ways to choose a token that GGUF has no key for.
pub const OTHER_SAMPLING: &str = "general.sampling.transformers.";

/// The key of [`SamplerOptions::banned`].
pub const BANNED_TOKENS: &str = "tokenizer.ggml.suppress_tokens";

/// One of the things that a sampler does to the logits before it draws.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SamplerStep {
    /// Applies [`SamplerOptions::repeat_penalty`], and then the presence and frequency penalties.
    Penalty,
    /// Applies [`SamplerOptions::top_k`].
    TopK,
    /// Applies [`SamplerOptions::top_p`].
    TopP,
    /// Applies [`SamplerOptions::min_p`].
    MinP,
    /// Applies [`SamplerOptions::temperature`].
    Temperature,
}

use SamplerStep::{MinP, Penalty, Temperature, TopK, TopP};

const STEPS: [SamplerStep; 5] = [Penalty, TopK, TopP, MinP, Temperature];

/// How tokens are chosen. The defaults are llama.cpp's; [`from_gguf`](Self::from_gguf) gives a model's own.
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
    /// Is taken from the logit of each token that the reply already has.
    pub presence_penalty: f32,
    /// Is taken from a token's logit for each time that the reply has it.
    pub frequency_penalty: f32,
    /// Tokens, and what is added to their logits before any step. Minus infinity bans a token.
    pub logit_bias: Vec<(u32, f32)>,
    /// Tokens that are never chosen. They take no place in top-k, and no share in top-p.
    pub banned: Vec<u32>,
    /// Each step once. By default the penalty applies first, then top-k, top-p and min-p, and the temperature last.
    pub order: Vec<SamplerStep>,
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
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            banned: Vec::new(),
            order: STEPS.into(),
            seed: None,
        }
    }
}

impl SamplerOptions {
    /// The defaults, with a model's banned tokens and its `general.sampling.*` keys, as llama.cpp reads those.
    ///
    /// A model that asks for Mirostat, XTC, the infill sampler, or one of Transformers' other ways to choose a token, such
    /// as beams, is refused, with the key's name.
    pub fn from_gguf(metadata: &Metadata) -> Result<Self> {
        if let Some((key, value)) = metadata.iter().find(|(key, _)| key.starts_with(OTHER_SAMPLING)) {
            let value = <&str>::from_value(value).unwrap_or_default();
            return Err(Error::unsupported(format!("{key:.80} is {value:.80}, which is not supported")));
        }
        let mut options = Self::default();
        let banned = metadata.optional::<&[i32]>(BANNED_TOKENS)?.unwrap_or_default();
        options.banned = banned.iter().filter_map(|&token| token.try_into().ok()).collect();
        let key = |name: &str| format!("general.sampling.{name}");
        // llama.cpp reads a number from any value's spelling, and passes over one that spells none.
        let number = |name| match metadata.get(&key(name))? {
            Value::String(text) => text.trim().parse::<f32>().ok(),
            value => value.to_string().parse().ok(),
        };
        let lacks = |name, what| Error::unsupported(format!("{} asks for {what}, which is not supported", key(name)));

        // Values beyond a range mean what its end means, and a negative window is the whole history.
        options.temperature = number("temp").map_or(options.temperature, |value| value.clamp(0.0, f32::MAX));
        options.top_k = number("top_k").map_or(options.top_k, |value| value as usize);
        options.top_p = number("top_p").map_or(options.top_p, |value| value.clamp(0.0, 1.0));
        options.min_p = number("min_p").map_or(options.min_p, |value| value.clamp(0.0, 1.0));
        options.repeat_penalty = number("penalty_repeat").unwrap_or(options.repeat_penalty);
        let window = number("penalty_last_n").map(|value| if value < 0.0 { usize::MAX } else { value as usize });
        options.repeat_window = window.unwrap_or(options.repeat_window);

        let sequence = metadata.optional::<&str>(&key("sequence"))?.filter(|sequence| !sequence.is_empty());
        let names = sequence.map(|sequence| sequence.to_lowercase().replace(['_', '-', ' '], ""));
        let is_named = |name| names.as_ref().map(|names| names.split(';').any(|own| own == name));
        if number("mirostat").is_some_and(|version| version != 0.0) {
            return Err(lacks("mirostat", "Mirostat"));
        }
        // No two tokens can both pass a threshold above a half.
        let excludes = number("xtc_probability") > Some(0.0) && number("xtc_threshold") <= Some(0.5);
        if excludes && is_named("xtc") != Some(false) {
            return Err(lacks("xtc_probability", "XTC"));
        }
        if is_named("infill") == Some(true) {
            return Err(lacks("sequence", "the infill sampler"));
        }
        names.inspect(|names| options.follow(names));
        options.check().map_err(|error| error.context("general.sampling"))?;
        Ok(options)
    }

    /// Takes the order of llama.cpp's names. Its other samplers do nothing without settings that no key gives.
    fn follow(&mut self, names: &str) {
        self.order = Vec::from_iter(names.split(';').filter_map(|name| match name {
            "penalties" => Some(Penalty),
            "topk" => Some(TopK),
            "topp" | "nucleus" => Some(TopP),
            "minp" => Some(MinP),
            "temperature" | "temp" => Some(Temperature),
            _ => None,
        }));
        // A step that is left out is turned off but kept, so that a caller who sets its value gets it.
        for (place, step) in STEPS.into_iter().enumerate() {
            if !self.order.contains(&step) {
                let before = self.order.iter().rposition(|own| STEPS[..place].contains(own));
                self.order.insert(before.map_or(0, |before| before + 1), step);
                match step {
                    Penalty => self.repeat_penalty = 1.0,
                    TopK => self.top_k = 0,
                    TopP => self.top_p = 1.0,
                    MinP => self.min_p = 0.0,
                    Temperature => self.temperature = 1.0,
                }
            }
        }
    }

    pub(super) fn penalizes(&self) -> bool {
        self.repeat_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    /// The tokens that the repetition penalty applies to.
    pub(super) fn recent<'a>(&self, history: &'a [u32]) -> &'a [u32] {
        if self.repeat_penalty == 1.0 { &[] } else { &history[history.len().saturating_sub(self.repeat_window)..] }
    }

    /// Those that the other two count.
    pub(super) fn counted<'a>(&self, reply: &'a [u32]) -> &'a [u32] {
        if self.presence_penalty == 0.0 && self.frequency_penalty == 0.0 { &[] } else { reply }
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { temperature, top_p, min_p, repeat_penalty, ref order, .. } = *self;
        ensure!((0.0..=f32::MAX).contains(&temperature), "the temperature must be 0 or more, not {temperature}");
        ensure!((0.0..=1.0).contains(&top_p), "top-p must be from 0 to 1, not {top_p}");
        ensure!((0.0..=1.0).contains(&min_p), "min-p must be from 0 to 1, not {min_p}");
        ensure!(
            repeat_penalty > 0.0 && repeat_penalty.is_finite(),
            "the repetition penalty must be more than 0, not {repeat_penalty}"
        );
        for (name, penalty) in [("presence", self.presence_penalty), ("frequency", self.frequency_penalty)] {
            ensure!(penalty.is_finite(), "the {name} penalty must be finite, not {penalty}");
        }
        for &(token, bias) in &self.logit_bias {
            ensure!(
                bias.is_finite() || bias < 0.0,
                "the logit bias of token {token} must be finite or -inf, not {bias}"
            );
        }
        for step in STEPS {
            let count = order.iter().filter(|&&own| own == step).count();
            ensure!(count == 1, "the sequence of steps must have {step:?} once, not {count} times");
        }
        Ok(())
    }
}
