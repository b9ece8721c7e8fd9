"""The rate and the decay of each step, from any unit and schedule."""

import warnings
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp

from dwindle import checks, units
from dwindle.ops import NUMBERS, Ops, Value
from dwindle.optax.tracing import JAX, checked, is_traced
from dwindle.schedules import checked_total, cycle_at
from dwindle.units import WELL_ABOVE_ONE, Decay


@dataclass
class Pace:
    """The arguments that set the rate and the decay, checked. Any number among them may be traced."""

    rate: Value
    base_lr: Value
    schedule: Value  # `inject_hyperparams` calls a schedule itself, and hands over its value.
    total_steps: Value
    decay: Decay
    corrected: bool
    cautious: bool
    paper_rate: float

    def __post_init__(self) -> None:
        keyword = self.decay.keyword
        self.decoupled = keyword != "l2"
        self.needs_alpha = self.corrected or self.decay.is_relative
        self.has_cycles = cycle_at(self.schedule, 0) is not None
        if self.needs_alpha and self.base_lr is None and not isinstance(self.rate, jax.Array):
            self._check_alpha()
            self.base_lr = checked("learning_rate", self.rate)
        if self.base_lr is not None:
            self.base_lr = checked("base_lr", self.base_lr, checks.positive)
        if not callable(self.rate):
            self.rate = checked("learning_rate", self.rate)
        if self.total_steps is not None and not is_traced(self.total_steps):
            checked_total(self.total_steps, self.schedule)
        if self.schedule is not None and not callable(self.schedule):
            self.schedule = checked("schedule", self.schedule)
        if keyword == "normalized_decay" and not self.has_cycles and self.total_steps is None:
            raise ValueError(
                "normalized_decay needs the length of the run: give total_steps= or a cosine schedule=, "
                'which inject_hyperparams must leave alone (static_args="schedule")'
            )
        if not self.decoupled and (self.corrected or self.cautious):
            raise ValueError("corrected_decay and cautious_decay need decoupled decay, and l2 is not: give decay=")
        steps = self._cycle_steps(NUMBERS, 0)
        if isinstance(self.decay.value, float) and not is_traced(steps):
            units.checked(self.decay, steps)

    def _check_alpha(self) -> None:
        if callable(self.rate) or (not is_traced(self.rate) and self.rate == 0):
            raise ValueError(
                f"{'corrected_decay' if self.corrected else self.decay.keyword} is relative to the base rate, and "
                "learning_rate is a schedule or starts at 0: give the peak rate as base_lr="
            )

    def first_rate(self) -> jax.Array:
        if self.needs_alpha and self.base_lr is None:
            self._check_alpha()
        return jnp.array(_at(self.rate, jnp.zeros((), jnp.int32)), float)

    def at(self, count: Value, first_rate: Value) -> tuple[Value, Value]:
        keyword, value = self.decay
        lr, value, alpha = _at(self.rate, count), _at(value, count), self.base_lr
        if self.needs_alpha and alpha is None:
            alpha = first_rate
            _watch_rate(lr, alpha)
        group = SimpleNamespace(
            lr=lr,
            weight_decay=units.weight_decay(JAX, Decay(keyword, value), alpha, 1, self.paper_rate),  # For a cycle of 1.
            decay_steps=float(keyword == "normalized_decay"),
            correction=1 / alpha if self.corrected else 0.0,
        )
        eta = 1.0 if self.schedule is None else _at(self.schedule, count)
        return units.at_step(JAX, group, eta, self._cycle_steps(JAX, count), self.decoupled)

    def _cycle_steps(self, op: Ops, count: Value) -> Value:
        if self.has_cycles:
            start, end = self.schedule.cycle(op, count)
            return end - start
        return 1 if self.total_steps is None else self.total_steps


def _at(value: Value, count: Value) -> Value:
    return value(count) if callable(value) else value


def _watch_rate(lr: Value, alpha: Value) -> None:
    if is_traced(high := lr >= WELL_ABOVE_ONE * alpha):
        jax.lax.cond(high, partial(jax.debug.callback, _warn_of_rate), lambda *_: None, lr, alpha)
    else:  # Outside `jit`, each `cond` would be compiled anew.
        _warn_of_rate(lr, alpha)


def _warn_of_rate(lr: Value, alpha: Value) -> None:
    if lr >= WELL_ABOVE_ONE * alpha:  # Under `vmap` both branches run.
        warnings.warn(
            "learning_rate is well above its first value, or that was 0, and the decay grows with their ratio: "
            "give the peak rate as base_lr=",
            stacklevel=2,
        )
