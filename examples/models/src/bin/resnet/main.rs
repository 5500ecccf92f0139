//! Names what a picture shows, with a ResNet such as `microsoft/resnet-50`.

#![forbid(unsafe_code)]

mod model;
mod picture;

use anyhow::{Context, Result};
use clap::Parser;
use std::io::{self, Write};
use std::{path::PathBuf, process::ExitCode, time::Instant};
use tensorite::Profile;
use tensorite_examples::{Compute, exit_code, read_json};

/// Prints the five likeliest labels of a picture
#[derive(Parser)]
#[command(name = "resnet")]
struct Arguments {
    /// A folder with config.json, preprocessor_config.json and model.safetensors
    model: PathBuf,
    /// A PNG or JPEG file
    picture: PathBuf,
    #[command(flatten)]
    compute: Compute,
    /// Runs the network this many more times, and reports how long each took
    #[arg(long, default_value_t = 0)]
    runs: usize,
    /// Prints where the last run's time went, to standard error
    #[arg(long)]
    steps: bool,
    /// Prints {"labels": [{"id", "label", "probability"}], "seconds": [..]}
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    exit_code(run(&Arguments::parse()))
}

fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { model, picture, .. } = arguments;
    let config = model::Config::read(model)?;
    let preprocessor: picture::Preprocessor = read_json(model, "preprocessor_config.json")?;
    let decoded = picture::read(picture).with_context(|| format!("cannot read {}", picture.display()))?;
    let pixels = preprocessor.apply(&decoded)?;

    let mut session = arguments.compute.session(arguments.steps)?;
    let mut network = model::Network::load(&mut session, model, &config, &pixels.shape())?;
    let likeliest = network.classify(&mut session, &pixels)?;
    let mut seconds = Vec::new();
    for _ in 0..arguments.runs {
        session.take_profile();
        let start = Instant::now();
        network.classify(&mut session, &pixels)?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    if arguments.steps {
        let mut profile = Profile::new();
        profile.record("the last run", &mut session);
        profile.measure_limits(&mut session);
        writeln!(io::stderr(), "{profile}")?;
    }

    let mut out = io::stdout().lock();
    if arguments.json {
        let entry = |&(id, share)| serde_json::json!({"id": id, "label": config.label(id), "probability": share});
        let labels: Vec<_> = likeliest.iter().map(entry).collect();
        return Ok(writeln!(out, "{}", serde_json::json!({"labels": labels, "seconds": seconds}))?);
    }
    for (id, share) in likeliest {
        writeln!(out, "{:6.2}%  {}", 100.0 * share, config.label(id))?;
    }
    seconds.sort_by(f64::total_cmp);
    if let Some(median) = seconds.get(seconds.len() / 2) {
        writeln!(io::stderr(), "{:.1} ms, the median of {} runs", median * 1e3, seconds.len())?;
    }
    Ok(())
}
