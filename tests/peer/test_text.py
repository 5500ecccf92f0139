"""Tokenizers against llama.cpp and `tokenizers<1`; chat templates against Jinja; perplexity.

`VOCAB` names a folder of llama.cpp's vocabularies: `ggml-vocab-NAME.gguf`.
"""

import json
import os
import random
import re
import subprocess
import time
from datetime import datetime
from pathlib import Path

import gguf
import jinja2.sandbox
import llama_cpp
import numpy as np
import pytest
import tokenizers
from conftest import path_from_environment

LLAMA_CPP = Path("source/vendor/llama.cpp")

WORDS = """
The quick brown fox isn't HERE'S they'll I'M naïve straße Привет мир 你好世界 こんにちは 한국어 مرحبا हिन्दी
3 42 1234567 3.14 ½ ٣٤ 🦙 👩\u200d👩\u200d👧 fn main() {} x+=1; // ... https://example.org/a?b=c <|im_end|> <s> ▁
"""
SPACES = [" ", " ", " ", "  ", " " * 5, " " * 37, "\n", "\n\n", "\r\n", "\t", " \n ", "\u00a0", "\u3000", "\ufeff"]
LONG_RUNS = {"blank lines": "\n" * 40_000, "one letter": "a" * 43_000, "spaces": " " * 40_000 + "x"}


def varied_text(seed: int, extra: tuple[str, ...] = ()) -> str:
    return "".join(random.Random(seed).choices([*WORDS.split(), *SPACES, *extra], k=5000))


@pytest.fixture
def tokenize(tensorite, tmp_path):
    def ids(model, text):
        (tmp_path / "text").write_bytes(text.encode())
        return json.loads(tensorite("tokenize", model, "-f", tmp_path / "text").stdout)

    return ids


@pytest.mark.parametrize(
    "name",
    [
        *["gpt-2", "llama-spm", "llama-bpe", "qwen2", "qwen35", "starcoder", "command-r", "deepseek-coder", "mpt"],
        *["falcon", "gemma-4", "nomic-bert-moe"],
    ],
)
def test_ids_equal_the_peers(tokenize, peer, name):
    model = peer / LLAMA_CPP / "models" / f"ggml-vocab-{name}.gguf"
    theirs = llama_cpp.Llama(str(model), vocab_only=True, verbose=False)
    text = varied_text(1)
    assert tokenize(model, text) == theirs.tokenize(text.encode(), add_bos=False, special=False)


def test_smollm2_ids_equal_its_own_tokenizers(tokenize, smollm2, smollm2_f16):
    own = tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    own.encode_special_tokens = True
    texts = {
        "varied": varied_text(2, ("e\u0301", "\x00", "\x04", "\x1c", "\x85", "\u2028", "\U000f0000")),
        "every character up to the CJK ones": "".join(map(chr, range(0x3400))),
        "source code": Path(__file__).read_text(),
        **LONG_RUNS,
    }
    for name, text in texts.items():
        assert tokenize(smollm2_f16, text) == own.encode(text, add_special_tokens=False).ids, name


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_long_runs_take_linear_time(tokenize, name):
    model = path_from_environment("VOCAB") / f"ggml-vocab-{name}.gguf"

    def seconds(text):
        started = time.monotonic()
        assert tokenize(model, text)
        return time.monotonic() - started

    for text in LONG_RUNS.values():
        # Twenty times the text would take four hundred times as long with a quadratic method.
        assert seconds(text[0] * 800_000) < 60 * seconds(text)


def write_chat_model(path, template, more=None, script=None):
    """A model whose tokens are `<s>`, `</s>`, the 256 bytes and `more`, so that ids spell out the prompt.

    `more` gives each token's type. `script` lists the tokens that may follow each, the likeliest first.
    """
    tokens = {"<s>": 3, "</s>": 3} | {f"<0x{byte:02X}>": 6 for byte in range(256)} | (more or {})
    embedding, output = np.zeros((2, len(tokens), 32), np.float32)
    for lane, (token, followers) in enumerate((script or {}).items()):
        embedding[list(tokens).index(token), lane] = 1
        output[[list(tokens).index(follower) for follower in followers], lane] = 10 - np.arange(len(followers))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(8192)
    writer.add_embedding_length(32)
    writer.add_feed_forward_length(32)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    writer.add_chat_template(template)
    for name, values in {"token_embd": embedding, "output": output, "output_norm": np.ones(32, np.float32)}.items():
        writer.add_tensor(f"{name}.weight", values)
    shapes = {"blk.0.attn_norm": (32,), "blk.0.ffn_norm": (32,)}
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    shapes |= {f"blk.0.{name}": (32, 32) for name in matrices}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("system", [None, "Be <b>rief."])
@pytest.mark.parametrize(
    "name",
    [
        "meta-llama-Llama-3.1-8B-Instruct",
        "meta-llama-Llama-3.2-3B-Instruct",
        "meta-llama-Llama-3.3-70B-Instruct",
        "Qwen-Qwen2.5-7B-Instruct",
        "Qwen-Qwen3-0.6B",
        "Qwen3-Coder",
        "Qwen-QwQ-32B",
        "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "Mistral-Small-3.2-24B-Instruct-2506",
        "HuggingFaceTB-SmolLM3-3B",
        "microsoft-Phi-3.5-mini-instruct",
    ],
)
def test_real_templates_render_as_in_jinja(peer, tmp_path, name, system):
    source = (peer / LLAMA_CPP / "models" / "templates" / f"{name}.jinja").read_text()
    write_chat_model(tmp_path / "model.gguf", source)
    turns = [" Is 1 < 2? ", "<think>é</think> [and] 3?"]
    command = [os.environ["TENSORITE"], "run", tmp_path / "model.gguf", "-n", "0", "-v"]
    command += ["--system", system] if system else []
    done = subprocess.run(command, input="\n".join(turns), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    ids = json.loads(re.findall(r"the prompt is (\[.*\])", done.stderr)[-1])
    spelling = [b"<s>", b"</s>", *(bytes([byte]) for byte in range(256))]

    jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    messages = [("system", system)] * bool(system) + [("user", turns[0]), ("assistant", ""), ("user", turns[1])]
    expected = jinja.from_string(source).render(
        messages=[{"role": role, "content": content} for role, content in messages],
        tools=None,
        documents=None,
        bos_token="<s>",
        eos_token="</s>",
        add_generation_prompt=True,
        strftime_now=datetime.now().astimezone().strftime,
    )
    assert b"".join(spelling[token] for token in ids).decode() == expected.replace(" ", "▁")


def test_a_harmony_chat_shows_and_remembers_only_its_answers(peer, tmp_path):
    source = (peer / LLAMA_CPP / "models/templates/openai-gpt-oss-120b.jinja").read_text()
    marks = [f"<|{name}|>" for name in ["start", "channel", "message", "end", "return", "call"]]
    start, channel, message, end, finish, _ = marks
    more = dict.fromkeys(marks, 3) | dict.fromkeys(["assistant", "analysis", "final", "Hmm", "Yes"], 4)
    # The penalty takes the second of two followers once the first has been said.
    script = {"assistant": [channel], channel: ["analysis", "final"], "analysis": [message], "final": [message]}
    script |= {message: ["Hmm", "Yes"], "Hmm": [end], end: [start], start: ["assistant"], "Yes": [finish]}
    write_chat_model(tmp_path / "model.gguf", source, more, script)
    command = [os.environ["TENSORITE"], "run", tmp_path / "model.gguf", "-n", "30", "--temp", "0"]
    command += ["--repeat-penalty", "2", "--repeat-last-n", "8"]
    # The engine's thread would log in the middle of a line of reasoning.
    logged = os.environ | {"TENSORITE_LOG": "tensorite::commands=debug"}
    done = subprocess.run(command, input="First?\nSecond?", capture_output=True, text=True, check=True, env=logged)
    assert done.stdout == "Yes\nYes\n" and done.stderr.count("[reasoning] Hmm\n") == 2
    ids = json.loads(re.findall(r"the prompt is (\[.*\])", done.stderr)[-1])
    spelling = ["<s>", "</s>", *map(chr, range(256)), *more]
    turns = (
        f"First?{end}{start}assistant{channel}final{message}Yes{end}{start}user{message}Second?{end}{start}assistant"
    )
    assert "".join(spelling[token] for token in ids).endswith(turns)


def test_smollm2_answers(tensorite, smollm2_f16):
    assert "Paris" in tensorite("run", smollm2_f16, "-p", "What is the capital of France?", "--temp", "0").stdout


def test_perplexity_equals_the_peers(tensorite, llama, peer, smollm2_f16):
    options = ["-f", peer / LLAMA_CPP / "LICENSE", "-c", "64", "--chunks", "3"]
    ours = json.loads(tensorite("perplexity", smollm2_f16, *options, "--json").stdout)
    done = llama("perplexity", "-m", smollm2_f16, *options)
    theirs = re.search(r"PPL = ([\d.]+) \+/- ([\d.]+)", done.stdout + done.stderr)
    assert [ours["perplexity"], ours["error"]] == pytest.approx([float(theirs[1]), float(theirs[2])], rel=0.005)
