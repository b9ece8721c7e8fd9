"""What a step does to a weight that has no gradient, and the rule that makes up any number of such steps at once.

An idle step of every built-in rule has one form, where m is its momentum and v its second moment:

    θ ← θ − shrink·θ − m·(plain + adaptive/(√v + ε)),   and each moment is multiplied by a factor

Over many steps ε differs, so the sum of the fractions is interpolated in ln ε, at a few fixed multiples of the first ε.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from dwindle.formats import FLOATS, Weights
from dwindle.kernels import element
from dwindle.kernels.element import Method, Shared, Variant
from dwindle.ops import ArrayOps, Ops, Value
from dwindle.rules import Numbers, Rule, Slot, State

TERMS = 8
LOW, HIGH = -0.25, 3.75  # The range of ln(ε/first ε) that the terms cover.
_NODES = np.cos(np.pi * (np.arange(TERMS) + 0.5) / TERMS)  # Chebyshev's, for which the worst error is near the least.
_BASIS = np.linalg.inv(np.polynomial.chebyshev.chebvander(_NODES, TERMS - 1))
MULTIPLES = np.exp(LOW + (HIGH - LOW) * (_NODES + 1) / 2).tolist()


def shares(log_ratio: np.ndarray) -> np.ndarray:
    """For each ε, the part of its fraction that goes to each term."""
    angle = np.arccos((log_ratio.clip(LOW, HIGH) - LOW) * (2 / (HIGH - LOW)) - 1)
    return np.cos(angle[:, None] * np.arange(TERMS)) @ _BASIS


class Roles(NamedTuple):
    """The positions of m and v among a rule's slots."""

    momentum: int | None
    square: int | None


@cache
def roles(rule: Rule) -> Roles:
    kinds = list(rule.slots.values())
    momentum = next((i for i, kind in enumerate(kinds) if kind in (Slot.MEAN, Slot.SIGNED)), None)
    squares = [i for i, kind in enumerate(kinds) if kind is Slot.SQUARE and Slot.MEAN in kinds]
    return Roles(momentum, squares[-1] if squares else None)


class Idle(NamedTuple):
    shrink: float
    plain: float
    adaptive: float
    eps: float
    factors: list[float]

    @property
    def is_still(self) -> bool:
        return not (self.shrink or self.plain or self.adaptive) and all(factor == 1 for factor in self.factors)


class _NumPy(ArrayOps):
    def cast(self, x: Value, dtype: str) -> Value:
        return np.asarray(x).astype(dtype)


_OPS = _NumPy(np)
# Weights to try a step on. Three measure the form above, and the others check it, from tiny values to huge ones.
_THETA, _MOMENTUM, _ROOT = np.array(
    [[1, 0, 1], [0, 1, 0], [0, 1, 1], [0.7, -0.3, 0.2], [-3, -0.01, 1e-4], [0, -1e12, 1e6], [0, 1e-12, 1e-9]]
).T


def measure(
    variant: Variant, scalars: list[float], settings: list[float], shared: Shared
) -> tuple[Idle | None, list[float]]:
    """One idle step of any rule, and the new scalars. None if it has another form, as under L2."""
    exact, momentum = _in_float64(variant), roles(variant.method.rule).momentum
    before = [_MOMENTUM if i == momentum else _ROOT**2 for i in range(len(exact.moments))]
    with np.errstate(all="ignore"):
        row, own = list(np.array(settings)), scalars[: len(exact.scalars)]
        (theta, *after), new = element.update(_OPS, exact, [_THETA, *before], 0.0, own, row, shared, (0, 0))
        shrink, at_zero, at_one = (_THETA - theta)[:3].tolist()
        eps = 1.0 if at_zero == at_one else at_one / (at_zero - at_one)
        plain, adaptive = (at_one, 0.0) if at_zero == at_one else (0.0, at_zero * eps)
        idle = Idle(shrink, plain, adaptive, eps, [moment[2].item() for moment in after])
        expected = [_THETA - shrink * _THETA - _MOMENTUM * (plain + adaptive / (_ROOT + eps))]
        expected += [factor * moment for factor, moment in zip(idle.factors, before, strict=True)]
        found = np.array([theta, *after])
        holds = (abs(found - expected) <= 1e-12 * abs(found)).all() and shrink < 1 and eps > 0
    return idle if holds and min(idle.factors, default=0) >= 0 else None, [float(x) for x in new]


@cache
def _in_float64(variant: Variant) -> Variant:
    wide = FLOATS["float64"]
    return replace(variant, weights=Weights(wide), grad=wide, moments=(wide,) * len(variant.moments))


@dataclass(frozen=True)
class CatchUp(Rule):
    """All of a row's idle steps under the rule `of`. Their shrink is its decay."""

    of: Rule

    @property
    def slots(self) -> dict[str, Slot]:
        return self.of.slots

    @property
    def settings(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("plain", *(f"term{j}" for j in range(TERMS)), "eps", *(f"{slot}_factor" for slot in self.slots))

    def update(self, op: Ops, g: Value, state: State, s: Numbers) -> Value:
        old, (momentum, square), push = [state[slot] for slot in self.slots], roles(self.of), s.plain
        for slot, moment in zip(self.slots, old, strict=True):
            state[slot] = getattr(s, f"{slot}_factor") * moment
        if square is not None:
            root, eps = op.minimum(s.tiny**-0.5, op.sqrt(old[square])), op.maximum(2 * s.tiny**0.5, s.eps)
            for j in range(0, TERMS, 2):  # Two fractions to a division, which is the slow part.
                a, b = (root + multiple * eps for multiple in MULTIPLES[j : j + 2])
                push = push + (getattr(s, f"term{j}") * b + getattr(s, f"term{j + 1}") * a) / (a * b)
        return 0.0 if momentum is None else old[momentum] * push


@cache
def catch_up(variant: Variant) -> Variant:
    method = Method(CatchUp(variant.method.rule), True, False, False, False, None, None)
    return replace(variant, method=method, grad=variant.weights.seen)
