"""The units of decoupled weight decay, each as a way to write the paper's λ.

λ is the fraction of a weight that one step removes at the base rate α.

    torch       λ = α·w
    paper       λ itself
    normalized  λ = n/√steps
    timescale   λ = 1/τ
"""

import math

UNITS = ("torch", "paper", "normalized", "timescale")

# The optimizers' keyword for each unit.
KEYWORDS = {"weight_decay": "torch", "decay": "paper", "normalized_decay": "normalized", "timescale": "timescale"}


class MissingQuantity(ValueError):
    """A conversion needs the quantity `name`, which is "lr" or "steps"."""

    def __init__(self, name: str, unit: str) -> None:
        super().__init__(name, unit)
        self.name, self.unit = name, unit

    def __str__(self) -> str:
        return f"the {self.unit} unit needs {self.name}"


def to_paper(value: float, unit: str, *, lr: float | None = None, steps: float | None = None) -> float:
    """The λ that `value` stands for."""
    return _reciprocal(value) if unit == "timescale" else value * _size(unit, lr, steps)


def from_paper(decay: float, unit: str, *, lr: float | None = None, steps: float | None = None) -> float:
    """λ, written in `unit`."""
    return _reciprocal(decay) if unit == "timescale" else decay / _size(unit, lr, steps)


def _size(unit: str, lr: float | None, steps: float | None) -> float:
    if unit == "torch":
        if lr is None:
            raise MissingQuantity("lr", unit)
        return lr
    if unit == "normalized":
        if steps is None:
            raise MissingQuantity("steps", unit)
        return 1 / math.sqrt(steps)
    if unit == "paper":
        return 1.0
    raise ValueError(f"unknown unit {unit!r}: use one of {', '.join(UNITS)}")


def _reciprocal(value: float) -> float:
    return 1 / value if value else math.inf
