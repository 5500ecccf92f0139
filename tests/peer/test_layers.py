"""Layers as llama.cpp builds them, which the bridge rewrites as a whole, against ggml's own CPU back end.

The weights are `f32`, so that a small mistake cannot pass for rounding.
"""

import ctypes
from functools import reduce

import graphs
import numpy as np
import pytest

SLOTS = 5


@pytest.fixture
def check(peer, plugin, tmp_path, monkeypatch):
    """Build a graph for both back ends, compute it twice, and compare its result and every leaf. Gives our steps."""
    monkeypatch.setenv("TENSORITE_GGML_PROFILE", str(tmp_path / "profile"))
    base, *backends = graphs.open_backends(peer, plugin)

    def values(build, backend):
        g = graphs.Graph(base, backend)
        # The last node's sources are never rewritten, since a callback could read them.
        result = g.dup(g.neg(build(g)))
        g.allocate(result)
        g.compute()
        g.compute()
        found = [g.read(tensor).astype("f8") for tensor in [result, *g.values]]
        g.call("backend_free", backend)
        return found

    def compare(build, tolerance=2e-5):
        for ours, theirs in zip(*(values(build, backend) for backend in backends), strict=True):
            scale = np.abs(theirs[np.isfinite(theirs)]).max()
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)
        (steps,) = graphs.profiled_steps(tmp_path / "profile")
        print(*steps, sep="\n")
        # The last is the copy above.
        return steps[:-1]

    return compare


def weights(g, *lengths):
    return g.random(*lengths, low=-0.3, high=0.3)


def normed(g, x, width):
    return g.mul(g.rms_norm(x, 1e-6), g.random(width))


def ids(g, values):
    return g.leaf(np.array(values, "i4"))


def convolved(g, x, channels, tokens, slots):
    """`x` is `[channels, tokens, sequences]`. The last states go to slot 1 and the next ones."""
    size, count, cache = 3 * channels, len(slots), g.random(3 * channels, SLOTS)
    first = g.expand(g.part(g.get_rows(cache, ids(g, slots)), [size, count], [size]))
    joint = g.concat(g.reshape_3d(first, 3, channels, count), g.transpose(x), 0)
    last = g.part(joint, [3, channels, count], [3 + tokens, (3 + tokens) * channels], tokens)
    g.expand(g.cpy(last, g.part(cache, [size, count], [size], size)))
    return g.silu(g.add(g.ssm_conv(joint, g.random(4, channels)), g.random(channels)))


# Where one sequence starts from a slot in which another ends, they cannot work in the cache.
TRADES = [[1, 1], [2, 1], [2, 3, 4]]
MOVES = [[1], [4], [1, 2], [0, 4], *TRADES]


@pytest.mark.parametrize("slots", MOVES, ids=str)
@pytest.mark.parametrize("tokens", [1, 2, 7])
def test_a_gated_delta_layer(check, tokens, slots):
    width, key_heads, heads, count = 16, 2, 4, len(slots)
    channels, size = width * (2 * key_heads + heads), width * width * heads

    def build(g):
        x = g.rms_norm(g.random(32, tokens * count), 1e-6)
        product = lambda rows: g.mul_mat(weights(g, 32, rows), x)
        mixed = convolved(g, g.reshape_3d(product(channels), channels, tokens, count), channels, tokens, slots)
        strides = [width, channels, channels * tokens]
        q, k, v = (
            g.part(mixed, [width, own, tokens, count], strides, first * width)
            for first, own in [(0, key_heads), (key_heads, key_heads), (2 * key_heads, heads)]
        )
        q, k = (g.scale(g.rms_norm(own, 1e-7), width**-0.5) for own in (q, k))
        decays = g.mul(g.softplus(g.add(product(heads), g.random(heads))), g.random(heads, high=-0.1))
        decays, rates = (g.reshape_4d(own, 1, heads, tokens, count) for own in (decays, g.sigmoid(product(heads))))
        cache = g.random(size, SLOTS)
        first = g.expand(g.part(g.get_rows(cache, ids(g, slots)), [size, count], [size]))
        both = g.gated_delta_net(q, k, v, decays, rates, g.reshape_4d(first, width, width, heads, count), 1)
        last = g.part(both, [size, count], [size], width * heads * tokens * count)
        g.expand(g.cpy(last, g.part(cache, [size, count], [size], size)))
        results = g.part(both, [width, heads, tokens * count], [width, width * heads])
        gate = g.reshape_3d(product(width * heads), width, heads, tokens * count)
        gated = g.mul(g.mul(g.rms_norm(results, 1e-6), g.random(width)), g.silu(gate))
        return g.mul_mat(g.random(width * heads, 32), g.reshape_2d(gated, width * heads, tokens * count))

    steps = check(build)
    assert (len(steps) == 5) == (slots not in TRADES)


@pytest.mark.parametrize("slots", MOVES, ids=str)
@pytest.mark.parametrize(("tokens", "groups", "snapshots"), [(1, 1, 1), (7, 2, 1), (7, 2, 3)])
def test_a_mamba_layer(check, tokens, groups, snapshots, slots):
    width, depth, heads, count = 8, 16, 4, len(slots)
    inner = width * heads
    channels, size = inner + 2 * groups * depth, inner * depth
    rows = inner + channels + heads

    def build(g):
        joint = g.mul_mat(weights(g, 32, rows), g.rms_norm(g.random(32, tokens * count), 1e-6))
        columns = lambda first, length: g.part(joint, [length, tokens, count], [rows, rows * tokens], first)
        mixed = convolved(g, columns(inner, channels), channels, tokens, slots)
        x, keys, queries = (
            g.part(mixed, [length, own, tokens, count], [length, channels, channels * tokens], first)
            for first, length, own in [
                (0, width, heads),
                (inner, depth, groups),
                (inner + groups * depth, depth, groups),
            ]
        )
        steps = g.add(g.cont(columns(inner + channels, heads)), g.random(heads))
        cache = g.random(size, SLOTS * snapshots)
        states = g.reshape_4d(cache, depth, width, heads, SLOTS * snapshots)
        both = g.ssm_scan(states, x, steps, g.random(1, heads, high=-0.1), keys, queries, ids(g, slots), snapshots)
        last = g.part(both, [size, count, snapshots], [size, size * count], inner * tokens * count)
        g.expand(g.cpy(last, g.part(cache, [size, count, snapshots], [size, size * SLOTS], size)))
        y = g.add(
            g.part(both, [width, heads, tokens, count], [width, inner, inner * tokens]), g.mul(x, g.random(1, heads))
        )
        y = g.swiglu_split(g.cont(g.part(joint, [width, heads, tokens, count], [width, rows, rows * tokens])), y)
        y = g.mul(g.rms_norm(g.reshape_2d(y, inner, tokens * count), 1e-6), g.random(inner))
        return g.mul_mat(g.random(inner, 32), y)

    steps = check(build)
    assert (len(steps) == 6) == (slots not in TRADES and snapshots == 1)


@pytest.mark.parametrize("mode", [8, 24, 40], ids=["sections", "vision", "alternating"])
def test_layers_share_the_positions_of_sectioned_rope(check, mode):
    def build(g):
        positions, x = ids(g, g.rng.integers(0, 40, 4 * 5)), g.random(32, 2, 5)
        for sections in ([3, 3, 2, 0], [3, 3, 2, 0], [2, 2, 2, 2]):
            sections = (ctypes.c_int * 4)(*sections)
            x = g.rope_multi(x, positions, None, 16, sections, mode, 4096, 100.0, 1.0, 0.0, 1.0, 32.0, 1.0)
        return x

    check(build)


@pytest.mark.parametrize(("has_sinks", "cap"), [(True, 0.0), (False, 0.5), (True, 0.5)])
def test_attention_with_sinks_and_a_cap(check, has_sinks, cap):
    def build(g):
        q = g.permute(g.random(64, 4, 3), 0, 2, 1, 3)
        k, v = (g.permute(g.random(64, 2, 32), 0, 2, 1, 3) for _ in range(2))
        mask = g.leaf(np.triu(np.full((3, 32), -np.inf, "f2"), 20))
        result = g.flash_attn_ext(q, k, v, mask, 0.125, 0.0, cap)
        g.call("flash_attn_ext_add_sinks", result, g.random(4) if has_sinks else None)
        return result

    check(build)


WIDTH, HIDDEN, EXPERTS, USED = 32, 64, 16, 4


def chosen(g, tokens, by, of):
    """The best experts by some scores, and the values that they have of others."""
    best = g.argsort_top_k(by, USED)
    return best, g.reshape_2d(g.get_rows(g.reshape_3d(of, 1, EXPERTS, tokens), best), USED, tokens)


def shares(g, values):
    return g.div(values, g.clamp(g.sum_rows(values), 6.1e-5, float("inf")))


def by_softmax(g, tokens, logits):
    best, values = chosen(g, tokens, *[g.soft_max(logits)] * 2)
    return best, shares(g, values)


def by_logits(g, tokens, logits):
    best, values = chosen(g, tokens, *[g.add(logits, g.random(EXPERTS))] * 2)
    return best, g.soft_max(values)


def by_sigmoid(g, tokens, logits, narrow=lambda scores: scores):
    sigmoids = g.sigmoid(logits)
    best, values = chosen(g, tokens, narrow(g.add(sigmoids, g.random(EXPERTS))), sigmoids)
    return best, g.scale(shares(g, values), 1.8)


def by_tiny_sigmoid(g, tokens, logits):
    """Their sum is under the least divisor."""
    return by_sigmoid(g, tokens, g.scale_bias(logits, 1.0, -14.0))


def by_groups(g, tokens, logits):
    def in_two_of_four(scores):
        groups = g.reshape_3d(scores, EXPERTS // 4, 4, tokens)
        two = g.get_rows(g.reshape_4d(groups, 1, EXPERTS // 4, 4, tokens), g.argsort_top_k(groups, 2))
        best = g.argsort_top_k(g.reshape_2d(g.sum_rows(g.reshape_3d(two, 2, 4, tokens)), 4, tokens), 2)
        kept = g.set_rows(g.fill(groups, -float("inf")), g.get_rows(groups, best), best)
        return g.reshape_2d(kept, EXPERTS, tokens)

    return by_sigmoid(g, tokens, logits, in_two_of_four)


# How experts are chosen, their activation, what else they have, and the steps of all that.
MIXTURES = {
    "qwen": (by_softmax, "swiglu", {"shared", "shared gate"}, 10),
    "gpt-oss": (by_logits, "swiglu_oai", {"biases"}, 11),
    "glm": (by_sigmoid, "swiglu", {"shared"}, 12),
    "gemma": (by_softmax, "geglu", {"joint", "scales"}, 9),
    "joint with biases": (by_logits, "swiglu_oai", {"joint", "biases"}, 10),
    "tiny shares": (by_tiny_sigmoid, "swiglu", set(), 11),
    "groups": (by_groups, "swiglu", set(), 17),
}


@pytest.mark.parametrize(("route", "activation", "extras", "most"), MIXTURES.values(), ids=MIXTURES)
@pytest.mark.parametrize("tokens", [1, 9])
def test_a_mixture_of_experts(check, tokens, route, activation, extras, most):
    def build(g):
        before = g.random(WIDTH, tokens)
        x = routed = normed(g, before, WIDTH)
        if "scales" in extras:
            routed = g.mul(g.scale(g.rms_norm(before, 1e-6), 0.4), g.random(WIDTH))
        best, parts = route(g, tokens, g.mul_mat(weights(g, WIDTH, EXPERTS), routed))
        parts = g.expand(g.reshape_3d(parts, 1, USED, tokens))

        def product(x, depth, rows):
            y = g.mul_mat_id(weights(g, depth, rows, EXPERTS), x, best)
            return g.add_id(y, g.random(rows, EXPERTS), best) if "biases" in extras else y

        each = g.reshape_3d(x, WIDTH, 1, tokens)
        if "joint" in extras:
            joint, strides = product(each, WIDTH, 2 * HIDDEN), [2 * HIDDEN, 2 * HIDDEN * USED]
            gate, up = (g.part(joint, [HIDDEN, USED, tokens], strides, first) for first in (0, HIDDEN))
        else:
            gate, up = (product(each, WIDTH, HIDDEN) for _ in range(2))
        is_clamped = activation == "swiglu_oai"
        hidden = g.swiglu_oai(gate, up, 1.702, 0.8) if is_clamped else getattr(g, f"{activation}_split")(gate, up)
        results = product(hidden, HIDDEN, WIDTH)
        if "scales" in extras:
            results = g.mul(results, g.get_rows(g.repeat_4d(g.random(1, EXPERTS), 1, EXPERTS, tokens, 1), best))
        results = g.mul(results, parts)
        total = reduce(g.add, (g.part(results, [WIDTH, tokens], [WIDTH * USED], own * WIDTH) for own in range(USED)))
        if "shared" in extras:
            hidden = g.swiglu_split(*(g.mul_mat(weights(g, WIDTH, HIDDEN), x) for _ in range(2)))
            shared = g.mul_mat(weights(g, HIDDEN, WIDTH), hidden)
            if "shared gate" in extras:
                shared = g.mul(shared, g.sigmoid(g.mul_mat(weights(g, WIDTH, 1), x)))
            total = g.add(total, shared)
        return total

    # ggml looks GELU up in a table of `f16`.
    steps = check(build, 1e-3 if activation == "geglu" else 2e-5)
    assert len(steps) <= most and "sum" in steps


def rotated(g, x, positions, dims):
    return g.rope(x, positions, dims, 0)


@pytest.mark.parametrize("tokens", [1, 5])
def test_latent_attention(check, tokens):
    latent, turning, plain, heads, keys = 256, 32, 16, 3, 8
    key, query = latent + turning, plain + turning

    def build(g):
        x, positions = normed(g, g.random(WIDTH, tokens), WIDTH), ids(g, range(tokens))
        q = g.mul_mat(weights(g, 24, heads * query), normed(g, g.mul_mat(weights(g, WIDTH, 24), x), 24))
        q_plain, q_turning = (
            g.part(q, [length, heads, tokens], [query, query * heads], first)
            for first, length in [(0, plain), (plain, turning)]
        )
        absorbed = g.mul_mat(weights(g, plain, latent, heads), g.permute(q_plain, 0, 2, 1, 3))
        q = g.expand(g.concat(g.permute(absorbed, 0, 2, 1, 3), rotated(g, q_turning, positions, turning), 0))
        joint = g.mul_mat(weights(g, WIDTH, key), x)
        k_latent = g.reshape_3d(normed(g, g.part(joint, [latent, tokens], [key]), latent), latent, 1, tokens)
        k_turning = rotated(g, g.part(joint, [turning, 1, tokens], [key, key], latent), positions, turning)
        cache, rows = g.random(key, keys), g.leaf(np.arange(tokens, dtype="i8") + 2)
        g.expand(g.set_rows(cache, g.reshape_2d(g.concat(k_latent, k_turning, 0), key, tokens), rows))
        values = g.part(cache, [latent, keys], [key])
        mixed = g.flash_attn_ext(g.permute(q, 0, 2, 1, 3), cache, values, None, 0.1, 0.0, 0.0)
        widened = g.mul_mat(weights(g, latent, plain, heads), g.permute(mixed, 0, 2, 1, 3))
        return g.mul_mat(
            weights(g, plain * heads, WIDTH), g.cont_2d(g.permute(widened, 0, 2, 1, 3), plain * heads, tokens)
        )

    steps = check(build)
    assert len(steps) <= 8 and not any("copy" in step for step in steps)


@pytest.mark.parametrize("tokens", [1, 5])
def test_attention_with_a_gate_beside_each_query(check, tokens):
    head, heads = 32, 3

    def build(g):
        joint = g.mul_mat(weights(g, WIDTH, 2 * head * heads), normed(g, g.random(WIDTH, tokens), WIDTH))
        q, gate = (g.part(joint, [head, heads, tokens], [2 * head, 2 * head * heads], first) for first in (0, head))
        q = g.permute(normed(g, q, head), 0, 2, 1, 3)
        mixed = g.flash_attn_ext(q, g.random(head, 8), g.random(head, 8), None, 0.2, 0.0, 0.0)
        gated = g.mul(g.reshape_2d(mixed, head * heads, tokens), g.sigmoid(g.cont_2d(gate, head * heads, tokens)))
        return g.mul_mat(weights(g, head * heads, WIDTH), gated)

    assert len(check(build)) == 4


def test_a_product_with_f32_weights_has_a_norm_of_its_own(check):
    def build(g):
        x = normed(g, g.random(WIDTH, 3), WIDTH)
        return g.add(g.mul_mat(g.random(WIDTH, 8, dtype="f2"), x), g.mul_mat(g.random(WIDTH, 8), x))

    # ggml rounds the input of the other product to `f16`.
    assert [step.startswith("rms_norm + mul + matmul") for step in check(build, 1e-3)] == [True, True]


@pytest.mark.parametrize(("eps", "most"), [(1e-12, 1), (1e-3, 4)])
def test_an_l2_norm_is_one_step_unless_its_least_divisor_matters(check, eps, most):
    rows = np.array([[1.0], [1e-3], [3e-4], [0.0]], "f4") * np.linspace(-1, 1, 8, dtype="f4")
    assert len(check(lambda g: g.l2_norm(g.leaf(rows), eps))) <= most
