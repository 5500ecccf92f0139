//! Writes down speech, with a Whisper model such as `openai/whisper-tiny`.

#![forbid(unsafe_code)]

mod audio;
mod mel;
mod model;
mod search;
mod vocabulary;

use anyhow::{Context, Result};
use clap::Parser;
use std::io::{self, Write};
use std::{path::PathBuf, process::ExitCode};
use tensorite_examples::{Compute, exit_code, read_json};

/// Prints the words that are spoken in a recording
#[derive(Parser)]
#[command(name = "whisper")]
struct Arguments {
    /// A folder with config.json, generation_config.json, vocab.json and model.safetensors
    model: PathBuf,
    /// A WAV file
    recording: PathBuf,
    /// The spoken language, such as en or de [default: detected from the first 30 seconds]
    #[arg(long)]
    language: Option<String>,
    /// Translates into English
    #[arg(long)]
    translate: bool,
    #[command(flatten)]
    compute: Compute,
    /// Prints {"text", "tokens"}
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    exit_code(run(&Arguments::parse()))
}

fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { model, recording, .. } = arguments;
    let config = model::Config::read(model)?;
    let rules: search::Rules = read_json(model, "generation_config.json")?;
    let task = rules.task(config.vocab_size, arguments.language.as_deref(), arguments.translate)?;
    let vocabulary = vocabulary::Vocabulary::new(read_json(model, "vocab.json")?, rules.eos_token_id)?;
    let samples = audio::read(recording).with_context(|| format!("cannot read {}", recording.display()))?;
    let mut model = model::Model::load(arguments.compute.session(false)?, model, config)?;

    let (mut out, mut all) = (io::stdout().lock(), Vec::new());
    search::transcribe(&mut model, &rules, task, samples, |tokens| {
        all.extend_from_slice(tokens);
        if !arguments.json {
            writeln!(out, "{}", vocabulary.text(tokens).trim())?;
        }
        Ok(())
    })?;
    if arguments.json {
        writeln!(out, "{}", serde_json::json!({"text": vocabulary.text(&all).trim(), "tokens": all}))?;
    }
    Ok(())
}
