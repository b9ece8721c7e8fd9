"""An optax optimizer, put through the `experiments`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dwindle.tools.audit.experiments import Array, Step, Subject, Trial

Updated = tuple[optax.Params, optax.OptState]

_QUICK = {"xla_backend_optimization_level": 0}  # Compiling is nearly all of the time here.


@dataclass
class OptaxSubject(Subject):
    make: Callable[..., optax.GradientTransformation]  # Of the parameters, the rate, and the decay or None.

    @contextmanager
    def start(self, trial: Trial) -> Iterator[Step]:
        state: optax.OptState

        def tree(values: Array) -> dict[str, jax.Array]:
            return {"kernel": jnp.asarray(values.astype(jnp.dtype(trial.dtype)))}

        def build(rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
            optimizer = self.make(params, rate, trial.decay)
            if not hasattr(optimizer, "init"):
                raise TypeError(f"it takes no parameters, so it must return an optax optimizer, not {optimizer!r}")
            return optimizer

        def step(weights: Array, gradient: Array) -> Array:
            nonlocal state
            new, state = next(updates)(tree(gradient), state, tree(weights))
            return np.asarray(new["kernel"]).astype(float)

        params = tree(trial.weights)
        rates = [trial.lr * eta for eta in trial.schedule]
        with warnings.catch_warnings(action="ignore"):
            try:
                optimizer = build(lambda count: jnp.asarray(rates)[count])
                state = optimizer.init(params)
                update = jax.jit(partial(_update, optimizer), compiler_options=_QUICK)
                update(params, state, params)
                updates: Iterator[Callable[..., Updated]] = iter([update] * len(rates))
            except (TypeError, ValueError):
                # It takes no schedule, so change the rate as optax.inject_hyperparams does.
                state = build(jnp.asarray(trial.lr)).init(params)
                updates = (partial(_update, build(jnp.asarray(rate))) for rate in rates)
            yield step


def _update(
    optimizer: optax.GradientTransformation, gradients: optax.Updates, state: optax.OptState, params: optax.Params
) -> Updated:
    # Some optimizers ask for the loss, or for a function to take its curvature from.
    extras = {"value": 1.0, "obj_fn": lambda params: (params["kernel"] ** 2).sum()}
    updates, state = optax.with_extra_args_support(optimizer).update(gradients, state, params, **extras)
    return optax.apply_updates(params, updates), state
