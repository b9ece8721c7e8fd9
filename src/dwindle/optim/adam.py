"""Adam, and the paper's AdamW and AdamWR."""

from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from dwindle import rules
from dwindle.optim.optimizer import Optimizer
from dwindle.optim.options import NO_DECAY, CommonOptions, Options, with_restarts
from dwindle.optim.spec import Algorithm, Group
from dwindle.schedules import restarts
from dwindle.units import Default

Betas = tuple[float | Tensor, float | Tensor]
TORCH_DECAY = Default.TORCH


def adam_rule(group: Group) -> rules.Rule:
    return rules.Adam(bool(group["amsgrad"]))


class Adam(Optimizer, torch.optim.Adam):
    """`torch.optim.Adam`, whose `weight_decay` is L2, with the keywords of `Options`.

    Examples:
        >>> optimizer = dwindle.Adam(model.parameters(), decay=1e-4)
        >>> optimizer.describe()[0]["kind"]
        'decoupled'
    """

    algorithm = Algorithm(adam_rule)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: Default | float = NO_DECAY,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, options, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad,
            foreach=foreach, maximize=maximize, capturable=capturable, differentiable=differentiable, fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )  # fmt: skip


class AdamW(Optimizer, torch.optim.AdamW):
    """Algorithm 2 of Loshchilov and Hutter (2019): `torch.optim.AdamW` with the keywords of `Options`.

        θ ← θ − η·(α·m̂/(√v̂ + ε) + λ·θ)

    Give λ as `decay=λ`, or as torch does, with `weight_decay=λ/α`. The default is torch's `weight_decay=0.01`.

    Examples:
        >>> theta = torch.ones(1, requires_grad=True)
        >>> optimizer = dwindle.AdamW([theta], lr=0.125, decay=0.25)
        >>> theta.sum().backward()
        >>> optimizer.step()
        >>> round(theta.item(), 4)
        0.625
    """

    algorithm = Algorithm(adam_rule, decouples=True)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: Default | float = TORCH_DECAY,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, options, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad,
            maximize=maximize, foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused,
        )  # fmt: skip


class AdamWR(AdamW):
    """`AdamW` with the schedule `restarts`, whose arguments it takes, and the paper's decay by default.

    That is `normalized_decay=0.025` from the paper's rate of 1e-3 up, and in proportion to the rate below it.

    Examples:
        >>> round(dwindle.AdamWR(model.parameters(), lr=1e-3, first_cycle=100).describe()[0]["shrink"], 6)
        0.0025
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: Default | float = NO_DECAY,
        amsgrad: bool = False,
        *,
        first_cycle: int,
        cycle_mult: float = 2,
        floor: float = 0,
        warmup: int = 0,
        peak_mult: float = 1,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[CommonOptions],
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, foreach=foreach, capturable=capturable,
            differentiable=differentiable, fused=fused,
            **with_restarts(options, restarts(first_cycle, cycle_mult, floor, warmup, peak_mult)),
        )  # fmt: skip
