"""The CUDA plug-in: with no driver, and on the emulator in a driver's place. The package must be built with nvcc."""

import ctypes.util
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from programs import NEEDS_SEARCH, assert_needs_only_system_libraries, run
from test_command import listing, logits

PLUGIN = "lib/tensorite/libtensorite_cuda.so"
EMULATOR = Path(__file__).parents[2] / "backends/cuda/emulator"
OLDER = ["ada", "turing"]


@pytest.fixture(scope="module", params=["hopper", *(pytest.param(chip, marks=pytest.mark.full) for chip in OLDER)])
def driver(request, dist):
    """The folder of an emulated chip's `libcuda.so.1`."""
    run("make", "-j", os.cpu_count(), "-C", EMULATOR, f"CHIP={request.param}", f"TARGET={dist.parent}")
    return dist.parent / "cuda-emulator" / request.param


def test_it_is_small_and_needs_no_library_of_nvidias(dist):
    assert (dist / PLUGIN).stat().st_size <= 20e6
    assert_needs_only_system_libraries(dist / PLUGIN)


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="this machine has a driver")
def test_with_no_driver_it_says_so(dist):
    assert "there is no NVIDIA driver" in listing(dist / "bin/tensorite")[1][str(dist / PLUGIN)]


def test_the_kernels_conform(dist, driver):
    output = run(dist / "bin/tensorite", "check", "--quick", "--device", "cuda0", "--json", LD_LIBRARY_PATH=driver)
    *others, total = map(json.loads, output.splitlines())
    assert total["failed"] == 0 and total["passed"] > 900
    assert all(re.search(NEEDS_SEARCH, case["reason"]) for case in others)


def test_a_model_runs_on_a_gpu_as_on_the_reference(dist, driver, model, tmp_path):
    program = dist / "bin/tensorite"
    devices = listing(program, LD_LIBRARY_PATH=driver)[0]
    assert devices["cuda0"]["default"] and devices["cuda1"]["guid"] == devices["cuda0"]["guid"]
    assert devices["cuda0"]["capabilities"]["kernels"] == ("hopper" if driver.name == "hopper" else "portable")
    exact = logits(program, model, tmp_path, "--device", "reference")
    for batch in (40, 7, 1):
        found = logits(program, model, tmp_path, "--device", "cuda1", "--batch", batch, LD_LIBRARY_PATH=driver)
        # Six products and attention follow one another, and each rounds two operands by up to 2^-11.
        assert np.linalg.norm(found - exact) < 14 * 2**-11 * np.linalg.norm(exact)


def test_ggmls_op_tests_get_the_precision_that_they_ask_for(dist, driver):
    if not os.environ.get("PEER"):
        pytest.skip("PEER does not name llama.cpp")
    program = Path(os.environ["PEER"], "build/bin/test-backend-ops")
    cases = ("-b", "tensorite-cuda0", "-o", "MUL_MAT_PREC_SRC1_F32", "-p", "m=6")
    output = run(program, *cases, GGML_BACKEND_PATH=dist / PLUGIN, LD_LIBRARY_PATH=driver)
    assert re.search(r"type_a=f16.*OK", output) and "FAIL" not in output
