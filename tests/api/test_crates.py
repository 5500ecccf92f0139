"""What `cargo package` does not check of the crates that are published."""

import os
import re
import subprocess
from pathlib import Path


def test_each_has_the_readme_and_the_licences(root, published):
    for package in published:
        folder = Path(package["manifest_path"]).parent
        assert package["readme"] and (folder / package["readme"]).is_file(), package["name"]
        for licence in ["LICENSE-MIT", "LICENSE-APACHE"]:
            assert (folder / licence).read_bytes() == (root / licence).read_bytes(), package["name"]


def test_each_needs_the_others_of_its_own_release(published):
    for package in published:
        for needed in package["dependencies"]:
            if "path" in needed and needed["kind"] != "dev":
                assert needed["req"] == f"={package['version']}", (package["name"], needed["name"])


def test_each_library_is_for_users_or_says_that_it_is_internal(root, published):
    promise = (root / "docs/architecture.md").read_text().split("## What is promised")[1].split("\n## ")[0]
    listed = re.findall(r"`(tensorite[\w-]*)`", "\n".join(re.findall(r"(?m)^\|.*", promise)))
    libraries = [(own["name"], target) for own in published for target in own["targets"] if target["kind"] == ["lib"]]
    for name, target in libraries:
        assert ("This crate is internal" in Path(target["src_path"]).read_text()) == (name not in listed), name


def test_rustdoc_gives_no_warning(root):
    command = ["cargo", "doc", "--quiet", "--locked", "--workspace", "--no-deps", "--features", "tensorite/ndarray"]
    subprocess.run(command, cwd=root, env=os.environ | {"RUSTDOCFLAGS": "-D warnings"}, check=True)
