"""Folders whose matrices are 8-bit floats with scales, as MiniMax, DeepSeek, Qwen and Mistral publish them."""

import json

import numpy as np
import pytest
import tiny
import torch
from gguf import GGUFReader
from safetensors.torch import load_file, save_file
from tiny import MODELS
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

QUERY = "model.layers.0.self_attn.q_proj.weight"


def their_values(codes, scales, block):
    """Transformers' conversion takes whole blocks only, and its kernels take the last ones in part."""
    rows, columns = codes.shape
    padded = torch.nn.functional.pad(codes.float(), (0, -columns % block[1], 0, -rows % block[0]))
    return Fp8Dequantize(None)._dequantize_one(padded, scales, torch.float32)[:rows, :columns].contiguous()


def quantized(folder, family, block, scale_type=torch.float32):
    """Saves a model with random codes, and gives its tensors in both forms."""
    tiny.save(folder, MODELS[family])
    plain = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    packed = dict(plain)
    for name in [name for name, tensor in plain.items() if tensor.dim() == 2 and "layers." in name]:
        shape = plain[name].shape
        codes = (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
        grid = [-(-size // step) for size, step in zip(shape, block, strict=True)] if block else []
        scales = ((1 + torch.rand(grid)) / 1000).to(scale_type)
        packed |= {name: codes, f"{name}_scale_inv": scales}
        packed[name.replace(".weight", ".activation_scale")] = torch.ones(())
        plain[name] = their_values(codes, scales, block or shape)
    return plain, packed


def saved_and_converted(tensorite, folder, tensors, settings=None, **options):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    save_file(tensors, folder / "model.safetensors")
    return tensorite("convert", folder, folder / "model.gguf", "--type", "f32", **options)


def contents(folder):
    return {tensor.name: np.array(tensor.data) for tensor in GGUFReader(folder / "model.gguf").tensors}


@pytest.mark.parametrize("name", ["llama", "minimax_m2", "deepseek_v3", "qwen3_next"])
@pytest.mark.parametrize(
    ("block", "scale_type"), [([8, 16], torch.float32), ([7, 5], torch.bfloat16), (None, torch.float32)]
)
def test_it_converts_to_the_file_that_its_values_give(name, block, scale_type, tensorite, tmp_path):
    plain, packed = quantized(tmp_path, name, block, scale_type)
    saved_and_converted(tensorite, tmp_path, plain)
    expected = contents(tmp_path)
    saved_and_converted(tensorite, tmp_path, packed, {"quant_method": "fp8", "weight_block_size": block})
    np.testing.assert_equal(contents(tmp_path), expected)


@pytest.mark.parametrize(
    ("change", "lost", "words"),
    [
        ({}, f"{QUERY}_scale_inv", "q_proj.weight: it is in FP8, and its scales"),
        ({"weight_block_size": [4, 16]}, None, "quantization_config implies"),
        ({"weight_block_size": [0, 16]}, None, "weight_block_size"),
        ({"expert_dtype": "fp4"}, None, "expert_dtype"),
        ({"quant_method": "compressed-tensors"}, None, "compressed-tensors"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(change, lost, words, tensorite, tmp_path):
    _, packed = quantized(tmp_path, "llama", [8, 16])
    packed.pop(lost, None)
    settings = {"quant_method": "fp8", "weight_block_size": [8, 16]} | change
    assert words in saved_and_converted(tensorite, tmp_path, packed, settings, may_refuse=True).stderr
    assert not (tmp_path / "model.gguf").exists()
