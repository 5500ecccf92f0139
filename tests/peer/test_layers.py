"""Layers as llama.cpp builds them, which the bridge rewrites as a whole, against ggml's own CPU back end.

The weights are `f32`, so that a small mistake cannot pass for rounding.
"""

import ctypes

import graphs
import numpy as np
import pytest

SLOTS = 5


@pytest.fixture(scope="module")
def check(peer, plugin):
    """Build a graph for both back ends, compute it twice, and compare its results and every leaf."""
    base, *backends = graphs.open_backends(peer, plugin)

    def values(build, backend):
        g = graphs.Graph(base, backend)
        result = build(g)
        g.allocate(result)
        g.compute()
        g.compute()
        return [g.read(tensor).astype("f8") for tensor in [result, *g.values]]

    def compare(build, tolerance=2e-5):
        for ours, theirs in zip(*(values(build, backend) for backend in backends), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs[np.isfinite(theirs)]).max())

    return compare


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


# Sequences stay, move, part from one state, and trade places.
MOVES = [[1], [4], [1, 2], [0, 4], [1, 1], [2, 1], [2, 3, 4]]


@pytest.mark.parametrize("slots", MOVES, ids=str)
@pytest.mark.parametrize("tokens", [1, 2, 7])
def test_a_gated_delta_layer(check, tokens, slots):
    width, key_heads, heads, count = 16, 2, 4, len(slots)
    channels, size = width * (2 * key_heads + heads), width * width * heads

    def build(g):
        x = g.rms_norm(g.random(32, tokens * count), 1e-6)
        product = lambda rows: g.mul_mat(g.random(32, rows, low=-0.3, high=0.3), x)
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
        return g.scale(g.mul_mat(g.random(width * heads, 32), g.reshape_2d(gated, width * heads, tokens * count)), 2.0)

    check(build)


@pytest.mark.parametrize("slots", MOVES, ids=str)
@pytest.mark.parametrize(("tokens", "groups", "snapshots"), [(1, 1, 1), (7, 2, 1), (7, 2, 3)])
def test_a_mamba_layer(check, tokens, groups, snapshots, slots):
    width, depth, heads, count = 8, 16, 4, len(slots)
    inner = width * heads
    channels, size = inner + 2 * groups * depth, inner * depth
    rows = inner + channels + heads

    def build(g):
        joint = g.mul_mat(g.random(32, rows, low=-0.3, high=0.3), g.rms_norm(g.random(32, tokens * count), 1e-6))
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
        return g.scale(g.mul_mat(g.random(inner, 32), y), 2.0)

    check(build)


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
