//! `tensorite run`: answers a prompt, or chats.

use crate::{
    Usage,
    compute::{ComputeArgs, SpeculationArgs, first_length, longest_context},
    files::{read_prose, read_template},
    locate::ModelArg,
    printer,
    progress::note,
    prompt,
};
use anyhow::{Context, Result, anyhow, ensure};
use std::{
    io::{self, IsTerminal},
    path::PathBuf,
};
use tensorite::Session;
use tensorite_engine::{Engine, Moment, Processor, Prompt, Request};
use tensorite_models::Config;
use tensorite_text::{Chat, Grammar, Message, Sampler, SamplerOptions, StopStrings};

/// The room that is sought for a reply before it begins.
const USUAL_REPLY: usize = 1024;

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

    /// Ask the model to reason before it answers, or not to [default: as its template does]
    #[arg(long, value_name = "on|off", value_parser = ["on", "off"], hide_possible_values = true, conflicts_with = "raw")]
    think: Option<String>,

    /// A Jinja template to use in place of the model's
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    chat_template: Option<PathBuf>,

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
    speculation: SpeculationArgs,

    #[command(flatten)]
    form: FormArgs,

    #[command(flatten)]
    sampling: SamplingArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The form of a reply")]
struct FormArgs {
    /// End the answer before this text; may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,

    /// Hold the answer to a JSON schema, given as a file or as the JSON itself
    #[arg(long, value_name = "FILE_OR_JSON", group = "form")]
    json_schema: Option<PathBuf>,

    /// Hold the answer to a regular expression
    #[arg(long, value_name = "EXPRESSION", group = "form", allow_hyphen_values = true)]
    regex: Option<String>,

    /// Hold the answer to a grammar in Lark's syntax
    #[arg(long, value_name = "FILE", group = "form")]
    grammar: Option<PathBuf>,
}

impl Args {
    /// The most tokens in a reply.
    fn limit(&self) -> Option<usize> {
        usize::try_from(self.predict).ok()
    }

    fn turn(&self, messages: &[Message]) -> Prompt {
        let mut chat = Chat::from(messages);
        self.think.iter().for_each(|think| chat.set_thinking(think == "on"));
        Prompt::Chat(chat)
    }
}

impl FormArgs {
    fn grammar(&self) -> Result<Option<Grammar>> {
        let is_json = |text: &&str| text.trim_start().starts_with('{');
        let grammar = match (&self.json_schema, &self.regex, &self.grammar) {
            (Some(given), ..) => match given.to_str().filter(is_json) {
                Some(schema) => Grammar::json_schema(schema),
                None => Grammar::json_schema(&read_prose(given, None)?),
            },
            (_, Some(expression), _) => Grammar::regex(expression),
            (.., Some(file)) => Grammar::lark(&read_prose(file, None)?),
            _ => return Ok(None),
        };
        Ok(Some(grammar?))
    }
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

    /// Taken from the logit of each token that the reply has used [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,

    /// Taken from it for each time that it was used [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,

    /// Added to a token's logit, as in 15043+1.5 or 15043-inf; may be given several times
    #[arg(long, value_name = "TOKEN+BIAS", value_parser = logit_bias)]
    logit_bias: Vec<(u32, f32)>,

    /// Pass over the model's own defaults
    #[arg(long)]
    no_model_sampling: bool,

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
    fn options(&self, model: Option<&Processor>) -> Result<SamplerOptions> {
        let own = model.filter(|_| !self.no_model_sampling).map(Processor::sampling).transpose();
        let hint = |error| anyhow!("{error}; --no-model-sampling passes over the model's own defaults");
        let mut options = own.map_err(hint)?.unwrap_or_default();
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

pub(crate) fn run(args: Args) -> Result<()> {
    // What can be wrong with the arguments is found before a download or a load.
    let (_, (mut compute, profile)) = (args.sampling.options(None)?, args.compute.prepare()?);
    StopStrings::new(&args.form.stop).map_err(|error| Usage(error.to_string()))?;
    let grammar = args.form.grammar()?;
    let template = read_template(args.chat_template.as_deref())?;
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

    let gguf = args.model.open()?;
    let trained = Config::from_gguf(&gguf)?.trained_context;
    let processor = template.into_iter().fold(Processor::from_gguf(gguf.metadata())?, Processor::with_template);
    let sampling = args.sampling.options(Some(&processor))?;
    let template = if args.raw { None } else { processor.template()? };

    let mut messages = Vec::from_iter(args.system.as_deref().map(Message::system));
    let only_prompt = match (template, prompt.as_deref()) {
        (Some(_), None) => None,
        (Some(_), Some(prompt)) => {
            messages.push(Message::user(prompt));
            Some(args.turn(&messages))
        }
        (None, prompt) => {
            let piped = if prompt.is_none() { prompt::with_piped("", is_job)? } else { String::new() };
            let prompt = prompt.or(Some(&*piped).filter(|piped| !piped.is_empty()));
            let prompt = prompt.context("the model has no chat template: give it a text to continue, with -p or -f")?;
            ensure!(messages.is_empty(), "the model has no chat template, so --system has no place");
            ensure!(args.think.is_none(), "the model has no chat template, so --think has no effect");
            if !args.raw {
                note("The model has no chat template, so it continues the prompt.");
            }
            Some(Prompt::Text(prompt.into()))
        }
    };
    let longest = longest_context(args.ctx_size, trained);
    let limit = args.limit();
    // The prompt's length decides the cache's, and so how many layers fit on a device.
    let tokens = only_prompt.as_ref().map_or(Ok(0), |prompt| check(&processor.encode(prompt)?, longest))?;
    let needed = tokens.saturating_add(limit.unwrap_or(USUAL_REPLY).min(USUAL_REPLY));
    let length = first_length(args.ctx_size, needed, longest);
    let hooks = profile.hooks(|moment| Some(if moment == Moment::Prompt { "the prompt" } else { "generation" }.into()));
    let engine = compute.engine((&args.model, gguf, processor), &args.speculation, [length, longest], hooks)?;

    let request = |prompt| {
        let mut request = Request::new(prompt);
        (request.sampling, request.max_tokens) = (Some(sampling.clone()), limit);
        (request.stop, request.grammar) = (args.form.stop.clone(), grammar.clone());
        request
    };
    let reply = |prompt| printer::print(engine.submit(request(prompt))?, engine.longest());
    match only_prompt {
        Some(prompt) => drop(reply(prompt)?),
        None => chat(&args, &engine, messages, reply)?,
    }
    drop(engine);
    prompt::refuse_late_input()?;
    let session = profile.is_on().then(|| Session::with_devices(&compute.used, compute.stream())).transpose()?;
    let limits = session.map(|mut session| profile.limits(&mut session, &compute.used));
    profile.finish(&limits.unwrap_or_default())
}

/// The length of a prompt, or why it cannot be read.
fn check(prompt: &[u32], longest: usize) -> Result<usize> {
    tracing::debug!("the prompt is {prompt:?}");
    let len = prompt.len();
    ensure!(len > 0, "the prompt is empty");
    ensure!(len <= longest, "the prompt has {len} tokens, but the context holds {longest}: shorten it, or raise -c");
    Ok(len)
}

fn chat(
    args: &Args,
    engine: &Engine,
    mut messages: Vec<Message>,
    reply: impl Fn(Prompt) -> Result<String>,
) -> Result<()> {
    let (processor, longest) = (engine.processor().expect("it was given one"), engine.longest());
    let encode = |messages: &[Message]| processor.encode(&args.turn(messages));
    let leaves_room = |prompt: usize| prompt + args.limit().unwrap_or(USUAL_REPLY).min(longest / 4) <= longest;
    let (interactive, first_turn) = (io::stdin().is_terminal(), messages.len());
    if interactive {
        note("Type a message and press Enter. A line that ends in \\ goes on. Ctrl-D ends the chat.");
    }
    let mut input = prompt::chat_input(interactive)?;
    while let Some(text) = prompt::read_message(&mut input, interactive)? {
        messages.push(Message::user(text));
        let mut kept = messages.clone();
        let mut prompt = encode(&kept)?;
        while !leaves_room(prompt.len()) && kept.len() > first_turn + 1 {
            // What follows a gap must be read again, so half of the exchanges go at once.
            let exchanges = (kept.len() - first_turn) / 2;
            kept.drain(first_turn..first_turn + 2 * exchanges.div_ceil(2));
            prompt = encode(&kept)?;
        }
        if let Err(error) = check(&prompt, longest) {
            ensure!(interactive, error);
            note(error);
            messages.pop();
            continue;
        }
        if kept.len() < messages.len() {
            let dropped = messages.len() - kept.len();
            note(format_args!(
                "The context of {longest} tokens is nearly full: forgetting the {dropped} oldest messages."
            ));
        }
        messages = kept;
        let answer = reply(args.turn(&messages))?;
        messages.push(Message::assistant(answer));
    }
    Ok(())
}
