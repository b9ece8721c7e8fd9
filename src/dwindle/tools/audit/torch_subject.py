"""A torch optimizer, put through the `experiments`."""

import inspect
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from dwindle import torch_compat
from dwindle.optim.sgd import SGDW
from dwindle.tools.audit.experiments import OFF, SETTINGS, WEIGHTS, Array, Rule, Step, Subject, Trial, agree, trajectory

Settings = dict[str, Any]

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


@contextmanager
def sandbox(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """For running an optimizer on the side: it repeats, uses up no random numbers, and no hook sees it."""
    others = {device for device in devices if device.type != "cpu"}
    kind = next((device.type for device in others), "cuda")
    states = random.getstate(), np.random.get_state()
    try:
        with (
            torch.random.fork_rng(others, device_type=kind),
            torch.compiler.set_stance("force_eager"),  # torchao would compile again for each decay.
            warnings.catch_warnings(action="ignore"),
            torch_compat.without_global_hooks(),
            torch_compat.without_collectives(),
        ):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@dataclass
class TorchSubject(Subject):
    make: Callable[..., Optimizer]  # Takes the parameters, `lr` and `weight_decay`, which is None for the default.

    def _build(self, trial: Trial) -> tuple[torch.Tensor, Optimizer]:
        p = torch.nn.Parameter(torch.tensor(trial.weights, dtype=getattr(torch, trial.dtype), device="cpu"))
        optimizer = self.make([p], lr=trial.lr, weight_decay=trial.decay)
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"it returned a {type(optimizer).__name__}, but must return just the optimizer")
        return p, optimizer

    @contextmanager
    def start(self, trial: Trial) -> Iterator[Step]:
        with sandbox():
            p, optimizer = self._build(trial)
            if hasattr(optimizer, "train"):  # Schedule-free optimizers ask for this.
                optimizer.train()
            take_step: Callable[..., object] = optimizer.step
            closure = inspect.signature(take_step).parameters.get("closure")
            needs_closure = closure is not None and closure.default is closure.empty
            bases = [float(group["lr"]) for group in optimizer.param_groups]
            etas = iter(trial.schedule)

            def step(weights: Array, gradient: Array) -> Array:
                eta = next(etas)
                for group, base in zip(optimizer.param_groups, bases, strict=True):
                    set_rate(group, base * eta)
                with torch.no_grad():
                    p.copy_(torch.from_numpy(weights))
                p.grad = grad = _as_wanted(optimizer, p, torch.from_numpy(gradient).to(p.dtype, copy=True))
                take_step(*[lambda: (p * grad).sum().detach()] * needs_closure)
                return p.detach().to(torch.float64, copy=True).numpy()

            yield step

    def settings(self, decay: float | None) -> Settings:
        with sandbox():
            return self._build(Trial(SETTINGS[0][0], decay))[1].param_groups[0]

    def rule(self) -> Rule | None:
        lr, group = SETTINGS[0][0], self.settings(OFF)
        if "beta1" in group and "beta2" in group:
            group = {**group, "betas": (group["beta1"], group["beta2"])}
        path = trajectory(self, lr, OFF)
        for name, keys in _RULES.items():
            if name == "SGD" and "betas" in group:  # As bitsandbytes stores it.
                group = {"momentum": group["betas"][0], **group}
            cls: Callable[..., Optimizer] = getattr(torch.optim, name, SGDW)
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


def set_rate(group: Settings, lr: float) -> None:
    group["lr"] = torch.full_like(group["lr"], lr) if torch.is_tensor(group["lr"]) else lr


def _plain(setting: object) -> object:
    """A setting as Python's own numbers, which print as code."""
    if isinstance(setting, tuple | list):
        return tuple(map(_plain, setting))
    return float(f"{setting.item():.7g}") if isinstance(setting, torch.Tensor | np.floating) else setting


def _as_wanted(optimizer: Optimizer, p: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    if getattr(optimizer, "is_second_order", False):
        return gradient + (p - p.detach())  # The same values, with the identity for a Hessian.
    return gradient.to_sparse() if isinstance(optimizer, torch.optim.SparseAdam) else gradient
