"""The units of decoupled weight decay, each as a way to write the paper's λ.

λ is the fraction of a weight that one step removes at the base rate α.

    torch       λ = α·w
    paper       λ itself
    normalized  λ = n/√steps
    timescale   λ = 1/τ
"""

import math
from collections.abc import Mapping
from enum import Enum
from types import SimpleNamespace
from typing import NamedTuple

from dwindle import checks
from dwindle.ops import Ops, Value

WELL_ABOVE_ONE = 1.5  # An η at which the base rate was probably not the peak rate.
UNITS = ("torch", "paper", "normalized", "timescale")

# The optimizers' keyword for each unit.
KEYWORDS = {"weight_decay": "torch", "decay": "paper", "normalized_decay": "normalized", "timescale": "timescale"}
OUR_KEYWORDS = ("decay", "normalized_decay", "timescale", "l2")
ADAM_RATE, SGD_RATE = 1e-3, 0.05  # The paper's base rates.


class Default(float, Enum):
    """A class's own decay, which any decay that the user gives replaces.

    It is an enum so that a saved configuration, such as Lightning's, can still tell it from a given number.
    """

    UNSET = 0.0
    TORCH = 0.01
    MUON = 0.1
    PAPER = 0.025


class Decay(NamedTuple):
    keyword: str
    value: Value

    @property
    def is_relative(self) -> bool:
        """Whether its amount in torch's unit depends on α."""
        return self.keyword not in ("weight_decay", "l2")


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
    try:  # A value that JAX is tracing cannot be asked if it is zero.
        return 1 / value
    except ZeroDivisionError:
        return math.inf


def given(settings: Mapping[str, Value], where: str = "") -> Decay | None:
    """The one decay among `settings`."""
    found = [Decay(key, settings[key]) for key in (*OUR_KEYWORDS, "weight_decay") if settings.get(key) is not None]
    chosen = [d for d in found if not isinstance(d.value, Default)]
    if len(chosen) > 1 and chosen[-1] == ("weight_decay", 0):
        chosen.pop()
    if len(chosen) > 1:
        both = " and ".join(f"{d.keyword}={d.value}" for d in chosen)
        raise ValueError(f"{where}{both} are different ways to give the same decay: keep one")
    return next(iter(chosen or found), None)


def checked(decay: Decay, steps: int | None, where: str = "") -> Decay:
    """`decay` as a number that takes away at most the whole weight."""
    keyword, value = decay
    if isinstance(value, bool):
        raise TypeError(
            f"{where}{keyword} is {value}, but here it is an amount of decay: give a number, or rename the key"
        )
    if not isinstance(value, Default) and (keyword, value) != ("timescale", math.inf):
        value = (checks.positive if keyword == "timescale" else checks.number)(where + keyword, value)
    if keyword == "normalized_decay" and steps is None:
        raise ValueError(
            f"{where}normalized_decay needs the length of the run: give total_steps= or a cosine schedule="
        )
    if decay.is_relative and (shrink := to_paper(value, KEYWORDS[keyword], steps=steps)) > 1:
        raise ValueError(
            f"{where}{keyword}={value:g} would take {shrink:g} times each weight away in one step: check its unit"
        )
    return Decay(keyword, value)


def weight_decay(op: Ops, decay: Decay, alpha: Value, steps: int | None, paper_rate: float) -> Value:
    """The amount in torch's unit, or as an L2 coefficient."""
    keyword, value = decay
    if value is Default.PAPER:  # The paper's amount would eat a pretrained model, which trains at a far lower rate.
        value = float(value) * op.minimum(1.0, alpha / paper_rate)
    if not decay.is_relative:
        return value
    return from_paper(to_paper(value, KEYWORDS[keyword], steps=steps), "torch", lr=alpha)


def at_step(op: Ops, group: SimpleNamespace, eta: Value, cycle_steps: Value, decoupled: bool) -> tuple[Value, Value]:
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
