"""The options of fine-tuning, and what it tells of each step."""

from dataclasses import dataclass
from typing import Literal, TypedDict

from ._progress import show


class TuningOptions(TypedDict, total=False):
    """The flags of `tensorite finetune`, with their defaults."""

    steps: int
    epochs: int
    rank: int
    alpha: float
    lr: float
    schedule: Literal["constant", "linear", "cosine"]
    warmup: int
    weight_decay: float
    clip: float
    ctx_size: int
    batch: int
    accumulate: int
    validation: float
    validate_every: int
    seed: int
    shuffle: bool
    recompute: bool
    checkpoint_every: int
    restart: bool


@dataclass(frozen=True)
class Step:
    """One step of the optimizer, numbered from 1."""

    number: int
    steps: int
    loss: float
    validation_loss: float | None
    learning_rate: float
    gradient_norm: float
    tokens: int
    seconds: float


def show_step(step: Step) -> None:
    show(f"Fine-tuning, loss {step.loss:7.4f}", step.number, step.steps)
