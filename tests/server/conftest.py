"""Starts `tensorite serve` on loopback, for the official clients and for Chromium.

`TENSORITE` names the program. The tests need `requirements.txt`, and `chromium` on the path.
"""

import os
import re
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from urllib.request import urlopen

import pytest

# With quantized weights, a cached prefix can change a reply by rounding.
SMOLLM2 = "hf:HuggingFaceTB/SmolLM2-135M-Instruct:f16"


class Server:
    """A process that is ready for requests."""

    def __init__(self, program: str, *arguments: str, **variables: str) -> None:
        command = [program, "serve", "--port", "0", *arguments]
        self.process = subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE, text=True)
        self.url = self.wait_for(r"Serving .* at (\S+)")[1]

    def wait_for(self, pattern: str) -> re.Match[str]:
        seen = ""
        for line in self.process.stderr:
            if match := re.search(pattern, line):
                return match
            seen += line
        pytest.fail(f"the server ended with:\n{seen}")

    def metric(self, name: str) -> float:
        with urlopen(f"{self.url}/metrics") as response:
            return float(re.search(rf"(?m)^tensorite_{re.escape(name)} (.*)", response.read().decode())[1])

    def close(self) -> str:
        """Ends it, and gives the rest of its log."""
        if self.process.stderr.closed:
            return ""
        self.process.send_signal(signal.SIGKILL)
        return self.process.communicate()[1]


@pytest.fixture(scope="session")
def program() -> str:
    return os.environ.get("TENSORITE") or pytest.fail("set TENSORITE, as conftest.py describes", pytrace=False)


@pytest.fixture
def serve(program: str) -> Iterator[Callable[..., Server]]:
    """Starts a server for one test: `serve("--open", model="hf:...")`."""
    with ExitStack() as servers:

        def start(*flags: str, model: str = SMOLLM2, **variables: str) -> Server:
            return servers.enter_context(closing(Server(program, model, *flags, **variables)))

        yield start


@pytest.fixture(scope="session")
def server(program: str) -> Iterator[Server]:
    """SmolLM2, with the default flags."""
    with closing(Server(program, SMOLLM2)) as running:
        yield running
