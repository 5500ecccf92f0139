"""The wheel as a user meets it: in a new environment, with no Rust and far from the checkout."""

import base64
import hashlib
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def wheel():
    return Path(os.environ.get("WHEEL") or pytest.fail("set WHEEL, as conftest.py describes", pytrace=False)).resolve()


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """Runs a program of the new environment, which is all that is on the path."""
    folder = tmp_path_factory.mktemp("новая папка")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    variables = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TENSORITE_BACKEND_PATH")
    }
    variables["PATH"] = str(folder / "bin")

    def run(*line, check=True):
        return subprocess.run(line, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True, check=check)

    run("python", "-m", "pip", "install", "-q", wheel)
    return run


def test_the_examples_of_the_docs_run(installed):
    examples = re.findall(r"(?ms)^```python\n(.*?)^```$", (ROOT / "docs/python.md").read_text())
    printed = "".join(installed("python", "-c", example).stdout for example in examples)
    assert "Hello" in printed and "'general.name': 'example'" in printed


def test_the_command_is_installed_and_both_find_the_plugins(installed):
    assert installed("tensorite", "--no-such-flag", check=False).returncode == 2
    listing = installed("tensorite", "devices", "-v").stdout
    script = "import tensorite; tensorite.devices(); print(open('/proc/self/maps').read())"
    loaded = installed("python", "-c", script).stdout
    for name in ["cuda", "hip", "vulkan"]:
        plugin = f"site-packages/tensorite/libtensorite_{name}.so"
        assert plugin in listing and plugin in loaded


def test_it_is_for_every_python_from_3_10_and_its_record_is_true(wheel):
    assert "-cp310-abi3-manylinux_2_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        *files, record = archive.namelist()
        digests = [base64.urlsafe_b64encode(hashlib.sha256(archive.read(name)).digest()) for name in files]
        sizes = [archive.getinfo(name).file_size for name in files]
        lines = [f"{a},sha256={b.decode().rstrip('=')},{c}" for a, b, c in zip(files, digests, sizes, strict=True)]
        assert archive.read(record).decode().splitlines() == [*lines, f"{record},,"]


def test_the_stubs_are_those_of_the_module(tmp_path):
    # Pyo3 adds this list, which the package does not use.
    (tmp_path / "allowed").write_text("tensorite._native.__all__")
    line = [sys.executable, "-m", "mypy.stubtest", "--concise", "--allowlist", "allowed", "tensorite._native"]
    subprocess.run(line, cwd=tmp_path, check=True)
