#!/usr/bin/env python3
"""Measure the Python package: a small op, generating beside the command, and the GPT-2 example beside Transformers.

Each figure is the median of alternating runs. It needs the wheel, and for GPT-2 `torch` and `transformers`.

    python_speed.py [--model MODEL] [--gpt2 FOLDER]
"""

import argparse
import importlib
import re
import runpy
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import tensorite

PROMPT, TOKENS = "Alan Turing theorized that computers would", 128


def compare(name: str, ours: Callable[[], float], theirs: Callable[[], float], rounds: int) -> None:
    """Each gives tokens a second. The first round warms them up."""
    pairs = [(ours(), theirs()) for _ in range(rounds + 1)][1:]
    ratios, speeds = sorted(a / b for a, b in pairs), [median(side) for side in zip(*pairs, strict=True)]
    spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
    print(f"{name}: {speeds[0]:.1f} and {speeds[1]:.1f} tokens/s, ratio {median(ratios):.3f} ({spread})")


def small_ops() -> None:
    names = {"x": tensorite.array(np.ones((4, 16), np.float32))}
    for op in ["x + x", "(x + x).numpy()", "(x * 0.5).numpy()", "(x @ x.T).numpy()", "x.sum().item()"]:
        seconds = median(timeit.repeat(op, globals=names, number=200, repeat=51)) / 200
        print(f"{op}: {seconds * 1e6:.1f} µs")


def generating(name: str, rounds: int) -> None:
    """Each side loads the model anew, and times the reply from its first token to its last."""

    def ours() -> float:
        stream = tensorite.Model(name, speculate=False).generate(PROMPT, temperature=0, max_tokens=TOKENS, stream=True)
        usage = stream.result().usage
        return (usage.reply_tokens - 1) / usage.reply_seconds

    def command() -> float:
        line = [sys.executable, "-m", "tensorite", "run", name, "--raw", "-p", PROMPT, "--temp", "0", "-n", str(TOKENS)]
        done = subprocess.run([*line, "--speculate", "off"], input="", capture_output=True, text=True, check=True)
        return float(re.findall(r"([\d.]+) tokens/s", done.stderr)[-1])

    compare("Python and the command", ours, command, rounds)


def gpt2(folder: Path, rounds: int) -> None:
    torch, transformers = map(importlib.import_module, ["torch", "transformers"])
    ours = runpy.run_path(str(Path(__file__).parent / "../examples/python/gpt2.py"))["Gpt2"](folder)
    theirs = transformers.GPT2LMHeadModel.from_pretrained(folder)
    tokens = tensorite.Tokenizer(folder / "tokenizer.json").encode(PROMPT)
    options = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}

    def speed(work: Callable[[], object]) -> Callable[[], float]:
        return lambda: TOKENS / timeit.timeit(work, number=1, timer=time.perf_counter)

    sides = lambda: list(ours.generate(tokens, TOKENS)), lambda: theirs.generate(torch.tensor([tokens]), **options)
    compare("GPT-2, the example and Transformers", speed(sides[0]), speed(sides[1]), rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model")
    parser.add_argument("--gpt2", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    small_ops()
    if arguments.model:
        generating(arguments.model, arguments.rounds)
    if arguments.gpt2:
        gpt2(arguments.gpt2, arguments.rounds)


if __name__ == "__main__":
    main()
