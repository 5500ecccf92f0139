"""The GPT-2 example against Transformers, and tensors to and from PyTorch."""

import runpy
from pathlib import Path

import numpy as np
import tensorite as ts
import torch
from huggingface_hub import snapshot_download
from transformers import GPT2LMHeadModel

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/python/gpt2.py"


def test_the_example_gives_the_tokens_of_transformers_with_a_few_plans():
    assert len(EXAMPLE.read_text().splitlines()) < 60
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = Path(snapshot_download("openai-community/gpt2", allow_patterns=files))
    ours, theirs = runpy.run_path(str(EXAMPLE))["Gpt2"](folder), GPT2LMHeadModel.from_pretrained(folder)
    plans = ts.plans_compiled()
    for prompt in ["Alan Turing theorized that computers would", "The"]:
        tokens = ts.Tokenizer(folder / "tokenizer.json").encode(prompt)
        expected = theirs.generate(torch.tensor([tokens]), max_new_tokens=40, do_sample=False)[0, len(tokens) :]
        assert list(ours.generate(tokens, 40)) == expected.tolist()
    assert ts.plans_compiled() - plans < 6


def test_tensors_cross_by_dlpack():
    tensor = torch.arange(12.0).reshape(3, 4).T
    assert torch.equal(torch.from_dlpack(ts.from_dlpack(tensor) * 2), tensor * 2)
    np.testing.assert_array_equal((ts.ones(3) + tensor).numpy(), tensor.numpy() + 1)
