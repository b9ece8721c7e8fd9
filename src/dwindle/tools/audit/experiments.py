"""The experiments that tell what an optimizer does with its decay. They know no framework.

Each compares twins: the optimizer with its decay and without, given the same gradients.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from typing import NamedTuple, Protocol

import numpy as np

Array = np.ndarray
Rule = tuple[str, dict[str, object]]
Step = Callable[[Array, Array], Array]  # From weights and a gradient to new weights, all in float64.

# A rate and a decay that differ in both, and a schedule that tells η from η². The effects are far above
# float32's rounding, and the steps are enough for momentum, RAdam's warmup and a lookahead to show.
SETTINGS = ((0.05, 0.2), (0.02, 0.1))
SCHEDULE = (1.0, 1.0, 0.5, 0.75, 0.25, 1.0, 0.5, 0.75)
# Stands for no decay. At exactly 0, LAMB and LARS switch their trust ratio off too.
OFF = 1e-20

_random = np.random.default_rng(0)
WEIGHTS = _random.normal(0, 0.1, (8, 8)).astype(np.float32).astype(float)
# As large as the L2 term, so that it changes signs, and too small to be clipped.
GRADIENTS = _random.normal(0, 0.02, (len(SCHEDULE), 8, 8))


class Trial(NamedTuple):
    """A new optimizer built at `lr`, whose rate at step t is lr·schedule[t]. No decay means its default."""

    lr: float
    decay: float | None
    weights: Array = WEIGHTS
    schedule: Sequence[float] = SCHEDULE
    dtype: str = "float32"


class Subject(Protocol):
    """An optimizer under test."""

    def start(self, trial: Trial) -> AbstractContextManager[Step]: ...

    def settings(self, decay: float | None) -> Mapping[str, object]:
        """The settings that a new optimizer shows."""
        return {}

    def rule(self) -> Rule | None:
        """The dwindle class, and its settings other than defaults, that takes the same steps without decay."""
        return None


class Scaling(NamedTuple):
    """A shrink of α^a · η^b · w in one step."""

    convention: str | None
    formula: str
    a: int
    b: int


SCALINGS = (
    Scaling("torch", "lr·w", 1, 1),
    Scaling("paper", "η·w", 0, 1),
    Scaling("constant", "w", 0, 0),
    Scaling("corrected", "lr·η·w", 1, 2),
    Scaling(None, "η²·w", 0, 2),
    Scaling(None, "α·w", 1, 0),
    Scaling(None, "lr²·w", 2, 2),
)


class Shrink(NamedTuple):
    """Decoupled decay. `order` says whether it comes beside the update, after it, or as a division."""

    scaling: Scaling
    factor: float
    order: str

    def size(self, lr: float, decay: float, eta: float = 1.0) -> float:
        return self.factor * lr**self.scaling.a * eta**self.scaling.b * decay


class Finding(NamedTuple):
    kind: str
    shrink: Shrink | None = None
    remark: str | None = None  # What was seen, where the kind does not say it.


def trajectory(subject: Subject, lr: float, decay: float | None, l2: float = 0.0) -> Array:
    """The weights before the first step and after each, with l2·θ added to the gradients by hand."""
    path = [WEIGHTS]
    with subject.start(Trial(lr, decay)) as step:
        path.extend(step(path[-1], gradient + l2 * path[-1]) for gradient in GRADIENTS)
    return np.array(path)


def agree(a: Array, b: Array, effect: Array) -> bool:
    """Whether `a` is `b` to within a small part of the `effect` that is to be explained."""
    return bool(np.linalg.norm(a - b) <= 0.003 * np.linalg.norm(effect))


def classify(subject: Subject) -> Finding:
    """The form of the subject's decay. A form is named only if it reproduces every step that was seen."""
    paths = np.array([trajectory(subject, lr, decay) for lr, decay in SETTINGS])
    undecayed = np.array(list(_undecayed_steps(subject, paths)))
    if not np.isfinite([paths[:, 1:], undecayed]).all() or (paths == WEIGHTS).all():
        return Finding("other", remark="on these inputs its weights do not move, or do not stay finite")
    effect = undecayed - paths[:, 1:]
    if not effect.any():
        return Finding("none")
    shrink = _fit_shrink(paths, undecayed)
    if shrink and not _lasts(subject, paths[-1, -1], effect[-1].sum(axis=0)):
        return Finding("other", remark="it shrinks the weights, and its later steps undo part of that")

    # Under maximize=True the penalty is subtracted from the gradient.
    sign = -np.sign(np.vdot(undecayed[0] - paths[0, :-1], GRADIENTS))
    coupled = all(
        agree(trajectory(subject, lr, OFF, sign * (shrink.size(lr, w) / lr if shrink else w)), path, change)
        for (lr, w), path, change in zip(SETTINGS, paths, effect.cumsum(axis=1), strict=True)
    )
    if shrink and shrink.factor < 0:
        return Finding("other", shrink, "the decay has the wrong sign, and makes the weights grow")
    if shrink:
        return Finding("equivalent" if coupled else "decoupled", shrink)
    if coupled:
        return Finding("l2")
    before = paths[:, :-1]
    fractions = (effect * before).sum(axis=(2, 3), keepdims=True) / (before**2).sum(axis=(2, 3), keepdims=True)
    if agree(fractions * before, effect, effect):
        return Finding("other", remark="every weight loses the same fraction, but no known rule gives its size")
    return Finding("other")


def _undecayed_steps(subject: Subject, paths: Array) -> Iterator[list[Array]]:
    """Where a twin without decay goes in one step, when it is put at each point of the paths in turn."""
    for (lr, _), path in zip(SETTINGS, paths, strict=True):
        with subject.start(Trial(lr, OFF)) as step:
            yield [step(weights, gradient) for weights, gradient in zip(path[:-1], GRADIENTS, strict=True)]


def _fit_shrink(paths: Array, undecayed: Array) -> Shrink | None:
    """The rule, if any, by which the decay takes one fraction of every weight."""
    before, after = paths[:, :-1], paths[:, 1:]
    effect = undecayed - after
    moved = (after != before).any(axis=(2, 3))  # ADOPT spends its first step on looking.
    for order, weights in {"beside": before, "after": undecayed, "division": after}.items():
        for scaling in SCALINGS:
            unit = Shrink(scaling, 1.0, order)
            sizes = np.array([[unit.size(lr, w, eta) for eta in SCHEDULE] for lr, w in SETTINGS])
            model = (sizes * moved)[..., None, None] * weights
            factor = float(f"{np.vdot(model, effect) / np.vdot(model, model):.4g}")
            if all(agree(factor * part, seen, seen) for part, seen in zip(model, effect, strict=True)):
                return Shrink(scaling, 1.0 if abs(factor - 1) < 0.002 else factor, order)
    return None


def _lasts(subject: Subject, end: Array, removed: Array) -> bool:
    """Whether what the decay removed stays removed. MADGRAD's later steps, for one, put it back."""
    gap = trajectory(subject, SETTINGS[-1][0], OFF)[-1] - end
    return bool(abs(np.vdot(gap, removed) / np.vdot(removed, removed) - 1) < 0.1)


def sgd_momentum(subject: Subject) -> float | None:
    """The momentum of an optimizer whose steps are in proportion to its gradients, or None if it is adaptive."""
    moves = []
    for size in (1, 4):
        with subject.start(Trial(SETTINGS[0][0], OFF, schedule=(1.0, 1.0, 1.0))) as step:
            moves.append(np.array([step(WEIGHTS, kick * GRADIENTS[0]) - WEIGHTS for kick in (size, 0, 0)]))
    _, second, third = large = moves[1]
    if not agree(4 * moves[0], large, large):
        return None
    return round(float(np.vdot(third, second) / np.vdot(second, second)), 3) if second.any() else 0.0


def kept_in_bfloat16(subject: Subject, shrink: Shrink) -> float:
    """The part of a shrink of 1e-4 a step that reaches idle bfloat16 weights of 1."""
    trial = Trial(1e-3, None, np.ones((64, 64)), [1.0] * 200, "bfloat16")
    return _kept(subject, trial, np.zeros((200, 64, 64)), shrink, 1e-4)


def kept_at_rate(subject: Subject, shrink: Shrink, lr: float) -> float:
    """The part of a shrink of 0.01·lr that reaches float32 weights under noisy gradients."""
    random = np.random.default_rng(0)
    trial = Trial(lr, None, random.normal(0, 0.02, (128, 128)).astype(np.float32).astype(float), [1.0] * 80)
    return _kept(subject, trial, random.normal(0, 1, (80, 128, 128)), shrink, 0.01 * lr)


def _kept(subject: Subject, trial: Trial, gradients: Array, shrink: Shrink, size: float) -> float:
    start, ends = trial.weights, []
    for decay in (OFF, size / shrink.size(trial.lr, 1.0)):
        with subject.start(trial._replace(decay=decay)) as step:
            ends.append(reduce(step, gradients, start))
    asked = 1 - (1 - size) ** len(gradients)
    return float(np.vdot(ends[0] - ends[1], start) / np.vdot(start, start) / asked)
