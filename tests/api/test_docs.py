"""What the user docs show exists: their Rust compiles, and so do the names, C functions and flags in their prose.

Today's docs are checked, and those of the last release, less what the changelog names. `cargo test` also runs the
examples that are whole programs.
"""

import functools
import io
import json
import re
import subprocess
import tarfile
from pathlib import Path

import pytest

RELEASE = "17fdba9"
# Every page is for users but those on how Tensorite is built.
PAGE = re.compile(r"README\.md|docs/(?!architecture|cpu)[\w-]+\.md")
BLOCK = re.compile(r"(?ms)^```(\w*)[^\n]*\n(.*?)^```$")


def spans(text):
    """What the prose has in backticks."""
    return re.findall(r"`([^`]+)`", BLOCK.sub("", text))


def blocks(text, language):
    return [code for kind, code in BLOCK.findall(text) if kind == language]


@pytest.fixture(scope="module", params=["today", "released"])
def docs(request, root):
    """The pages' text, and the words that need not work."""
    if request.param == "today":
        names = ["README.md", *(f"docs/{file.name}" for file in sorted((root / "docs").iterdir()))]
        return "\n".join((root / name).read_text() for name in names if PAGE.fullmatch(name)), set()
    if subprocess.run(["git", "cat-file", "-e", RELEASE], cwd=root, check=False).returncode:
        pytest.skip("this checkout lacks the release's commit")
    text = subprocess.check_output(["git", "archive", RELEASE, "README.md", "docs"], cwd=root)
    with tarfile.open(fileobj=io.BytesIO(text)) as archive:
        pages = [archive.extractfile(name).read().decode() for name in archive.getnames() if PAGE.fullmatch(name)]
    return "\n".join(pages), set(spans((root / "CHANGELOG.md").read_text()))


@pytest.fixture(scope="module")
def built(root):
    """The command, and the flags that give rustc the libraries. It is a part of what `cargo test` builds."""
    command = ["cargo", "test", "--locked", "--workspace", "--test", "commands", "--no-run", "--message-format=json"]
    messages = map(json.loads, subprocess.check_output(command, cwd=root).splitlines())
    artifacts = [message for message in messages if message["reason"] == "compiler-artifact"]
    program = next(own["executable"] for own in artifacts if own["target"]["kind"] == ["bin"])
    flags = ["--edition=2024", f"-Ldependency={Path(program).parent / 'deps'}"]
    libraries = {own["target"]["name"]: own["filenames"][0] for own in artifacts if own["target"]["kind"] == ["lib"]}
    flags += [f"--extern={name}={file}" for name, file in libraries.items() if re.match("tensorite|tempfile", name)]
    return program, flags


def complaints(tool, flags, source, folder):
    (folder / "docs.rs").write_text(source)
    command = [tool, "--crate-type=lib", *flags, "docs.rs"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    return done.stderr if done.returncode else ""


def test_the_rust_examples_compile(docs, built, tmp_path):
    (text, changed), frame = docs, (Path(__file__).parent / "fragments.rs").read_text()
    examples = [re.sub(r"(?m)^# .*", "", code) for code in blocks(text, "rust")]
    examples = [code for code in examples if not any("::" in name and name in code for name in changed)]
    assert len(examples) > 10
    modules = []
    for index, code in enumerate(examples):
        if not re.search(r"(?m)^(fn main|impl )", code):
            ends = "Ok(())" if re.sub(r"//.*", "", code).rstrip().endswith((";", "}")) else ""
            code = frame.replace("// FRAGMENT", f"{{\n{code}{ends}\n}}")
        modules.append(f"mod example{index} {{\n{code}}}\n")
    assert not (errors := complaints("rustc", [*built[1], "--emit=metadata"], "".join(modules), tmp_path)), errors


def test_the_rust_names_in_the_prose_exist(docs, built, tmp_path):
    (text, changed), flags = docs, [*built[1], "-Drustdoc::broken_intra_doc_links"]
    # A log's target only looks like a path.
    prose = spans(re.sub(r"target `[^`]+`", "", text))
    names = {name for span in prose for name in re.findall(r"\b(?:tensorite\w*|[A-Z]\w+)(?:::\w+)+", span)}
    assert len(names) > 30
    missing = names - changed
    libraries = "tensorite_engine::{Prompt, *}, tensorite_models::*, tensorite_text::*"
    # Applications and back ends each have a `Device`.
    for device in ["tensorite::Device", "tensorite::backend::Device"]:
        crates = f"use {{{device}, tensorite::{{backend::*, train::*, *}}, {libraries}}};\n"
        links = "".join(f"/// [`{name}`]\n" for name in sorted(missing))
        errors = complaints("rustdoc", flags, f"{crates}{links}pub struct Names;", tmp_path)
        missing = set(re.findall(r"unresolved link to `(.*)`", errors))
        assert missing or not errors, errors
    assert not errors, errors


def test_the_c_names_are_in_the_headers(docs, root):
    (text, changed), pattern = docs, r"\b(?:tensorite|TENSORITE|tsb|TSB)_\w*[^\W_]\b(?!::)"
    page = text.split("# The C API\n")[1].split("\n# ")[0]
    names = set(re.findall(pattern, " ".join(spans(page) + blocks(text, "c")))) - {"TENSORITE_BACKEND_PATH"}
    declared = re.findall(pattern, " ".join(header.read_text() for header in (root / "include").glob("*.h")))
    assert len(names) > 30 and not names - set(declared) - changed


def test_the_commands_take_the_flags(docs, built):
    (text, changed), flag = docs, r"(?<![\w-])--?[a-z][\w-]*"

    @functools.cache
    def flags(command):
        """A command that is gone has none."""
        done = subprocess.run([built[0], command, "--help"], capture_output=True, text=True, check=False)
        return set(re.findall(flag, done.stdout))

    lines = "\n".join(spans(text) + blocks(text, "sh"))
    calls = re.findall(r"(?m)(?:^|[ /])(?<!-p )(?<!libs )tensorite ([a-z]+)(?!\S)([^|#:\n]*)", lines)
    assert len(calls) > 30
    for command, rest in calls:
        missing = set(re.findall(flag, rest)) - flags(command) if flags(command) else {command}
        assert missing <= changed, (command, rest)
    # The tables of flags do not say whose they are.
    rows = " ".join(re.findall(r"(?m)^\| (`-[^|]*)", text))
    known = set().union(*(flags(command) for command, _ in calls))
    assert not (unknown := set(re.findall(flag, rows)) - known - changed), unknown


def test_the_environment_variables_are_read(docs, root):
    text, changed = docs
    names = set(re.findall(r"(?m)^\| `(TENSORITE_[A-Z_]+)` \|", text)) - changed
    sources = [file for folder in ["crates", "backends"] for file in (root / folder).glob("*/src/**/*.rs")]
    code = "".join(file.read_text() for file in sources)
    assert names and not [name for name in names if f'"{name}"' not in code]
