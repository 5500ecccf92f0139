#!/usr/bin/env python3
"""Measure the CPU back end with many sequences. Each program has one thread, and only its CPU time counts. Needs Linux.

cpu_batches.py sequences 1b.gguf --peer DIR/build/bin   # 16 sequences, beside llama-batched-bench
cpu_batches.py http 1b.gguf --peer DIR/build/bin        # 8 clients, beside llama-server, which needs a vocabulary
cpu_batches.py sweep cut.gguf                           # the worst fall in speed as a batch grows from 1 to 512
"""

import argparse
import os
import socket
import subprocess
import sys
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median
from urllib.request import urlopen

from compare import cpu_clock, json_lines

# Every small batch, and then both sides of the steps in padding and in tiles.
SMALL, LARGE = [*range(1, 21), 24, 25, 32, 33], [48, 49, 64, 65, 128, 129, 256, 257, 288, 289, 512]
SIZES = SMALL + LARGE


def our_batches(args: Namespace, sizes: list[int], depth: int, steps: int) -> list[float]:
    flags = ["--sequences", ",".join(map(str, sizes)), "-d", str(depth), "-n", str(steps), "-t", "1", "-r", "1"]
    command = [args.tensorite, "bench", args.model, "--device", "cpu", "--no-warmup", "--json", *flags]
    with cpu_clock() as clock:
        rows = json_lines(command, clock)
    return [row["tokens_per_second"] for row in rows]


def peer_batch(args: Namespace) -> float:
    # It computes a shared prompt once, and copies it to each sequence's own cache.
    sizes = {"-npp": args.depth, "-ntg": args.steps, "-npl": args.count, "-c": args.count * (args.depth + args.steps)}
    flags = [str(word) for pair in sizes.items() for word in pair] + ["-pps", "-t", "1", "-fa", "on"]
    command = [f"{args.peer}/llama-batched-bench", "-m", args.model, *flags, "--output-format", "jsonl"]
    with cpu_clock() as clock:
        return float(json_lines(command, clock)[0]["speed_tg"])


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def served(args: Namespace, command: list[str]) -> float:
    """Generated tokens for each second of the server's CPU time, which includes the prompts."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, quiet = f"http://127.0.0.1:{port}", subprocess.DEVNULL
    with subprocess.Popen([*command, "-t", "1", "--port", str(port)], stdout=quiet, stderr=quiet) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urlopen(f"{url}/health"):
                    break
                time.sleep(0.2)
            else:
                raise SystemExit(f"{' '.join(command)} stopped before it listened")
            load = [sys.executable, str(Path(__file__).with_name("serve_load.py")), url, "--warmup", "0", "-r", "1"]
            before = cpu_seconds(server.pid)
            json_lines([*load, "--clients", str(args.count), "-p", str(args.depth), "-n", str(args.steps), "--json"])
            return float(args.count * args.steps / (cpu_seconds(server.pid) - before))
        finally:
            server.terminate()


def alternate(runs: int, peer: Callable[[], float], ours: Callable[[], float]) -> None:
    pairs = [(peer(), ours()) for _ in range(runs)]
    ratios = [we / they for they, we in pairs]
    they, we = map(median, zip(*pairs, strict=True))
    print(f"peer {they:.1f}  ours {we:.1f}  ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def sequences(args: Namespace) -> None:
    alternate(args.runs, lambda: peer_batch(args), lambda: our_batches(args, [args.count], args.depth, args.steps)[0])


def http(args: Namespace) -> None:
    context = args.count * (args.depth + args.steps + 1)
    peer = [f"{args.peer}/llama-server", "-m", args.model, "-fa", "on", "-np", str(args.count), "-c", str(context)]
    # Random weights repeat themselves, which would flatter speculation.
    ours = [args.tensorite, "serve", args.model, "--device", "cpu", "--speculate", "off"]
    alternate(args.runs, lambda: served(args, peer), lambda: served(args, ours))


def sweep(args: Namespace) -> None:
    samples = defaultdict(list)
    for _ in range(args.runs):
        run = our_batches(args, SMALL, args.depth, args.steps) + our_batches(args, LARGE, args.depth, 1)
        for size, speed in zip(SIZES, run, strict=True):
            samples[size].append(speed)
    speeds = {size: median(own) for size, own in samples.items()}
    print(" ".join(f"{size}={speed:.0f}" for size, speed in speeds.items()))
    fall, small, large = max((1 - speeds[b] / speeds[a], a, b) for a in SIZES for b in SIZES if a < b)
    print(f"the worst fall is {fall:.1%}, from {small} to {large} sequences")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tests = parser.add_subparsers(required=True)
    for test, count, depth, steps in ((sequences, 16, 256, 16), (http, 8, 256, 128), (sweep, None, 1, 4)):
        own = tests.add_parser(test.__name__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
        own.set_defaults(test=test)
        own.add_argument("model")
        own.add_argument("--tensorite", default="target/release/tensorite", help="the tensorite program")
        own.add_argument("--depth", type=int, default=depth, help="tokens in a prompt")
        own.add_argument("--steps", type=int, default=steps, help="tokens in a reply")
        own.add_argument("--runs", type=int, default=3, help="of each program")
        if count:
            own.add_argument("--peer", required=True, help="the folder of llama.cpp's programs")
            own.add_argument("--count", type=int, default=count, help="sequences or clients")
    args = parser.parse_args()
    args.test(args)


if __name__ == "__main__":
    main()
