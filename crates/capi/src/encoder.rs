//! `tensorite_encoder`: an encoder with its tokenizer.

use crate::arguments::{Items, Out, Room, Text, Versioned, choice, required};
use crate::device::DeviceHandle;
use crate::gguf::GgufHandle;
use crate::registry::RegistryHandle;
use crate::status::{Status, create, free, give, status};
use std::num::NonZeroUsize;
use tensorite::{DeviceKind, Result, ensure};
use tensorite_models::{Encoder, EncoderOptions, Pooling};
use tensorite_text::Tokenizer;

struct EncoderHandle {
    encoder: Encoder,
    tokenizer: Tokenizer,
    /// The most tokens in a sequence.
    limit: usize,
}

/// `tensorite_encoder_options`.
#[repr(C)]
struct Options<'a> {
    size: usize,
    device: Option<&'a DeviceHandle>,
    length: usize,
    batch: usize,
    threads: usize,
    pooling: i32,
}

type Texts<'a> = Items<'a, Option<Text<'a>>>;

fn each<T>(texts: Texts, count: usize, name: &str, encode: impl Fn(&str) -> Result<T>) -> Result<Vec<T>> {
    let one = |(index, text): (usize, &Option<Text>)| encode(required(*text, &format!("{name}[{index}]"))?.str()?);
    texts.take(count, name)?.iter().enumerate().map(one).collect()
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_encoder_load(
    registry: Option<&RegistryHandle>,
    gguf: Option<&GgufHandle>,
    given: Option<Versioned<Options>>,
    out: Out<Box<EncoderHandle>>,
) -> Status {
    create(out, "encoder", || {
        let (registry, gguf) = (&required(registry, "registry")?.registry, &required(gguf, "gguf")?.file);
        let (given, mut options) = (given.map(|given| given.get("options")).transpose()?, EncoderOptions::default());
        if let Some(given) = given {
            (options.batch, options.stream.threads) =
                (NonZeroUsize::new(given.batch), NonZeroUsize::new(given.threads));
            let poolings = [None, Some(Pooling::Mean), Some(Pooling::Cls), Some(Pooling::Last)];
            options.pooling = choice(&poolings, given.pooling, "pooling")?;
        }
        let device =
            given.and_then(|given| given.device).map_or_else(|| registry.best(), |it| Ok(it.device.clone()))?;
        let cpu = registry.devices().iter().find(|device| device.info().kind == DeviceKind::Cpu);
        options.fallbacks.extend(cpu.filter(|&cpu| *cpu != device).cloned());

        let encoder = Encoder::load(gguf, &device, &options)?;
        let (usual, positions) = (encoder.config().truncation, encoder.config().positions);
        let limit = given.map(|given| given.length).filter(|&length| length > 0).unwrap_or(usual);
        ensure!(limit <= positions, "the length is {limit}, and the model reads at most {positions} tokens");
        Ok(EncoderHandle { encoder, tokenizer: Tokenizer::from_gguf(gguf.metadata())?, limit })
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_encoder_free(handle: Option<Box<EncoderHandle>>) {
    free(handle);
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_encoder_width(handle: Option<&EncoderHandle>, width: Out<usize>) -> Status {
    give(width, "width", || {
        let config = required(handle, "encoder")?.encoder.config();
        Ok(if config.is_reranker { 0 } else { config.width })
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_encoder_embed(
    handle: Option<&mut EncoderHandle>,
    texts: Texts,
    count: usize,
    vectors: Room<f32>,
) -> Status {
    status(|| {
        let EncoderHandle { encoder, tokenizer, limit } = required(handle, "encoder")?;
        let sequences = each(texts, count, "texts", |text| Ok(tokenizer.encode_sequence(text, *limit)?.tokens))?;
        let values = encoder.embed(&sequences)?;
        vectors.take(values.len(), "vectors").map(|room| room.copy_from_slice(&values))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tensorite_encoder_rerank(
    handle: Option<&mut EncoderHandle>,
    query: Option<Text>,
    documents: Texts,
    count: usize,
    scores: Room<f32>,
) -> Status {
    status(|| {
        let (EncoderHandle { encoder, tokenizer, limit }, query) =
            (required(handle, "encoder")?, required(query, "query")?.str()?);
        let encode =
            |document: &str| tokenizer.encode_pair(query, document, *limit).map(|pair| (pair.tokens, pair.types));
        let values = encoder.score(&each(documents, count, "documents", encode)?)?;
        scores.take(count, "scores").map(|room| room.copy_from_slice(&values))
    })
}
