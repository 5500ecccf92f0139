"""Published models, from Python."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import tensorite as ts

GREEDY = {"temperature": 0, "max_tokens": 12}
ENDLESS = {"logit_bias": {0: -np.inf, 2: -np.inf}}
QUESTIONS = ["What is the capital of France?", "Name a colour.", "Count to five."]


def command(*arguments, text=""):
    line = [sys.executable, "-m", "tensorite", *map(str, arguments)]
    return subprocess.run(line, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_a_reply_is_the_commands_whole_streamed_batched_or_on_threads(model):
    replies = [model.chat(question, **GREEDY) for question in QUESTIONS]
    first = replies[0]
    assert "Paris" in first.text and first.finish_reason == "stop" and first.usage.reply_tokens == len(first.tokens)
    assert first.text == command("run", model.path, "-p", QUESTIONS[0], "--temp", 0).strip()
    stream = model.chat([{"role": "user", "content": QUESTIONS[0]}], stream=True, **GREEDY)
    pieces = [piece.text for piece in stream]
    assert len(pieces) > 3 and "".join(pieces) == first.text and stream.reply.usage.cached_tokens > 0
    with ThreadPoolExecutor(3) as pool:
        threaded = list(pool.map(lambda question: model.chat(question, **GREEDY), QUESTIONS))
    for others in [model.chat(QUESTIONS, **GREEDY), threaded]:
        assert [reply.text for reply in others] == [reply.text for reply in replies]


def test_a_text_or_its_tokens_are_continued(model):
    tokens = model.tokenizer.encode("1, 2, 3,")
    reply = model.generate(tokens, temperature=0, max_tokens=4, logprobs=2)
    assert (reply.text, reply.finish_reason, model.tokenizer.decode(reply.tokens)) == (" 4, ", "length", " 4, ")
    assert reply.logprobs == [max(top.values()) for top in reply.top_logprobs] and len(reply.top_logprobs[3]) == 2
    both = model.generate(["1, 2, 3,", np.array(tokens)], temperature=0, max_tokens=20, stop=", 6")
    assert [reply.text for reply in both] == [" 4, 5"] * 2 and model.generate([]) == []
    seeded = [model.generate("Once", temperature=2, max_tokens=8, seed=seed).text for seed in (1, 1, 2)]
    assert seeded[0] == seeded[1] != seeded[2]


def test_a_schema_or_an_expression_holds_the_answer(model):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    reply = model.chat(QUESTIONS[0], schema=schema | {"additionalProperties": False}, temperature=0)
    assert json.loads(reply.text) == {"city": "Paris"}
    assert model.chat(QUESTIONS[0], regex=r"\d{3}").text.isdigit()


def test_a_tool_is_called_and_its_result_goes_back(model):
    parameters = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    reply = model.chat(messages, tools=tools, tool_choice="required", parallel_tool_calls=False, temperature=0)
    [call] = reply.tool_calls
    assert (call.name, call.arguments, reply.finish_reason) == ("weather", {"city": "Paris"}, "tool_calls")
    messages += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": "Snow"}]
    usage = model.chat(messages, tools=tools, **GREEDY).usage
    assert usage.prompt_tokens > reply.usage.prompt_tokens + reply.usage.reply_tokens


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda model: model.chat("Hi", temperatur=0), TypeError, "no option 'temperatur'"),
        (lambda model: model.chat("Hi", temperature=-1), ValueError, "temperature must be 0 or more"),
        (lambda model: model.chat("Hi", max_tokens=-1), TypeError, "max_tokens"),
        (lambda model: model.chat("Hi", schema="{", max_tokens=1), ts.Error, "schema"),
        (lambda model: model.chat([[]]), ValueError, "no messages"),
        (lambda model: model.chat(["a", "b"], stream=True), ValueError, "a stream has one prompt"),
        (lambda model: model.generate([10**6]), ValueError, "no token 1000000"),
        (lambda model: model.generate("a " * 9000), ValueError, "the context holds 8192"),
        (lambda model: model.rerank("a", ["b"]), ts.Error, "no head that scores a pair"),
        (lambda model: ts.Model("missing.gguf"), OSError, "missing.gguf"),
        (lambda model: ts.Model(__file__), ts.MalformedError, "GGUF"),
        (lambda model: ts.Model(model.path, device="tpu"), ts.Error, "tpu"),
    ],
)
def test_a_mistake_is_an_exception_that_names_it(model, mistake, kind, words):
    with pytest.raises(kind, match=words):
        mistake(model)


def test_vectors_and_scores_are_the_commands(tmp_path):
    texts, name = ["The boat is delayed.", "It rains."], "hf:sentence-transformers/all-MiniLM-L6-v2"
    embedder = ts.Model(name)
    command("embed", name, "-f", "-", "-o", tmp_path / "vectors.npy", text="\n".join(texts))
    np.testing.assert_array_equal(embedder.embed(texts), np.load(tmp_path / "vectors.npy"), strict=True)
    assert (embedder.embed("one").shape, embedder.embed([]).shape) == ((384,), (0, 384))
    with pytest.warns(RuntimeWarning, match="1 of 1 texts were cut to 256 tokens"):
        embedder.embed("word " * 300)
    with pytest.raises(ts.Error, match="embed"):
        embedder.chat("Hello")

    query, name = "Is the ferry late?", "hf:cross-encoder/ms-marco-MiniLM-L6-v2"
    scores = json.loads(command("rerank", name, "-p", query, "-f", "-", text="\n".join(texts)))
    np.testing.assert_allclose(ts.Model(name).rerank(query, texts), scores, rtol=1e-6)


def test_a_conversion_is_the_commands_and_one_that_is_stopped_leaves_nothing(model, tmp_path):
    def stop(what, done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ts.convert(model.path, tmp_path / "ours.gguf", progress=stop)
    assert not list(tmp_path.iterdir())
    ts.convert(model.path, tmp_path / "ours.gguf", "q8_0")
    command("convert", model.path, tmp_path / "theirs.gguf", "--type", "q8_0")
    assert (tmp_path / "ours.gguf").read_bytes() == (tmp_path / "theirs.gguf").read_bytes()


def test_fine_tuning_goes_on_after_an_exception_and_the_adapter_is_used(model, tmp_path):
    def stop(step):
        if step.number == 3:
            raise KeyboardInterrupt

    adapter, answer = tmp_path / "adapter.gguf", "Purple walrus."
    data = [{"messages": [{"role": "user", "content": "Password?"}, {"role": "assistant", "content": answer}]}]
    with pytest.raises(KeyboardInterrupt):
        model.finetune(data, adapter, steps=12, lr=2e-3, progress=stop)
    assert not adapter.exists()
    steps = model.finetune(data, adapter, steps=12, lr=2e-3)
    assert [step.number for step in steps] == list(range(4, 13)) and steps[-1].loss < steps[0].loss
    assert ts.Model(model.path, adapter=adapter).chat("Password?", **GREEDY).text == answer
    ts.convert(model.path, tmp_path / "merged.gguf", lora=adapter)
    assert ts.Model(tmp_path / "merged.gguf").chat("Password?", **GREEDY).text == answer
    assert model.chat("Password?", **GREEDY).text != answer


def products():
    x = w = ts.array(np.eye(2048, dtype=np.float32))
    for _ in range(1000):
        x = x.linear(w)
    return x.numpy


@pytest.mark.parametrize(
    "prepare",
    [
        lambda model: lambda: model.generate(["a", "b"], **ENDLESS),
        lambda model: products(),
        lambda model: partial(ts.Model("hf:sentence-transformers/all-MiniLM-L6-v2").embed, ["a " * 250] * 10**5),
    ],
    ids=["generating", "arrays", "embedding"],
)
def test_another_thread_runs_meanwhile_and_ctrl_c_stops_the_work(model, prepare):
    """Each would take minutes. The signal comes from Python, so it needs the interpreter's lock to be free."""
    work = prepare(model)
    threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt) as traceback:  # noqa: F841
        work()
    assert model.generate("1, 2,", temperature=0, max_tokens=2).text == " 3"
    for _ in range(100):
        time.sleep(0.1 * model._decoding().requests())
    assert model._decoding().requests() == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_child_of_a_fork_gets_an_error_and_does_not_hang(model):
    if not (child := os.fork()):
        try:
            model.chat("Hello")
        except ts.UnsupportedError:
            model.close()
            os._exit(7)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_a_program_exits_cleanly_while_a_reply_runs(model):
    script = "import sys, tensorite; stream = tensorite.Model(sys.argv[1]).generate('1, 2,', stream=True); next(stream)"
    done = subprocess.run([sys.executable, "-c", script, model.path], capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (0, b"")
