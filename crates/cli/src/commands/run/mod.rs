//! `tensorite run`: answers a prompt, or chats.

mod chat;
mod editor;
mod form;
mod interrupt;
mod printer;
mod prompt;

use crate::{
    Usage,
    compute::{ComputeArgs, SpeculationArgs, first_length, longest_context},
    files::read_template,
    locate::ModelArg,
    progress::note,
    sampling::SamplingArgs,
};
use anyhow::{Context, Result, anyhow, ensure};
use form::FormArgs;
use std::path::PathBuf;
use tensorite::Session;
use tensorite_engine::{Chat, Message, Moment, Processor, Prompt, Request, check_length};
use tensorite_models::Config;

/// The room that is sought for a reply before it begins.
const USUAL_REPLY: usize = 1024;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    pub(super) model: ModelArg,

    /// The prompt; piped input follows it [default: a chat]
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

impl Args {
    /// The text of `-p`, `-f` and a pipe, or none for a chat.
    fn given_prompt(&self, is_job: bool) -> Result<Option<String>> {
        let prompt = match (&self.file, self.prompt.as_deref()) {
            (Some(file), _) => prompt::from_file(file, is_job)?,
            (None, None) if !self.raw => return Ok(None),
            (None, typed) => prompt::with_piped(typed.unwrap_or_default(), is_job)?,
        };
        let lacks_text = prompt.is_empty() && self.prompt.is_none() && self.file.is_none();
        ensure!(!lacks_text, Usage("--raw needs a text to continue: give --prompt or --file, or pipe one in".into()));
        if let Some(file) = self.file.as_ref().filter(|_| !self.raw) {
            ensure!(!prompt.is_empty(), "the prompt in {} is empty", file.display());
        }
        Ok(Some(prompt))
    }

    /// What a model with no template continues.
    fn text_to_continue(&self, given: Option<String>, is_job: bool) -> Result<String> {
        let text = match given {
            Some(text) => text,
            None => Some(prompt::with_piped("", is_job)?)
                .filter(|piped| !piped.is_empty())
                .context("the model has no chat template: give it a text to continue, with -p or -f")?,
        };
        ensure!(self.system.is_none(), "the model has no chat template, so --system has no place");
        ensure!(self.think.is_none(), "the model has no chat template, so --think has no effect");
        if !self.raw {
            note("The model has no chat template, so it continues the prompt.");
        }
        Ok(text)
    }
}

/// Makes the requests that the flags describe.
struct Requests<'a> {
    args: &'a Args,
    /// All but the prompt.
    usual: Request,
}

impl Requests<'_> {
    /// The assistant's turn after the system message and these.
    fn turn(&self, messages: &[Message]) -> Prompt {
        let system = self.args.system.as_deref().map(Message::system);
        let mut chat = Chat::from(&[system.as_slice(), messages].concat()[..]);
        self.args.think.iter().for_each(|think| chat.set_thinking(think == "on"));
        Prompt::Chat(chat)
    }

    /// A request, and the length of its prompt.
    fn make(&self, processor: &Processor, prompt: Prompt) -> Result<(Request, usize)> {
        let mut request = self.usual.clone();
        request.prompt = prompt;
        let tokens = processor.lay_out(&mut request)?;
        tracing::debug!("the prompt is {tokens:?}");
        Ok((request, tokens.len()))
    }

    fn room_for_reply(&self) -> usize {
        self.usual.max_tokens.unwrap_or(USUAL_REPLY)
    }
}

fn refuse_too_long(tokens: usize, longest: usize) -> Result<()> {
    check_length(tokens, longest).map_err(|error| anyhow!("{error}: shorten it, or raise -c"))
}

pub(crate) fn run(args: Args) -> Result<()> {
    // What can be wrong with the arguments is found before a download or a load.
    let (_, (mut compute, profile)) = (args.sampling.options(None)?, args.compute.prepare()?);
    let (mut usual, template) = (args.form.request()?, read_template(args.chat_template.as_deref())?);
    let is_job = compute.ranks().is_some();
    let given = args.given_prompt(is_job)?;

    let gguf = args.model.open()?;
    let longest = longest_context(args.ctx_size, Config::from_gguf(&gguf)?.trained_context);
    let processor = template.into_iter().fold(Processor::from_gguf(gguf.metadata())?, Processor::with_template);
    usual.sampling = Some(args.sampling.options(Some(&processor))?);
    usual.max_tokens = usize::try_from(args.predict).ok();
    let requests = Requests { args: &args, usual };
    let prompt = match args.raw || processor.template()?.is_none() {
        true => Some(Prompt::Text(args.text_to_continue(given, is_job)?)),
        false => given.map(|text| requests.turn(&[Message::user(text)])),
    };
    // The prompt's length decides the cache's, and so how many layers fit on a device.
    let only = prompt.map(|prompt| requests.make(&processor, prompt)).transpose()?;
    let tokens = only.as_ref().map_or(0, |only| only.1);
    refuse_too_long(tokens, longest)?;
    let length = first_length(args.ctx_size, tokens + requests.room_for_reply().min(USUAL_REPLY), longest);
    let hooks = profile.hooks(|moment| Some(if moment == Moment::Prompt { "the prompt" } else { "generation" }.into()));
    let engine = compute.engine((&args.model, gguf, processor), &args.speculation, [length, longest], hooks)?;

    match only {
        Some((request, _)) => drop(printer::print(engine.submit(request)?, engine.longest())?),
        None => chat::run(&requests, &engine)?,
    }
    drop(engine);
    prompt::refuse_late_input()?;
    let session = profile.is_on().then(|| Session::with_devices(&compute.used, compute.stream())).transpose()?;
    let limits = session.map(|mut session| profile.limits(&mut session, &compute.used));
    profile.finish(&limits.unwrap_or_default())
}
