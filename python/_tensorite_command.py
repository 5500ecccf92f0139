"""Starts the command that lies in the package. It is outside that, so as not to wait for NumPy's import."""

import os
import sys


def main() -> None:
    program = os.path.join(os.path.dirname(__file__), "tensorite", "tensorite")
    if sys.platform == "win32":
        import subprocess

        sys.exit(subprocess.call([program + ".exe", *sys.argv[1:]]))
    os.execv(program, ["tensorite", *sys.argv[1:]])
