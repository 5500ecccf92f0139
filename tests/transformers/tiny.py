"""Small random models in Transformers, and their logits there and in our program."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from conftest import Program

Config = dict[str, Any]

# The worst row's error over its norm. Nearly all of it is the rounding of our f16 cache.
BOUND = 2e-3

_listed = json.loads((Path(__file__).parents[2] / "crates/models/tests/families.json").read_text())
MODELS: dict[str, Config] = {
    name: {"model_type": name.split()[0]} | _listed["common"] | own for name, own in _listed["models"].items()
}
"""The `config.json` of each decoder. The Rust tests read the same list."""


def randomize(model: torch.nn.Module) -> None:
    """Give every stored tensor values that matter: gains near 1, and the rest near 0."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        is_gain = "norm" in name.lower() and "bias" not in name or name.endswith(("scale", "scalar", ".D"))
        # These families store a gain as its distance from 1.
        is_offset = model.config.model_type.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next", "qwen4"))
        tensor.normal_(float(is_gain and (not is_offset or "linear_attn" in name)), 0.1)
        if model.config.model_type.startswith("gemma4") and "q_norm" in name:
            # Its scores have no factor, so trained gains are small.
            tensor /= len(tensor) ** 0.5
        if model.config.model_type == "gpt_oss" and name.endswith(("sinks", "gate_up_proj_bias")):
            # Sinks that draw attention, and gates that reach their limit.
            tensor *= 30


def save(folder: Path, config: Config, loader: type = transformers.AutoModelForCausalLM) -> None:
    """Save a random model, with config.json as it is given and not as Transformers would rewrite it."""
    (folder / "config.json").write_text(json.dumps(config))
    model = loader.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=torch.float32)
    randomize(model)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))


def load(folder: Path, loader: type = transformers.AutoModelForCausalLM) -> torch.nn.Module:
    """In float64. The default attention drops Gemma 2's cap on the scores, and the default experts lack this type."""
    options = {"experts_implementation": "eager"}
    if json.loads((folder / "config.json").read_text())["model_type"] == "gemma2":
        options["attn_implementation"] = "eager"
    return loader.from_pretrained(folder, dtype=torch.float64, **options)


def exact_logits(model: torch.nn.Module, tokens: Sequence[int]) -> np.ndarray:
    with torch.no_grad():
        return model(torch.tensor([tokens]), return_dict=True, use_cache=False).logits[0].numpy()


def our_logits(tensorite: Program, model: Path, tokens: Sequence[int], *flags: object) -> np.ndarray:
    output = model.with_suffix(".npy")
    tensorite("logits", model, "--tokens", ",".join(map(str, tokens)), "-o", output, "--device", "cpu", "-t", 1, *flags)
    return np.load(output)


def error(found: np.ndarray, expected: np.ndarray) -> float:
    assert found.shape == expected.shape
    return float((np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max())
