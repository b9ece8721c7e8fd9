"""torch's SGD, and the paper's SGDW and SGDWR."""

from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from dwindle import rules
from dwindle.optim.optimizer import NotInTorch, Optimizer
from dwindle.optim.options import NO_DECAY, CommonOptions, Options, with_restarts
from dwindle.optim.spec import Algorithm
from dwindle.schedules import restarts
from dwindle.units import SGD_RATE, Default


class SGD(Optimizer, torch.optim.SGD):
    """`torch.optim.SGD`, whose `weight_decay` is L2, with the keywords of `Options`.

    Examples:
        >>> optimizer = dwindle.SGD(model.parameters(), momentum=0.9, decay=1e-4)
        >>> optimizer.describe()[0]["kind"]
        'decoupled'
    """

    algorithm = Algorithm(lambda group: rules.SGD(bool(group["momentum"]), bool(group["nesterov"])))

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Default | float | Tensor = NO_DECAY,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, {**options, "capturable": capturable}, lr=lr, momentum=momentum, dampening=dampening,
            weight_decay=weight_decay, nesterov=nesterov, maximize=maximize, foreach=foreach,
            differentiable=differentiable, fused=fused,
        )  # fmt: skip


class SGDW(Optimizer, NotInTorch):
    """Algorithm 1 of Loshchilov and Hutter (2019). The rate is inside the momentum, unlike in `SGD`.

        m ← β·m + η·α·g
        θ ← θ − m − η·λ·θ

    There is no decay by default. `weight_decay=w` is decoupled, with λ = α·w.

    Examples:
        >>> theta = torch.ones(1, requires_grad=True)
        >>> optimizer = dwindle.SGDW([theta], lr=0.125, decay=0.25)
        >>> theta.sum().backward()
        >>> optimizer.step()
        >>> theta.item()
        0.625
    """

    algorithm = Algorithm(lambda group: rules.SGDW(), decouples=True, paper_rate=SGD_RATE)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.9,
        *,
        weight_decay: Default | float = NO_DECAY,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, options, lr=lr, momentum=momentum, weight_decay=weight_decay, maximize=maximize, foreach=foreach,
            capturable=capturable, fused=fused,
        )  # fmt: skip


class SGDWR(SGDW):
    """`SGDW` with the schedule `restarts`, whose arguments it takes, and the paper's decay by default.

    That is `normalized_decay=0.025` from the paper's rate of 0.05 up, and in proportion to the rate below it.

    Examples:
        >>> round(dwindle.SGDWR(model.parameters(), lr=0.05, first_cycle=100).describe()[0]["shrink"], 6)
        0.0025
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.9,
        *,
        first_cycle: int,
        cycle_mult: float = 2,
        floor: float = 0,
        warmup: int = 0,
        peak_mult: float = 1,
        weight_decay: Default | float = NO_DECAY,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        fused: bool | None = None,
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(
            params, lr, momentum, weight_decay=weight_decay, maximize=maximize, foreach=foreach, capturable=capturable,
            fused=fused, **with_restarts(options, restarts(first_cycle, cycle_mult, floor, warmup, peak_mult)),
        )  # fmt: skip
