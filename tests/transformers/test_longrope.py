"""Phi's LongRoPE, whose table of divisors changes when a sequence passes the original length."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from tiny import BOUND, MODELS, error, our_logits

ORIGINAL = 32
TOKENS = np.random.default_rng(0).integers(64, size=48).tolist()


@pytest.fixture
def folder(tmp_path):
    tables = {"short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5], "long_factor": [3.0, 4.0, 6.0, 9.0, 14.0, 20.0]}
    rope = {"rope_scaling": {"type": "longrope"} | tables, "original_max_position_embeddings": ORIGINAL}
    tiny.save(tmp_path, MODELS["phi3"] | rope | {"eos_token_id": None, "bos_token_id": None})
    return tmp_path


@pytest.mark.parametrize("length", [ORIGINAL, ORIGINAL + 1, len(TOKENS)])
def test_the_length_of_a_sequence_chooses_the_table_for_all_its_tokens(length, folder, tensorite, convert):
    exact, model = tiny.exact_logits(tiny.load(folder), TOKENS[:length]), convert(folder)
    for batch in (length, 7):
        assert error(our_logits(tensorite, model, TOKENS[:length], "--batch", batch), exact) < BOUND


def test_a_reply_that_passes_the_original_length_goes_on_with_the_long_table(folder, tensorite, convert):
    letters = [chr(code) for code in range(ord("0"), ord("0") + 63)]
    tokenizer = transformers.GPT2Tokenizer(dict(zip([*letters, "00"], range(64), strict=True)), [("0", "0")])
    tokenizer.bos_token = tokenizer.eos_token = tokenizer.unk_token = None
    tokenizer.save_pretrained(folder)
    prompt, model = tokenizer.decode(TOKENS[:24]), tiny.load(folder)
    tokens = start = tokenizer.encode(prompt)
    for _ in range(20):
        tokens = [*tokens, int(tiny.exact_logits(model, tokens)[-1].argmax())]
    done = tensorite("run", convert(folder), "--raw", "-p", prompt, "-n", 20, "--temp", 0, "--device", "cpu")
    assert done.stdout.strip().removeprefix(prompt) == tokenizer.decode(tokens[len(start) :])
    inputs = {"input_ids": torch.tensor([start]), "attention_mask": torch.ones(1, len(start))}
    assert model.generate(**inputs, max_new_tokens=20, do_sample=False)[0].tolist() == tokens
