"""What every kernel does to one element: decode, apply the rule, encode."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from dwindle import formats, rules, units
from dwindle.formats import Format, Weights
from dwindle.ops import Ops, Value

BITS = {"float64": 64, "float32": 32, "bfloat16": 16, "float16": 16, "int16": 16, "int8": 8}
NOISE_COUNT = "noise_count"  # The steps in which a parameter has been rounded. It seeds the next one's noise.

# The columns of a group's settings. Those of its rule follow.
GROUP_COLUMNS = ("lr", "weight_decay", "decay_steps", "correction")


class Shared(NamedTuple):
    """The numbers of a step that all groups share."""

    eta: Value
    cycle_steps: Value
    max_grad_norm: Value
    grad_squares: Value


class Method(NamedTuple):
    """The choices of a group that change the code of its kernel."""

    rule: rules.Rule
    decoupled: bool
    cautious: bool
    maximize: bool
    clipped: bool
    moments: str | None
    weight_bits: int | None


@dataclass(frozen=True)
class Variant:
    """A method and the formats of its tensors: all that one compiled kernel is specific to."""

    method: Method
    weights: Weights
    grad: Format
    moments: tuple[Format, ...]
    scalar_dtype: str

    @cached_property
    def dtypes(self) -> tuple[str, ...]:
        """Of the arrays that a step reads and writes."""
        return (*self.weights.dtypes, *(f.dtype for f in self.moments))

    @cached_property
    def scalars(self) -> tuple[str, ...]:
        """The names of the numbers that a step reads and writes, one of each for a tensor."""
        return (*({"step": 0.0} | self.method.rule.scalars), *([NOISE_COUNT] if self.stochastic else []))

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return GROUP_COLUMNS + self.method.rule.settings

    @cached_property
    def stochastic(self) -> bool:
        """Whether anything is stored in fewer bits than it is computed in."""
        return sum(BITS[dtype] for dtype in self.weights.dtypes) < 32 or any(BITS[f.dtype] < 32 for f in self.moments)

    @property
    def precision(self) -> str:
        return "float64" if self.weights.seen.dtype == "float64" else "float32"


def update(
    op: Ops,
    variant: Variant,
    codes: Sequence[Value],
    grad: Value,
    scalars: Sequence[Value],
    settings: Sequence[Value],
    shared: Shared,
    noise: tuple[Value, Value],
) -> tuple[list[Value], list[Value]]:
    """One step: the new `codes` and `scalars`."""
    method, precision, split = variant.method, variant.precision, len(variant.weights.dtypes)
    state = dict(zip(variant.scalars, scalars, strict=True))
    state |= {key: state[key] + 1 for key in ("step", NOISE_COUNT) if key in state}
    s = rules.Numbers(**dict(zip(variant.columns, settings, strict=False)), step=state["step"])
    s.lr, s.decay = units.at_step(op, s, shared.eta, shared.cycle_steps, method.decoupled)
    s.decoupled, s.cautious, s.tiny = method.decoupled, method.cautious, formats.TINY[precision]
    s.as_stored = lambda x: op.cast(op.cast(x, variant.scalar_dtype), "float64")

    theta = variant.weights.decode(op, list(codes[:split]))
    moments = formats.decode_moments(op, variant.moments, list(codes[split:]))
    state |= {key: op.cast(x, precision) for key, x in zip(method.rule.slots, moments, strict=True)}
    g = op.cast(variant.grad.decode(op, grad), precision)
    if method.clipped:
        g = g * op.minimum(1.0, shared.max_grad_norm / (op.sqrt(shared.grad_squares) + 1e-6))
    if method.maximize:
        g = -g

    theta = theta - rules.descent(op, method.rule, formats.finite(op, theta, precision), g, state, s)

    high, low = noise
    moments = formats.encode_moments(op, variant.moments, [state[key] for key in method.rule.slots], high, low)
    return variant.weights.encode(op, theta, low) + moments, [state[key] for key in variant.scalars]
