"""How long work shows itself unless the caller says otherwise."""

import logging
import sys
from collections.abc import Callable

# What is being done, the bytes done, and their total. With a total of 0, it is only a note.
Progress = Callable[[str, int, int], object]


def show(what: str, done: int, total: int) -> None:
    """A line that counts up, on a terminal alone. Notes go to the logger `tensorite`."""
    if not total:
        logging.getLogger("tensorite").warning("%s", what)
    elif sys.stderr and sys.stderr.isatty():
        line = "".join(filter(str.isprintable, what))
        print(f"\r{line}: {100 * done // total}%", end="\n" if done == total else "", file=sys.stderr, flush=True)
