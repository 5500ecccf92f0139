#!/usr/bin/env python3
"""Measure a whole process that loads a model and computes one token, beside llama-bench.

Prints the median wall time and the peak resident memory of each, from alternating
runs with the file already in the page cache.

    startup.py --peer DIR/build/bin/llama-bench --tensorite target/release/tensorite model.gguf
"""

import argparse
import os
import subprocess
import time
from pathlib import Path
from statistics import median


def measure(command: list[str]) -> tuple[float, int]:
    """The seconds that a command takes, and its peak resident bytes."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--peer", required=True, help="llama-bench")
    parser.add_argument("--tensorite", required=True, help="the tensorite program")
    parser.add_argument("--pairs", type=int, default=7)
    parser.add_argument("-t", default="2", help="passed to both (default 2)")
    args = parser.parse_args()

    flags = ["-p", "0", "-n", "1", "-r", "1", "-t", args.t, "--no-warmup"]
    commands = {
        "peer": [args.peer, "-m", args.model, "-fa", "1", *flags],
        "ours": [args.tensorite, "bench", args.model, "--json", *flags],
    }
    # The first pair only fills the page cache.
    pairs = [[measure(command) for command in commands.values()] for _ in range(args.pairs + 1)][1:]
    size = Path(args.model).stat().st_size
    for name, runs in zip(commands, zip(*pairs, strict=True), strict=True):
        seconds, peak = median(run[0] for run in runs), max(run[1] for run in runs)
        print(f"{name}  {seconds:.3f} s  peak {peak / 1e6:.0f} MB, {peak / size:.3f} times the file")
    ratios = [ours[0] / peer[0] for peer, ours in pairs]
    print(f"time ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
