//! GLM-4.5 to 4.7: DeepSeek's experts, after grouped-query attention that turns half of each head.

use super::deepseek2;
use crate::blocks::{Attention, HeadNorm, MIXER_NORM, POST_ATTENTION_NORM, Scoring};
use crate::{Builder, Family, Folder};
use serde_json::json;
use tensorite_base::{Result, RopeLayout};

pub(super) const FAMILIES: &[Family] =
    &[Family { architecture: "glm4moe", model_types: &["glm4_moe"], translate, describe }];

const QUERY_NORM: &str = "attn_q_norm.weight";

fn describe(model: &mut Builder<'_>) -> Result<()> {
    model.allow_draft_layers()?;
    let rope = model.rope(RopeLayout::Halves)?;
    deepseek2::layers(model, |model, layer| {
        let attention =
            Attention { head_norm: model.has(QUERY_NORM).then_some(HeadNorm::Each), ..model.attention(rope)? };
        let mixer = model.branch(MIXER_NORM, attention);
        let feed_forward = deepseek2::feed_forward(model, layer, Scoring::Sigmoid)?;
        Ok(vec![mixer, model.branch(POST_ATTENTION_NORM, feed_forward)])
    })
}

fn translate(folder: &mut Folder<'_>) -> Result<()> {
    folder.sizes(json!({"max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5}))?;
    folder.heads()?;
    folder.biases(&["q_proj", "k_proj", "v_proj"], Some("attention_bias"));
    if folder.json.is_on("use_qk_norm") {
        folder.expect(QUERY_NORM);
    }
    deepseek2::experts(folder, folder.json.count("first_k_dense_replace")?.unwrap_or(1))?;
    folder.partial_rope(10_000.0)
}
