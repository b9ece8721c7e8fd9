"""The paper's optimizers as optax transformations, on the rules, units and schedules of the torch classes."""

from jax.typing import DTypeLike

from dwindle import rules
from dwindle.ops import Value
from dwindle.optax.pace import Pace
from dwindle.optax.tracing import JAX, JaxOps, checked, checked_beta, chosen_decay, traceable_restarts
from dwindle.optax.update import State, Transformation, Tree, transformation
from dwindle.units import ADAM_RATE, SGD_RATE, Decay, Default

__all__ = ["State", "adamw", "adamwr", "sgdw", "sgdwr"]

OPTAX_DECAY, RESTART_DECAY = 1e-4, Default.PAPER


def adamw(
    learning_rate: Value,
    b1: Value = 0.9,
    b2: Value = 0.999,
    eps: Value = 1e-8,
    eps_root: Value = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Value = None,
    mask: Tree = None,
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

    The keywords mean what they do in `Options`. `mask` is a tree of flags, a prefix of one, or a function of the
    parameters that returns one. The rate and the decay may be optax schedules. No warning comes past the end of
    `schedule`. Complex parameters and `nesterov=True` are refused.

    α is `base_lr`, or else the rate if that is a number. For an array, as under `inject_hyperparams`, it is the rate at
    `init`, and a host callback warns from 1.5 α up: `base_lr` removes that callback.

    `optax.inject_hyperparams` needs `hyperparam_dtype=jnp.float32` if every parameter has 16 bits, and these in
    `static_args`: a `mask` that is a function, a moment's dtype, a `weight_decay=0` beside another unit, and a
    `schedule` that gives `normalized_decay` its length.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> theta, optimizer = jnp.ones(1), dwindle.optax.adamw(0.125, decay=0.25)
        >>> update, state = optimizer.update(jnp.ones(1), optimizer.init(theta), theta)
        >>> round(optax.apply_updates(theta, update).item(), 4)
        0.625
    """
    if nesterov:
        raise ValueError("nesterov=True is optax's own variant of NAdam: use optax.nadamw for it")
    numbers = {"beta1": checked_beta("b1", b1), "beta2": checked_beta("b2", b2), "eps": checked("eps", eps)}
    chosen = chosen_decay(weight_decay, decay, normalized_decay, timescale, l2) or Decay("weight_decay", OPTAX_DECAY)
    pace = Pace(learning_rate, base_lr, schedule, total_steps, chosen, corrected_decay, cautious_decay, ADAM_RATE)
    return transformation(JaxOps(checked("eps_root", eps_root)), rules.Adam(), numbers, pace, mask, mu_dtype)


def sgdw(
    learning_rate: Value,
    momentum: Value = 0.9,
    *,
    accumulator_dtype: DTypeLike | None = None,
    weight_decay: Value = None,
    mask: Tree = None,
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

    There is no decay by default. The keywords are those of `adamw`.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> theta, optimizer = jnp.ones(1), dwindle.optax.sgdw(0.125, decay=0.25)
        >>> update, state = optimizer.update(jnp.ones(1), optimizer.init(theta), theta)
        >>> round(optax.apply_updates(theta, update).item(), 4)
        0.625
    """
    numbers = {"momentum": checked_beta("momentum", 0.0 if momentum is None else momentum)}
    chosen = chosen_decay(weight_decay, decay, normalized_decay, timescale, l2) or Decay("weight_decay", 0.0)
    pace = Pace(learning_rate, base_lr, schedule, total_steps, chosen, corrected_decay, cautious_decay, SGD_RATE)
    return transformation(JAX, rules.SGDW(), numbers, pace, mask, accumulator_dtype)


def adamwr(
    learning_rate: Value,
    b1: Value = 0.9,
    b2: Value = 0.999,
    eps: Value = 1e-8,
    eps_root: Value = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Value = None,
    mask: Tree = None,
    *,
    first_cycle: int,
    cycle_mult: float = 2,
    floor: float = 0,
    warmup: int = 0,
    peak_mult: float = 1,
    decay: Value = None,
    normalized_decay: Value = None,
    timescale: Value = None,
    l2: Value = None,
    base_lr: Value = None,
    corrected_decay: bool = False,
    cautious_decay: bool = False,
) -> Transformation:
    """`adamw` with the schedule `restarts`, whose arguments it takes, and the default decay of `AdamWR`.

    Under `inject_hyperparams`, put the schedule's five arguments in `static_args`, or each step calls the host.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> theta, optimizer = jnp.ones(1), dwindle.optax.adamwr(0.125, first_cycle=100)
        >>> update, state = optimizer.update(jnp.ones(1), optimizer.init(theta), theta)
        >>> round(optax.apply_updates(theta, update).item(), 4)
        0.8725
    """
    return adamw(
        learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, decay=decay, timescale=timescale, l2=l2,
        normalized_decay=RESTART_DECAY if normalized_decay is None else normalized_decay, base_lr=base_lr,
        corrected_decay=corrected_decay, cautious_decay=cautious_decay,
        schedule=traceable_restarts(first_cycle, cycle_mult, floor, warmup, peak_mult),
    )  # fmt: skip


def sgdwr(
    learning_rate: Value,
    momentum: Value = 0.9,
    *,
    first_cycle: int,
    cycle_mult: float = 2,
    floor: float = 0,
    warmup: int = 0,
    peak_mult: float = 1,
    accumulator_dtype: DTypeLike | None = None,
    weight_decay: Value = None,
    mask: Tree = None,
    decay: Value = None,
    normalized_decay: Value = None,
    timescale: Value = None,
    l2: Value = None,
    base_lr: Value = None,
    corrected_decay: bool = False,
    cautious_decay: bool = False,
) -> Transformation:
    """`sgdw` with the schedule `restarts`, whose arguments it takes as `adamwr` does, and the decay of `SGDWR`.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> theta, optimizer = jnp.ones(1), dwindle.optax.sgdwr(0.125, first_cycle=100)
        >>> update, state = optimizer.update(jnp.ones(1), optimizer.init(theta), theta)
        >>> round(optax.apply_updates(theta, update).item(), 4)
        0.8725
    """
    return sgdw(
        learning_rate, momentum, accumulator_dtype=accumulator_dtype, weight_decay=weight_decay, mask=mask, l2=l2,
        normalized_decay=RESTART_DECAY if normalized_decay is None else normalized_decay, decay=decay,
        timescale=timescale, base_lr=base_lr, corrected_decay=corrected_decay, cautious_decay=cautious_decay,
        schedule=traceable_restarts(first_cycle, cycle_mult, floor, warmup, peak_mult),
    )  # fmt: skip
