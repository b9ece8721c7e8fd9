"""The keywords that every optimizer adds to torch's."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from enum import Enum
from typing import Any, Literal, TypedDict

from dwindle import checks
from dwindle.ops import NUMBERS
from dwindle.schedules import Schedule, restarts


class Default(float, Enum):
    """A class's own decay, which any decay that the user gives replaces.

    It is an enum so that a saved configuration, such as Lightning's, can still tell it from a given number.
    """

    UNSET = 0.0
    TORCH = 0.01
    PAPER = 0.025


NO_DECAY = Default.UNSET


class CommonOptions(TypedDict, total=False):
    """Give the decay by at most one of `weight_decay` and the first four of these."""

    decay: float | None  # The paper's λ: a step removes η·λ of a weight.
    normalized_decay: float | None  # The paper's λ_norm: λ = λ_norm/√(steps in the cycle).
    timescale: float | None  # Steps in which an idle weight falls to 1/e.
    l2: float | None  # The coupled form: l2·θ joins the gradient.
    base_lr: float | None  # The paper's α, if it is not `lr`.
    corrected_decay: bool
    cautious_decay: bool
    moments: Literal["float32", "bfloat16", "compact"] | None
    weight_bits: Literal[16, 24, 32] | None
    max_grad_norm: float | None
    norm_group: Any  # The process group whose ranks each hold a part of the parameters.


class Options(CommonOptions, total=False):
    schedule: Callable[[int], float] | None
    total_steps: int | None


@dataclass
class Config:
    """A constructor's `Options`, checked."""

    weight_decay: Any
    decay: float | None = None
    normalized_decay: float | None = None
    timescale: float | None = None
    l2: float | None = None
    base_lr: float | None = None
    corrected_decay: bool = False
    cautious_decay: bool = False
    moments: str | None = None
    weight_bits: int | None = None
    max_grad_norm: float | None = None
    norm_group: Any = None
    schedule: Callable[[int], float] | None = None
    total_steps: int | None = None
    capturable: bool = False  # An argument of its own in most of torch's classes.

    def __post_init__(self) -> None:
        if self.schedule is not None and not callable(self.schedule):
            raise TypeError(f"schedule is {self.schedule!r}: give a function of the step, such as dwindle.cosine(1000)")
        if self.max_grad_norm == 0:
            raise ValueError("max_grad_norm is 0, which would erase every gradient: use None for no clipping")
        if self.max_grad_norm not in (None, math.inf):
            self.max_grad_norm = checks.number("max_grad_norm", self.max_grad_norm)
        if self.total_steps is not None:
            self.total_steps = checks.whole("total_steps", self.total_steps, low=1)
            if self.cycle(0) not in (None, (0, self.total_steps)):
                raise ValueError(
                    f"total_steps is {self.total_steps}, but the schedule has its own length: leave it out"
                )

    def cycle(self, clock: int) -> tuple[int, int] | None:
        """Where the schedule's cycle starts and ends, if it has cycles."""
        return self.schedule.cycle(NUMBERS, clock) if isinstance(self.schedule, Schedule) else None

    def cycle_steps(self, clock: int) -> int | None:
        cycle = self.cycle(clock)
        return cycle[1] - cycle[0] if cycle else self.total_steps


KEYWORDS = tuple(field.name for field in fields(Config))
WHOLE_OPTIMIZER = ("schedule", "total_steps", "max_grad_norm", "norm_group")  # A group cannot have its own.


def configure(owner: str, options: dict[str, Any], arguments: dict[str, Any]) -> Config:
    for key in options.keys() - set(KEYWORDS):
        guesses = get_close_matches(key, [*KEYWORDS, *arguments], n=1)
        hint = f": did you mean {guesses[0]!r}?" if guesses else ""
        raise TypeError(f"{owner} got an unexpected keyword argument {key!r}{hint}")
    for key, value in arguments.items():
        for part in value if isinstance(value, tuple | list) else [value]:
            if isinstance(part, str):  # torch would fail on it with a message about "<=".
                raise TypeError(f"{key} has the text {part!r} in place of a number or a bool: convert it first")
    return Config(**options, **{key: arguments[key] for key in ("weight_decay", "capturable") if key in arguments})


def with_restarts(options: Mapping[str, Any], *cycles: Any) -> dict[str, Any]:
    """The options of AdamW or SGDW that make it AdamWR or SGDWR."""
    if "schedule" in options:
        raise TypeError("this class makes its own schedule from first_cycle=: for another, use AdamW or SGDW")
    default = {"normalized_decay": Default.PAPER} if options.get("normalized_decay") is None else {}
    return {**options, **default, "schedule": restarts(*cycles)}
