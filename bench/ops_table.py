#!/usr/bin/env python3
"""Write docs/ops.md: how many of ggml's own op tests each back end takes.

    ops_table.py PEER/build/bin/test-backend-ops target/dist/lib/tensorite cpu cuda0 vulkan0 > docs/ops.md

It asks, and computes nothing, so an emulator or a software driver can stand in for a GPU.
"""

import argparse
import csv
import os
import subprocess
from collections import Counter
from pathlib import Path

HEAD = """\
# Ops by back end

`bench/ops_table.py` writes this page. It counts the cases of ggml 1.0's `test-backend-ops` that ggml's own CPU code
supports, and of those, the ones that each of our back ends takes [as a plug-in](llama-cpp.md#what-runs-on-the-device).
ggml runs the others itself. [Which of these cases have been run](llama-cpp.md#tests) is another matter.
"""


def supported(program: Path, device: str, plugin: Path | None = None) -> list[tuple[str, bool]]:
    """Each case's op, and whether the device takes it."""
    variables = os.environ | ({"GGML_BACKEND_PATH": str(plugin.resolve())} if plugin else {})
    command = [str(program), "support", "-b", device, "--output", "csv"]
    lines = subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stdout.splitlines()
    rows = csv.DictReader(line for line in lines if line.startswith('"'))
    cases = [(row["op_name"], row["supported"] == "1") for row in rows]
    if not cases:
        raise SystemExit(f"{program} finds no device {device}")
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", type=Path, help="ggml's test-backend-ops")
    parser.add_argument("plugins", type=Path, help="the folder of our plug-ins")
    parser.add_argument("devices", nargs="+")
    arguments = parser.parse_args()

    theirs = supported(arguments.program, "CPU")
    totals = Counter(op for op, is_taken in theirs if is_taken)
    columns = {}
    for device in arguments.devices:
        backend = device.rstrip("0123456789")
        ours = supported(arguments.program, f"tensorite-{device}", arguments.plugins / f"libtensorite_{backend}.so")
        columns[backend] = Counter(op for (op, a), (_, b) in zip(theirs, ours, strict=True) if a and b)

    rows = [["Op", "Cases", *columns], ["---"] * (2 + len(columns))]
    shares = [f"{column.total():,} ({column.total() / totals.total():.1%})" for column in columns.values()]
    rows.append(["**All**", f"{totals.total():,}", *shares])
    for op, total in sorted(totals.items()):
        counts = ["all" if column[op] == total else f"{column[op]:,}" for column in columns.values()]
        rows.append([f"`{op}`", f"{total:,}", *counts])
    print(HEAD, *(f"| {' | '.join(row)} |" for row in rows), sep="\n")


if __name__ == "__main__":
    main()
