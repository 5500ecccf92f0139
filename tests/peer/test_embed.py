"""`embed` on all-MiniLM-L6-v2: against a float64 pass over its own safetensors and tokenizer, and against llama.cpp."""

import json
import math
from pathlib import Path

import llama_cpp
import numpy as np
import pytest
import tokenizers
from float64 import Weights, log_softmax
from huggingface_hub import hf_hub_download
from test_text import LONG_RUNS, varied_text

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "modules.json"]
FILES += ["sentence_bert_config.json", "1_Pooling/config.json"]

ENGLISH = " ".join(Path(__file__).with_name("english.txt").read_text().split())
# Rounding harms short lines most.
SHORT = ["", "?", "...", "Hi", "provided that", "no, no.", "For the purposes of this"]
# And longer ones in which little averages out.
REPEATS = [word * count for word in [". ", "no, ", "? ", "a. "] for count in [6, 12, 25]]
# The last one is cut to 256 tokens, which llama.cpp would not do.
LINES = [*ENGLISH.split(". ")[:12], *SHORT, *REPEATS, "Déjà vu in 東京, 3.14 🦙", "fn main() { x += 1; }", ENGLISH]


@pytest.fixture(scope="module")
def minilm(peer):
    folder = peer / "models" / "minilm"
    for name in FILES:
        if not (folder / name).exists():
            hf_hub_download(MINILM, name, local_dir=folder)
    return folder


@pytest.fixture(scope="module")
def converted(tensorite, minilm, tmp_path_factory):
    files = {mix: tmp_path_factory.mktemp("minilm") / f"{mix}.gguf" for mix in ["f32", "f16", "q8_0"]}
    for mix, file in files.items():
        tensorite("convert", minilm, file, "--type", mix)
    return files


@pytest.fixture
def embed(tensorite, tmp_path):
    def vectors(model, lines, *flags):
        (tmp_path / "lines").write_bytes("".join(f"{line}\n" for line in lines).encode())
        tensorite("embed", model, "-f", tmp_path / "lines", "-o", tmp_path / "out.npy", *flags)
        return np.load(tmp_path / "out.npy")

    return vectors


def own_tokenizer(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def hidden_states(folder, sequences):
    """BERT's last layer for each sequence, `[tokens, width]`."""
    config, weights = json.loads((folder / "config.json").read_text()), Weights(folder)
    ends = np.cumsum([len(ids) for ids in sequences])[:-1]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + config["layer_norm_eps"])
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    def attend(*parts):
        q, k, v = (part.reshape(len(part), config["num_attention_heads"], -1).swapaxes(0, 1) for part in parts)
        shares = np.exp(log_softmax(q @ k.swapaxes(1, 2) / math.sqrt(q.shape[-1])))
        return (shares @ v).swapaxes(0, 1).reshape(parts[0].shape)

    words, places, types = (weights[f"embeddings.{n}_embeddings.weight"] for n in ["word", "position", "token_type"])
    x = norm(np.concatenate([words[ids] + places[: len(ids)] + types[0] for ids in sequences]), "embeddings")
    for layer in (f"encoder.layer.{index}" for index in range(config["num_hidden_layers"])):
        parts = [np.split(linear(x, f"{layer}.attention.self.{part}"), ends) for part in ["query", "key", "value"]]
        attended = np.concatenate(list(map(attend, *parts)))
        x = norm(x + linear(attended, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        inner = linear(x, f"{layer}.intermediate.dense")
        inner *= (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2
        x = norm(x + linear(inner, f"{layer}.output.dense"), f"{layer}.output")
    return np.split(x, ends)


@pytest.fixture(scope="module")
def expected(minilm):
    tokenizer = own_tokenizer(minilm)
    tokenizer.enable_truncation(256)
    states = hidden_states(minilm, [tokenizer.encode(line).ids for line in LINES])
    vectors = {"mean": np.array([x.mean(0) for x in states]), "cls": np.array([x[0] for x in states])}
    return {pooling: x / np.linalg.norm(x, axis=1, keepdims=True) for pooling, x in vectors.items()}


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_f32_equals_float64(embed, converted, expected, pooling):
    assert np.linalg.norm(embed(converted["f32"], LINES, "--pooling", pooling) - expected[pooling], axis=1).max() < 1e-5


@pytest.mark.parametrize("mix", ["f16", "q8_0"])
def test_both_programs_keep_the_cosine(embed, converted, expected, mix):
    ours = (embed(converted[mix], LINES) * expected["mean"]).sum(1)
    peer = llama_cpp.Llama(str(converted[mix]), embedding=True, verbose=False)
    theirs = (np.array(peer.embed(LINES[:-1], normalize=True)) * expected["mean"][:-1]).sum(1)
    print(f"\n{mix}: the least cosine is {ours.min():.6f}, and llama.cpp's {theirs.min():.6f}")
    assert ours.min() > 0.999
    # This shows that the file has llama.cpp's layout.
    assert theirs.min() > 0.99


def test_ids_equal_its_own_tokenizers(tensorite, minilm, converted, tmp_path):
    own = own_tokenizer(minilm)
    characters = [chr(code) for code in [*range(0xD800), *range(0xE000, 0x1F700), *range(0x20000, 0x30000, 16)]]
    for text in [varied_text(3), " ".join(f"a{character}b" for character in characters), *LONG_RUNS.values()]:
        (tmp_path / "text").write_bytes(text.encode())
        ours = json.loads(tensorite("tokenize", converted["q8_0"], "-f", tmp_path / "text").stdout)
        assert np.array_equal(ours, own.encode(text, add_special_tokens=False).ids)
