"""The keywords that every optimizer adds to torch's."""

import math
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any, Literal, TypedDict

from torch.distributed import ProcessGroup

from dwindle import checks, schedules, units
from dwindle.units import Default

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
    norm_group: ProcessGroup | None  # Its ranks each hold a part of the parameters.


class Options(CommonOptions, total=False):
    schedule: Callable[[int], float] | None
    total_steps: int | None


OURS = tuple(Options.__annotations__)
SHARED_WITH_TORCH = ("weight_decay", "capturable")
WHOLE_OPTIMIZER = ("schedule", "total_steps", "max_grad_norm", "norm_group")  # A group cannot have its own.


class Config:
    """A constructor's `Options`, checked. Each is an attribute, which is None if it was not given."""

    schedule: Callable[[int], float] | None
    total_steps: int | None
    max_grad_norm: float | None
    norm_group: ProcessGroup | None
    capturable: bool | None

    def __init__(self, owner: str, options: Mapping[str, object], arguments: Mapping[str, object]) -> None:
        known = (*OURS, *SHARED_WITH_TORCH)
        for key in options.keys() - set(known):
            guesses = get_close_matches(key.lower(), [*known, *arguments], n=1)
            hint = f": did you mean {guesses[0]!r}?" if guesses else ""
            raise TypeError(f"{owner} got an unexpected keyword argument {key!r}{hint}")
        vars(self).update({key: options.get(key, arguments.get(key)) for key in known})
        if self.schedule is not None and not callable(self.schedule):
            raise TypeError(f"schedule is {self.schedule!r}: give a function of the step, such as dwindle.cosine(1000)")
        if self.max_grad_norm == 0:
            raise ValueError("max_grad_norm is 0, which would erase every gradient: use None for no clipping")
        if self.max_grad_norm not in (None, math.inf):
            self.max_grad_norm = checks.number("max_grad_norm", self.max_grad_norm)
        if self.total_steps is not None:
            self.total_steps = schedules.checked_total(self.total_steps, self.schedule)

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    @property
    def inherited_decay(self) -> units.Decay | None:
        return units.given(vars(self))

    @property
    def reserved(self) -> tuple[str, ...]:
        """The keys that a group may only repeat. A program written for torch may have its own of these names."""
        return WHOLE_OPTIMIZER if any(self[key] for key in OURS) else ()

    def cycle(self, clock: int) -> tuple[int, int] | None:
        return schedules.cycle_at(self.schedule, clock)

    def cycle_steps(self, clock: int) -> int | None:
        cycle = self.cycle(clock)
        return cycle[1] - cycle[0] if cycle else self.total_steps


def with_restarts(options: Mapping[str, object], schedule: schedules.Restarts) -> dict[str, Any]:
    """The options of AdamW or SGDW that make it AdamWR or SGDWR."""
    if "schedule" in options:
        raise TypeError("this class makes its own schedule from first_cycle=: for another, use AdamW or SGDW")
    default = {"normalized_decay": Default.PAPER} if options.get("normalized_decay") is None else {}
    return {**options, **default, "schedule": schedule}
