"""Applies a rule to every array of a tree, as an optax transformation."""

import math
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from dwindle import formats, rules
from dwindle.ops import Ops, Value
from dwindle.optax.pace import Pace
from dwindle.optax.tracing import JAX

type Transformation = optax.GradientTransformationExtraArgs
type Tree = Any


class State(NamedTuple):
    """The state of each transformation. It is not that of `optax.adamw`, so neither loads the other's checkpoint.

    Examples:
        >>> import jax.numpy as jnp
        >>> sorted(dwindle.optax.adamw(1e-3).init(jnp.ones(3)).moments)
        ['exp_avg', 'exp_avg_sq']
    """

    count: jax.Array  # Of the steps taken.
    base_lr: jax.Array  # The rate at `init`, which is α if `inject_hyperparams` changes the rate later.
    moments: dict[str, Tree]  # Trees like the parameters, under the names that torch uses.


def transformation(
    op: Ops, rule: rules.Rule, numbers: dict[str, Value], pace: Pace, mask: Tree, first_dtype: DTypeLike | None
) -> Transformation:
    if first_dtype is not None and jnp.dtype(first_dtype).name not in formats.FLOATS:
        raise ValueError(f"a moment cannot be {jnp.dtype(first_dtype)}: use one of {', '.join(formats.FLOATS)}")

    def init(params: Tree) -> State:
        dtypes = dict(zip(rule.slots, (first_dtype, None), strict=False))
        moments = {slot: jax.tree.map(partial(_moment, dtype), params) for slot, dtype in dtypes.items()}
        return State(jnp.zeros((), jnp.int32), pace.first_rate(), moments)

    def update(grads: Tree, state: State, params: Tree = None, **_: object) -> tuple[Tree, State]:
        if params is None:
            raise ValueError("weight decay needs the weights: call update(grads, state, params)")
        if not hasattr(state, "moments"):
            raise TypeError(
                f"the state is a {type(state).__name__}, not what this optimizer's init returns: "
                "call update(grads, state, params), and not with the state of optax.adamw"
            )
        count = optax.safe_increment(state.count)
        lr, amount = pace.at(state.count, state.base_lr)
        settings = {**numbers, "lr": lr, "decay": amount, "step": count.astype(float)}
        s = SimpleNamespace(**settings, decoupled=pace.decoupled, cautious=pace.cautious)

        def step(param_index: int, g: Value, theta: Value, decays: Value, *stored: Value) -> tuple[Value, ...]:
            if g is None:
                return None, *stored
            dtype = jnp.promote_types(jnp.result_type(theta), jnp.float32)
            noise = _Noise(count, param_index, jnp.shape(g))
            moments = {slot: x.astype(dtype) for slot, x in zip(rule.slots, stored, strict=True)}
            s.tiny = formats.TINY[dtype.name]
            # Later transformations read the update, so that of an infinite weight must be small.
            finite = jnp.where(jnp.isinf(theta), 0, jnp.asarray(theta, dtype))
            change = -rules.descent(op, rule, jnp.where(decays, finite, 0), jnp.asarray(g, dtype), moments, s)
            change = change.astype(dtype)
            if jnp.result_type(theta) in (jnp.bfloat16, jnp.float16):
                # `apply_updates` rounds to the nearest, which loses small steps, so land on a 16-bit number.
                change = noise.round(finite + change, theta.dtype, 1).astype(dtype) - finite
            return change, *(noise.round(moments[slot], stored[i].dtype, i) for i, slot in enumerate(rule.slots))

        leaves, tree = jax.tree.flatten(grads, is_leaf=lambda g: g is None)
        beside = (params, _spread(mask, params), *(state.moments[slot] for slot in rule.slots))
        rows = list(map(step, range(len(leaves)), leaves, *map(tree.flatten_up_to, beside)))
        changes, *new = (tree.unflatten(row[i] for row in rows) for i in range(1 + len(rule.slots)))
        return changes, State(count, state.base_lr, dict(zip(rule.slots, new, strict=True)))

    return optax.GradientTransformationExtraArgs(init, update)


def _moment(dtype: DTypeLike | None, param: Value) -> jax.Array:
    if jnp.iscomplexobj(param):
        raise TypeError("a parameter is complex: keep its real and imaginary parts as two real arrays")
    own = jnp.result_type(param)
    default = jnp.bfloat16 if own in (jnp.bfloat16, jnp.float16) else jnp.promote_types(own, jnp.float32)
    return jnp.zeros_like(param, default if dtype is None else dtype)


def _spread(mask: Tree, params: Tree) -> Tree:
    """A flag for each parameter, from a prefix of their tree or a function that returns one."""
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):  # An Equinox tree of flags is callable too.
        mask = mask(params)
    return jax.tree.map(lambda flag, part: jax.tree.map(lambda _: flag, part), True if mask is None else mask, params)


class _Noise(NamedTuple):
    """What seeds the stochastic rounding of one parameter in one step."""

    count: Value
    param_index: int
    shape: tuple[int, ...]

    def round(self, x: Value, dtype: jnp.dtype, stream: int) -> Value:
        if dtype.itemsize >= 4:
            return x.astype(dtype)
        index = jnp.arange(math.prod(self.shape), dtype=jnp.int32).reshape(self.shape)
        noise = formats.noise(formats.noise_key(self.count, jnp.int32(self.param_index)), index)[stream]
        code = formats.FLOATS[dtype.name].encode(JAX, x.astype(jnp.float32), noise)
        return jax.lax.bitcast_convert_type((code >> 16).astype(jnp.int16), dtype)
