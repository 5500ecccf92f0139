"""The command: its address, its key, its log, its signals, and a mixed load."""

import json
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import openai
import pytest

# The client says so of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

LONG = {"model": "any", "prompt": "Once", "stream": True, "extra_body": {"ignore_eos": True}}


def connect(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def test_only_loopback_is_bound_by_default(server):
    assert urlsplit(server.url).hostname == "127.0.0.1"


def test_wrong_flags_and_a_taken_port_fail_before_the_model_is_looked_for(program, server):
    for flags, status, words in [
        (["--host", "0.0.0.0"], 2, "--api-key KEY, or --open"),
        (["--api-key", ""], 2, "the API key must be"),
        (["--allow-origin", "*"], 2, "an origin is like"),
        (["--allow-host", "box:80"], 2, "no port"),
        (["--port", str(urlsplit(server.url).port)], 1, "cannot listen on 127.0.0.1"),
    ]:
        done = subprocess.run([program, "serve", "absent.gguf", *flags], capture_output=True, text=True, check=False)
        assert done.returncode == status and words in done.stderr, done.stderr


def test_a_client_that_sends_too_much_is_told_so_and_can_go_on(server):
    client = connect(server)
    with pytest.raises(openai.APIStatusError, match="413.*16 MiB"):
        client.completions.create(model="any", prompt="a" * (17 << 20))
    assert client.completions.create(model="any", prompt="1, 2,", max_tokens=1).usage.completion_tokens == 1


def test_the_log_has_no_prompt_and_no_key(serve):
    server = serve(TENSORITE_API_KEY="sesame", TENSORITE_LOG="debug,tensorite_server=trace")
    request = {"model": "any", "messages": [{"role": "user", "content": "Say porcupine"}], "max_tokens": 2}
    with pytest.raises(openai.AuthenticationError):
        connect(server, "guessed").chat.completions.create(**request)
    with pytest.raises(openai.BadRequestError, match="porcupine"):
        connect(server, "sesame").chat.completions.create(**request, temperature="porcupine")
    connect(server, "sesame").chat.completions.create(**request)
    log = server.close()
    assert "/v1/chat/completions: 200" in log and not any(word in log for word in ["porcupine", "sesame", "guessed"])


def test_sigterm_finishes_a_reply(serve):
    server = serve()
    stream = connect(server).completions.create(**LONG, max_tokens=40, stream_options={"include_usage": True})
    server.process.send_signal(signal.SIGTERM)
    assert list(stream)[-1].usage.completion_tokens == 40 and server.process.wait() == 0


def test_a_second_signal_ends_it_at_once(serve):
    server = serve()
    with connect(server).completions.create(**LONG, max_tokens=8000):
        server.process.send_signal(signal.SIGINT)
        server.wait_for("Another signal")
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait() == 1


def test_a_mixed_load_gets_right_replies(serve):
    server, script = serve("--parallel", "3", "--queue", "2"), Path(__file__).parents[2] / "bench/serve_load.py"
    command = [sys.executable, script, server.url, "--mixed", "5", "-p", "20", "-n", "4", "--json"]
    assert json.loads(subprocess.check_output(command)), "no client had an outcome"
    assert server.metric('responses_total{status="200"}') > 17
