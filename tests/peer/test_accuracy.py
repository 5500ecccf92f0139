"""SmolLM2 as llama-quantize makes it: we must be as close to the original model as llama.cpp is."""

import json
import os
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from conftest import run
from engines import our_logits, peer_logits
from float64 import Decoder, log_softmax

TEXT = Path(__file__).with_name("english.txt")
ESTIMATE = re.compile(r"(\d+\.\d+) (?:\+/-|±) (\d+\.\d+)")
LENGTH = 320
# The reference device is slow.
SPLIT_LENGTH = 96
# So is a software Vulkan driver.
VULKAN_LENGTH = 40


@pytest.fixture(scope="module")
def tokens(tensorite, smollm2_f16):
    ids = json.loads(tensorite("tokenize", smollm2_f16, "-f", TEXT).stdout)
    assert len(ids) >= LENGTH
    return ids[:LENGTH]


@pytest.fixture(scope="module")
def mean_kl(smollm2, tokens):
    exact = log_softmax(Decoder(smollm2).logits(tokens))
    probabilities = np.exp(exact)

    def of_first_tokens(logits):
        count = len(logits)
        return (probabilities[:count] * (exact[:count] - log_softmax(logits))).sum(-1).mean()

    return of_first_tokens


@pytest.mark.parametrize("mix", ["f16", "q8_0", "q4_0", "q4_k_m", "q5_k_m", "iq4_nl"])
def test_divergence_from_float64_is_no_worse_than_the_peers(mix, tensorite, smollm2_by_peer, tokens, mean_kl, capsys):
    model = smollm2_by_peer(mix)
    pairs = [
        (mean_kl(our_logits(tensorite, model, tokens, batch)), mean_kl(peer_logits(model, tokens, batch)))
        for batch in (LENGTH, 7, 1)
    ]
    with capsys.disabled():
        cells = " | ".join(f"{ours:.3g} | {theirs:.3g}" for ours, theirs in pairs)
        print(f"\nmean KL, ours and the peer's, at once, by 7 and singly: | {mix} | {cells} |")
    for ours, theirs in pairs:
        assert ours <= 1.15 * theirs + 0.0002


def test_a_model_split_over_two_devices_meets_the_same_bound(
    tensorite, smollm2_by_peer, tokens, mean_kl, tmp_path, capsys
):
    model, trace = smollm2_by_peer("q8_0"), tmp_path / "trace.json"
    flags = ["--device", "cpu,reference", "--profile", str(trace)]
    ours = mean_kl(our_logits(tensorite, model, tokens[:SPLIT_LENGTH], SPLIT_LENGTH, *flags))
    theirs = mean_kl(peer_logits(model, tokens[:SPLIT_LENGTH], SPLIT_LENGTH))
    steps = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    layers = Counter(step["args"]["device"] for step in steps if step["name"].startswith("attention"))
    with capsys.disabled():
        print(f"\nmean KL of q8_0 with layers {dict(layers)}: ours {ours:.3g}, the peer's {theirs:.3g}")
    assert layers == {"cpu": 15, "reference": 15}
    assert ours <= 1.15 * theirs + 0.0002


@pytest.mark.parametrize(("batch", "cache"), [(SPLIT_LENGTH, "f16"), (1, "f16"), (7, "q8_0")])
def test_an_imported_back_end_meets_the_same_bound(
    batch, cache, tensorite, ggml_cpu, smollm2_by_peer, tokens, mean_kl, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("TENSORITE_BACKEND_PATH", str(ggml_cpu))
    monkeypatch.setenv("LLAMA_ATTN_ROT_DISABLE", "1")
    model, tokens, trace = smollm2_by_peer("q4_k_m"), tokens[:SPLIT_LENGTH], tmp_path / "trace.json"
    # A profile has each step computed by itself, so only one of the runs makes one.
    flags = ["--device", "ggml-cpu", "-t", "1", "--cache-type", cache, *["--profile", str(trace)] * (batch == 7)]
    ours = mean_kl(our_logits(tensorite, model, tokens, batch, *flags))
    theirs = mean_kl(peer_logits(model, tokens, batch, cache=cache))
    with capsys.disabled():
        print(f"\nmean KL on ggml's CPU library, by {batch} with a {cache} cache: {ours:.3g}, the peer's {theirs:.3g}")
    assert ours <= 1.15 * theirs + 0.0002
    if batch == 7:
        steps = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
        assert {step["args"]["device"] for step in steps} == {"ggml-cpu"}


@pytest.mark.skipif("VK_ICD_FILENAMES" not in os.environ, reason="VK_ICD_FILENAMES names no Vulkan driver")
@pytest.mark.parametrize("mix", ["q8_0", "q4_k_m"])
@pytest.mark.parametrize("batch", [VULKAN_LENGTH, 7, 1])
def test_vulkan_meets_the_same_bound(mix, batch, tensorite, smollm2_by_peer, tokens, mean_kl, capsys):
    model, tokens = smollm2_by_peer(mix), tokens[:VULKAN_LENGTH]
    ours = mean_kl(our_logits(tensorite, model, tokens, batch, "--device", "vulkan0"))
    theirs = mean_kl(peer_logits(model, tokens, batch))
    with capsys.disabled():
        print(f"\nmean KL of {mix} on Vulkan, by {batch}: ours {ours:.3g}, the peer's {theirs:.3g}")
    assert ours <= 1.15 * theirs + 0.0002


@pytest.mark.parametrize("cache", ["q8_0", "q4_0"])
def test_a_quantized_cache_meets_the_same_bound(cache, tensorite, smollm2_f16, tokens, mean_kl, monkeypatch, capsys):
    # Both rotate keys and values before rounding them to four bits. For eight we do not, so the peer is told the same.
    monkeypatch.setenv("LLAMA_ATTN_ROT_DISABLE", str(int(cache == "q8_0")))
    ours = mean_kl(our_logits(tensorite, smollm2_f16, tokens, LENGTH, "--cache-type", cache))
    theirs = mean_kl(peer_logits(smollm2_f16, tokens, LENGTH, cache=cache))
    with capsys.disabled():
        print(f"\nmean KL with a {cache} cache: ours {ours:.3g}, the peer's {theirs:.3g}")
    assert ours <= 1.15 * theirs + 0.0002


def test_the_program_answers_on_a_processor_without_avx(smollm2_by_peer):
    flags = ("--raw", "-p", "The capital of France is", "-n", 1, "--temp", 0)
    done = run("qemu-x86_64", "-cpu", "Nehalem", os.environ["TENSORITE"], "run", smollm2_by_peer("q8_0"), *flags)
    assert "Paris" in done.stdout


def test_perplexity_agrees_with_the_peers(tensorite, llama, smollm2_f16, capsys):
    ours = tensorite("perplexity", smollm2_f16, "-f", TEXT, "-c", 128).stdout
    theirs = llama("perplexity", "-m", smollm2_f16, "-f", TEXT, "-c", 128)
    ours, theirs = ([float(x) for x in ESTIMATE.findall(text)[-1]] for text in (ours, theirs.stdout + theirs.stderr))
    with capsys.disabled():
        print(f"\nperplexity and its standard error: ours {ours}, the peer's {theirs}")
    assert ours == pytest.approx(theirs, rel=2e-3)
