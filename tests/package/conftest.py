"""Fixtures for the checks of the package, on Linux.

`DIST` names the folder that `cargo xtask dist` wrote, with the archive beside it. `TENSORITE_WITHOUT_CPU` may name the
command as built with `--no-default-features`. The checks need GCC, binutils, `pkg-config`, and Python's `gguf`.
"""

import os
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from programs import save

LAYER = [f"blk.0.{name}" for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]]


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "full: needs a slow emulator, so only .ci/full runs it")


@pytest.fixture(scope="session")
def dist() -> Path:
    if not os.environ.get("DIST"):
        pytest.fail("set DIST, as conftest.py describes", pytrace=False)
    return Path(os.environ["DIST"]).resolve(strict=True)


@pytest.fixture
def package(dist: Path, tmp_path: Path) -> Path:
    """A copy of the package, far from where it was built."""
    return shutil.copytree(dist, tmp_path / "новая папка" / "with spaces", symlinks=True)


def llama(path: Path, width: int) -> gguf.GGUFWriter:
    """The start of a file with one layer: all but its matrices."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(64)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    return writer


@pytest.fixture(scope="session")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A small random llama with no vocabulary, in three formats."""
    path, width, random = tmp_path_factory.mktemp("model") / "llama.gguf", 128, np.random.default_rng(1)
    writer = llama(path, width)
    for index, name in enumerate(["token_embd", "output", *LAYER]):
        kind = gguf.GGMLQuantizationType[["F16", "Q8_0", "Q4_0"][index % 3]]
        values = random.normal(0, width**-0.5, (width, width)).astype(np.float32)
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)
    save(writer)
    return path


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A llama whose tokens are the 256 bytes and three control tokens, and which always answers "Hé€!"."""
    path, width = tmp_path_factory.mktemp("model") / "chat.gguf", 32
    writer = llama(path, width)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"<0x{byte:02X}>" for byte in range(256)] + ["<s>", "<|im_start|>", "<|im_end|>"])
    writer.add_token_types([gguf.TokenType.BYTE] * 256 + [gguf.TokenType.CONTROL] * 3)
    writer.add_bos_token_id(256)
    writer.add_add_space_prefix(False)
    turn = "<|im_start|>{{ m.role[0] }}{{ m.content }}<|im_end|>"
    writer.add_chat_template("{% for m in messages %}" + turn + "{% endfor %}<|im_start|>{{ '\\n' }}")
    # The layer does nothing, so each token of the script leads to the next.
    script, (embedding, output) = [*"\nHé€!".encode(), 258], np.zeros((2, 259, width), np.float32)
    embedding[script[:-1], range(len(script) - 1)] = 1
    output[script[1:], range(len(script) - 1)] = 10
    writer.add_tensor("token_embd.weight", embedding)
    writer.add_tensor("output.weight", output)
    for name in LAYER:
        writer.add_tensor(f"{name}.weight", np.zeros((width, width), np.float32))
    save(writer)
    return path
