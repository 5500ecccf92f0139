"""The HIP plug-in: with no runtime, and on the emulator in a runtime's place.

The package must be built with HIPCC for gfx1100 and gfx90a. `HIP_INCLUDE` may name the folder of HIP 5's headers.
"""

import ctypes.util
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from programs import NEEDS_SEARCH, assert_needs_only_system_libraries, run
from test_command import listing, logits

PLUGIN = "lib/tensorite/libtensorite_hip.so"
ROOT = Path(__file__).parents[2]
# Their wavefronts are 32 and 64 wide.
DEVICES = ["hip0", "hip1"]


@pytest.fixture(scope="module")
def runtime(dist):
    """The folder of the emulated `libamdhip64.so.6`."""
    places = [f"TARGET={dist.parent}", f"HIP_INCLUDE={os.environ.get('HIP_INCLUDE', '/usr/include')}"]
    run("make", "-j", os.cpu_count(), "-C", ROOT / "backends/hip/emulator", *places)
    return dist.parent / "hip-emulator"


def test_it_needs_no_library_of_amds(dist):
    assert_needs_only_system_libraries(dist / PLUGIN)


@pytest.mark.skipif(ctypes.util.find_library("amdhip64") is not None, reason="this machine has a runtime")
def test_with_no_runtime_it_says_so(dist):
    assert "there is no HIP runtime" in listing(dist / "bin/tensorite")[1][str(dist / PLUGIN)]


@pytest.mark.full
def test_its_devices_say_what_they_are_and_are_never_the_default(dist, runtime):
    devices = listing(dist / "bin/tensorite", LD_LIBRARY_PATH=runtime)[0]
    guid = re.search(r"HIP: Guid = .*0x(\w+)", (ROOT / "crates/tensorite/src/guids.rs").read_text())[1]
    for name, chip, wavefront in zip(DEVICES, ["gfx1100 (RDNA 3)", "gfx90a (CDNA 2)"], ["32", "64"], strict=True):
        own = devices[name]
        assert own["description"] == "Emulated GPU (compiled, not run on hardware)" and not own["default"]
        assert (own["capabilities"]["chip"], own["capabilities"]["wavefront"]) == (chip, wavefront)
        assert int(own["guid"].replace("-", ""), 16) == int(guid, 16)


@pytest.mark.full
def test_a_gpu_without_kernels_is_passed_over_with_the_reason(dist, runtime):
    def with_chips(chips):
        return listing(dist / "bin/tensorite", LD_LIBRARY_PATH=runtime, EMULATED_CHIPS=chips)

    assert {"hip0", "hip1"} & set(with_chips("gfx803,gfx90a")[0]) == {"hip1"}
    assert re.search("gfx803.*gfx90a.*TENSORITE_HIP_TARGETS", with_chips("gfx803")[1][str(dist / PLUGIN)])
    assert "hipGetDeviceCount gave 100" in with_chips("")[1][str(dist / PLUGIN)]


# Only the shuffles' lanes differ between the two, so a sample does for the simpler.
@pytest.mark.full
@pytest.mark.parametrize(("device", "sample", "least"), [("hip1", [], 900), ("hip0", ["--op", "fusion"], 30)])
def test_the_kernels_conform(dist, runtime, device, sample, least):
    flags = ("--quick", *sample, "--device", device, "--json")
    *others, total = map(json.loads, run(dist / "bin/tensorite", "check", *flags, LD_LIBRARY_PATH=runtime).splitlines())
    assert total["failed"] == 0 and total["passed"] > least
    assert all(re.search(NEEDS_SEARCH, case["reason"]) for case in others)


@pytest.mark.full
@pytest.mark.parametrize("device", DEVICES)
def test_a_model_runs_as_on_the_reference(dist, runtime, model, tmp_path, device):
    exact = logits(dist / "bin/tensorite", model, tmp_path, "--device", "reference")
    for batch in (40, 7, 1):
        flags = ("--device", device, "--batch", batch)
        found = logits(dist / "bin/tensorite", model, tmp_path, *flags, LD_LIBRARY_PATH=runtime)
        # The roundings are those of the CUDA kernels.
        assert np.linalg.norm(found - exact) < 14 * 2**-11 * np.linalg.norm(exact)
