"""Each setting of each family gives Transformers' result, or is refused by name.

A case is a tiny random model whose config.json has a change. The fields come from Transformers' own classes, so one that
a new version adds fails here until it is in `SIZES`, `INERT` or `FIELDS`.
"""

import dataclasses
import json

import numpy as np
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

TOKENS = [2, *np.random.default_rng(0).integers(5, 60, 22).tolist(), 3]
MISSING = "<missing>"
SLIDING, FULL = "sliding_attention", "full_attention"

BERT = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2}
BERT |= {"num_attention_heads": 4, "max_position_embeddings": 128}
FAMILIES = tiny.MODELS | {"bert": BERT | {"model_type": "bert"}}


@dataclasses.dataclass
class Refused:
    """A value that may not convert. Any other must."""

    value: object


LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = YARN | {"rope_type": "longrope", "short_factor": [2.0] * 8, "long_factor": [3.0] * 8}

# A size that went unread would show in a tensor's shape, so one case changes them all.
SIZES = {
    "vocab_size": 70, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 3, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 8, "num_experts": 6, "num_local_experts": 6, "n_routed_experts": 16,
    "moe_intermediate_size": 24, "shared_expert_intermediate_size": 16, "shared_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 16, "moe_latent_size": None, "n_shared_experts": 3,
    "linear_conv_kernel_dim": 3, "linear_key_head_dim": 8, "linear_value_head_dim": 12, "linear_num_key_heads": 3,
    "linear_num_value_heads": 3, "kv_lora_rank": 24, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 12,
    "v_head_dim": 20, "num_heads": 12, "state_size": 8, "ssm_state_size": 8, "expand": 3, "conv_kernel": 3, "n_groups": 1,
    "mamba_num_heads": 5, "mamba_head_dim": 8, "mamba_n_heads": 12, "mamba_n_groups": 1, "mamba_d_state": 8,
    "mamba_d_head": 8, "mamba_d_conv": 2, "mamba_expand": 3, "conv_L_cache": 4, "block_multiple_of": 16, "n_inner": 40,
    "vocab_size_per_layer_input": 70, "hc_count": 3, "hc_lowrank": 12, "ple_embed_dim": 18, "ple_conv_kernel_size": 3,
    "heads_per_ngram": 3, "ngram_vocab_size_base": 24, "indexer_n_heads": 20, "indexer_head_dim": 12,
}  # fmt: skip
# Where the others leave no choice.
OWN_SIZES = {
    "deepseek_v3": {"num_key_value_heads": 2},
    "glm4_moe_lite": {"num_key_value_heads": 2},
    "gemma2": {"query_pre_attn_scalar": 8},
    "gemma3_text": {"query_pre_attn_scalar": 8},
    # With six, two experts tie for a token within the cache's rounding.
    "gemma4_text": {"num_experts": 5},
    "granitemoe": {"num_local_experts": 5},
    "minimax_m2": {"rotary_dim": 4},
    "gpt2": {"n_embd": 32, "n_layer": 3, "n_head": 2, "n_positions": 32}
    | dict.fromkeys(["hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"], MISSING),
}

# None of these should change a result, so one case changes them all too.
INERT = {
    "bos_token_id": 7, "eos_token_id": [7, 8], "pad_token_id": TOKENS[1], "chunk_size_feed_forward": 4,
    "dtype": "bfloat16", "id2label": {"0": "a"}, "label2id": {"a": 0}, "initializer_range": 0.5,
    "is_encoder_decoder": True, "output_hidden_states": True, "output_router_logits": True, "pretraining_tp": 2,
    "problem_type": "regression", "return_dict": None, "router_aux_loss_coef": 0.5, "router_jitter_noise": 0.5,
    "transformers_version": "4.30.0", "use_cache": False, "num_mtp_layers": 2, "num_nextn_predict_layers": 1,
    "mtp_layers_block_type": ["moe"], "residual_in_fp32": False, "time_step_rank": 3,
    "time_step_min": 0.9, "time_step_max": 1.0, "time_step_floor": 0.9, "chunk_size": 8, "mamba_chunk_size": 8,
    "num_logits_to_keep": 2, "use_mamba_kernels": False, "mamba_ssm_cache_dtype": "float16",
    "moe_shared_expert_overlap": False, "reorder_and_upcast_attn": False, "summary_type": "mean",
    "summary_use_proj": False, "summary_activation": "tanh", "summary_proj_to_labels": False,
    "split_ngram_parts": 5, "make_ngram_vocab_size_divisible_by": 7,
}  # fmt: skip
DROPOUTS = "attention_dropout attention_probs_dropout_prob classifier_dropout hidden_dropout_prob hidden_dropout"
INERT |= dict.fromkeys([*DROPOUTS.split(), "resid_pdrop", "embd_pdrop", "attn_pdrop", "summary_first_dropout"], 0.5)

# Each value of these is a case.
FIELDS = {
    "hidden_act": [Refused("relu"), Refused("gelu_new")],
    "hidden_activation": [Refused("gelu")],
    "activation_function": [Refused("gelu")],
    "mlp_hidden_act": [Refused("silu")],
    "mamba_hidden_act": [Refused("relu")],
    "max_position_embeddings": [MISSING],
    "rms_norm_eps": [0.01, MISSING],
    "layer_norm_eps": [0.1],
    "layer_norm_epsilon": [0.01],
    "norm_eps": [0.01],
    "type_vocab_size": [1, 3],
    "tie_word_embeddings": [True, False],
    "attention_bias": [True, False],
    "mlp_bias": [True],
    "qkv_bias": [False],
    "use_bias": [True],
    "use_conv_bias": [False],
    "conv_bias": [True],
    "mamba_conv_bias": [False],
    "mamba_proj_bias": [True],
    "rope_parameters": [{"rope_type": "default", "rope_theta": 50.0}, YARN],
    "rope_interleave": [Refused(False)],
    "position_embedding_type": ["rope"],
    "no_rope_layers": [[1, 1, 1, 0], Refused([0, 1, 1, 1])],
    "no_rope_layer_interval": [Refused(2)],
    "original_max_position_embeddings": [32],
    "sliding_window": [5, None],
    "use_sliding_window": [True, False],
    "max_window_layers": [0],
    "layer_types": [[FULL, SLIDING]],
    "layers_block_type": [["mamba", "mlp", "attention", "mamba"], Refused(["mlp", "moe", "attention", "mamba"])],
    "full_attn_idxs": [],
    "query_pre_attn_scalar": [Refused(9)],
    "scale_attn_weights": [Refused(False)],
    "scale_attn_by_inverse_layer_idx": [Refused(True)],
    "final_logit_softcapping": [1.0, None],
    "attn_logit_softcapping": [1.0, None],
    "use_bidirectional_attention": [Refused(True)],
    "use_qk_norm": [False],
    "attention_k_eq_v": [True, False],
    "num_kv_shared_layers": [0],
    "hidden_size_per_layer_input": [0],
    "use_double_wide_mlp": [False],
    "enable_moe_block": [False],
    "num_experts_per_tok": [1],
    "top_k_experts": [3],
    "norm_topk_prob": [True, False],
    "routed_scaling_factor": [1.5],
    "n_group": [2],
    "topk_group": [1],
    "use_expert_bias": [False],
    "first_k_dense_replace": [0],
    "num_dense_layers": [0],
    "mlp_layer_types": [["sparse", "sparse"], Refused(["sparse", "dense"])],
    "decoder_sparse_step": [Refused(2)],
    "mlp_only_layers": [Refused([0]), [7]],
    "rescale_prenorm_residual": [Refused(True)],
    "swiglu_alpha": [Refused(1.0)],
    "swiglu_limit": [Refused(1.0)],
    "block_ffn_dim_multiplier": [1.5],
    "block_auto_adjust_ff_dim": [False],
    "time_step_limit": [Refused([0.0, 0.5]), [0.0, float("inf")]],
    "embedding_multiplier": [MISSING],
    "logits_scaling": [MISSING],
    "residual_multiplier": [MISSING],
    "attention_multiplier": [MISSING],
    "output_gate_type": [Refused("silu"), Refused(None)],
    "indexer_kv_heads": [Refused(2)],
    "indexer_budget": [4, 64],
    "indexer_compress_ratio": [1, 2, 8],
    "ple_layer_ids": [[], Refused([1, 2]), Refused([0])],
    "ngram_size": [2, 5, Refused(1)],
    "seed": [7],
    "is_decoder": [Refused(True)],
    # BERT takes it only with is_decoder, so that is in OTHER_KEYS.
    "add_cross_attention": [],
    "architectures": [Refused(["AnyForSequenceClassification"])],
}
RECURRENT = {"layer_types": [[FULL, "linear_attention"]]}
BY_LAYER_TYPE = {FULL: YARN | {"rope_theta": 500.0}, SLIDING: {"rope_type": "default", "rope_theta": 50.0}}
PROPORTIONAL = {"rope_type": "proportional", "rope_theta": 50.0, "partial_rotary_factor": 0.5, "factor": 2.0}
GEMMA_ROPES = [BY_LAYER_TYPE, Refused(BY_LAYER_TYPE | {SLIDING: LINEAR | {"rope_theta": 1e4}})]
GEMMA4 = {
    "rope_parameters": [*GEMMA_ROPES, BY_LAYER_TYPE | {FULL: PROPORTIONAL}],
    "use_bidirectional_attention": [Refused("all"), "vision"],
    "sliding_window": [5],
}
# Where a family needs other values.
OWN_FIELDS = {
    "llama": {"rope_parameters": [*FIELDS["rope_parameters"], LINEAR, LLAMA3], "rms_norm_eps": [0.01, 0.0]},
    "mistral": {"sliding_window": [1, None, MISSING]},
    "ministral": {"sliding_window": [5]},
    "qwen2": {"max_window_layers": [0, 2, MISSING], "use_sliding_window": [False, MISSING]},
    "qwen3_5_text": RECURRENT,
    "qwen3_5_moe_text": RECURRENT,
    "qwen3_next": RECURRENT,
    "granitemoehybrid": RECURRENT,
    # Its n-grams stop at this token.
    "qwen4_exp_text": {"layer_types": [], "eos_token_id": [TOKENS[9], [TOKENS[9], TOKENS[4]], Refused(None)]},
    "gemma2": {"sliding_window": [5, MISSING]},
    "gemma3_text": {"layer_types": [[FULL, SLIDING] * 3], "rope_parameters": GEMMA_ROPES, "sliding_window": [5]},
    "gemma4_text": GEMMA4 | {"layer_types": [[FULL, SLIDING, SLIDING, SLIDING, SLIDING]]},
    "gemma4_unified_text": GEMMA4 | {"layer_types": [[FULL, FULL]], "sliding_window": [5, MISSING]},
    "gpt_oss": {"sliding_window": [5]},
    "deepseek_v3": {"n_group": [3], "rope_parameters": []},
    "qwen2_moe": {"layer_types": [], "max_window_layers": []},
    "lfm2": {"layer_types": [[FULL, "conv"]]},
    "lfm2_moe": {
        "layer_types": [["conv", FULL]],
        "norm_topk_prob": [Refused(False)],
        "routed_scaling_factor": [Refused(1.5)],
    },
    "ministral3": {"rope_parameters": [MISSING, YARN | {"llama_4_scaling_beta": 0.0}]},
    "phi3": {"rope_parameters": [{"rope_type": "default", "rope_theta": 50.0}]},
    "olmo3": {"layer_types": [[FULL, SLIDING] * 2], "rope_parameters": GEMMA_ROPES, "sliding_window": [5, MISSING]},
    "smollm3": {"layer_types": [[FULL] * 4]},
    "nemotron_h": {"rescale_prenorm_residual": [False]},
    "gpt2": {"add_cross_attention": [Refused(True)]},
}

# Keys that are no field of the class. Transformers reads some all the same, and the others must be ignored.
STRAY = {"stray": {"key": [1]}, "quantization_config": None, "architectures": ["Stray"]}
STRAY |= {"logit_scale": 2.0, "attn_logit_softcapping": 1.0, "rope_interleaved": True}
OTHER_KEYS = {
    "llama": [
        {"is_causal": Refused(False)},
        {"is_causal": None},
        {"partial_rotary_factor": 0.5, "attention_chunk_size": 4},
        {"is_causal": True, "sliding_window": 4, "use_sliding_window": True},
        {"hidden_act": "swish", "num_key_value_heads": MISSING},
        {"rope_theta": 50},
        {"rope_theta": 50, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
        {"rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_scaling": LINEAR, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
        {"rope_scaling": Refused(LINEAR), "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        {"rope_scaling": None, "rope_parameters": LINEAR},
        {"rope_scaling": {}, "rope_parameters": LINEAR},
        {"rope_scaling": {"factor": 4.0}},
        {"rope_scaling": LINEAR | {"type": "yarn"}},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
        {"rope_scaling": Refused({"rope_type": "dynamic", "factor": 4.0}), "max_position_embeddings": 16},
        {"rope_scaling": Refused(LONGROPE)},
        {"rope_scaling": LLAMA3, "original_max_position_embeddings": 64},
        {"rope_scaling": YARN, "original_max_position_embeddings": 64},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
        *(
            {"rope_scaling": YARN | change}
            for change in [
                {"factor": None},
                {"attention_factor": 0.7},
                {"attn_factor": 0.878},
                {"mscale": 2.0},
                {"mscale": 2.0, "mscale_all_dim": 0.5},
                {"mscale": 2.0, "mscale_all_dim": 0},
                {"beta_fast": 2.0, "beta_slow": 0.1},
                {"beta_fast": 0, "beta_slow": None},
                {"truncate": False},
            ]
        ),
    ],
    "mistral": [
        {"layer_types": [FULL, SLIDING], "head_dim": 16},
        {"use_sliding_window": False},
        {"mlp_bias": True},
        {"is_causal": Refused(None)},
    ],
    "qwen2": [{"head_dim": 8}, {"attention_bias": False}, {"use_sliding_window": False, "sliding_window": 0}],
    "qwen3": [{"head_dim": MISSING}],
    "qwen3_moe": [
        {"head_dim": 8},
        {"num_key_value_heads": MISSING},
        {"num_experts": MISSING, "num_local_experts": 3},
        {"layer_types": [SLIDING, FULL]},
    ],
    "qwen3_5_text": [{"layer_types": MISSING, "full_attention_interval": 1}],
    "qwen3_5_moe_text": [{"norm_topk_prob": False, "decoder_sparse_step": 2}],
    "qwen4_exp_text": [
        {"layer_types": ["indexed_attention", "linear_attention"], "ple_layer_ids": [2]},
        {"layer_types": [FULL, FULL], "ple_layer_ids": None},
        {"ple_conv_kernel_size": 1},
        {"indexer_compress_ratio": 5, "indexer_budget": 10},
        {"partial_rotary_factor": MISSING},
    ],
    "qwen2_moe": [
        {"use_sliding_window": True, "sliding_window": 5} | own
        for own in ({}, {"layer_types": [FULL, SLIDING]}, {"max_window_layers": 0})
    ],
    "gemma3_text": [{"sliding_window_pattern": 2, "rope_theta": 500.0, "rope_local_base_freq": 50.0}],
    "gemma4_text": [
        {"per_layer_config": Refused({"0": {"head_dim": 16}})},
        {"vocab_size_per_layer_input": Refused(62)},
    ],
    "deepseek_v3": [
        {"q_lora_rank": None},
        *(
            {"rope_scaling": own}
            for own in (None, YARN, YARN | {"mscale": 0.7, "mscale_all_dim": 2.0}, YARN | {"mscale_all_dim": 1.0})
        ),
    ],
    "granitemoehybrid": [{"num_local_experts": 0}],
    "lfm2": [{"layer_types": MISSING, "full_attn_idxs": [0], "block_ff_dim": 200, "tie_embedding": False}],
    "phi3": [
        {"rope_scaling": value, "partial_rotary_factor": 1.0, "original_max_position_embeddings": length}
        for value, length in [
            (LONGROPE, 32),
            ({key: LONGROPE[key] for key in ("short_factor", "long_factor")} | {"type": "longrope"}, 64),
            (Refused(LONGROPE | {"long_factor": [3.0]}), 32),
        ]
    ],
    "olmo3": [{"rope_theta": 50.0, "rope_local_base_freq": 20.0}, {"rope_scaling": YARN | {"attention_factor": 0.7}}],
    "smollm3": [{"sliding_window": Refused(5), "use_sliding_window": True}],
    "bert": [
        {"position_embedding_type": Refused("relative_key")},
        {"is_causal": Refused(True)},
        {"is_causal": False},
        {"is_decoder": Refused(True), "add_cross_attention": True},
    ],
}


def fields(family):
    return [field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[FAMILIES[family]["model_type"]])]


def cases():
    for family, usual in FAMILIES.items():
        names, kind = fields(family), usual["model_type"]
        sizes = {name: SIZES[name] for name in names if name in SIZES} | OWN_SIZES.get(kind, {})
        if "layer_types" in usual:
            del sizes["num_hidden_layers"]
        yield pytest.param(family, sizes, id=f"{family} sizes")
        yield pytest.param(family, {name: INERT[name] for name in names if name in INERT} | STRAY, id=f"{family} inert")
        values = FIELDS | OWN_FIELDS.get(kind, {})
        # A value that the model has anyway is no case, and a second model of a type is there for its experts.
        default = transformers.CONFIG_MAPPING[kind]
        names = [name for name in names if family == kind or name in usual or "topk" in name or name == "n_group"]
        changes = [{name: value} for name in names for value in values.get(name, [])]
        changes = [
            own for own in changes if any(usual.get(key, getattr(default, key, MISSING)) != own[key] for key in own)
        ]
        for change in changes + OTHER_KEYS.get(family, []):
            yield pytest.param(family, change, id=f"{family} {change}")


def loader(family):
    return transformers.AutoModel if family == "bert" else transformers.AutoModelForCausalLM


def configuration(family, change):
    given = {key: value.value if isinstance(value, Refused) else value for key, value in change.items()}
    return {key: value for key, value in (FAMILIES[family] | given).items() if value != MISSING}


def save(folder, family, change):
    tiny.save(folder, configuration(family, change), loader(family))
    if family == "bert":
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{token}" for token in range(5, 64))]
        (folder / "vocab.txt").write_text("\n".join(words))


def theirs(folder, family):
    model = tiny.load(folder, loader(family))
    if family != "bert":
        return tiny.exact_logits(model, TOKENS)
    with torch.no_grad():
        return torch.nn.functional.normalize(model(torch.tensor([TOKENS]), return_dict=True)[0].mean(1)).numpy()


def ours(tensorite, folder, family, may_refuse=False):
    """Our logits or vector, or else the words of the refusal."""
    model, output = folder / "model.gguf", folder / "result.npy"
    if family == "bert":
        run = ["embed", model, "-f", "-"]
    else:
        run = ["logits", model, "--tokens", ",".join(map(str, TOKENS))]
    line = " ".join(f"w{token}" for token in TOKENS[1:-1])
    for step in (["convert", folder, model, "--type", "f32"], [*run, "-o", output, "--device", "cpu", "-t", 1]):
        done = tensorite(*step, may_refuse=may_refuse, stdin=line)
        if done.returncode:
            return done.stderr.replace(str(folder), "")
    return np.load(output)


def assert_near(found, expected):
    assert tiny.error(found, expected) < tiny.BOUND


@pytest.mark.parametrize("family", FAMILIES)
def test_every_field_is_changed(family):
    assert set(fields(family)) <= {*SIZES, *INERT, *FIELDS, *OWN_SIZES.get(family, {})}


@pytest.mark.parametrize(("family", "change"), list(cases()))
def test_a_setting_is_applied_or_refused_by_name(tensorite, tmp_path, family, change):
    refused = [key for key, value in change.items() if isinstance(value, Refused)]
    # Most refusals need no weights.
    (tmp_path / "config.json").write_text(json.dumps(configuration(family, change)))
    if refused and refused[0] in ours(tensorite, tmp_path, family, may_refuse=True):
        return
    save(tmp_path, family, change)
    found = ours(tensorite, tmp_path, family, may_refuse=bool(refused))
    if isinstance(found, str):
        assert refused[0] in found
    else:
        assert_near(found, theirs(tmp_path, family))


@pytest.mark.parametrize("stored", ["both", "a head that differs", "only the head"])
def test_tied_weights_are_read_as_transformers_reads_them(tensorite, tmp_path, stored):
    save(tmp_path, "llama", {"tie_word_embeddings": True})
    tensors = load_file(tmp_path / "model.safetensors")
    embedding = tensors["model.embed_tokens.weight"]
    tensors["lm_head.weight"] = embedding.flip(0) if stored == "a head that differs" else embedding.clone()
    if stored == "only the head":
        del tensors["model.embed_tokens.weight"]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "changed")
    (tmp_path / "changed").replace(tmp_path / "model.safetensors")
    assert_near(ours(tensorite, tmp_path, "llama"), theirs(tmp_path, "llama"))
