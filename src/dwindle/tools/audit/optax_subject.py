"""An optax optimizer, put through the `experiments`."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dwindle.tools.audit.experiments import Array, Step

_QUICK = {"xla_backend_optimization_level": 0}  # Compiling is nearly all of the time here.


@dataclass
class OptaxSubject:
    make: Callable[..., Any]  # Takes the parameters, `lr` and, optionally, `weight_decay`.

    @contextmanager
    def start(
        self,
        weights: Array,
        lr: float,
        decay: float | None,
        schedule: Sequence[float],
        dtype: str = "float32",
    ) -> Iterator[Step]:
        state: Any = None

        def tree(values: Array) -> dict[str, Any]:
            return {"kernel": jnp.asarray(values.astype(jnp.dtype(dtype)))}

        def build(rate: Any) -> Any:
            optimizer = self.make(params, lr=rate, **({} if decay is None else {"weight_decay": decay}))
            if not hasattr(optimizer, "init"):
                raise TypeError(f"it takes no parameters, so it must return an optax optimizer, not {optimizer!r}")
            return optimizer

        def step(weights: Array, gradient: Array) -> Array:
            nonlocal state
            new, state = next(updates)(tree(gradient), state, tree(weights))
            return np.asarray(new["kernel"]).astype(float)

        params = tree(weights)
        rates = [lr * eta for eta in schedule]
        with warnings.catch_warnings(action="ignore"):
            try:
                optimizer = build(lambda count: jnp.asarray(rates)[count])
                state = optimizer.init(params)
                update = jax.jit(partial(_update, optimizer), compiler_options=_QUICK)
                update(params, state, params)
                updates: Iterator[Any] = iter([update] * len(rates))
            except (TypeError, ValueError):
                # It takes no schedule, so change the rate as optax.inject_hyperparams does.
                state = build(jnp.asarray(lr)).init(params)
                updates = (partial(_update, build(jnp.asarray(rate))) for rate in rates)
            yield step


def _update(optimizer: Any, gradients: Any, state: Any, params: Any) -> tuple[Any, Any]:
    # Some optimizers ask for the loss, or for a function to take its curvature from.
    extras = {"value": 1.0, "obj_fn": lambda params: (params["kernel"] ** 2).sum()}
    updates, state = optax.with_extra_args_support(optimizer).update(gradients, state, params, **extras)
    return optax.apply_updates(params, updates), state
