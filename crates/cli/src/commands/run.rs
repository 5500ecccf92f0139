//! `tensorite run`: answers a prompt, or chats.

use crate::{
    compute::ComputeArgs,
    files::read_prose,
    generate::{Generator, USUAL_LENGTH, USUAL_REPLY},
    locate::ModelArg,
    progress::note,
};
use anyhow::{Context, Result, ensure};
use std::{
    io::{self, BufRead, IsTerminal, Write},
    path::PathBuf,
};
use tensorite_models::{Config, Logits};
use tensorite_text::{ChatTemplate, Message, Sampler, SamplerOptions, Tokenizer};

/// Linux's terminals silently drop the bytes of a line beyond these.
const TERMINAL_LINE: usize = 4095;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    pub(super) model: ModelArg,

    /// The prompt [default: chat, a line of input for each turn]
    #[arg(short, long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Option<String>,

    /// Read the prompt from a UTF-8 file
    #[arg(short, long, group = "input")]
    file: Option<PathBuf>,

    /// Instructions that come before the conversation
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", allow_hyphen_values = true)]
    system: Option<String>,

    /// Continue the prompt as it is, without the chat template
    #[arg(long, requires = "input")]
    raw: bool,

    /// The most tokens in a reply; -1 for no limit
    #[arg(short = 'n', long, value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i64).range(-1..))]
    predict: i64,

    /// The most tokens in the context; 0 for the model's trained length [default: 4096, or what the prompt needs]
    #[arg(short, long, value_name = "N")]
    ctx_size: Option<usize>,

    #[command(flatten)]
    pub(super) compute: ComputeArgs,

    #[command(flatten)]
    sampling: SamplingArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
struct SamplingArgs {
    /// Higher is more varied; 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = SamplerOptions::default().temperature)]
    temp: f32,

    /// Keep this many of the likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K", default_value_t = SamplerOptions::default().top_k)]
    top_k: usize,

    /// Keep the likeliest tokens up to this total probability; 1 keeps all
    #[arg(long, value_name = "P", default_value_t = SamplerOptions::default().top_p)]
    top_p: f32,

    /// Keep the tokens at least this likely, relative to the likeliest; 0 keeps all
    #[arg(long, value_name = "P", default_value_t = SamplerOptions::default().min_p)]
    min_p: f32,

    /// Above 1, makes recent tokens less likely
    #[arg(long, value_name = "X", default_value_t = SamplerOptions::default().repeat_penalty)]
    repeat_penalty: f32,

    /// How many tokens count as recent
    #[arg(long, value_name = "N", default_value_t = SamplerOptions::default().repeat_window)]
    repeat_last_n: usize,

    /// Makes the reply repeatable [default: random]
    #[arg(short, long, value_name = "S")]
    seed: Option<u64>,
}

impl SamplingArgs {
    fn sampler(&self) -> Result<Sampler> {
        let mut options = SamplerOptions::default();
        (options.temperature, options.seed) = (self.temp, self.seed);
        (options.top_k, options.top_p, options.min_p) = (self.top_k, self.top_p, self.min_p);
        (options.repeat_penalty, options.repeat_window) = (self.repeat_penalty, self.repeat_last_n);
        Sampler::new(options).map_err(|error| crate::Usage(error.to_string()).into())
    }
}

pub(crate) fn run(args: Args) -> Result<()> {
    // What can be wrong with the arguments is found before a download or a load.
    let (sampler, (mut compute, profile)) = (args.sampling.sampler()?, args.compute.prepare()?);
    let file = args.file.as_deref().map(|path| read_prose(path, None)).transpose()?;
    let prompt = args.prompt.as_deref().or(file.as_deref());

    let gguf = args.model.open()?;
    let trained = Config::from_gguf(&gguf)?.trained_context;
    let tokenizer = Tokenizer::from_gguf(gguf.metadata())?;
    let template = if args.raw { None } else { ChatTemplate::from_gguf(gguf.metadata())? };

    // The prompt's length decides the context's, and so how many layers fit on a device.
    let mut messages = Vec::from_iter(args.system.as_deref().map(Message::system));
    let tokens = match (&template, prompt) {
        (Some(_), None) => Vec::new(),
        (Some(template), Some(prompt)) => {
            messages.push(Message::user(prompt));
            template.encode(&tokenizer, &messages)?
        }
        (None, prompt) => {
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
    let needed = tokens.len().saturating_add(limit.unwrap_or(USUAL_REPLY));
    let length = if args.ctx_size.is_some() { longest } else { needed.max(USUAL_LENGTH).min(longest) };
    let model = compute.load(&gguf, length, Logits::Last)?;
    drop(gguf);

    let context = compute.context(&model, length)?;
    let mut generator =
        Generator { compute: &compute, tokenizer: &tokenizer, sampler, context, profile, longest, limit };
    match &template {
        Some(template) if prompt.is_none() => chat(&mut generator, template, messages)?,
        _ => drop(generator.reply(&tokens, template.is_some())?),
    }
    let limits = generator.profile.limits(generator.context.session(), &compute.used);
    generator.profile.finish(&limits)
}

fn chat(generator: &mut Generator, template: &ChatTemplate, mut messages: Vec<Message>) -> Result<()> {
    let (interactive, first_turn) = (io::stdin().is_terminal(), messages.len());
    if interactive {
        note("Type a message and press Enter. A line that ends in \\ goes on. Ctrl-D ends the chat.");
    }
    while let Some(text) = read_message(io::stdin().lock(), interactive)? {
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
            let (length, dropped) = (generator.longest, messages.len() - kept.len());
            note(format_args!(
                "The context of {length} tokens is nearly full: forgetting the {dropped} oldest messages."
            ));
        }
        messages = kept;
        messages.push(Message::assistant(generator.reply(&prompt, true)?));
    }
    Ok(())
}

/// The next message that is not blank, or none at the end of the input.
fn read_message(input: impl BufRead, interactive: bool) -> Result<Option<String>> {
    let (mut lines, mut message) = (input.lines(), String::new());
    loop {
        if interactive {
            write!(io::stderr(), "{}", if message.is_empty() { "\n> " } else { "  " })?;
        }
        let line = match lines.next() {
            // A terminal that erases half of a character should not cost the whole conversation.
            Some(Err(error)) if interactive && error.kind() == io::ErrorKind::InvalidData => {
                note("That line is not UTF-8; type it again.");
                continue;
            }
            Some(Ok(line)) if interactive && line.len() == TERMINAL_LINE => {
                note(format_args!("The terminal cut that line at {TERMINAL_LINE} bytes: break it with \\, or use -f."));
                continue;
            }
            Some(line) => line.context("cannot read standard input")?,
            None => {
                if interactive {
                    note("");
                }
                return Ok(Some(message).filter(|message| !message.trim().is_empty()));
            }
        };
        match line.strip_suffix('\\') {
            Some(start) => message.extend([start, "\n"]),
            None if message.is_empty() && line.trim().is_empty() => {}
            None => return Ok(Some(message + &line)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_the_terminal_spoilt_is_asked_for_again() {
        let input = [&[b'x'; TERMINAL_LINE][..], b"\n\xC3\nhi\n"].concat();
        assert_eq!(read_message(&input[..], true).unwrap().unwrap(), "hi");
        assert_eq!(read_message(&input[..], false).unwrap().unwrap().len(), TERMINAL_LINE);
        assert!(read_message(&input[TERMINAL_LINE..], false).is_err());
    }
}
