"""The update rules, each written once, for one weight.

From Loshchilov and Hutter, "Decoupled Weight Decay Regularization" (arXiv 1711.05101). In `s`, `lr` is the
paper's η·α, `decay` is its η·λ or the L2 coefficient, and `step` counts from 1. Algorithm 1 is `descent` with
`SGDW`, and Algorithm 2 is `descent` with `Adam`.
"""

from dataclasses import dataclass
from enum import Enum
from types import SimpleNamespace
from typing import ClassVar

from dwindle.ops import Ops, Value

State = dict[str, Value]
Numbers = SimpleNamespace


def descent(op: Ops, rule: "Rule", theta: Value, g: Value, state: State, s: Numbers) -> Value:
    """What one step subtracts from the weight θ. It is one sum, so that the new weight is rounded once."""
    if not s.decoupled:
        return rule.update(op, g + s.decay * theta, state, s)
    update = rule.update(op, g, state, s)
    shrink = s.decay * theta
    if s.cautious:
        shrink = op.where(update * theta >= 0, shrink, 0.0)
    return update + shrink


class Slot(Enum):
    """What is known about a moment, which decides how few bits can hold it."""

    SIGNED = "any number"
    SQUARE = "never negative"
    MEAN = "at most a small multiple of the root of the rule's first SQUARE"
    EXACT = "subtracted from its near equal, so it needs every bit"
    EXACT_SQUARE = "both exact and never negative"


EXACT = (Slot.EXACT, Slot.EXACT_SQUARE)


@dataclass(frozen=True)
class Rule:
    """A rule's fields choose its form, and are fixed when a kernel is compiled."""

    settings: ClassVar[tuple[str, ...]] = ()  # The numbers that it reads from `s`.
    scalars: ClassVar[dict[str, float]] = {"step": 0.0}  # State with one number for a tensor, and its start.
    starts: ClassVar[dict[str, str]] = {}  # The setting that a moment starts from, where that is not zero.
    elementwise: ClassVar[bool] = True

    @property
    def slots(self) -> dict[str, Slot]:
        """State with one number for each weight, under torch's names."""
        raise NotImplementedError

    def update(self, op: Ops, g: Value, state: State, s: Numbers) -> Value:
        """Advance `state` by the gradient g, and return the step without its decay."""
        raise NotImplementedError

    def around(self, kernel: Value, params: Value) -> Value:
        """The kernel for some parameters. A rule that is not `elementwise` adds its stage on whole tensors here."""
        return kernel


@dataclass(frozen=True)
class SGDW(Rule):
    """Algorithm 1: the rate is inside the momentum."""

    settings = ("momentum",)

    @property
    def slots(self) -> dict[str, Slot]:
        return {"momentum_buffer": Slot.SIGNED}

    def update(self, op: Ops, g: Value, state: State, s: Numbers) -> Value:
        m = state["momentum_buffer"] = s.momentum * state["momentum_buffer"] + s.lr * g
        return m


@dataclass(frozen=True)
class Adam(Rule):
    """Algorithm 2, and with `amsgrad` the variant of Reddi et al. (2018)."""

    amsgrad: bool = False
    settings: ClassVar[tuple[str, ...]] = ("beta1", "beta2", "eps")

    @property
    def slots(self) -> dict[str, Slot]:
        peak = {"max_exp_avg_sq": Slot.SQUARE} if self.amsgrad else {}
        return {"exp_avg": Slot.MEAN, "exp_avg_sq": Slot.SQUARE, **peak}

    def moments(self, op: Ops, g: Value, state: State, s: Numbers) -> tuple[Value, Value]:
        m = state["exp_avg"] = s.beta1 * state["exp_avg"] + (1 - s.beta1) * g
        v = state["exp_avg_sq"] = s.beta2 * state["exp_avg_sq"] + (1 - s.beta2) * g * g
        if self.amsgrad:
            v = state["max_exp_avg_sq"] = op.maximum(state["max_exp_avg_sq"], v)
        return m, v

    def update(self, op: Ops, g: Value, state: State, s: Numbers) -> Value:
        m, v = self.moments(op, g, state, s)
        v_hat = debias(s.beta2, s.step) * v
        return s.lr * debias(s.beta1, s.step) * m / (op.sqrt(v_hat) + epsilon(op, s, 1 - s.beta2))


def debias(beta: Value, step: Value) -> Value:
    """The factor that turns m into m̂, or v into v̂."""
    return 1 / (1 - beta**step)


def epsilon(op: Ops, s: Numbers, weight: Value) -> Value:
    """ε, but no less than the √v that goes missing where `weight`·g² is under `s.tiny`, and is flushed to zero."""
    return op.maximum(s.eps, (s.tiny / op.maximum(1e-9, weight)) ** 0.5)


@dataclass(frozen=True)
class SGD(Rule):
    """torch's SGD: the rate is outside the momentum, and the first gradient is not dampened."""

    has_momentum: bool = False
    nesterov: bool = False
    settings = ("momentum", "dampening")
    scalars: ClassVar[dict[str, float]] = {}

    @property
    def slots(self) -> dict[str, Slot]:
        return {"momentum_buffer": Slot.SIGNED} if self.has_momentum else {}

    def update(self, op: Ops, g: Value, state: State, s: Numbers) -> Value:
        if not self.has_momentum:
            return s.lr * g
        share = op.where(s.step > 1, 1 - s.dampening, 1.0)
        m = state["momentum_buffer"] = s.momentum * state["momentum_buffer"] + share * g
        return s.lr * (g + s.momentum * m if self.nesterov else m)


@dataclass(frozen=True)
class NAdam(Adam):
    """Adam with Nesterov's momentum (Dozat, 2016)."""

    settings = (*Adam.settings, "momentum_decay")
    scalars: ClassVar[dict[str, float]] = {"step": 0.0, "mu_product": 1.0}

    def update(self, op: Ops, g: Value, state: State, s: Numbers) -> Value:
        m, v = self.moments(op, g, state, s)
        mu, mu_next = (s.beta1 * (1 - 0.5 * 0.96 ** (t * s.momentum_decay)) for t in (s.step, s.step + 1))
        product = state["mu_product"] = s.as_stored(state["mu_product"] * s.as_stored(mu))
        ahead = s.lr * (1 - mu) / (1 - product) * g + s.lr * mu_next / (1 - product * mu_next) * m
        return ahead / (op.sqrt(debias(s.beta2, s.step) * v) + epsilon(op, s, 1 - s.beta2))


@dataclass(frozen=True)
class RAdam(Adam):
    """Rectified Adam (Liu et al., 2020): plain momentum until the variance of v is finite."""

    def update(self, op: Ops, g: Value, state: State, s: Numbers) -> Value:
        m, v = self.moments(op, g, state, s)
        rho_limit = 2 / (1 - s.beta2) - 1
        rho = rho_limit - 2 * s.step * s.beta2**s.step * debias(s.beta2, s.step)
        now, limit = op.maximum(5.0, rho), op.maximum(5.0, rho_limit)  # Keeps the unused branch finite.
        rectifier = op.sqrt((now - 4) * (now - 2) * limit / ((limit - 4) * (limit - 2) * now))
        plain = s.lr * debias(s.beta1, s.step) * m
        adaptive = rectifier * op.sqrt(1 - s.beta2**s.step) * plain / (op.sqrt(v) + epsilon(op, s, 1 - s.beta2))
        return op.where(rho > 5, adaptive, plain)


@dataclass(frozen=True)
class Adagrad(Rule):
    """Duchi et al. (2011)."""

    settings = ("lr_decay", "eps")
    starts: ClassVar[dict[str, str]] = {"sum": "initial_accumulator_value"}

    @property
    def slots(self) -> dict[str, Slot]:
        return {"sum": Slot.SQUARE}

    def update(self, op: Ops, g: Value, state: State, s: Numbers) -> Value:
        total = state["sum"] = state["sum"] + g * g
        return s.lr / (1 + (s.step - 1) * s.lr_decay) * g / (op.sqrt(total) + epsilon(op, s, 1 / s.step))


@dataclass(frozen=True)
class RMSprop(Rule):
    """Tieleman and Hinton (2012), and with `centered` the variant of Graves (2013)."""

    has_momentum: bool = False
    centered: bool = False
    settings = ("alpha", "eps", "momentum")

    @property
    def slots(self) -> dict[str, Slot]:
        exact = {"square_avg": Slot.EXACT_SQUARE, "grad_avg": Slot.EXACT}
        slots = exact if self.centered else {"square_avg": Slot.SQUARE}
        return slots | ({"momentum_buffer": Slot.SIGNED} if self.has_momentum else {})

    def update(self, op: Ops, g: Value, state: State, s: Numbers) -> Value:
        v = state["square_avg"] = s.alpha * state["square_avg"] + (1 - s.alpha) * g * g
        if self.centered:
            mean = state["grad_avg"] = s.alpha * state["grad_avg"] + (1 - s.alpha) * g
            v = op.maximum(0.0, v - mean * mean)  # Rounding can take a variance below zero.
        direction = g / (op.sqrt(v) + epsilon(op, s, 1 - s.alpha))
        if self.has_momentum:
            direction = state["momentum_buffer"] = s.momentum * state["momentum_buffer"] + direction
        return s.lr * direction
