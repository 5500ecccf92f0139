//! GPT-2: a learnt vector for each position, layer norms with biases, and networks with no gate.

use crate::blocks::{Activation, Attention, FeedForward, Norm};
use crate::{Builder, Family, Folder, Need, Origin, POSITION_EMBEDDING};
use serde_json::json;
use tensorite_base::Result;

pub(super) const FAMILIES: &[Family] = &[Family { architecture: "gpt2", model_types: &["gpt2"], translate, describe }];

fn describe(model: &mut Builder<'_>) -> Result<()> {
    let (positions, width) = (model.model.trained_context, model.model.width);
    (model.embedding, model.model.output_norm.1, model.model.has_layer_norms) = ("wte", "ln_f", true);
    model.model.limit = Some((positions, "a longer table of positions"));
    model.layers(|model, _| {
        let attention = Attention { is_joined: true, ..model.attention(None)? };
        let network = FeedForward { activation: Activation::PlainGelu, ..model.feed_forward()? };
        Ok(vec![model.branch(Norm("attn_norm", "ln_1"), attention), model.branch(Norm("ffn_norm", "ln_2"), network)])
    })?;
    model.plain(&format!("{POSITION_EMBEDDING}.weight"), "wpe.weight", &[positions, width], Need::Required);
    model.respell(&[
        ("layers.", "h."),
        ("self_attn.qkv_proj", "attn.c_attn"),
        ("self_attn.o_proj", "attn.c_proj"),
        ("up_proj", "c_fc"),
        ("down_proj", "c_proj"),
    ]);
    // A folder has the layers' matrices transposed.
    for matrix in model.model.tensors.iter_mut().filter(|tensor| tensor.is_adapted) {
        matrix.origins =
            vec![Origin::new(matrix.origins[0].name.clone(), &[matrix.shape[1], matrix.shape[0]]).swap(0, 1)];
    }
    Ok(())
}

fn translate(folder: &mut Folder<'_>) -> Result<()> {
    for (own, usual, default) in [
        ("n_embd", "hidden_size", 768),
        ("n_layer", "num_hidden_layers", 12),
        ("n_head", "num_attention_heads", 12),
        ("n_positions", "max_position_embeddings", 1024),
    ] {
        folder.json.complete(json!({usual: folder.json.size(own, Some(default))?}));
    }
    folder.norm_eps("layer_norm_epsilon")?;
    folder.sizes(json!({"vocab_size": 50_257, "tie_word_embeddings": true, "scale_attn_weights": true}))?;
    folder.set("attention.layer_norm_epsilon", folder.keys.require::<f32>("attention.layer_norm_rms_epsilon")?);
    folder.copy_sizes(&[("attention.head_count", "num_attention_heads")])?;
    let inner = folder.json.size("n_inner", Some(folder.json.size("hidden_size", None)?.saturating_mul(4)))?;
    folder.set("feed_forward_length", inner);
    folder.biases(&["h."], None);
    folder.only("activation_function", &["gelu_new", "gelu_pytorch_tanh"])?;
    folder.only_on("scale_attn_weights")?;
    folder
        .json
        .refuse(&["scale_attn_by_inverse_layer_idx", "add_cross_attention"].map(|key| (key, "GGUF has no key for it")))
}
