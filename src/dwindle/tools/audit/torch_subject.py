"""A torch optimizer, put through the `experiments`."""

import inspect
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode

from dwindle.optim.sgd import SGDW
from dwindle.tools.audit.experiments import OFF, SETTINGS, WEIGHTS, Array, Step, agree, trajectory

# dwindle's rules, and the settings that shape each.
_RULES = {
    "Adam": ("betas", "eps", "amsgrad"),
    "NAdam": ("betas", "eps", "momentum_decay"),
    "RAdam": ("betas", "eps"),
    "RMSprop": ("alpha", "eps", "momentum", "centered"),
    "Adagrad": ("lr_decay", "initial_accumulator_value", "eps"),
    "SGD": ("momentum", "dampening", "nesterov"),
    "SGDW": ("momentum",),
}


class _Alone(TorchDispatchMode):
    """Refuses collectives: the other ranks would take them for part of the training."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError("its step talks to other ranks")
        return func(*args, **(kwargs or {}))


@contextmanager
def sandbox(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """For running an optimizer on the side: it repeats, uses up no random numbers, and no hook sees it."""
    others = {device for device in devices if device.type != "cpu"}
    kind = next((device.type for device in others), "cuda")
    states = random.getstate(), np.random.get_state()
    registries: tuple[dict[int, Any], ...] = (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)
    hooks = [(live, dict(live)) for live in registries]
    try:
        for live, _ in hooks:
            live.clear()
        with (
            torch.random.fork_rng(others, device_type=kind),
            torch.compiler.set_stance("force_eager"),  # torchao would compile again for each decay.
            warnings.catch_warnings(action="ignore"),
            _Alone() if torch.distributed.is_available() and torch.distributed.is_initialized() else nullcontext(),
        ):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        for live, saved in hooks:
            live.update(saved)
        random.setstate(states[0])
        np.random.set_state(states[1])


@dataclass
class TorchSubject:
    make: Callable[..., Any]  # Takes the parameters, `lr` and, optionally, `weight_decay`.

    def build(self, weights: Array, lr: float, decay: float | None, dtype: str = "float32") -> tuple[Any, Any]:
        p = torch.nn.Parameter(torch.tensor(weights, dtype=getattr(torch, dtype), device="cpu"))
        optimizer = self.make([p], lr=lr, **({} if decay is None else {"weight_decay": decay}))
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"it returned a {type(optimizer).__name__}, but must return just the optimizer")
        return p, optimizer

    @contextmanager
    def start(
        self,
        weights: Array,
        lr: float,
        decay: float | None,
        schedule: Sequence[float],
        dtype: str = "float32",
    ) -> Iterator[Step]:
        with sandbox():
            p, optimizer = self.build(weights, lr, decay, dtype)
            if hasattr(optimizer, "train"):  # Schedule-free optimizers ask for this.
                optimizer.train()
            closure = inspect.signature(optimizer.step).parameters.get("closure")
            needs_closure = closure is not None and closure.default is closure.empty
            bases = [float(group["lr"]) for group in optimizer.param_groups]
            etas = iter(schedule)

            def step(weights: Array, gradient: Array) -> Array:
                eta = next(etas)
                for group, base in zip(optimizer.param_groups, bases, strict=True):
                    set_rate(group, base * eta)
                with torch.no_grad():
                    p.copy_(torch.from_numpy(weights))
                _set_gradient(optimizer, p, torch.from_numpy(gradient).to(p.dtype, copy=True))
                optimizer.step(*[lambda: (p * p.grad).sum().detach()] * needs_closure)
                return p.detach().to(torch.float64, copy=True).numpy()

            yield step

    def group(self, decay: float | None) -> dict[str, Any]:
        """The settings of a new optimizer."""
        with sandbox():
            return self.build(WEIGHTS, SETTINGS[0][0], decay)[1].param_groups[0]

    def rule(self) -> tuple[str, dict[str, Any]] | None:
        """The class, and its settings other than defaults, that takes the same steps without decay."""
        lr = SETTINGS[0][0]
        group = self.group(OFF)
        if "beta1" in group and "beta2" in group:
            group = {**group, "betas": (group["beta1"], group["beta2"])}
        path = trajectory(self, lr, OFF)
        for name, keys in _RULES.items():
            if name == "SGD" and "betas" in group:  # As bitsandbytes stores it.
                group = {"momentum": group["betas"][0], **group}
            cls = getattr(torch.optim, name, SGDW)
            defaults = inspect.signature(cls).parameters
            given = {key: _plain(group.get(key)) for key in (*keys, "maximize")}
            settings = {key: value for key, value in given.items() if value not in (None, defaults[key].default)}
            try:
                theirs = trajectory(TorchSubject(partial(cls, **settings)), lr, OFF)
            except (ValueError, TypeError):
                continue  # The settings mean something else there.
            if agree(theirs, path, 0.1 * (path - WEIGHTS)):
                return name, settings
        return None


def set_rate(group: dict[str, Any], lr: float) -> None:
    group["lr"] = torch.full_like(group["lr"], lr) if torch.is_tensor(group["lr"]) else lr


def _plain(setting: Any) -> Any:
    """A setting as Python's own numbers, which print as code."""
    if isinstance(setting, tuple | list):
        return tuple(map(_plain, setting))
    return float(f"{setting.item():.7g}") if isinstance(setting, torch.Tensor | np.floating) else setting


def _set_gradient(optimizer: Optimizer, p: torch.Tensor, gradient: torch.Tensor) -> None:
    if isinstance(optimizer, torch.optim.SparseAdam):
        gradient = gradient.to_sparse()
    elif getattr(optimizer, "is_second_order", False):
        gradient = gradient + (p - p.detach())  # The same values, with the identity for a Hessian.
    p.grad = gradient
