"""The package's layout, and its command wherever a user puts it."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from programs import build_toy, run

CPU_PLUGIN = "lib/tensorite/libtensorite_cpu.so"


def listing(*command, **options):
    """The devices by name, and the reasons by path."""
    found = json.loads(run(*command, "devices", "--json", **options))
    return {it["name"]: it for it in found["devices"]}, {it["path"]: it["reason"] for it in found["skipped"]}


def assert_at_home(package, *command, **options):
    devices, skipped = listing(*command, **options)
    assert devices["cpu"]["origin"] == "built in" and devices["cpu"]["default"]
    assert 0 < devices["cpu"]["memory"]["free"] <= devices["cpu"]["memory"]["total"]
    assert skipped[str(package / CPU_PLUGIN)] == "not needed: the built-in cpu back end is as good"
    assert all(Path(path).parent == package / "lib/tensorite" for path in skipped)
    return devices


def logits(program, model, folder, *flags, **variables):
    tokens = ",".join(str(token) for token in range(1, 120, 3))
    run(program, "logits", model, "--tokens", tokens, "-o", folder / "out.npy", *flags, **variables)
    values = np.load(folder / "out.npy")
    assert values.shape == (40, 128) and values.std() > 0.5
    return values


def test_the_layout(dist):
    files = {str(path.relative_to(dist)) for path in dist.rglob("*") if path.is_file()}
    binaries = {"bin/tensorite", "lib/libtensorite.so", "lib/libtensorite.so.0", CPU_PLUGIN}
    texts = {"include/tensorite.h", "include/tensorite_backend.h", "lib/pkgconfig/tensorite.pc"}
    assert binaries | texts | {"LICENSE-APACHE", "LICENSE-MIT", "LICENSE-THIRD-PARTY"} <= files
    assert {"lib/libtensorite.a", "lib/pkgconfig/tensorite-static.pc"} <= files
    assert "lib/tensorite/libtensorite_reference.so" not in files
    assert "======== half-" in (dist / "LICENSE-THIRD-PARTY").read_text()
    for name in binaries:
        assert ".symtab" not in run("readelf", "--sections", dist / name)
        assert "PATH)" not in run("readelf", "--dynamic", dist / name), "it names a folder of the build machine"
    assert "soname: [libtensorite.so.0]" in run("readelf", "--dynamic", dist / "lib/libtensorite.so")


def test_it_works_after_a_move(package):
    assert_at_home(package, package / "bin/tensorite")
    # A GPU's plug-in may be passed over for want of its driver, but the CPU's is only a spare.
    assert f"spare ({package / CPU_PLUGIN})" in run(package / "bin/tensorite", "devices")


def test_the_archive_holds_the_same_and_works(dist, tmp_path):
    version = run(dist / "bin/tensorite", "--version").split()[1]
    name = f"tensorite-{version}-{os.uname().machine}-linux"
    with tarfile.open(dist.with_name(f"{name}.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    assert os.listdir(tmp_path) == [name]
    run("diff", "--recursive", "--no-dereference", dist, tmp_path / name)
    assert_at_home(tmp_path / name, tmp_path / name / "bin/tensorite")


def test_it_works_through_links_on_the_path(package, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "current").symlink_to(package)
    (tmp_path / "bin/ts").symlink_to("../current/bin/tensorite")
    assert_at_home(package, "ts", PATH=tmp_path / "bin")


def test_it_works_with_the_current_folder_deleted(package, tmp_path):
    script = 'mkdir gone && cd gone && rmdir ../gone && exec "$0" "$@"'
    assert_at_home(package, "sh", "-c", script, package / "bin/tensorite", cwd=tmp_path)


def test_the_current_folder_is_searched_only_when_named(package, tmp_path):
    program = package / "bin/tensorite"
    build_toy(package, tmp_path / "libtensorite_toy.so", "toy")
    # Started from the PATH, the program is called `tensorite`, which is also a file here.
    (tmp_path / "tensorite").touch()
    assert "toy" not in assert_at_home(package, "tensorite", cwd=tmp_path, PATH=program.parent)
    assert "toy" not in assert_at_home(package, program, cwd=tmp_path, TENSORITE_BACKEND_PATH=":")
    assert "toy" in listing(program, cwd=tmp_path, TENSORITE_BACKEND_PATH=".")[0]


def test_a_missing_system_library_is_named(package, tmp_path):
    (tmp_path / "driver.c").write_text("void start_driver(void) {}")
    driver = tmp_path / "libdriver.so.7"
    run("cc", "-shared", "-fPIC", f"-Wl,-soname,{driver.name}", tmp_path / "driver.c", "-o", driver)
    plugin = build_toy(package, package / "lib/tensorite/libtensorite_toy.so", "toy", "-DNEEDS=start_driver", driver)
    devices, skipped = listing(package / "bin/tensorite")
    assert "toy" not in devices and driver.name in skipped[str(plugin)]
    assert "toy" in listing(package / "bin/tensorite", LD_LIBRARY_PATH=tmp_path)[0]


def test_a_plugin_cut_short_is_reported(package):
    whole = (package / CPU_PLUGIN).read_bytes()
    cuts = {package / f"lib/tensorite/libtensorite_{size}.so": size for size in [0, 40, 4096, len(whole) // 2]}
    for path, size in cuts.items():
        path.write_bytes(whole[:size])
    _, skipped = listing(package / "bin/tensorite")
    assert not any(skipped[str(path)].startswith("not needed") for path in cuts)


@pytest.mark.parametrize("batch", [1, 40])
def test_the_loaded_cpu_back_end_gives_the_same_bits(package, model, tmp_path, batch):
    program, named = package / "bin/tensorite", {"TENSORITE_BACKEND_PATH": package / CPU_PLUGIN}
    built_in, loaded = listing(program)[0]["cpu"], listing(program, **named)[0]["cpu"]
    assert loaded["origin"] == str(package / CPU_PLUGIN) and loaded["guid"] == built_in["guid"]
    ours, theirs = (logits(program, model, tmp_path, "--batch", batch, **variables) for variables in [{}, named])
    assert ours.tobytes() == theirs.tobytes()


@pytest.mark.skipif("TENSORITE_WITHOUT_CPU" not in os.environ, reason="TENSORITE_WITHOUT_CPU is not set")
def test_a_build_with_no_cpu_back_end_runs_a_model_on_other_devices(package, model, tmp_path):
    full, bare = package / "bin/tensorite", shutil.copy(os.environ["TENSORITE_WITHOUT_CPU"], package / "bin/bare")
    assert listing(bare)[0]["cpu"]["origin"] == str(package / CPU_PLUGIN)
    assert logits(bare, model, tmp_path).tobytes() == logits(full, model, tmp_path).tobytes()
    shutil.rmtree(package / "lib/tensorite")
    assert list(listing(bare)[0]) == ["reference"]
    ours, theirs = (logits(program, model, tmp_path, "--device", "reference") for program in [bare, full])
    assert ours.tobytes() == theirs.tobytes()


def test_threads_follow_the_cores_that_are_allowed_and_too_many_change_no_bit(dist, model, tmp_path):
    program, core = dist / "bin/tensorite", min(os.sched_getaffinity(0))
    assert listing("taskset", "--cpu-list", core, program)[0]["cpu"]["capabilities"]["threads"] == "1"
    assert logits(program, model, tmp_path, "-t", 16).tobytes() == logits(program, model, tmp_path, "-t", 1).tobytes()
