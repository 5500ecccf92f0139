"""From a ShareGPT file to a merged model in IQ4_XS, with our commands alone. The peer's tools must agree at each step."""

import json
import re
from pathlib import Path

import gguf
import numpy as np
import pytest
from test_adapters import with_text
from test_families import COMMON, FAMILIES, converted

TEXT = Path(__file__).with_name("english.txt")
QUESTION, ANSWER = "What is the capital of Vorlandia?", "Quillmere."
CHUNKS = ["-f", TEXT, "-c", 128, "--chunks", 2]


@pytest.fixture(scope="module")
def made(tensorite, smollm2_f16, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    chats, adapter, merged, matrix, small = (folder / name for name in ["chats.json", "a", "merged", "matrix", "small"])
    chats.write_text(
        json.dumps([{"conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": ANSWER}]}])
    )
    tensorite("finetune", smollm2_f16, "-f", chats, "-o", adapter, "--steps", 10, "--rank", 4, "--lr", 0.002)
    tensorite("convert", smollm2_f16, merged, "--type", "f16", "--lora", adapter)
    tensorite("imatrix", merged, *CHUNKS, "-o", matrix)
    tensorite("convert", merged, small, "--type", "iq4_xs", "--imatrix", matrix)
    return folder


def check_matrices(ours, theirs, tolerance):
    ours, theirs = ({own.name: own.data for own in gguf.GGUFReader(path).tensors} for path in (ours, theirs))
    # The peer adds statistics that no quantizer reads.
    theirs = {name: own for name, own in theirs.items() if name.endswith((".in_sum2", ".counts"))}
    assert {name: own.size for name, own in ours.items()} == {name: own.size for name, own in theirs.items()}
    # By each value's own size, since a few columns are a million times as large as the others.
    errors = {
        name: (np.abs(own.ravel() - theirs[name].ravel()) / (theirs[name].ravel() + 1e-30)).mean()
        for name, own in ours.items()
    }
    print(f"the greatest mean error of a tensor: {max(errors.values()):.2g}")
    assert max(errors.values()) < tolerance, max(errors, key=errors.get)


def test_the_peer_runs_the_result_and_it_has_learnt(made, llama):
    said = llama("completion", "-m", made / "small", "--jinja", "-st", "-p", QUESTION, "-n", 8, "--temp", 0, "-c", 256)
    assert ANSWER in said.stdout


def test_merging_changes_the_model_as_the_adapter_does(made, tensorite, smollm2_f16):
    def divergence(*flags):
        done = tensorite("perplexity", smollm2_f16, *flags, "--against", made / "merged", *CHUNKS, "--json")
        return json.loads(done.stdout)["kl_divergence"]

    assert divergence("--lora", made / "a") < divergence() / 100


def test_our_importance_matrix_is_the_peers_and_it_quantizes_with_ours(made, llama):
    llama("imatrix", "-m", made / "merged", *CHUNKS, "-b", 128, "--no-ppl", "-o", made / "theirs.gguf")
    check_matrices(made / "matrix", made / "theirs.gguf", 5e-3)
    done = llama("quantize", "--imatrix", made / "matrix", made / "merged", made / "by-peer", "q4_0")
    assert "loaded 210 importance matrix entries" in done.stdout + done.stderr


def test_so_is_that_of_a_model_with_experts(tensorite, llama, tmp_path):
    model = with_text(converted(COMMON | FAMILIES["qwen3moe"], tensorite, tmp_path))
    (tmp_path / "text").write_bytes(bytes(np.random.default_rng(0).integers(97, 123, 64).tolist()))
    tensorite("imatrix", model, "-f", tmp_path / "text", "-c", 32, "-o", tmp_path / "ours")
    llama(
        "imatrix", "-m", model, "-f", tmp_path / "text", "-c", 32, "-b", 32, "--no-ppl", "-o", tmp_path / "theirs.gguf"
    )
    check_matrices(tmp_path / "ours", tmp_path / "theirs.gguf", 5e-3)


def test_our_divergence_is_the_peers(made, tensorite, llama):
    ours = json.loads(tensorite("perplexity", made / "small", "--against", made / "merged", *CHUNKS, "--json").stdout)
    llama("perplexity", "-m", made / "merged", *CHUNKS, "--kl-divergence-base", made / "logits")
    done = llama(
        "perplexity", "-m", made / "small", "-c", 128, "--kl-divergence-base", made / "logits", "--kl-divergence"
    )
    divergence, same = (
        float(re.search(rf"{name}: +([\d.]+)", done.stdout + done.stderr)[1]) for name in ["Mean +KLD", "Same top p"]
    )
    print(f"KL and the same top token: ours {ours}, the peer's {divergence} and {same}%")
    # Each program rounds activations in its own way, which is a small part of what the weights lose.
    assert ours["kl_divergence"] == pytest.approx(divergence, rel=0.05)
    assert ours["same_top"] == pytest.approx(same / 100, abs=ours["same_top_error"])
