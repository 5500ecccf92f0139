"""GPT-2 with a KV cache, on lazy arrays: python gpt2.py FOLDER PROMPT, for a download of openai-community/gpt2."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import tensorite as ts

Cache = list[tuple[ts.Array, ts.Array]]


class Gpt2:
    def __init__(self, folder: Path) -> None:
        self.config = json.loads((folder / "config.json").read_text())
        stored = {key.removeprefix("transformer."): w for key, w in ts.load(folder / "model.safetensors").items()}
        # The file has a layer's weights as [inputs, outputs], and products are fastest with [outputs, inputs].
        self.weights = {key: ts.array(w.numpy().T) if ".c_" in key else w for key, w in stored.items()}
        self.step = ts.compile(self.forward)

    def layer(self, name: str) -> tuple[ts.Array, ts.Array]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def forward(self, tokens: ts.Array, positions: ts.Array, cache: Cache) -> tuple[ts.Array, Cache]:
        x = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][positions]
        for index, (keys, values) in enumerate(cache):
            mixed = x.layer_norm(*self.layer(f"h.{index}.ln_1")).linear(*self.layer(f"h.{index}.attn.c_attn"))
            q, k, v = mixed.reshape(len(x), 3 * self.config["n_head"], -1).split(3, axis=1)
            keys[positions], values[positions] = k, v
            seen = ts.attention(q, keys, values, positions=positions).reshape(len(x), -1)
            x = x + seen.linear(*self.layer(f"h.{index}.attn.c_proj"))
            hidden = x.layer_norm(*self.layer(f"h.{index}.ln_2")).linear(*self.layer(f"h.{index}.mlp.c_fc"))
            x = x + hidden.gelu().linear(*self.layer(f"h.{index}.mlp.c_proj"))
        return x[-1].layer_norm(*self.layer("ln_f")).linear(self.weights["wte.weight"]), cache

    def generate(self, tokens: list[int], count: int) -> Iterator[int]:
        heads, start = self.config["n_head"], 0
        shape = self.config["n_positions"], heads, self.config["n_embd"] // heads
        cache = [(ts.zeros(shape), ts.zeros(shape)) for _ in range(self.config["n_layer"])]
        for _ in range(count):
            # Positions are data, so one plan serves every token. Nothing holds the old cache, so it changes in place.
            logits, cache = self.step(ts.array(tokens), ts.arange(start, start + len(tokens)), cache)
            start, tokens = start + len(tokens), [int(logits.argmax())]
            yield tokens[0]


if __name__ == "__main__":
    tokenizer = ts.Tokenizer(Path(sys.argv[1], "tokenizer.json"))
    reply = Gpt2(Path(sys.argv[1])).generate(tokenizer.encode(sys.argv[2]), 40)
    print(sys.argv[2] + tokenizer.decode(list(reply)))
