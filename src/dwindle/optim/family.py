"""The other adaptive optimizers of torch.optim. In each, `weight_decay` is L2 and `decay=` is decoupled."""

from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from dwindle import rules
from dwindle.optim.optimizer import Optimizer
from dwindle.optim.options import NO_DECAY, Options
from dwindle.optim.spec import Algorithm
from dwindle.units import Default


class NAdam(Optimizer, torch.optim.NAdam):
    """`torch.optim.NAdam`, whose `weight_decay` is L2, with the keywords of `Options`.

    Examples:
        >>> optimizer = dwindle.NAdam(model.parameters(), decay=1e-4)
        >>> optimizer.describe()[0]["kind"]
        'decoupled'
    """

    algorithm = Algorithm(lambda group: rules.NAdam())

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


class RAdam(Optimizer, torch.optim.RAdam):
    """`torch.optim.RAdam`, whose `weight_decay` is L2, with the keywords of `Options`.

    Examples:
        >>> optimizer = dwindle.RAdam(model.parameters(), decay=1e-4)
        >>> optimizer.describe()[0]["kind"]
        'decoupled'
    """

    algorithm = Algorithm(lambda group: rules.RAdam())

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


class Adagrad(Optimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad`, whose `weight_decay` is L2, with the keywords of `Options`.

    Examples:
        >>> optimizer = dwindle.Adagrad(model.parameters(), decay=1e-4)
        >>> optimizer.describe()[0]["kind"]
        'decoupled'
    """

    algorithm = Algorithm(lambda group: rules.Adagrad())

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
        self._make_state()


class RMSprop(Optimizer, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, whose `weight_decay` is L2, with the keywords of `Options`.

    If rounding takes the centered variance below 0, it counts as 0, where torch gives NaN.

    Examples:
        >>> optimizer = dwindle.RMSprop(model.parameters(), decay=1e-4)
        >>> optimizer.describe()[0]["kind"]
        'decoupled'
    """

    algorithm = Algorithm(lambda group: rules.RMSprop(bool(group["momentum"]), bool(group["centered"])))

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
