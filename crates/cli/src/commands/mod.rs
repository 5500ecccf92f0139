//! One module for each command, with its `Args` and a `run` function.

mod bench;
mod bench_sequences;
mod bench_training;
mod check;
mod convert;
mod devices;
mod embed;
mod finetune;
mod graph;
mod imatrix;
mod inspect;
mod list;
mod logits;
mod perplexity;
mod pull;
mod remove;
mod rerank;
mod run;
mod serve;
mod tokenize;

use crate::{compute::Sharing, progress::note};
use tensorite_models::Ranks;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Answer a prompt, or chat
    Run(run::Args),
    /// Serve a model over HTTP, with OpenAI's and Anthropic's APIs and a chat page
    Serve(serve::Args),
    /// Write a unit vector for each line of a text
    Embed(embed::Args),
    /// Score how well each line of a text answers a query
    Rerank(rerank::Args),
    /// Train a LoRA adapter on a text or on chats
    Finetune(finetune::Args),
    /// Download a model or bring it up to date, check it, and print its path
    Pull(pull::Args),
    /// List the models in the cache
    List(list::Args),
    /// Delete a model from the cache
    Remove(remove::Args),
    /// Measure how fast a model reads prompts and generates, or trains
    Bench(bench::Args),
    /// List the devices that can compute
    Devices(devices::Args),
    /// Show a GGUF file's metadata and tensors
    Inspect(inspect::Args),
    /// Convert a model to GGUF, and quantize it
    Convert(convert::Args),
    /// Measure which weights matter most on a text, for `convert --imatrix`
    Imatrix(imatrix::Args),
    /// Print a text's token ids
    Tokenize(tokenize::Args),
    /// Write the logits that follow each of some token ids
    Logits(logits::Args),
    /// Measure how well a model predicts a text
    Perplexity(perplexity::Args),
    /// Show the steps that a model runs, as a table or for Graphviz
    Graph(graph::Args),
    /// Check every op of a device against the reference
    Check(check::Args),
}

impl Command {
    /// Runs the command as one of several ranks, or alone. Only rank 0 gives results.
    pub(crate) fn run_among(mut self, ranks: Option<Ranks>) -> anyhow::Result<()> {
        let Some(ranks) = ranks else { return self.run() };
        // Ranks that expect different messages would wait for each other for ever.
        let agree = |work: &str| {
            crate::ranks::agree(&ranks, &[("version", env!("CARGO_PKG_VERSION").into()), ("command", work.into())])
        };
        match &mut self {
            Self::Run(run::Args { model, compute, .. })
            | Self::Bench(bench::Args { model, compute, train: false, .. }) => {
                agree("layers")?;
                compute.join(&ranks, Sharing::Layers);
                if ranks.own() > 0 {
                    return crate::ranks::serve(&ranks, model, compute);
                }
                self.run()?;
                Ok(ranks.dismiss()?)
            }
            Self::Finetune(finetune::Args { compute, .. }) => {
                agree("gradients")?;
                compute.join(&ranks, Sharing::Gradients);
                self.run()
            }
            _ if ranks.own() > 0 => agree("nothing"),
            _ => {
                agree("nothing")?;
                note(format_args!("This runs on rank 0 alone, and not on all {}.", ranks.count()));
                self.run()
            }
        }
    }

    fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Run(args) => run::run(args),
            Self::Serve(args) => serve::run(args),
            Self::Embed(args) => embed::run(args),
            Self::Rerank(args) => rerank::run(args),
            Self::Finetune(args) => finetune::run(args),
            Self::Pull(args) => pull::run(args),
            Self::List(args) => list::run(args),
            Self::Remove(args) => remove::run(args),
            Self::Bench(args) => bench::run(args),
            Self::Logits(args) => logits::run(args),
            Self::Perplexity(args) => perplexity::run(args),
            Self::Devices(args) => devices::run(args),
            Self::Inspect(args) => inspect::run(args),
            Self::Convert(args) => convert::run(args),
            Self::Imatrix(args) => imatrix::run(args),
            Self::Tokenize(args) => tokenize::run(args),
            Self::Graph(args) => graph::run(args),
            Self::Check(args) => check::run(args),
        }
    }
}
