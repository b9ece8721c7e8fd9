"""The other adaptive optimizers of torch.optim. In each, `weight_decay` is L2 and `decay=` is decoupled."""

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from dwindle import rules
from dwindle.optim import groups, storage
from dwindle.optim.base import Optimizer
from dwindle.optim.options import NO_DECAY, Default, Options


class NAdam(Optimizer, torch.optim.NAdam):
    """`torch.optim.NAdam` with the keywords of `Options`."""

    _numbers = ("betas", "eps", "momentum_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: Default | float = NO_DECAY,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, options, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, momentum_decay=momentum_decay,
            decoupled_weight_decay=decoupled_weight_decay, foreach=foreach, maximize=maximize, capturable=capturable,
            differentiable=differentiable,
        )  # fmt: skip

    def _rule(self, group: Mapping[str, Any]) -> rules.Rule:
        return rules.NAdam()


class RAdam(Optimizer, torch.optim.RAdam):
    """`torch.optim.RAdam` with the keywords of `Options`."""

    _numbers = ("betas", "eps")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: Default | float = NO_DECAY,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, options, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay, foreach=foreach, maximize=maximize, capturable=capturable,
            differentiable=differentiable,
        )  # fmt: skip

    def _rule(self, group: Mapping[str, Any]) -> rules.Rule:
        return rules.RAdam()


class Adagrad(Optimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad` with the keywords of `Options`."""

    _numbers = ("lr_decay", "eps", "initial_accumulator_value")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: Default | float = NO_DECAY,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, {**options, "capturable": capturable}, lr=lr, lr_decay=lr_decay, weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value, eps=eps, foreach=foreach, maximize=maximize,
            differentiable=differentiable, fused=fused,
        )  # fmt: skip
        # torch's Adagrad makes its state at once. Checkpoint tools must find it in the format that was asked for.
        for group in self.param_groups:
            method, _ = groups.interpret(self, group, "")
            for param in group["params"]:
                if param.dtype in storage.REAL:
                    layout = storage.layout_of(param, method, "a parameter")
                    with storage.making_state():
                        self.state[param] = storage.made_ready(param, {}, layout, group)

    def _rule(self, group: Mapping[str, Any]) -> rules.Rule:
        return rules.Adagrad()


class RMSprop(Optimizer, torch.optim.RMSprop):
    """`torch.optim.RMSprop` with the keywords of `Options`."""

    _numbers = ("alpha", "eps", "momentum")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: Default | float = NO_DECAY,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, options, lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum,
            centered=centered, capturable=capturable, foreach=foreach, maximize=maximize, differentiable=differentiable,
        )  # fmt: skip

    def _rule(self, group: Mapping[str, Any]) -> rules.Rule:
        return rules.RMSprop(bool(group["momentum"]), bool(group["centered"]))
