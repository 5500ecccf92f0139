"""Fixtures for the checks against Transformers.

The environment names the program under test (`TENSORITE`). Run the checks with a Python that has `torch` and
`requirements.txt`.
"""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

Program = Callable[..., subprocess.CompletedProcess[str]]


@pytest.fixture(scope="session")
def tensorite(tmp_path_factory: pytest.TempPathFactory) -> Program:
    """Run our program with a cache of its own: `tensorite("inspect", file).stdout`.

    It must succeed. With `may_refuse=True` it may also exit with 1, as it does for input that it refuses.
    """
    if not os.environ.get("TENSORITE"):
        pytest.fail("set TENSORITE, as conftest.py describes", pytrace=False)
    program = Path(os.environ["TENSORITE"]).resolve(strict=True)
    environment = os.environ | {"TENSORITE_CACHE": str(tmp_path_factory.mktemp("cache"))}

    def run(*arguments: object, may_refuse: bool = False, stdin: str = "") -> subprocess.CompletedProcess[str]:
        words = [str(word) for word in (program, *arguments)]
        done = subprocess.run(
            words, env=environment, input=stdin, capture_output=True, encoding="utf-8", errors="replace", check=False
        )
        allowed = (0, 1) if may_refuse else (0,)
        assert done.returncode in allowed, f"{' '.join(words)} exited with {done.returncode}:\n{done.stderr[-4000:]}"
        return done

    return run


@pytest.fixture
def convert(tensorite: Program, tmp_path: Path) -> Callable[..., Path]:
    def converted(folder: Path, mix: str = "f32") -> Path:
        tensorite("convert", folder, tmp_path / "model.gguf", "--type", mix)
        return tmp_path / "model.gguf"

    return converted


@pytest.fixture
def embed(tensorite: Program, tmp_path: Path) -> Callable[..., np.ndarray]:
    def vectors(model: Path, lines: list[str]) -> np.ndarray:
        tensorite("embed", model, "-f", "-", "-o", tmp_path / "out.npy", "--device", "cpu", stdin="\n".join(lines))
        return np.load(tmp_path / "out.npy")

    return vectors
