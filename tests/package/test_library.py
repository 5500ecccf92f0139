"""The C library, from C."""

import json
import os
import re
import sys

import pytest
from programs import build_client, build_toy, run


@pytest.mark.parametrize(("file", "flag"), [("libtensorite.so", "--dynamic"), ("libtensorite.a", "--extern-only")])
def test_the_library_exports_what_the_header_declares(dist, file, flag):
    declared = set(re.findall(r"\b(tensorite_\w+)\(", (dist / "include/tensorite.h").read_text()))
    exported = run("nm", flag, "--defined-only", "--format=just-symbols", dist / "lib" / file)
    assert set(exported.split()) - {"tensorite.o:"} == declared


def test_both_headers_compile_together_as_cxx(dist, tmp_path):
    (tmp_path / "both.cc").write_text("#include <tensorite.h>\n#include <tensorite_backend.h>\n")
    run("c++", "-fsyntax-only", "-Wall", "-Werror", "-pedantic", "-I", dist / "include", tmp_path / "both.cc")


@pytest.mark.parametrize("folder", ["ещё одна", os.fsdecode(b"caf\xe9")], ids=["cyrillic", "not UTF-8"])
def test_a_c_program_finds_plugins_around_the_real_library(package, tmp_path, folder):
    program = build_client(package, "devices.c", tmp_path / "devices")
    build_toy(package, package / "lib/libtensorite_a.so", "a")
    build_toy(package, package / "lib/tensorite/libtensorite_b.so", "b")
    build_toy(package, package / "lib/libstranger.so", "stranger")
    package = package.rename(tmp_path / folder)
    (tmp_path / "links").mkdir()
    (tmp_path / "links/libtensorite.so.0").symlink_to(package / "lib/libtensorite.so")

    lines = run(program, LD_LIBRARY_PATH=tmp_path / "links").splitlines()
    assert lines[:4] == [
        "cpu (built in)",
        "reference (built in)",
        f"a ({package}/lib/libtensorite_a.so)",
        f"b ({package}/lib/tensorite/libtensorite_b.so)",
    ]
    assert f"{package}/lib/tensorite/libtensorite_cpu.so: not needed: the built-in cpu back end is as good" in lines
    assert not any("stranger" in line for line in lines)


def test_a_library_opened_by_a_relative_path_does_not_follow_the_current_folder(package, tmp_path):
    build_toy(package, package / "lib/libtensorite_home.so", "home")
    build_toy(package, tmp_path / "libtensorite_away.so", "away")
    (tmp_path / "libtensorite.so").touch()
    script = """if True:
        import ctypes as c, os, sys
        library, registry, device = c.CDLL("./libtensorite.so"), c.c_void_p(), c.c_void_p()
        os.chdir(sys.argv[1])
        assert library.tensorite_registry_new(3, c.byref(registry)) == 0
        print([library.tensorite_registry_find_device(registry, it, c.byref(device)) for it in [b"home", b"away"]])
    """
    assert json.loads(run(sys.executable, "-c", script, tmp_path, cwd=package / "lib")) == [0, 1]


def test_the_c_api_keeps_its_promises(package, tmp_path):
    program = build_client(package, "api.c", tmp_path / "api", "-fsanitize=address")
    (tmp_path / "toys").mkdir()
    build_toy(package, tmp_path / "toys/toy.so", "toy")
    (tmp_path / "toys/text.so").write_text("no library")
    version = run(program, package / "lib/tensorite/libtensorite_cpu.so", cwd=tmp_path, LD_LIBRARY_PATH=package / "lib")
    assert version == run("pkg-config", "--modversion", "tensorite", PKG_CONFIG_PATH=package / "lib/pkgconfig")


def test_a_program_exits_cleanly_while_the_threads_of_a_plugin_run(package, tmp_path):
    program = build_client(package, "exit.c", tmp_path / "exit")
    for _ in range(20):
        assert run(program, package / "lib/tensorite/libtensorite_cpu.so", LD_LIBRARY_PATH=package / "lib") == "4\n"
