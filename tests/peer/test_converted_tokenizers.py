"""llama.cpp loads a converted model, whatever its tokenizer is, though it reads only the keys that come nearest."""

import runpy
from pathlib import Path
from random import Random

import llama_cpp
import pytest

PIPELINES = runpy.run_path(str(Path(__file__).parents[1] / "transformers" / "pipelines.py"))


@pytest.mark.parametrize("seed", range(30))
def test_the_peer_loads_a_random_pipeline(tensorite, tmp_path, seed):
    made = PIPELINES["tokenizer"](Random(seed))
    made.post_processor = None
    made.save(str(tmp_path / "tokenizer.json"))
    PIPELINES["save_model"](tmp_path, rows := made.get_vocab_size() + 3)
    tensorite("convert", tmp_path, tmp_path / "model.gguf", "--type", "f32")
    assert llama_cpp.Llama(str(tmp_path / "model.gguf"), n_ctx=64, verbose=False).n_vocab() == rows
