"""What ops.c must print, by NumPy."""

import math

import numpy as np


def wave(shape: tuple[int, ...], step: int) -> np.ndarray:
    return ((np.arange(math.prod(shape)) * step % 23 - 11) / 4).reshape(shape)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def softmax(x: np.ndarray) -> np.ndarray:
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def standardized(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    return (x - x.mean(axes, keepdims=True)) / x.std(axes, keepdims=True)


@np.errstate(all="ignore")
def elementwise(x: np.ndarray, row: np.ndarray) -> dict[str, np.ndarray]:
    unary = "abs sign sqrt exp expm1 log log1p sin cos floor ceil trunc tanh"
    hard = np.clip(x / 6 + 0.5, 0, 1)
    return {
        **{name.upper(): getattr(np, name)(x) for name in unary.split()},
        **{
            name.upper(): getattr(np, name)(x, row)
            for name in ["add", "maximum", "minimum", "less", "greater", "equal"]
        },
        "NEG": -x,
        "STEP": x > 0,
        "SQR": x * x,
        "ROUND": np.trunc(x + np.sign(x) / 2),
        "RELU": np.maximum(x, 0),
        "SIGMOID": sigmoid(x),
        "SILU": x * sigmoid(x),
        "HARD_SIGMOID": hard,
        "HARD_SWISH": x * hard,
        "SUB": x - row,
        "MUL": x * row,
        "DIV": x / row,
        "affine": 2 * x + 3,
        "cast": np.trunc(x),
        "ELU": np.where(x > 0, x, np.expm1(x)),
        "SOFTPLUS": np.logaddexp(x, 0),
        "GELU": x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        "GELU_ERF": x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
        "GELU_QUICK": x * sigmoid(1.702 * x),
        "select": np.where(x == row, x, -2.75),
        "clamp": np.clip(x, -1, 2),
        "leaky_relu": np.where(x > 0, x, x / 4),
    }


def rows(x: np.ndarray) -> dict[str, np.ndarray]:
    return {
        **{name.upper(): getattr(np, name)(x, 0, keepdims=True) for name in ["sum", "mean", "max", "min"]},
        "SOFTMAX": softmax(x),
        "LOG_SOFTMAX": np.log(softmax(x)),
        "ARGMAX": x.argmax(1, keepdims=True),
        "CUMSUM": x.cumsum(0),
        "top_k": np.argsort(-x)[:, :2],
        "argsort": np.argsort(x),
        "get_rows": x[[2, 0]],
        "LAYER_NORM": standardized(x, (1,)),
        "RMS_NORM": x / np.sqrt((x * x).mean(1, keepdims=True)),
        "L2_NORM": x / np.linalg.norm(x, axis=1, keepdims=True),
        "matmul": x @ wave((4, 2), 5),
        "linear": x @ wave((2, 4), 5).T,
        "expert_matmul": np.einsum("tk,tnk->tn", x, wave((2, 5, 4), 5)[[1, 0, 1]])[:, None],
    }


def layouts(x: np.ndarray, row: np.ndarray) -> dict[str, np.ndarray]:
    margins = [(0, 0), (2, 1)]
    return {
        "concat": np.vstack([x, row, row]),
        "permute": x.T,
        "slice": x[:, 1:4:2],
        "flip": x[:, ::-1],
        "roll": np.roll(x, -1, 1),
        "PAD_VALUE": np.pad(x, margins, constant_values=9),
        "PAD_REFLECT": np.pad(x, margins, "reflect"),
        "PAD_CIRCULAR": np.pad(x, margins, "wrap"),
        "PAD_EDGE": np.pad(x, margins, "edge"),
        "TRIL": np.tril(x, 1),
        "TRIU": np.triu(x, 1),
        "take": x[:, [3, 1]],
    }


def resized(x: np.ndarray) -> dict[str, np.ndarray]:
    """From four values to three."""
    results, taps, centres = {"RESIZE_NEAREST": x[:, :3]}, np.arange(-2, 6), (np.arange(3) + 0.5) * 4 / 3 - 0.5
    for suffix, places in {"": centres, "_ALIGNED": np.linspace(0, 3, 3)}.items():
        # Keys's cubic kernel, with a = -0.75.
        far = np.abs(places - taps[:, None])
        cubic = np.where(far < 1, (1.25 * far - 2.25) * far**2 + 1, -0.75 * (far - 1) * (far - 2) ** 2 * (far < 2))
        results[f"RESIZE_CUBIC{suffix}"] = x[:, taps.clip(0, 3)] @ cubic
        results[f"RESIZE_LINEAR{suffix}"] = np.array([np.interp(places, range(4), line) for line in x])
    triangle = np.maximum(1 - np.abs(centres - np.arange(4)[:, None]) * 3 / 4, 0)
    return results | {"RESIZE_LINEAR_ANTIALIASED": x @ triangle / triangle.sum(0)}


def windows() -> dict[str, np.ndarray]:
    picture, weights = wave((1, 4, 5, 2), 7), wave((2, 2, 3, 2), 5)
    slide = np.lib.stride_tricks.sliding_window_view
    patches = slide(picture, (2, 3), (1, 2))
    spread = slide(np.pad(picture, [(0, 0), (0, 0), (1, 1), (0, 0)]), (3, 3), (1, 2))[:, :, ::2, :, ::2]
    scattered = np.zeros((1, 6, 11, 2))
    for i, j in np.ndindex(2, 3):
        scattered[:, 2 * i : 2 * i + 4, j : j + 9 : 2] += picture @ weights[:, i, j].T
    return {
        "group_norm": standardized(picture, (1, 2)),
        "plain_conv": np.einsum("bhwcij,oijc->bhwo", patches, weights),
        "MAX_POOL": patches[:, :, ::2].max((4, 5)),
        "AVG_POOL": patches[:, :, ::2].mean((4, 5)),
        "CONV": np.einsum("bhwcij,oijc->bhwo", spread, weights),
        "CONV_TRANSPOSE": scattered[:, :, 1:-1],
    }


def heads() -> dict[str, np.ndarray]:
    q, k, v, positions = wave((2, 6), 7), wave((3, 6), 5), wave((3, 2), 3), np.array([[1], [2]])
    pairs = q.view(complex) * np.exp(1j * positions * 10000 ** (-np.arange(3) / 3))
    halves = 2 * (q[:, :2] + 1j * q[:, 2:4]) * np.exp(0.5j * positions * 9 ** (-np.arange(2) / 2) / wave((2,), 13))
    masks = {"": 0, "causal_": np.where(np.arange(3) > positions, -np.inf, 0), "biased_": wave((2, 3), 2)}
    sections = 2 * (q[:, :2] + 1j * q[:, 2:4]) * np.exp(0.5j * np.array([[0, 1], [1, 2]]) * 9 ** (-np.arange(2) / 2))
    pages, window = [2, 0, 1], np.array([[0, 0, -np.inf], [-np.inf, 0, 0]])
    scores = np.hstack([2 * np.tanh(q @ k[pages].T / 20) + window, np.full((2, 1), -2.75)])
    results = {
        "sectioned_rope": np.hstack([sections.real, sections.imag, q[:, 4:]]),
        "paged_attention": softmax(scores)[:, :3] @ v[pages],
        **dict.fromkeys(["rope", "default_rope"], pairs.view(float)),
        "rotate": (q.view(complex) * np.exp(1j * wave((3,), 5))).view(float),
        "other_rope": np.hstack([halves.real, halves.imag, q[:, 4:]]),
        **{f"{name}attention": softmax(q @ k.T / 10 + mask) @ v for name, mask in masks.items()},
    }
    return {name: values[:, None] for name, values in results.items()}


def scan(name: str, rates: np.ndarray | None) -> dict[str, np.ndarray]:
    state, values, (queries, keys, decays) = wave((2, 3), 2), wave((2, 2), 3), (wave((2, 3), i) for i in (4, 5, 6))
    results = np.zeros((1, 2, 1, 2))
    for t in range(2):
        state = state * decays[t]
        state += np.outer(values[t] if rates is None else rates[t] * (values[t] - state @ keys[t]), keys[t])
        results[0, t, 0] = state @ queries[t]
    return {name: results, f"{name}_state": state[None, None]}


def recurrences() -> dict[str, np.ndarray]:
    first, values, rates = wave((2, 3), 2), wave((2, 2), 3), wave((2,), 9)
    queries, keys, log_decays = (wave((2, 3), i) for i in (4, 5, 6))
    history = np.hstack([first, values.T])
    results = {
        "short_conv": np.array([(history[:, t : t + 4] * wave((2, 4), 5)).sum(1) for t in range(2)]),
        "short_conv_slots": np.array([first, history[:, 2:]]),
    }
    for name in ["linear_rule", "delta_rule"]:
        state, rows = first, []
        for t in range(2):
            state = state * np.exp(log_decays[t])
            state += rates[t] * np.outer(values[t] - (name == "delta_rule") * state @ keys[t], keys[t])
            rows.append(state @ queries[t] / 2)
        results |= {name: np.array(rows), f"{name}_slots": np.array([first, state])}
    return results


def expected() -> dict[str, np.ndarray]:
    x, row = wave((3, 4), 7), wave((4,), 5)
    scans = scan("scan", None) | scan("delta", wave((2,), 9)) | recurrences()
    return elementwise(x, row) | rows(x) | layouts(x, row) | resized(x) | windows() | heads() | scans
