"""A decoder in float64 over a Hugging Face folder.

It reads `config.json` and the safetensors as they are, and knows nothing of GGUF. So it checks the converter's
names, permutations and scaling along with the engine.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

Config = dict[str, Any]


class Weights:
    """The tensors of `model.safetensors`, each widened when it is asked for."""

    def __init__(self, folder: Path) -> None:
        file = np.memmap(folder / "model.safetensors", mode="r")
        start = 8 + int.from_bytes(file[:8].tobytes(), "little")
        self.header, self.data = json.loads(file[8:start].tobytes()), file[start:]

    def __contains__(self, name: str) -> bool:
        return name in self.header

    def __getitem__(self, name: str) -> np.ndarray:
        entry = self.header[name]
        raw = np.asarray(self.data[slice(*entry["data_offsets"])])
        if entry["dtype"] == "BF16":
            values = (raw.view("<u2").astype("<u4") << 16).view("<f4")
        else:
            values = raw.view({"F32": "<f4", "F16": "<f2"}[entry["dtype"]])
        return values.astype(np.float64).reshape(entry["shape"])


def log_softmax(x: np.ndarray) -> np.ndarray:
    x = x.astype(np.float64) - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def rotations(config: Config, head: int, tokens: int) -> np.ndarray:
    """The complex factor of each position and pair, `[tokens, 1, head / 2]`."""
    pairs, base = np.arange(head // 2), config["rope_theta"]
    frequency, magnitude = base ** (-2.0 * pairs / head), 1.0
    if scaling := config.get("rope_scaling"):
        kind, factor = scaling["rope_type"], scaling["factor"]
        original = scaling.get("original_max_position_embeddings")
        if kind == "linear":
            kept = np.zeros(len(pairs))
        elif kind == "llama3":
            turns = original * frequency / (2 * np.pi)
            kept = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
        elif kind == "yarn":
            fast, slow = (head * np.log(original / (2 * np.pi * turns)) / (2 * np.log(base)) for turns in (32, 1))
            kept = np.interp(pairs, [max(np.floor(fast), 0), min(np.ceil(slow), head - 1)], [1, 0])
            magnitude = 1 + np.log(factor) / 10
        else:
            raise ValueError(f"unknown rope scaling {kind}")
        frequency = frequency * (kept + (1 - kept) / factor)
    return magnitude * np.exp(1j * np.arange(tokens)[:, None, None] * frequency)


class Decoder:
    def __init__(self, folder: Path, **overrides: object) -> None:
        self.config: Config = json.loads((folder / "config.json").read_text()) | overrides
        self.weights = Weights(folder)

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        x = self.weights["model.embed_tokens.weight"][list(tokens)]
        for index in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{index}"
            x = x + self.attention(self.norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
            block = self.mixture if "num_experts" in self.config else self.mlp
            x = x + block(self.norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
        head = "model.embed_tokens" if self.config["tie_word_embeddings"] else "lm_head"
        return self.linear(self.norm(x, "model.norm"), head)

    def norm(self, x: np.ndarray, name: str) -> np.ndarray:
        return (
            x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"]) * self.weights[f"{name}.weight"]
        )

    def linear(self, x: np.ndarray, name: str) -> np.ndarray:
        y = x @ self.weights[f"{name}.weight"].T
        return y + self.weights[f"{name}.bias"] if f"{name}.bias" in self.weights else y

    def attention(self, x: np.ndarray, name: str) -> np.ndarray:
        tokens, heads = len(x), self.config["num_attention_heads"]
        size = self.config.get("head_dim") or self.config["hidden_size"] // heads

        def project(part: str) -> np.ndarray:
            y = self.linear(x, f"{name}.{part}_proj").reshape(tokens, -1, size)
            if f"{name}.{part}_norm.weight" in self.weights:
                y = self.norm(y, f"{name}.{part}_norm")
            if part != "v":
                turned = (y[..., : size // 2] + 1j * y[..., size // 2 :]) * rotations(self.config, size, tokens)
                y = np.concatenate([turned.real, turned.imag], -1)
            return y.repeat(heads // y.shape[1], axis=1).swapaxes(0, 1)

        scores = project("q") @ project("k").swapaxes(1, 2) / np.sqrt(size)
        shares = np.exp(log_softmax(np.where(np.tri(tokens, dtype=bool), scores, -np.inf)))
        return self.linear((shares @ project("v")).swapaxes(0, 1).reshape(tokens, -1), f"{name}.o_proj")

    def mlp(self, x: np.ndarray, name: str) -> np.ndarray:
        gate = self.linear(x, f"{name}.gate_proj")
        return self.linear(gate * (1 + np.tanh(gate / 2)) / 2 * self.linear(x, f"{name}.up_proj"), f"{name}.down_proj")

    def mixture(self, x: np.ndarray, name: str) -> np.ndarray:
        shares = np.exp(log_softmax(self.linear(x, f"{name}.gate")))
        shares *= shares >= np.sort(shares)[:, -self.config["num_experts_per_tok"], None]
        if self.config["norm_topk_prob"]:
            shares /= shares.sum(-1, keepdims=True)
        answers = [self.mlp(x, f"{name}.experts.{expert}") for expert in range(self.config["num_experts"])]
        return np.einsum("te,etw->tw", shares, answers)
