"""Operations and checks on values that JAX may be tracing.

Under `optax.inject_hyperparams` any number may be a traced array, which can be neither checked nor branched on.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from dwindle import checks, units
from dwindle.ops import NUMBERS, ArrayOps, Ops, Value
from dwindle.schedules import Schedule, restarts
from dwindle.units import Decay, Default


class JaxOps(ArrayOps):
    def __init__(self, eps_root: Value = 0.0) -> None:
        super().__init__(jnp)
        if is_traced(eps_root) or eps_root:
            self.sqrt = lambda x: jnp.sqrt(x + eps_root)

    def cast(self, x: Value, dtype: str) -> Value:
        return x.astype(dtype)

    def bits(self, x: Value) -> Value:
        return jax.lax.bitcast_convert_type(x, jnp.int32)


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


JAX = JaxOps()


def chosen_decay(*values: Value) -> Decay | None:
    """The one decay among those of every unit, checked."""
    named = dict(zip((*units.KEYWORDS, "l2"), values, strict=True))
    chosen = units.given({key: "<traced>" if is_traced(value) else value for key, value in named.items()})
    if chosen is None:
        return None
    keyword, value = chosen.keyword, named[chosen.keyword]
    if callable(value) or isinstance(value, Default) or (keyword == "timescale" and chosen.value == math.inf):
        return Decay(keyword, value)
    return Decay(keyword, checked(keyword, value, checks.positive if keyword == "timescale" else checks.number))


def checked(name: str, value: Value, check: Callable[[str, object], float] = checks.number) -> Value:
    """A number as a float. An array stays one, in at least float32."""
    number = None if is_traced(value) else check(name, value)
    return value.astype(jnp.promote_types(value.dtype, jnp.float32)) if isinstance(value, jax.Array) else number


def checked_beta(name: str, value: Value) -> Value:
    if isinstance(value, jax.Array) and value.dtype in (jnp.bfloat16, jnp.float16):
        raise ValueError(
            f"{name} is {value.dtype}, which is too coarse for it: give inject_hyperparams hyperparam_dtype=jnp.float32"
        )
    return checked(name, value, checks.fraction)


def traceable_restarts(*cycles: Value) -> Schedule:
    return _RestartsOnHost(cycles) if any(map(is_traced, cycles)) else restarts(*cycles)


@dataclass
class _RestartsOnHost(Schedule):
    """`restarts` with traced arguments. Its table of cycles needs their values, which only the host can read."""

    cycles: tuple[Value, ...]

    def at(self, op: Ops, step: Value) -> Value:
        return self._ask(lambda schedule, t: schedule(t), jnp.zeros((), jnp.float32), step)

    def cycle(self, op: Ops, step: Value) -> tuple[Value, Value]:
        start, end = self._ask(lambda schedule, t: schedule.cycle(NUMBERS, t), jnp.zeros(2, jnp.int32), step)
        return start, end

    def _ask(self, question: Callable[[Schedule, int], Value], like: Value, step: Value) -> Value:
        def answer(step: Value, *cycles: Value) -> np.ndarray:
            return np.asarray(question(restarts(*cycles), int(step)), dtype)

        dtype = like.dtype
        return jax.pure_callback(answer, like, step, *self.cycles, vmap_method="sequential")
