"""Schedules: pure functions from the step, counted from 0, to the paper's multiplier η."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real

from dwindle.checks import number, share, whole
from dwindle.ops import NUMBERS, ArrayOps, Ops, Value

LAST_STEP = 2**31 - 1
# Each falls from 1 to 0, as the progress goes from 0 to 1.
SHAPES: dict[str, Callable[[Ops, Value], Value]] = {
    "linear": lambda op, progress: 1 - progress,
    "sqrt": lambda op, progress: 1 - progress**0.5,
    "cosine": lambda op, progress: 0.5 + 0.5 * op.cos(math.pi * progress),
}


class Schedule:
    """Call it with a step: a number, or a JAX or NumPy array."""

    warmup: int

    def __call__(self, step: Value) -> Value:
        if not isinstance(step, Real) and hasattr(step, "__array_namespace__"):
            return self.at(ArrayOps(step.__array_namespace__()), step)
        return self.at(NUMBERS, float(step))

    def at(self, op: Ops, step: Value) -> Value:
        eta = self._after_warmup(op, step)
        return op.where(step < self.warmup, step / self.warmup, eta) if self.warmup else eta

    def cycle(self, op: Ops, step: Value) -> tuple[Value, Value] | None:
        """The first step of the cycle that holds `step`, and of the next. None for a schedule without an end."""
        return None

    def _after_warmup(self, op: Ops, step: Value) -> Value:
        raise NotImplementedError


@dataclass
class Cosine(Schedule):
    steps: int
    floor: float
    warmup: int

    def cycle(self, op: Ops, step: Value) -> tuple[Value, Value]:
        return 0, self.steps

    def _after_warmup(self, op: Ops, step: Value) -> Value:
        start, end = self.cycle(op, step)
        start = op.maximum(self.warmup, start)
        progress = op.minimum(1.0, (step - start) / (end - start))
        return self.floor + self._height(op, step) * SHAPES["cosine"](op, progress)

    def _height(self, op: Ops, step: Value) -> Value:
        return 1 - self.floor


@dataclass
class Restarts(Cosine):
    cycle_mult: float
    peak_mult: float = 1.0

    def cycle(self, op: Ops, step: Value) -> tuple[Value, Value]:
        return self._locate(op, step)[:2]

    def _locate(self, op: Ops, step: Value) -> tuple[Value, Value, Value]:
        """The cycle's start, its end and its number."""
        if self.cycle_mult == 1:
            start = step - step % self.steps
            return start, start + self.steps, start / self.steps
        return op.around(_restart_steps(self.steps, self.cycle_mult), step)

    def _height(self, op: Ops, step: Value) -> Value:
        if self.peak_mult == 1:
            return 1 - self.floor
        return op.maximum(0.0, self.peak_mult ** self._locate(op, step)[2] - self.floor)


@dataclass
class Cooldown(Schedule):
    steps: int
    floor: float
    warmup: int
    cooldown: int
    shape: str

    def cycle(self, op: Ops, step: Value) -> tuple[Value, Value]:
        return 0, self.steps

    def _after_warmup(self, op: Ops, step: Value) -> Value:
        progress = op.maximum(0.0, op.minimum(1.0, (step - (self.steps - self.cooldown)) / self.cooldown))
        return self.floor + (1 - self.floor) * SHAPES[self.shape](op, progress)


@dataclass
class StepDrop(Schedule):
    milestones: tuple[int, ...]
    factor: float
    warmup: int

    def _after_warmup(self, op: Ops, step: Value) -> Value:
        eta = step * 0.0 + 1.0
        for milestone in self.milestones:
            eta = op.where(step >= milestone, eta * self.factor, eta)
        return eta


def cosine(steps: int, floor: float = 0, warmup: int = 0) -> Cosine:
    """η = 0.5 + 0.5·cos(π·t/T), scaled to end at `floor`, where it then stays.

    The first `warmup` of the `steps` rise in a line from 0.

    Examples:
        >>> round(dwindle.cosine(100)(50), 6)
        0.5
    """
    return Cosine(*_settings("steps", steps, floor, warmup))


def linear(steps: int, floor: float = 0, warmup: int = 0) -> Cooldown:
    """A line from 1 to `floor`, where it then stays. The first `warmup` of the `steps` rise in a line from 0.

    Examples:
        >>> dwindle.linear(100)(75)
        0.25
    """
    steps, floor, warmup = _settings("steps", steps, floor, warmup)
    return Cooldown(steps, floor, warmup, steps - warmup, "linear")


def wsd(steps: int, cooldown: int, floor: float = 0, warmup: int = 0, shape: str = "linear") -> Cooldown:
    """Warm up, stay at 1, and fall to `floor` in the last `cooldown` of the `steps`: "linear", "sqrt" or "cosine".

    Examples:
        >>> [dwindle.wsd(100, 20)(step) for step in (0, 80, 95)]
        [1.0, 1.0, 0.25]
    """
    steps, floor, warmup = _settings("steps", steps, floor, warmup)
    if (cooldown := whole("cooldown", whole("cooldown", cooldown), low=1)) > steps - warmup:
        raise ValueError(f"warmup ({warmup}) and cooldown ({cooldown}) happen inside steps ({steps}): shorten them")
    if not isinstance(shape, str) or shape not in SHAPES:
        raise ValueError(f"shape is {shape!r}: use one of {', '.join(map(repr, SHAPES))}")
    return Cooldown(steps, floor, warmup, cooldown, shape)


def restarts(
    first_cycle: int, cycle_mult: float = 2, floor: float = 0, warmup: int = 0, peak_mult: float = 1
) -> Restarts:
    """Cosine cycles. Cycle i, from 0, lasts first_cycle·cycle_multⁱ steps, rounded to a whole number.

    `cycle_mult` is 1, or at least 1.001. Only the first cycle warms up. Each peak is `peak_mult` times the last, and no
    lower than `floor`.

    Examples:
        >>> round(dwindle.restarts(10)(35), 4)
        0.9619
    """
    cycle_mult = number("cycle_mult", cycle_mult, low=1)
    if 1 < cycle_mult < 1.001:
        raise ValueError(f"cycle_mult is {cycle_mult}: use 1 for equal cycles, or at least 1.001")
    return Restarts(*_settings("first_cycle", first_cycle, floor, warmup), cycle_mult, share("peak_mult", peak_mult))


def step_drop(milestones: Iterable[int], factor: float = 0.1, warmup: int = 0) -> StepDrop:
    """η starts at 1 and is multiplied by `factor` at each milestone.

    Examples:
        >>> dwindle.step_drop([30, 60], factor=0.5)(60)
        0.25
    """
    if isinstance(milestones, str) or not isinstance(milestones, Iterable):
        raise TypeError(f"milestones is {milestones!r}: give a list of steps, such as [300, 600]")
    steps = tuple(sorted(whole("a milestone", milestone) for milestone in milestones))
    warmup = whole("warmup", warmup)
    if steps and warmup > steps[0]:
        raise ValueError(f"warmup ({warmup}) must end by the first milestone ({steps[0]})")
    return StepDrop(steps, number("factor", factor), warmup)


def cycle_at(schedule: object, step: int) -> tuple[int, int] | None:
    """Where the cycle starts and ends, if `schedule` is one of ours and has cycles."""
    return schedule.cycle(NUMBERS, step) if isinstance(schedule, Schedule) else None


def checked_total(total_steps: object, schedule: object) -> int:
    steps = whole("total_steps", total_steps, low=1)
    if cycle_at(schedule, 0) not in (None, (0, steps)):
        raise ValueError(f"total_steps is {steps}, but the schedule has its own length: leave it out")
    return steps


def _settings(name: str, steps: int, floor: float, warmup: int) -> tuple[int, float, int]:
    steps, warmup = whole(name, steps, low=1), whole("warmup", warmup)
    if warmup >= steps:
        raise ValueError(f"warmup ({warmup}) happens inside {name} ({steps}), so it must be shorter")
    return steps, number("floor", floor, high=1), warmup


@lru_cache(maxsize=16)
def _restart_steps(first_cycle: int, cycle_mult: float) -> tuple[int, ...]:
    steps = [0]
    while steps[-1] < LAST_STEP:
        length = round(first_cycle * cycle_mult ** (len(steps) - 1))
        steps.append(min(steps[-1] + length, LAST_STEP))
    return tuple(steps)
