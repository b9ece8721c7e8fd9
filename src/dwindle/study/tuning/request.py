"""What a user asks of `dwindle.tune`, checked."""

import math
from collections.abc import Iterable
from numbers import Integral
from typing import NamedTuple

type Values = float | Iterable[float]

RUNS, FEWEST_RUNS, MOST_RUNS = 16, 6, 100_000


class Request(NamedTuple):
    rates: list[float]
    decays: list[float]
    is_grid: bool
    runs: int
    steps: int | None

    @classmethod
    def checked(cls, lr: Values, weight_decay: Values, runs: int | None, steps: int | None) -> "Request":
        rates, decays = _numbers("lr", lr), _numbers("weight_decay", weight_decay)
        if 0 in rates:
            raise ValueError("lr must be above 0")
        is_grid, cells = _is_list(lr) or _is_list(weight_decay), len(rates) * len(decays)
        runs = (cells if is_grid else RUNS) if runs is None else _whole("runs", runs)
        if is_grid and runs < cells:
            raise ValueError(f"the grid has {cells} settings, more than runs={runs}: raise runs, or leave it out")
        if not is_grid and runs < FEWEST_RUNS:
            raise ValueError(f"a search needs {FEWEST_RUNS} runs or more, not {runs}: for fewer, give lists of values")
        if runs > MOST_RUNS:
            raise ValueError(f"{runs:,} runs are too many: the most is {MOST_RUNS:,}")
        return cls(rates, decays, is_grid, runs, None if steps is None else _whole("steps", steps))


def _is_list(given: object) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, str) and getattr(given, "ndim", 1) != 0


def _numbers(name: str, given: Values) -> list[float]:
    """Text is taken too: YAML hands 1e-3 over as text."""
    try:
        numbers = [float(value) for value in (given if _is_list(given) else [given])]  # type: ignore[arg-type, union-attr]
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number or a list of numbers, not {given!r}") from None
    if not numbers:
        raise ValueError(f"{name} is an empty list: give a value")
    for number in numbers:
        if not 0 <= number < math.inf:
            raise ValueError(f"{name} must be finite and not negative, not {number}")
    return sorted(set(numbers))


def _whole(name: str, given: object) -> int:
    if isinstance(given, bool) or not isinstance(given, Integral) or int(given) < 1:
        raise ValueError(f"{name} must be a whole number above 0, not {given!r}")
    return int(given)
