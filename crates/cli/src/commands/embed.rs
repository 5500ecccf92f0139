//! `tensorite embed`: a unit vector for each line of a text.

use crate::{
    Usage,
    compute::{DeviceArgs, encoder_options},
    files::{Output, read_text},
    locate::{ModelArg, Needs},
    npy,
    profile::Profile,
    progress::{Bar, note},
};
use anyhow::{Result, ensure};
use std::{num::NonZeroUsize, path::PathBuf, time::Instant};
use tensorite::Registry;
use tensorite_models::{Encoder, EncoderConfig, Pooling};
use tensorite_text::Tokenizer;

/// Lines are embedded and written this many tokens at a time: enough that most find others of their length.
const WINDOW: usize = 1 << 17;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,

    /// The texts, one on each line; - is standard input
    #[arg(short, long)]
    file: PathBuf,

    /// Where to write the float32 array [lines, width]
    #[arg(short, long, value_name = "OUT.npy")]
    output: PathBuf,

    /// Cut each line to this many tokens [default: as the model's authors do]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(3..))]
    ctx_size: Option<u32>,

    /// How the tokens' vectors become the line's [default: the model's own way]
    #[arg(long, value_name = "HOW", ignore_case = true)]
    pooling: Option<PoolingArg>,

    /// The most tokens that are computed at once [default: 512 on a CPU, 8192 elsewhere]
    #[arg(short, long, value_name = "N")]
    batch: Option<NonZeroUsize>,

    #[command(flatten)]
    compute: DeviceArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum PoolingArg {
    Mean,
    Cls,
}

pub(crate) fn run(args: Args) -> Result<()> {
    // What can be wrong with the arguments is found before a download or a load.
    let (text, output) = (read_text(&args.file)?, Output::new(&args.output)?);
    let registry = Registry::new();
    let devices = args.compute.devices(&registry)?;
    let (mut options, mut profile) = (encoder_options(&registry, &devices), Profile::new(&args.compute)?);
    options.batch = args.batch;
    (options.stream.threads, options.stream.profile) = (args.compute.threads, profile.is_on());
    options.pooling = args.pooling.map(|pooling| match pooling {
        PoolingArg::Mean => Pooling::Mean,
        PoolingArg::Cls => Pooling::Cls,
    });

    let gguf = args.model.open_for(Needs::Vectors)?;
    let config = EncoderConfig::from_gguf(&gguf)?;
    let (limit, EncoderConfig { positions, width, .. }) =
        (limit(&config, args.ctx_size.map(|it| it as usize))?, config);
    let tokenizer = Tokenizer::from_gguf(gguf.metadata())?;
    let mut encoder = Encoder::load(&gguf, &devices[0], &options)?;
    encoder.session().set_verify(args.compute.verify);

    let mut lines = lines(&text);
    let (count, started) = (lines.clone().count(), Instant::now());
    let (mut done, mut tokens, mut cut) = (0, 0, Vec::new());
    let bar = Bar::count(format_args!("Embedding {count} line{}", if count == 1 { "" } else { "s" }));
    output.stream(|out| {
        npy::write_header(out, count, width)?;
        while done < count {
            bar.set(done as u64, count as u64);
            let (mut window, full) = (Vec::new(), tokens + WINDOW);
            while tokens < full
                && let Some(line) = lines.next()
            {
                let sequence = tokenizer.encode_sequence(line, limit)?;
                cut.extend((sequence.dropped > 0).then_some(done + window.len() + 1));
                tokens += sequence.tokens.len();
                window.push(sequence.tokens);
            }
            let vectors = encoder.embed(&window)?;
            if let Some(at) = vectors.iter().position(|value| !value.is_finite()) {
                anyhow::bail!("the model gave line {} a vector that is not finite", done + at / width + 1);
            }
            npy::write_values(out, &vectors)?;
            done += window.len();
        }
        Ok(())
    })?;
    drop(bar);
    tracing::debug!("embedded {tokens} tokens in {:.3?}", started.elapsed());

    let hint = if limit < positions { format!(" (-c allows up to {positions})") } else { String::new() };
    match cut[..] {
        [] => {}
        [only] => note(format_args!("Line {only} was cut to {limit} tokens{hint}.")),
        [first, ..] => {
            note(format_args!("{} lines were cut to {limit} tokens{hint}; the first is line {first}.", cut.len()))
        }
    }
    profile.record("the lines", encoder.session());
    let limits = profile.limits(encoder.session(), &devices[..1]);
    profile.finish(&limits)
}

/// The most tokens in a line, given `-c`.
pub(super) fn limit(config: &EncoderConfig, asked: Option<usize>) -> Result<usize> {
    let (limit, positions) = (asked.unwrap_or(config.truncation), config.positions);
    ensure!(limit <= positions, Usage(format!("-c is {limit}, and the model reads at most {positions} tokens")));
    Ok(limit)
}

/// A line ends at LF, CR LF or CR, as when Python reads the file to pair its lines with the rows.
fn lines(text: &str) -> impl Iterator<Item = &str> + Clone {
    let lines = text.split_inclusive('\n');
    lines.flat_map(|line| line.strip_suffix("\r\n").or(line.strip_suffix(['\n', '\r'])).unwrap_or(line).split('\r'))
}
