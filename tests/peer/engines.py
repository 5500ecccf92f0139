"""The logits of a GGUF file, `[tokens, vocabulary]`, from our program and from llama.cpp."""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import llama_cpp as lib
import numpy as np


def our_logits(
    tensorite: Callable[..., object], model: Path, tokens: Sequence[int], batch: int, *flags: str
) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "logits.npy"
        tensorite("logits", model, "--tokens", ",".join(map(str, tokens)), "--batch", batch, "-o", output, *flags)
        return np.load(output)


@lib.llama_log_callback
def _discard_log(_level: int, _text: bytes, _data: object) -> None:
    pass


def peer_logits(model: Path, tokens: Sequence[int], batch: int) -> np.ndarray:
    """With flash attention and an f16 cache. It uses the C API, since the class `Llama` needs a vocabulary."""
    lib.llama_log_set(_discard_log, None)
    lib.llama_backend_init()
    with ExitStack() as cleanup:
        weights = lib.llama_model_load_from_file(os.fsencode(model), lib.llama_model_default_params())
        assert weights, f"llama.cpp cannot load {model}"
        cleanup.callback(lib.llama_model_free, weights)
        vocabulary = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(weights))

        options = lib.llama_context_default_params()
        options.n_ctx = options.n_batch = options.n_ubatch = len(tokens)
        options.n_threads = options.n_threads_batch = min(len(os.sched_getaffinity(0)), 1 + batch // 8)
        options.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_ENABLED
        context = lib.llama_init_from_model(weights, options)
        assert context, f"llama.cpp cannot make a context for {model}"
        cleanup.callback(lib.llama_free, context)
        work = lib.llama_batch_init(batch, 0, 1)
        cleanup.callback(lib.llama_batch_free, work)

        rows = []
        for start in range(0, len(tokens), batch):
            part = tokens[start : start + batch]
            work.n_tokens = len(part)
            for i, token in enumerate(part):
                work.token[i], work.pos[i], work.logits[i] = token, start + i, True
                work.n_seq_id[i], work.seq_id[i][0] = 1, 0
            assert lib.llama_decode(context, work) == 0
            rows.append(np.ctypeslib.as_array(lib.llama_get_logits(context), (len(part), vocabulary)).copy())
        return np.concatenate(rows)
