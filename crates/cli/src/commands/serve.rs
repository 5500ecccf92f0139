//! `tensorite serve`: a model over HTTP.

use crate::{
    Usage,
    compute::{Compute, ComputeArgs, SpeculationArgs, first_length, longest_context},
    encoding,
    files::read_template,
    locate::{ModelArg, Needs},
    progress::note,
    sampling::ModelSamplingArg,
};
use anyhow::{Context, Result, ensure};
use std::net::{SocketAddr, ToSocketAddrs};
use std::{env, num::NonZeroUsize, path::PathBuf, time::Duration};
use tensorite::gguf::Gguf;
use tensorite_engine::{Hooks, Processor};
use tensorite_models::{Config, Encoder, EncoderConfig};
use tensorite_server::{Access, Options, Served, Server};
use tensorite_text::{ChatTemplate, Tokenizer};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,

    /// The model's name in replies [default: that of its file or repository]
    #[arg(long, value_name = "NAME")]
    alias: Option<String>,

    /// The most requests that are computed at once
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..))]
    parallel: u16,

    /// The most requests that wait for their turn; others get status 429
    #[arg(long, value_name = "N", default_value_t = 512)]
    queue: u16,

    /// The most tokens in a prompt and its reply; 0 for the model's trained length [default: that length]
    #[arg(short, long, value_name = "N")]
    ctx_size: Option<usize>,

    /// The most tokens that are computed at once
    #[arg(short, long, value_name = "N")]
    batch: Option<NonZeroUsize>,

    /// Serve a decoder's embeddings, and not its text
    #[arg(long)]
    embeddings: bool,

    /// Ask the model to reason or not to, unless a request says [default: as its template does]
    #[arg(long, value_name = "on|off", value_parser = ["on", "off"], hide_possible_values = true)]
    think: Option<String>,

    /// A Jinja template to use in place of the model's
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,

    #[command(flatten)]
    sampling: ModelSamplingArg,

    #[command(flatten)]
    compute: ComputeArgs,

    #[command(flatten)]
    speculation: SpeculationArgs,

    #[command(flatten)]
    network: NetworkArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The network")]
struct NetworkArgs {
    /// The address to listen on. One that other machines can reach needs --api-key or --open
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    host: String,

    /// The port to listen on; 0 takes a free one
    #[arg(long, value_name = "N", default_value_t = 8080)]
    port: u16,

    /// Requests must bring this key [default: TENSORITE_API_KEY, which other users cannot see]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,

    /// Let anyone who can reach the address use the model, with no key
    #[arg(long, conflicts_with = "api_key")]
    open: bool,

    /// Another name by which clients reach the server, as through a proxy; may be given several times
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,

    /// A site whose pages may call the server, such as http://localhost:3000; may be given several times
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,

    /// Drop a client that takes longer to send a request, or to take more of a reply
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
}

impl NetworkArgs {
    fn access(&self) -> Result<(SocketAddr, Access)> {
        let host = self.host.trim_matches(['[', ']']);
        let found = Vec::from_iter((host, self.port).to_socket_addrs().with_context(|| format!("--host {host}"))?);
        let address = found.iter().find(|own| own.is_ipv4()).or(found.first()).context("--host has no address")?;
        let key = self.api_key.clone().or_else(|| env::var("TENSORITE_API_KEY").ok());
        ensure!(
            address.ip().is_loopback() || key.is_some() || self.open,
            Usage(format!("other machines can reach {host}: give --api-key KEY, or --open to let anyone in"))
        );
        let hosts = [&self.allow_host[..], &[host.into()]].concat();
        let access = Access::new(address.ip(), key, hosts, &self.allow_origin);
        Ok((*address, access.map_err(|error| Usage(error.to_string()))?))
    }
}

pub(crate) fn run(args: Args) -> Result<()> {
    // What can be wrong with the arguments, or with the port, is found before a download or a load.
    args.compute.common.refuse_watching("a server has no end to report at")?;
    let ((mut compute, _), (address, access)) = (args.compute.prepare()?, args.network.access()?);
    let template = read_template(args.chat_template.as_deref())?;
    let server = Server::bind(address).with_context(|| format!("cannot listen on {address}"))?;

    let gguf = args.model.open_for(Needs::Whole)?;
    let served = match args.embeddings || EncoderConfig::is_meant(gguf.metadata()) {
        true => encoder(&args, &compute, &gguf)?,
        false => generator(&args, &mut compute, gguf, template)?,
    };
    let name = args.alias.clone().unwrap_or_else(|| name(&args.model));
    let (places, timeout) = (usize::from(args.parallel) + usize::from(args.queue), args.network.timeout.into());
    let options = Options { name: name.clone(), access, places, timeout: Duration::from_secs(timeout) };
    let server = server.listen(served, options).with_context(|| format!("cannot listen on {address}"))?;
    let mut signals = server.signals()?;
    note(format_args!("Serving {name} at http://{}", server.address()));
    let is_whole = server.run(async || {
        if signals.next().await == 1 {
            note("Finishing the requests that have begun. Another signal ends them at once.");
        }
    });
    ensure!(is_whole, "stopped before every request was answered");
    Ok(())
}

/// Clients are not told where the model's file is.
fn name(model: &ModelArg) -> String {
    let path = model.as_typed();
    let repository = path.to_str().and_then(|name| name.strip_prefix("hf:")).map(String::from);
    repository.unwrap_or_else(|| path.file_name().unwrap_or("model".as_ref()).to_string_lossy().replace(".gguf", ""))
}

fn generator(args: &Args, compute: &mut Compute, gguf: Gguf, template: Option<ChatTemplate>) -> Result<Served> {
    let has_vocabulary = gguf.metadata().get("tokenizer.ggml.tokens").is_some();
    let processor = has_vocabulary.then(|| Processor::from_gguf(gguf.metadata())).transpose()?;
    ensure!(has_vocabulary || template.is_none(), "the model has no vocabulary, so --chat-template has no effect");
    let processor = processor.map(|own| template.into_iter().fold(own, Processor::with_template));
    match processor.as_ref().map(Processor::template) {
        None => note("The model has no vocabulary, so it only continues token ids, at /v1/completions."),
        Some(Ok(None)) => note("The model has no chat template, so it only continues texts, at /v1/completions."),
        Some(Err(error)) => note(format_args!("Chats will fail until --chat-template replaces the model's: {error}")),
        Some(Ok(Some(_))) => {}
    }
    let sampling = args.sampling.defaults(processor.as_ref())?;

    let trained = Config::from_gguf(&gguf)?.trained_context;
    let longest = longest_context(args.ctx_size, trained);
    let length = first_length(args.ctx_size, 0, longest);
    compute.set_batch(args.batch);
    compute.sequences = Some(args.parallel.into());
    let engine =
        compute.engine((&args.model, gguf, processor), &args.speculation, [length, longest], Hooks::default())?;
    Ok(Served::Generator { engine, sampling, thinks: args.think.as_ref().map(|think| think == "on") })
}

fn encoder(args: &Args, compute: &Compute, gguf: &Gguf) -> Result<Served> {
    for (flag, is_given) in [("--think", args.think.is_some()), ("--chat-template", args.chat_template.is_some())] {
        ensure!(!is_given, Usage(format!("the model is an encoder, which takes no {flag}")));
    }
    let (device, mut options) = compute.for_encoder()?;
    options.batch = args.batch;
    let longest = encoding::limit(&EncoderConfig::from_gguf(gguf)?, args.ctx_size.filter(|&length| length > 0))?;
    let tokenizer = Tokenizer::from_gguf(gguf.metadata())?.into();
    Ok(Served::Encoder { encoder: Encoder::load(gguf, device, &options)?.into(), tokenizer, longest })
}
