//! NVIDIA's Nemotron-H and Nemotron 3. Each layer is one block: Mamba-2, attention with no rope, a network, or experts.

use super::{deepseek2, mamba2};
use crate::blocks::{Activation, Block, Declare, FeedForward, Mixture, Norm, Scoring};
use crate::{Builder, Family, Folder};
use serde_json::json;
use tensorite_base::Result;

pub(super) const FAMILIES: &[Family] = &[
    Family { architecture: "nemotron_h", model_types: &["nemotron_h"], translate, describe },
    Family { architecture: "nemotron_h_moe", model_types: &[], translate, describe },
];

const SHARED: &str = "expert_shared_feed_forward_length";

fn describe(model: &mut Builder<'_>) -> Result<()> {
    model.allow_draft_layers()?;
    mamba2::spell_ends(model);
    let activation = Activation::SquaredRelu;
    model.layers(|model, _| {
        let block = match (model.size("feed_forward_length")?, model.size("attention.head_count_kv")?) {
            (None, None) => model.mamba("mixer")?.declare(model),
            (None, Some(_)) => model.attention(None)?.declare(model),
            (Some(inner), _) if model.size("expert_count")?.is_none() => {
                FeedForward { activation, source: "mixer", ..FeedForward::new(inner) }.declare(model)
            }
            (Some(_), _) => experts(model)?,
        };
        Ok(vec![model.branch(mamba2::NORM, block)])
    })?;
    // A folder has a layer for multi-token prediction as two: attention, and then experts.
    let drafts = model.converted_drafts();
    for layer in drafts.clone() {
        let [first, second] = [0, 1].map(|half| format!("layers.{}.", 2 * (layer - drafts.start) + half));
        model.within(layer, format!("mtp.{first}"), |model| {
            model.attention(None).map(|it| model.branch(mamba2::NORM, it))
        })?;
        model.within(layer, format!("mtp.{second}"), |model| {
            experts(model).map(|it| model.branch(Norm("post_attention_norm", "norm"), it))
        })?;
        let inputs = [(&first, "eh_proj"), (&first, "enorm"), (&first, "hnorm"), (&second, "final_layernorm")];
        let inputs = inputs.map(|(half, module)| format!("{half}{module}"));
        model.within(layer, "mtp.".into(), |model| model.draft_inputs(inputs.each_ref().map(String::as_str)));
    }
    model.respell(&[("self_attn.", "mixer.")]);
    Ok(())
}

fn experts(model: &mut Builder<'_>) -> Result<Block> {
    let (activation, scoring) = (Activation::SquaredRelu, Scoring::Sigmoid);
    let (latent, sources) = (model.size("moe_latent_size")?, ["mixer.gate", "mixer.experts"]);
    let routed = Mixture { activation, scoring, latent, sources, ..model.scored_mixture(scoring)? };
    let shared = FeedForward::shared(model.required_size(SHARED)?, "mixer.shared_experts");
    Ok(model.with_shared(routed, FeedForward { activation, ..shared }))
}

fn translate(folder: &mut Folder<'_>) -> Result<()> {
    let (key, kinds) = layer_kinds(folder, &["layer_types", "layers_block_type"], "hybrid_override_pattern")?;
    if !["M*-", "M*E"].iter().any(|known| kinds.iter().all(|&kind| known.contains(kind))) {
        return Err(folder.json.unsupported(key, "the layers may be Mamba, attention, and either networks or experts"));
    }
    folder.json.replace("num_hidden_layers", kinds.len());
    for (old, new) in [
        ("mamba_n_groups", "n_groups"),
        ("mamba_d_conv", "conv_kernel"),
        ("mamba_conv_bias", "use_conv_bias"),
        ("mamba_dt_limit", "time_step_limit"),
    ] {
        folder.json.rename(old, new);
    }
    folder.norm_eps("layer_norm_epsilon")?;
    folder.sizes(json!({"max_position_embeddings": 4096, "head_dim": 128, "n_groups": 8, "conv_kernel": 4, "use_conv_bias": true}))?;
    folder.set("attention.layer_norm_epsilon", folder.keys.require::<f32>("attention.layer_norm_rms_epsilon")?);
    folder.heads()?;
    folder.only("mlp_hidden_act", &["relu2"])?;
    folder.only("mamba_hidden_act", &["silu", "swish"])?;
    folder.mamba(
        ["mamba_num_heads", "n_groups", "ssm_state_size", "conv_kernel"],
        ["mamba_num_heads", "mamba_head_dim"],
    )?;
    folder.biases(&["conv1d."], Some("use_conv_bias"));
    folder.biases(&["in_proj", "out_proj"], Some("use_bias"));
    folder.biases(&["up_proj", "down_proj", "latent_proj"], Some("mlp_bias"));

    let has_experts = kinds.contains(&'E');
    if has_experts {
        folder.family = &FAMILIES[1];
        deepseek2::routing(folder)?;
        folder.copy_sizes(&[(SHARED, "moe_shared_expert_intermediate_size")])?;
        folder.set("moe_latent_size", folder.json.count("moe_latent_size")?.unwrap_or(0));
    }
    let inner = folder.json.size(if has_experts { "moe_intermediate_size" } else { "intermediate_size" }, None)?;
    let kv_heads: u32 = folder.keys.require("attention.head_count_kv")?;
    let drafts = folder.draft_layers(|layer| format!("mtp.layers.{}.eh_proj.weight", 2 * layer)) as usize;
    if drafts > 0 {
        check_drafts(folder, has_experts)?;
    }
    let of_layers = |wanted: &str, size| {
        let own = kinds.iter().map(|&kind| if wanted.contains(kind) { size } else { 0 });
        Vec::from_iter(own.chain(vec![size; drafts]))
    };
    folder.set("attention.head_count_kv", of_layers("*", kv_heads));
    folder.set("feed_forward_length", of_layers("-E", inner));
    Ok(())
}

fn check_drafts(folder: &mut Folder<'_>, has_experts: bool) -> Result<()> {
    folder.json.complete(json!({"mtp_hybrid_override_pattern": "*E"}));
    let (key, kinds) = layer_kinds(folder, &["mtp_layers_block_type"], "mtp_hybrid_override_pattern")?;
    if kinds != ['*', 'E'] || !has_experts {
        let advice = "GGUF keeps such a layer only as attention and experts, in a model that has experts";
        return Err(folder.json.unsupported(key, advice));
    }
    Ok(())
}

/// The first of these lists that is there, or else the pattern, and a letter for each of its layers.
fn layer_kinds<'k>(folder: &Folder<'_>, lists: &[&'k str], pattern: &'k str) -> Result<(&'k str, Vec<char>)> {
    let json = &folder.json;
    let key = lists.iter().copied().find(|key| json.is_on(key)).unwrap_or(pattern);
    let letter = |name| match name {
        "mamba" | "linear_attention" => 'M',
        "attention" | "full_attention" => '*',
        "mlp" => '-',
        "moe" => 'E',
        _ => '?',
    };
    let kinds = match key == pattern {
        true => json.require::<&str>(key)?.chars().collect(),
        false => json.require::<Vec<&str>>(key)?.into_iter().map(letter).collect(),
    };
    Ok((key, kinds))
}
