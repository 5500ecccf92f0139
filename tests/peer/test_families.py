"""Each family as a small random Hugging Face folder: converted, then run by us, by llama.cpp and in float64."""

import json
import re
from pathlib import Path

import gguf
import numpy as np
import pytest
from conftest import run
from engines import log, our_logits, peer_logits
from float64 import Decoder

VOCABULARY, WIDTH, HEADS, KV_HEADS, LAYERS = 96, 128, 4, 2, 2
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=48).tolist()

# Each row's error over its norm. The weights are f32, so what remains is the f16 cache, which rounds keys and values
# by up to 2^-11.
TOLERANCE = 2e-3

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 160,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "max_position_embeddings": 1024,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000.0,
    "tie_word_embeddings": False,
}
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 256}
FAMILIES = {
    "llama": LLAMA,
    "llama-biases": LLAMA | {"attention_bias": True, "mlp_bias": True},
    "llama-linear": LLAMA | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "llama3": LLAMA
    | {
        "tie_word_embeddings": True,
        "rope_scaling": STRETCH | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "qwen2": QWEN2 | {"tie_word_embeddings": True},
    "qwen2-yarn": QWEN2 | {"rope_scaling": STRETCH | {"rope_type": "yarn"}},
    "qwen3": {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "head_dim": 64},
    "qwen3moe": {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "head_dim": 64,
        "num_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
}


def random_tensors(config):
    rng, tensors = np.random.default_rng(1), {}
    family, head = config["model_type"], config.get("head_dim", WIDTH // HEADS)

    def norm(name, size=WIDTH):
        tensors[f"{name}.weight"] = rng.uniform(0.5, 1.5, size)

    def linear(name, outputs, inputs, bias=False):
        tensors[f"{name}.weight"] = rng.normal(0, inputs**-0.5, (outputs, inputs))
        if bias:
            tensors[f"{name}.bias"] = rng.normal(0, 0.3, outputs)

    def mlp(name, inner):
        for part, shape in {"gate": (inner, WIDTH), "up": (inner, WIDTH), "down": (WIDTH, inner)}.items():
            linear(f"{name}.{part}_proj", *shape, config.get("mlp_bias"))

    tensors["model.embed_tokens.weight"] = rng.normal(0, 0.5, (VOCABULARY, WIDTH))
    norm("model.norm")
    if not config["tie_word_embeddings"]:
        linear("lm_head", VOCABULARY, WIDTH)
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        norm(f"{layer}.input_layernorm")
        norm(f"{layer}.post_attention_layernorm")
        for part, heads in {"q": HEADS, "k": KV_HEADS, "v": KV_HEADS}.items():
            linear(
                f"{layer}.self_attn.{part}_proj", heads * head, WIDTH, config.get("attention_bias", family == "qwen2")
            )
            if family.startswith("qwen3") and part != "v":
                norm(f"{layer}.self_attn.{part}_norm", head)
        linear(f"{layer}.self_attn.o_proj", WIDTH, HEADS * head, config.get("attention_bias"))
        if "num_experts" in config:
            linear(f"{layer}.mlp.gate", config["num_experts"], WIDTH)
            for expert in range(config["num_experts"]):
                mlp(f"{layer}.mlp.experts.{expert}", config["moe_intermediate_size"])
        else:
            mlp(f"{layer}.mlp", config["intermediate_size"])
    return tensors


def write_safetensors(path, tensors):
    header, data = {}, bytearray()
    for name, values in tensors.items():
        start = len(data)
        data += values.astype("<f4").tobytes()
        header[name] = {"dtype": "F32", "shape": values.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def error(found, expected):
    assert found.shape == expected.shape == (len(TOKENS), VOCABULARY)
    return (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def converted(config, tensorite, folder):
    (folder / "config.json").write_text(json.dumps(config))
    write_safetensors(folder / "model.safetensors", random_tensors(config))
    tensorite("convert", folder, folder / "model.gguf", "--type", "f32")
    return folder / "model.gguf"


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_float64_and_the_peer(family, tensorite, tmp_path):
    config = COMMON | FAMILIES[family]
    model = converted(config, tensorite, tmp_path)
    exact = Decoder(tmp_path).logits(TOKENS)
    if "rope_scaling" in config:
        unscaled = Decoder(tmp_path, rope_scaling=None).logits(TOKENS)
        assert error(unscaled, exact) > 10 * TOLERANCE, "this model would not notice its scaling being lost"
    for batch in (len(TOKENS), 7, 1):
        ours, theirs = our_logits(tensorite, model, TOKENS, batch), peer_logits(model, TOKENS, batch)
        print(
            f"{family}, {batch} at a time: {error(ours, exact):.1e} from float64, {error(ours, theirs):.1e} from peer"
        )
        assert error(ours, exact) < TOLERANCE
        assert error(ours, theirs) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_the_plugin_runs_every_layer_inside_the_peer(family, tensorite, plugin, tmp_path):
    model = converted(COMMON | FAMILIES[family], tensorite, tmp_path)
    exact = Decoder(tmp_path).logits(TOKENS)
    for batch, flash in [(len(TOKENS), True), (7, True), (1, True), (7, False)]:
        assert error(peer_logits(model, TOKENS, batch, plugin, flash), exact) < TOLERANCE
        # llama.cpp always looks the embeddings up itself, and all the rest is one slice.
        assert set(re.findall(r"splits = (\d+)", "".join(log))) == {"2"}


def test_experts_whose_shares_are_not_normalised(tensorite, tmp_path):
    """llama.cpp normalises them whatever the file says, so float64 is the only judge."""
    model = converted(COMMON | FAMILIES["qwen3moe"] | {"norm_topk_prob": False}, tensorite, tmp_path)
    ours = our_logits(tensorite, model, TOKENS, len(TOKENS))
    assert error(ours, Decoder(tmp_path).logits(TOKENS)) < TOLERANCE
    assert error(ours, Decoder(tmp_path, norm_topk_prob=True).logits(TOKENS)) > 10 * TOLERANCE


def test_we_run_the_files_of_the_peers_own_test(peer, tensorite, tmp_path):
    """They have every optional tensor, and keys that their families should ignore."""
    sources = (Path(__file__).parents[2] / "crates/families/src/families").glob("*.rs")
    names = {name for file in sources for name in re.findall(r'architecture: "([^"]+)"', file.read_text())}
    run(peer / "build" / "bin" / "test-llama-archs", "-a", f"^({'|'.join(names)})$", "-s", 1, "-o", tmp_path)
    files, tokens = sorted(tmp_path.glob("*.gguf")), TOKENS[:12]
    assert {file.name.rsplit("-", 1)[0] for file in files} == names and "gemma4" in names
    # In this family alone, llama.cpp loads attention's biases and never adds them.
    for tensor in gguf.GGUFReader(tmp_path / "qwen4exp-moe.gguf", "r+").tensors:
        if re.search(r"attn_[qkv]\.bias", tensor.name):
            tensor.data[:] = 0
    for file in files:
        ours, theirs = our_logits(tensorite, file, tokens, 7), peer_logits(file, tokens, 7, flash=False)
        worst = (np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)).max()
        print(f"{file.name}: {worst:.1e} from peer")
        assert worst < TOLERANCE, file.name
