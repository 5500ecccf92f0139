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


@pytest.fixture(scope="session")
def dist() -> Path:
    if not os.environ.get("DIST"):
        pytest.fail("set DIST, as conftest.py describes", pytrace=False)
    return Path(os.environ["DIST"]).resolve(strict=True)


@pytest.fixture
def package(dist: Path, tmp_path: Path) -> Path:
    """A copy of the package, far from where it was built."""
    return shutil.copytree(dist, tmp_path / "новая папка" / "with spaces", symlinks=True)


@pytest.fixture(scope="session")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A small random llama with no vocabulary, in three formats."""
    path, width, random = tmp_path_factory.mktemp("model") / "llama.gguf", 128, np.random.default_rng(1)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(64)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    layer = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    for index, name in enumerate(["token_embd", "output", *(f"blk.0.{name}" for name in layer)]):
        kind = gguf.GGMLQuantizationType[["F16", "Q8_0", "Q4_0"][index % 3]]
        values = random.normal(0, width**-0.5, (width, width)).astype(np.float32)
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
