#!/usr/bin/env python3
"""Measure `tensorite embed` against llama.cpp on the same files and lines, in alternating runs.

Both are timed from text to vectors, without loading the model: ours as a whole
process less one that embeds nothing, and llama.cpp through its C API, with the
batch size and attention that a trial finds fastest. Run it with the peer's Python.

    embed.py --tensorite target/release/tensorite minilm-q8_0.gguf minilm-f16.gguf
"""

import argparse
import ctypes
import os
import random
import subprocess
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import median

import llama_cpp as lib
import numpy as np
from numpy.typing import NDArray

Timed = tuple[float, NDArray[np.float32]]  # seconds, and a vector for each line

# Both programs cut a line to this many tokens.
LIMIT = 256
# The most sequences that llama.cpp takes in a batch.
SEQUENCES = 256
# For each kind of text: how many lines, and the fewest and most words in one.
KINDS = {"sentences": (2000, 4, 30), "passages": (300, 40, 180)}


def made_up(count: int, fewest: int, most: int) -> list[str]:
    words = (Path(__file__).parent.parent / "tests/peer/english.txt").read_text().split()
    rng = random.Random(0)
    return [" ".join(words[rng.randrange(len(words) - most) :][: rng.randint(fewest, most)]) for _ in range(count)]


def run_ours(program: str, model: str, lines: list[str], threads: int) -> Timed:
    with tempfile.TemporaryDirectory() as folder:
        text, output = Path(folder) / "lines", Path(folder) / "out.npy"
        command = [program, "embed", model, "-f", str(text), "-o", str(output), "-c", str(LIMIT), "-t", str(threads)]
        seconds = []
        for part in [[], lines]:
            text.write_bytes("".join(f"{line}\n" for line in part).encode())
            start = time.perf_counter()
            done = subprocess.run([*command, "--device", "cpu"], capture_output=True, text=True, check=False)
            seconds.append(time.perf_counter() - start)
            if done.returncode:
                raise SystemExit(done.stderr)
        return seconds[1] - seconds[0], np.load(output)


class Peer:
    """A model in llama.cpp."""

    def __init__(self, model: str, threads: int) -> None:
        weights = lib.llama_model_load_from_file(os.fsencode(model), lib.llama_model_default_params())
        vocabulary = weights and lib.llama_model_get_vocab(weights)
        if not weights or not vocabulary:
            raise SystemExit(f"llama.cpp cannot load {model}")
        self.weights, self.vocabulary, self.threads = weights, vocabulary, threads

    def tokenize(self, line: str) -> list[int]:
        text = line.encode()
        room = (lib.llama_token * (len(text) + 2))()
        ids = room[: lib.llama_tokenize(self.vocabulary, text, len(text), room, len(room), True, False)]
        return [*ids[:-1][: LIMIT - 1], ids[-1]]

    def run(self, lines: list[str], batch: int, flash: bool) -> Timed:
        """Its attention spans a whole batch, so smaller ones can be faster. A longer line runs alone."""
        options = lib.llama_context_default_params()
        options.n_ctx = options.n_batch = options.n_ubatch = max(batch, LIMIT)
        options.n_threads = options.n_threads_batch = self.threads
        options.embeddings, options.kv_unified, options.n_seq_max = True, True, SEQUENCES
        options.flash_attn_type = int(flash)
        context = lib.llama_init_from_model(self.weights, options)
        assert context
        work, width = lib.llama_batch_init(options.n_batch, 0, 1), lib.llama_model_n_embd(self.weights)
        tokens, positions, counts, ids, wanted = work.token, work.pos, work.n_seq_id, work.seq_id, work.logits

        start = time.perf_counter()
        groups: list[list[list[int]]] = []
        for sequence in map(self.tokenize, lines):
            if not groups or len(groups[-1]) == SEQUENCES or sum(map(len, groups[-1])) + len(sequence) > batch:
                groups.append([])
            groups[-1].append(sequence)
        rows = []
        for group in groups:
            entries = [(token, at, own) for own, sequence in enumerate(group) for at, token in enumerate(sequence)]
            for i, entry in enumerate(entries):
                (tokens[i], positions[i], ids[i][0]), counts[i], wanted[i] = entry, 1, True
            work.n_tokens = len(entries)
            if lib.llama_decode(context, work):
                raise SystemExit("llama.cpp cannot embed a batch")
            rows += [ctypes.string_at(lib.llama_get_embeddings_seq(context, i), 4 * width) for i in range(len(group))]
        seconds = time.perf_counter() - start

        lib.llama_batch_free(work)
        lib.llama_free(context)
        vectors = np.frombuffer(b"".join(rows), np.float32).reshape(-1, width)
        return seconds, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--tensorite", required=True, help="the tensorite program")
    parser.add_argument("-f", type=Path, help="a text on each line (default: made-up sentences, and passages)")
    parser.add_argument("-t", type=int, default=2, help="threads for both (default 2)")
    parser.add_argument("--pairs", type=int, default=5)
    args = parser.parse_args()
    texts = {kind: made_up(*sizes) for kind, sizes in KINDS.items()}
    if args.f:
        texts = {args.f.stem: args.f.read_text(encoding="utf-8").splitlines()}

    silence = lib.llama_log_callback(lambda *_: None)
    lib.llama_log_set(silence, ctypes.c_void_p())
    lib.llama_backend_init()
    for model, (kind, lines) in product(args.models, texts.items()):
        peer = Peer(model, args.t)
        trials = {way: peer.run(lines[::10], *way)[0] for way in product([64, 128, 256, 512], [False, True])}
        batch, flash = min(trials, key=trials.__getitem__)
        pairs = [
            (peer.run(lines, batch, flash), run_ours(args.tensorite, model, lines, args.t)) for _ in range(args.pairs)
        ]
        ratios = [they[0] / we[0] for they, we in pairs]
        tokens = sum(len(peer.tokenize(line)) for line in lines)
        peer_speed, our_speed = (tokens / median(pair[side][0] for pair in pairs) for side in (0, 1))
        print(
            f"{Path(model).stem:16} {kind:10} tokens/s: peer {peer_speed:6.0f} (batch {batch}, flash {flash})"
            f"  ours {our_speed:6.0f}  ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            f"  least cosine {(pairs[0][0][1] * pairs[0][1][1]).sum(1).min():.5f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
