//! Qwen4-Exp. It is Qwen3.5 with hyper-connections in place of norms, an indexer before attention, and embeddings of
//! n-grams in one layer.

use super::{qwen2moe, qwen35};
use crate::blocks::ngrams::{MULTIPLIERS, OFFSETS, SIZES};
use crate::blocks::{Attention, Branch, Declare, DeltaNet, Norm, indexer::RATIOS};
use crate::{Builder, Change, Family, Folder, Need, Storage};
use serde_json::json;
use tensorite_base::{Result, RopeLayout, sampling::split_mix};

pub(super) const FAMILIES: &[Family] =
    &[Family { architecture: "qwen4exp", model_types: &["qwen4_exp", "qwen4_exp_text"], translate, describe }];

const NGRAM_LAYERS: &str = "ple.layers";
const LAST_CONNECTION: &str = "hyper_connection_mixer";

/// llama.cpp's limits. They also bound the search for primes.
const LONGEST_NGRAM: u32 = 8;
const MOST_NGRAM_HEADS: u32 = 64;

fn describe(model: &mut Builder<'_>) -> Result<()> {
    model.allow_draft_layers()?;
    model.streams()?;
    (model.norms, model.model.output_norm) = (Change::PlusOne, Norm("", LAST_CONNECTION));
    let (rope, is_recurrent) = (model.rope(RopeLayout::Halves)?, qwen35::recurrent_layers(model)?);
    let with_ngrams = model.keys.numbers(NGRAM_LAYERS)?.unwrap_or_default();
    match with_ngrams[..] {
        [] => {}
        [layer] if is_recurrent.get(layer as usize) == Some(&true) => model.ngram_table(layer as usize)?,
        _ => return Err(model.keys.unsupported(NGRAM_LAYERS, "only one layer, with a delta net, may take n-grams")),
    }
    model.layers(|model, layer| {
        let ngrams = with_ngrams.contains(&(layer as u64)).then(|| model.ngram_branch());
        Ok(ngrams.into_iter().chain(branches(model, rope, is_recurrent[layer])?).collect())
    })?;
    let drafts = model.converted_drafts();
    for layer in drafts.clone() {
        model.within(layer, format!("mtp.layers.{}.", layer - drafts.start), |model| branches(model, rope, false))?;
        model.within(layer, "mtp.".into(), draft_inputs);
    }
    Ok(())
}

fn branches(model: &mut Builder<'_>, rope: Option<usize>, is_recurrent: bool) -> Result<[Branch; 2]> {
    let mixer = match is_recurrent {
        true => DeltaNet { has_sigmoid_gate: true, ..model.delta_net(true)? }.declare(model),
        false => Attention { indexer: model.indexer(rope)?, ..qwen35::attention(model, rope)? }.declare(model),
    };
    let (mixer, experts) =
        (model.connected("hc_attn", "attn_hyper_connection", mixer), qwen2moe::experts(model, true)?);
    Ok([mixer, model.connected("hc_ffn", "mlp_hyper_connection", experts)])
}

fn draft_inputs(model: &mut Builder<'_>) {
    let width = model.model.width;
    let halves = model.origin("fc_{}.weight", &[width, width]).stored(Storage::SideBySide(["embedding", "hidden"]));
    model.declare("nextn.eh_proj.weight", &[width, 2 * width], Need::Required, [halves]);
    model.norm(Norm("nextn.enorm", "pre_fc_norm_embedding"), width);
    model.stream_norm("nextn.hnorm", "pre_fc_norm_hidden");
    model.stream_gates("nextn.hc_head", LAST_CONNECTION);
}

fn translate(folder: &mut Folder<'_>) -> Result<()> {
    // Its class has none of these settings.
    ["decoder_sparse_step", "mlp_only_layers"].into_iter().for_each(|key| folder.json.remove(key));
    folder.sizes(json!({
        "max_position_embeddings": 32_768, "head_dim": 256, "norm_topk_prob": true, "hc_count": 4, "hc_lowrank": 320,
        "ple_conv_kernel_size": 4, "ngram_size": 3, "heads_per_ngram": 8, "ngram_vocab_size_base": 20_000_000,
    }))?;
    if folder.json.optional("output_gate_type")? != Some("sigmoid") {
        return Err(folder.json.unsupported("output_gate_type", "GGUF implies sigmoid"));
    }
    if let Some(types) = folder.json.optional::<Vec<String>>("layer_types")? {
        folder.json.replace("layer_types", Vec::from_iter(types.iter().map(|name| name.replace("indexed_", "full_"))));
    }
    qwen35::hybrid(folder, "attn_hyper_connection.hc_norm")?;
    folder.only_number("indexer_kv_heads", 1.0)?;
    folder.copy_sizes(&[
        ("hyper_connection.count", "hc_count"),
        ("hyper_connection.low_rank", "hc_lowrank"),
        ("attention.indexer.head_count", "indexer_n_heads"),
        ("attention.indexer.key_length", "indexer_head_dim"),
        ("attention.indexer.top_k", "indexer_budget"),
    ])?;
    let (ratio, layers) = (folder.json.size("indexer_compress_ratio", None)?, folder.keys.require("block_count")?);
    folder.set(RATIOS, vec![ratio; layers]);

    let mut listed = folder.json.optional::<Vec<u32>>("ple_layer_ids")?.unwrap_or_default();
    listed.dedup();
    match listed[..] {
        [] => Ok(()),
        [number] if (1..=folder.layers).contains(&number) => ngrams(folder, number - 1),
        _ => Err(folder.json.unsupported("ple_layer_ids", "GGUF has one table, for one of the layers, counted from 1")),
    }
}

fn ngrams(folder: &mut Folder<'_>, layer: u32) -> Result<()> {
    let json = folder.json.clone();
    let longest = folder.limited("ngram_size", None, LONGEST_NGRAM)?;
    if longest < 2 {
        return Err(json.fault("ngram_size", "must be 2 or more"));
    }
    let heads = (longest - 1) * folder.limited("heads_per_ngram", None, MOST_NGRAM_HEADS / (longest - 1))?;
    let width = json.size("ple_embed_dim", json.count("hidden_size")?)?;
    if !width.is_multiple_of(heads) {
        return Err(json.fault("ple_embed_dim", format_args!("is {width}, which {heads} heads do not divide")));
    }
    let (own, key) = (&folder.text_config, "eos_token_id");
    let listed = own.optional::<Vec<u32>>(key).ok().flatten().and_then(|ids| ids.first().copied());
    folder.set("ple.eos_token_id", listed.map_or_else(|| own.require(key), Ok)?);
    folder.set(NGRAM_LAYERS, vec![layer]);
    folder.set("embedding_length_per_layer_input", width / heads);
    folder.copy_sizes(&[
        ("ple.ngram_size", "ngram_size"),
        ("ple.heads_per_ngram", "heads_per_ngram"),
        ("ple.conv_kernel", "ple_conv_kernel_size"),
    ])?;

    // Each head has the next prime number of rows.
    let is_prime = |number: &u64| (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor));
    let least = u64::from(json.size("ngram_vocab_size_base", None)?.max(2));
    let sizes = Vec::from_iter((least..).filter(is_prime).take(heads as usize));
    let offsets = Vec::from_iter((0..sizes.len()).map(|head| sizes[..head].iter().sum()));
    // The multipliers are odd, and small enough that no product with a token overflows an `i64`.
    let (seed, bound) =
        (json.optional("seed")?.unwrap_or(1234i64), i64::MAX / i64::from(json.size("vocab_size", None)?));
    let multipliers = (1..=longest).map(|step| (split_mix(seed as u64, step as usize) % (bound as u64 / 2)) * 2 + 1);
    for (key, buffer, numbers) in [
        (MULTIPLIERS, "layer_multipliers", multipliers.collect()),
        (OFFSETS, "ngram_heads_offsets", offsets),
        (SIZES, "ngram_heads_vocab_sizes", sizes),
    ] {
        folder.set(key, numbers);
        folder.buffers.push((key, format!("layers.{layer}.ple.ple_embedding.{buffer}")));
    }
    Ok(())
}
