#!/usr/bin/env python3
"""Load a server that has OpenAI's /v1/completions, with prompts of random token ids. Needs only Python.

    serve_load.py http://127.0.0.1:8080 --clients 8,32,64 -p 256 -n 128   # generated tokens a second
    serve_load.py http://127.0.0.1:8080 --mixed 600 --pid 1234            # ten minutes of clients good and bad

The speed is all the replies' tokens over the time from the first request to the last reply, so it includes the prompts.

A mixed load needs `return_token_ids` and `logprobs`. It fails on a reply that differs from the idle server's other than
at a near tie, on a status of 500 or more, on bad input that is not refused, and on memory that keeps growing. Batches
round differently, most with quantized weights, so give it a model in F16, or a larger --tie.
"""

import argparse
import json
import os
import random
import re
import statistics
import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from pathlib import Path
from threading import Barrier
from typing import Any
from urllib.parse import urlsplit

Json = dict[str, Any]

# The lowest ids are often control tokens.
FIRST_TOKEN = 3
# How far the peak of the last third of a mixed load may pass that of the second.
MOST_GROWTH = 1.03


class Fault(Exception):
    """The server did something wrong."""


class Busy(Exception):
    """The server's queue is full."""


class Client:
    """One connection."""

    def __init__(self, args: Namespace) -> None:
        url = urlsplit(args.url)
        self.args, self.path = args, url.path.rstrip("/").removesuffix("/v1") + "/v1/completions"
        self.connection = (HTTPSConnection if url.scheme == "https" else HTTPConnection)(url.netloc, timeout=600)
        self.headers = {"Content-Type": "application/json"}
        if args.api_key:
            self.headers["Authorization"] = f"Bearer {args.api_key}"

    def close(self) -> None:
        self.connection.close()

    def body(self, prompt: list[int], **more: object) -> bytes:
        usual = {"model": self.args.model, "max_tokens": self.args.generate, "temperature": 0, "ignore_eos": True}
        return json.dumps(usual | {"prompt": prompt} | more).encode()

    def send(self, body: bytes) -> None:
        self.connection.request("POST", self.path, body, self.headers)

    def response(self, expected: int = 200) -> HTTPResponse:
        response = self.connection.getresponse()
        if response.status != expected:
            kind = Busy if response.status == 429 else Fault
            raise kind(f"status {response.status}, not {expected}: {response.read()[:300]!r}")
        return response


def random_prompt(args: Namespace, length: int) -> list[int]:
    return random.choices(range(FIRST_TOKEN, args.vocabulary), k=length)


def chunks(stream: bytes) -> list[Json]:
    *data, last = re.findall(rb"(?m)^data: ?(.*?)\r?$", stream) or [b""]
    found = [json.loads(text) for text in data]
    if last != b"[DONE]" or any("error" in chunk for chunk in found):
        raise Fault(f"a stream ended with {stream[-300:]!r}")
    return found


def measure(args: Namespace, clients: int, rounds: int) -> Json:
    """Each client sends its next request as soon as it has its last reply."""
    ready = Barrier(clients)
    more = {"stream": True, "stream_options": {"include_usage": True}} if args.stream else {}

    def work(_: int) -> list[tuple[float, float, float, bytes]]:
        with closing(Client(args)) as client:
            bodies, results = [client.body(random_prompt(args, args.prompt), **more) for _ in range(rounds)], []
            ready.wait()
            for body in bodies:
                started = time.perf_counter()
                client.send(body)
                response = client.response()
                head, first = response.read(1), time.perf_counter()
                # Parsing waits until the end, so that this process is not what is measured.
                data = head + response.read()
                results.append((started, first, time.perf_counter(), data))
            return results

    with ThreadPoolExecutor(clients) as pool:
        results = [result for own in pool.map(work, range(clients)) for result in own]
    usages = [(chunks(data)[-1] if args.stream else json.loads(data))["usage"] for *_, data in results]
    if counts := {usage["completion_tokens"] for usage in usages} - {args.generate}:
        raise Fault(f"replies have {sorted(counts)} tokens, not {args.generate}: is the context too short?")
    seconds = max(result[2] for result in results) - min(result[0] for result in results)
    figures = {
        "clients": clients,
        "requests": len(results),
        "seconds": seconds,
        "tokens_per_second": len(results) * args.generate / seconds,
        "median_reply_seconds": statistics.median(end - start for start, _, end, _ in results),
    }
    if args.stream:
        figures["median_first_chunk_seconds"] = statistics.median(first - start for start, first, *_ in results)
    return figures


@dataclass
class Known:
    """A prompt, the idle server's reply, and how far each of its tokens was ahead of the next best."""

    prompt: list[int]
    tokens: list[int]
    margins: list[float]

    @classmethod
    def ask(cls, client: Client, prompt: list[int]) -> "Known":
        client.send(client.body(prompt, return_token_ids=True, logprobs=5))
        choice = json.load(client.response())["choices"][0]
        scores = choice["logprobs"]
        pairs = zip(scores["token_logprobs"], scores["top_logprobs"], strict=True)
        margins = [chosen - max((own for own in top.values() if own < chosen), default=chosen) for chosen, top in pairs]
        return cls(prompt, choice["token_ids"], margins)

    def check(self, tokens: list[int], tie: float) -> str:
        if tokens == self.tokens:
            return "equal"
        if len(tokens) == len(self.tokens):
            parting = next(at for at, token in enumerate(tokens) if token != self.tokens[at])
            if self.margins[parting] < tie:
                return "parted at a near tie"
        raise Fault(f"the reply is {tokens}, and was {self.tokens} on the idle server")


def take_whole(client: Client, known: Known) -> str:
    client.send(client.body(known.prompt, return_token_ids=True))
    return "whole, " + known.check(json.load(client.response())["choices"][0]["token_ids"], client.args.tie)


def take_stream(client: Client, known: Known) -> str:
    client.send(client.body(known.prompt, return_token_ids=True, stream=True))
    response = client.response()
    time.sleep(random.choice([0, 0, 0, 2]))
    tokens = [token for chunk in chunks(response.read()) for token in chunk["choices"][0]["token_ids"]]
    return "streamed, " + known.check(tokens, client.args.tie)


def leave(client: Client, known: Known) -> str:
    client.send(client.body(known.prompt, stream=random.random() < 0.5))
    time.sleep(random.choice([0, 0.01, 0.1, 0.5]))
    return "left"


def stall(client: Client, known: Known) -> str:
    body = client.body(known.prompt)
    client.connection.request("POST", client.path, body[:9], client.headers | {"Content-Length": str(len(body))})
    time.sleep(random.uniform(0, 3))
    return "stalled"


def send_bad(client: Client, known: Known) -> str:
    good = client.body(known.prompt)
    wrong: list[Json] = [{"temperature": -1}, {"max_tokens": "many"}, {"n": 10**9}, {"grammar": "("}, {"stop": 7}]
    bodies = [good[: random.randrange(len(good))], random.randbytes(999), b'{"prompt":' + b"[" * 9999]
    bodies += [client.body([]), client.body([2**31]), client.body([-1])]
    client.send(random.choice(bodies + [client.body(known.prompt, **more) for more in wrong]))
    if not json.load(client.response(400))["error"]["message"]:
        raise Fault("an error has no message")
    return "refused"


def resident_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def mix(args: Namespace, clients: int) -> Json:
    # The prompts are few, and start alike, so that the cache of prefixes is both used and soon complete.
    start = random_prompt(args, args.prompt // 2)
    with closing(Client(args)) as client:
        tails = [random_prompt(args, random.randint(1, args.prompt - len(start))) for _ in range(16)]
        known = [Known.ask(client, start + tail) for tail in tails]
    ways: list[Callable[[Client, Known], str]] = [take_whole, take_stream, leave, stall, send_bad]
    end = time.monotonic() + args.mixed

    def work() -> Counter[str]:
        outcomes: Counter[str] = Counter()
        while time.monotonic() < end:
            outcome = "queue full"
            with closing(Client(args)) as client, suppress(Busy):
                outcome = random.choices(ways, [3, 3, 2, 1, 2])[0](client, random.choice(known))
            outcomes[outcome] += 1
        return outcomes

    with ThreadPoolExecutor(clients) as pool:
        workers, memory = [pool.submit(work) for _ in range(clients)], []
        while args.pid and time.monotonic() < end:
            memory.append(resident_mib(args.pid))
            time.sleep(args.mixed / 300)
        figures: Json = dict(sorted(sum((worker.result() for worker in workers), Counter[str]()).items()))
    with closing(Client(args)) as client:
        take_whole(client, known[0])
    if memory:
        peaks = [round(max(memory[len(memory) * third // 3 : len(memory) * (third + 1) // 3])) for third in range(3)]
        figures["peak MiB in each third"] = peaks
        if peaks[2] > peaks[1] * MOST_GROWTH:
            raise Fault(f"memory keeps growing: {figures}")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--clients", default="8", help="how many at once; several counts are separated by commas")
    parser.add_argument("-p", "--prompt", type=int, default=256, help="tokens in a prompt")
    parser.add_argument("-n", "--generate", type=int, default=128, help="tokens in a reply")
    parser.add_argument("-r", "--rounds", type=int, default=2, help="requests of each client")
    parser.add_argument("--warmup", type=int, default=1, help="rounds before those that are timed")
    parser.add_argument("--stream", action="store_true")
    parser.add_argument("--vocabulary", type=int, default=30_000, help="token ids are below this")
    parser.add_argument("--model", default="model")
    parser.add_argument("--api-key", default=os.environ.get("TENSORITE_API_KEY"))
    parser.add_argument("--mixed", type=float, metavar="SECONDS", help="check the server under a mixed load")
    parser.add_argument("--tie", type=float, default=0.05, help="log-probabilities this close are a near tie")
    parser.add_argument("--pid", type=int, help="the server's process, whose memory a mixed load watches (Linux)")
    parser.add_argument("--json", action="store_true", help="a line of JSON for each count of clients")
    args = parser.parse_args()
    try:
        for clients in map(int, args.clients.split(",")):
            if args.warmup and not args.mixed:
                measure(args, clients, args.warmup)
            figures = mix(args, clients) if args.mixed else measure(args, clients, args.rounds)
            rounded = {name: round(own, 2) if isinstance(own, float) else own for name, own in figures.items()}
            line = "; ".join(f"{name.replace('_', ' ')}: {own}" for name, own in rounded.items())
            print(json.dumps(figures) if args.json else line, flush=True)
    except (Fault, Busy, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
