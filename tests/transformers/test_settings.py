"""Each setting of each family gives Transformers' result, or is refused by name.

A case is a tiny random model whose config.json has one change. The fields come from Transformers' own classes, so one that
a new version adds fails here until it has its values in `FIELDS`.
"""

import dataclasses
import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

# The worst row's error over its norm. Nearly all of it is the rounding of our f16 cache.
BOUND = 2e-3
TOKENS = [2, *np.random.default_rng(0).integers(5, 60, 22).tolist(), 3]
MISSING = "<missing>"
SLIDING, FULL = "sliding_attention", "full_attention"

SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
}
DECODER = SIZES | {"num_key_value_heads": 2}
WINDOWED = DECODER | {"sliding_window": 8}
QWEN = WINDOWED | {"use_sliding_window": True, "max_window_layers": 1}
FAMILIES = {
    "llama": DECODER,
    "mistral": WINDOWED,
    "ministral": WINDOWED | {"head_dim": 16},
    "qwen2": QWEN,
    "qwen3": QWEN | {"head_dim": 32},
    "qwen3_moe": QWEN | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "bert": SIZES,
}


@dataclasses.dataclass
class Refused:
    """A value that may not convert. Any other must."""

    value: object


LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = YARN | {"rope_type": "longrope", "short_factor": [2.0] * 8, "long_factor": [3.0] * 8}

FIELDS = {
    "vocab_size": [70],
    "hidden_size": [32],
    "intermediate_size": [40],
    "num_hidden_layers": [3],
    "num_attention_heads": [2],
    "num_key_value_heads": [1],
    "head_dim": [8],
    "hidden_act": [Refused("relu"), Refused("gelu_new"), MISSING],
    "max_position_embeddings": [32, MISSING],
    "rms_norm_eps": [0.01, 0.0],
    "layer_norm_eps": [0.1],
    "type_vocab_size": [1, 3],
    "tie_word_embeddings": [True, False],
    "attention_bias": [True],
    "mlp_bias": [True],
    "rope_parameters": [{"rope_type": "default", "rope_theta": 50.0}, LINEAR, YARN, LLAMA3],
    "sliding_window": [1, 5, None, MISSING],
    "use_sliding_window": [False, MISSING],
    "max_window_layers": [0, 2, MISSING],
    "layer_types": [[SLIDING, FULL], [FULL, FULL]],
    "num_experts": [3],
    "num_experts_per_tok": [1, 4],
    "moe_intermediate_size": [24],
    "norm_topk_prob": [True],
    "decoder_sparse_step": [Refused(2)],
    "mlp_only_layers": [Refused([0]), [], [7]],
    "is_decoder": [Refused(True)],
    # Transformers takes it only with is_decoder, so it is in OTHER_KEYS.
    "add_cross_attention": [],
    "architectures": [["Stray"], Refused(["AnyForSequenceClassification"])],
    # None of these should change a result.
    "attention_dropout": [0.5],
    "attention_probs_dropout_prob": [0.5],
    "bos_token_id": [7],
    "chunk_size_feed_forward": [4],
    "classifier_dropout": [0.5],
    "dtype": ["bfloat16"],
    "eos_token_id": [[7, 8]],
    "hidden_dropout_prob": [0.5],
    "id2label": [{"0": "a"}],
    "initializer_range": [0.5],
    "is_encoder_decoder": [True],
    "label2id": [{"a": 0}],
    "output_hidden_states": [True],
    "output_router_logits": [True],
    "pad_token_id": [TOKENS[1]],
    "pretraining_tp": [2],
    "problem_type": ["regression"],
    "return_dict": [None],
    "router_aux_loss_coef": [0.5],
    "transformers_version": ["4.30.0"],
    "use_cache": [False],
}

# Keys that are no field of the class. Transformers reads some all the same, and the others must be ignored.
EVERY_FAMILY = [
    {"stray": {"key": [1]}, "quantization_config": None, "partial_rotary_factor": 0.5},
    {"attention_chunk_size": 4, "logit_scale": 2.0, "attn_logit_softcapping": 1.0, "rope_interleaved": True},
]
OTHER_KEYS = {
    "llama": [
        {"is_causal": Refused(False)},
        {"is_causal": None},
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
    "bert": [
        {"position_embedding_type": Refused("relative_key")},
        {"is_causal": Refused(True)},
        {"is_causal": False},
        {"is_decoder": Refused(True), "add_cross_attention": True},
    ],
}
# Transformers itself fails on these.
IMPOSSIBLE = [("ministral", {"sliding_window": None})]


def cases():
    for family in FAMILIES:
        names = [field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[family])]
        changes = [{name: value} for name in names for value in FIELDS.get(name, [])]
        for change in changes + EVERY_FAMILY + OTHER_KEYS.get(family, []):
            if (family, change) not in IMPOSSIBLE:
                yield pytest.param(family, change, id=f"{family} {change}")


def loader(family):
    return transformers.AutoModel if family == "bert" else transformers.AutoModelForCausalLM


def save(folder, family, change):
    """Save a random model, with config.json as it is given and not as Transformers would rewrite it."""
    given = {key: value.value if isinstance(value, Refused) else value for key, value in change.items()}
    config = {key: value for key, value in (FAMILIES[family] | given).items() if value != MISSING}
    text = json.dumps({"model_type": family} | config)
    (folder / "config.json").write_text(text)
    model = loader(family).from_config(transformers.AutoConfig.from_pretrained(folder), dtype=torch.float32)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data.normal_(1.0 if name.lower().endswith("norm.weight") else 0.0, 0.1)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(text)
    if family == "bert":
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{token}" for token in range(5, 64))]
        (folder / "vocab.txt").write_text("\n".join(words))


def theirs(folder, family):
    model = loader(family).from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        result = model(torch.tensor([TOKENS]), return_dict=True)
    return (torch.nn.functional.normalize(result[0].mean(1)) if family == "bert" else result.logits[0]).numpy()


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
    assert found.shape == expected.shape
    assert (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max() < BOUND


@pytest.mark.parametrize("family", FAMILIES)
def test_every_field_is_changed(family):
    assert {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[family])} <= FIELDS.keys()


@pytest.mark.parametrize(("family", "change"), list(cases()))
def test_a_setting_is_applied_or_refused_by_name(tensorite, tmp_path, family, change):
    save(tmp_path, family, change)
    refused = [key for key, value in change.items() if isinstance(value, Refused)]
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
