"""The units of decoupled weight decay, each as a way to write the paper's λ.

λ is the fraction of a weight that one step removes at the base rate α.

    torch       λ = α·w
    paper       λ itself
    normalized  λ = n/√steps
    timescale   λ = 1/τ
"""

import math
from typing import Any

from dwindle.ops import Ops, Value

WELL_ABOVE_ONE = 1.5  # An η at which the base rate was probably not the peak rate.
UNITS = ("torch", "paper", "normalized", "timescale")

# The optimizers' keyword for each unit.
KEYWORDS = {"weight_decay": "torch", "decay": "paper", "normalized_decay": "normalized", "timescale": "timescale"}


def to_paper(value: float, unit: str, *, lr: float | None = None, steps: float | None = None) -> float:
    """The λ that `value` stands for."""
    return _reciprocal(value) if unit == "timescale" else value * _size(unit, lr, steps)


def from_paper(decay: float, unit: str, *, lr: float | None = None, steps: float | None = None) -> float:
    """λ, written in `unit`."""
    return _reciprocal(decay) if unit == "timescale" else decay / _size(unit, lr, steps)


def _size(unit: str, lr: float | None, steps: float | None) -> float:
    if unit == "torch":
        if lr is None:
            raise ValueError("the torch unit needs lr")
        return lr
    if unit == "normalized":
        if steps is None:
            raise ValueError("the normalized unit needs steps")
        return 1 / math.sqrt(steps)
    if unit == "paper":
        return 1.0
    raise ValueError(f"unknown unit {unit!r}: use one of {', '.join(UNITS)}")


def _reciprocal(value: float) -> float:
    return 1 / value if value else math.inf


def at_step(op: Ops, group: Any, eta: Value, cycle_steps: Value, decoupled: bool) -> tuple[Value, Value]:
    """The rate of one step, and its shrink or, if not `decoupled`, its L2 coefficient.

    `group.weight_decay` is in torch's unit. A normalized one holds for a cycle of `group.decay_steps`, which is
    otherwise 0. `group.correction` is 1/α under corrected decay, and otherwise 0.
    """
    lr = eta * group.lr
    if not decoupled:
        return lr, group.weight_decay
    stretch = op.where(group.decay_steps > 0, op.sqrt(group.decay_steps / cycle_steps), 1.0)
    correction = op.where(group.correction > 0, lr * group.correction, 1.0)
    return lr, lr * group.weight_decay * stretch * correction
