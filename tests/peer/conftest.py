"""Fixtures for the checks against llama.cpp.

The environment names the program under test (`TENSORITE`), the CPU plug-in (`PLUGIN`) and the peer's folder (`PEER`).
Run the checks with the peer's Python, which has `llama_cpp`, `gguf` and `numpy`; add `pytest` and `huggingface_hub`.
"""

import hashlib
import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

Program = Callable[..., subprocess.CompletedProcess[str]]


def path_from_environment(name: str) -> Path:
    if not os.environ.get(name):
        pytest.fail(f"set {name}, as conftest.py describes", pytrace=False)
    return Path(os.environ[name]).resolve(strict=True)


def run(*command: object, **variables: object) -> subprocess.CompletedProcess[str]:
    """Run a program that must succeed, with more environment variables, and capture its output."""
    words = [str(word) for word in command]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(
        words, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", check=False
    )
    assert done.returncode == 0, f"{' '.join(words)} exited with {done.returncode}:\n{done.stderr[-4000:]}"
    return done


@pytest.fixture(scope="session")
def tensorite() -> Program:
    """Run our program: `tensorite("inspect", file).stdout`."""
    program = path_from_environment("TENSORITE")
    return lambda *arguments: run(program, *arguments)


@pytest.fixture(scope="session")
def peer() -> Path:
    """The peer's folder."""
    return path_from_environment("PEER")


@pytest.fixture(scope="session")
def llama(peer: Path) -> Program:
    """Run one of the peer's programs: `llama("quantize", source, target, "q4_0")`."""
    return lambda name, *arguments: run(peer / "build" / "bin" / f"llama-{name}", *arguments)


@pytest.fixture(scope="session")
def plugin() -> Path:
    """The CPU back end's library."""
    return path_from_environment("PLUGIN")


@pytest.fixture(scope="session")
def ggml_cpu(peer: Path) -> Path:
    """The peer's own CPU back end."""
    return (peer / "build" / "bin" / "libggml-cpu.so").resolve(strict=True)


@pytest.fixture(scope="session")
def smollm2(peer: Path) -> Path:
    """SmolLM2's folder from the hub, downloaded once."""
    from huggingface_hub import hf_hub_download

    folder = peer / "models" / "smollm2"
    tokenizer = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
    for name in ["config.json", "generation_config.json", "model.safetensors", *tokenizer]:
        if not (folder / name).exists():
            hf_hub_download(SMOLLM2, name, local_dir=folder)
    return folder


@pytest.fixture(scope="session")
def smollm2_f16(tensorite: Program, smollm2: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """SmolLM2 as our converter writes it today, in a folder named by its hash, so that nothing cached goes stale."""
    fresh = tmp_path_factory.mktemp("smollm2") / "f16.gguf"
    tensorite("convert", smollm2, fresh, "--type", "f16")
    with fresh.open("rb") as file:
        folder = smollm2.with_name(f"smollm2-gguf-{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}")
    for stale in set(folder.parent.glob("smollm2-gguf-*")) - {folder}:
        shutil.rmtree(stale)
    folder.mkdir(exist_ok=True)
    return Path(shutil.move(fresh, folder / fresh.name))


@pytest.fixture(scope="session")
def smollm2_by_peer(llama: Program, smollm2_f16: Path) -> Callable[[str], Path]:
    """SmolLM2 as llama-quantize makes it: `smollm2_by_peer("q4_k_m")`."""

    def quantized(mix: str) -> Path:
        target = smollm2_f16.with_name(f"peer-{mix}.gguf")
        if not target.exists():
            partial = target.with_suffix(".partial")
            llama("quantize", smollm2_f16, partial, mix)
            partial.rename(target)
        return target

    return quantized
