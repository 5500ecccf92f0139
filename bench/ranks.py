#!/usr/bin/env python3
"""Measure `tensorite bench` over several ranks on this machine, beside one process.

Prints the speeds, and each rank's peak resident memory as a share of one process's.
Fails if two or more ranks each need over 60% of it. Needs Open MPI, and a program
that was built with the feature `mpi`.

    ranks.py --tensorite target/release/tensorite model.gguf
"""

import argparse
import json
import subprocess
import sys

LARGEST_SHARE = 0.6
MPIRUN = "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader --mca oob_tcp_if_include lo"
# Runs a command, and then prints its peak in kilobytes.
WATCH = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print('{"peak": %d}' % resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure(ranks: int, command: list[str]) -> list[int]:
    """Print the speeds with so many ranks, and give the peak bytes of each."""
    job = [*MPIRUN.split(), "-np", str(ranks), sys.executable, "-c", WATCH, *command]
    output = subprocess.run(job, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = [json.loads(line) for line in output.splitlines()]
    speeds = ", ".join(f"{row['test']} {row['tokens_per_second']:.2f} tokens/s" for row in rows if "test" in row)
    print(f"ranks: {ranks}, {speeds}")
    return [row["peak"] * 1024 for row in rows if "peak" in row]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tensorite", required=True, help="the tensorite program")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("-t", default="1", help="threads of each rank (default 1)")
    parser.add_argument("-p", default="512", help="the prompt's tokens (default 512)")
    parser.add_argument("-n", default="8", help="the generated tokens (default 8)")
    args = parser.parse_args()

    flags = ["-p", args.p, "-n", args.n, "-t", args.t, "-r", "1", "--no-warmup", "--json"]
    command = [args.tensorite, "bench", args.model, *flags]
    (alone,), peaks = measure(1, command), measure(args.ranks, command)
    shares = ", ".join(f"{peak / 1e6:.0f} MB ({peak / alone:.1%})" for peak in peaks)
    print(f"peak memory of one process: {alone / 1e6:.0f} MB; of each rank: {shares}")
    if args.ranks > 1 and max(peaks) > LARGEST_SHARE * alone:
        raise SystemExit(f"a rank needs more than {LARGEST_SHARE:.0%}")


if __name__ == "__main__":
    main()
