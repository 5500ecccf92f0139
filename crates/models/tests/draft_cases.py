"""Writes draft_cases.jsonl: what Transformers' layer for multi-token prediction gives for tiny models, in float64.

Run it with a Python that has `tests/transformers/requirements.txt`. The weights are not stored: `drafts.rs` computes
them from each tensor's place and mean.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.modeling_layers import MtpLayer

HERE = Path(__file__).parent
NAMES = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "glm4_moe", "glm4_moe_lite", "deepseek_v3"]
TOKENS = torch.tensor([[(7 * at * at + at // 3) % 64 for at in range(72)]])
# The layer reads the positions from each of these on.
STARTS = [0, 41]


def values(place: int, shape: torch.Size, mean: int) -> torch.Tensor:
    bits = (np.arange(np.prod(shape), dtype=np.uint32) + np.uint32(place << 20)) * np.uint32(2654435761)
    bits = (bits ^ bits >> 15) * np.uint32(2246822519)
    return torch.tensor(mean + 0.3 * (bits / 2**32 - 0.5)).reshape(shape)


def published(key: str, is_qwen: bool) -> str:
    """The name that a folder has for one of the layer's tensors."""
    module, rest = key.split(".", 1)
    if not is_qwen:
        return "model.layers.2." + {"mtp_block": rest, "post_norm": "shared_head.norm.weight"}.get(module, key)
    modules = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}
    return f"mtp.{modules.get(module, 'layers.0')}.{rest}"


def follow(model: torch.nn.Module, layer: MtpLayer, hidden: torch.Tensor, start: int) -> torch.Tensor:
    """The layer's hidden states, from the model's at `start` and after."""
    count = hidden.shape[1]
    positions = torch.arange(start, start + count)[None]
    is_sectioned = model.config.model_type.startswith("qwen3_5")
    turns = model.model.rotary_emb(hidden, positions.expand(3, 1, -1) if is_sectioned else positions)
    mask = torch.full((1, 1, count, count), -torch.inf, dtype=torch.float64).triu(1)
    return layer(model.model.embed_tokens(TOKENS[:, start + 1 :][:, :count]), hidden, turns, mask, positions, None)


def case(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    config, is_qwen = transformers.AutoConfig.for_model(**settings), name.startswith("qwen")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float64, experts_implementation="eager")
    layer = MtpLayer(model.config, type(model.model.layers[1]), type(model.model.norm), 1).double().eval()
    tensors = model.state_dict() | {published(key, is_qwen): value for key, value in layer.state_dict().items()}
    listed = []
    for place, (key, tensor) in enumerate(tensors.items()):
        # Qwen stores most gains as their distance from 1.
        mean = int("norm" in key and (not is_qwen or "linear_attn" in key))
        tensor.copy_(values(place, tensor.shape, mean))
        listed.append([key, list(tensor.shape), mean])

    hidden, logits = model.eval().model(TOKENS[:, :70], use_cache=False).last_hidden_state, []
    for start in STARTS:
        # The second guess comes from the first one's hidden state.
        first = follow(model, layer, hidden[:, start:], start)[:, -1:]
        both = follow(model, layer, torch.cat([hidden[:, start:], first], 1), start)[0, -2:]
        logits.append([round(value, 5) for value in model.lm_head(both).flatten().tolist()])
    return {"tensors": listed, "tokens": TOKENS[0].tolist(), "starts": STARTS, "logits": logits}


families = json.loads((HERE / "families.json").read_text())
with torch.no_grad(), (HERE / "draft_cases.jsonl").open("w") as file:
    for name in NAMES:
        settings = {"model_type": name} | families["common"] | families["models"][name]
        # Transformers changes what it is given.
        own = case(name, json.loads(json.dumps(settings))) | {"config": settings}
        print(json.dumps(own, separators=(",", ":")), file=file)
