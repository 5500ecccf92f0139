//! What `embed` and `rerank` share: their flags, the encoder, and the lines of a text.

use crate::{
    Usage,
    compute::{DeviceArgs, encoder_options},
    locate::{ModelArg, Needs},
    profile::Profile,
    progress::{Bar, note},
};
use anyhow::{Result, ensure};
use std::{num::NonZeroUsize, time::Instant};
use tensorite::{Device, Registry};
use tensorite_models::{Encoder, EncoderConfig, Pooling};
use tensorite_text::Tokenizer;

/// Lines are computed this many tokens at a time: enough that most find others of their length.
const WINDOW: usize = 1 << 17;

#[derive(clap::Args)]
pub(crate) struct EncoderArgs {
    /// Cut each sequence to this many tokens [default: as the model's authors do]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(3..))]
    ctx_size: Option<u32>,

    /// The most tokens that are computed at once [default: 512 on a CPU, 8192 elsewhere]
    #[arg(short, long, value_name = "N")]
    batch: Option<NonZeroUsize>,

    #[command(flatten)]
    compute: DeviceArgs,
}

/// A loaded encoder, and what is to be reported of its work.
pub(crate) struct Encoding {
    encoder: Encoder,
    tokenizer: Tokenizer,
    /// The most tokens in a sequence.
    limit: usize,
    /// The numbers of the lines that lost their ends.
    cut: Vec<usize>,
    device: Device,
    profile: Profile,
}

/// A line as the encoder takes it.
pub(crate) struct Encoded<T> {
    pub(crate) input: T,
    pub(crate) tokens: usize,
    pub(crate) is_cut: bool,
}

impl Encoding {
    pub(crate) fn new(model: &ModelArg, needs: Needs, args: &EncoderArgs, pooling: Option<Pooling>) -> Result<Self> {
        // What can be wrong with the arguments is found before a download or a load.
        let registry = Registry::new();
        let devices = args.compute.devices(&registry)?;
        let (mut options, profile) = (encoder_options(&registry, &devices), Profile::new(&args.compute)?);
        (options.batch, options.pooling) = (args.batch, pooling);
        (options.stream.threads, options.stream.profile) = (args.compute.threads, profile.is_on());

        let gguf = model.open_for(needs)?;
        EncoderConfig::check_use(gguf.metadata(), Some(&gguf), needs == Needs::Scores)?;
        let limit = limit(&EncoderConfig::from_gguf(&gguf)?, args.ctx_size.map(|it| it as usize))?;
        if pooling.is_none() && !EncoderConfig::is_meant(gguf.metadata()) {
            note(format_args!("The model names no pooling, so the last token's vector is used (--pooling chooses)."));
        }
        let tokenizer = Tokenizer::from_gguf(gguf.metadata())?;
        let mut encoder = Encoder::load(&gguf, &devices[0], &options)?;
        encoder.session().set_verify(args.compute.verify);
        Ok(Self { encoder, tokenizer, limit, cut: Vec::new(), device: devices[0].clone(), profile })
    }

    pub(crate) fn config(&self) -> &EncoderConfig {
        self.encoder.config()
    }

    /// Encodes the lines, computes them a window at a time, and hands over each window's values.
    pub(crate) fn run<T>(
        &mut self,
        (verb, text): (&str, &str),
        mut encode: impl FnMut(&Tokenizer, &str, usize) -> tensorite::Result<Encoded<T>>,
        compute: impl Fn(&mut Encoder, &[T]) -> tensorite::Result<Vec<f32>>,
        mut take: impl FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        let mut lines = lines(text);
        let (count, started, mut done, mut tokens) = (lines.clone().count(), Instant::now(), 0, 0);
        let bar = Bar::count(format_args!("{verb} {count} line{}", if count == 1 { "" } else { "s" }));
        while done < count {
            bar.set(done as u64, count as u64);
            let (mut window, full) = (Vec::new(), tokens + WINDOW);
            while tokens < full
                && let Some(line) = lines.next()
            {
                let encoded = encode(&self.tokenizer, line, self.limit)?;
                let number = done + window.len() + 1;
                ensure!(
                    encoded.tokens > 0,
                    "line {number} is empty, and this model adds no token that could stand for it"
                );
                self.cut.extend(encoded.is_cut.then_some(number));
                tokens += encoded.tokens;
                window.push(encoded.input);
            }
            let values = compute(&mut self.encoder, &window)?;
            if let Some(at) = values.iter().position(|value| !value.is_finite()) {
                let line = done + at / (values.len() / window.len()) + 1;
                anyhow::bail!("the model gave line {line} a result that is not finite");
            }
            take(&values)?;
            done += window.len();
        }
        tracing::debug!("embedded {tokens} tokens in {:.3?}", started.elapsed());
        Ok(())
    }

    /// Says which lines were cut, with `beside` after the limit, and writes the profile.
    pub(crate) fn finish(self, beside: &str) -> Result<()> {
        let Self { mut encoder, limit, cut, device, mut profile, .. } = self;
        let positions = encoder.config().positions;
        let hint = if limit < positions { format!(" (-c allows up to {positions})") } else { String::new() };
        match cut[..] {
            [] => {}
            [only] => note(format_args!("Line {only} was cut to {limit} tokens{beside}{hint}.")),
            [first, ..] => {
                let count = cut.len();
                note(format_args!(
                    "{count} lines were cut to {limit} tokens{beside}{hint}; the first is line {first}."
                ));
            }
        }
        profile.record("the lines", encoder.session());
        let limits = profile.limits(encoder.session(), &[device]);
        profile.finish(&limits)
    }
}

/// The most tokens in a line, given `-c`.
pub(crate) fn limit(config: &EncoderConfig, asked: Option<usize>) -> Result<usize> {
    let (limit, positions) = (asked.unwrap_or(config.truncation), config.positions);
    ensure!(limit <= positions, Usage(format!("-c is {limit}, and the model reads at most {positions} tokens")));
    Ok(limit)
}

/// A line ends at LF, CR LF or CR, as when Python reads the file to pair its lines with the rows.
pub(crate) fn lines(text: &str) -> impl Iterator<Item = &str> + Clone {
    let lines = text.split_inclusive('\n');
    lines.flat_map(|line| line.strip_suffix("\r\n").or(line.strip_suffix(['\n', '\r'])).unwrap_or(line).split('\r'))
}
