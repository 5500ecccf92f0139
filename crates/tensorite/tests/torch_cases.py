"""Writes torch_cases.jsonl: what PyTorch gives, in float64, for the ops that are built from others.

Run it from anywhere with PyTorch installed, and commit the file. `built/mod.rs` reads it.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as f

Function = Callable[..., Tensor]
CASES: dict[str, tuple[list[list[int]], Function]] = {}


def case(name: str, function: Function, *shapes: list[int]) -> None:
    CASES[name] = (list(shapes), function)


def operand(index: int, shape: list[int]) -> Tensor:
    """As in torch.rs: multiples of 1/16 from -2 to 2, in no simple order."""
    steps = torch.arange(math.prod(shape), dtype=torch.float64)
    return (((steps * (steps + 37) // 2 + 11 * index) % 67 - 33) / 16).reshape(shape)


def channels_first(function: Function) -> Function:
    return lambda *tensors: function(*(tensor.movedim(-1, 1) for tensor in tensors)).movedim(1, -1)


def transposed(function: Function, **options: object) -> Function:
    return channels_first(lambda x, w: function(x, w.transpose(0, 1), **options))


def rotate(x: Tensor, angles: Tensor, halves: bool) -> Tensor:
    pairs = angles.shape[-1]
    head, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    a, b = head.chunk(2, -1) if halves else (head[..., ::2], head[..., 1::2])
    turned = torch.view_as_real(torch.complex(a, b) * torch.polar(torch.ones_like(angles), angles))
    return torch.cat([(turned.transpose(-1, -2) if halves else turned).flatten(-2), rest], -1)


def linear_attention(state: Tensor, q: Tensor, k: Tensor, v: Tensor, decays: Tensor) -> Tensor:
    """The closed form: each key and the first state, decayed by all that follows it."""
    kept = (decays.sigmoid()).cumprod(1)
    scores = torch.einsum("bthd,bshd->bhts", q * kept, k / kept).tril()
    return torch.einsum("bhts,bshe->bthe", scores, v) + torch.einsum("bthd,bhed->bthe", q * kept, state)


def delta_attention(state: Tensor, q: Tensor, k: Tensor, v: Tensor, decays: Tensor, rates: Tensor) -> Tensor:
    """The last state, by the form with a projection: S <- a S (I - b k k') + b v k'."""
    for t in range(q.shape[1]):
        key, rate = k[:, t, :, None, :], rates[:, t, :, :, None]
        projection = torch.eye(q.shape[-1]) - rate * key.mT * key
        state = decays[:, t, :, :, None] * state @ projection + rate * v[:, t, :, :, None] * key
    return state


for name in ["ceil", "trunc", "expm1", "sign"]:
    case(name, getattr(torch, name), [40])
for name in ["elu", "softplus", "hardsigmoid", "hardswish"]:
    case(name, lambda x, name=name: getattr(f, name)(x * 2), [20])
case("leaky_relu", lambda x: f.leaky_relu(x, 0.25), [9])
case("gelu_quick", lambda x: x * torch.sigmoid(1.702 * x), [9])
case("formula", lambda a, b: (1 - a) * b / 4 + 2 / (a * a + 1) - -b, [2, 1], [3])
case("select", lambda a, b: torch.where(a > b, a.abs().sqrt(), (b - a).sqrt()), [4, 1], [5])

case("mean and min", lambda x: x.mean(1, keepdim=True) + x.amin(0, keepdim=True), [3, 4, 2])
case("cumsum", lambda x: x.cumsum(1), [2, 11, 2])
case("layer_norm", lambda x: f.layer_norm(x, [7], eps=0.01), [2, 7])
case("l2_norm", lambda x: f.normalize(x, dim=-1, eps=2.5), [4, 5])
case("group_norm", channels_first(lambda x: f.group_norm(x, 2, eps=0.01)), [2, 2, 2, 6])
case("log_softmax", lambda x: f.log_softmax(x * 100, -1), [2, 6])
case("argmax", lambda x: x.argmax(-1, keepdim=True), [4, 9])
case("argsort", lambda x: x.argsort(dim=-1, stable=True), [2, 9])
case("sort", lambda x: x.sort(descending=True).values, [2, 9])

for shapes in ([4], [4]), ([4], [2, 4, 3]), ([2, 3, 4], [4]), ([2, 3, 4], [4, 2]), ([2, 1, 2, 4], [3, 4, 2]):
    case(f"matmul, {shapes}", torch.matmul, *shapes)
case("linear", f.linear, [2, 3, 4], [2, 4])

case("take", lambda x: x[:, torch.tensor([[2, 0], [1, 1]])], [2, 3, 2])
case("flip", lambda x: x.flip(0).flip(1), [3, 4])
case("bands", lambda x: x.tril(1).triu(-2), [2, 5, 4])
case("step_by", lambda x: x[1:, ::3], [3, 7])
case("concat", lambda a, b: torch.cat([a, b.half(), a], 1), [2, 1, 2], [2, 3, 2])
case("tile", lambda x: x.tile(1, 3), [2, 2])
case("roll", lambda x: x.roll([-7, 1], [1, 0]), [3, 5])
for mode in ["constant", "reflect", "circular", "replicate"]:
    case(f"pad {mode}", lambda x, mode=mode: f.pad(x, [3, 2], mode, 0.5 if mode == "constant" else None), [1, 2, 4])

case("conv 1", channels_first(lambda x, w: f.conv1d(x, w, stride=2, padding=1)), [2, 7, 3], [2, 3, 3])
options = {"stride": [2, 1], "padding": [1, 2], "dilation": [1, 2]}
for name, channels, weights in ("", 2, [2, 2, 3, 2]), (", groups", 4, [4, 2, 3, 2]), (", depthwise", 3, [3, 2, 3, 1]):
    convolve = channels_first(lambda x, w: f.conv2d(x, w, groups=x.shape[1] // w.shape[1], **options))
    case(f"conv 2{name}", convolve, [2, 3, 3, channels], weights)
case("conv 1, of volumes", channels_first(lambda x, w: f.conv3d(x, w, stride=2, padding=1)), [2, 3, 2, 3, 2], [2] * 5)
case("conv_transpose 1", transposed(f.conv_transpose1d, stride=2, padding=1), [2, 3, 2], [2, 5, 2])
case("conv_transpose 2", transposed(f.conv_transpose2d, **options), [2, 3, 3, 2], [2, 2, 3, 2])
case("conv_transpose 1, of volumes", transposed(f.conv_transpose3d, stride=2, padding=1), [2] * 5, [1, 3, 2, 3, 2])
case("max_pool", channels_first(lambda x: f.max_pool2d(x - 3, [3, 2], 2, 1)), [2, 5, 4, 2])
case("avg_pool", channels_first(lambda x: f.avg_pool2d(x, [3, 2], 2, 1)), [2, 5, 4, 2])

METHODS = {
    "Nearest": {"mode": "nearest"},
    "Linear": {"mode": "bilinear"},
    "LinearAligned": {"mode": "bilinear", "align_corners": True},
    "LinearAntialiased": {"mode": "bilinear", "antialias": True},
    "Cubic": {"mode": "bicubic"},
    "CubicAligned": {"mode": "bicubic", "align_corners": True},
}
for name, method in METHODS.items():
    case(f"resize {name}", lambda x, method=method: f.interpolate(x, [3, 7], **method), [1, 1, 8, 3])

case("rotate halves", lambda x, angles: rotate(x, angles, True), [2, 2, 6], [2, 1, 2])
case("rotate neighbours", lambda x, angles: rotate(x, angles, False), [2, 2, 6], [3])
RECURRENCE = [2, 2, 2, 3], [2, 4, 2, 3], [2, 4, 2, 3], [2, 4, 2, 2]
case("linear_attention", linear_attention, *RECURRENCE, [2, 4, 2, 3])
case("delta_attention", delta_attention, *RECURRENCE, [2, 4, 2, 1], [2, 4, 2, 1])

with Path(__file__).with_suffix(".jsonl").open("w") as file:
    for name, (shapes, function) in CASES.items():
        result = function(*(operand(index, shape) for index, shape in enumerate(shapes)))
        values = [float(f"{value:.8g}") for value in result.flatten().tolist()]
        print(json.dumps({"name": name, "inputs": shapes, "shape": result.shape, "values": values}), file=file)
