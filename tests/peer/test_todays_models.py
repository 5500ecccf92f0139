"""A few layers of the families that people run today, in stock llama.cpp, with the plug-in, and in our program."""

import re
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from conftest import run
from engines import log, our_logits, peer_logits
from graphs import profiled_steps

sys.path.append(str(Path(__file__).parents[2] / "bench"))
import synth_families

VOCABULARY, EXPERTS = 256, 16
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=12).tolist()

# Both round activations to 8 bits, each in its own way, and that sends a few tokens to other experts. So this bounds
# the median token's error. The tight checks are those with `f32` weights: `test_layers.py`, and the last test here.
TOLERANCE = 0.05

# Enough layers to have each kind, and the most steps that the model then takes on the CPU.
FAMILIES = {
    "gemma3-4b": (2, 21),
    "gemma4-26b": (6, 117),
    "gpt-oss-20b": (2, 32),
    "qwen35-9b": (4, 35),
    "qwen35-35b": (4, 67),
    "glm-flash-30b": (3, 54),
    "granite-h-3b": (6, 50),
}
# The same for our own graphs of one token.
OWN_STEPS = dict(zip(FAMILIES, [20, 116, 29, 30, 62, 55, 48], strict=True))


def small(model):
    """With few tokens and experts."""

    def shortened(name, dims, fmt):
        if name in ("token_embd.weight", "output.weight"):
            return name, (dims[0], VOCABULARY), fmt
        has_experts = re.search(r"_exps\.|ffn_gate_inp\.(weight|bias)|exp_probs_b", name)
        return name, (*dims[:-1], EXPERTS) if has_experts else dims, fmt

    keys = {key: {"vocab_size": VOCABULARY, "expert_count": EXPERTS}.get(key, own) for key, own in model.keys.items()}
    return model._replace(keys=keys, tensors=[shortened(*tensor) for tensor in model.tensors])


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_the_peers_in_few_steps(family, tensorite, plugin, tmp_path, monkeypatch):
    (layers, most_steps), model = FAMILIES[family], tmp_path / "model.gguf"
    synth_families.write(str(model), family, small(synth_families.MODELS[family](layers)))
    if family == "gemma4-26b":
        # Its scores have no factor, and with gains near 1 each would magnify rounding.
        for tensor in gguf.GGUFReader(model, "r+").tensors:
            if "attn_k_norm" in tensor.name:
                tensor.data[:] /= 16
    theirs = peer_logits(model, TOKENS, len(TOKENS))
    for batch in (1, 6):
        profile = tmp_path / f"profile{batch}"
        monkeypatch.setenv("TENSORITE_GGML_PROFILE", str(profile))
        ours = peer_logits(model, TOKENS, batch, plugin)
        assert set(re.findall(r"splits = (\d+)", "".join(log))) == {"2"}
        error = np.median(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1))
        # The first plan also clears the states.
        steps = profiled_steps(profile)[-1]
        print(f"{family}, {batch} at a time: {len(steps)} steps, and an error of {error:.3f}")
        assert error < TOLERANCE and len(steps) <= most_steps

    ours = our_logits(tensorite, model, TOKENS, 6, "--device", "cpu")
    error = np.median(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1))
    steps = re.findall(r"(?m)^ *#\d+ ", tensorite("graph", model, "--device", "cpu").stdout)
    print(f"{family} on its own: {len(steps)} steps, and an error of {error:.3f}")
    assert error < TOLERANCE and 0 < len(steps) <= OWN_STEPS[family]
    model.unlink()


def test_the_peers_own_test_of_every_architecture(peer, plugin, tmp_path):
    programs, loader = peer / "build" / "bin", tmp_path / "loader.so"
    source = Path(__file__).with_name("load_plugins.c")
    run("cc", "-shared", "-fPIC", source, programs / "libggml.so", f"-Wl,-rpath,{programs}", "-o", loader)
    # It asks for four threads, however few cores there are.
    variables = {"GGML_BACKEND_PATH": plugin, "LD_PRELOAD": loader, "OMP_THREAD_LIMIT": 1}
    done = run(programs / "test-llama-archs", "-b", "tensorite-cpu", "-s", 1, **variables)
    assert int(re.search(r"all (\d+) test\(s\) passed", done.stdout + done.stderr)[1]) >= 159
