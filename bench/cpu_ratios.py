#!/usr/bin/env python3
"""Measure the CPU back end beside llama.cpp: on each family of today's models, or on each format of weights.

Writes the files that FOLDER lacks, and passes all other options to compare.py.

    cpu_ratios.py families FOLDER --peer DIR/build/bin/llama-bench --plugin libtensorite_cpu.so
    cpu_ratios.py formats FOLDER --only iq3_s,mxfp4 --peer DIR/build/bin/llama-bench --plugin libtensorite_cpu.so
"""

import argparse
from pathlib import Path

import compare
import synth_families
import synth_gguf

# The fewest layers that have each kind of layer in about its usual share.
LAYERS = {
    "gemma3-4b": 6,
    "gemma4-26b": 6,
    "gpt-oss-20b": 4,
    "qwen35-9b": 4,
    "qwen35-35b": 4,
    "glm-flash-30b": 4,
    "granite-h-3b": 10,
}


def write_family(path: str, name: str) -> None:
    synth_families.write(path, name, synth_families.MODELS[name](LAYERS[name]))


def write_format(path: str, fmt: str) -> None:
    """Half of the 1B model's layers and a small vocabulary, with every matrix in the one format."""
    shape = synth_gguf.SHAPES["llama-1b"]._replace(layers=8, vocab=2048)
    table = [(name, dims, fmt if len(dims) > 1 else own) for name, dims, own in synth_gguf.tensors(shape, "f16")]
    synth_gguf.write(path, table, synth_gguf.metadata(shape, fmt, "f16"))


SUITES = {
    "families": (list(LAYERS), write_family, ["-p", "256", "-n", "16"]),
    "formats": ([fmt for fmt in synth_gguf.FORMATS if fmt != "f32"], write_format, ["-p", "0", "-n", "16"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", help="some of the suite's names, with commas between them")
    args, others = parser.parse_known_args()

    known, write, tests = SUITES[args.suite]
    names = args.only.split(",") if args.only else known
    if unknown := set(names) - set(known):
        parser.error(f"{', '.join(unknown)}: the names are {', '.join(known)}")
    args.folder.mkdir(parents=True, exist_ok=True)
    paths = [args.folder / f"{name}.gguf" for name in names]
    for path in paths:
        if not path.exists():
            draft = path.with_suffix(".part")
            write(str(draft), path.stem)
            draft.rename(path)
    compare.main([*map(str, paths), *tests, *others])


if __name__ == "__main__":
    main()
