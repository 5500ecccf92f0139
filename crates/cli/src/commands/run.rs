//! `tensorite run`: answers a prompt, or chats.

use crate::{
    Usage,
    compute::{ComputeArgs, Sequence},
    generate::{Generator, USUAL_LENGTH, USUAL_REPLY},
    locate::ModelArg,
    progress::note,
    prompt,
};
use anyhow::{Context, Result, anyhow, ensure};
use std::{
    io::{self, IsTerminal},
    path::PathBuf,
};
use tensorite::gguf::Metadata;
use tensorite_models::Config;
use tensorite_text::{ChatTemplate, Message, Sampler, SamplerOptions, Tokenizer};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    pub(super) model: ModelArg,

    /// The prompt; piped input follows it [default: chat, a line of input for each turn]
    #[arg(short, long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Option<String>,

    /// Read the prompt from a file; piped input follows it
    #[arg(short, long, group = "input")]
    file: Option<PathBuf>,

    /// Instructions that come before the conversation
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", allow_hyphen_values = true)]
    system: Option<String>,

    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,

    /// The most tokens in a reply; -1 for no limit
    #[arg(short = 'n', long, value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i64).range(-1..))]
    predict: i64,

    /// The most tokens in the context; 0 for the model's trained length [default: it grows to that as needed]
    #[arg(short, long, value_name = "N")]
    ctx_size: Option<usize>,

    #[command(flatten)]
    pub(super) compute: ComputeArgs,

    #[command(flatten)]
    sampling: SamplingArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (each default is the model's own, if it has one)")]
struct SamplingArgs {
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

    /// Pass over the model's own defaults
    #[arg(long)]
    no_model_sampling: bool,

    /// Makes the reply repeatable [default: random]
    #[arg(short, long, value_name = "S")]
    seed: Option<u64>,
}

impl SamplingArgs {
    /// The flags hold, and then the defaults in a model's metadata.
    fn sampler(&self, model: Option<&Metadata>) -> Result<Sampler> {
        let own = model.filter(|_| !self.no_model_sampling).map(SamplerOptions::from_gguf).transpose();
        let hint = |error| anyhow!("{error}; --no-model-sampling passes over the model's own defaults");
        let mut options = own.map_err(hint)?.unwrap_or_default();
        options.temperature = self.temp.unwrap_or(options.temperature);
        options.top_k = self.top_k.unwrap_or(options.top_k);
        options.top_p = self.top_p.unwrap_or(options.top_p);
        options.min_p = self.min_p.unwrap_or(options.min_p);
        options.repeat_penalty = self.repeat_penalty.unwrap_or(options.repeat_penalty);
        options.repeat_window = self.repeat_last_n.unwrap_or(options.repeat_window);
        options.seed = self.seed;
        Sampler::new(options).map_err(|error| Usage(error.to_string()).into())
    }
}

pub(crate) fn run(args: Args) -> Result<()> {
    // What can be wrong with the arguments is found before a download or a load.
    let (_, (compute, profile)) = (args.sampling.sampler(None)?, args.compute.prepare()?);
    let is_job = compute.ranks().is_some();
    let prompt = match (&args.file, args.prompt.as_deref()) {
        (Some(file), _) => Some(prompt::from_file(file, is_job)?),
        (None, None) if !args.raw => None,
        (None, typed) => Some(prompt::with_piped(typed.unwrap_or_default(), is_job)?),
    };
    let lacks_text = args.raw && prompt.as_deref() == Some("") && args.prompt.is_none() && args.file.is_none();
    ensure!(!lacks_text, Usage("--raw needs a text to continue: give --prompt or --file, or pipe one in".into()));
    if let Some(file) = args.file.as_ref().filter(|_| !args.raw) {
        ensure!(prompt.as_deref() != Some(""), "the prompt in {} is empty", file.display());
    }

    let open = || args.model.open();
    let gguf = open()?;
    let sampler = args.sampling.sampler(Some(gguf.metadata()))?;
    let trained = Config::from_gguf(&gguf)?.trained_context;
    let tokenizer = Tokenizer::from_gguf(gguf.metadata())?;
    let template = if args.raw { None } else { ChatTemplate::from_gguf(gguf.metadata())? };

    // The prompt's length decides the context's, and so how many layers fit on a device.
    let mut messages = Vec::from_iter(args.system.as_deref().map(Message::system));
    let tokens = match (&template, prompt.as_deref()) {
        (Some(_), None) => Vec::new(),
        (Some(template), Some(prompt)) => {
            messages.push(Message::user(prompt));
            template.encode(&tokenizer, &messages)?
        }
        (None, prompt) => {
            let piped = if prompt.is_none() { prompt::with_piped("", is_job)? } else { String::new() };
            let prompt = prompt.or(Some(&*piped).filter(|piped| !piped.is_empty()));
            let prompt = prompt.context("the model has no chat template: give it a text to continue, with -p or -f")?;
            ensure!(messages.is_empty(), "the model has no chat template, so --system has no place");
            if !args.raw {
                note("The model has no chat template, so it continues the prompt.");
            }
            tokenizer.encode_prompt(prompt)?
        }
    };
    let longest = args.ctx_size.filter(|&length| length > 0).unwrap_or(trained);
    if longest > trained {
        note(format_args!("The model was trained for {trained} tokens, and may lose its way beyond them."));
    }
    let limit = usize::try_from(args.predict).ok();
    let needed = tokens.len().saturating_add(limit.unwrap_or(USUAL_REPLY).min(USUAL_REPLY));
    let length = if args.ctx_size.is_some() { longest } else { needed.max(USUAL_LENGTH).min(longest) };
    let sequence = Sequence::new(compute, (gguf, &open), length, longest)?;
    let mut generator = Generator { tokenizer: &tokenizer, sampler, sequence, profile, limit };
    match &template {
        Some(template) if prompt.is_none() => chat(&mut generator, template, messages)?,
        _ => drop(generator.reply(&tokens, template.is_some())?),
    }
    prompt::refuse_late_input()?;
    let Generator { mut sequence, profile, .. } = generator;
    let used = sequence.compute.used.clone();
    let limits = profile.limits(sequence.context().session(), &used);
    profile.finish(&limits)
}

fn chat(generator: &mut Generator, template: &ChatTemplate, mut messages: Vec<Message>) -> Result<()> {
    let (interactive, first_turn) = (io::stdin().is_terminal(), messages.len());
    if interactive {
        note("Type a message and press Enter. A line that ends in \\ goes on. Ctrl-D ends the chat.");
    }
    let mut input = prompt::chat_input(interactive)?;
    while let Some(text) = prompt::read_message(&mut input, interactive)? {
        messages.push(Message::user(text));
        let mut kept = messages.clone();
        let mut prompt = template.encode(generator.tokenizer, &kept)?;
        while !generator.leaves_room(prompt.len()) && kept.len() > first_turn + 1 {
            // What follows a gap must be read again, so half of the exchanges go at once.
            let exchanges = (kept.len() - first_turn) / 2;
            kept.drain(first_turn..first_turn + 2 * exchanges.div_ceil(2));
            prompt = template.encode(generator.tokenizer, &kept)?;
        }
        if interactive && let Err(error) = generator.check(prompt.len()) {
            note(error);
            messages.pop();
            continue;
        }
        if kept.len() < messages.len() {
            let (length, dropped) = (generator.sequence.longest, messages.len() - kept.len());
            note(format_args!(
                "The context of {length} tokens is nearly full: forgetting the {dropped} oldest messages."
            ));
        }
        messages = kept;
        messages.push(Message::assistant(generator.reply(&prompt, true)?));
    }
    Ok(())
}
