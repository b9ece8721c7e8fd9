"""The paper's optimizers as optax transformations, on the rules, units, schedules and formats of the torch classes.

Under `optax.inject_hyperparams` any number here may be a traced array, which can be neither checked nor branched on.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dwindle import checks, formats, rules, units
from dwindle.ops import NUMBERS, ArrayOps, Ops, Value
from dwindle.optim.decay import Decay, given
from dwindle.optim.options import Config, Default
from dwindle.schedules import Schedule, restarts

__all__ = ["State", "adamw", "adamwr", "sgdw", "sgdwr"]

Transformation: TypeAlias = optax.GradientTransformationExtraArgs
OPTAX_DECAY, RESTART_DECAY = 1e-4, Default(0.025)
WELL_ABOVE_ONE = 1.5


class State(NamedTuple):
    count: jax.Array  # Of the steps taken.
    base_lr: jax.Array  # The rate at `init`, which is α if `inject_hyperparams` changes the rate later.
    moments: dict[str, Any]  # Trees like the parameters, under the names that torch uses.


def adamw(
    learning_rate: Value,
    b1: Value = 0.9,
    b2: Value = 0.999,
    eps: Value = 1e-8,
    eps_root: Value = 0.0,
    mu_dtype: Any = None,
    weight_decay: Value = None,
    mask: Any = None,
    *,
    decay: Value = None,
    normalized_decay: Value = None,
    timescale: Value = None,
    l2: Value = None,
    base_lr: Value = None,
    corrected_decay: bool = False,
    cautious_decay: bool = False,
    schedule: Value = None,
    total_steps: Value = None,
    nesterov: bool = False,
) -> Transformation:
    """Algorithm 2 of Loshchilov and Hutter (2019). It replaces `optax.adamw`, whose `weight_decay=1e-4` it keeps.

        θ ← θ − η·(α·m̂/(√v̂ + ε) + λ·θ)

    >>> theta, optimizer = jnp.ones(1), adamw(0.125, decay=0.25)
    >>> update, state = optimizer.update(jnp.ones(1), optimizer.init(theta), theta)
    >>> round(optax.apply_updates(theta, update).item(), 4)
    0.625
    """
    if nesterov:
        raise ValueError("nesterov=True is optax's own variant of NAdam: use optax.nadamw for it")
    numbers = {"beta1": _beta("b1", b1), "beta2": _beta("b2", b2), "eps": _checked("eps", eps)}
    chosen = _decay(weight_decay, decay, normalized_decay, timescale, l2) or Decay("weight_decay", OPTAX_DECAY)
    pace = _Pace(learning_rate, base_lr, schedule, total_steps, chosen, corrected_decay, cautious_decay)
    return _transformation(_JaxOps(_checked("eps_root", eps_root)), rules.Adam(), numbers, pace, mask, mu_dtype)


def sgdw(
    learning_rate: Value,
    momentum: Value = 0.9,
    *,
    accumulator_dtype: Any = None,
    weight_decay: Value = None,
    mask: Any = None,
    decay: Value = None,
    normalized_decay: Value = None,
    timescale: Value = None,
    l2: Value = None,
    base_lr: Value = None,
    corrected_decay: bool = False,
    cautious_decay: bool = False,
    schedule: Value = None,
    total_steps: Value = None,
) -> Transformation:
    """Algorithm 1 of Loshchilov and Hutter (2019). The rate is inside the momentum, unlike in `optax.sgd`.

    m ← β·m + η·α·g
    θ ← θ − m − η·λ·θ
    """
    numbers = {"momentum": _beta("momentum", 0.0 if momentum is None else momentum)}
    chosen = _decay(weight_decay, decay, normalized_decay, timescale, l2) or Decay("weight_decay", 0.0)
    pace = _Pace(learning_rate, base_lr, schedule, total_steps, chosen, corrected_decay, cautious_decay)
    return _transformation(JAX, rules.SGDW(), numbers, pace, mask, accumulator_dtype)


def adamwr(
    learning_rate: Value,
    b1: Value = 0.9,
    b2: Value = 0.999,
    eps: Value = 1e-8,
    eps_root: Value = 0.0,
    mu_dtype: Any = None,
    weight_decay: Value = None,
    mask: Any = None,
    *,
    first_cycle: int,
    cycle_mult: float = 2,
    floor: float = 0,
    warmup: int = 0,
    decay: Value = None,
    normalized_decay: Value = None,
    timescale: Value = None,
    l2: Value = None,
    base_lr: Value = None,
    corrected_decay: bool = False,
    cautious_decay: bool = False,
) -> Transformation:
    """`adamw` with `schedule=restarts(first_cycle, cycle_mult, floor, warmup)`, and `normalized_decay=0.025`."""
    return adamw(
        learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, decay=decay, timescale=timescale, l2=l2,
        normalized_decay=RESTART_DECAY if normalized_decay is None else normalized_decay, base_lr=base_lr,
        corrected_decay=corrected_decay, cautious_decay=cautious_decay,
        schedule=_restarts(first_cycle, cycle_mult, floor, warmup),
    )  # fmt: skip


def sgdwr(
    learning_rate: Value,
    momentum: Value = 0.9,
    *,
    first_cycle: int,
    cycle_mult: float = 2,
    floor: float = 0,
    warmup: int = 0,
    accumulator_dtype: Any = None,
    weight_decay: Value = None,
    mask: Any = None,
    decay: Value = None,
    normalized_decay: Value = None,
    timescale: Value = None,
    l2: Value = None,
    base_lr: Value = None,
    corrected_decay: bool = False,
    cautious_decay: bool = False,
) -> Transformation:
    """`sgdw` with `schedule=restarts(first_cycle, cycle_mult, floor, warmup)`, and `normalized_decay=0.025`."""
    return sgdw(
        learning_rate, momentum, accumulator_dtype=accumulator_dtype, weight_decay=weight_decay, mask=mask, l2=l2,
        normalized_decay=RESTART_DECAY if normalized_decay is None else normalized_decay, decay=decay,
        timescale=timescale, base_lr=base_lr, corrected_decay=corrected_decay, cautious_decay=cautious_decay,
        schedule=_restarts(first_cycle, cycle_mult, floor, warmup),
    )  # fmt: skip


class _JaxOps(ArrayOps):
    def __init__(self, eps_root: Value = 0.0) -> None:
        super().__init__(jnp)
        if _is_traced(eps_root) or eps_root:
            self.sqrt = lambda x: jnp.sqrt(x + eps_root)

    def cast(self, x: Value, dtype: str) -> Value:
        return x.astype(dtype)

    def bits(self, x: Value) -> Value:
        return jax.lax.bitcast_convert_type(x, jnp.int32)


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


JAX = _JaxOps()


def _transformation(
    op: Ops, rule: rules.Rule, numbers: dict[str, Value], pace: "_Pace", mask: Any, first_dtype: Any
) -> Transformation:
    if first_dtype is not None and jnp.dtype(first_dtype).name not in formats.FLOATS:
        raise ValueError(f"a moment cannot be {jnp.dtype(first_dtype)}: use one of {', '.join(formats.FLOATS)}")

    def init(params: Any) -> State:
        dtypes = dict(zip(rule.slots, (first_dtype, None), strict=False))
        moments = {slot: jax.tree.map(partial(_moment, dtype), params) for slot, dtype in dtypes.items()}
        return State(jnp.zeros((), jnp.int32), pace.first_rate(), moments)

    def update(grads: Any, state: State, params: Any = None, **_: Any) -> tuple[Any, State]:
        if params is None:
            raise ValueError("weight decay needs the weights: call update(grads, state, params)")
        count = optax.safe_increment(state.count)
        lr, amount = pace.at(state)
        settings = {**numbers, "lr": lr, "decay": amount, "step": count.astype(float)}
        s = SimpleNamespace(**settings, decoupled=pace.decoupled, cautious=pace.cautious)

        def step(place: int, g: Value, theta: Value, decays: Value, *stored: Value) -> tuple[Value, ...]:
            if g is None:
                return None, *stored
            dtype, noise = jnp.promote_types(jnp.result_type(theta), jnp.float32), _Noise(count, place, jnp.shape(g))
            moments = {slot: x.astype(dtype) for slot, x in zip(rule.slots, stored, strict=True)}
            # An infinite weight, as in an attention mask, stays infinite: its decay must not be ∞ − ∞ or 0·∞.
            wide = jnp.asarray(theta, dtype)
            finite = jnp.where(jnp.isinf(wide), 0, wide)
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

    return Transformation(init, update)


def _moment(dtype: Any, param: Value) -> jax.Array:
    if jnp.iscomplexobj(param):
        raise TypeError("a parameter is complex: keep its real and imaginary parts as two real arrays")
    own = jnp.result_type(param)
    default = jnp.bfloat16 if own in (jnp.bfloat16, jnp.float16) else jnp.promote_types(own, jnp.float32)
    return jnp.zeros_like(param, default if dtype is None else dtype)


def _spread(mask: Any, params: Any) -> Any:
    """A flag for each parameter, from a prefix of their tree or a function that returns one."""
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):  # An Equinox tree of flags is callable too.
        mask = mask(params)
    return jax.tree.map(lambda flag, part: jax.tree.map(lambda _: flag, part), True if mask is None else mask, params)


class _Noise(NamedTuple):
    """What seeds the stochastic rounding of one parameter in one step."""

    count: Value
    place: int
    shape: tuple[int, ...]

    def round(self, x: Value, dtype: Any, stream: int) -> Value:
        if dtype.itemsize >= 4:
            return x.astype(dtype)
        index = jnp.arange(math.prod(self.shape), dtype=jnp.int32).reshape(self.shape)
        noise = formats.noise(formats.noise_key(self.count, jnp.int32(self.place)), index)[stream]
        code = formats.FLOATS[dtype.name].encode(JAX, x.astype(jnp.float32), noise)
        return jax.lax.bitcast_convert_type((code >> 16).astype(jnp.int16), dtype)


@dataclass
class _Pace:
    """The rate and the decay of each step."""

    rate: Value
    base_lr: Value
    schedule: Value  # `inject_hyperparams` calls a schedule itself, and hands over its value.
    total_steps: Value
    decay: Decay
    corrected: bool
    cautious: bool

    def __post_init__(self) -> None:
        keyword = self.decay.keyword
        self.decoupled = keyword != "l2"
        self.needs_alpha = self.corrected or keyword not in ("weight_decay", "l2")
        self.has_cycles = isinstance(self.schedule, Schedule) and self.schedule.cycle(NUMBERS, 0) is not None
        if self.needs_alpha and self.base_lr is None and not isinstance(self.rate, jax.Array):
            self._check_alpha()
            self.base_lr = _checked("learning_rate", self.rate)
        if self.base_lr is not None:
            self.base_lr = _checked("base_lr", self.base_lr, checks.positive)
        if not callable(self.rate):
            self.rate = _checked("learning_rate", self.rate)
        if self.total_steps is not None and not _is_traced(self.total_steps):
            Config(0, schedule=self.schedule if self.has_cycles else None, total_steps=self.total_steps)  # Checks it.
        if self.schedule is not None and not callable(self.schedule):
            self.schedule = _checked("schedule", self.schedule)
        if keyword == "normalized_decay" and not self.has_cycles and self.total_steps is None:
            raise ValueError(
                "normalized_decay needs the length of the run: give total_steps= or a cosine schedule=, "
                'which inject_hyperparams must leave alone (static_args="schedule")'
            )
        if not self.decoupled and (self.corrected or self.cautious):
            raise ValueError("corrected_decay and cautious_decay need decoupled decay, and l2 is not: give decay=")

    def _check_alpha(self) -> None:
        if callable(self.rate) or (not _is_traced(self.rate) and self.rate == 0):
            raise ValueError(
                f"{'corrected_decay' if self.corrected else self.decay.keyword} is relative to the base rate, and "
                "learning_rate is a schedule or starts at 0: give the peak rate as base_lr="
            )

    def first_rate(self) -> jax.Array:
        if self.needs_alpha and self.base_lr is None:
            self._check_alpha()
        return jnp.array(_at(self.rate, jnp.zeros((), jnp.int32)), float)

    def at(self, state: State) -> tuple[Value, Value]:
        (keyword, value), count = self.decay, state.count
        lr, value, alpha = _at(self.rate, count), _at(value, count), self.base_lr
        if self.needs_alpha and alpha is None:
            alpha = state.base_lr
            warn = partial(jax.debug.callback, _warn_of_rate)
            jax.lax.cond(lr >= WELL_ABOVE_ONE * alpha, warn, lambda *_: None, lr, alpha)
        if keyword == "timescale":
            value = units.from_paper(1 / value, "torch", lr=alpha)
        elif keyword not in ("weight_decay", "l2"):  # A normalized decay for a cycle of one step is λ itself.
            value = units.from_paper(value, "torch", lr=alpha)
        start, end = self.schedule.cycle(JAX, count) if self.has_cycles else (0, self.total_steps)
        group = SimpleNamespace(
            lr=lr,
            weight_decay=value,
            decay_steps=float(keyword == "normalized_decay"),
            correction=1 / alpha if self.corrected else 0.0,
        )
        eta = 1.0 if self.schedule is None else _at(self.schedule, count)
        return units.at_step(JAX, group, eta, 1 if end is None else end - start, self.decoupled)


def _at(value: Value, count: Value) -> Value:
    return value(count) if callable(value) else value


def _warn_of_rate(lr: Value, alpha: Value) -> None:
    if lr >= WELL_ABOVE_ONE * alpha:  # Under `vmap` both branches run.
        warnings.warn(
            "learning_rate is well above its first value, or that was 0, and the decay grows with their ratio: "
            "give the peak rate as base_lr=",
            stacklevel=2,
        )


def _decay(*values: Value) -> Decay | None:
    """The one decay among those of every unit, checked."""
    named = dict(zip((*units.KEYWORDS, "l2"), values, strict=True))
    chosen = given({key: "<traced>" if _is_traced(value) else value for key, value in named.items()})
    if chosen is None:
        return None
    keyword, value = chosen.keyword, named[chosen.keyword]
    if callable(value) or (keyword == "timescale" and chosen.value == math.inf):
        return Decay(keyword, value)
    return Decay(keyword, _checked(keyword, value, checks.positive if keyword == "timescale" else checks.number))


def _checked(name: str, value: Value, check: Callable[[str, Any], float] = checks.number) -> Value:
    """A number as a float. An array stays one, in at least float32."""
    number = None if _is_traced(value) else check(name, value)
    return value.astype(jnp.promote_types(value.dtype, jnp.float32)) if isinstance(value, jax.Array) else number


def _beta(name: str, value: Value) -> Value:
    if isinstance(value, jax.Array) and value.dtype in (jnp.bfloat16, jnp.float16):
        raise ValueError(
            f"{name} is {value.dtype}, which is too coarse for it: give inject_hyperparams hyperparam_dtype=jnp.float32"
        )
    return _checked(name, value, checks.fraction)


def _restarts(*cycles: Value) -> Schedule:
    return _RestartsOnHost(cycles) if any(map(_is_traced, cycles)) else restarts(*cycles)


@dataclass
class _RestartsOnHost(Schedule):
    """`restarts` with traced arguments. Its table of cycles needs their values, which only the host can read."""

    cycles: tuple[Value, ...]

    def at(self, op: Ops, step: Value) -> Value:
        return self._ask(lambda schedule, t: schedule(t), jnp.zeros((), jnp.float32), step)

    def cycle(self, op: Ops, step: Value) -> tuple[Value, Value]:
        start, end = self._ask(lambda schedule, t: schedule.cycle(NUMBERS, t), jnp.zeros(2, jnp.int32), step)
        return start, end

    def _ask(self, question: Callable[[Schedule, int], Any], like: Value, step: Value) -> Value:
        def answer(step: Value, *cycles: Value) -> np.ndarray:
            return np.asarray(question(restarts(*cycles), int(step)), dtype)

        dtype = like.dtype
        return jax.pure_callback(answer, like, step, *self.cycles, vmap_method="sequential")
