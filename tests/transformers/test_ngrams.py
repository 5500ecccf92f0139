"""The ways in which a folder may hold Qwen4-Exp's table of n-grams, and the constants of its hash."""

import json

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from tiny import BOUND, MODELS, error, our_logits

TOKENS = [54, 40, 32, 17, 19, 2, 32, 32, 11, 52, 41, 58, 4, 38, 62, 46]
MODULE = "model.layers.0.ple.ple_embedding"
SHARDS = [f"{MODULE}.ngram_embedding.shard_{number}.weight" for number in range(3)]
MULTIPLIERS = f"{MODULE}.layer_multipliers"


def saved(folder, **settings):
    tiny.save(folder, MODELS["qwen4_exp_text"] | settings)
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def exact(folder, tensors):
    save_file(tensors, folder / "model.safetensors")
    return tiny.exact_logits(tiny.load(folder), TOKENS)


@pytest.fixture
def logits(tensorite, convert):
    def of_folder(folder, tensors):
        save_file(tensors, folder / "model.safetensors")
        return our_logits(tensorite, convert(folder), TOKENS)

    return of_folder


def test_constants_that_are_not_stored_follow_from_the_configuration(logits, tmp_path):
    tensors = saved(tmp_path, seed=99, ngram_size=5)
    expected = exact(tmp_path, tensors)
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    assert len(floats) == len(tensors) - 3 and error(logits(tmp_path, floats), expected) < BOUND


def test_stored_constants_overrule_it(logits, tmp_path):
    tensors = saved(tmp_path)
    usual = exact(tmp_path, tensors)
    tensors[MULTIPLIERS] -= 2
    expected = exact(tmp_path, tensors)
    assert error(logits(tmp_path, tensors), expected) < BOUND < error(usual, expected)


def test_the_table_may_be_one_tensor(logits, tmp_path):
    tensors = saved(tmp_path)
    expected = exact(tmp_path, tensors)
    tensors[f"{MODULE}.ngram_embedding.weight"] = torch.cat([tensors.pop(name) for name in SHARDS])
    assert error(logits(tmp_path, tensors), expected) < BOUND


def test_shards_in_fp8_share_one_scale(logits, tmp_path):
    tensors, scale = saved(tmp_path), torch.tensor(0.003)
    codes = {name: (tensors[name] / scale).to(torch.float8_e4m3fn) for name in SHARDS}
    expected = exact(tmp_path, tensors | {name: it.float() * scale for name, it in codes.items()})
    config = MODELS["qwen4_exp_text"] | {"quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert (
        error(logits(tmp_path, tensors | codes | {f"{MODULE}.ngram_embedding.weight_scale": scale}), expected) < BOUND
    )


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        (SHARDS[1], None, "and the model needs 240"),
        (SHARDS[1], torch.zeros(86, 8), "shard_1.weight is [86, 8]"),
        (MULTIPLIERS, torch.tensor([3, -5, 7]), "layer_multipliers: it has a negative value"),
        (MULTIPLIERS, torch.ones(3), "config.json implies I64 [3]"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(name, tensor, words, tensorite, tmp_path):
    tensors = saved(tmp_path) | {name: tensor}
    save_file({name: it for name, it in tensors.items() if it is not None}, tmp_path / "model.safetensors")
    assert words in tensorite("convert", tmp_path, tmp_path / "model.gguf", "--type", "f32", may_refuse=True).stderr
