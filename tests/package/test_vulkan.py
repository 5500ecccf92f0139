"""The Vulkan plug-in: with no driver, and on lavapipe under the validation layers.

`LAVAPIPE` names a conda prefix with `mesa-lavapipe` and `vulkan-validation-layers`. Lavapipe spends most of its time
compiling, so each kind of device takes a share of the ops. With `LAVAPIPE_ALL=1` each takes them all.
"""

import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from programs import NEEDS_SEARCH, assert_needs_only_system_libraries
from test_command import listing, logits

PLUGIN = "lib/tensorite/libtensorite_vulkan.so"
SUBGROUP_OPS = "attention delta_rule expert_matmul rms_norm sample softmax sum tiles top_k"
LOCAL_OPS = "rope add gelu softplus linear_recurrence short_convolution"
# By tier and size of subgroups: the features to turn off, and the ops.
DEVICES = {
    ("coopmat2", 8): ("mapping", f"matmul tiles attention buffer stream copy get_rows set_rows {LOCAL_OPS} gradient"),
    ("int-dot", 16): ("", f"fusion {SUBGROUP_OPS}"),
    ("plain", 4): ("int-dot,f16,int64", SUBGROUP_OPS),
    ("coopmat", 8): ("coopmat2", "attention expert_matmul"),
}


@pytest.fixture(scope="module")
def lavapipe(tmp_path_factory):
    """The variables that select it."""
    if not os.environ.get("LAVAPIPE"):
        pytest.skip("LAVAPIPE does not name a software driver")
    prefix, cache = Path(os.environ["LAVAPIPE"]), tmp_path_factory.mktemp("cache")
    return {
        "LD_LIBRARY_PATH": prefix / "lib",
        "VK_ICD_FILENAMES": prefix / "share/vulkan/icd.d/lvp_icd.x86_64.json",
        "VK_LAYER_PATH": prefix / "share/vulkan/explicit_layer.d",
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "true",
        "GALLIVM_PERF": "nopt",
        "XDG_CACHE_HOME": cache,
    }


def test_it_is_small_and_opens_the_loader_itself(dist):
    assert (dist / PLUGIN).stat().st_size <= 15e6
    assert_needs_only_system_libraries(dist / PLUGIN)


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"VK_ICD_FILENAMES": "/no/such/driver.json"}, "there is no Vulkan (loader|driver)"),
        ({"TENSORITE_VULKAN_DISABLE": "coopmat,warp"}, 'TENSORITE_VULKAN_DISABLE: unknown feature "warp"'),
    ],
)
def test_it_says_why_it_has_no_device(dist, variables, reason):
    assert re.search(reason, listing(dist / "bin/tensorite", **variables)[1][str(dist / PLUGIN)])


def test_the_layers_are_loaded(dist, lavapipe):
    """The loader passes over a layer that it cannot find, which would be silent too."""
    variables = {name: str(value) for name, value in lavapipe.items()} | {"VK_LOADER_DEBUG": "layer"}
    done = subprocess.run([dist / "bin/tensorite", "devices"], env=variables, capture_output=True, check=True)
    assert b'Insert instance layer "VK_LAYER_KHRONOS_validation"' in done.stderr


@pytest.mark.full
def test_every_tier_conforms_and_the_layers_are_silent(dist, lavapipe):
    program, jobs = dist / "bin/tensorite", []
    for (tier, subgroup), (off, ops) in DEVICES.items():
        variables = lavapipe | {"LP_NATIVE_VECTOR_WIDTH": 32 * subgroup, "TENSORITE_VULKAN_DISABLE": off}
        found = listing(program, **variables)[0]["vulkan0"]["capabilities"]
        assert (found["tier"], found["subgroup"]) == (tier, str(subgroup))
        shares = [[]] if os.environ.get("LAVAPIPE_ALL") else [["--op", op] for op in ops.split()]
        jobs += [(share, {name: str(value) for name, value in variables.items()}) for share in shares]

    def check(job):
        command = [program, "check", "--quick", "--json", "--device", "vulkan0", *job[0]]
        return subprocess.run(command, env=job[1], capture_output=True, text=True, timeout=4800, check=False)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for job, done in zip(jobs, pool.map(check, jobs), strict=True):
            # The layers write to standard output.
            assert done.returncode == 0 and "Validation" not in done.stdout + done.stderr, (job, done)
            *others, total = map(json.loads, done.stdout.splitlines())
            assert total["failed"] == 0 and total["passed"] > 0
            assert all(re.search(NEEDS_SEARCH, case["reason"]) for case in others)


def test_a_model_runs_as_on_the_reference_and_only_when_named(dist, lavapipe, model, tmp_path):
    program, variables = dist / "bin/tensorite", lavapipe | {"LP_NATIVE_VECTOR_WIDTH": 256, "TENSORITE_CACHE": tmp_path}
    assert not listing(program, **variables)[0]["vulkan0"]["default"]
    exact = logits(program, model, tmp_path, "--device", "reference")
    for flags in (["--batch", 40, "--profile", tmp_path / "trace.json"], ["--batch", 1]):
        found = logits(program, model, tmp_path, "--device", "vulkan0", *flags, **variables)
        # Six products and attention follow one another, and each rounds two operands by up to 2^-11.
        assert np.linalg.norm(found - exact) < 14 * 2**-11 * np.linalg.norm(exact)
    assert len(list((tmp_path / "vulkan").iterdir())) == 1
