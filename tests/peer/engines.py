"""The logits of a GGUF file, `[tokens, vocabulary]`, from our program and from llama.cpp."""

import ctypes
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


log: list[str] = []
"""What llama.cpp said during the last call of `peer_logits`."""


@lib.llama_log_callback
def _keep_log(_level: int, text: bytes, _data: object) -> None:
    log.append(text.decode(errors="replace"))


def _load_device(plugin: Path) -> int:
    ggml = ctypes.CDLL(lib.llama_cpp._lib._name)
    ggml.ggml_backend_load.restype = ggml.ggml_backend_reg_dev_get.restype = ctypes.c_void_p
    registry = ggml.ggml_backend_load(os.fsencode(plugin))
    assert registry, "".join(log)
    return ggml.ggml_backend_reg_dev_get(ctypes.c_void_p(registry), ctypes.c_size_t(0))


def peer_logits(
    model: Path,
    tokens: Sequence[int],
    batch: int,
    plugin: Path | None = None,
    flash: bool = True,
    cache: str = "f16",
    adapter: Path | None = None,
) -> np.ndarray:
    """On ggml's CPU code or a plug-in. It uses the C API, since `Llama` needs a vocabulary."""
    log.clear()
    lib.llama_log_set(_keep_log, None)
    lib.llama_backend_init()
    with ExitStack() as cleanup:
        # A plug-in stays loaded, so even ggml's own runs must say which devices to use.
        devices = (ctypes.c_void_p * 2)(plugin and _load_device(plugin), None)
        placement = lib.llama_model_default_params()
        placement.devices = ctypes.cast(devices, ctypes.c_void_p)
        weights = lib.llama_model_load_from_file(os.fsencode(model), placement)
        assert weights, f"llama.cpp cannot load {model}"
        cleanup.callback(lib.llama_model_free, weights)
        vocabulary = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(weights))

        options = lib.llama_context_default_params()
        options.n_ctx = options.n_batch = options.n_ubatch = len(tokens)
        options.n_threads = options.n_threads_batch = min(len(os.sched_getaffinity(0)), 1 + batch // 8)
        options.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
        options.type_k = options.type_v = getattr(lib, f"GGML_TYPE_{cache.upper()}")
        context = lib.llama_init_from_model(weights, options)
        assert context, f"llama.cpp cannot make a context for {model}"
        cleanup.callback(lib.llama_free, context)
        if adapter:
            loaded = lib.llama_adapter_lora_init(weights, os.fsencode(adapter))
            assert loaded, "".join(log)
            assert (
                lib.llama_set_adapters_lora(
                    context, (lib.llama_adapter_lora_p_ctypes * 1)(loaded), 1, (ctypes.c_float * 1)(1)
                )
                == 0
            )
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
